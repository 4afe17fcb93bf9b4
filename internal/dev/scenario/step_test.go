package scenario_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
)

func TestRerunSkipsFinishedSteps(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a, b := r.Pair(idempotency.WithRerun())
		first := a.Begin("k")
		rig.Must(e.Step(first.Ctx, "reserve", nil))
		rig.Must(e.Step(first.Ctx, "charge", nil))
		synctest.Wait()
		a.Store.Cut()
		time.Sleep(rig.DefaultLease + time.Second)
		rig.WantEqual(t, "steps", rig.StepStates(b.Inspect("k", idempotency.StateUnknown)), []string{"reserve done", "charge done"})

		r.Script(e.Steps("reserve", "charge", "publish"))
		rig.WantEqual(t, "results", b.Charge("k").WantFresh(2).Resp.GetLines(), []string{"reserve 1", "charge 2", "publish 3"})
		e.Want(t, "reserve", "charge", "publish")
		done := b.Inspect("k", idempotency.StateDone)
		rig.WantEqual(t, "a step's result", string(done.Steps[2].JSON), `"publish 3"`)
	})
}

func TestStepInDoubtStopsItsCall(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a := r.Replica(idempotency.WithRerun())
		call := a.Begin("k")
		rig.Must(e.Step(call.Ctx, "reserve", nil))
		_, err := e.Step(call.Ctx, "charge", rig.ErrStoreCut)
		rig.WantEqual(t, "the step's reason", idempotency.Reason(err), idempotency.ReasonOutcomeUnknown)
		_, err = e.Step(call.Ctx, "publish", nil)
		rig.WantText(t, err, `step "charge"`)
		rig.WantText(t, idempotency.Complete(call.Ctx, &rig.FakeTx{Store: r.Store}, rig.ReceiptOf("none")), `step "charge"`)
		res := call.Finish(nil) // the handler pays no heed
		rig.WantEqual(t, "the call's reason", idempotency.Reason(res.Err), idempotency.ReasonOutcomeUnknown)

		r.Script(e.Steps("reserve", "charge", "publish"), e.Steps("reserve", "charge", "publish"))
		rig.WantText(t, a.Charge("k").Err, `step "charge"`)
		last := a.Events.All()[len(a.Events.All())-1]
		rig.WantEqual(t, "the call's event", []any{last.Final, last.Step, last.NeedsOperator}, []any{true, "", true})
		e.Want(t, "reserve", "charge")

		var unknown []string
		for entry, err := range a.Guard.UnknownKeys(t.Context()) {
			if unknown = append(unknown, rig.Must(entry, err).Key+" "+entry.Step); entry.Step != "" {
				byID := rig.Must(a.Guard.InspectID(t.Context(), " "+strings.ToUpper(entry.ID)))
				rig.WantEqual(t, "found by its ID", byID.Call, entry.Call)
				a.WantSettle(byID, idempotency.Succeeded("found"), nil)
			}
		}
		rig.WantEqual(t, "unknown keys", slices.Sorted(slices.Values(unknown)), []string{"k ", "k charge"})
		rig.WantEqual(t, "results", a.Charge("k").WantFresh(3).Resp.GetLines(), []string{"reserve 1", "found", "publish 3"})
	})
	rig.SimulateCase(t, "even if the handler recovers from its panic", func(t *testing.T, r *rig.Service) {
		call := r.Replica().Begin("k")
		func() {
			defer func() { rig.WantEqual[any](t, "the panic", recover(), "boom") }()
			_, _ = idempotency.Step(call.Ctx, "charge", func(context.Context) (int, error) { panic("boom") })
		}()
		call.Finish(nil).WantRefusal(idempotency.ReasonOutcomeUnknown)
	})
}

