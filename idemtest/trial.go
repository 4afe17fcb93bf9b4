package idemtest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/core"
	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/wire"
	"github.com/idempotency/idempotency/store"
)

const (
	// callTimeout is the limit on one call.
	callTimeout = 30 * time.Second
	// unwindAfter is how long a retry may be blocked before the crashed attempt's
	// deferred functions run. It also bounds each wait for that attempt to stop.
	unwindAfter = 250 * time.Millisecond
	// maxRetries is how many retries, or resumes, may follow a fault.
	maxRetries = 5
)

// trial takes one key through one fault.
type trial[Req, Resp any] struct {
	Case[Req, Resp]
	ctx context.Context
	key string

	claims  []*claim // of its first call
	crashed *process // or nil
}

// attempt is one call, on a process of its own. The rest is set once done is closed.
type attempt[Resp any] struct {
	*process
	done chan struct{}

	resp  Resp
	err   error // the client's
	fault error // it did not end as a call should
}

// launch runs do on a new process, and then closes its guard.
func (t *trial[Req, Resp]) launch(at point, do func(*attempt[Resp])) *attempt[Resp] {
	a := &attempt[Resp]{done: make(chan struct{})}
	a.process, a.fault = newProcess(t.Server, at, t.crashed != nil)
	if a.fault != nil {
		close(a.done)
		return a
	}
	go func() {
		defer close(a.done)
		defer func() {
			if p := recover(); p != nil {
				a.fault = fmt.Errorf("panic: %v\n%s", p, debug.Stack())
			}
		}()
		a.fault = errors.New("the handler ended its goroutine, as t.Fatal does")
		do(a)
		a.fault = closeGuard(t.ctx, a.guard)
	}()
	return a
}

// start makes a client's call. It calls entered, if that is not nil, just before the handler.
func (t *trial[Req, Resp]) start(at point, entered func()) *attempt[Resp] {
	return t.launch(at, func(a *attempt[Resp]) {
		handler := func(ctx context.Context, req Req) (Resp, error) {
			if entered != nil {
				entered()
			}
			resp, err := t.Handler(ctx, req)
			a.returned(ctx, wholeCall)
			return resp, err
		}
		a.resp, a.err = invoke(withStore(t.ctx, a.process), a.guard, t.Method, t.key, handler, t.Request)
	})
}

// await returns when the attempt has ended or crashed.
func (t *trial[Req, Resp]) await(a *attempt[Resp]) error {
	stalled, late := time.After(unwindAfter), time.After(callTimeout)
	for {
		select {
		case <-a.done:
			return a.fault
		case <-a.crashed:
			return nil
		case <-stalled:
			if t.crashed != nil && !isClosed(t.crashed.unwind) {
				close(t.crashed.unwind)
			}
		case <-late:
			return fmt.Errorf("the call has not returned after %v", callTimeout)
		}
	}
}

// answered reports whether a retry would get the same again.
func (a *attempt[Resp]) answered() bool {
	e := a.ending
	return e.Decision == idempotency.Executed || e.Decision == idempotency.Replayed ||
		e.Reason == idempotency.ReasonDuplicate || e.Reason == idempotency.ReasonResultLost
}

// first makes a call that nothing disturbs, which must get its answer.
func (t *trial[Req, Resp]) first(entered func()) (*attempt[Resp], error) {
	a := t.start(point{}, entered)
	if err := t.await(a); err != nil {
		return nil, err
	}
	t.claims = a.claims
	switch {
	case a.ending.Decision == "":
		return nil, fmt.Errorf("the guard is off for %s", t.Method)
	case a.ending.Decision == idempotency.Replayed && entered != nil: // with no claim, the duplicate may win
	case a.ending.Decision == idempotency.Replayed:
		return nil, errors.New("the store has an answer already; make each trial's request from the key that setup is given")
	case a.ending.Decision != idempotency.Executed:
		return nil, fmt.Errorf("the call got no answer (%s): %w", a.ending.Decision, a.err)
	}
	return a, nil
}

