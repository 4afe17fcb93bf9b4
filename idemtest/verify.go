package idemtest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
)

// Case is a handler with its own fresh state, in which no effect has happened yet.
type Case[Req, Resp any] struct {
	Server
	Handler func(context.Context, Req) (Resp, error)
	Request Req
	// Check is given what the client has got after its retries, and returns an error
	// if the effects are wrong. No effect may have happened twice, and if err is nil,
	// each must have happened. If err has [idempotency.ReasonOutcomeUnknown], the call
	// is rightly left for an operator, and some may be missing. After a definite error,
	// each should have been undone once.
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
// If the method has [idempotency.WithResume], each crash is tried a second time with a client
// that never returns. Servers then resume the call, with the scope "shared" and none of ctx's
// values, and Check is given the answer that they have stored.
//
// An undo is crashed as a step is. Only a call that fails runs its undos, so give Verify a
// second Case, whose request ends in a definite error.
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
		failures = append(failures, newTrial().crash(at, clientRetries))
		if plain.claims[0].resumable {
			failures = append(failures, newTrial().crash(at, clientLeaves))
		}
	}
	return errors.Join(failures...)
}

// named puts the name of a trial on its error, if it has one.
func named(name any, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("idemtest: %v: %w", name, err)
}
