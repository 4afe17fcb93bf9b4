package engine

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	mathrand "math/rand/v2"
	"sync"
	"time"

	"github.com/idempotency/idempotency/internal/wait"
	"github.com/idempotency/idempotency/store"
)

// releasedTTL is how long a released key keeps a late copy of its claim out:
// about as long as TCP goes on retransmitting.
const releasedTTL = 15 * time.Minute

var errLapsed = errors.New("idempotency: the lease could not be renewed, so another server may run this call")

type leaseState uint8

const (
	holding   leaseState = iota // as far as this server knows
	displaced                   // the record was another owner's at the last look; renewals go on, since it may be given back
	stopped                     // renewals have ended
)

// lease is one attempt's ownership of a key, and every write that the attempt makes to the
// key's record goes through it. Any write may fail and still land later, or twice. That is
// harmless because no version is used twice.
type lease struct {
	store     storeClient
	admission *admission
	id        store.ID
	policy    *Policy
	owner     store.Token
	claim     claim
	replaced  store.Record // what was there before
	series    series
	// stoppedBefore is the stoppedBuilds of the claim that was there before.
	stoppedBefore []string
	// vouchedSince is how far back the store vouched when it granted the claim.
	vouchedSince time.Time
	intactSince  time.Time // the same, or earlier if all that was lost has been put back
	expires      time.Time // of a step's answer
	firstSent    time.Time // of a rerun's request, if that is dated
	replicated   bool      // the store's writes are to be waited for
	takeover     bool      // it goes on from an earlier attempt, which may have run steps
	unused       bool      // the handler is not going to run
	undated      bool      // nothing shows that the free key has not run and been forgotten
	unclaimed    bool      // there is no claim: the handler's transaction creates the record

	mu        sync.Mutex
	state     leaseState
	data      []byte        // the claim, encoded
	version   store.Version // the latest that this owner is known to have written
	answer    []byte        // the record that it has tried to save, if any
	commits   [][]byte      // the records that the handler has passed to its transactions
	completed bool          // the handler has called Complete, whether or not that reached a transaction
	taken     []byte        // the last of them, if its transaction took it
	hasUndos  bool          // the handler has begun a step that has an undo
	confirmed bool          // one of commits has been seen in the store
	renewals  int           // that succeeded
	timer     *time.Timer
	// renewed is when the last good write of the claim was sent. The store starts
	// a lease no earlier than that, so this count errs on the safe side.
	renewed time.Time
	// cancel tells the handler that somebody else may be running it. It is nil
	// once called, and if nobody may take the key over.
	cancel context.CancelCauseFunc
}

// newLease prepares a claim in place of the record that the call has seen.
func (c *call) newLease() *lease {
	seen, now := &c.seen, time.Now()
	l := &lease{store: c.store, admission: c.engine.admission, id: c.id, policy: c.Policy, replaced: seen.record, renewed: now}
	_, _ = rand.Read(l.owner[:]) // never fails
	l.claim = claim{
		Identity: c.Identity, sum: c.Sum, number: seen.claim.number + 1, started: now,
		lease: c.Policy.Lease, ttl: c.Policy.TTL, host: c.engine.host, resultType: c.ResultType,
	}
	switch seen.state {
	case free:
		l.series = series{l.owner, seen.freeSince(cmp.Or(c.FirstSent, now))}
		l.undated = c.steps == nil && seen.freeSince(c.FirstSent).IsZero() // A step is dated by its call.
	case unfinished: // As after a release, no earlier attempt is in doubt. Only its steps go on.
		l.series, l.claim.number = series{l.owner, seen.claim.series.since}, 1
	default:
		l.series, l.firstSent = seen.claim.series, c.FirstSent
		// Under Reconcile, somebody has found out that the forgotten attempt did nothing.
		l.claim.forgotten = seen.claim.forgotten && c.Policy.Recovery == Rerun
	}
	if seen.state != free {
		// The steps have the first attempt's fingerprint, which another build may compute differently.
		l.claim.sum, l.claim.carried, l.takeover = cmp.Or(seen.sum, c.Sum), seen.claim.carried, true
		l.claim.shortestTTL, l.stoppedBefore = seen.claim.stepsTTL(), seen.claim.stoppedBuilds
		l.claim.historyFrom = cmp.Or(seen.claim.historyFrom, seen.claim.began())
	}
	if l.claim.request == nil && c.Kept != nil {
		l.claim.request, _ = sealAnswer(c.engine.keys, c.id, Sum{}, rawAnswer(c.Kept)) // which cannot fail
	}
	l.store.indexed = l.claim.request != nil
	if c.resuming != nil {
		// Even a try that does nothing counts, and starts the wait for the next.
		before := seen.claim
		before.resumes++
		before.blocked, before.reported = "", "" // Whatever was reported has been settled.
		l.claim.resumes, l.claim.reported = before.resumes, ""
		l.replaced.Data, l.replaced.Lease = before.encode(c.id), 0
	}
	if c.Policy.Recovery != Refuse || seen.state == unfinished {
		l.claim.series = l.series
	}
	return l
}

