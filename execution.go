package idempotency

import (
	"context"
	"errors"
	"sync"
	"time"

	"google.golang.org/grpc"
)

var (
	errGraceOver = errors.New("idempotency: the caller left, and the grace period is over")
	errLapsed    = errors.New("idempotency: the lease could not be renewed, so another server may run this call")
)

// execution is one run of a handler or a reconciler, and its context.
type execution struct {
	context.Context
	recorder
	call    *call
	claim   *claim // nil for a reconciler
	attempt int
	started time.Time

	cancel   context.CancelCauseFunc
	cleanUps [2]func()

	graceMu sync.Mutex
	grace   *time.Timer
}

type executionKey struct{}

func executionFrom(ctx context.Context) *execution {
	ex, _ := ctx.Value(executionKey{}).(*execution)
	return ex
}

func (ex *execution) Value(key any) any {
	if key == (executionKey{}) {
		return ex
	}
	return ex.Context.Value(key)
}

// attach makes ex a context on top of ctx, with its own stream and no key.
func (ex *execution) attach(ctx context.Context) {
	ex.method = ex.call.info.FullMethod
	ex.Context = grpc.NewContextWithServerTransportStream(withoutKey(ctx, ex.call.g.keyHeader), &ex.recorder)
}

// newExecution returns a handler's context, which ends a grace period after the
// caller's, or when the claim may have been taken over.
func (c *call) newExecution(owned *claim) *execution {
	ex := &execution{call: c, claim: owned, attempt: owned.attempt, started: owned.started}
	ctx := context.WithoutCancel(c.ctx)
	if deadline, ok := c.ctx.Deadline(); ok {
		ctx, ex.cleanUps[0] = context.WithDeadline(ctx, deadline.Add(c.policy.grace))
	}
	ctx, ex.cancel = context.WithCancelCause(ctx)
	ex.attach(ctx)
	if c.ctx.Done() != nil {
		stop := context.AfterFunc(c.ctx, ex.startGrace)
		ex.cleanUps[1] = func() { stop() }
	}
	if c.policy.takesOver() {
		owned.whenLapsed(func() { ex.cancel(errLapsed) })
	}
	return ex
}

func (ex *execution) invoke() (any, error) {
	c := ex.call
	c.g.running.Add(1)
	defer c.g.running.Add(-1)
	return c.handler(ex, c.req)
}

func (ex *execution) startGrace() {
	ex.graceMu.Lock()
	defer ex.graceMu.Unlock()
	// A caller's deadline has been moved already.
	if ex.Err() == nil && !errors.Is(ex.call.ctx.Err(), context.DeadlineExceeded) {
		ex.grace = time.AfterFunc(ex.call.policy.grace, func() { ex.cancel(errGraceOver) })
	}
}

// end ends the handler's context, and reports whether it had ended already.
func (ex *execution) end() (cutShort bool) {
	cutShort = hasEnded(ex)
	ex.cancel(nil)
	for _, cleanUp := range ex.cleanUps {
		if cleanUp != nil {
			cleanUp()
		}
	}
	ex.graceMu.Lock()
	defer ex.graceMu.Unlock()
	if ex.grace != nil {
		ex.grace.Stop()
	}
	return cutShort
}

// hasEnded also covers the moment in which a socket or a peer has noticed the
// deadline and the context's own timer has not.
func hasEnded(ctx context.Context) bool {
	deadline, ok := ctx.Deadline()
	return ctx.Err() != nil || ok && time.Until(deadline) <= 0
}
