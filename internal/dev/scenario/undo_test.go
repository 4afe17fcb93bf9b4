package scenario_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
)

// charging is a handler that takes a step with an undo, and then goes on with rest.
// refund runs before the undo's effect, and may fail it.
func charging(e *rig.Effects, refund func(context.Context) error, rest rig.Action) rig.Action {
	return func(ctx context.Context, resp *testpb.Response) error {
		_, err := e.Step(ctx, "charge", nil, idempotency.WithRerun(), idempotency.WithUndo(func(ctx context.Context, _ string) error {
			if err := refund(ctx); err != nil {
				return err
			}
			e.Add("refund")
			return nil
		}, idempotency.WithRerun()))
		if err != nil {
			return err
		}
		return rest(ctx, resp)
	}
}

func refunds(context.Context) error      { return nil }
func cannotRefund(context.Context) error { return rig.ErrNotTried }

var declining = rig.FailWith(rig.ErrDeclined)

func TestUndoingWaitsForTheResultsThatItNeeds(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a, b := r.Pair(idempotency.WithRerun())
		a.Store.InjectOnce(store.Done, func(ctx context.Context, _ store.Record, send rig.Send) (store.Record, error) {
			a.Store.Inject(rig.DropAnswers) // after the list of steps
			return send(ctx)
		})
		r.Script(charging(&e, refunds, declining), charging(&e, refunds, declining))
		a.Charge("k").WantCode(codes.Unavailable)
		a.Store.Cut()
		time.Sleep(2 * rig.DefaultLease)
		b.Charge("k").WantCode(codes.FailedPrecondition)
		e.Want(t, "charge", "charge", "refund") // The step allows a rerun.
	})
}

func TestARunThatUndoesClaimsNoFurtherStep(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a, b := r.Pair(idempotency.WithRerun())
		r.Script(charging(&e, cannotRefund, declining), charging(&e, cannotRefund, func(ctx context.Context, resp *testpb.Response) error {
			a.Store.InjectOnce(store.Held, func(ctx context.Context, _ store.Record, send rig.Send) (store.Record, error) {
				defer a.Store.Cut()
				return send(ctx)
			})
			defer a.Store.Cut()
			return e.Steps("ship")(ctx, resp)
		}), charging(&e, refunds, e.Steps("ship")))
		a.Charge("k").WantCode(codes.Unavailable)
		a.Charge("k")
		time.Sleep(2 * rig.DefaultLease)
		rig.WantText(t, b.Charge("k").WantCode(codes.FailedPrecondition).Err, rig.ErrDeclined.Error())
		e.Want(t, "charge", "refund")
	})
}

func TestARunThatMissesAnUndoDoesNotEndTheCall(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a := r.Replica(idempotency.WithRerun())
		r.Script(charging(&e, cannotRefund, declining), declining, charging(&e, refunds, declining))
		a.Charge("k").WantCode(codes.Unavailable)
		rig.WantText(t, a.Charge("k").Err, "did not reach")
		a.Charge("k").WantCode(codes.FailedPrecondition)
		e.Want(t, "charge", "refund")
	})
}

func TestAnOrderThatHasShippedIsNotRefundedByARunThatFailsEarlier(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a := r.Replica(idempotency.WithRerun())
		r.Script(charging(&e, refunds, func(ctx context.Context, resp *testpb.Response) error {
			rig.WantEqual(t, "shipping", e.Steps("ship")(ctx, resp), nil)
			return rig.ErrStoreCut
		}), charging(&e, refunds, declining), charging(&e, refunds, e.Steps("ship")))
		a.Charge("k")
		rig.WantText(t, a.Charge("k").Err, `did not reach step "ship"`)
		a.Charge("k").WantFresh(3)
		e.Want(t, "charge", "ship")
	})
}

