package engine

import (
	"context"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/envelope"
	"github.com/idempotency/idempotency/store"
)

// Config is what all of an engine's calls share.
type Config struct {
	Store        store.Store
	StoreTimeout time.Duration
	Keys         envelope.Keys
	// Report gets each event, and must not panic.
	Report func(context.Context, Event)
	// SaveFirst makes every caller wait until its answer is saved.
	SaveFirst bool
}

// Policy is how one method's keys are treated.
type Policy struct {
	TTL, Lease, Wait, Grace time.Duration
	// UnknownTTL is how long a key with no answer is kept, if that is longer than TTL.
	UnknownTTL time.Duration
	Recovery   Recovery
	// MaxAbandoned is how many of a scope's handlers may go on after their callers
	// have left, before it may claim no more keys. All scopes may have twice that.
	MaxAbandoned int
	// MaxAttempts is the highest number that a takeover may have, or 0 for any.
	MaxAttempts int
	// SingleTransaction says that every effect is in the transaction that commits
	// the answer, so that a free key needs no claim.
	SingleTransaction bool
}

// mayRerun reports whether an unknown attempt of that number may be run again.
func (p *Policy) mayRerun(number int) bool { return p.MaxAttempts == 0 || number < p.MaxAttempts }

// Request is one attempt at a keyed call.
type Request struct {
	Identity
	Sum    Sum
	Policy *Policy
	Work   Work
	// Arrived is when the server got the call.
	Arrived time.Time
	// FirstSent is when the key may first have reached a server, by this process's
	// clock. It is zero for a first attempt, and where the caller does not say.
	FirstSent time.Time
	// First is the caller's word that this is a first attempt. Safety never rests on it.
	First bool
	// WaitForSave holds the result back until the call and its steps are saved, since the
	// process may exit at once. If the store fails, it waits for up to one lease.
	WaitForSave bool
	// ResultType is kept in the claim, so that an operator's answer can be checked against it.
	ResultType string
	// Kept, if not nil, is kept in the claim so that any server can resume the call.
	Kept []byte
}

// Work is package core's side of one call.
type Work interface {
	// Matches reports whether a stored fingerprint is that of this request.
	Matches(stored Sum) bool
	// Run runs the handler, at most once. It returns the kind of thing that the
	// handler returned, and the thing itself.
	Run(*Attempt) (Return, Answer)
	// Agrees reports whether the handler returned the response that is in the
	// bytes of an answer which it passed to [Attempt.Commit].
	Agrees(committed []byte) bool
	// MayContinue is asked before each downstream call of the handler's. It fails while a step
	// keeps the run from going on.
	MayContinue() error
	// Reconcile finds out what became of an unknown attempt.
	Reconcile(*Attempt) (Verdict, error)
}

// Answer is something that can be turned into bytes.
type Answer interface {
	// Size is about how many bytes AppendTo adds, whatever kind of answer it is.
	Size() int
	// AppendTo fails if the answer is too large or cannot be encoded.
	AppendTo([]byte) ([]byte, error)
}

// Verdict is what a reconciler or an operator has found out.
type Verdict struct {
	Finding Finding
	// Answer goes with FoundAnswer, and Code is its gRPC code, for events.
	Answer Answer
	Code   uint32
}

// Result is what to tell a caller.
type Result struct {
	Reply Reply
	// Ending is how the call's own handler ended, if it ran.
	Ending Ending
	// Answer goes with ReplyStored and ReplyCommitted. With the latter it is nil if
	// the answer could not be kept, and Err says why. With OutcomeUnknown, it is
	// the error that the handler broke with, if the caller is to get that.
	Answer []byte
	// Reason goes with ReplyRefusal. Err is its cause, for the server's eyes only.
	Reason Reason
	Err    error
	// Cause is why the key is unknown, if it is, and NeedsOperator says that no
	// retry will settle it.
	Cause         Cause
	NeedsOperator bool

	record []byte // the stored form of the key's answer
	// unconfirmed says that only the handler's word shows record to be committed, so
	// nobody but its own caller may be given it.
	unconfirmed bool
	// openCommits has the checks of the transactions that a step's success still rests on.
	openCommits []*save
}

// Size is the length of the key's stored answer, or 0.
func (r *Result) Size() int { return len(r.record) }

