package engine

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/wait"
	"github.com/idempotency/idempotency/store"
)

var errGraceOver = errors.New("idempotency: the caller left, and the grace period is over")

// Attempt is the context of one run of a handler. A reconciler gets one too,
// which describes the attempt in doubt.
type Attempt struct {
	context.Context
	Claim
	Work Work

	// The rest is zero for a reconciler.
	lease  *lease
	engine *Engine
	events reporter
	caller context.Context

	cancel       context.CancelCauseFunc
	stopDeadline context.CancelFunc
	phase        atomic.Int32

	mu                       sync.Mutex
	stopCaller, stopShutdown func() bool // nil until it is watched

	steps      atomic.Pointer[steps]      // of the call; made by its first step
	downstream atomic.Pointer[downstream] // made by its first call
}

// The phases of a handler.
const (
	attended  int32 = iota
	abandoned       // its caller has left, and admission counts it
	ended
)

type attemptKey struct{}

// AttemptFrom returns the innermost attempt that ctx comes from, or nil.
func AttemptFrom(ctx context.Context) *Attempt {
	a, _ := ctx.Value(attemptKey{}).(*Attempt)
	return a
}

// Value implements [context.Context].
func (a *Attempt) Value(key any) any {
	if key == (attemptKey{}) {
		return a
	}
	return a.Context.Value(key)
}

// Commit saves an answer in the handler's own transaction.
func (a *Attempt) Commit(ctx context.Context, tx store.Tx, answer Answer) error {
	if a.lease == nil {
		return errors.New("a reconciler gives its answer as a Verdict")
	}
	return a.lease.commit(ctx, tx, a.engine.saver.seal(&a.events, a.lease, answer))
}

// start makes a handler's context, which ends a grace period after the caller's,
// when the claim may have been taken over, or late in a shutdown.
func (a *Attempt) start() {
	p, ctx := a.lease.policy, context.WithoutCancel(a.caller)
	if deadline, ok := a.caller.Deadline(); ok {
		ctx, a.stopDeadline = context.WithDeadline(ctx, deadline.Add(p.Grace))
	}
	a.Context, a.cancel = context.WithCancelCause(ctx)
	if a.countRunning(1); a.engine.admission.handlers.Err() != nil {
		a.cancel(errShutdown) // now, since a watch would do so only once the handler has begun
	}
	// The wait must be nothing beside the times that it puts off.
	if min(p.Lease, p.Grace) < 250*watchWait || !a.engine.unwatched.join(a) {
		a.watch()
	}
}

func watchAll(attempts []*Attempt) {
	for _, a := range attempts {
		a.watch()
	}
}

// watch renews the claim, and follows the caller and the engine, for as long as each matters.
func (a *Attempt) watch() {
	a.lease.keepAlive(a.cancel)
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.phase.Load() != ended {
		a.stopCaller = context.AfterFunc(a.caller, func() { a.outlive(a.caller.Err(), a.lease.policy.Grace) })
		a.stopShutdown = context.AfterFunc(a.engine.admission.handlers, func() { a.cancel(errShutdown) })
	}
}

// outlive runs once the caller has left.
func (a *Attempt) outlive(why error, grace time.Duration) {
	if a.countAbandoned(1); !a.phase.CompareAndSwap(attended, abandoned) {
		a.countAbandoned(-1)
		return
	}
	// A caller's deadline has been moved already.
	if !errors.Is(why, context.DeadlineExceeded) && wait.Sleep(a, grace) == nil {
		a.cancel(errGraceOver)
	}
}

// A step is counted with its call, here and in countAbandoned.
func (a *Attempt) countRunning(n int64) {
	if a.Step == "" {
		a.engine.admission.running.Add(n)
	}
}

func (a *Attempt) countAbandoned(n int64) {
	if a.Step == "" {
		a.engine.admission.abandoned.add(abandonedAccount(a.Identity, a.lease.policy), n)
	}
}

// end ends a handler's context, and reports whether it had ended already.
func (a *Attempt) end() (cancelled bool) {
	switch a.phase.Swap(ended) {
	case ended:
		return true
	case abandoned:
		a.countAbandoned(-1)
	}
	cancelled = wait.Err(a) != nil || a.engine.admission.handlers.Err() != nil
	a.cancel(nil)
	if a.stopDeadline != nil {
		a.stopDeadline()
	}
	a.countRunning(-1)
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.stopCaller != nil {
		a.stopCaller()
		a.stopShutdown()
	}
	return cancelled
}