func TestStepWithItsOwnPolicyNeedsNoOperator(t *testing.T) {
	for name, tc := range map[string]struct {
		opt     idempotency.Option
		effects []string
	}{
		"rerun": {idempotency.WithRerun(), []string{"charge", "charge"}},
		"an answer": {rig.ReconcileWith(func(ctx context.Context) (idempotency.Verdict, error) {
			call, _ := idempotency.FromContext(ctx)
			return idempotency.Succeeded("found " + call.Step), nil
		}), []string{"charge"}},
		"nothing happened": {rig.ReconcileTo(idempotency.NothingHappened()), []string{"charge", "charge"}},
	} {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			var e rig.Effects
			for _, failure := range []error{status.Error(codes.Unavailable, "the bank hung up"), nil, nil, nil} {
				r.Script(func(ctx context.Context, _ *testpb.Response) error {
					_, err := e.Step(ctx, "charge", failure, tc.opt)
					return err
				})
			}
			a := r.Replica(idempotency.WithRerun())
			a.Client(idempotency.RetryClientInterceptor()).Charge().WantCode(codes.OK)
			e.Want(t, tc.effects...)
			for _, event := range a.Events.All() {
				rig.WantEqual(t, "needs an operator", event.NeedsOperator, false)
			}
		})
	}
}

func TestStepThatDidNothing(t *testing.T) {
	blips := map[string]func(*rig.Replica, *rig.Effects, context.Context) error{
		"by its own word": func(_ *rig.Replica, _ *rig.Effects, ctx context.Context) error {
			_, err := idempotency.Step(ctx, "charge", func(context.Context) (string, error) { return "", rig.ErrNotTried })
			return err
		},
		"because the store failed": func(p *rig.Replica, e *rig.Effects, ctx context.Context) error {
			p.Store.Cut()
			defer p.Store.Restore()
			_, err := e.Step(ctx, "charge", nil)
			return err
		},
	}
	for name, blip := range blips {
		interrupt := func(a *rig.Replica, e *rig.Effects) rig.Result {
			call := a.Begin("k")
			rig.Must(e.Step(call.Ctx, "reserve", nil))
			synctest.Wait()
			defer a.AwaitSaves()
			return call.Finish(fmt.Errorf("checkout: %w", blip(a, e, call.Ctx)))
		}
		rig.SimulateCase(t, name+" costs one retry", func(t *testing.T, r *rig.Service) {
			var e rig.Effects
			a := r.Replica(idempotency.WithRerun())
			interrupt(a, &e).WantCode(codes.Unavailable)
			rig.WantEqual(t, "steps", rig.StepStates(a.Inspect("k", idempotency.StateUnknown)), []string{"reserve done"})
			time.Sleep(rig.DefaultTTL - time.Hour)

			r.Script(e.Steps("reserve", "charge"))
			a.Charge("k").WantFresh(2)
			e.Want(t, "reserve", "charge")
		})
		rig.SimulateCase(t, name+" says nothing of a handler that is not safe to repeat", func(t *testing.T, r *rig.Service) {
			a := r.Replica()
			rig.WantEqual(t, "the reason", idempotency.Reason(interrupt(a, &rig.Effects{}).Err), idempotency.ReasonOutcomeUnknown)
			a.Inspect("k", idempotency.StateUnknown)
		})
	}
	rig.SimulateCase(t, "leaves its call's steps to no other request", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a := r.Replica(idempotency.WithRerun())
		call := a.Begin("k")
		rig.Must(e.Step(call.Ctx, "reserve", nil))
		call.Finish(rig.ErrNotTried)
		r.Script(e.Steps("reserve", "charge"))
		rig.WantText(t, a.Call(rig.ChargeMethod, &testpb.Request{Amount: 1}, "k").Err, "different request")
		e.Want(t, "reserve")
	})
}

