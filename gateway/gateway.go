// Package gateway gives the HTTP callers of a grpc-gateway the behaviour of the
// IETF Idempotency-Key header. The guard stays on the gRPC server: this package
// carries the key to it, and translates its answers.
package gateway

import (
	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/wire"
)

// WithIdempotency returns the option for [runtime.NewServeMux]. With it:
//
//   - The key in Idempotency-Key or Grpc-Metadata-Idempotency-Key is forwarded,
//     quoted or not. One that gRPC cannot carry is refused with 400.
//   - A GET, HEAD or OPTIONS has its key removed, so it never gets a stale replay.
//     That includes a key that a header matcher makes, but not one that a
//     [runtime.WithMetadata] annotator returns: have yours skip those methods.
//   - A replayed response or error has "Idempotent-Replayed: true".
//   - A reused key is 422, a call in progress 409 with Retry-After, and a store
//     that is down or a server that is overloaded 503 with Retry-After. A cancelled
//     key is 410. Other refusals have the usual status of their gRPC code, so a
//     missing or malformed key is 400. The reason is in Idempotent-Reason.
//
// Header matchers and an error handler may be given before or after it. The
// error handler gets every error unchanged and writes the body. Its status is
// replaced only if it is the usual one for the gRPC code, and its own Retry-After
// stands. The default handler puts the reason, and the first response of a DUPLICATE, in the
// body's details. Forward-response options run after Idempotent-Replayed is set.
//
// Register services with Register…Handler, Register…HandlerFromEndpoint or
// Register…HandlerClient. Register…HandlerServer skips interceptors, and so the
// guard: its routes answer 500 without running, except to GET, HEAD and OPTIONS. So put
// services that need no guard on another mux.
//
// If an option is bad, each request fails with an error that names it.
func WithIdempotency(opts ...Option) runtime.ServeMuxOption {
	c := config{keyHeader: wire.KeyHeader}
	for _, opt := range opts {
		opt(&c)
	}
	return func(mux *runtime.ServeMux) {
		runtime.WithMetadata(c.forwardKey)(mux)
		prependResponseOption(mux, markResponse)

		wrapErrorHandler := afterOptions(func() { translateErrors(mux) })
		runtime.WithMiddlewares(func(next runtime.HandlerFunc) runtime.HandlerFunc {
			wrapErrorHandler()
			return c.checkRequest(mux, next)
		})(mux)
	}
}

// Option configures [WithIdempotency].
type Option func(*config)

type config struct {
	keyHeader string
	err       error
}

// WithKeyHeader matches a server that has
// [github.com/idempotency/idempotency.WithKeyHeader]. The key is forwarded
// under name, and HTTP callers may send it under name as well as under
// Idempotency-Key.
func WithKeyHeader(name string) Option {
	name, err := wire.HeaderName(name)
	return func(c *config) {
		c.keyHeader = name
		if err != nil {
			c.err = status.Errorf(codes.Internal, "idempotency: gateway.WithKeyHeader: %v", err)
		}
	}
}
