package idempotency

import (
	"context"
	"sync"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

const (
	// KeyHeader is the request metadata that carries the key, unless
	// [WithKeyHeader] names another.
	KeyHeader = "idempotency-key"
	// ReplayedHeader is the response header that is "true" on a replay.
	ReplayedHeader = "idempotent-replayed"

	pushbackTrailer = "grpc-retry-pushback-ms"
)

var (
	replayedHeader = metadata.Pairs(ReplayedHeader, "true")
	noRetryTrailer = metadata.Pairs(pushbackTrailer, "-1")
)

// sentKeys returns the keys in a call's metadata. Under another name the usual
// one still counts, so that a client that was not told stays protected.
func (c *config) sentKeys(ctx context.Context) []string {
	values := metadata.ValueFromIncomingContext(ctx, c.keyHeader)
	if len(values) == 0 && c.keyHeader != KeyHeader {
		return metadata.ValueFromIncomingContext(ctx, KeyHeader)
	}
	return values
}

// withoutKey takes out of ctx what must not travel on if the handler forwards
// its metadata: the key, and the retry counter, which would make the handler's
// own client think that it had been placed inside a retry interceptor.
func withoutKey(ctx context.Context, keyHeader string) context.Context {
	strip := func(md metadata.MD) metadata.MD {
		delete(md, keyHeader)
		delete(md, KeyHeader)
		delete(md, retry.AttemptMetadataKey)
		return md
	}
	if md, ok := metadata.FromIncomingContext(ctx); ok {
		ctx = metadata.NewIncomingContext(ctx, strip(md))
	}
	// An outer interceptor may have done the forwarding already.
	if md, ok := metadata.FromOutgoingContext(ctx); ok {
		ctx = metadata.NewOutgoingContext(ctx, strip(md))
	}
	return ctx
}

// sendMetadata sets headers and trailers for a caller, who may have left.
func sendMetadata(ctx context.Context, header, trailer metadata.MD) {
	if len(header) == 0 && len(trailer) == 0 {
		return
	}
	stream := grpc.ServerTransportStreamFromContext(ctx)
	if stream == nil {
		return
	}
	if len(header) > 0 {
		_ = stream.SetHeader(header)
	}
	if len(trailer) > 0 {
		_ = stream.SetTrailer(trailer)
	}
}

// recorder is the stream that a handler sees. It holds headers and trailers
// back until it is known that they belong to the answer, and takes them even
// after the caller has left.
type recorder struct {
	method string

	mu              sync.Mutex
	header, trailer metadata.MD
	headerSent      bool
}

func (r *recorder) Method() string { return r.method }

func (r *recorder) SetHeader(md metadata.MD) error { return r.addHeader(md, false) }

func (r *recorder) SendHeader(md metadata.MD) error { return r.addHeader(md, true) }

func (r *recorder) addHeader(md metadata.MD, last bool) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.headerSent {
		return status.Error(codes.Internal, "idempotency: headers cannot be set after SendHeader")
	}
	r.header, r.headerSent = metadata.Join(r.header, md), last
	return nil
}

func (r *recorder) SetTrailer(md metadata.MD) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.trailer = metadata.Join(r.trailer, md)
	return nil
}

// recorded returns maps that are never changed afterwards.
func (r *recorder) recorded() (header, trailer metadata.MD) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.header, r.trailer
}

// SetSendCompressor is [grpc.SetSendCompressor] for handlers behind the guard,
// where gRPC's own cannot find the stream. The choice is not stored: a replay
// is compressed as gRPC does by default.
func SetSendCompressor(ctx context.Context, name string) error {
	return grpc.SetSendCompressor(callerContext(ctx), name)
}

// ClientSupportedCompressors is [grpc.ClientSupportedCompressors] for handlers
// behind the guard.
func ClientSupportedCompressors(ctx context.Context) ([]string, error) {
	return grpc.ClientSupportedCompressors(callerContext(ctx))
}

func callerContext(ctx context.Context) context.Context {
	if ex := executionFrom(ctx); ex != nil {
		return ex.call.ctx
	}
	return ctx
}
