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

// These tests are about reruns that could contradict an earlier run, after a loss or a deploy.

// snapshot returns a function that takes the store back to how it is now.
func (s *forgetful) snapshot(t *testing.T) (restore func()) {
	page := rig.Must(s.Scan(t.Context(), store.Query{Limit: 100}))
	for i, e := range page.Entries {
		page.Entries[i].Record = rig.Must(s.Get(t.Context(), e.ID))
	}
	return func() {
		time.Sleep(time.Second)
		s.forget()
		for _, e := range page.Entries {
			e.Lease = 0
			rig.Must(s.Put(t.Context(), e.ID, store.Version{}, e.Record))
		}
	}
}

// repeatable is a handler that takes steps which have WithRerun.
func repeatable(e *rig.Effects, names ...string) rig.Action {
	return func(ctx context.Context, _ *testpb.Response) error {
		for _, name := range names {
			if _, err := e.Step(ctx, name, nil, idempotency.WithRerun()); err != nil {
				return err
			}
		}
		return nil
	}
}

// then runs one action after another has succeeded.
func then(first, second rig.Action) rig.Action {
	return func(ctx context.Context, resp *testpb.Response) error {
		if err := first(ctx, resp); err != nil {
			return err
		}
		return second(ctx, resp)
	}
}

var breaking = rig.FailWith(rig.ErrStoreCut)

func release(a *rig.Replica) {
	time.Sleep(2 * rig.DefaultLease)
	a.WantSettle(a.Inspect("k", idempotency.StateUnknown), idempotency.NothingHappened(), nil)
}

func TestACallWhoseHistoryMayBeLost(t *testing.T) {
	const lost = "may have lost how far the call got"
	rig.SimulateCase(t, "is not resumed and shipped after its refund", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		st := useForgetfulStore(r)
		a := r.Replica(resuming(r)...)
		r.Script(charging(&e, refunds, breaking), charging(&e, refunds, declining), charging(&e, refunds, repeatable(&e, "ship")))
		a.Charge("k")
		restore := st.snapshot(t)
		a.Charge("k").WantCode(codes.FailedPrecondition)
		restore()
		time.Sleep(time.Hour)
		e.Want(t, "charge", "refund")
		entry := a.Inspect("k", idempotency.StateUnknown)
		rig.WantText(t, entry.Status.Err(), lost)
		rig.WantEqual(t, "reports", countEvents(idempotency.GaveUp, a), 1)
	})
	rig.SimulateCase(t, "does not succeed after its refund", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		st := useForgetfulStore(r)
		a := r.Replica(idempotency.WithRerun())
		r.Script(charging(&e, refunds, breaking), charging(&e, refunds, declining), charging(&e, refunds, rig.FailWith(nil)))
		a.Charge("k")
		restore := st.snapshot(t)
		a.Charge("k")
		restore()
		rig.WantText(t, a.Charge("k").Err, lost)
		e.Want(t, "charge", "refund")
	})
	rig.SimulateCase(t, "does not fail after it has shipped", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		st := useForgetfulStore(r)
		a := r.Replica(idempotency.WithRerun())
		r.Script(then(e.Steps("check"), breaking), e.Steps("check", "ship"), then(e.Steps("check"), declining))
		a.Charge("k")
		restore := st.snapshot(t)
		a.Charge("k").WantFresh(2)
		restore()
		rig.WantText(t, a.Charge("k").Err, lost)
		e.Want(t, "check", "ship")
	})
	for name, opt := range map[string]idempotency.Option{"WithRerun": idempotency.WithRerun(), "WithReconcile": rig.ReconcileTo(idempotency.NothingHappened())} {
		rig.SimulateCase(t, "does not take a step with "+name+" after its fallback", func(t *testing.T, r *rig.Service) {
			var e rig.Effects
			st := useForgetfulStore(r)
			a := r.Replica(idempotency.WithRerun(), rig.WaitLong)
			pay := func(failure error) rig.Action {
				return func(ctx context.Context, resp *testpb.Response) error {
					if _, err := e.Step(ctx, "primary", failure, opt); err != nil {
						return e.Steps("backup")(ctx, resp)
					}
					return nil
				}
			}
			r.Script(pay(rig.ErrDeclined), pay(nil), pay(nil))
			a.Charge("k").WantFresh(1)
			time.Sleep(time.Second)
			st.forget()
			rig.WantText(t, a.ChargeIn(aged(t.Context(), "1000")).Err, lost)
			rig.WantText(t, a.Charge("k").Err, lost)
			e.Want(t, "primary", "backup")
		})
	}
	rig.SimulateCase(t, "goes on after a release, until the next loss", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		st := useForgetfulStore(r)
		a := r.Replica(idempotency.WithRerun())
		shipping := charging(&e, refunds, repeatable(&e, "ship"))
		r.Script(charging(&e, refunds, breaking), shipping, charging(&e, refunds, breaking), shipping, shipping)
		a.Charge("k")
		for range 2 {
			st.snapshot(t)()
			rig.WantText(t, a.Charge("k").Err, lost)
			e.Want(t, "charge")
			release(a)
			a.Charge("k")
		}
		a.Charge("k").WantReplay(5)
		e.Want(t, "charge", "ship")
	})
	rig.SimulateCase(t, "keeps its lost steps in doubt after a release", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		st := useForgetfulStore(r)
		a := r.Replica(idempotency.WithRerun())
		charge := func(ctx context.Context, _ *testpb.Response) error {
			_, err := e.Step(ctx, "charge", nil, idempotency.WithUndo(func(context.Context, string) error { return nil }))
			return err
		}
		r.Script(charge, charge, charge)
		a.Charge("k").WantFresh(1)
		time.Sleep(time.Second)
		st.forget()
		time.Sleep(time.Second)
		a.ChargeIn(aged(t.Context(), "2000"))
		release(a)
		a.Charge("k")
		wantListed(t, a, "k  doubt", "k charge forgotten")
		e.Want(t, "charge")
	})
	rig.SimulateCase(t, "is still undone if that had begun", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		st := useForgetfulStore(r)
		a := r.Replica(idempotency.WithRerun())
		r.Script(charging(&e, cannotRefund, declining), charging(&e, refunds, repeatable(&e, "ship")))
		a.Charge("k")
		st.snapshot(t)()
		a.Charge("k").WantCode(codes.FailedPrecondition)
		e.Want(t, "charge", "refund")
	})
}

