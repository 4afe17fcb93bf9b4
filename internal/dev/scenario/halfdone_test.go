package scenario_test

import (
	"context"
	"errors"
	"fmt"
	"math/big"
	"slices"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
)

func wantListed(t *testing.T, a *rig.Replica, want ...string) {
	t.Helper()
	var got []string
	for e, err := range a.Guard.UnknownKeys(t.Context()) {
		got = append(got, fmt.Sprint(e.Key, " ", e.Step, " ", rig.Must(e.Cause, err)))
	}
	slices.Sort(got)
	rig.WantEqual(t, "the unknown keys", got, want)
}

func TestCallWithAFinishedStepStaysListed(t *testing.T) {
	for name, opts := range map[string]rig.Options{
		"by default": nil, "with no reruns left": {idempotency.WithRerun(), idempotency.WithMaxReruns(0)},
		"with a reconciler": {rig.ReconcileTo(rig.FoundRun(7))},
	} {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			var e rig.Effects
			a := r.Replica(opts...)
			for range 3 {
				call := a.Begin("k")
				rig.Must(e.Step(call.Ctx, "charge", nil))
				call.Finish(rig.ErrNotTried).WantCode(codes.Unavailable)
				wantListed(t, a, "k  unfinished")
			}
			a.WantSettle(a.Inspect("k", idempotency.StateUnknown), idempotency.NothingHappened(), nil)
			wantListed(t, a, "k  unfinished")
			r.Script(e.Steps("charge", "ship"))
			a.Charge("k").WantFresh(4)
			e.Want(t, "charge", "ship")
			wantListed(t, a)
		})
	}
	rig.SimulateCase(t, "after an operator's release, until its steps have expired", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a := r.Replica()
		call := a.Begin("k")
		rig.Must(e.Step(call.Ctx, "charge", nil))
		call.Finish(rig.ErrInDoubt)
		time.Sleep(time.Minute)
		a.WantSettle(a.Inspect("k", idempotency.StateUnknown), idempotency.NothingHappened(), nil)
		time.Sleep(2 * rig.DefaultTTL)
		wantListed(t, a, "k  unfinished")
		r.Script(e.Steps("charge"))
		a.Charge("k").WantRefusal(idempotency.ReasonOutcomeUnknown)
		e.Want(t, "charge")
	})
}

func TestStepWithNoAnswerStopsItsRun(t *testing.T) {
	limited := status.Error(codes.ResourceExhausted, "slow down")
	for name, noAnswer := range map[string]error{"NotExecuted": idempotency.NotExecuted(limited), "a code of its call's": limited} {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			var e rig.Effects
			o := rig.NewOrders(r, idempotency.WithRerun(), idempotency.WithRetryableCodes(codes.ResourceExhausted))
			call := o.Begin("k")
			_, _ = e.Step(call.Ctx, "primary", noAnswer)
			_, err := e.Step(call.Ctx, "backup", nil)
			rig.WantText(t, err, "slow down")
			rig.WantText(t, o.Pay(call, 1).Err, "slow down")
			rig.WantText(t, idempotency.Complete(call.Ctx, &rig.FakeTx{Store: r.Store}, rig.ReceiptOf("r")), "slow down")
			call.Finish(nil).WantCode(codes.ResourceExhausted)
			o.Payments.WantRuns(0)

			call = o.Begin("k")
			_, _ = e.Step(call.Ctx, "primary", noAnswer)
			rig.Must(e.Step(call.Ctx, "primary", nil))
			rig.Must(e.Step(call.Ctx, "ship", nil))
			call.Finish(nil).WantFresh(2)
			e.Want(t, "primary", "primary", "primary", "ship")
		})
	}
}

