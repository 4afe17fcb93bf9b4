// Package core is the part of a guard that every transport shares. It finds a call's key
// and scope, applies its policy, takes it through the engine, and reports how it ended.
//
// A transport implements [Transport] for one call, and passes that to [Guard.Serve], or to
// [Guard.Do] if the call has no headers. It then sends the [Reply] in its own way. Nothing
// here asks which transport a call came by. An error's common form is a gRPC status.
package core

import (
	"context"
	"crypto/rand"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/client"
	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/fingerprint"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/wire"
)

// Guard is the inside of an idempotency.Guard.
type Guard struct {
	Engine    *engine.Engine
	Policies  *policy.Set
	KeyHeader string
	Scope     func(context.Context) (string, error)
	// Encrypted says that stored answers are, and so may hold credentials.
	Encrypted bool

	Report        func(context.Context, engine.Event)
	ReportKeyless func(ctx context.Context, method string)
}

// Transport is one call, as its transport presents it.
type Transport interface {
	// Fingerprint hashes the request. It is called once the caller is known. Its error
	// is sent to the caller, and is a gRPC status.
	Fingerprint() (fingerprint.Sum, error)
	// Request lends the request to a key function or a reconciler. Each call gives
	// use the whole request, however much of it an earlier user has read.
	Request(ctx context.Context, use func(ctx context.Context, req any)) error
	// Run runs the handler, and is called at most once. It returns the handler's error as
	// it is, and the rest of what the handler has produced.
	Run(ctx context.Context) (Answer, error)
	// Encode checks what was given to Complete or Succeeded, and makes it an answer
	// with the headers and trailers that the handler has set so far.
	Encode(result any) (Answer, error)
	// Decode reads a stored answer for the reply, and sets a protobuf response's Message.
	// If it fails, the caller gets RESULT_LOST, unless the error has a reason of its own.
	Decode(*Answer) error
}

// Call is a call that a transport has received.
type Call struct {
	Method    string
	Policy    *policy.Policy
	Transport Transport
	// ResultType describes a function's result to an operator. A method has none.
	ResultType string
}

// Serve takes a call that has headers through the guard. If the call has no key, or its
// method is off, Serve does nothing and reports false. The transport then runs the handler
// itself, with the context from [Guard.Unguarded].
func (g *Guard) Serve(ctx context.Context, in Call, h wire.Headers) (_ Reply, guarded bool) {
	if in.Policy.Off {
		return Reply{}, false
	}
	if outer := engine.AttemptFrom(ctx); outer != nil && outer.Method == in.Policy.RecordName() {
		st := status.New(codes.Internal, "idempotency: the server has two guards on this method; install the interceptor once")
		// Another request comes from the handler itself, which may have had its effect.
		return Reply{Answer: Answer{Status: st}, notExecuted: sameRequest(outer.Work.(*call).transport, in.Transport)}, true
	}
	key, bad := g.keyOf(ctx, in, h)
	if key == "" && bad == nil {
		g.ReportKeyless(ctx, in.Policy.RecordName())
		if in.Policy.Resume == nil {
			return Reply{}, false
		}
		key = rand.Text() // so that this call ends too
	}
	c := g.newCall(ctx, in)
	c.Key = key
	if bad == nil {
		bad = c.identify(h)
	}
	if bad != nil {
		return c.refuse(bad), true
	}
	return c.run(g.hideKey(ctx)), true
}

// Do takes a call through the guard under a scope and a key that the program has chosen, and
// returns once the result is saved. firstSent is zero if the call's age is not known.
func (g *Guard) Do(ctx context.Context, in Call, scope, key string, firstSent time.Time) Reply {
	c := g.newCall(ctx, in)
	if bad := checkOperation(scope, in.Method, key); bad != nil {
		return c.refuse(bad)
	}
	c.Scope, c.Key, c.WaitForSave = scope, key, true
	if !firstSent.IsZero() {
		// A date in the future is from a clock that is at least that far out.
		c.setAge(time.Since(firstSent).Abs())
	}
	return c.run(ctx)
}

// RefuseStream returns the reply for a stream that is not guarded, if that has a key
// which would make it look guarded. Methods that are off may have one.
func (g *Guard) RefuseStream(ctx context.Context, method string, p *policy.Policy, h wire.Headers) (_ Reply, refused bool) {
	switch bad := g.checkStream(method, p, h); {
	case bad == nil:
		return Reply{}, false
	case wire.ReasonOf(bad.status) == "":
		return Reply{Answer: Answer{Status: bad.status}}, true
	default:
		return g.newCall(ctx, Call{Method: method, Policy: p}).refuse(bad), true
	}
}

func (g *Guard) checkStream(method string, p *policy.Policy, h wire.Headers) *refusal {
	if p.Named && !p.Off && p.Streams && (p.Required || p.KeyField != 0 || p.KeyFunc != nil) {
		// The stream has come through Connect or an unknown-service handler, where a key
		// in the request would go unseen.
		return failure(codes.Internal, "this stream's policy needs it to be registered on a grpc-go server", nil)
	}
	if p.Off || len(g.SentKeys(h)) == 0 || strings.HasPrefix(method, policy.ReflectionServices) || strings.HasPrefix(method, policy.HealthService) {
		return nil
	}
	return unusableKey("this streaming method is not guarded, so a key cannot protect it; call it without one")
}

// SentKeys returns the keys in a call's headers. If the guard has a header name of its
// own, the usual one still counts, so that a client that was not told stays protected.
func (g *Guard) SentKeys(h wire.Headers) []string {
	values := h.Values(g.KeyHeader)
	if len(values) == 0 && g.KeyHeader != wire.KeyHeader {
		return h.Values(wire.KeyHeader)
	}
	return values
}

// Unguarded returns the context for a handler that runs without the guard.
func (g *Guard) Unguarded(ctx context.Context) context.Context {
	if len(g.SentKeys(wire.Metadata(ctx))) > 0 {
		ctx = g.hideKey(ctx)
	}
	return Keyless(ctx)
}

// hideKey makes it safe for a handler to forward its gRPC metadata. An outer
// interceptor may have done the forwarding already.
func (g *Guard) hideKey(ctx context.Context) context.Context {
	if md, ok := metadata.FromIncomingContext(ctx); ok {
		ctx = metadata.NewIncomingContext(ctx, wire.Strip(md, g.KeyHeader))
	}
	if md, ok := metadata.FromOutgoingContext(ctx); ok {
		ctx = client.WithoutKey(metadata.NewOutgoingContext(ctx, wire.Strip(md, g.KeyHeader)))
	}
	return ctx
}

// Handle is how a transport in another package reaches the [Guard] inside a public one,
// whose options are of type Option. It exports nothing, so a public type can embed it.
type Handle[Option any] struct {
	guard         *Guard
	policyOptions func([]Option) ([]policy.Option, error)
}

// NewHandle returns the handle of g. policyOptions fails for an option that is guard-wide.
func NewHandle[Option any](g *Guard, policyOptions func([]Option) ([]policy.Option, error)) Handle[Option] {
	return Handle[Option]{g, policyOptions}
}

func (h *Handle[Option]) handle() *Handle[Option] { return h }

// Open returns what [NewHandle] was given.
func Open[Option any](public interface{ handle() *Handle[Option] }) (*Guard, func([]Option) ([]policy.Option, error)) {
	return public.handle().guard, public.handle().policyOptions
}
