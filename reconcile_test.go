package idempotency_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// takeovers are the policies under which a retry may take an unknown key.
var takeovers = map[string]idempotency.Option{
	"WithRerun":     idempotency.WithRerun(),
	"WithReconcile": reconcileTo(idempotency.NothingHappened()),
}

func reconcileWith(fn func(context.Context) (idempotency.Verdict, error)) idempotency.Option {
	return idempotency.WithReconcile(func(ctx context.Context, _ *testpb.Request) (idempotency.Verdict, error) { return fn(ctx) })
}

func reconcileTo(v idempotency.Verdict) idempotency.Option {
	return reconcileWith(func(context.Context) (idempotency.Verdict, error) { return v, nil })
}

func foundRun(run int) idempotency.Verdict {
	return idempotency.Succeeded(&testpb.Response{Receipt: fmt.Sprint("run ", run)})
}

var unusableVerdicts = map[string]idempotency.Verdict{
	"cannot tell":          {},
	"no response":          idempotency.Succeeded(nil),
	"a nil response":       idempotency.Succeeded((*testpb.Response)(nil)),
	"another type":         idempotency.Succeeded(&testpb.Request{}),
	"a failure that is OK": idempotency.Failed(nil),
	"a response too large": idempotency.Succeeded(&testpb.Response{Payload: make([]byte, 4<<20)}),
}

func TestReconcilerIsAskedAboutTheAttemptInDoubt(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		var asked journal[string]
		a, b := r.pair(idempotency.WithReconcile(func(ctx context.Context, req *testpb.Request) (idempotency.Verdict, error) {
			call, _ := idempotency.FromContext(ctx)
			asked.add(fmt.Sprint(req.GetAccount(), call.Key, call.Attempt, time.Since(call.Started)))
			time.Sleep(time.Second)
			return foundRun(1), nil
		}))
		a.leaveUnknown("k")
		time.Sleep(time.Hour)

		for _, res := range many(10, func(int) result { return b.charge("k") })() {
			res.wantReplay(1)
		}
		a.charge("k").wantReplay(1)
		a.call(chargeMethod, &testpb.Request{}, "k").wantRefusal(idempotency.ReasonKeyReused)
		wantEqual(t, "questions", asked.all(), []string{fmt.Sprint("alice", "k", 1, time.Hour)})
		r.wantRuns(1)
	})
}

func TestReconcilerFindsAFailure(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		a := r.replica(reconcileTo(idempotency.Failed(status.Convert(errDeclined))))
		a.leaveUnknown("k")
		a.charge("k").wantCode(codes.FailedPrecondition)
		r.replica().charge("k").wantCode(codes.FailedPrecondition).wantReplayed(true)
		r.wantRuns(1)
	})
}

func TestReconcilerThatCannotTellChangesNothing(t *testing.T) {
	policies := map[string]idempotency.Option{
		"an error": reconcileWith(func(context.Context) (idempotency.Verdict, error) {
			return idempotency.NothingHappened(), errors.Join(errCut, errDeclined)
		}),
	}
	for name, v := range unusableVerdicts {
		policies[name] = reconcileTo(v)
	}
	for name, opt := range policies {
		simulateCase(t, name, func(t *testing.T, r *rig) {
			a := r.replica(opt)
			a.leaveUnknown("k")
			time.Sleep(time.Hour)
			before := r.record("k")
			a.charge("k").wantRefusal(idempotency.ReasonOutcomeUnknown)
			wantEqual(t, "the record", r.record("k"), before)
			r.wantRuns(1)
		})
	}
}

func TestReconcilerThatPanicsChangesNothing(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		r.before = append(r.before, recoverAsInternal)
		a := r.replica(reconcileWith(func(context.Context) (idempotency.Verdict, error) { panic("boom") }))
		a.leaveUnknown("k")
		a.charge("k").wantCode(codes.Internal)
		a.charge("k").wantCode(codes.Internal).wantTook(0)
		a.inspect("k", idempotency.StateUnknown)
		r.wantRuns(1)
	})
}

func TestNothingHappenedCountsOnlyAfterAFurtherLease(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		var asked journal[time.Duration]
		start := time.Now()
		// The lease that counts is the owner's, not this replica's shorter one.
		b := r.replica(idempotency.WithLease(time.Second), idempotency.WithWait(6*time.Second),
			reconcileWith(func(context.Context) (idempotency.Verdict, error) {
				asked.add(time.Since(start))
				return idempotency.NothingHappened(), nil
			}))
		r.replica().leaveUnknown("k")

		b.charge("k").wantRefusal(idempotency.ReasonInProgress)
		r.wantRuns(1)
		b.charge("k").wantFresh(2)
		wantEqual(t, "asked after", asked.all(), []time.Duration{0, 6 * time.Second, defaultLease})
	})
}

func TestVerdictIsAppliedOnlyToTheClaimThatWasInspected(t *testing.T) {
	for name, v := range map[string]idempotency.Verdict{"nothing happened": idempotency.NothingHappened(), "an answer": foundRun(7)} {
		race := func(r *rig) (a *replica, owner running, retry <-chan result) {
			a = r.replica()
			owner = a.crash("k")
			time.Sleep(2 * defaultLease)
			asked := make(chan struct{})
			b := r.replica(reconcileWith(func(context.Context) (idempotency.Verdict, error) {
				close(asked)
				time.Sleep(defaultLease)
				return v, nil
			}))
			retry = inBackground(func() result { return b.charge("k") })
			<-asked
			a.link.heal()
			return a, owner, retry
		}
		simulateCase(t, name+", while the owner renews", func(_ *testing.T, r *rig) {
			a, _, retry := race(r)
			(<-retry).wantRefusal(idempotency.ReasonInProgress)
			a.inspect("k", idempotency.StateRunning)
			r.wantRuns(1)
		})
		simulateCase(t, name+", while the owner answers", func(_ *testing.T, r *rig) {
			_, owner, retry := race(r)
			owner.finish(nil).wantFresh(1)
			(<-retry).wantReplay(1)
			r.wantRuns(1)
		})
	}
}

func TestReleasedTakeoverIsUnknownAgain(t *testing.T) {
	for name, opt := range takeovers {
		simulateCase(t, name, func(t *testing.T, r *rig) {
			a, b := r.replica(), r.replica(opt, waitLong)
			a.leaveUnknown("k")
			b.begin("k").finish(errNotTried).wantCode(codes.Unavailable)

			a.charge("k").wantRefusal(idempotency.ReasonOutcomeUnknown)
			wantEqual(t, "the attempt in doubt", a.inspect("k", idempotency.StateUnknown).Attempt, 1)
			r.wantRuns(2)
		})
	}
}
