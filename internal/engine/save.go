package engine

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/idempotency/idempotency/internal/envelope"
	"github.com/idempotency/idempotency/store"
)

// These are all the writes to a key's record.
//
//	When                           Who                        With               It writes
//	before the handler             the call                   lease.acquire      a claim
//	every third of a lease         the claim's owner          lease.renew        the claim again
//	inside the handler             the handler's transaction  lease.commit       an answer
//	before the first undo          the claim's owner          Attempt.BeginUndo  the claim, with the call's error
//	when the attempt is over       the claim's owner          saver.save         its final record
//	when the key is unknown        a reconciler, an operator  saver.saveVerdict  an answer or a release
//	when resuming gives up         any server                 saver.saveVerdict  the claim, marked as reported
//	when the key is free           a query, under its claim   saver.saveVerdict  a cancellation, or an unknown key
//
// A step is a key too, and its record is written in the same ways. Under WithSingleTransaction
// there is no claim, and lease.commit creates the record.
//
// The final record is an answer, a release, or the claim with no lease left, which makes the key
// unknown. Whether the caller waits for it is the only choice, and [replyFirst] makes that. A save
// whose first try fails is pending: it is tried again in the background for as long as the claim
// could matter.
//
// After Complete, the owner never writes the answer. It tries to make the key unknown, which the
// store allows only if the transaction has rolled back. If it was a step that called Complete,
// the call's answer is held back until that transaction has committed.

// The limits on saves that go on after their callers have been answered.
const (
	maxAsyncSaves = 1024
	maxAsyncSize  = 1 << 20
)

// A pending save counts as its size, and as at least minPendingSize. A scope may claim
// no new key while it has its share pending, which is 4,096 small saves, and no scope
// may while all together have the limit. Handlers that were running by then can go past
// that, so a large answer is dropped if the limit is in memory already.
const (
	minPendingSize = 16 << 10
	pendingShare   = 64 << 20
	pendingLimit   = 256 << 20
)

// renewalsToWait is how many renewals may succeed while a large answer keeps failing.
// After those three leases the answer counts as too large for the store. One lease is
// enough if the store refuses it outright.
const renewalsToWait = 9

const (
	whyDisplaced = "the handler ran, but the key had passed to another owner"
	whyDropped   = "the answer cannot be stored, so retries get RESULT_LOST"
)

var errTooManyPending = errors.New("too many earlier writes are still waiting for the store")

// save is the write of one attempt's final record.
type save struct {
	lease *lease
	// answer, if not nil, is encoded to make next, once there is room for that.
	answer Answer
	next   store.Record
	// afterCommit says that the handler's transaction may stay open, and keep the record
	// locked, until after the caller has its reply.
	afterCommit bool
	// If there are stepCommits, and they all commit, onCommit is written in place of next.
	stepCommits []*save
	onCommit    store.Record
	// The first try shares a round trip with the writes of the call's steps, if it has any. If
	// the server is busy with other calls, it can wait for one of theirs.
	steps *steps
	busy  bool
	place *member

	// tried is closed after the first try, and found and err are then its result. An err
	// that is set beforehand takes the place of that try: the store has only just failed.
	tried chan struct{}
	found store.Record
	err   error
	// retried is made if the first try fails, and is closed when the retries are over.
	retried chan struct{}

	releaseSlot func() // not nil while it has a slot for a large write
}

// saver writes final records.
type saver struct {
	keys      envelope.Keys
	admission *admission
	large     *largeWriteLimiter

	retries context.Context // ends when Close gives pending saves up
	giveUp  context.CancelFunc

	async, pending atomic.Int64 // first tries that nobody waits for, and pending saves
	pendingQuota   quota
	// held is the answers that wait for any other call's write.
	held heldSaves

	mu           sync.Mutex
	pendingBytes int64
	answers      map[store.ID]*lease // the owners of answers that a caller has and the store may lack
}

