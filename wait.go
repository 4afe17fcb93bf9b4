package idempotency

import (
	"time"

	"github.com/idempotency/idempotency/store"
)

// A duplicate on another server polls, which works on every store and cannot
// miss a message. The more keys are being polled, the longer the interval, so
// that one guard asks at most 5,000 times a second.
const (
	pollInterval = 4 * time.Millisecond
	pollSpacing  = 200 * time.Microsecond
)

// wait is a duplicate's time spent waiting for another attempt.
type wait struct {
	since, until time.Time // zero unless it is waiting
	// ran is time spent in the call's own handler, which is not part of the wait.
	ran time.Duration
	// lookBy ends the call's first look at the store, if that began behind
	// another call.
	lookBy time.Time
	// tooEarly is the claim of which the reconciler has said "nothing happened"
	// before that could be believed.
	tooEarly store.Version
}

// waitLeft starts the wait if need be, and returns what remains of it.
func (c *call) waitLeft() time.Duration {
	w := &c.wait
	if w.since.IsZero() {
		w.since, w.until = time.Now(), c.start.Add(w.ran+c.policy.wait)
		if deadline, ok := c.ctx.Deadline(); ok {
			// The refusal needs time to reach the caller.
			margin := min(deadline.Sub(c.start)/5, 100*time.Millisecond)
			if end := deadline.Add(-margin); end.Before(w.until) {
				w.until = end
			}
		}
		c.g.waiting.Add(1)
	}
	return time.Until(w.until)
}

// endWait reports the wait, if there was one.
func (c *call) endWait() {
	w := &c.wait
	if w.since.IsZero() {
		return
	}
	c.g.waiting.Add(-1)
	if w.until.After(w.since) {
		c.report(Event{Decision: Waited, Why: "another attempt was running", Duration: time.Since(w.since)})
	}
	w.since = time.Time{}
}

// pause sleeps until the next poll, and reports false if the wait is over.
func (c *call) pause() bool {
	c.g.flights.markRunning(&c.flight)
	left := c.waitLeft()
	if left <= 0 {
		return false
	}
	pollers := c.g.polling.Add(1)
	defer c.g.polling.Add(-1)
	return sleep(c.ctx, min(left, max(pollInterval, time.Duration(pollers)*pollSpacing)))
}

// awaitOtherOwner is for a handler that answered after its key had passed to
// another owner. Its caller is now a duplicate, which never runs the handler
// again; but if the key is given back, the answer is saved after all.
func (ex *execution) awaitOtherOwner(rec store.Record, resp any, end ending, own store.Record) (any, error) {
	c := ex.call
	c.wait.ran = time.Since(ex.started)
	var err error
	for rec.Lease > 0 && c.pause() {
		if rec, err = ex.claim.write(c.g.timeouts.detached(c.ctx), own); rec.Is(own) {
			return ex.send(resp, end, own.Data)
		}
	}
	c.report(Event{Decision: SaveFailed, Why: whyDisplaced, Err: err})
	switch {
	case rec.State == store.Done:
		return c.replay(rec.Data)
	case rec.Lease > 0:
		return c.refuse(inProgress, nil)
	default:
		return c.refuse(outcomeUnknown, nil)
	}
}