func TestStepThatHasBegunOutlivesItsErrgroup(t *testing.T) {
	slow := func(ctx context.Context, e *rig.Effects, name string) error {
		_, err := idempotency.Step(ctx, name, func(ctx context.Context) (struct{}, error) {
			select {
			case <-time.After(time.Second):
				e.Add(name)
			case <-ctx.Done():
			}
			return struct{}{}, ctx.Err()
		})
		return err
	}
	checkout := func(e *rig.Effects, failure error) rig.Action {
		return func(ctx context.Context, _ *testpb.Response) error {
			group, ctx := errgroup.WithContext(ctx)
			group.SetLimit(2)
			group.Go(func() error { return slow(ctx, e, "begun") })
			time.Sleep(time.Millisecond)
			group.Go(func() error { _, err := e.Step(ctx, "failing", failure); return err })
			group.Go(func() error { time.Sleep(2 * time.Second); return slow(ctx, e, "late") })
			return group.Wait()
		}
	}
	rig.SimulateCase(t, "and a retry finishes the rest", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a := r.Replica(idempotency.WithRerun())
		r.Script(checkout(&e, rig.ErrNotTried), checkout(&e, nil))
		a.Charge("k").WantCode(codes.Unavailable)
		a.Charge("k").WantFresh(2)
		e.Want(t, "failing", "begun", "failing", "late")
	})
	rig.SimulateCase(t, "and a definite error is the answer", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a := r.Replica()
		r.Script(checkout(&e, rig.ErrDeclined))
		a.Charge("k").WantCode(codes.FailedPrecondition)
		e.Want(t, "failing", "begun")
		wantListed(t, a)
	})
	rig.SimulateCase(t, "but not a deadline, or a lapsed lease", func(t *testing.T, r *rig.Service) {
		a := r.Replica(idempotency.WithRerun())
		ended := func(ctx context.Context, begun func()) (took time.Duration) {
			start := time.Now()
			_, _ = idempotency.Step(ctx, "wait", func(ctx context.Context) (int, error) { begun(); <-ctx.Done(); return 0, ctx.Err() })
			return time.Since(start)
		}
		ctx, cancel := context.WithTimeout(a.Begin("k").Ctx, time.Second)
		rig.WantEqual(t, "the deadline", ended(ctx, cancel), time.Second)
		ctx, cancel = context.WithCancel(a.Begin("j").Ctx)
		rig.WantEqual(t, "the lease", ended(ctx, func() { cancel(); a.Store.Cut() }), rig.DefaultLease)
	})
}

func TestDoReturnsOnceItAndItsStepsAreSaved(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a, b := r.Pair()
		start := time.Now()
		rig.Must(idempotency.Do(t.Context(), a.Guard, ship, func(ctx context.Context) (string, error) {
			return idempotency.Step(ctx, "label", func(context.Context) (string, error) {
				e.Add("label")
				a.Store.Inject(func(ctx context.Context, next store.Record, send rig.Send) (store.Record, error) {
					if time.Since(start) < time.Second {
						return rig.DropAnswers(ctx, next, send)
					}
					return send(ctx)
				})
				return "done", nil
			})
		}))
		a.Store.Cut() // as the job exits
		entry := rig.Must(b.Guard.Inspect(t.Context(), ship.Scope, ship.Name, ship.Key))
		rig.WantEqual(t, "the states", append(rig.StepStates(entry), string(entry.State)), []string{"label done", "done"})
	})
}

func TestForgottenCallNeverCommitsAgain(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a, commits := r.Replica(idempotency.WithRerun()), 0
		commit := func(ctx context.Context, resp *testpb.Response) error {
			tx := &rig.FakeTx{Store: r.Store}
			if err := idempotency.Complete(ctx, tx, resp); err != nil {
				return status.Error(codes.FailedPrecondition, "not saved")
			}
			tx.Commit()
			commits++
			return nil
		}
		r.Script(commit, commit, commit, commit)
		a.Charge("k").WantFresh(1)
		time.Sleep(rig.DefaultTTL + time.Hour)
		for range 2 {
			a.ChargeIn(aged(t.Context(), "90000000")).WantRefusal(idempotency.ReasonOutcomeUnknown)
		}
		events := a.Events.All()
		rig.WantEqual(t, "commits, and the need for an operator", []any{commits, events[len(events)-1].NeedsOperator}, []any{1, true})

		time.Sleep(time.Minute)
		a.WantSettle(a.Inspect("k", idempotency.StateUnknown), idempotency.NothingHappened(), nil)
		a.ChargeIn(aged(t.Context(), "90060000")).WantFresh(4)
	})
}

