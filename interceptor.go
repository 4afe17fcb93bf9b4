package idempotency

import (
	"context"
	"fmt"

	"google.golang.org/grpc"

	"github.com/idempotency/idempotency/internal/core"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/wire"
)

// UnaryServerInterceptor returns the interceptor that guards unary calls.
// Authentication and panic recovery go before it in the chain, and anything
// that turns the handler's errors into statuses goes after it.
func (g *Guard) UnaryServerInterceptor() grpc.UnaryServerInterceptor {
	return func(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		p := g.core.Policies.For(info.FullMethod, req)
		c := &unaryCall{grpcCall: newGRPCCall(ctx, p, info.FullMethod, info.Server, req), handler: handler}
		in := core.Call{Method: info.FullMethod, Policy: p, Transport: c}
		if p.Observes() {
			return g.core.ObserveUnary(ctx, in, req, handler)
		}
		reply, guarded := g.core.Serve(ctx, in, wire.Metadata(ctx))
		if !guarded {
			return handler(g.core.Unguarded(ctx), req)
		}
		sendMetadata(ctx, &reply)
		switch {
		case reply.Status != nil:
			return nil, reply.Err()
		case reply.Own:
			return c.resp, nil
		default:
			return policy.AsGoValue(reply.Message), nil
		}
	}
}

// grpcCall is what unary calls and streams have in common, as a [core.Transport].
type grpcCall struct {
	core.Protobuf
	recorder recorder
}

func newGRPCCall(ctx context.Context, p *policy.Policy, method string, server, req any) grpcCall {
	return grpcCall{core.Protobuf{Policy: p, Req: req, Server: server}, recorder{method: method, caller: ctx}}
}

// Request keeps any headers that a reconciler sets away from the caller and the answer.
func (c *grpcCall) Request(ctx context.Context, use func(context.Context, any)) error {
	discard := &recorder{method: c.recorder.method, caller: c.recorder.caller}
	return c.Protobuf.Request(grpc.NewContextWithServerTransportStream(ctx, discard), use)
}

// unaryCall is the [core.Transport] of a unary gRPC call.
type unaryCall struct {
	grpcCall
	handler grpc.UnaryHandler
	resp    any
}

func (c *unaryCall) Run(ctx context.Context) (_ core.Answer, err error) {
	c.resp, err = c.handler(grpc.NewContextWithServerTransportStream(ctx, &c.recorder), c.Req)
	return c.recorder.answer(c.Body(c.resp)), err
}

func (c *unaryCall) Encode(result any) (core.Answer, error) {
	a, err := c.Protobuf.Encode(result)
	return c.recorder.answer(a.Body), err
}

// MethodPolicy is how one method, operation or route is guarded.
type MethodPolicy struct {
	Method string
	// Guarded says that a keyed call runs once, and KeyRequired that any other is refused.
	Guarded, KeyRequired bool
	// Observed says that the method is under [WithObserveOnly], and so is not guarded.
	Observed bool
	// Summary is the whole policy, for people: the key, the TTL and whatever differs
	// from the defaults. Its wording may change.
	Summary string
}

// Check fails if a [ForMethod] names nothing that is served, as a misspelt service
// would, or if a policy does not fit its method. With or without an error, it lists
// each method's policy, in order of name.
//
// services is a gRPC server's GetServiceInfo, once everything is registered. others
// are the names that it lacks: those of each [Operation], HTTP route and Connect
// procedure. Check cannot tell whether the interceptors are installed. Afterwards,
// [Guard.Cancel] and [Guard.KeyService] serve only these names, and HTTP routes.
func (g *Guard) Check(services map[string]grpc.ServiceInfo, others ...string) ([]MethodPolicy, error) {
	served, err := g.core.Policies.CheckServed(services, others)
	list := make([]MethodPolicy, len(served))
	for i, s := range served {
		list[i] = MethodPolicy(s)
	}
	if err != nil {
		err = fmt.Errorf("idempotency: %w", err)
	}
	return list, err
}
