// Package idemconnect makes a retried Connect call run once.
//
// [NewInterceptor] puts an [idempotency.Guard] in front of Connect handlers, in the
// Connect, gRPC and gRPC-Web protocols. It shares records with the guard's gRPC
// interceptor, so a call that was first made through one replays through the other.
// [NewRetryInterceptor] and [NewClientInterceptor] give a client's calls their keys.
//
// Everything in package idempotency that takes a handler's context or an error,
// such as [idempotency.Step] and [idempotency.Reason], works with Connect's.
package idemconnect

import (
	"context"
	"errors"
	"net/http"

	"connectrpc.com/connect"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/core"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/wire"
)

// NewInterceptor returns the interceptor that guards a handler's unary calls.
// Authentication and [connect.WithRecover] go before it, and anything that turns
// the handler's errors into Connect's goes after it. A streaming call that carries
// a key is refused with [idempotency.ReasonKeyInvalid].
//
// For a call that has a key, earlier interceptors get a [connect.AnyResponse] that
// is not a *[connect.Response]; its Any method gives the message. Headers that they
// set are not stored. What the handler sets on its response, on its error's Meta and on
// its CallInfo is. With an error, the caller finds the trailers in Meta.
//
// In a call that has a key, an error with a gRPC status keeps its code, as those of
// [idempotency.Permanent] and [idempotency.Step] do. With no key, a step's error still does,
// but Connect sends any other error that is not its own as unknown. The handler does not see
// the key in its request's headers, so it can pass the request on.
//
// It panics if guard is nil.
func NewInterceptor(guard *idempotency.Guard) connect.Interceptor {
	if guard == nil {
		panic("idemconnect: the guard is nil")
	}
	inner, _ := core.Open(guard)
	return server{inner}
}

// WithTLSState wraps a Connect handler, or the mux that it is on, so that
// [idempotency.CertificateScope] sees the caller's certificate. Connect does not
// show it to interceptors.
func WithTLSState(h http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		h.ServeHTTP(w, r.WithContext(core.WithTLS(r.Context(), r.TLS)))
	})
}

type server struct{ guard *core.Guard }

func (s server) WrapUnary(next connect.UnaryFunc) connect.UnaryFunc {
	return func(ctx context.Context, req connect.AnyRequest) (connect.AnyResponse, error) {
		if req.Spec().IsClient {
			return nil, connect.NewError(connect.CodeFailedPrecondition,
				errors.New("idempotency: NewInterceptor is for handlers; give a client NewRetryInterceptor or NewClientInterceptor"))
		}
		method := req.Spec().Procedure
		p := s.guard.Policies.For(method, req.Any())
		c := &call{Protobuf: core.Protobuf{Policy: p, Req: req.Any()}, next: next, req: req, keyHeader: s.guard.KeyHeader}
		c.callerInfo, _ = connect.CallInfoForHandlerContext(ctx)

		in := core.Call{Method: method, Policy: p, Transport: c}
		if p.Observes() {
			return s.observe(ctx, in, c)
		}
		reply, guarded := s.guard.Serve(ctx, in, wire.HTTPHeaders(req.Header()))
		switch {
		case guarded:
			return c.respond(&reply)
		case p.Off:
			return keepStatus(c.runWithoutKey(s.guard.Unguarded(ctx)))
		default:
			return keepStatus(next(s.guard.Unguarded(ctx), req))
		}
	}
}

// keepStatus gives the error of a step its code in a call that has no key, as in one that has.
func keepStatus(resp connect.AnyResponse, err error) (connect.AnyResponse, error) {
	if errors.As(err, new(*core.ResultError)) && !errors.As(err, new(*connect.Error)) {
		return resp, toConnect(err)
	}
	return resp, err
}

func (server) WrapStreamingClient(next connect.StreamingClientFunc) connect.StreamingClientFunc {
	return next
}

