package engine

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/wait"
)

// A duplicate on another server polls, which works on every store and cannot
// miss a message. The more keys are being polled, the longer the interval, so
// that one engine asks at most 5,000 times a second.
const (
	pollInterval = 4 * time.Millisecond
	pollSpacing  = 200 * time.Microsecond
)

// waiters counts an engine's duplicates.
type waiters struct{ waiting, polling atomic.Int64 }

// waiter is one duplicate's time spent waiting for another attempt.
type waiter struct {
	all    *waiters
	events *reporter
	from   time.Time // when the call arrived
	limit  time.Duration

	since, until time.Time // zero unless it is waiting
	// firstReadBy is set for a call that began as a follower. If it then has to ask the
	// store itself, the time that it has followed counts towards the store timeout.
	firstReadBy time.Time
}

// limitFirstRead applies firstReadBy, once.
func (w *waiter) limitFirstRead(ctx context.Context) (context.Context, context.CancelFunc) {
	by := w.firstReadBy
	w.firstReadBy = time.Time{}
	if by.IsZero() {
		return ctx, func() {}
	}
	return context.WithDeadline(ctx, by)
}

// exclude keeps time spent in the call's own handler out of the wait.
func (w *waiter) exclude(d time.Duration) { w.limit += d }

// left starts the wait if need be, and returns what remains of it.
func (w *waiter) left(ctx context.Context) time.Duration {
	w.firstReadBy = time.Time{}
	if w.since.IsZero() {
		w.since, w.until = time.Now(), w.from.Add(w.limit)
		if deadline, ok := ctx.Deadline(); ok {
			// The refusal needs time to reach the caller.
			margin := min(deadline.Sub(w.from)/5, 100*time.Millisecond)
			if end := deadline.Add(-margin); end.Before(w.until) {
				w.until = end
			}
		}
		w.all.waiting.Add(1)
	}
	return time.Until(w.until)
}

// pause sleeps until the next poll, and reports false if the wait is over.
func (w *waiter) pause(ctx context.Context) bool {
	left := w.left(ctx)
	if left <= 0 {
		return false
	}
	pollers := w.all.polling.Add(1)
	defer w.all.polling.Add(-1)
	return wait.Sleep(ctx, min(left, max(pollInterval, time.Duration(pollers)*pollSpacing))) == nil
}

// end reports the wait, if there was one.
func (w *waiter) end() {
	since := w.since
	if since.IsZero() {
		return
	}
	w.since = time.Time{}
	w.all.waiting.Add(-1)
	if w.until.After(since) {
		w.events.send(Event{Decision: Waited, Why: "another attempt was running", Duration: time.Since(since)})
	}
}
