package idempotency

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/fingerprint"
	"github.com/idempotency/idempotency/store"
)

// UnaryServerInterceptor returns the interceptor that guards unary calls.
// Authentication and panic recovery go before it in the chain, and anything
// that turns the handler's errors into statuses goes after it.
func (g *Guard) UnaryServerInterceptor() grpc.UnaryServerInterceptor {
	return g.intercept
}

// call is one attempt at a keyed call.
type call struct {
	g       *Guard
	policy  *policy
	ctx     context.Context
	req     any
	info    *grpc.UnaryServerInfo
	handler grpc.UnaryHandler
	start   time.Time

	scope, key string
	id         store.ID
	sum        fingerprint.Sum

	flight flight
	wait   wait
}

func (g *Guard) intercept(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	p := g.policies.lookup(g.config, info.FullMethod, req)
	if p.off {
		return handler(ctx, req)
	}
	if ex := executionFrom(ctx); ex != nil && ex.method == info.FullMethod {
		return nil, NotExecuted(status.Error(codes.Internal,
			"idempotency: the server has two guards on this method; install the interceptor once"))
	}
	key, err := g.keyOf(ctx, p, req)
	if key == "" && err == nil {
		return handler(ctx, req)
	}

	c := &call{g: g, policy: p, ctx: ctx, req: req, info: info, handler: handler, start: time.Now(), key: key}
	if err == nil {
		err = c.identify()
	}
	if err != nil {
		return c.reject(err)
	}
	// A write that is retried in the background keeps c, and may for hours.
	defer func() { c.req = nil }()
	// Of the duplicates on this server, one at a time goes on to decide.
	return c.coalesce()
}

// decide takes a key from whatever state it is in to an answer for this call.
func (c *call) decide() (any, error) {
	if unsaved := c.g.backlog.answer(c.id); unsaved != nil {
		return c.replay(unsaved)
	}
	// The first claim is also the first look at the record.
	owned, rec, err := c.claim(store.Record{}, 1)
	for owned == nil {
		if errors.Is(err, store.ErrBusy) {
			if !c.pause() {
				return c.refuse(inProgress, nil)
			}
			rec, err = c.g.get(c.storeContext(), c.id)
			continue
		}
		if err != nil {
			return c.refuseShared(storeUnavailable, err)
		}

		switch rec.State {
		case store.Done:
			return c.replay(rec.Data)
		case store.Absent, store.Released:
			owned, rec, err = c.claim(rec, 1)
		default:
			var holder claimInfo
			if holder, err = decodeClaim(c.id, rec.Data); err != nil {
				return c.refuseShared(resultLost, err)
			}
			switch {
			case !c.sum.Matches(holder.sum):
				return c.refuseShared(keyReused, nil)
			case rec.Lease > 0, c.wait.tooEarly == rec.Version && !longSilent(rec, holder):
				err = store.ErrBusy // running
			case c.policy.rerun:
				owned, rec, err = c.claim(rec, holder.attempt+1)
			case c.policy.reconcile == nil:
				return c.refuseShared(outcomeUnknown, nil)
			default:
				verdict, doubt := c.reconcile(holder)
				switch {
				case doubt != nil || verdict.cannotTell():
					return c.refuseShared(outcomeUnknown, doubt)
				case !verdict.nothingHappened:
					rec, err = c.adopt(rec, verdict)
				case longSilent(rec, holder):
					owned, rec, err = c.claim(rec, holder.attempt+1)
				default:
					c.wait.tooEarly = rec.Version // ask again when it can be believed
				}
			}
		}
	}
	return c.run(owned)
}

// longSilent reports whether a whole lease had passed since the lapse when rec
// was read. Until then its owner may only be slow, and "nothing happened" may
// be about to become false.
func longSilent(rec store.Record, holder claimInfo) bool { return -rec.Lease >= holder.lease }

// run runs the handler under a claim, and records how it ended.
func (c *call) run(owned *claim) (any, error) {
	c.endWait()
	ex := c.newExecution(owned)
	var next store.Record
	defer func() {
		if next.State == store.Absent { // a panic or a Goexit, which goes on its way
			ex.end()
			_, _ = owned.finish(owned.abandoned())
			c.report(Event{Decision: LeftUnknown, Final: true, Code: codes.Unknown, Why: "the handler panicked"})
		}
	}()
	resp, err := ex.invoke()

	end := c.judge(err, ex.end())
	switch end.decision {
	case Executed:
		next = store.Record{State: store.Done, TTL: c.policy.ttl, Data: ex.encode(resp, end.status)}
	case Released:
		next = owned.undone()
	default:
		next = owned.abandoned()
	}

	// The answer is saved before it is sent. If the store fails, it is sent all
	// the same, and the write goes on in the background.
	rec, err := owned.finish(next)
	switch {
	case owned.commits.has(rec):
		return ex.sendCommitted(rec.Data, resp, end)
	case end.decision == Executed && !rec.Is(next) && (err == nil || owned.lost()):
		return ex.awaitOtherOwner(rec, resp, end, next)
	case err != nil && ex.commitInDoubt(resp, end):
		return c.refuse(outcomeUnknown, nil)
	case rec.State == store.Done && !rec.Is(next):
		return c.replay(rec.Data) // another owner has answered
	default:
		return ex.send(resp, end, next.Data)
	}
}
