package idemconnect

import (
	"context"
	"errors"
	"net/http"

	"connectrpc.com/connect"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/client"
	"github.com/idempotency/idempotency/internal/wire"
)

// NewClientInterceptor is [idempotency.UnaryClientInterceptor] for a Connect client.
// It gives each unary call a key, unless it has one from [idempotency.ContextWithKey],
// its headers or its key field.
//
// After an error the key stays in the request's headers, so sending the same
// [connect.Request] again, as a retry interceptor does, is a retry. After a success
// the key is removed. Put a retry interceptor before this one, so that each attempt
// says how old it is.
//
// Later interceptors find the key under its name in lower case, where
// [http.Header.Get] does not look. That stops net/http from resending the call on
// its own, to a server that may have no guard.
func NewClientInterceptor(opts ...idempotency.Option) connect.Interceptor {
	return clientInterceptor{idempotency.UnaryClientInterceptor(opts...)}
}

// NewRetryInterceptor is [NewClientInterceptor] and the retries of
// [idempotency.RetryClientInterceptor] in one. To give it package idempotency's
// options, put a [NewClientInterceptor] with them before it.
func NewRetryInterceptor(opts ...retry.CallOption) connect.Interceptor {
	return clientInterceptor{idempotency.RetryClientInterceptor(opts...)}
}

// clientInterceptor runs a gRPC interceptor, with the rest of Connect's chain as its invoker.
type clientInterceptor struct{ intercept grpc.UnaryClientInterceptor }

func (i clientInterceptor) WrapUnary(next connect.UnaryFunc) connect.UnaryFunc {
	return func(ctx context.Context, req connect.AnyRequest) (connect.AnyResponse, error) {
		if !req.Spec().IsClient {
			return nil, connect.NewError(connect.CodeInternal,
				errors.New("idempotency: a client's interceptor does not guard a handler; give it NewInterceptor"))
		}
		out := &outgoing{next: next, req: req}
		out.md, _ = metadata.FromOutgoingContext(ctx)
		ctx = metadata.NewOutgoingContext(client.WithTarget(ctx, req.Peer().Addr), appendHeader(nil, req.Header()))

		err := i.intercept(ctx, req.Spec().Procedure, req.Any(), nil, nil, out.invoke)
		if err == nil {
			delete(req.Header(), out.sent.Header) // left by an earlier failure; the caller's own is not in lower case
			return out.resp, nil
		}
		return nil, out.fail(err)
	}
}

// WrapStreamingClient sends a caller's own key, so that a server which cannot guard
// the stream refuses it.
func (clientInterceptor) WrapStreamingClient(next connect.StreamingClientFunc) connect.StreamingClientFunc {
	return func(ctx context.Context, spec connect.Spec) connect.StreamingClientConn {
		conn := next(ctx, spec)
		if own := metadata.ValueFromOutgoingContext(ctx, wire.KeyHeader); len(own) > 0 {
			conn.RequestHeader()[wire.KeyHeader] = own
		}
		return conn
	}
}

func (clientInterceptor) WrapStreamingHandler(next connect.StreamingHandlerFunc) connect.StreamingHandlerFunc {
	return next
}

// outgoing is one unary call, and all its attempts.
type outgoing struct {
	next connect.UnaryFunc
	req  connect.AnyRequest
	md   metadata.MD // the context's, which is for gRPC calls and not for this one
	sent client.Sending
	resp connect.AnyResponse
}

// invoke is a [grpc.UnaryInvoker].
func (out *outgoing) invoke(ctx context.Context, _ string, msg, _ any, _ *grpc.ClientConn, opts ...grpc.CallOption) (err error) {
	h := out.req.Header().Clone()
	out.sent = client.Send(ctx)
	if out.sent.Key != "" {
		defer out.sent.Done()
		h.Del(out.sent.Header)
		h[out.sent.Header] = []string{out.sent.Key}
		if ages := out.sent.Ages(h.Values(wire.AgeHeader)); len(ages) > 0 {
			h[http.CanonicalHeaderKey(wire.AgeHeader)] = ages
		}
	}

	var trailer http.Header
	out.resp, err = out.next(metadata.NewOutgoingContext(ctx, out.md), copyRequest(out.req, msg, h))
	if err == nil {
		trailer = out.resp.Trailer()
	} else if e, ok := errors.AsType[*connect.Error](err); ok {
		trailer = e.Meta()
	}
	for _, opt := range opts {
		if opt, ok := opt.(grpc.TrailerCallOption); ok {
			*opt.TrailerAddr = metadata.MD{
				wire.FinalTrailer:    trailer.Values(wire.FinalTrailer),
				wire.ObservedTrailer: trailer.Values(wire.ObservedTrailer),
				wire.PushbackTrailer: trailer.Values(wire.PushbackTrailer),
			}
		}
	}
	if err != nil {
		return wire.Wrapped{Err: err} // which gRPC's code can read
	}
	return nil
}

// fail returns the call's error as Connect's, and leaves a generated key in the request.
func (out *outgoing) fail(err error) error {
	keyed, hasKey := err.(client.KeyedError) //nolint:errorlint // Deeper ones are other calls'.
	if hasKey {
		err = keyed.Err
	}
	if wrapped, ok := err.(wire.Wrapped); ok { //nolint:errorlint // It is invoke's own.
		err = wrapped.Err
	} else {
		err = toConnect(err)
	}
	if !hasKey {
		return err
	}
	if h := out.req.Header(); out.sent.Key != "" && out.md[wire.KeyHeader] == nil && h.Get(out.sent.Header) == "" {
		h[out.sent.Header] = []string{keyed.Key}
	}
	keyed.Err = err
	return keyed
}
