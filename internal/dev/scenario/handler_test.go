package scenario_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/memstore"
)

func TestHowAHandlerEnds(t *testing.T) {
	const done, absent, unknown = idempotency.StateDone, idempotency.StateAbsent, idempotency.StateUnknown
	type ending struct {
		err   error
		opts  rig.Options
		code  codes.Code
		state idempotency.State
	}
	retryDeclined := rig.Options{idempotency.WithRetryableCodes(codes.FailedPrecondition, codes.Unavailable)}
	endings := map[string]ending{
		"a status":                    {rig.ErrDeclined, nil, codes.FailedPrecondition, done},
		"a status that clients retry": {status.Error(codes.ResourceExhausted, "no credit"), nil, codes.ResourceExhausted, done},
		"a wrapped status":            {fmt.Errorf("bank: %w", rig.ErrDeclined), nil, codes.FailedPrecondition, done},
		"a plain error":               {errors.New("oops"), nil, codes.Unknown, unknown},
		"its own timeout":             {context.DeadlineExceeded, nil, codes.DeadlineExceeded, unknown},
		"its own cancellation":        {context.Canceled, nil, codes.Canceled, unknown},
		"an error whose code is OK":   {okError{}, nil, codes.Unknown, unknown},
		"a code beyond gRPC's":        {status.Error(99, "odd"), retryDeclined, 99, done},
		"NotExecuted":                 {rig.ErrNotTried, nil, codes.Unavailable, absent},
		"NotExecuted, wrapped":        {fmt.Errorf("bank: %w", rig.ErrNotTried), nil, codes.Unavailable, absent},
		"NotExecuted of a timeout":    {idempotency.NotExecuted(context.DeadlineExceeded), nil, codes.DeadlineExceeded, absent},
		"a retryable code":            {rig.ErrDeclined, retryDeclined, codes.FailedPrecondition, absent},
		"OutcomeUnknown":              {rig.ErrInDoubt, nil, codes.Unknown, unknown},
		"OutcomeUnknown of nil":       {idempotency.OutcomeUnknown(nil), nil, codes.Unknown, unknown},
		"OutcomeUnknown, retryable":   {rig.ErrInDoubt, retryDeclined, codes.Unknown, unknown},
		"OutcomeUnknown, outermost":   {idempotency.OutcomeUnknown(rig.ErrNotTried), nil, codes.Unknown, unknown},
		"OutcomeUnknown, innermost":   {idempotency.NotExecuted(rig.ErrInDoubt), nil, codes.Unknown, unknown},
		"OutcomeUnknown, not UTF-8":   {idempotency.OutcomeUnknown(errors.New("\xff")), nil, codes.Unknown, unknown},
		"an ambiguous code, binary":   {status.Error(codes.Internal, "\xff"), rig.Options{idempotency.WithRerun()}, codes.Internal, unknown},
		"an ambiguous code, allowed":  {status.Error(codes.Unavailable, ""), append(retryDeclined, idempotency.WithRerun()), codes.Unavailable, absent},
	}
	policies := maps.Clone(takeovers)
	policies["the default"] = idempotency.WithDefaults()
	for name, opt := range policies {
		endings["a clear code under "+name] = ending{rig.ErrDeclined, rig.Options{opt}, codes.FailedPrecondition, done}
		for _, code := range []codes.Code{codes.Unavailable, codes.DeadlineExceeded, codes.Canceled, codes.Unknown, codes.Internal} {
			endings[fmt.Sprint(code, " under ", name)] = ending{status.Error(code, "?"), rig.Options{opt}, code, unknown}
		}
	}
	for name, e := range endings {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			first := r.Replica(e.opts...).Begin("k").Finish(e.err)
			rig.WantEqual(t, "the code", status.Code(first.Err), e.code)
			rig.WantEqual(t, "says OUTCOME_UNKNOWN", idempotency.Reason(first.Err) == idempotency.ReasonOutcomeUnknown, e.state == unknown)
			rig.WantEqual(t, "says that retrying is pointless", first.Final(), e.state == done)
			rig.WantEqual(t, "pushback", first.Pushback() == "-1", e.code == codes.ResourceExhausted)

			switch retry := r.Replica().Charge("k"); e.state {
			case absent:
				retry.WantFresh(2)
			case unknown:
				if strings.HasPrefix(name, "OutcomeUnknown") {
					retry.WantRefusal(idempotency.ReasonOutcomeUnknown)
				} else {
					rig.WantEqual(t, "the retry's error", retry.Err.Error(), first.Err.Error())
					rig.WantEqual(t, "its reason", idempotency.Reason(retry.Err), idempotency.ReasonOutcomeUnknown)
				}
				r.WantRuns(1)
			default:
				rig.WantEqual(t, "the replayed error", retry.WantReplayed(true).Err.Error(), first.Err.Error())
				r.WantRuns(1)
			}
		})
	}
}