func TestStepsSettledErrorIsItsCallsAnswerWhateverItsCode(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		failed := idempotency.WithReconcile(func(context.Context, *testpb.Request) (idempotency.Verdict, error) {
			return idempotency.Failed(status.New(codes.Internal, "the bank gave up")), nil
		})
		charge := func(ctx context.Context, _ *testpb.Response) error {
			_, err := e.Step(ctx, "charge", rig.ErrStoreCut, failed)
			return fmt.Errorf("checkout: %w", err)
		}
		a := r.Replica(idempotency.WithRerun())
		r.Script(charge, charge)
		a.Charge("k")
		a.Charge("k").WantCode(codes.Internal)
		rig.WantText(t, a.Inspect("k", idempotency.StateDone).Status.Err(), "the bank gave up")
		e.Want(t, "charge")
	})
}

func TestHowLongStepsLast(t *testing.T) {
	begin := func(r *rig.Service, end error) (*rig.Replica, *rig.Effects) {
		a, e := r.Replica(idempotency.WithRerun()), &rig.Effects{}
		call := a.Begin("k")
		rig.Must(e.Step(call.Ctx, "reserve", nil))
		time.Sleep(time.Hour)
		rig.Must(e.Step(call.Ctx, "charge", nil))
		call.Finish(end)
		return a, e
	}
	for name, end := range map[string]error{"done": nil, "unknown": rig.ErrStoreCut, "unfinished": rig.ErrNotTried} {
		rig.SimulateCase(t, "no longer than a call that is "+name, func(t *testing.T, r *rig.Service) {
			a, e := begin(r, end)
			time.Sleep(rig.DefaultTTL + time.Second)
			runs := 1
			if end != nil {
				r.Script(e.Steps("reserve", "charge"))
				rig.WantEqual(t, "the reason", idempotency.Reason(a.Charge("k").Err), idempotency.ReasonOutcomeUnknown)
				e.Want(t, "reserve", "charge")
				time.Sleep(rig.DefaultUnknownTTL + time.Second)
				runs++
			}
			r.Script(e.Steps("reserve", "charge"))
			a.Charge("k").WantFresh(runs + 1)
			e.Want(t, "reserve", "charge", "reserve", "charge")
		})
	}
	rig.SimulateCase(t, "as long as their call may start any", func(t *testing.T, r *rig.Service) {
		a, e := begin(r, rig.ErrStoreCut)
		for range 5 {
			time.Sleep(rig.DefaultTTL * 6 / 10)
			call := a.Begin("k")
			_, _ = e.Step(call.Ctx, "reserve", nil, idempotency.WithRerun())
			rig.WantEqual(t, "the reason", idempotency.Reason(call.Finish(rig.ErrStoreCut).Err), idempotency.ReasonOutcomeUnknown)
		}
		e.Want(t, "reserve", "charge")
	})
}

func TestStepThatTheStoreMayHaveLostIsInDoubt(t *testing.T) {
	rig.SimulateCase(t, "with its call still there", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		st := useForgetfulStore(r)
		a := r.Replica(idempotency.WithRerun())
		a.LeaveUnknown("k")
		time.Sleep(time.Second)
		st.doubt()
		r.Script(e.Steps("charge"))
		a.Charge("k").WantRefusal(idempotency.ReasonOutcomeUnknown)
		rig.WantEqual(t, "the cause", a.Inspect("k", idempotency.StateUnknown).Steps[0].Cause, idempotency.CauseForgotten)
		e.Want(t)
	})
	rig.SimulateCase(t, "with its call gone too, and keeps its ID", func(t *testing.T, r *rig.Service) {
		st := useForgetfulStore(r)
		a := r.Replica(idempotency.WithRerun())
		idOf := func(ctx context.Context) string { call, _ := idempotency.FromContext(ctx); return call.ID }
		var ids rig.List[string]
		charge := func(ctx context.Context, _ *testpb.Response) error {
			_, err := idempotency.Step(ctx, "charge", func(ctx context.Context) (int, error) { ids.Add("ran " + idOf(ctx)); return 1, nil },
				rig.ReconcileWith(func(ctx context.Context) (idempotency.Verdict, error) {
					ids.Add("asked " + idOf(ctx))
					return idempotency.Succeeded(1), nil
				}))
			return err
		}
		r.Script(charge, charge)
		a.Charge("k").WantFresh(1)
		time.Sleep(time.Second)
		st.forget()
		a.ChargeIn(aged(t.Context(), "1000")).WantFresh(2)
		id := strings.TrimPrefix(ids.All()[0], "ran ")
		rig.WantEqual(t, "the bank's view", ids.All(), []string{"ran " + id, "asked " + id})
	})
}

