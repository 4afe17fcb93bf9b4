package idempotency_test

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
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/memstore"
)

func TestHowAHandlerEnds(t *testing.T) {
	const done, absent, unknown = idempotency.StateDone, idempotency.StateAbsent, idempotency.StateUnknown
	type ending struct {
		err   error
		opts  options
		code  codes.Code
		state idempotency.State
	}
	retryDeclined := options{idempotency.WithRetryableCodes(codes.FailedPrecondition, codes.Unavailable)}
	endings := map[string]ending{
		"a status":                    {errDeclined, nil, codes.FailedPrecondition, done},
		"a status that clients retry": {status.Error(codes.ResourceExhausted, "no credit"), nil, codes.ResourceExhausted, done},
		"a wrapped status":            {fmt.Errorf("bank: %w", errDeclined), nil, codes.FailedPrecondition, done},
		"a plain error":               {errors.New("oops"), nil, codes.Unknown, unknown},
		"its own timeout":             {context.DeadlineExceeded, nil, codes.DeadlineExceeded, unknown},
		"its own cancellation":        {context.Canceled, nil, codes.Canceled, unknown},
		"an error whose code is OK":   {okError{}, nil, codes.Unknown, unknown},
		"a code beyond gRPC's":        {status.Error(99, "odd"), retryDeclined, 99, done},
		"NotExecuted":                 {errNotTried, nil, codes.Unavailable, absent},
		"NotExecuted, wrapped":        {fmt.Errorf("bank: %w", errNotTried), nil, codes.Unavailable, absent},
		"NotExecuted of a timeout":    {idempotency.NotExecuted(context.DeadlineExceeded), nil, codes.DeadlineExceeded, absent},
		"a retryable code":            {errDeclined, retryDeclined, codes.FailedPrecondition, absent},
		"OutcomeUnknown":              {errInDoubt, nil, codes.Unknown, unknown},
		"OutcomeUnknown of nil":       {idempotency.OutcomeUnknown(nil), nil, codes.Unknown, unknown},
		"OutcomeUnknown, retryable":   {errInDoubt, retryDeclined, codes.Unknown, unknown},
		"OutcomeUnknown, outermost":   {idempotency.OutcomeUnknown(errNotTried), nil, codes.Unknown, unknown},
		"OutcomeUnknown, innermost":   {idempotency.NotExecuted(errInDoubt), nil, codes.Unknown, unknown},
		"OutcomeUnknown, not UTF-8":   {idempotency.OutcomeUnknown(errors.New("\xff")), nil, codes.Unknown, unknown},
		"an ambiguous code, binary":   {status.Error(codes.Internal, "\xff"), options{idempotency.WithRerun()}, codes.Internal, unknown},
		"an ambiguous code, allowed":  {status.Error(codes.Unavailable, ""), append(retryDeclined, idempotency.WithRerun()), codes.Unavailable, absent},
	}
	policies := maps.Clone(takeovers)
	policies["the default"] = idempotency.WithDefaults()
	for name, opt := range policies {
		endings["a clear code under "+name] = ending{errDeclined, options{opt}, codes.FailedPrecondition, done}
		for _, code := range []codes.Code{codes.Unavailable, codes.DeadlineExceeded, codes.Canceled, codes.Unknown, codes.Internal} {
			endings[fmt.Sprint(code, " under ", name)] = ending{status.Error(code, "?"), options{opt}, code, unknown}
		}
	}
	for name, e := range endings {
		simulateCase(t, name, func(t *testing.T, r *rig) {
			first := r.replica(e.opts...).begin("k").finish(e.err)
			wantEqual(t, "the code", status.Code(first.err), e.code)
			wantEqual(t, "says OUTCOME_UNKNOWN", idempotency.Reason(first.err) == idempotency.ReasonOutcomeUnknown, e.state == unknown)
			wantEqual(t, "says that retrying is pointless", first.final(), e.state == done)
			wantEqual(t, "pushback", first.pushback() == "-1", e.code == codes.ResourceExhausted)

			switch retry := r.replica().charge("k"); e.state {
			case absent:
				retry.wantFresh(2)
			case unknown:
				if strings.HasPrefix(name, "OutcomeUnknown") {
					retry.wantRefusal(idempotency.ReasonOutcomeUnknown)
				} else {
					wantEqual(t, "the retry's error", retry.err.Error(), first.err.Error())
					wantEqual(t, "its reason", idempotency.Reason(retry.err), idempotency.ReasonOutcomeUnknown)
				}
				r.wantRuns(1)
			default:
				wantEqual(t, "the replayed error", retry.wantReplayed(true).err.Error(), first.err.Error())
				r.wantRuns(1)
			}
		})
	}
}

type okError struct{}

func (okError) Error() string              { return "all is well" }
func (okError) GRPCStatus() *status.Status { return status.New(codes.OK, "") }

