package engine

import (
	"context"
	"errors"

	"github.com/idempotency/idempotency/store"
)

// ErrNoCommit is the error of a handler that has broken the promise of
// [Policy.SingleTransaction].
var ErrNoCommit = errors.New("the handler succeeded without Complete, which WithSingleTransaction requires")

// skipClaim lets a call run with no claim, if its key is free. It reports false
// if a free key needs one after all: because only a claim can show it to be
// forgotten, or because the store says so.
func (c *call) skipClaim() bool {
	h := c.history()
	if h.err != nil { // It may only replay. A claim would be given back at once, and a crash would leave it unknown.
		c.observe(c.store.get(c.ctx, c.id))
		if c.seen.state == free {
			c.seen = cannotRun(h.err)
		}
		return true
	}
	if !h.firstSent.IsZero() && mayBeForgotten(h.firstSent, h.vouchedSince, c.Policy.TTL) {
		return false
	}
	// The read spares a retry a run that would be rolled back. An engine's first one
	// also learns whether its store can do without claims.
	if !h.first || !c.engine.claimsOptional.Load() {
		before := c.seen.record
		c.observe(c.store.get(c.ctx, c.id))
		if c.seen.state != free {
			return true
		}
		if c.seen.record.NeedsClaim {
			c.seen.record = before
			return false
		}
		c.engine.claimsOptional.Store(true)
	}
	c.lease = c.newLease()
	c.lease.unclaimed, c.lease.expires = true, h.expires
	c.seen.state = owned
	return true
}

// concludeUnclaimed is conclude for a handler that ran with no claim.
func (c *call) concludeUnclaimed(l *lease, ret Return, ending Ending, answer Answer) Result {
	// To read the key would cost every call a round trip. If the transaction has rolled back
	// after all, the key is free, and a retry runs.
	if res, ok := c.agreedCommit(l); ok && ending == Completed {
		if c.steps != nil { // But no retry would run a step whose call has its answer, so the call checks.
			res.openCommits = []*save{{lease: l, next: releasedUnchecked(l.owner)}}
		}
		return res
	}
	w := &save{lease: l}
	switch {
	case ret == Response:
		w.next = l.unknown(CauseError, nil) // its effects are not tied to a record
		c.engine.saver.save(w, true)
	case ending == Answered:
		w.answer = answer
		c.engine.saver.save(w, true)
	default: // There is nothing to save, but the transaction or a duplicate may have committed.
		w.found, w.err = c.store.get(context.WithoutCancel(c.ctx), c.id)
	}

	outcome := l.outcome(w.next, w.found, w.err)
	if errors.Is(w.err, store.ErrBusy) {
		outcome = otherRunning // in a transaction that has not ended
	}
	if ret == Response && outcome != committed && outcome != otherAnswer {
		c.events.send(Event{Decision: SaveFailed, Why: ErrNoCommit.Error(), Err: w.err})
		return Result{Reason: OutcomeUnknown, Err: ErrNoCommit, Ending: Broke, Cause: CauseError, NeedsOperator: true}
	}
	ending, reply, reason := replyForUnclaimed(ending, outcome, l.takenCommit() != nil)
	res := c.resultAfterRun(ending, reply, reason, w.next, w.found)
	if reply == ReplyRefusal {
		res.Err = w.err
	}
	if w.err != nil {
		res.record = nil
	}
	return res
}