type okError struct{}

func (okError) Error() string              { return "all is well" }
func (okError) GRPCStatus() *status.Status { return status.New(codes.OK, "") }

func TestMarkedErrors(t *testing.T) {
	rig.WantEqual(t, "NotExecuted(nil)", idempotency.NotExecuted(nil), nil)
	for _, mark := range []func(error) error{idempotency.NotExecuted, idempotency.OutcomeUnknown} {
		rig.WantEqual(t, "errors.Is", errors.Is(mark(rig.ErrDeclined), rig.ErrDeclined), true)
		rig.Simulate(t, func(t *testing.T, r *rig.Service) {
			r.Script(rig.FailWith(mark(rig.ErrDeclined)))
			rig.WantEqual(t, "with no key", r.Replica().Charge().Err.Error(), rig.ErrDeclined.Error())
		})
	}
}

func TestGrace(t *testing.T) {
	leave := map[string]func(context.Context) (context.Context, context.CancelFunc){
		"deadline": func(ctx context.Context) (context.Context, context.CancelFunc) {
			return context.WithTimeout(ctx, time.Second)
		},
		"cancellation": func(ctx context.Context) (context.Context, context.CancelFunc) {
			ctx, cancel := context.WithCancel(ctx)
			time.AfterFunc(time.Second, cancel)
			return ctx, cancel
		},
	}
	for how, leaveSoon := range leave {
		outlive := func(t *testing.T, r *rig.Service, grace time.Duration, opts ...idempotency.Option) (*rig.Replica, rig.HeldCall) {
			a, start := r.Replica(opts...), time.Now()
			ctx, cancel := leaveSoon(rig.WithKeys(t.Context(), "k"))
			defer cancel()
			call := r.Hold(func() rig.Result { return a.ChargeIn(ctx) })
			<-call.Ctx.Done()
			rig.WantEqual(t, "the handler's time", time.Since(start), time.Second+grace)
			return a, call
		}
		rig.SimulateCase(t, "a success after a "+how+" is the answer", func(t *testing.T, r *rig.Service) {
			a, call := outlive(t, r, rig.DefaultGrace)
			call.Finish(nil)
			a.Charge("k").WantReplay(1)
		})
		rig.SimulateCase(t, "a failure after a "+how+" is unknown", func(t *testing.T, r *rig.Service) {
			a, call := outlive(t, r, time.Hour, idempotency.WithGrace(time.Hour), idempotency.WithRetryableCodes(codes.FailedPrecondition))
			call.Finish(rig.ErrDeclined)
			a.Charge("k").WantRefusal(idempotency.ReasonOutcomeUnknown)
			r.WantRuns(1)
		})
		rig.SimulateCase(t, "NotExecuted after a "+how+" frees the key", func(t *testing.T, r *rig.Service) {
			a, call := outlive(t, r, 0, idempotency.WithGrace(0))
			call.Finish(rig.ErrNotTried)
			a.Charge("k").WantFresh(2)
		})
	}
}

func TestHandlersContextEndsWithItsCall(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		call := r.Replica().Begin("k")
		call.Finish(nil).WantFresh(1)
		rig.WantEqual(t, "its error", call.Ctx.Err(), context.Canceled)
	})
}

var recoverAsInternal = recovery.UnaryServerInterceptor(recovery.WithRecoveryHandler(func(p any) error {
	return status.Errorf(codes.Internal, "recovered %v", p)
}))

func panicking(context.Context, *testpb.Response) error { panic("boom") }