func TestADeployThatRemovesAnUndoSkipsNoRefund(t *testing.T) {
	rig.SimulateCase(t, "before the call has failed", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a := r.Replica(idempotency.WithRerun())
		r.Script(charging(&e, refunds, breaking), then(e.Steps("charge"), declining), charging(&e, refunds, declining))
		a.Charge("k")
		rig.WantText(t, a.Charge("k").Err, `step "charge" had an undo`)
		wantListed(t, a, "k  error")
		a.Charge("k").WantCode(codes.FailedPrecondition) // after a rollback
		e.Want(t, "charge", "refund")
	})
	rig.SimulateCase(t, "and gives another step one, while the call is being undone", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a := r.Replica(idempotency.WithRerun())
		r.Script(then(e.Steps("reserve"), charging(&e, cannotRefund, declining)), func(ctx context.Context, resp *testpb.Response) error {
			_, _ = e.Step(ctx, "reserve", nil, idempotency.WithUndo(func(context.Context, string) error { return nil }))
			return e.Steps("charge")(ctx, resp)
		})
		a.Charge("k")
		rig.WantText(t, a.Charge("k").Err, `step "charge" had an undo`)
		e.Want(t, "reserve", "charge")
	})
	for name, steps := range map[string][]string{"step": {"reserve"}, "undo": {"reserve", "charge"}} {
		rig.SimulateCase(t, "but does not wait for another call's "+name, func(t *testing.T, r *rig.Service) {
			var e rig.Effects
			a := r.Replica(idempotency.WithRerun())
			for _, key := range []string{"a", "b"} {
				r.Script(then(e.Steps("reserve"), charging(&e, refunds, rig.FailWith(nil))))
				a.Charge(key).WantCode(codes.OK)
			}
			r.Script(then(e.Steps(steps...), breaking), then(e.Steps(steps...), declining))
			a.Charge("k")
			rig.WantText(t, a.Charge("k").WantCode(codes.FailedPrecondition).Err, "declined")
			wantListed(t, a)
		})
	}
}

func TestAFailureThatKeepsMissingAnEarlierRunsStepIsLeftForAnOperator(t *testing.T) {
	for name, deployed := range map[string]string{"a renamed step": "pay", "a removed undo": "charge"} {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			var e rig.Effects
			a := r.Replica(resuming(r)...)
			r.Script(charging(&e, refunds, breaking))
			r.Script(slices.Repeat([]rig.Action{then(e.Steps(deployed), declining)}, 100)...)
			a.Charge("k")
			time.Sleep(time.Hour)
			rig.WantEqual(t, "given up", a.Inspect("k", idempotency.StateUnknown).GaveUp, true)
			rig.WantEqual(t, "reports", countEvents(idempotency.GaveUp, a), 1)
			r.WantRuns(5)
		})
	}
	rig.SimulateCase(t, "but not one that misses it once, after many attempts", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a := r.Replica(resuming(r)...)
		r.Script(slices.Repeat([]rig.Action{charging(&e, refunds, breaking)}, 6)...)
		r.Script(declining, charging(&e, refunds, declining))
		a.Charge("k")
		time.Sleep(time.Hour)
		a.Inspect("k", idempotency.StateDone)
		e.Want(t, "charge", "refund")
	})
}