func newVersion(owner store.Token) store.Version {
	return store.Version{Owner: owner, Rev: mathrand.Uint64()}
}

// held is the claim with some lease left, and without its data, which write adds. The record outlasts the lease by the
// unknown TTL, so that a crash never makes the key look new.
func (l *lease) held(left time.Duration) store.Record {
	return store.Record{State: store.Held, Version: newVersion(l.owner), Lease: left, TTL: left + max(l.policy.UnknownTTL, l.policy.TTL)}
}

// unknown is the claim with no lease left, and the reason why.
func (l *lease) unknown(cause Cause, failure []byte) store.Record {
	l.mu.Lock()
	c, rec := l.claim, l.held(0)
	l.mu.Unlock()
	c.cause, c.failure = cause, failure
	rec.Data = c.encode(l.id)
	return rec
}

// forgotten stands for an attempt that may have begun at about that time, and of
// which nothing else is known.
func (l *lease) forgotten(started time.Time) store.Record {
	l.claim.started, l.claim.series = started, series{}
	return l.unknown(CauseForgotten, nil)
}

// unfinished is the claim of a call whose steps began at that time, for any retry to go on with.
func (l *lease) unfinished(began time.Time) store.Record {
	l.claim.series = series{l.owner, began}
	return l.unknown(CauseUnfinished, nil)
}

func (l *lease) answered(data []byte) store.Record {
	return store.Record{State: store.Done, TTL: answerTTL(l.policy, l.expires), Data: data}
}

func answerTTL(p *Policy, expires time.Time) time.Duration {
	if expires.IsZero() {
		return p.TTL
	}
	return max(time.Until(expires), time.Millisecond)
}

// restored is the key as it was before the claim. After a step with an undo, it does not go
// back to its earlier owner, whose late error would end the call without that undo.
func (l *lease) restored() store.Record {
	prev := l.replaced
	if prev.State != store.Held {
		if l.undated || l.unused {
			return releasedUnchecked(l.owner)
		}
		return released(l.owner)
	}
	prev.TTL = max(prev.TTL, time.Millisecond)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.hasUndos {
		prev.Version = newVersion(l.owner)
	}
	return prev
}

func released(by store.Token) store.Record {
	return store.Record{State: store.Released, Version: newVersion(by), TTL: releasedTTL}
}

// releasedUnchecked frees a key without vouching that it has never run.
func releasedUnchecked(by store.Token) store.Record {
	free := released(by)
	free.Data = []byte(unchecked)
	return free
}

// acquire sends the claim. Unless mayHold, nothing of it is or will be in the
// store, and found is what is there. With mayHold and no error, the key is held.
func (l *lease) acquire(ctx context.Context, place *member) (found store.Record, mayHold bool, err error) {
	l.data = l.claim.encode(l.id)
	next := l.held(l.policy.Lease)
	next.Data = l.data
	l.version = next.Version
	if l.replaced.State != store.Absent {
		// If this write fails, the release must name the old version. That shuts a late claim out.
		l.version = l.replaced.Version
	}
	found, err = l.store.put(ctx, l.id, l.replaced.Version, place.write(next))
	if err != nil || !found.Is(next) {
		return found, err != nil && !errors.Is(err, store.ErrNotWritten), err
	}
	l.version, l.vouchedSince, l.replicated = next.Version, found.VouchedSince, found.Replicated
	l.intactSince = intactSince(found)
	if time.Since(l.renewed) <= l.policy.Lease/2 {
		return found, true, nil
	}

	// The process has stood still, perhaps for long enough to lose the key.
	ctx, cancel := l.store.withTimeout(ctx)
	defer cancel()
	l.renewed = time.Now()
	found, err = l.writeWhenUnlocked(ctx, l.held(l.policy.Lease))
	return found, err != nil || l.state != displaced, err
}

// write puts next in place of any record that is this owner's or nobody's, and
// returns the record that is there afterwards. ctx has the time limit.
func (l *lease) write(ctx context.Context, next store.Record) (store.Record, error) {
	l.mu.Lock()
	old := l.version
	if next.State == store.Done {
		l.answer = next.Data
	} else {
		next.Version = newVersion(next.Version.Owner)
	}
	l.mu.Unlock()
	for renewing := next.Lease > 0; ; {
		if renewing { // at each try, so that it never puts back data that has been replaced
			l.mu.Lock()
			next.Data = l.data
			l.mu.Unlock()
		}
		rec, err := l.store.put(ctx, l.id, old, next)
		if err != nil {
			return store.Record{}, err
		}
		if !l.afterWrite(next, rec) {
			return rec, nil
		}
		old = rec.Version
	}
}

// writeWhenUnlocked is write, but waits while another writer has the record locked.
func (l *lease) writeWhenUnlocked(ctx context.Context, next store.Record) (store.Record, error) {
	for {
		rec, err := l.write(ctx, next)
		if !errors.Is(err, store.ErrBusy) || wait.Sleep(ctx, pollInterval) != nil {
			return rec, err
		}
	}
}