func TestPanicLeavesTheKeyUnknown(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		r.Before = append(r.Before, recoverAsInternal)
		a, b := r.Pair()
		first := a.Begin("k")
		waiter := rig.InBackground(func() rig.Result { return a.Charge("k") })
		a.AwaitWaiters(1)

		rig.WantText(t, first.FinishWith(panicking).WantCode(codes.Internal).Err, "recovered boom")
		(<-waiter).WantRefusal(idempotency.ReasonOutcomeUnknown)
		b.Charge("k").WantRefusal(idempotency.ReasonOutcomeUnknown).WantTook(0)
		r.WantRuns(1)
	})
}

func TestGoexitLeavesTheKeyUnknown(t *testing.T) {
	rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
		a := r.Replica()
		r.Script(func(context.Context, *testpb.Response) error { runtime.Goexit(); return nil })
		a.ChargeWithin(time.Second, "k").WantCode(codes.DeadlineExceeded) // gRPC sends nothing
		a.Charge("k").WantRefusal(idempotency.ReasonOutcomeUnknown).WantTook(0)
		r.WantRuns(1)
	})
}

func TestSecondGuardIsAConfigurationError(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		good := r.Replica()
		r.After = []grpc.UnaryServerInterceptor{rig.NewGuard(memstore.New()).UnaryServerInterceptor()}
		rig.WantText(t, r.Replica().Charge("k").WantCode(codes.Internal).WantTook(0).Err, "two guards")
		r.WantRuns(0)
		good.Charge("k").WantFresh(1)
	})
}

func TestHandlerThatEntersItsOwnMethodDoesNotFreeItsKey(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a := r.Replica()
		r.Script(func(ctx context.Context, _ *testpb.Response) error {
			_, err := rig.CallDirectly(ctx, a.Guard, "inner", rig.UsualRequest(), r.Handler)
			return err
		})
		rig.WantText(t, a.Charge("k").Err, "two guards")
		rig.WantEqual(t, "the retry's reason", idempotency.Reason(a.Charge("k").Err), idempotency.ReasonOutcomeUnknown)
		r.WantRuns(1)
	})
}

func TestFromContext(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a := r.Replica(idempotency.WithRerun())
		want := idempotency.Call{Scope: "shared", Method: rig.ChargeMethod, Key: "k", ID: fmt.Sprintf("%x", rig.IDOf(rig.ChargeMethod, "k"))}
		for want.Attempt = 1; want.Attempt <= 3; want.Attempt++ {
			want.Started = time.UnixMilli(time.Now().UnixMilli())
			call := a.Begin(`"k"`)
			got, _ := idempotency.FromContext(call.Ctx)
			rig.WantEqual(t, "the call", got, want)
			call.Finish(rig.ErrInDoubt)
			time.Sleep(time.Second)
		}
		_, ok := idempotency.FromContext(r.Hold(func() rig.Result { return a.Charge() }).Ctx)
		rig.WantEqual(t, "found with no key", ok, false)
	})
}

func TestKeylessCallHasAnIDOfItsOwn(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a, seen := r.Replica(idempotency.ForMethod(rig.RefundMethod, idempotency.Off())), map[string]bool{}
		check := func(ctx context.Context, _ any) (any, error) {
			call, keyed := idempotency.FromContext(ctx)
			runtime.GC()
			again, _ := idempotency.FromContext(context.WithoutCancel(ctx))
			rig.WantEqual(t, "keyed, digits, seen before", []any{keyed, len(call.ID), seen[call.ID]}, []any{false, 32, false})
			rig.WantEqual(t, "the same call", again, call)
			seen[call.ID] = true
			return nil, nil
		}
		for range 3 {
			outer := r.Hold(func() rig.Result { return a.Charge() })
			rig.Must(check(outer.Ctx, nil))
			rig.Must(check(r.Hold(func() rig.Result { return a.Call(rig.RefundMethod, rig.UsualRequest(), "k") }).Ctx, nil))
			for range 2 {
				rig.Must(a.Guard.UnaryServerInterceptor()(outer.Ctx, rig.UsualRequest(), &grpc.UnaryServerInfo{FullMethod: balanceMethod}, check))
			}
			outer.Finish(nil)
		}
	})
}