func newSaver(keys envelope.Keys, ad *admission) *saver {
	s := &saver{keys: keys, admission: ad, large: newLargeWriteLimiter(), answers: map[store.ID]*lease{}}
	s.retries, s.giveUp = context.WithCancel(context.Background())
	return s
}

// save writes a final record, and reports whether it has waited for the first try. It
// waits if asked to, and also if the server has no room for another save in the background.
func (s *saver) save(w *save, wait bool) (waited bool) {
	l := w.lease
	w.tried = make(chan struct{})
	if w.answer != nil {
		size := w.answer.Size()
		w.releaseSlot = s.large.tryAcquire(l.claim.Scope, size)
		wait = wait || w.releaseSlot == nil || size > maxAsyncSize || s.async.Load()+s.pending.Load() >= maxAsyncSaves
		s.encode(w, size)
	}
	l.beginSave(w.next)
	wait = wait || w.err != nil
	w.place = s.placeOf(w, wait)
	if wait {
		s.firstTry(w)
		return true
	}

	s.async.Add(1)
	s.admission.hold()
	s.remember(w)
	go func() {
		defer s.admission.leave()
		defer s.async.Add(-1)
		s.firstTry(w)
		if w.err == nil {
			s.forget(w)
			w.reportIfDisplaced(w.found)
		}
	}()
	return false
}

// placeOf says with which other writes w is to share a round trip.
func (s *saver) placeOf(w *save, waited bool) *member {
	switch {
	case w.steps != nil && !waited && w.lease.claim.Step != "":
		return w.steps.held.add()
	case w.steps != nil:
		return w.steps.held.take()
	case w.busy && !waited:
		return s.held.add()
	default:
		return nil
	}
}

// encode makes the record of w's answer. A large one first waits for a slot, since
// encoding copies it.
func (s *saver) encode(w *save, size int) {
	if w.releaseSlot == nil {
		w.releaseSlot, w.err = s.awaitSlot(w.lease, size)
	}
	defer func() {
		if w.next.State == store.Absent { // the encoding has panicked
			w.freeSlot()
		}
	}()
	w.next = w.lease.answered(s.seal(w.lease, w.answer))
	w.answer = nil // which may hold the whole response
}

// awaitSlot waits for as long as the store is taking other large answers. After one
// store timeout, the answer counts against its scope as if it were pending.
func (s *saver) awaitSlot(l *lease, size int) (release func(), err error) {
	for counted := false; ; counted = true {
		before := s.large.written.Load()
		release, err = s.large.acquire(context.Background(), l.store.timeout, l.claim.Scope, size)
		if err == nil || s.large.written.Load() == before {
			return release, err
		}
		if !counted {
			s.pendingQuota.add(pendingAccount(l.claim.Scope), int64(size))
			defer s.pendingQuota.add(pendingAccount(l.claim.Scope), -int64(size))
		}
	}
}

func (s *saver) firstTry(w *save) {
	defer close(w.tried)
	defer w.place.hold()
	defer func() {
		// Without a claim, nobody else is held up by this attempt, so there is nothing to retry.
		if w.err == nil || w.lease.unclaimed {
			w.lease.stop()
		} else {
			s.makePending(w)
		}
	}()
	if w.err == nil {
		w.found, w.err = s.try(context.WithoutCancel(w.lease.store.events.ctx), w)
	}
}

