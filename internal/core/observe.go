package core

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/wire"
)

// ErrUnseen is the error of a [Transport] that has not seen enough of an observed request
// to lend it to a key function.
var ErrUnseen = errors.New("the handler has not read the whole request")

// Observation is a call that its transport runs itself, with no guard. The transport calls
// Identify once it has the request, which may be inside Run. Nothing that happens here
// reaches the handler or the caller.
type Observation struct {
	guard   *Guard
	in      Call
	ctx     context.Context
	arrived time.Time
	// identity stays nil for a call that the guard would have passed straight to the handler.
	identity atomic.Pointer[observedIdentity]
}

// observedIdentity keeps nothing of the request, since it outlives the call.
type observedIdentity struct {
	scope, key string
	sum        engine.Sum
	refusal    *refusal
}

// Observe begins the observation of a call. Of its transport, only Fingerprint and Request are used.
func (g *Guard) Observe(ctx context.Context, in Call) *Observation {
	return &Observation{guard: g, in: in, ctx: ctx, arrived: time.Now()}
}

// Identify finds the call's key, scope and fingerprint, as [Guard.Serve] would.
func (o *Observation) Identify(h wire.Headers) {
	o.identify(func(c *call) (bad *refusal) {
		c.Key, bad = o.guard.keyOf(c.ctx, o.in, h)
		switch {
		case bad != nil:
			return bad
		case c.Key == "":
			o.guard.ReportKeyless(c.ctx, c.Method)
			return nil
		default:
			return c.identify(h)
		}
	})
}

// identify takes the key and the scope from what find sets in a call.
func (o *Observation) identify(find func(*call) *refusal) {
	defer func() {
		if p := recover(); p != nil {
			cause := fmt.Errorf("a scope or key function panicked: %v\n%s", p, debug.Stack())
			o.identity.Store(&observedIdentity{refusal: failure(codes.Internal, "the call could not be identified", cause)})
		}
	}()
	c := o.guard.newCall(o.ctx, o.in)
	id := &observedIdentity{refusal: find(c)}
	switch {
	case id.refusal != nil && errors.Is(id.refusal.cause, ErrUnseen):
		o.guard.Engine.DropObservation()
		return
	case id.refusal != nil:
	case c.Key == "":
		return
	default:
		sum, err := o.in.Transport.Fingerprint()
		if err != nil {
			id.refusal = &refusal{status: wire.StatusOf(err)}
		} else {
			id.refusal = c.keepRequest(c.ctx)
		}
		if id.refusal == nil {
			id.scope, id.key, id.sum = c.Scope, c.Key, engine.Sum{sum.Sorted, sum.GoOrder}
		}
	}
	o.identity.Store(id)
}

// MarksError reports whether the call's error, if it has one, needs [wire.ObservedTrailer].
// Without that, a client that has sent a key would take a retry to be safe.
func (o *Observation) MarksError(err error, h wire.Headers) bool {
	return err != nil && len(o.guard.SentKeys(h)) > 0
}

type observedKey struct{}

// observedContext leaves the key in the headers: the handler may have a use of its own for it,
// such as passing it on to a bank, and nothing else protects the call yet.
func observedContext(ctx context.Context) context.Context {
	return Keyless(context.WithValue(ctx, observedKey{}, true))
}

func isObserved(ctx context.Context) bool { return ctx.Value(observedKey{}) != nil }

// Run calls run, which runs the handler in ctx and returns what [Transport.Run] would.
// A panic goes on its way.
func (o *Observation) Run(ctx context.Context, run func(context.Context) error) {
	seen := engine.Observation{Policy: &o.in.Policy.Policy, Arrived: o.arrived, Panicked: true, Code: uint32(codes.Unknown)}
	defer func() {
		if id := o.identity.Load(); id != nil {
			seen.Ended, seen.Cancelled = time.Now(), ctx.Err() != nil
			o.report(id, seen)
		}
	}()
	ret, st := classifyError(run(observedContext(ctx)), o.in.Policy.Retryable, false)
	seen.Return, seen.Code, seen.Panicked = ret, uint32(st.Code()), false
}

// report hands the call to the engine, and later sends the event that would have ended it.
func (o *Observation) report(id *observedIdentity, seen engine.Observation) {
	g, ctx, p := o.guard, o.ctx, o.in.Policy // so that the callback does not keep the request
	seen.Identity, seen.Sum = engine.Identity{Scope: id.scope, Method: o.in.recordName(), Key: id.key}, id.sum
	g.Engine.Observe(ctx, seen, func(res engine.Result, replayedCode uint32) {
		var e engine.Event
		switch {
		case id.refusal != nil:
			e = id.refusal.observedEvent()
		case res.Reply == engine.ReplyOwn:
			e = endingEvent(res)
			e.Code = seen.Code
		case res.Reply == engine.ReplyRefusal:
			e = refusalFor(res.Reason, nil).observedEvent()
			e.NeedsOperator = res.NeedsOperator
		case p.RejectDuplicates && codes.Code(replayedCode) == codes.OK:
			e = refusalFor(engine.Duplicate, nil).observedEvent()
		default:
			e = engine.Event{Decision: engine.Replayed, Why: whyReplayed, Code: replayedCode}
		}
		e.Identity, e.Final, e.Observed, e.Duration = seen.Identity, true, true, seen.Ended.Sub(seen.Arrived)
		g.Report(ctx, e)
	})
}

func (r *refusal) observedEvent() engine.Event {
	e := r.event()
	e.Code = uint32(r.status.Code())
	return e
}

// ObserveFunc returns fn, observed as an operation that [Guard.Do] would have been given.
func ObserveFunc[T any](g *Guard, in Call, scope, key string, fn func(context.Context) (T, error)) func(context.Context) (T, error) {
	return func(ctx context.Context) (result T, err error) {
		o := g.Observe(ctx, in)
		o.identify(func(c *call) *refusal {
			c.Scope, c.Key = scope, key
			return checkOperation(scope, in.Method, key)
		})
		o.Run(ctx, func(ctx context.Context) error {
			result, err = fn(ctx)
			return err
		})
		return result, err
	}
}

// ObserveUnguardedStream reports a stream that [Guard.RefuseStream] would have refused, and
// returns the context for its handler.
func (g *Guard) ObserveUnguardedStream(ctx context.Context, method string, p *policy.Policy, h wire.Headers) context.Context {
	if bad := g.checkStream(method, p, h); bad != nil {
		o := g.Observe(ctx, Call{Method: method, Policy: p})
		o.report(&observedIdentity{refusal: bad}, engine.Observation{Arrived: o.arrived, Ended: o.arrived})
	}
	return observedContext(ctx)
}