func TestInsideAStep(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		o := rig.NewOrders(r)
		call := o.Begin("k")
		outer, _ := idempotency.FromContext(call.Ctx)
		got := rig.Must(idempotency.Step(call.Ctx, "a/b", func(ctx context.Context) (int, error) {
			return idempotency.Step(ctx, "c", func(ctx context.Context) (int, error) {
				own, keyed := idempotency.FromContext(ctx)
				rig.WantEqual(t, "the call", []any{keyed, own.Key, own.Method, own.Step, own.ID == outer.ID}, []any{true, "k", rig.ChargeMethod, "a%2Fb/c", false})
				rig.WantEqual(t, "shares derived keys", idempotency.DeriveKey(ctx, "x") == idempotency.DeriveKey(call.Ctx, "x"), false)
				o.Bank.ChargeIn(ctx).WantFresh(1)
				tx := &rig.FakeTx{Store: r.Store}
				rig.WantText(t, idempotency.Complete(ctx, tx, "seven"), "must be a int")
				rig.WantEqual(t, "Complete", idempotency.Complete(ctx, tx, 7), nil)
				tx.Commit()
				return 0, rig.ErrStoreCut
			})
		}))
		rig.WantEqual(t, "the committed result", got, 7)
		rig.WantEqual(t, "handlers", o.Guard.Stats().Running, 1)
		call.Finish(nil).WantFresh(1)
	})
}

func TestStepsRunConcurrently(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a := r.Replica(idempotency.WithRerun())
		for range 3 {
			call, start := a.Begin("k"), time.Now()
			rig.Concurrently(50, func(i int) rig.Result {
				rig.Must(idempotency.Step(call.Ctx, fmt.Sprint(i), func(context.Context) (int, error) { time.Sleep(time.Second); e.Add(""); return i, nil }))
				return rig.Result{}
			})()
			rig.WantEqual(t, "took at most a second", time.Since(start) <= time.Second, true)
			call.Finish(rig.ErrStoreCut)
		}
		rig.WantEqual(t, "effects and steps", []int{len(e.All()), len(a.Inspect("k", idempotency.StateUnknown).Steps)}, []int{50, 50})
	})
}

func TestUsualStepsAreListedInOneWrite(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a := r.Replica()
		for i, writes := range []int64{11, 11, 9} {
			before := a.Store.Calls.Load()
			r.Script(e.Steps("a", "b", "c"))
			a.Charge(fmt.Sprint(i)).WantFresh(i + 1)
			synctest.Wait()
			rig.WantEqual(t, "store calls", a.Store.Calls.Load()-before, writes)
		}
		r.Script(e.Steps("a", "d"))
		a.Charge("k")
		rig.WantEqual(t, "steps", rig.StepStates(a.Inspect("k", idempotency.StateDone)), []string{"a done", "d done"})
	})
}

func TestStepIsSavedBeforeTheNextOneRuns(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a, b := r.Pair()
		ctx := a.Begin("k").Ctx
		rig.Must(idempotency.Step(ctx, "reserve", func(context.Context) (int, error) {
			a.Store.InjectOnce(store.Done, func(ctx context.Context, _ store.Record, send rig.Send) (store.Record, error) {
				time.Sleep(time.Second)
				return send(ctx)
			})
			return 1, nil
		}))
		synctest.Wait()
		rig.WantEqual(t, "steps", rig.StepStates(b.Inspect("k", idempotency.StateRunning)), []string{"reserve running"})
		rig.Must(idempotency.Step(ctx, "charge", func(context.Context) (int, error) {
			rig.WantEqual(t, "steps", rig.StepStates(b.Inspect("k", idempotency.StateRunning)), []string{"reserve done", "charge running"})
			return 2, nil
		}))
	})
}

