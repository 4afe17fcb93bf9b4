package engine

import (
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/idempotency/idempotency/store"
)

// Query is a question about a key, from somebody who does not have its request.
type Query struct {
	Identity
	// Policy gives the TTL, the unknown TTL, the lease and SingleTransaction.
	Policy Policy
	// FirstSent is as in [Request]. With none, a free key is only described, and is not cancelled.
	FirstSent time.Time
	// Cancel, if not nil, is the answer to give the key if it has never run.
	Cancel *Verdict
}

// cancelWait is how long a cancellation waits for a key that is held, since the holder
// may be another query.
const cancelWait = 250 * time.Millisecond

// cancelledTTL is how long a key stays cancelled.
func (p *Policy) cancelledTTL() time.Duration { return max(p.TTL, p.UnknownTTL) }

// mayBeCancelled reports whether a forgotten key is so old that a cancellation of it would have
// expired. Only an operator may let such a key run.
func (c *claim) mayBeCancelled(p *Policy) bool {
	return c.cause == CauseForgotten && time.Since(c.started) > p.cancelledTTL()
}

// Query says what has become of a key, and may cancel it. Unlike [Engine.Inspect], it says
// "absent" of a dated key only if that has never run. If it fails, the reason is [StoreUnavailable].
//
// A free key is claimed as it is for a call, so the store chooses between a query and a call as
// it does between two calls. A claim is also the only way to learn how far back a store vouches.
// This claim has no TTL beyond its lease, so a server that dies with it leaves the key free.
func (e *Engine) Query(ctx context.Context, q Query) (Entry, error) {
	if !e.admission.enter() {
		return Entry{}, errClosed
	}
	defer e.admission.leave()
	p := &Policy{Lease: q.Policy.Lease, Wait: cancelWait, MaxAbandoned: math.MaxInt32}
	// A claim would fail the transaction of a call that has none. Only a cancellation should.
	p.SingleTransaction = q.Policy.SingleTransaction && q.Cancel == nil
	c := newCall(ctx, e, &Request{Identity: q.Identity, Policy: p, Work: anyRequest{}, Arrived: time.Now()}, q.callID())
	defer c.waiter.end()

	c.observe(e.saver.unsavedAnswer(c.id), nil)
	if c.seen.state == free {
		c.reread()
	}
	for {
		switch seen := &c.seen; {
		case seen.state == free && q.FirstSent.IsZero():
			return c.describeFree()
		case seen.state == free:
			c.acquire()
		case seen.state == running && q.Cancel != nil && c.pause():
			c.reread()
		case seen.state == owned:
			if entry, err := c.endQuery(&q); entry.State != "" || err != nil {
				return entry, err
			}
		case seen.state == unreachable, seen.state == overloaded:
			return Entry{}, seen.err
		case seen.state == running && seen.record.State != store.Held: // locked by a transaction
			return Entry{Claim: Claim{Identity: q.Identity, ID: c.id}, State: StateRunning}, nil
		default:
			return e.describe(q.Identity, c.id, seen.record), nil
		}
	}
}

// anyRequest is the [Work] of a query, which never runs or reconciles.
type anyRequest struct{ Work }

func (anyRequest) Matches(Sum) bool { return true }

// endQuery ends a query's claim of a key that was free. It returns the key's entry if the key
// is left free. Otherwise it returns the zero Entry, and c.seen is the key's new state.
func (c *call) endQuery(q *Query) (Entry, error) {
	l, since := c.lease, c.seen.freeSince(q.FirstSent)
	entry, err := c.describeFree()
	forgotten := entry.State == StateAbsent && mayBeForgotten(since, l.vouchedSince, q.Policy.TTL)
	if entry.State == StateAbsent && !forgotten && err == nil {
		since, err = c.observedRun()
		forgotten = !since.IsZero()
	}
	if forgotten {
		entry.State, entry.Cause, entry.Started = StateUnknown, CauseForgotten, since
	}
	if err != nil || q.Cancel == nil || entry.Cause == CauseUnfinished {
		c.giveBack()
		return entry, err
	}

	var next store.Record
	var event Event
	if forgotten { // as it would be after a retry of that age
		l.policy, l.claim.ttl = &q.Policy, q.Policy.TTL
		next = l.forgotten(since)
		event = Event{Decision: LeftUnknown, Cause: CauseForgotten, NeedsOperator: true, Why: "the key was not cancelled, because the store may have forgotten it"}
	} else {
		// With no fingerprint, it is the answer to every request.
		next = store.Record{State: store.Done, TTL: q.Policy.cancelledTTL()}
		next.Data, err = sealAnswer(c.engine.keys, c.id, Sum{}, q.Cancel.Answer)
		event = Event{Decision: CancelledKey, Code: q.Cancel.Code, Why: "the key had not run, and now cannot", Size: len(next.Data)}
	}
	// There is one try. A pending answer would be given out before the store had it.
	var found store.Record
	if err == nil {
		found, err = c.engine.saver.saveVerdict(c.ctx, c.store, c.id, &snapshot{record: store.Record{Version: l.version}, claim: l.claim}, next)
	}
	if err != nil {
		c.releaseUnused(err)
	} else if found.Is(next) {
		found.TTL = next.TTL // which a store need not return
		c.events.send(event)
	}
	c.observe(found, err)
	return Entry{}, nil
}

// describeFree returns the entry of a key that is free. An earlier release frees the key of a
// call that has finished steps, so such a key is unfinished.
func (c *call) describeFree() (Entry, error) {
	entry := c.engine.describe(c.Identity, c.id, c.seen.record)
	paths, err := c.engine.readIndex(c.ctx, c.store, c.id)
	if err == nil && len(paths) > 0 {
		entry.Steps, err = c.engine.getSteps(c.ctx, c.store, c.Identity, c.id, paths)
		entry.Steps = slices.DeleteFunc(entry.Steps, func(step Entry) bool { return step.State == StateAbsent })
	}
	if errors.Is(err, errIndexUnreadable) || err == nil && len(entry.Steps) > 0 {
		entry.State, entry.Cause, err = StateUnknown, CauseUnfinished, nil
	}
	return entry, err
}

// giveBack ends a query's claim. A release that was there before keeps its data and its
// date, which say when the key was last known to be free.
func (c *call) giveBack() {
	l := c.lease
	if l.unclaimed {
		return
	}
	l.unused = true
	next := releasedUnchecked(l.owner)
	if was := l.replaced; was.State == store.Released {
		next.Data, next.TTL = was.Data, max(was.TTL, time.Millisecond)
	}
	c.engine.saver.save(&save{lease: l, next: next}, true)
}