func (t *trial[Req, Resp]) noFault() error {
	a, err := t.first(nil)
	if err != nil {
		return err
	}
	return t.Check(a.resp, a.err)
}

func (t *trial[Req, Resp]) lostResponse() error {
	if _, err := t.first(nil); err != nil {
		return err
	}
	return t.retry()
}

func (t *trial[Req, Resp]) duplicate() error {
	var second *attempt[Resp]
	_, err := t.first(func() {
		second = t.start(point{}, nil)
		select {
		case <-second.duplicate:
		case <-second.done:
		}
	})
	if err == nil {
		err = t.await(second)
	}
	switch {
	case err != nil:
		return err
	case second.answered():
		return t.Check(second.resp, second.err)
	default: // the policy did not let it wait
		return t.retry()
	}
}

// sequel is what the client does after a crash. It ends the name of the trial.
type sequel string

const (
	clientRetries sequel = ""
	clientLeaves  sequel = ", and a client that never returns"
)

// crash crashes a call at the point, and has a retry or a server finish it. Its error
// names the trial, with the name that the step has had in it.
func (t *trial[Req, Resp]) crash(at point, then sequel) (err error) {
	defer func() { err = named(at.String()+string(then), err) }()
	a := t.start(at, nil)
	if err := t.await(a); err != nil {
		return err
	}
	if !isClosed(a.crashed) {
		return errors.New("the call never got there; the handler must take the same steps in each trial")
	}
	ended, cancel := context.WithCancel(t.ctx)
	cancel()
	_ = a.guard.Close(ended) // cancels the handler, and reports that it was running
	poll(t.ctx, unwindAfter, a.allHalted)
	t.crashed, at.path = a.process, a.at.path

	defer func() {
		// The handler meets only errors from here on. It must not run into the next trial.
		close(a.resume)
		poll(t.ctx, unwindAfter, func() bool { return isClosed(a.done) })
	}()
	if then == clientLeaves {
		return t.resume(a.claims[0].id)
	}
	return t.retry()
}

// retry calls as a client would, until no further retry can help, and checks the effects.
func (t *trial[Req, Resp]) retry() error {
	for n := 1; ; n++ {
		a := t.start(point{}, nil)
		switch err := t.await(a); {
		case err != nil:
			return fmt.Errorf("retry %d: %w", n, err)
		case a.answered(), a.ending.NeedsOperator:
			return t.Check(a.resp, a.err)
		case n == maxRetries:
			return errors.Join(t.Check(a.resp, a.err), fmt.Errorf("%d retries did not finish the call: %w", n, a.err))
		}
	}
}

// resume has servers resume the call until it ends or they give it up, and checks the effects.
func (t *trial[Req, Resp]) resume(id store.ID) error {
	var none Resp
	for n := 1; ; n++ {
		a := t.launch(point{}, func(a *attempt[Resp]) {
			guard, _ := core.Open(a.guard)
			guard.Engine.ResumeNow(withStore(context.Background(), a.process), id)
		})
		if err := t.await(a); err != nil {
			return fmt.Errorf("resume %d: %w", n, err)
		}
		guard, _ := core.Open(a.guard)
		key, err := guard.Engine.InspectID(t.ctx, id)
		unknown := wire.Status(engine.OutcomeUnknown, "no server has finished the call").Err()
		switch err := cmp.Or(a.resumeErr, err); {
		case err != nil:
			return fmt.Errorf("resume %d: %w", n, err)
		case key.State == engine.StateDone:
			return t.retry() // which only fetches the answer
		case key.GaveUp:
			return t.Check(none, unknown)
		case n == maxRetries:
			return errors.Join(t.Check(none, unknown), fmt.Errorf("%d resumes did not finish the call: %w", n, lastError(key)))
		}
	}
}

// lastError returns what is known of how an unknown key's last run ended.
func lastError(key engine.Entry) error {
	if stored, err := core.DecodeAnswer(key.Answer); err == nil && stored.Status != nil {
		return stored.Status.Err()
	}
	return errors.New("a resumed run has no credentials; does the function given to WithResume need some, or return NotExecuted?")
}