func TestStepsGoOnDuringShutdown(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a := r.Replica()
		call := a.Begin("k")
		closed := rig.InBackground(func() error { return a.Guard.Close(t.Context()) })
		synctest.Wait()
		call.FinishWith(new(rig.Effects).Steps("reserve", "charge")).WantFresh(1)
		rig.WantEqual(t, "Close", <-closed, nil)
	})
}

func TestMisusedStepDoesNotRun(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		ctx := r.Replica().Begin("k").Ctx
		try := func(ctx context.Context, name string, opts ...idempotency.Option) error {
			_, err := e.Step(ctx, name, nil, opts...)
			return err
		}
		rig.WantEqual(t, "the first", try(ctx, "twice"), nil)
		rig.WantText(t, try(ctx, "twice"), "twice", "used already")
		rig.WantText(t, try(ctx, " "), "1 to 255 bytes")
		rig.WantText(t, try(ctx, strings.Repeat("x", 256)), "1 to 255 bytes")
		rig.WantText(t, try(ctx, "a", idempotency.WithTTL(time.Hour)), "WithTTL")
		rig.WantText(t, try(ctx, "a", idempotency.WithLease(0)), "WithLease")
		rig.WantText(t, try(ctx, "a", rig.SlowStore), "WithStoreTimeout")
		rig.WantText(t, try(ctx, "a", idempotency.WithReconcile(func(context.Context, int) (idempotency.Verdict, error) { return rig.FoundRun(1), nil })), "takes a int")
		rig.WantText(t, try(r.Replica(idempotency.WithSingleTransaction()).Begin("single").Ctx, "a"), "WithSingleTransaction")
		e.Want(t, "twice")

		depth := 0
		var nest func(context.Context) (int, error)
		nest = func(ctx context.Context) (int, error) { depth++; return idempotency.Step(ctx, "in", nest) }
		_, err := nest(ctx)
		rig.WantText(t, err, "more than 8 deep")
		rig.WantEqual(t, "the depth", depth, 9)

		ctx = r.Replica().Begin("long").Ctx
		for i := range 10_000 {
			rig.Must(idempotency.Step(ctx, strconv.Itoa(i), func(context.Context) (int, error) { return i, nil }))
		}
		rig.WantText(t, try(ctx, "one more"), "more than 10000 steps")
	})
}

func TestStepWithNoKeySimplyRuns(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a, ids := r.Replica(), map[string]bool{}
		for _, ctx := range []context.Context{t.Context(), r.Hold(func() rig.Result { return a.Charge() }).Ctx} {
			for range 2 {
				_, err := idempotency.Step(ctx, "charge", func(ctx context.Context) (int, error) {
					call, _ := idempotency.FromContext(ctx)
					ids[call.ID] = true
					return 0, errors.Join(idempotency.Complete(ctx, &rig.FakeTx{}, 1), rig.ErrStoreCut)
				})
				rig.WantEqual(t, "the error", err.Error(), rig.ErrStoreCut.Error())
			}
		}
		rig.WantEqual(t, "IDs and store calls", []any{len(ids), a.Store.Calls.Load()}, []any{4, int64(0)})
	})
}

func TestMaxReruns(t *testing.T) {
	for name, opt := range takeovers {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			a := r.Replica(opt, idempotency.WithMaxReruns(2), rig.WaitLong)
			for range 5 {
				r.Script(rig.FailWith(rig.ErrStoreCut))
				rig.WantEqual(t, "the reason", idempotency.Reason(a.Charge("k").Err), idempotency.ReasonOutcomeUnknown)
			}
			r.WantRuns(3)
			rig.WantEqual(t, "needs an operator", a.Events.All()[len(a.Events.All())-1].NeedsOperator, true)
		})
	}
}