func TestASuccessThatOmitsAnEarlierRunsStep(t *testing.T) {
	rig.SimulateCase(t, "waits for an operator", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a := r.Replica(resuming(r)...)
		r.Script(then(e.Steps("charge"), breaking), e.Steps("pay"), e.Steps("pay"))
		a.Charge("k")
		time.Sleep(time.Hour)
		rig.WantText(t, a.Inspect("k", idempotency.StateUnknown).Status.Err(), `did not reach step "charge"`)
		rig.WantEqual(t, "reports", countEvents(idempotency.GaveUp, a), 1)
		release(a)
		time.Sleep(time.Minute)
		a.Charge("k").WantReplay(3)
		e.Want(t, "charge", "pay")
	})
	rig.SimulateCase(t, "cannot be committed", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a := r.Replica(idempotency.WithRerun())
		r.Script(then(e.Steps("charge"), breaking))
		a.Charge("k")
		call := a.Begin("k")
		rig.Must(e.Step(call.Ctx, "pay", nil))
		rig.WantText(t, idempotency.Complete(call.Ctx, &rig.FakeTx{Store: r.Store}, rig.ReceiptOf("r")), `did not reach step "charge"`)
		call.Finish(nil)
		wantListed(t, a, "k  doubt")
	})
	rig.SimulateCase(t, "is not one that has them in another order, or has more", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a := r.Replica(idempotency.WithRerun())
		r.Script(then(e.Steps("charge"), breaking), e.Steps("pay", "charge", "ship"))
		a.Charge("k")
		a.Charge("k").WantFresh(2)
		e.Want(t, "charge", "pay", "ship")
	})
}

func TestARerunsAnswerSurvivesAStoreThatFailsWhileItIsChecked(t *testing.T) {
	for name, c := range map[string]struct {
		steps []string
		last  rig.Action
		code  codes.Code
	}{
		"an error with no steps": {nil, declining, codes.FailedPrecondition},
		"a success with steps":   {[]string{"charge"}, rig.FailWith(nil), codes.OK},
	} {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			var e rig.Effects
			a := r.Replica(rig.ReconcileTo(idempotency.NothingHappened()))
			r.Script(then(e.Steps(c.steps...), breaking), then(e.Steps(c.steps...), func(ctx context.Context, resp *testpb.Response) error {
				a.Store.Cut()
				time.AfterFunc(rig.DefaultLease/2, a.Store.Restore)
				return c.last(ctx, resp)
			}))
			a.Charge("k")
			time.Sleep(2 * rig.DefaultLease)
			a.Charge("k").WantCode(c.code).WantReplayed(false)
			a.Charge("k").WantCode(c.code).WantReplayed(true)
			r.WantRuns(2)
			e.Want(t, c.steps...)
		})
	}
}

func TestCompleteInsideAStepDoesNotAnswerForWhatIsAroundIt(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a := r.Replica()
		// commitIn takes a step whose function commits with the context from outside it.
		commitIn := func(outside context.Context, result any) error {
			_, err := idempotency.Step(outside, "record", func(context.Context) (string, error) {
				tx := &rig.FakeTx{Store: r.Store}
				err := idempotency.Complete(outside, tx, result)
				if err == nil {
					tx.Commit()
				}
				return "", err
			})
			return err
		}
		call := a.Begin("k")
		rig.WantText(t, commitIn(call.Ctx, rig.ReceiptOf("run 1")), "the context from outside that step")
		call.Finish(nil)
		a.Inspect("k", idempotency.StateUnknown)

		_, err := idempotency.Step(a.Begin("nested").Ctx, "outer", func(ctx context.Context) (string, error) { return "", commitIn(ctx, "result") })
		rig.WantText(t, err, "the context from outside that step")

		// A step that runs beside the handler is no reason to refuse.
		call = a.Begin("beside")
		mailed := rig.InBackground(func() error {
			_, err := idempotency.Step(call.Ctx, "email", func(context.Context) (int, error) { time.Sleep(time.Second); return 0, nil })
			return err
		})
		time.Sleep(time.Millisecond)
		r.Complete(call, rig.ReceiptOf("run 3")).Commit()
		rig.WantEqual(t, "the step's error", <-mailed, nil)
		call.Finish(nil).WantFresh(3)
	})
}