func TestSentinelIsFoundAlikeOnEveryRun(t *testing.T) {
	declined, other := errors.New("declined"), errors.New("expired")
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var seen []string
		handler := func(ctx context.Context, _ *testpb.Response) error {
			_, err := idempotency.Step(ctx, "outer", func(ctx context.Context) (int, error) {
				return idempotency.Step(ctx, "charge", func(context.Context) (int, error) {
					return 0, idempotency.Permanent(errors.Join(fmt.Errorf("card 4: %w", declined), errors.New("no retry")))
				})
			})
			seen = append(seen, fmt.Sprint(errors.Is(err, declined), errors.Is(err, other), idempotency.IsFinal(err), status.Code(err), err))
			return rig.ErrStoreCut
		}
		r.Script(handler, handler, handler)
		a, b := r.Pair(idempotency.WithRerun())
		a.Charge()
		a.Charge("k")
		b.Charge("k")
		want := "true false true FailedPrecondition card 4: declined\nno retry"
		rig.WantEqual(t, "with no key, on the first run and on the rerun", seen, []string{want, want, want})
	})
}

func refusedType[T any](t *testing.T, field string) {
	t.Helper()
	fn := func(context.Context) (zero T, _ error) { t.Errorf("the function ran for a %T", zero); return zero, nil }
	_, keyless := idempotency.Step(t.Context(), "s", fn)
	_, keyed := idempotency.Do(t.Context(), rig.NewGuard(memstore.New()), ship, fn)
	rig.WantText(t, keyless, field)
	rig.WantText(t, keyed, field)
}

func TestValuesComeBackEqualOrAreRefused(t *testing.T) {
	type money struct{ cents int }
	refusedType[struct{ Total money }](t, "Total")
	refusedType[struct{ Extra map[string]any }](t, "Extra")
	refusedType[any](t, "interface")
	refusedType[*struct {
		*testpb.Response
		Note string
	}](t, "Response")

	type payout struct{ Amount big.Int }
	g := rig.NewGuard(memstore.New())
	pay := func(request any) (payout, error) {
		op := ship
		op.Request = request
		return idempotency.Do(t.Context(), g, op, func(context.Context) (payout, error) { return request.(payout), nil })
	}
	for range 2 {
		got := rig.Must(pay(payout{*big.NewInt(5)}))
		rig.WantEqual(t, "the amount", got.Amount.String(), "5")
	}
	_, err := pay(payout{*big.NewInt(5000)})
	rig.WantEqual(t, "another amount", idempotency.Reason(err), idempotency.ReasonKeyReused)
	_, err = pay(struct{ Total money }{money{1}})
	rig.WantText(t, err, "Total")
}

func TestResultThatDoesNotFitStopsTheRerunUntilItIsCorrected(t *testing.T) {
	type (
		before struct{ Cents int }
		after  struct{ Amount int }
	)
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a, charges := r.Replica(idempotency.WithRerun()), 0
		call := a.Begin("k")
		rig.Must(idempotency.Step(call.Ctx, "charge", func(context.Context) (before, error) { charges++; return before{4200}, nil }))
		call.Finish(rig.ErrStoreCut)
		deployed := func(ctx context.Context, resp *testpb.Response) error {
			got, _ := idempotency.Step(ctx, "charge", func(context.Context) (after, error) { charges++; return after{}, nil }, idempotency.WithRerun())
			resp.Receipt = fmt.Sprint("run ", got.Amount)
			return nil
		}
		r.Script(deployed, deployed)
		a.Charge("k").WantRefusal(idempotency.ReasonOutcomeUnknown)
		wantListed(t, a, "k  doubt", "k charge%fix1 unreadable")

		time.Sleep(time.Minute)
		fix := a.Inspect("k", idempotency.StateUnknown).Steps[1]
		rig.WantEqual(t, "the type", fix.ResultType, `{"Amount":int}`)
		rig.WantText(t, a.Guard.Settle(t.Context(), fix, idempotency.NothingHappened()), "give it a result")
		rig.WantText(t, a.Guard.Settle(t.Context(), fix, idempotency.Succeeded(before{4200})), "does not fit")
		rig.WantText(t, a.Guard.Settle(t.Context(), fix, idempotency.Succeeded(rig.ReceiptOf("4200"))), "does not fit")
		a.WantSettle(fix, idempotency.Succeeded(map[string]any{"Amount": 4200}), nil)
		a.Charge("k").WantFresh(4200)
		rig.WantEqual(t, "charges", charges, 1)
	})
}

