package idempotency

import (
	"context"
	"crypto/rand"
	"errors"
	mathrand "math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/store"
)

// releasedTTL is how long a released key keeps a late copy of its claim out:
// about as long as TCP goes on retransmitting.
const releasedTTL = 15 * time.Minute

// claim is one attempt's ownership of a key.
type claim struct {
	call     *call
	owner    store.Token
	attempt  int
	started  time.Time
	data     []byte
	replaced store.Record // what was there before
	commits  commits
	renewals atomic.Int64 // that succeeded

	mu        sync.Mutex
	version   store.Version // the latest that this owner is known to have written
	answer    []byte        // what it has tried to save, if anything
	displaced bool          // at the last look, the record was another owner's
	stopped   bool          // renewals have ended
	renewal   *time.Timer
	fence     *time.Timer // nil unless somebody may take the key over
	onLapse   func()
	lapsed    bool
}

// claim tries to replace prev, which may be absent, with a claim of this call's.
// If it does not own the key afterwards, it returns the record that is there.
func (c *call) claim(prev store.Record, attempt int) (*claim, store.Record, error) {
	g, p := c.g, c.policy
	if g.backlog.full() {
		// A claim could not be undone now, but answers can still be replayed.
		rec, err := g.get(c.storeContext(), c.id)
		if err == nil && rec.State != store.Done && rec.Version == prev.Version {
			err = errBacklogFull
		}
		return nil, rec, err
	}

	sent := time.Now()
	var owner store.Token
	_, _ = rand.Read(owner[:]) // never fails
	next := p.held(owner, p.lease, encodeClaim(c.id, &claimInfo{
		sum: c.sum, attempt: attempt, started: sent, lease: p.lease, ttl: p.ttl,
		scope: c.scope, method: c.info.FullMethod, key: c.key, host: g.host,
	}))
	ctx := c.storeContext()
	if by := c.wait.lookBy; !by.IsZero() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, by)
		defer cancel()
		c.wait.lookBy = time.Time{}
	}
	rec, err := g.put(ctx, c.id, prev.Version, next)
	if errors.Is(err, store.ErrNotWritten) || err == nil && !rec.Is(next) {
		return nil, rec, err
	}

	cl := &claim{call: c, owner: owner, attempt: attempt, started: sent, data: next.Data, replaced: prev, version: next.Version}
	if err != nil && prev.State != store.Absent {
		cl.version = prev.Version // undoing that first shuts a late claim out
	}
	if err == nil {
		// The process may have stood still, for long enough to lose the key.
		if time.Since(sent) > p.lease/2 {
			sent = time.Now()
			if rec, err = cl.write(g.timeouts.within(c.storeContext()), cl.held(p.lease)); err == nil && cl.lost() {
				return nil, rec, nil
			}
		}
	}
	if err == nil {
		err = c.ctx.Err()
	}
	if err != nil {
		// The claim may have been written, or may yet be, and nothing will run.
		g.retry(cl, cl.undone())
		return nil, store.Record{}, err
	}

	if prev.State == store.Held {
		c.report(Event{Decision: TakenOver, Why: "the earlier attempt's outcome is unknown, and the policy runs it again"})
	}
	g.flights.markRunning(&c.flight)
	cl.startRenewing(sent)
	return cl, rec, nil
}

func newVersion(owner store.Token) store.Version {
	return store.Version{Owner: owner, Rev: mathrand.Uint64()}
}

// held is a claim with lease left. The record outlasts the lease by the TTL, so
// that a crash never makes the key look new.
func (p *policy) held(owner store.Token, lease time.Duration, data []byte) store.Record {
	return store.Record{State: store.Held, Version: newVersion(owner), Lease: lease, TTL: lease + p.ttl, Data: data}
}

func (cl *claim) held(lease time.Duration) store.Record {
	return cl.call.policy.held(cl.owner, lease, cl.data)
}

// abandoned is this claim with its outcome unknown.
func (cl *claim) abandoned() store.Record { return cl.held(0) }

// undone is the state before this claim.
func (cl *claim) undone() store.Record {
	if prev := cl.replaced; prev.State == store.Held {
		prev.TTL = max(prev.TTL, time.Millisecond)
		return prev
	}
	return released(cl.owner)
}

func released(by store.Token) store.Record {
	return store.Record{State: store.Released, Version: newVersion(by), TTL: releasedTTL}
}

// write puts next in place of any record that is this owner's or nobody's, and
// returns the record that is there afterwards. ctx has the time limit.
func (cl *claim) write(ctx context.Context, next store.Record) (store.Record, error) {
	g := cl.call.g
	if next.State != store.Done {
		next.Version = newVersion(next.Version.Owner)
	}
	renewing := next.Lease > 0

	cl.mu.Lock()
	old := cl.version
	if next.State == store.Done {
		cl.answer = next.Data
	}
	cl.mu.Unlock()
	for {
		rec, err := g.store.Put(ctx, cl.call.id, old, next)
		if errors.Is(err, store.ErrBusy) && sleep(ctx, pollInterval) {
			continue
		}
		if err != nil {
			return store.Record{}, err
		}
		written := rec.Is(next)
		// A write of this owner's that seemed to fail may have landed. A free key
		// will do too, except to put back a claim that has since been settled.
		restoring := next.State == store.Held && next.Version.Owner != cl.owner
		ours := rec.State == store.Released && !restoring || rec.State == store.Held && rec.Version.Owner == cl.owner

		cl.mu.Lock()
		// A renewal may meet the answer before the answer's own reply is back.
		answered := cl.answer != nil && rec.Is(store.Record{State: store.Done, Data: cl.answer})
		cl.displaced = !written && !ours && !answered && !cl.commits.has(rec)
		if written && renewing {
			cl.version = rec.Version
		}
		// A renewal must not overwrite the release that has overtaken it.
		overtaken := renewing && cl.stopped
		cl.mu.Unlock()
		if written || !ours || overtaken {
			return rec, nil
		}
		old = rec.Version
	}
}

// lost reports whether the record was another owner's at the last look.
func (cl *claim) lost() bool {
	cl.mu.Lock()
	defer cl.mu.Unlock()
	return cl.displaced
}

// finish writes how the handler ended. After an error it goes on trying in the
// background, and renews the claim until an answer is saved.
func (cl *claim) finish(next store.Record) (store.Record, error) {
	if next.State != store.Done {
		cl.stopRenewing()
	}
	rec, err := cl.write(cl.call.g.timeouts.detached(cl.call.storeContext()), next)
	if err != nil {
		cl.call.report(Event{Decision: SaveFailed, Why: "the store failed; the write is being retried", Err: err})
		cl.call.g.retry(cl, next)
		return rec, err
	}
	cl.stopRenewing()
	return rec, nil
}

// sleep reports false if ctx ends first.
func sleep(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-ctx.Done():
		return false
	}
}