// afterWrite takes in the record that a write of next left, and reports whether to
// write again in its place.
func (l *lease) afterWrite(next, rec store.Record) (again bool) {
	written, renewing := rec.Is(next), next.Lease > 0
	// The record is ours to replace if an earlier write of this owner's landed after all. So is
	// a released one, unless next restores another owner's claim: that has been settled since.
	restoring := next.State == store.Held && next.Version.Owner != l.owner
	ours := rec.State == store.Released && !restoring || rec.State == store.Held && rec.Version.Owner == l.owner

	l.mu.Lock()
	defer l.mu.Unlock()
	l.confirmed = l.confirmed || l.isCommit(rec)
	if written && renewing {
		l.version = rec.Version
	}
	if l.state == stopped {
		// A renewal must not overwrite the final write that has overtaken it.
		return !written && ours && !renewing
	}
	// A renewal may meet the answer before the answer's own reply is back.
	answered := l.answer != nil && rec.Is(l.answered(l.answer)) || l.isCommit(rec)
	l.state = displaced
	if written || ours || answered {
		l.state = holding
	}
	return !written && ours
}

// inDoubt reports whether the key may be, or soon be, anything but this owner's to answer.
func (l *lease) inDoubt() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.state != holding || l.completed || time.Since(l.renewed) > l.policy.Lease/2
}

// outcome says what a final write of next found. With the zero Record for next,
// it says what a read found.
func (l *lease) outcome(next, rec store.Record, err error) saveOutcome {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case err != nil && l.state != displaced:
		return unsaved
	case l.isCommit(rec):
		return committed
	// Each try at a claim or a release has a version of its own.
	case rec.State == next.State && bytes.Equal(rec.Data, next.Data), next.State == store.Absent && rec.State == store.Released:
		return written
	case rec.State == store.Done:
		return otherAnswer
	case rec.Lease > 0:
		return otherRunning
	default:
		return otherUnknown
	}
}

// beginSave notes the final record that is on its way to the store. Renewals go on until
// an answer has been saved. They end at once for any other record, which they would undo.
func (l *lease) beginSave(next store.Record) {
	if next.State != store.Done {
		l.stop()
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.answer = next.Data
}

func (l *lease) noteSteps() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.claim.hadSteps = true
}

// hasAnswer reports whether the attempt has saved an answer, or is doing so.
func (l *lease) hasAnswer() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.answer != nil
}

func (l *lease) saveBegun() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.state == stopped || l.answer != nil
}

// unsavedAnswer returns the answer that is on its way to the store, if it is
// sure to be the key's, or else the zero Record.
func (l *lease) unsavedAnswer() store.Record {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.state == displaced || len(l.commits) > 0 {
		return store.Record{}
	}
	return l.answered(l.answer)
}

// extend renews a lease whose timer has stopped, if that is due.
func (l *lease) extend(ctx context.Context) {
	l.mu.Lock()
	due := !l.unclaimed && time.Since(l.renewed) > l.policy.Lease/3
	if due {
		l.renewed = time.Now()
	}
	l.mu.Unlock()
	if due {
		_, _ = l.write(ctx, l.held(l.policy.Lease)) // The transaction's lock keeps the key safe without it.
	}
}

func (l *lease) renewalCount() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.renewals
}

// keepAlive renews the claim until stop. If another server may take the key
// over, it calls cancel when the lease lapses or the key is found to be lost.
func (l *lease) keepAlive(cancel context.CancelCauseFunc) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.unclaimed || l.state == stopped {
		return
	}
	if l.policy.Recovery != Refuse {
		l.cancel = cancel
	}
	l.timer = time.AfterFunc(time.Until(l.renewed.Add(l.policy.Lease/3)), l.renew)
}

func (l *lease) stop() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.state = stopped
	if l.timer != nil {
		l.timer.Stop()
	}
}

func (l *lease) renew() {
	sent, length := time.Now(), l.policy.Lease
	l.mu.Lock()
	if l.state == stopped {
		l.mu.Unlock()
		return
	}
	l.admission.hold()
	defer l.admission.leave()
	deadline := l.cancelIfLapsed(sent.Add(min(length, l.store.timeout)))
	l.mu.Unlock()

	ctx, cancel := context.WithDeadline(context.Background(), deadline)
	rec, err := l.writeWhenUnlocked(ctx, l.held(length))
	cancel()

	l.mu.Lock()
	defer l.mu.Unlock()
	again := sent.Add(length / 3)
	switch {
	case l.state == stopped, l.isCommit(rec):
		return
	case err != nil:
		again = sent.Add(length / 10)
	case l.state == holding:
		l.renewed = sent
		l.renewals++
	}
	l.timer.Reset(time.Until(l.cancelIfLapsed(again)))
}

// cancelIfLapsed cancels the handler if the key may have been taken over. It returns t, or
// the end of the lease if that is earlier, so that one timer serves both. It needs l.mu.
func (l *lease) cancelIfLapsed(t time.Time) time.Time {
	switch lapse := l.renewed.Add(l.policy.Lease); {
	case l.cancel == nil:
	case l.state == displaced || time.Until(lapse) <= 0:
		l.cancel(errLapsed)
		l.cancel = nil
	case lapse.Before(t):
		return lapse
	}
	return t
}
