package main

import (
	"context"
	"errors"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/internal/wait"
)

// service has one method for each policy. All of them follow the call's script.
type service struct {
	testpb.UnimplementedBankServer
	testpb.UnimplementedAnnotatedServer
	testpb.UnimplementedShopServer
	bank       bank
	conn       *connection
	downstream testpb.AnnotatedClient
	recorder   *recorder
	broken     breakage
}

// effect does a handler's work and returns the answer that goes with it.
type effect func(context.Context, *visit) (answer, error)

type scriptedPanic struct{}

func (s *service) Charge(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
	return s.handle(ctx, s.pay)
}

func (s *service) Refund(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
	return s.handle(ctx, s.pay)
}

func (s *service) Rerun(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
	return s.handle(ctx, s.transfer)
}

func (s *service) Transfer(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
	return s.handle(ctx, s.transfer)
}

func (s *service) reconcile(ctx context.Context, _ *testpb.Request) (idempotency.Verdict, error) {
	call, _ := idempotency.FromContext(ctx)
	verdict, err := s.bank.ask(visitFrom(ctx).op, attemptOf(call))
	must(err)
	return verdict, nil
}

// nothingDone is an error from before any effect.
type nothingDone struct{ error }

var (
	errScriptedRefusal = nothingDone{errors.New("the script says to do nothing")}
	errScriptedDoubt   = errors.New("the script says to end in doubt")
)

// handle tells the guard how the script ended, and the recorder too.
func (s *service) handle(ctx context.Context, do effect) (*testpb.Response, error) {
	v := visitFrom(ctx)
	a, err := s.perform(ctx, v, do)
	switch {
	case errors.As(err, new(nothingDone)):
		return nil, idempotency.NotExecuted(status.Error(codes.Unavailable, err.Error()))
	case errors.Is(err, errScriptedDoubt):
		v.ambiguous = true
		return nil, idempotency.OutcomeUnknown(err)
	case err != nil:
		// An ended context, a failed commit or a downstream error, which the guard must see through unaided.
		v.ambiguous = true
		return nil, err
	case v.script.ending == panicsAfterEffect:
		v.ambiguous = true
		panic(scriptedPanic{})
	case v.script.code() != codes.OK:
		v.ambiguous, v.failedIn = v.script.ending == unavailableAfterEffect, ctx
		return nil, status.Error(v.script.code(), a.receipt)
	default:
		return a.response(), nil
	}
}

func (s *service) perform(ctx context.Context, v *visit, do effect) (answer, error) {
	if !v.script.heedsContext {
		ctx = context.WithoutCancel(ctx)
	}
	if v.script.hangs {
		return answer{}, s.hang(ctx, v)
	}
	if err := wait.Sleep(ctx, v.script.before); err != nil {
		return answer{}, err
	}
	a, err := do(ctx, v)
	if err != nil {
		return answer{}, err
	}
	v.reach(s.bank.ledger, afterEffect)
	callerWasThere := v.caller.Err() == nil
	err = wait.Sleep(ctx, v.script.after)
	if callerWasThere && v.caller.Err() != nil && v.script.departure != stays {
		kind := outlivedDeadline
		if v.script.departure == cancels {
			kind = outlivedCancel
		}
		must(s.bank.ledger.append(v.entry(kind)))
	}
	if err == nil && v.script.ending == unknownAfterEffect {
		err = errScriptedDoubt
	}
	return a, err
}

// hang waits for a dependency that never answers. It has a limit of its own, for
// an attempt that misses the process which is to be shut down.
func (s *service) hang(ctx context.Context, v *visit) error {
	if wait.Sleep(ctx, 8*lease) != nil && strings.Contains(context.Cause(ctx).Error(), "shutting down") {
		must(s.bank.ledger.append(v.entry(interrupted)))
	}
	return errScriptedRefusal
}

// pay is an effect at the bank, outside any transaction of the guard's.
func (s *service) pay(ctx context.Context, v *visit) (answer, error) {
	if err := v.script.errBeforeEffect(); err != nil {
		return answer{}, err
	}
	call, _ := idempotency.FromContext(ctx)
	payment := v.entry(paid)
	payment.Attempt, payment.Code = attemptOf(call), v.script.code()
	v.reach(s.bank.ledger, beforeEffect)
	made, err := s.bank.pay(payment)
	must(err)
	if !made {
		return answer{}, nothingDone{errors.New("the bank has voided this attempt")}
	}
	return answerTo(payment), nil
}

func (s script) errBeforeEffect() error {
	switch s.ending {
	case notExecuted:
		return errScriptedRefusal
	case unknownBeforeEffect:
		return errScriptedDoubt
	default:
		return nil
	}
}

// code is what the handler returns after its effect.
func (s script) code() codes.Code {
	switch s.ending {
	case failsAfterEffect:
		return codes.FailedPrecondition
	case unavailableAfterEffect:
		return codes.Unavailable
	default:
		return codes.OK
	}
}
