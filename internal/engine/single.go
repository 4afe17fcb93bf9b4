package engine

import (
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
	h := c.past()
	if !h.firstSent.IsZero() && forgettable(h.firstSent, h.vouchedSince, c.Policy.TTL) || h.err != nil {
		return false
	}
	// The look spares a retry a run that would be rolled back. An engine's first one
	// also learns whether its store can do without claims.
	if e := c.engine; !h.first || !e.claimsOptional.Load() {
		before := c.seen.record
		if c.read(e.store.get(c.storeCtx, c.id)); c.seen.state != free {
			return true
		}
		if c.seen.record.NeedsClaim {
			c.seen.record = before
			return false
		}
		e.claimsOptional.Store(true)
	}
	c.lease = c.newLease()
	c.lease.unclaimed, c.lease.expires = true, h.expires
	c.seen.state = owned
	return true
}

// concludeUnclaimed is conclude for a handler that ran with no claim. Nothing is
// retried in the background, since the key's state does not rest on it.
func (c *call) concludeUnclaimed(l *lease, ret Return, ending Ending, answer Answer) Result {
	l.stop()
	if res, ok := c.agreedCommit(l, ending); ok {
		return res
	}
	var next, rec store.Record
	var err error
	switch {
	case ret == Response:
		next = l.abandoned(CauseError, nil) // its effects are not tied to a record
	case ending == Answered:
		next = l.answered(c.engine.saver.seal(&c.events, l, answer))
	}
	if next.State == store.Absent {
		rec, err = c.engine.store.Get(c.engine.store.detached(c.storeCtx), c.id)
	} else {
		rec, err = c.engine.saver.try(c.storeCtx, l, next)
	}

	found := l.outcome(next, rec, err)
	if errors.Is(err, store.ErrBusy) {
		found = otherRunning // in a transaction that has not ended
	}
	if ret == Response && found != committed && found != otherAnswer {
		c.events.send(Event{Decision: SaveFailed, Why: ErrNoCommit.Error(), Err: err})
		return Result{Reason: OutcomeUnknown, Err: ErrNoCommit, Ending: Broke, Cause: CauseError, NeedsOperator: true}
	}
	ending, told, reason := tellUnclaimed(ending, found, l.lastCommit(true) != nil)
	res := c.told(told, reason, next, rec, err)
	if res.Ending = ending; told == TellOwn && ending.Unknown() {
		res.Cause = causes[ending]
	}
	return res
}