// WrapStreamingHandler refuses a key, since no Connect stream is guarded.
func (s server) WrapStreamingHandler(next connect.StreamingHandlerFunc) connect.StreamingHandlerFunc {
	return func(ctx context.Context, conn connect.StreamingHandlerConn) error {
		method := conn.Spec().Procedure
		p, headers := s.guard.Policies.ForStream(method, nil), wire.HTTPHeaders(conn.RequestHeader())
		if p.Observes() {
			return next(s.guard.ObserveUnguardedStream(ctx, method, p, headers), conn)
		}
		reply, refused := s.guard.RefuseStream(ctx, method, p, headers)
		if !refused {
			return next(s.guard.Unguarded(ctx), conn)
		}
		_, trailer := reply.Metadata()
		refusal := toConnect(reply.Err())
		addMetadata(refusal.Meta(), trailer)
		return refusal
	}
}

// call is the [core.Transport] of a unary call.
type call struct {
	core.Protobuf
	next       connect.UnaryFunc
	req        connect.AnyRequest
	callerInfo connect.CallInfo // nil unless the call came through a connect.Handler
	keyHeader  string

	// The handler sets headers and trailers in these maps, not in callerInfo's. So what
	// earlier interceptors have set is no part of the answer, and what the handler sets is
	// held back until it is known to be. They are nil for a call that is not guarded.
	header, trailer http.Header
	msg             any
}

// runWithoutKey gives the handler a copy of the request's headers, without the key. The
// handler may pass its request on to a client, and outer middleware may be reading the
// original headers.
func (c *call) runWithoutKey(ctx context.Context) (connect.AnyResponse, error) {
	req := copyRequest(c.req, c.req.Any(), wire.StripHTTP(c.req.Header(), c.keyHeader))
	if c.callerInfo != nil {
		ctx = &callInfoContext{ctx, &callInfo{c.callerInfo, req.Header(), c.header, c.trailer}}
	}
	return c.next(ctx, req)
}

// Run implements [core.Transport].
func (c *call) Run(ctx context.Context) (core.Answer, error) {
	c.header, c.trailer = http.Header{}, http.Header{}
	returned := false
	defer func() {
		if !returned && c.callerInfo != nil { // A recovery sends what a handler had set before its panic.
			addMetadata(c.callerInfo.ResponseHeader(), appendHeader(nil, c.header))
			addMetadata(c.callerInfo.ResponseTrailer(), appendHeader(nil, c.trailer))
		}
	}()
	resp, err := c.runWithoutKey(ctx)
	returned = true
	a := c.answer(core.Body{})
	if err == nil {
		c.msg = resp.Any()
		return core.Answer{Header: appendHeader(a.Header, resp.Header()), Trailer: appendHeader(a.Trailer, resp.Trailer()), Body: c.Body(c.msg)}, nil
	}
	// Connect does not send the metadata of an error that a client has received.
	if e, ok := errors.AsType[*connect.Error](err); ok && e != nil && !connect.IsWireError(e) {
		a.Trailer = appendHeader(a.Trailer, e.Meta())
	}
	return a, err
}

// Encode implements [core.Transport].
func (c *call) Encode(result any) (core.Answer, error) {
	a, err := c.Protobuf.Encode(result)
	return c.answer(a.Body), err
}

func (c *call) answer(body core.Body) core.Answer {
	return core.Answer{Header: appendHeader(nil, c.header), Trailer: appendHeader(nil, c.trailer), Body: body}
}

func (c *call) respond(reply *core.Reply) (connect.AnyResponse, error) {
	header, trailer := reply.Metadata()
	if reply.Status == nil {
		resp := &response{msg: c.msg}
		if !reply.Own {
			resp.msg = policy.AsGoValue(reply.Message)
		}
		addMetadata(resp.Header(), header)
		addMetadata(resp.Trailer(), trailer)
		return resp, nil
	}
	e := toConnect(reply.Err())
	header, trailer = metadata.Join(header, reply.FailureHeader), metadata.Join(trailer, reply.FailureTrailer)
	if c.callerInfo != nil {
		addMetadata(c.callerInfo.ResponseHeader(), header)
	} else {
		addMetadata(e.Meta(), header)
	}
	addMetadata(e.Meta(), trailer)
	return nil, e
}

// response stands in for a *connect.Response[T], which cannot be made for a replay
// without knowing T. The first caller gets one too, so that an earlier interceptor
// cannot treat the two differently.
type response struct {
	connect.Response[struct{}]
	msg any
}

func (r *response) Any() any { return r.msg }
