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

// Pending writes weigh their size, and at least leastWeight. A scope may claim no
// new key while it has its share pending, which is 4,096 small writes, and no
// scope may while all have the limit. Handlers that were running by then can go
// past that, so a large answer is dropped if the limit is in memory already.
const (
	leastWeight  = 16 << 10
	pendingShare = 64 << 20
	pendingLimit = 256 << 20
)

const (
	largeAnswer = 64 << 10
	// maxFailure bounds the error that a claim keeps, since listing reads them all.
	maxFailure = 32 << 10
)

// renewalsToWait is how many renewals may succeed, while a large answer fails,
// before it counts as too large for the store: those of three leases, or of one
// if the store refuses it outright.
const renewalsToWait = 9

const (
	whyDisplaced = "the handler ran, but the key had passed to another owner"
	whyDropped   = "the answer cannot be stored, so retries get RESULT_LOST"
)

var errTooManyPending = errors.New("too many earlier writes are still waiting for the store")

// saver makes every final write. One that fails is pending, and is tried again
// in the background for as long as its claim could matter.
type saver struct {
	store     *timedStore
	keys      envelope.Keys
	admission *admission

	gate       *gate
	largeSaved atomic.Int64 // counts large answers that the store has taken

	ctx          context.Context
	giveUp       context.CancelFunc
	admitting    sync.Mutex
	pending      budget
	count, bytes atomic.Int64 // of pending writes
	saving       atomic.Int64 // first tries that nobody waits for

	answersMu sync.Mutex
	answers   map[store.ID]*lease // those whose answer a caller has and the store may lack
}

func newSaver(st *timedStore, keys envelope.Keys, ad *admission) *saver {
	s := &saver{store: st, keys: keys, admission: ad, gate: newGate(), answers: map[store.ID]*lease{}}
	s.ctx, s.giveUp = context.WithCancel(context.Background())
	return s
}

func pendingAccount(scope string) account { return account{"", scope, pendingShare, pendingLimit} }

// room returns an error if a new claim could not be undone.
func (s *saver) room(scope string) error {
	if s.pending.spent(pendingAccount(scope)) {
		return errTooManyPending
	}
	return nil
}

// pendingAnswer returns a Done record that a caller has been sent and the store
// lacks, or the zero Record.
func (s *saver) pendingAnswer(id store.ID) store.Record {
	if s.saving.Load() == 0 && s.count.Load() == 0 {
		return store.Record{}
	}
	s.answersMu.Lock()
	l := s.answers[id]
	s.answersMu.Unlock()
	if l == nil {
		return store.Record{}
	}
	return l.unsavedAnswer()
}

func (s *saver) remember(l *lease, answer []byte) {
	l.expect(answer)
	s.answersMu.Lock()
	defer s.answersMu.Unlock()
	s.answers[l.id] = l
}

func (s *saver) forget(l *lease) {
	s.answersMu.Lock()
	defer s.answersMu.Unlock()
	if s.answers[l.id] == l {
		delete(s.answers, l.id)
	}
}

// seal returns the record of an answer, or else one that says that it was not kept.
func (s *saver) seal(events *reporter, l *lease, a Answer) []byte {
	data, err := sealAnswer(s.keys, l.id, l.claim.sum, a)
	if err != nil {
		return s.drop(events, l, err)
	}
	return data
}

func (s *saver) drop(events *reporter, l *lease, cause error) []byte {
	events.send(Event{Decision: SaveFailed, Why: whyDropped, Err: cause})
	return sealNotKept(s.keys, l.id, l.claim.sum)
}

// saveEnding is save for what a handler returned. next is the record that it writes.
func (s *saver) saveEnding(ctx context.Context, events *reporter, l *lease, ending Ending, a Answer) (next, rec store.Record, err error) {
	switch ending {
	case Answered:
		leave, err := s.awaitTurn(ctx, l.claim.Scope, a.Size())
		defer leave()
		if next = l.answered(s.seal(events, l, a)); err != nil {
			s.postpone(events, l, next, err)
			return next, rec, err
		}
	case Undone:
		next = l.undone()
	default:
		failure, _ := sealAnswer(s.keys, l.id, Sum{}, a)
		if len(failure) > maxFailure {
			failure = nil
		}
		next = l.abandoned(causes[ending], failure)
	}
	rec, err = s.save(ctx, events, l, next)
	return next, rec, err
}

// awaitTurn waits at the gate for as long as the store is taking large answers.
// One that has to wait for a whole store timeout counts against its scope.
func (s *saver) awaitTurn(ctx context.Context, scope string, size int) (leave func(), err error) {
	if size <= largeAnswer {
		return func() {}, nil
	}
	for counted := false; ; counted = true {
		before := s.largeSaved.Load()
		if leave, err = s.gate.enter(s.store.detached(ctx), scope, size); err == nil || s.largeSaved.Load() == before {
			return leave, err
		}
		if !counted {
			s.pending.add(pendingAccount(scope), int64(size))
			defer s.pending.add(pendingAccount(scope), -int64(size))
		}
	}
}

