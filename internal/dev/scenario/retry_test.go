package scenario_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

func TestRetryBacksOffWithJitter(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var times rig.List[time.Time]
		r.Before = append(r.Before, func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			times.Add(time.Now())
			return next(ctx, req)
		})
		a := r.Replica()
		a.Store.Cut()
		a.Client(idempotency.RetryClientInterceptor()).Charge().WantRefusal(idempotency.ReasonStoreUnavailable)
		rig.WantEqual(t, "attempts by default", len(times.All()), 5)

		a.Client(idempotency.RetryClientInterceptor(retry.WithMax(10))).Charge().WantRefusal(idempotency.ReasonStoreUnavailable)
		at, jittered := times.All()[5:], false
		for i, ms := range []int{100, 200, 400, 800, 1600, 3200, 6400, 6400, 6400} {
			want, gap := time.Duration(ms)*time.Millisecond, at[i+1].Sub(at[i])
			if jittered = jittered || gap != want; (gap - want).Abs() > want*3/10 {
				t.Errorf("pause %d is %v, want about %v", i+1, gap, want)
			}
		}
		rig.WantEqual(t, "jittered", jittered, true)
		r.WantRuns(0)
	})
}

func TestRetryWaitsAsLongAsTheServerAsks(t *testing.T) {
	noBackoff, perRetry := retry.WithBackoff(retry.BackoffLinear(0)), retry.WithPerRetryTimeout(time.Second)
	later := rig.Must(status.New(codes.ResourceExhausted, "later").WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(time.Minute)}))
	for name, opts := range map[string][]retry.CallOption{
		"by default":                   nil,
		"with a backoff of the user's": {noBackoff},
		"with a per-retry timeout":     {perRetry},
		"with both":                    {noBackoff, perRetry},
	} {
		start := func(r *rig.Service, second rig.Action) rig.Caller {
			r.Script(rig.FailWith(idempotency.NotExecuted(later.Err())), second)
			return r.Replica(idempotency.WithGrace(0)).Client(idempotency.RetryClientInterceptor(opts...))
		}
		rig.SimulateCase(t, name, func(_ *testing.T, r *rig.Service) {
			start(r, rig.FailWith(nil)).Charge().WantFresh(2).WantTook(time.Minute)
		})
		rig.SimulateCase(t, name+", but not past the deadline", func(_ *testing.T, r *rig.Service) {
			start(r, rig.FailWith(nil)).ChargeWithin(10*time.Second, "k").WantCode(codes.DeadlineExceeded).WantTook(10 * time.Second)
			r.WantRuns(1)
		})
		rig.SimulateCase(t, name+", and the attempt then has its whole time", func(t *testing.T, r *rig.Service) {
			var left time.Duration
			start(r, func(ctx context.Context, _ *testpb.Response) error {
				deadline, _ := ctx.Deadline()
				left = time.Until(deadline)
				return nil
			}).ChargeWithin(time.Hour, "k").WantFresh(2)
			if left != time.Second && left != time.Hour-time.Minute {
				t.Errorf("the attempt had %v, want the per-retry timeout or the rest of the call's", left)
			}
		})
	}
}

func TestRetryOutlastsACallInProgress(t *testing.T) {
	rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
		a := r.Replica(idempotency.WithWait(0))
		first := a.Begin("k")
		time.AfterFunc(700*time.Millisecond, func() { first.Finish(nil) })
		a.Client(idempotency.RetryClientInterceptor()).Charge("k").WantReplay(1).WantTook(time.Second)
	})
}

func TestStoredAnswerIsNotRetried(t *testing.T) {
	for _, code := range []codes.Code{codes.ResourceExhausted, codes.Aborted, codes.FailedPrecondition} {
		rig.SimulateCase(t, code.String(), func(t *testing.T, r *rig.Service) {
			attempts := r.Attempts(0)
			r.Script(rig.FailWith(status.Error(code, "stored")))
			c := r.Replica().Client(idempotency.RetryClientInterceptor(retry.WithPerRetryTimeout(time.Second), retry.WithCodes(code)))

			c.Charge("k").WantCode(code).WantReplayed(false)
			key, _ := idempotency.KeyFromError(c.Charge("k").WantCode(code).WantReplayed(true).Err)
			rig.WantEqual(t, "the key", key, "k")
			rig.WantEqual(t, "attempts", attempts.All(), []string{"k", "k"})
		})
	}
}

func TestAmbiguousFailureIsRetriedUnderRerun(t *testing.T) {
	rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
		r.Script(rig.FailWith(status.Error(codes.Unavailable, "the database restarted")))
		r.Replica(idempotency.WithRerun()).Client(idempotency.RetryClientInterceptor()).Charge().WantFresh(2)
	})
}

func TestCallWithNoKeyIsNotRetried(t *testing.T) {
	for _, method := range []string{testpb.Bank_Balance_FullMethodName, testpb.Annotated_Off_FullMethodName, rig.RefundMethod} {
		rig.SimulateCase(t, method, func(t *testing.T, r *rig.Service) {
			attempts := r.Attempts(1)
			c := r.Replica().Client(
				idempotency.UnaryClientInterceptor(idempotency.ForMethod(rig.RefundMethod, idempotency.Off())),
				idempotency.RetryClientInterceptor())

			_, hasKey := idempotency.KeyFromError(c.Call(method, rig.UsualRequest()).WantCode(codes.Unavailable).Err)
			rig.WantEqual(t, "has a key", hasKey, false)
			rig.WantEqual(t, "attempts", attempts.All(), []string{""})
		})
	}
}

func TestMethodThatIsNotGuardedIsNoLongerRetried(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		book := captureDefaultLog(t)
		c := r.Replica(idempotency.ForMethod(rig.ChargeMethod, idempotency.Off())).Client(idempotency.RetryClientInterceptor())
		for run := 1; run < 6; run += 2 {
			c.Charge().WantFresh(run)
			r.Script(rig.FailWith(rig.ErrNotTried))
			c.Charge().WantCode(codes.Unavailable)
			r.WantRuns(run + 1)
		}
		rig.WantEqual(t, "the log", book.column("level", "method"), []string{"WARN " + rig.ChargeMethod})

		c.Call(rig.RefundMethod, rig.UsualRequest()).WantFresh(7)
		r.Script(rig.FailWith(rig.ErrNotTried))
		c.Call(rig.RefundMethod, rig.UsualRequest()).WantFresh(9)
	})
}

func TestDeclinedCardsLeaveTheRetryBudgetAlone(t *testing.T) {
	rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
		throttled := strings.Replace(retryConfig, "{", `{"retryThrottling": {"maxTokens": 10, "tokenRatio": 0.1},`, 1)
		c := r.Replica().Dial(grpc.WithDefaultServiceConfig(throttled), grpc.WithUnaryInterceptor(idempotency.UnaryClientInterceptor()))
		for i := range 20 {
			r.Script(rig.FailWith(rig.ErrDeclined))
			c.Charge(fmt.Sprint(i)).WantCode(codes.FailedPrecondition)
			c.Call(rig.ChargeMethod, &testpb.Request{}, fmt.Sprint(i)).WantRefusal(idempotency.ReasonKeyReused)
		}
		r.Script(rig.FailWith(rig.ErrNotTried))
		c.Charge().WantFresh(22)
	})
}