func TestMarkedErrors(t *testing.T) {
	wantEqual(t, "NotExecuted(nil)", idempotency.NotExecuted(nil), nil)
	for _, mark := range []func(error) error{idempotency.NotExecuted, idempotency.OutcomeUnknown} {
		wantEqual(t, "errors.Is", errors.Is(mark(errDeclined), errDeclined), true)
		simulate(t, func(t *testing.T, r *rig) {
			r.script(failWith(mark(errDeclined)))
			wantEqual(t, "with no key", r.replica().charge().err.Error(), errDeclined.Error())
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
		outlive := func(t *testing.T, r *rig, grace time.Duration, opts ...idempotency.Option) (*replica, running) {
			a, start := r.replica(opts...), time.Now()
			ctx, cancel := leaveSoon(keyed(t.Context(), "k"))
			defer cancel()
			call := r.hold(func() result { return a.chargeIn(ctx) })
			<-call.ctx.Done()
			wantEqual(t, "the handler's time", time.Since(start), time.Second+grace)
			return a, call
		}
		simulateCase(t, "a success after a "+how+" is the answer", func(t *testing.T, r *rig) {
			a, call := outlive(t, r, defaultGrace)
			call.finish(nil)
			a.charge("k").wantReplay(1)
		})
		simulateCase(t, "a failure after a "+how+" is unknown", func(t *testing.T, r *rig) {
			a, call := outlive(t, r, time.Hour, idempotency.WithGrace(time.Hour), idempotency.WithRetryableCodes(codes.FailedPrecondition))
			call.finish(errDeclined)
			a.charge("k").wantRefusal(idempotency.ReasonOutcomeUnknown)
			r.wantRuns(1)
		})
		simulateCase(t, "NotExecuted after a "+how+" frees the key", func(t *testing.T, r *rig) {
			a, call := outlive(t, r, 0, idempotency.WithGrace(0))
			call.finish(errNotTried)
			a.charge("k").wantFresh(2)
		})
	}
}

func TestHandlersContextEndsWithItsCall(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		call := r.replica().begin("k")
		call.finish(nil).wantFresh(1)
		wantEqual(t, "its error", call.ctx.Err(), context.Canceled)
	})
}

var recoverAsInternal = recovery.UnaryServerInterceptor(recovery.WithRecoveryHandler(func(p any) error {
	return status.Errorf(codes.Internal, "recovered %v", p)
}))

func panicking(context.Context, *testpb.Response) error { panic("boom") }

func TestPanicLeavesTheKeyUnknown(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.before = append(r.before, recoverAsInternal)
		a, b := r.pair()
		first := a.begin("k")
		waiter := inBackground(func() result { return a.charge("k") })
		a.awaitWaiters(1)

		wantText(t, first.finishWith(panicking).wantCode(codes.Internal).err, "recovered boom")
		(<-waiter).wantRefusal(idempotency.ReasonOutcomeUnknown)
		b.charge("k").wantRefusal(idempotency.ReasonOutcomeUnknown).wantTook(0)
		r.wantRuns(1)
	})
}

func TestGoexitLeavesTheKeyUnknown(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		a := r.replica()
		r.script(func(context.Context, *testpb.Response) error { runtime.Goexit(); return nil })
		a.chargeWithin(time.Second, "k").wantCode(codes.DeadlineExceeded) // gRPC sends nothing
		a.charge("k").wantRefusal(idempotency.ReasonOutcomeUnknown).wantTook(0)
		r.wantRuns(1)
	})
}

func TestSecondGuardIsAConfigurationError(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		good := r.replica()
		r.after = []grpc.UnaryServerInterceptor{bareGuard(memstore.New()).UnaryServerInterceptor()}
		wantText(t, r.replica().charge("k").wantCode(codes.Internal).wantTook(0).err, "two guards")
		r.wantRuns(0)
		good.charge("k").wantFresh(1)
	})
}

func TestFromContext(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		a := r.replica(idempotency.WithRerun())
		want := idempotency.Call{Scope: "shared", Method: chargeMethod, Key: "k", ID: fmt.Sprintf("%x", idOf(chargeMethod, "k"))}
		for want.Attempt = 1; want.Attempt <= 3; want.Attempt++ {
			want.Started = time.UnixMilli(time.Now().UnixMilli())
			call := a.begin(`"k"`)
			got, _ := idempotency.FromContext(call.ctx)
			wantEqual(t, "the call", got, want)
			call.finish(errInDoubt)
			time.Sleep(time.Second)
		}
		_, ok := idempotency.FromContext(r.hold(func() result { return a.charge() }).ctx)
		wantEqual(t, "found with no key", ok, false)
	})
}

func TestKeylessCallHasAnIDOfItsOwn(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		a, seen := r.replica(idempotency.ForMethod(refundMethod, idempotency.Off())), map[string]bool{}
		check := func(ctx context.Context, _ any) (any, error) {
			call, keyed := idempotency.FromContext(ctx)
			runtime.GC()
			again, _ := idempotency.FromContext(context.WithoutCancel(ctx))
			wantEqual(t, "keyed, digits, seen before", []any{keyed, len(call.ID), seen[call.ID]}, []any{false, 32, false})
			wantEqual(t, "the same call", again, call)
			seen[call.ID] = true
			return nil, nil
		}
		for range 3 {
			outer := r.hold(func() result { return a.charge() })
			must(check(outer.ctx, nil))
			must(check(r.hold(func() result { return a.call(refundMethod, usualRequest(), "k") }).ctx, nil))
			for range 2 {
				must(a.guard.UnaryServerInterceptor()(outer.ctx, usualRequest(), &grpc.UnaryServerInfo{FullMethod: balanceMethod}, check))
			}
			outer.finish(nil)
		}
	})
}
