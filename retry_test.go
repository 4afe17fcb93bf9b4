package idempotency_test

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
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

func TestRetryBacksOffWithJitter(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		var times journal[time.Time]
		r.before = append(r.before, func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			times.add(time.Now())
			return next(ctx, req)
		})
		a := r.replica()
		a.link.cut()
		a.client(idempotency.RetryClientInterceptor()).charge().wantRefusal(idempotency.ReasonStoreUnavailable)
		wantEqual(t, "attempts by default", len(times.all()), 5)

		a.client(idempotency.RetryClientInterceptor(retry.WithMax(10))).charge().wantRefusal(idempotency.ReasonStoreUnavailable)
		at, jittered := times.all()[5:], false
		for i, ms := range []int{100, 200, 400, 800, 1600, 3200, 6400, 6400, 6400} {
			want, gap := time.Duration(ms)*time.Millisecond, at[i+1].Sub(at[i])
			if jittered = jittered || gap != want; (gap - want).Abs() > want*3/10 {
				t.Errorf("pause %d is %v, want about %v", i+1, gap, want)
			}
		}
		wantEqual(t, "jittered", jittered, true)
		r.wantRuns(0)
	})
}

func TestRetryWaitsAsLongAsTheServerAsks(t *testing.T) {
	noBackoff, perRetry := retry.WithBackoff(retry.BackoffLinear(0)), retry.WithPerRetryTimeout(time.Second)
	later := must(status.New(codes.ResourceExhausted, "later").WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(time.Minute)}))
	for name, opts := range map[string][]retry.CallOption{
		"by default":                   nil,
		"with a backoff of the user's": {noBackoff},
		"with a per-retry timeout":     {perRetry},
		"with both":                    {noBackoff, perRetry},
	} {
		start := func(r *rig, second step) caller {
			r.script(failWith(idempotency.NotExecuted(later.Err())), second)
			return r.replica(idempotency.WithGrace(0)).client(idempotency.RetryClientInterceptor(opts...))
		}
		simulateCase(t, name, func(_ *testing.T, r *rig) {
			start(r, failWith(nil)).charge().wantFresh(2).wantTook(time.Minute)
		})
		simulateCase(t, name+", but not past the deadline", func(_ *testing.T, r *rig) {
			start(r, failWith(nil)).chargeWithin(10*time.Second, "k").wantCode(codes.DeadlineExceeded).wantTook(10 * time.Second)
			r.wantRuns(1)
		})
		simulateCase(t, name+", and the attempt then has its whole time", func(t *testing.T, r *rig) {
			var left time.Duration
			start(r, func(ctx context.Context, _ *testpb.Response) error {
				deadline, _ := ctx.Deadline()
				left = time.Until(deadline)
				return nil
			}).chargeWithin(time.Hour, "k").wantFresh(2)
			if left != time.Second && left != time.Hour-time.Minute {
				t.Errorf("the attempt had %v, want the per-retry timeout or the rest of the call's", left)
			}
		})
	}
}

func TestRetryOutlastsACallInProgress(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		a := r.replica(idempotency.WithWait(0))
		first := a.begin("k")
		time.AfterFunc(700*time.Millisecond, func() { first.finish(nil) })
		a.client(idempotency.RetryClientInterceptor()).charge("k").wantReplay(1).wantTook(time.Second)
	})
}

func TestStoredAnswerIsNotRetried(t *testing.T) {
	for _, code := range []codes.Code{codes.ResourceExhausted, codes.Aborted, codes.FailedPrecondition} {
		simulateCase(t, code.String(), func(t *testing.T, r *rig) {
			attempts := r.attempts(0)
			r.script(failWith(status.Error(code, "stored")))
			c := r.replica().client(idempotency.RetryClientInterceptor(retry.WithPerRetryTimeout(time.Second), retry.WithCodes(code)))

			c.charge("k").wantCode(code).wantReplayed(false)
			key, _ := idempotency.KeyFromError(c.charge("k").wantCode(code).wantReplayed(true).err)
			wantEqual(t, "the key", key, "k")
			wantEqual(t, "attempts", attempts.all(), []string{"k", "k"})
		})
	}
}

func TestAmbiguousFailureIsRetriedUnderRerun(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		r.script(failWith(status.Error(codes.Unavailable, "the database restarted")))
		r.replica(idempotency.WithRerun()).client(idempotency.RetryClientInterceptor()).charge().wantFresh(2)
	})
}

func TestCallWithNoKeyIsNotRetried(t *testing.T) {
	for _, method := range []string{testpb.Bank_Balance_FullMethodName, testpb.Annotated_Off_FullMethodName, refundMethod} {
		simulateCase(t, method, func(t *testing.T, r *rig) {
			attempts := r.attempts(1)
			c := r.replica().client(
				idempotency.UnaryClientInterceptor(idempotency.ForMethod(refundMethod, idempotency.Off())),
				idempotency.RetryClientInterceptor())

			_, hasKey := idempotency.KeyFromError(c.call(method, usualRequest()).wantCode(codes.Unavailable).err)
			wantEqual(t, "has a key", hasKey, false)
			wantEqual(t, "attempts", attempts.all(), []string{""})
		})
	}
}

func TestMethodThatIsNotGuardedIsNoLongerRetried(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		book := captureDefaultLog(t)
		c := r.replica(idempotency.ForMethod(chargeMethod, idempotency.Off())).client(idempotency.RetryClientInterceptor())
		for run := 1; run < 6; run += 2 {
			c.charge().wantFresh(run)
			r.script(failWith(errNotTried))
			c.charge().wantCode(codes.Unavailable)
			r.wantRuns(run + 1)
		}
		wantEqual(t, "the log", book.column("level", "method"), []string{"WARN " + chargeMethod})

		c.call(refundMethod, usualRequest()).wantFresh(7)
		r.script(failWith(errNotTried))
		c.call(refundMethod, usualRequest()).wantFresh(9)
	})
}

func TestDeclinedCardsLeaveTheRetryBudgetAlone(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		throttled := strings.Replace(retryConfig, "{", `{"retryThrottling": {"maxTokens": 10, "tokenRatio": 0.1},`, 1)
		c := r.replica().dial(grpc.WithDefaultServiceConfig(throttled), grpc.WithUnaryInterceptor(idempotency.UnaryClientInterceptor()))
		for i := range 20 {
			r.script(failWith(errDeclined))
			c.charge(fmt.Sprint(i)).wantCode(codes.FailedPrecondition)
			c.call(chargeMethod, &testpb.Request{}, fmt.Sprint(i)).wantRefusal(idempotency.ReasonKeyReused)
		}
		r.script(failWith(errNotTried))
		c.charge().wantFresh(22)
	})
}