func TestReleaseDoesNotRepeatExpiredSteps(t *testing.T) {
	for name, end := range map[string]func(*rig.Replica, rig.HeldCall){
		"after an error": func(_ *rig.Replica, call rig.HeldCall) { call.Finish(rig.ErrInDoubt) },
		"after a crash":  func(a *rig.Replica, _ rig.HeldCall) { a.AwaitSaves(); a.Store.Cut() },
	} {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			var e rig.Effects
			a, b := r.Pair()
			call := a.Begin("k")
			rig.Must(e.Step(call.Ctx, "charge", nil))
			end(a, call)
			time.Sleep(rig.DefaultTTL + time.Minute)
			entry := b.Inspect("k", idempotency.StateUnknown)
			rig.WantEqual(t, "the steps have expired", entry.StepsExpired, true)
			b.WantSettle(entry, idempotency.NothingHappened(), nil)
			r.Script(e.Steps("charge"))
			b.Charge("k").WantRefusal(idempotency.ReasonOutcomeUnknown)
			e.Want(t, "charge")
		})
	}
}

func TestRaisingTheTTLRepeatsNoStep(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		before, after := r.Replica(idempotency.WithRerun(), idempotency.WithTTL(time.Minute)), r.Replica(idempotency.WithRerun())
		call := before.Begin("k")
		rig.Must(e.Step(call.Ctx, "charge", nil))
		call.Finish(rig.ErrStoreCut)
		after.Begin("k").Finish(rig.ErrStoreCut)
		time.Sleep(2 * time.Minute)
		r.Script(e.Steps("charge"))
		rig.WantText(t, after.Charge("k").Err, "older than its TTL")
		e.Want(t, "charge")
	})
}

func TestStepThatWasCalledOffIsNotPassedOver(t *testing.T) {
	pay := func(e *rig.Effects, sibling func(context.Context) error) rig.Action {
		return func(ctx context.Context, _ *testpb.Response) error {
			group, within := errgroup.WithContext(ctx)
			group.Go(func() error { return sibling(within) })
			time.Sleep(time.Millisecond)
			if _, err := e.Step(within, "primary", nil); err != nil {
				_, _ = e.Step(ctx, "backup", nil)
			}
			return rig.ErrStoreCut
		}
	}
	rig.SimulateCase(t, "by a failure that may not come again", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a := r.Replica(idempotency.WithRerun())
		r.Script(pay(&e, func(context.Context) error { return rig.ErrStoreCut }), pay(&e, func(context.Context) error { return nil }))
		a.Charge("k")
		a.Charge("k")
		e.Want(t, "primary")
	})
	rig.SimulateCase(t, "by another step's answer, which a rerun meets later", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a := r.Replica(idempotency.WithRerun())
		declined := func(ctx context.Context) error { _, err := e.Step(ctx, "check", rig.ErrDeclined); return err }
		r.Script(pay(&e, declined), pay(&e, func(context.Context) error { return nil }))
		a.Charge("k")
		a.Charge("k")
		e.Want(t, "check", "backup")
	})
}

func TestRerunThatFailsBeforeAFinishedStepGivesNoAnswer(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a := r.Replica(idempotency.WithRerun())
		call := a.Begin("k")
		rig.Must(new(rig.Effects).Step(call.Ctx, "charge", nil))
		call.Finish(rig.ErrStoreCut)
		rig.WantText(t, a.Begin("k").Finish(rig.ErrDeclined).Err, `did not reach step "charge"`)
		wantListed(t, a, "k  error")
	})
}

func TestOperatorCanGiveASentinel(t *testing.T) {
	declined := errors.New("card declined")
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a := r.Replica(idempotency.WithRerun())
		call := a.Begin("k")
		_, err := e.Step(call.Ctx, "charge", rig.ErrStoreCut)
		call.Finish(err)
		a.WantSettle(a.Inspect("k", idempotency.StateUnknown).Steps[0], idempotency.Failed(status.New(codes.FailedPrecondition, declined.Error())), nil)
		_, err = e.Step(a.Begin("k").Ctx, "charge", nil)
		rig.WantEqual(t, "errors.Is", []bool{errors.Is(err, declined), errors.Is(err, rig.ErrStoreCut)}, []bool{true, false})
	})
}
