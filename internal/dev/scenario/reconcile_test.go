package scenario_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// takeovers are the policies under which a retry may take an unknown key.
var takeovers = map[string]idempotency.Option{
	"WithRerun":     idempotency.WithRerun(),
	"WithReconcile": rig.ReconcileTo(idempotency.NothingHappened()),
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
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var asked rig.List[string]
		a, b := r.Pair(idempotency.WithReconcile(func(ctx context.Context, req *testpb.Request) (idempotency.Verdict, error) {
			call, _ := idempotency.FromContext(ctx)
			asked.Add(fmt.Sprint(req.GetAccount(), call.Key, call.Attempt, time.Since(call.Started)))
			time.Sleep(time.Second)
			return rig.FoundRun(1), nil
		}))
		a.LeaveUnknown("k")
		time.Sleep(time.Hour)

		for _, res := range rig.Concurrently(10, func(int) rig.Result { return b.Charge("k") })() {
			res.WantReplay(1)
		}
		a.Charge("k").WantReplay(1)
		a.Call(rig.ChargeMethod, &testpb.Request{}, "k").WantRefusal(idempotency.ReasonKeyReused)
		rig.WantEqual(t, "questions", asked.All(), []string{fmt.Sprint("alice", "k", 1, time.Hour)})
		r.WantRuns(1)
	})
}

func TestReconcilerFindsAFailure(t *testing.T) {
	rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
		a := r.Replica(rig.ReconcileTo(idempotency.Failed(status.Convert(rig.ErrDeclined))))
		a.LeaveUnknown("k")
		a.Charge("k").WantCode(codes.FailedPrecondition)
		r.Replica().Charge("k").WantCode(codes.FailedPrecondition).WantReplayed(true)
		r.WantRuns(1)
	})
}

func TestReconcilerThatCannotTellChangesNothing(t *testing.T) {
	policies := map[string]idempotency.Option{
		"an error": rig.ReconcileWith(func(context.Context) (idempotency.Verdict, error) {
			return idempotency.NothingHappened(), errors.Join(rig.ErrStoreCut, rig.ErrDeclined)
		}),
	}
	for name, v := range unusableVerdicts {
		policies[name] = rig.ReconcileTo(v)
	}
	for name, opt := range policies {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			a := r.Replica(opt)
			a.LeaveUnknown("k")
			time.Sleep(time.Hour)
			before := r.Record("k")
			a.Charge("k").WantRefusal(idempotency.ReasonOutcomeUnknown)
			rig.WantEqual(t, "the record", r.Record("k"), before)
			r.WantRuns(1)
		})
	}
}

func TestReconcilerThatPanicsChangesNothing(t *testing.T) {
	rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
		r.Before = append(r.Before, recoverAsInternal)
		a := r.Replica(rig.ReconcileWith(func(context.Context) (idempotency.Verdict, error) { panic("boom") }))
		a.LeaveUnknown("k")
		a.Charge("k").WantCode(codes.Internal)
		a.Charge("k").WantCode(codes.Internal).WantTook(0)
		a.Inspect("k", idempotency.StateUnknown)
		r.WantRuns(1)
	})
}

func TestNothingHappenedCountsOnlyAfterAFurtherLease(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var asked rig.List[time.Duration]
		start := time.Now()
		// The lease that counts is the owner's, not this replica's shorter one.
		b := r.Replica(idempotency.WithLease(time.Second), idempotency.WithWait(6*time.Second),
			rig.ReconcileWith(func(context.Context) (idempotency.Verdict, error) {
				asked.Add(time.Since(start))
				return idempotency.NothingHappened(), nil
			}))
		r.Replica().LeaveUnknown("k")

		b.Charge("k").WantRefusal(idempotency.ReasonInProgress)
		r.WantRuns(1)
		b.Charge("k").WantFresh(2)
		rig.WantEqual(t, "asked after", asked.All(), []time.Duration{0, 6 * time.Second, rig.DefaultLease})
	})
}

func TestVerdictIsAppliedOnlyToTheClaimThatWasInspected(t *testing.T) {
	for name, v := range map[string]idempotency.Verdict{"nothing happened": idempotency.NothingHappened(), "an answer": rig.FoundRun(7)} {
		race := func(r *rig.Service) (a *rig.Replica, owner rig.HeldCall, retry <-chan rig.Result) {
			a = r.Replica()
			owner = a.Crash("k")
			time.Sleep(2 * rig.DefaultLease)
			asked := make(chan struct{})
			b := r.Replica(rig.ReconcileWith(func(context.Context) (idempotency.Verdict, error) {
				close(asked)
				time.Sleep(rig.DefaultLease)
				return v, nil
			}))
			retry = rig.InBackground(func() rig.Result { return b.Charge("k") })
			<-asked
			a.Store.Restore()
			return a, owner, retry
		}
		rig.SimulateCase(t, name+", while the owner renews", func(_ *testing.T, r *rig.Service) {
			a, _, retry := race(r)
			(<-retry).WantRefusal(idempotency.ReasonInProgress)
			a.Inspect("k", idempotency.StateRunning)
			r.WantRuns(1)
		})
		rig.SimulateCase(t, name+", while the owner answers", func(_ *testing.T, r *rig.Service) {
			_, owner, retry := race(r)
			owner.Finish(nil).WantFresh(1)
			(<-retry).WantReplay(1)
			r.WantRuns(1)
		})
	}
}

func TestReleasedTakeoverIsUnknownAgain(t *testing.T) {
	for name, opt := range takeovers {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			a, b := r.Replica(), r.Replica(opt, rig.WaitLong)
			a.LeaveUnknown("k")
			b.Begin("k").Finish(rig.ErrNotTried).WantCode(codes.Unavailable)

			a.Charge("k").WantRefusal(idempotency.ReasonOutcomeUnknown)
			rig.WantEqual(t, "the attempt in doubt", a.Inspect("k", idempotency.StateUnknown).Attempt, 1)
			r.WantRuns(2)
		})
	}
}
