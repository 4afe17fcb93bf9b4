package idempotency

import (
	"context"
	"errors"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
)

// UnaryClientInterceptor returns an interceptor that gives each call a random
// UUID as its key, unless it has one from [ContextWithKey], its metadata or its
// key field. The key is kept across gRPC's built-in retries and those of any
// interceptor later in the chain. Placed after go-grpc-middleware's retry, it
// fails the second attempt instead of making a second key.
//
// If an option is bad, each call fails with an error that names it.
func UnaryClientInterceptor(opts ...Option) grpc.UnaryClientInterceptor {
	c := newClient(opts)
	return func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		out, err := c.addKey(outgoing{ctx: ctx, method: method, req: req, opts: opts})
		if err != nil {
			return err
		}
		return withKey(invoker(out.ctx, method, out.req, reply, cc, out.opts...), out.key)
	}
}

// ContextWithKey gives the caller's own key to one operation. Use it to keep a
// key across restarts, or to resume a call with the key from [KeyFromError]. It
// replaces any key that ctx had.
func ContextWithKey(ctx context.Context, key string) context.Context {
	// In metadata as well, so that the key is sent even with no interceptor.
	md, _ := metadata.FromOutgoingContext(ctx)
	return context.WithValue(setOutgoing(ctx, md, KeyHeader, key), ownKey{}, key)
}

// KeyFromError returns the key of a call that failed in any way, and false if
// the call had none or did not pass through this package's client interceptors.
func KeyFromError(err error) (string, bool) {
	var keyed keyedError
	ok := errors.As(err, &keyed)
	return keyed.key, ok
}

type keyedError struct {
	marked
	key string
}

func withKey(err error, key string) error {
	// An error that comes straight from a later interceptor has the key that was sent.
	if _, keyed := err.(keyedError); keyed || err == nil || key == "" { //nolint:errorlint // Deeper ones are other calls'.
		return err
	}
	return keyedError{marked{err}, key}
}