// try sends the final record to the store once, and returns what is there afterwards.
func (s *saver) try(ctx context.Context, w *save) (_ store.Record, err error) {
	l := w.lease
	if w.stepCommits != nil {
		committed, err := s.allCommitted(ctx, w.stepCommits)
		if err != nil {
			l.extend(ctx)
			return store.Record{}, err
		}
		w.stepCommits = nil
		if committed {
			w.next, w.afterCommit = w.onCommit, false
		}
	}
	if w.releaseSlot == nil {
		w.releaseSlot, err = s.large.acquire(ctx, l.store.timeout, l.claim.Scope, len(w.next.Data))
		if err != nil {
			return store.Record{}, err
		}
	}
	defer w.freeSlot()
	ctx, cancel := context.WithTimeout(ctx, l.store.timeout)
	defer cancel()
	if w.afterCommit {
		found, err := l.write(ctx, w.place.write(w.next))
		if errors.Is(err, store.ErrBusy) {
			l.extend(ctx)
		}
		return found, err
	}
	found, err := l.writeWhenUnlocked(ctx, w.place.write(w.next))
	if err == nil && w.isLarge() {
		s.large.written.Add(1)
	}
	return found, err
}

// makePending has a save that has failed tried again in the background.
func (s *saver) makePending(w *save) {
	l, why, cause := w.lease, "the store failed; the write is being retried", w.err
	w.retried = make(chan struct{})
	retry := &save{lease: l, next: w.next, afterCommit: w.afterCommit, stepCommits: w.stepCommits, onCommit: w.onCommit, retried: w.retried} // since the caller goes on reading w
	s.mu.Lock()
	if retry.isLarge() && s.pendingBytes >= pendingLimit && s.checkCapacity(l.claim.Scope) != nil {
		why, cause = whyDropped, errors.Join(errTooManyPending, cause)
		retry.next.Data = sealNotKept(s.keys, l.id, l.claim.sum)
	}
	size := int64(len(retry.next.Data))
	s.countPending(l, size, 1)
	s.mu.Unlock()
	l.beginSave(retry.next)
	s.remember(retry)
	s.admission.hold()

	// The retries start last, so that their events follow this one, and whatever an observer does.
	defer func() { go s.finishPending(retry, size) }()
	// A call that gives its claim back unused reports the store's failure itself, and a
	// transaction that is still open is no failure.
	if stillOpen := w.afterCommit && errors.Is(w.err, store.ErrBusy); !l.unused && !stillOpen {
		l.store.events.send(Event{Decision: SaveFailed, Why: why, Err: cause})
	}
}

func (s *saver) finishPending(w *save, size int64) {
	defer s.admission.leave()
	defer close(w.retried)
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.countPending(w.lease, size, -1)
	}()
	defer s.forget(w)
	defer w.lease.stop()
	s.retry(w)
}

// countPending needs s.mu.
func (s *saver) countPending(l *lease, size, sign int64) {
	s.pendingBytes += sign * size
	s.pendingQuota.add(pendingAccount(l.claim.Scope), sign*max(size, minPendingSize))
	s.pending.Add(sign)
}

// retryPace is how often a store that has failed is tried again.
func retryPace() *backoff.ExponentialBackOff {
	pace := backoff.NewExponentialBackOff()
	pace.InitialInterval, pace.MaxInterval = 10*time.Millisecond, 500*time.Millisecond
	return pace
}

// retry tries a pending save until it succeeds or no longer matters. The claim is renewed
// until an answer is saved, so a store that fails for a while loses nothing.
func (s *saver) retry(w *save) {
	l, pace := w.lease, retryPace()
	if w.isLarge() { // each try is costly to the store
		pace.InitialInterval, pace.MaxInterval = 500*time.Millisecond, 4*time.Second
	}
	before := l.renewalCount()
	found, err := backoff.Retry(s.retries, func() (store.Record, error) {
		found, err := s.try(s.retries, w)
		renewals, refused := l.renewalCount()-before, errors.Is(err, store.ErrNotWritten) && !errors.Is(err, store.ErrBusy)
		if err != nil && w.isLarge() && (renewals >= renewalsToWait || refused && renewals >= renewalsToWait/3) {
			// The store takes small writes and not this one. To keep trying would hold
			// the key, and the memory, for a whole TTL.
			w.next.Data = s.drop(l, err)
			return s.try(s.retries, w)
		}
		return found, err
	}, backoff.WithBackOff(pace), backoff.WithMaxElapsedTime(max(l.policy.Lease+l.policy.TTL, releasedTTL)))

	switch {
	case err != nil:
		l.store.events.send(Event{Decision: SaveFailed, Why: "the write was given up; the key may be left unknown", Err: err})
	case w.afterCommit && l.outcome(store.Record{}, found, nil) != committed:
		l.store.events.send(Event{Decision: SaveFailed, Why: ErrRolledBack.Error()})
	case w.next.State == store.Done && !w.reportIfDisplaced(found):
		l.store.events.send(Event{Decision: SavedLate, Why: "the store took the answer on a later try", Size: len(found.Data)})
	}
}