// save makes a final write, and returns the record that is there afterwards.
// After an error the write is pending. The claim is renewed until an answer is
// saved, so that a store which fails for a while loses nothing.
func (s *saver) save(ctx context.Context, events *reporter, l *lease, next store.Record) (store.Record, error) {
	if next.State != store.Done {
		l.stop()
	}
	pending := false
	defer func() {
		if !pending {
			l.stop()
		}
	}()
	rec, err := s.try(ctx, l, next)
	if pending = err != nil; pending {
		s.postpone(events, l, next, err)
	}
	return rec, err
}

// try makes one write, which does not end with the caller.
func (s *saver) try(ctx context.Context, l *lease, next store.Record) (store.Record, error) {
	return s.write(s.store.detached(ctx), l, next)
}

func (s *saver) write(ctx context.Context, l *lease, next store.Record) (store.Record, error) {
	rec, err := l.write(ctx, next)
	if err == nil && isLarge(next) {
		s.largeSaved.Add(1)
	}
	return rec, err
}

func isLarge(rec store.Record) bool { return rec.State == store.Done && len(rec.Data) > largeAnswer }

// postpone makes a write that has failed pending, and reports why.
func (s *saver) postpone(events *reporter, l *lease, next store.Record, cause error) {
	why := "the store failed; the write is being retried"
	if !s.admit(l, next) {
		why, cause = whyDropped, errors.Join(errTooManyPending, cause)
		next.Data = sealNotKept(s.keys, l.id, l.claim.sum)
		s.admit(l, next)
	}
	// Last, so that its events follow this one, but whatever an observer does.
	defer func() { go s.persist(*events, l, next) }()
	events.send(Event{Decision: SaveFailed, Why: why, Err: cause})
}

// saveLater makes a small write pending without a first try.
func (s *saver) saveLater(events *reporter, l *lease, next store.Record) {
	s.admit(l, next)
	go s.persist(*events, l, next)
}

// admit counts a write as pending, until persist is done with it. Only a large
// answer can be turned away.
func (s *saver) admit(l *lease, next store.Record) bool {
	size := int64(len(next.Data))
	s.admitting.Lock()
	defer s.admitting.Unlock()
	if isLarge(next) && s.bytes.Load() >= pendingLimit && s.room(l.claim.Scope) != nil {
		return false
	}
	if s.weigh(l, size, 1); next.State == store.Done {
		s.remember(l, next.Data)
	}
	s.admission.hold()
	return true
}

func (s *saver) weigh(l *lease, size, sign int64) {
	s.bytes.Add(sign * size)
	s.pending.add(pendingAccount(l.claim.Scope), sign*max(size, leastWeight))
	s.count.Add(sign)
}

// persist tries a pending write until it succeeds or no longer matters.
func (s *saver) persist(events reporter, l *lease, next store.Record) {
	defer s.admission.leave()
	defer s.weigh(l, int64(len(next.Data)), -1)
	defer s.forget(l)
	defer l.stop()

	write := func() (store.Record, error) {
		ctx, cancel := context.WithTimeout(s.ctx, s.store.limit)
		defer cancel()
		leave, err := s.gate.enter(ctx, l.claim.Scope, len(next.Data))
		defer leave()
		if err != nil {
			return store.Record{}, err
		}
		// The write gets its whole time, however long the wait was.
		ctx, cancel = context.WithTimeout(s.ctx, s.store.limit)
		defer cancel()
		return s.write(ctx, l, next)
	}
	pace := backoff.NewExponentialBackOff()
	pace.InitialInterval, pace.MaxInterval = 10*time.Millisecond, 500*time.Millisecond
	if isLarge(next) { // each try is costly to the store
		pace.InitialInterval, pace.MaxInterval = 500*time.Millisecond, 4*time.Second
	}
	before := l.renewalCount()
	rec, err := backoff.Retry(s.ctx, func() (store.Record, error) {
		rec, err := write()
		renewals, refused := l.renewalCount()-before, errors.Is(err, store.ErrNotWritten) && !errors.Is(err, store.ErrBusy)
		if err != nil && isLarge(next) && (renewals >= renewalsToWait || refused && renewals >= renewalsToWait/3) {
			// The store takes small writes and not this one. Keeping on would hold
			// the key, and the memory, for a whole TTL.
			next.Data = s.drop(&events, l, err)
			return write()
		}
		return rec, err
	}, backoff.WithBackOff(pace), backoff.WithMaxElapsedTime(max(l.policy.Lease+l.policy.TTL, releasedTTL)))

	switch found := l.outcome(next, rec, err); {
	case err != nil:
		events.send(Event{Decision: SaveFailed, Why: "the write was given up; the key may be left unknown", Err: err})
	case next.State != store.Done:
	case found == written || found == committed:
		events.send(Event{Decision: SavedLate, Why: "the store took the answer on a later try", Size: len(rec.Data)})
	default:
		events.send(Event{Decision: SaveFailed, Why: whyDisplaced})
	}
}
