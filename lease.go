package idempotency

import (
	"context"
	"time"
)

// startRenewing keeps alive a claim that was sent at the given time. The store
// starts a lease no earlier than that, so the owner's count errs on the safe side.
func (cl *claim) startRenewing(sent time.Time) {
	p := cl.call.policy
	elapsed := time.Since(sent)
	cl.mu.Lock()
	defer cl.mu.Unlock()
	cl.renewal = time.AfterFunc(p.lease/3-elapsed, cl.renew)
	if p.takesOver() {
		cl.fence = time.AfterFunc(p.lease-elapsed, cl.lapse)
	}
}

func (cl *claim) stopRenewing() {
	cl.mu.Lock()
	defer cl.mu.Unlock()
	cl.stopped = true
	if cl.renewal != nil {
		cl.renewal.Stop()
	}
	if cl.fence != nil {
		cl.fence.Stop()
	}
}

func (cl *claim) renew() {
	g, lease := cl.call.g, cl.call.policy.lease
	cl.mu.Lock()
	if cl.stopped {
		cl.mu.Unlock()
		return
	}
	g.flights.hold()
	cl.mu.Unlock()
	defer g.flights.letGo()

	sent := time.Now()
	ctx, cancel := context.WithTimeout(context.Background(), min(lease, g.storeTimeout))
	rec, err := cl.write(ctx, cl.held(lease))
	cancel()
	switch {
	case err != nil:
		cl.reschedule(sent.Add(lease/10), time.Time{})
	case cl.commits.has(rec):
		cl.stopRenewing()
	case cl.lost():
		// The other owner may yet give the key back.
		cl.reschedule(sent.Add(lease/3), sent)
	default:
		cl.renewals.Add(1)
		cl.reschedule(sent.Add(lease/3), sent.Add(lease))
	}
}

// reschedule leaves the fence as it is if lapseAt is zero.
func (cl *claim) reschedule(renewAt, lapseAt time.Time) {
	cl.mu.Lock()
	defer cl.mu.Unlock()
	if cl.stopped {
		return
	}
	cl.renewal.Reset(time.Until(renewAt))
	if cl.fence != nil && !lapseAt.IsZero() {
		cl.fence.Reset(time.Until(lapseAt))
	}
}

// lapse tells the handler that somebody else may now be running it.
func (cl *claim) lapse() {
	cl.mu.Lock()
	defer cl.mu.Unlock()
	cl.lapsed = true
	if cl.onLapse != nil {
		cl.onLapse()
	}
}

// whenLapsed arranges for fn to be called by lapse, or now if that has been.
func (cl *claim) whenLapsed(fn func()) {
	cl.mu.Lock()
	defer cl.mu.Unlock()
	if cl.onLapse = fn; cl.lapsed {
		fn()
	}
}
