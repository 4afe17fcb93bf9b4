package engine

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
)

var (
	errClosed   = errors.New("the guard is closed")
	errShutdown = errors.New("idempotency: the server is shutting down")
	errOverload = errors.New("too many handlers are still running for callers who have left")
)

// admission lets calls in until it is closed, and counts the work that closing
// waits for: calls, renewals under way and pending saves.
type admission struct {
	closed  atomic.Bool  // changes under mu
	running atomic.Int64 // handlers
	// abandoned counts, for each method, the handlers whose callers have left. They
	// no longer end with their deadlines, so a stall would pile them up.
	abandoned quota
	// handlers ends when every handler's context is to end.
	handlers       context.Context
	cancelHandlers context.CancelCauseFunc

	mu   sync.Mutex
	work int
	idle chan struct{} // made by close, and closed and dropped when work is zero
}

func newAdmission() *admission {
	ad := &admission{}
	ad.handlers, ad.cancelHandlers = context.WithCancelCause(context.Background())
	return ad
}

func abandonedAccount(i Identity, p *Policy) account {
	return account{i.Method, i.Scope, int64(p.MaxAbandoned), 2 * int64(p.MaxAbandoned)}
}

// checkCapacity returns why a call that has entered may not claim its key, or nil.
func (ad *admission) checkCapacity(i Identity, p *Policy) error {
	switch {
	case ad.closed.Load():
		return errClosed
	case ad.abandoned.spent(abandonedAccount(i, p)):
		return errOverload
	default:
		return nil
	}
}

// enter counts a new call until leave, or reports false.
func (ad *admission) enter() bool {
	ad.mu.Lock()
	defer ad.mu.Unlock()
	if ad.closed.Load() {
		return false
	}
	ad.work++
	return true
}

// hold counts further work for a call that has entered, until leave.
func (ad *admission) hold() {
	ad.mu.Lock()
	defer ad.mu.Unlock()
	ad.work++
}

func (ad *admission) leave() {
	ad.mu.Lock()
	defer ad.mu.Unlock()
	ad.work--
	if ad.work == 0 && ad.idle != nil {
		close(ad.idle)
		ad.idle = nil
	}
}

// close lets no more calls in, and reports whether the work ended before ctx did.
func (ad *admission) close(ctx context.Context) bool {
	for {
		ad.mu.Lock()
		ad.closed.Store(true)
		if ad.work > 0 && ad.idle == nil {
			ad.idle = make(chan struct{})
		}
		idle := ad.idle
		ad.mu.Unlock()
		if idle == nil || ctx.Err() != nil {
			return idle == nil
		}
		select {
		case <-idle:
		case <-ctx.Done():
		}
	}
}