// saveVerdict puts next in place of the very claim that a verdict is about. There is one
// try, since whoever gave the verdict is told of a failure, and can give it again.
func (s *saver) saveVerdict(ctx context.Context, st storeClient, id store.ID, claim *snapshot, next store.Record) (store.Record, error) {
	release, err := s.large.acquire(ctx, st.timeout, claim.claim.Scope, len(next.Data))
	if err != nil {
		return store.Record{}, err
	}
	defer release()
	st.indexed = claim.claim.request != nil
	return st.put(ctx, id, claim.record.Version, next)
}

// seal returns the data of an answer's record, or else data that says that it was not kept.
func (s *saver) seal(l *lease, a Answer) []byte {
	data, err := sealAnswer(s.keys, l.id, l.claim.sum, a)
	if err != nil {
		return s.drop(l, err)
	}
	return data
}

func (s *saver) drop(l *lease, cause error) []byte {
	l.store.events.send(Event{Decision: SaveFailed, Why: whyDropped, Err: cause})
	return sealNotKept(s.keys, l.id, l.claim.sum)
}

func pendingAccount(scope string) account { return account{"", scope, pendingShare, pendingLimit} }

// checkCapacity fails if the server could not keep the final write of another claim.
func (s *saver) checkCapacity(scope string) error {
	if s.pendingQuota.spent(pendingAccount(scope)) {
		return errTooManyPending
	}
	return nil
}

// unsavedAnswer returns a Done record that a caller has been sent and the store may
// lack, or the zero Record.
func (s *saver) unsavedAnswer(id store.ID) store.Record {
	s.mu.Lock()
	l := s.answers[id]
	s.mu.Unlock()
	if l == nil {
		return store.Record{}
	}
	return l.unsavedAnswer()
}

func (s *saver) remember(w *save) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if w.next.State == store.Done {
		s.answers[w.lease.id] = w.lease
	}
}

func (s *saver) forget(w *save) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.answers[w.lease.id] == w.lease {
		delete(s.answers, w.lease.id)
	}
}

func (w *save) isLarge() bool { return w.next.State == store.Done && len(w.next.Data) > largeAnswer }

// isOver reports whether the save has succeeded, or been given up.
func (w *save) isOver() bool { return isClosed(w.tried) && (w.retried == nil || isClosed(w.retried)) }

// await waits until the save is over, or ctx ends. It does not wait for a transaction, which
// may be the caller's own.
func (w *save) await(ctx context.Context) {
	<-w.tried
	if w.retried != nil && !w.afterCommit {
		select {
		case <-w.retried:
		case <-ctx.Done():
		}
	}
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func (w *save) freeSlot() {
	if w.releaseSlot != nil {
		w.releaseSlot()
		w.releaseSlot = nil
	}
}

// reportIfDisplaced reports whether an answer that has been sent is not the key's after all.
func (w *save) reportIfDisplaced(found store.Record) bool {
	outcome := w.lease.outcome(w.next, found, nil)
	displaced := w.next.State == store.Done && outcome != written && outcome != committed
	if displaced {
		w.lease.store.events.send(Event{Decision: SaveFailed, Why: whyDisplaced})
	}
	return displaced
}
