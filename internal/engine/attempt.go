package engine

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/callctx"
	"github.com/idempotency/idempotency/internal/wait"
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

	cancel       context.CancelCauseFunc
	stopWatching func() // for the deadline, the caller and the shutdown
	phase        atomic.Int32

	steps       atomic.Pointer[steps]      // of the call; made by its first step
	usedPaths   map[string]bool            // of its own steps that are running or have an answer; under steps.mu
	openCommits []*save                    // as in [Result], of all its steps; under steps.mu
	downstream  atomic.Pointer[downstream] // made by its first call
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
	a, _ := callctx.Value(ctx, attemptKey{}).(*Attempt)
	return a
}

// Value implements [context.Context].
func (a *Attempt) Value(key any) any {
	if key == (attemptKey{}) {
		return a
	}
	return a.Context.Value(key)
}

// Sum returns the fingerprint that the attempt's record has. It is zero for a reconciler.
func (a *Attempt) Sum() Sum {
	if a.lease == nil {
		return Sum{}
	}
	return a.lease.claim.sum
}

// newAttempt makes a handler's context. That ends a grace period after the caller's,
// when the claim may have been taken over, or late in a shutdown.
func (c *call) newAttempt(l *lease) *Attempt {
	a := &Attempt{Claim: l.claim.public(c.id), Work: c.Work, lease: l, engine: c.engine}
	a.steps.Store(c.steps)
	caller, grace, shutdown := c.ctx, c.Policy.Grace, c.engine.admission.handlers

	ctx, stopDeadline := withoutCancel(caller, grace)
	a.Context, a.cancel = context.WithCancelCause(ctx)
	a.countRunning(1)
	if shutdown.Err() != nil {
		a.cancel(errShutdown) // AfterFunc might do so only once the handler has begun
	}
	stopCaller := context.AfterFunc(caller, func() { a.outlive(caller.Err(), grace) })
	stopShutdown := context.AfterFunc(shutdown, func() { a.cancel(errShutdown) })
	a.stopWatching = func() { stopDeadline(); stopCaller(); stopShutdown() }
	l.keepAlive(a.cancel)
	return a
}

// withoutCancel returns a context that ends only by ctx's deadline, put off by extra.
func withoutCancel(ctx context.Context, extra time.Duration) (context.Context, context.CancelFunc) {
	if deadline, ok := ctx.Deadline(); ok {
		return context.WithDeadline(context.WithoutCancel(ctx), deadline.Add(extra))
	}
	return context.WithoutCancel(ctx), func() {}
}

// outlive runs once the caller has left.
func (a *Attempt) outlive(why error, grace time.Duration) {
	a.countAbandoned(1)
	if !a.phase.CompareAndSwap(attended, abandoned) {
		a.countAbandoned(-1)
		return
	}
	// If the caller's deadline has passed, the handler's own is a grace period later.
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

// cancelled reports whether the handler's context has ended, or is about to.
func (a *Attempt) cancelled() bool {
	return wait.Err(a) != nil || a.engine.admission.handlers.Err() != nil
}

// end ends a handler's context, and reports whether it had ended already.
func (a *Attempt) end() (cancelled bool) {
	switch a.phase.Swap(ended) {
	case ended:
		return true
	case abandoned:
		a.countAbandoned(-1)
	}
	cancelled = a.cancelled()
	a.cancel(nil)
	a.stopWatching()
	a.countRunning(-1)
	return cancelled
}
