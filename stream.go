package idempotency

import (
	"strings"
	"time"

	"google.golang.org/grpc"
)

// StreamServerInterceptor returns an interceptor that refuses a streaming call
// that carries a key, with [ReasonKeyInvalid]: streams are not guarded, and must
// not look as if they were. Reflection, health checks and other methods that are
// off are let through.
func (g *Guard) StreamServerInterceptor() grpc.StreamServerInterceptor {
	return func(srv any, ss grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		ctx := ss.Context()
		if len(g.sentKeys(ctx)) == 0 ||
			strings.HasPrefix(info.FullMethod, "/grpc.reflection.") ||
			strings.HasPrefix(info.FullMethod, healthService) ||
			g.resolve(info.FullMethod, nil).off {
			return handler(srv, ss)
		}
		c := &call{g: g, ctx: ctx, info: &grpc.UnaryServerInfo{FullMethod: info.FullMethod}, start: time.Now()}
		_, err := c.refuse(keyOnStream, nil)
		return err
	}
}
