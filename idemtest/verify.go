package idemtest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"runtime/debug"
	"time"

	"github.com/idempotency/idempotency"
)

const (
	// callTimeout is the limit on one call.
	callTimeout = 30 * time.Second
	// unwindAfter is how long a retry may be blocked before the crashed attempt's
	// deferred functions run. It also bounds each wait for that attempt to stop.
	unwindAfter = 250 * time.Millisecond
	// maxRetries is how many retries may follow a fault.
	maxRetries = 5
)

// Case is a handler with its own fresh state, in which no effect has happened yet.
type Case[Req, Resp any] struct {
	Server
	Handler func(context.Context, Req) (Resp, error)
	Request Req
	// Check is given what the client has got after its retries, and returns an error
	// if the effects are wrong. No effect may have happened twice, and if err is nil,
	// each must have happened. If err has [idempotency.ReasonOutcomeUnknown], the call
	// is rightly left for an operator, and some may be missing.
	Check func(resp Resp, err error) error
}

// Verify calls a handler with no fault, with a lost response, with a duplicate that
// arrives while it runs, and with a crash at each of these points: at the start and
// the end of the handler and of each step, before and after each step, and before
// each commit of a Complete. A client then retries on other servers, and Check looks
// at the effects. The error has a line for each trial that failed, which names it.
// What runs under [idempotency.WithSingleTransaction] is crashed only after its end,
// and the duplicate is what makes a handler's transaction roll back.
//
// Each trial calls setup for a new Case. key is that trial's own, for a request that
// has a key field, or for rows in a database that the trials share. Requests and
// responses are as for [Call].
//
// A crash stops the handler where it is, and its leases lapse at once. Its deferred
// functions run after Check, or after 250 ms if the retry has not finished by then,
// since it may need a lock that they release. A goroutine of the handler's that is
// running beside the crash has its context cancelled, and stops when it next
// begins or ends a step.
func Verify[Req, Resp any](ctx context.Context, setup func(key string) Case[Req, Resp]) error {
	newTrial := func() *trial[Req, Resp] {
		key := rand.Text()
		t := &trial[Req, Resp]{Case: setup(key), ctx: ctx, key: key}
		t.Server = t.withDefaults()
		return t
	}
	named := func(name any, err error) error {
		if err == nil {
			return nil
		}
		return fmt.Errorf("idemtest: %v: %w", name, err)
	}

	plain := newTrial()
	if plain.Handler == nil || plain.Check == nil {
		return errors.New("idemtest: the Case needs a Handler and a Check")
	}
	if err := plain.noFault(); err != nil {
		return named("a call with no fault", err)
	}
	lost := newTrial()
	failures := []error{named("a lost response", lost.lostResponse()), named("a duplicate", newTrial().duplicate())}
	for _, at := range crashPoints(plain.claims, lost.claims) {
		if ctx.Err() != nil {
			return errors.Join(append(failures, named(at, ctx.Err()))...)
		}
		err := newTrial().crash(&at)
		failures = append(failures, named(at, err))
	}
	return errors.Join(failures...)
}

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

// start calls entered, if that is not nil, just before the handler.
func (t *trial[Req, Resp]) start(at point, entered func()) *attempt[Resp] {
	a := &attempt[Resp]{done: make(chan struct{})}
	a.process, a.fault = newProcess(t.Server, at, t.crashed != nil)
	if a.fault != nil {
		close(a.done)
		return a
	}
	handler := func(ctx context.Context, req Req) (Resp, error) {
		if entered != nil {
			entered()
		}
		resp, err := t.Handler(ctx, req)
		a.returned(ctx, wholeCall)
		return resp, err
	}
	go func() {
		defer close(a.done)
		defer func() {
			if p := recover(); p != nil {
				a.fault = fmt.Errorf("panic: %v\n%s", p, debug.Stack())
			}
		}()
		a.fault = errors.New("the handler ended its goroutine, as t.Fatal does")
		a.resp, a.err = invoke(withStore(t.ctx, a.process), a.guard, t.Method, t.key, handler, t.Request)
		a.fault = closeGuard(t.ctx, a.guard)
	}()
	return a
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

// crash crashes a call at the point, and retries it. It sets at.path to the step's
// name in this trial.
func (t *trial[Req, Resp]) crash(at *point) error {
	a := t.start(*at, nil)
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