func refused(reason Reason, cause error) Result {
	return Result{Reply: ReplyRefusal, Reason: reason, Err: cause}
}

// Engine is safe for concurrent use. Engines that share a store give one
// guarantee between them.
type Engine struct {
	// Build names the program's code. Only a test that stages a deploy changes it.
	Build string

	store        store.Store
	storeTimeout time.Duration
	keys         envelope.Keys
	report       func(context.Context, Event)
	saveFirst    bool
	host         string

	flights       flights
	waiters       waiters
	admission     *admission
	saver         *saver
	stepPredictor stepPredictor
	resumer       *resumer // nil unless it has been started
	observations  observations
	// claimsOptional says that the store has been read, and has not asked for claims.
	claimsOptional atomic.Bool
}

// New returns an engine. It starts no goroutine.
func New(cfg Config) *Engine {
	e := &Engine{
		store: cfg.Store, storeTimeout: cfg.StoreTimeout, keys: cfg.Keys, report: cfg.Report, saveFirst: cfg.SaveFirst,
		admission: newAdmission(), Build: thisBuild(), // now, since a deploy may replace the program's file
	}
	e.host, _ = os.Hostname() // only a hint for operators
	e.saver = newSaver(e.keys, e.admission)
	return e
}

// storeFor returns the way to the store for a call that began at start.
func (e *Engine) storeFor(ctx context.Context, about Identity, start time.Time) storeClient {
	return storeClient{store: e.store, timeout: e.storeTimeout, events: &reporter{ctx, e.report, about, start}}
}

// Do takes a key from whatever state it is in to a result for this call. A panic
// in the work goes on its way, after the key has been dealt with.
func (e *Engine) Do(ctx context.Context, req *Request) Result {
	c := newCall(ctx, e, req, req.callID())
	defer c.waiter.end()
	return c.leadOrFollow()
}

// Stats is what an engine is doing at one moment.
type Stats struct {
	Running, Waiting, PendingSaves, Saving, Unfinished int
	OldestUnfinished                                   time.Duration
	DroppedObservations, EvictedNotes                  int64
}

// Stats returns the current counts.
func (e *Engine) Stats() Stats {
	s := Stats{
		Running: int(e.admission.running.Load()),
		Waiting: int(e.waiters.waiting.Load()),
		// In this order, since a save goes from the one to the other.
		Saving:       int(e.saver.async.Load()),
		PendingSaves: int(e.saver.pending.Load()),

		DroppedObservations: e.observations.dropped.Load(),
		EvictedNotes:        e.observations.evicted.Load(),
	}
	s.Unfinished, s.OldestUnfinished = e.resumer.backlog()
	return s
}

// Ready fails if the engine is closed, or the store does not answer or has been refusing claims.
func (e *Engine) Ready(ctx context.Context) error {
	if e.admission.closed.Load() {
		return errClosed
	}
	ctx, cancel := context.WithTimeout(ctx, e.storeTimeout)
	defer cancel()
	_, err := e.store.Get(ctx, store.ReadyID)
	return err
}

// maxCloseReserve is the most time that Close keeps for cancelled handlers to
// return and for their endings to be saved.
const maxCloseReserve = 5 * time.Second

// Close refuses new calls, and waits for handlers and pending saves. It cancels
// the handlers shortly before ctx's deadline, and gives the saves up when ctx ends.
func (e *Engine) Close(ctx context.Context) error {
	defer e.saver.giveUp()
	e.resumer.stop()
	beforeCancel := ctx
	if deadline, ok := ctx.Deadline(); ok {
		var cancel context.CancelFunc
		beforeCancel, cancel = context.WithDeadline(ctx, deadline.Add(-min(time.Until(deadline)/3, maxCloseReserve)))
		defer cancel()
	}
	e.admission.close(beforeCancel)
	e.admission.cancelHandlers(errShutdown)
	if e.admission.close(ctx) {
		ctx, cancel := context.WithTimeout(ctx, e.storeTimeout)
		defer cancel()
		_, _ = e.store.Get(ctx, store.LeaveID) // A store that misses this is only waited for a little longer.
		return nil
	}
	s := e.Stats()
	return fmt.Errorf("closed with %d handlers running and %d writes pending: %w", s.Running, s.PendingSaves+s.Saving, ctx.Err())
}