func TestAnAttemptThatHasLostItsKey(t *testing.T) {
	rig.SimulateCase(t, "does not ship what another has refunded", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a, b := r.Pair(idempotency.WithRerun())
		call := a.Begin("k")
		rig.WantEqual(t, "the charge", charging(&e, refunds, rig.FailWith(nil))(call.Ctx, nil), nil)
		a.Store.Cut()
		time.Sleep(2 * rig.DefaultLease)
		r.Script(charging(&e, refunds, declining))
		b.Charge("k").WantCode(codes.FailedPrecondition)
		a.Store.Restore()
		_, _ = e.Step(context.WithoutCancel(call.Ctx), "ship", nil) // as if it had not been told yet
		e.Want(t, "charge", "refund")
	})
	rig.SimulateCase(t, "cannot fail a call that another has taken further", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a, b := r.Pair(idempotency.WithRerun())
		call := a.Begin("k")
		a.Store.Cut()
		call.Finish(rig.ErrDeclined)
		time.Sleep(2 * rig.DefaultLease)
		r.Script(charging(&e, refunds, rig.FailWith(rig.ErrNotTried)), charging(&e, refunds, declining))
		b.Charge("k")
		a.Store.Restore()
		a.AwaitSaves()
		b.Charge("k").WantCode(codes.FailedPrecondition)
		e.Want(t, "charge", "refund")
	})
}

func TestAResumedUndoThatHangsIsTriedAgain(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a := r.Replica(resuming(r)...)
		hangs := func(ctx context.Context) error {
			select {
			case <-ctx.Done():
			case <-t.Context().Done():
			}
			return rig.ErrStoreCut
		}
		r.Script(charging(&e, cannotRefund, declining), charging(&e, hangs, declining), charging(&e, refunds, declining))
		a.Charge("k").WantCode(codes.Unavailable)
		time.Sleep(10 * time.Minute)
		e.Want(t, "charge", "refund")
	})
}

func TestResumingReportsAStepEachTimeThatItNeedsAnOperator(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a := r.Replica(resuming(r)...)
		r.Script(slices.Repeat([]rig.Action{func(ctx context.Context, _ *testpb.Response) error {
			_, err := e.Step(ctx, "charge", rig.ErrStoreCut)
			return err
		}}, 2)...)
		a.Charge("k")
		time.Sleep(time.Hour)
		a.WantSettle(a.Inspect("k", idempotency.StateUnknown).Steps[0], idempotency.NothingHappened(), nil)
		time.Sleep(time.Hour)
		rig.WantEqual(t, "reports", countEvents(idempotency.GaveUp, a), 2)
	})
}

func TestResumingGoesOnOnceAStepThatPanickedIsSettled(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a := r.Replica(resuming(r)...)
		r.Script(func(ctx context.Context, _ *testpb.Response) error {
			defer func() { _ = recover() }()
			_, err := idempotency.Step(ctx, "charge", func(context.Context) (string, error) { panic("a bug") })
			return err
		}, e.Steps("charge", "ship"))
		a.Charge("k")
		time.Sleep(time.Minute)
		a.WantSettle(a.Inspect("k", idempotency.StateUnknown).Steps[0], idempotency.Succeeded("charged"), nil)
		time.Sleep(time.Minute)
		e.Want(t, "ship")
	})
}

func TestASingleTransactionStepThatCannotBeListedMakesNoClaim(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		var claims rig.List[store.Record]
		a := r.Replica(idempotency.WithRerun())
		call := a.Begin("k")
		a.Store.Inject(func(ctx context.Context, next store.Record, send rig.Send) (store.Record, error) {
			if next.State == store.Held {
				claims.Add(next)
			}
			return rig.DropAnswers(ctx, next, send)
		})
		_, err := e.Step(call.Ctx, "record", nil, idempotency.WithSingleTransaction())
		rig.WantEqual(t, "the reason", idempotency.Reason(err), idempotency.ReasonStoreUnavailable)
		rig.WantEqual(t, "claims", len(claims.All()), 0)
		e.Want(t)
	})
}

func TestARunLearnsTheUndoOfABranchThatItsHandlerHasLeft(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a := r.Replica(idempotency.WithRerun())
		r.Script(charging(&e, cannotRefund, declining), func(ctx context.Context, _ *testpb.Response) error {
			time.AfterFunc(time.Millisecond, func() { _ = charging(&e, refunds, declining)(ctx, nil) })
			return rig.ErrDeclined
		})
		a.Charge("k").WantCode(codes.Unavailable)
		a.Charge("k").WantCode(codes.FailedPrecondition)
		e.Want(t, "charge", "refund")
	})
}
