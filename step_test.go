package idempotency_test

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
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
)

// effects counts how often each named step has run.
type effects struct{ journal[string] }

func (e *effects) step(ctx context.Context, name string, err error, opts ...idempotency.Option) (string, error) {
	return idempotency.Step(ctx, name, func(context.Context) (string, error) {
		e.add(name)
		return fmt.Sprint(name, " ", len(e.all())), err
	}, opts...)
}

// steps is a handler that takes the named steps, and passes up their errors.
func (e *effects) steps(names ...string) step {
	return func(ctx context.Context, resp *testpb.Response) error {
		for _, name := range names {
			result, err := e.step(ctx, name, nil)
			if err != nil {
				return fmt.Errorf("checkout: %w", err)
			}
			resp.Lines = append(resp.Lines, result)
		}
		return nil
	}
}

func (e *effects) want(t *testing.T, names ...string) {
	t.Helper()
	wantEqual(t, "effects", e.all(), names)
}

func statesOf(e idempotency.Entry) (states []string) {
	for _, step := range e.Steps {
		states = append(states, step.Step+" "+string(step.State))
	}
	return states
}

func TestRerunSkipsFinishedSteps(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		var e effects
		a, b := r.pair(idempotency.WithRerun())
		first := a.begin("k")
		must(e.step(first.ctx, "reserve", nil))
		must(e.step(first.ctx, "charge", nil))
		synctest.Wait()
		a.link.cut()
		time.Sleep(defaultLease + time.Second)
		wantEqual(t, "steps", statesOf(b.inspect("k", idempotency.StateUnknown)), []string{"reserve done", "charge done"})

		r.script(e.steps("reserve", "charge", "publish"))
		wantEqual(t, "results", b.charge("k").wantFresh(2).resp.GetLines(), []string{"reserve 1", "charge 2", "publish 3"})
		e.want(t, "reserve", "charge", "publish")
		done := b.inspect("k", idempotency.StateDone)
		wantEqual(t, "a step's result", string(done.Steps[2].JSON), `"publish 3"`)
	})
}

func TestStepInDoubtStopsItsCall(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		var e effects
		a := r.replica(idempotency.WithRerun())
		call := a.begin("k")
		must(e.step(call.ctx, "reserve", nil))
		_, err := e.step(call.ctx, "charge", errCut)
		wantEqual(t, "the step's reason", idempotency.Reason(err), idempotency.ReasonOutcomeUnknown)
		_, err = e.step(call.ctx, "publish", nil)
		wantText(t, err, `step "charge"`)
		wantText(t, idempotency.Complete(call.ctx, &fakeTx{store: r.store}, receiptOf("none")), `step "charge"`)
		res := call.finish(nil) // the handler pays no heed
		wantEqual(t, "the call's reason", idempotency.Reason(res.err), idempotency.ReasonOutcomeUnknown)

		r.script(e.steps("reserve", "charge", "publish"), e.steps("reserve", "charge", "publish"))
		wantText(t, a.charge("k").err, `step "charge"`)
		last := a.events.all()[len(a.events.all())-1]
		wantEqual(t, "the call's event", []any{last.Final, last.Step, last.NeedsOperator}, []any{true, "", true})
		e.want(t, "reserve", "charge")

		var unknown []string
		for entry, err := range a.guard.UnknownKeys(t.Context()) {
			if unknown = append(unknown, must(entry, err).Key+" "+entry.Step); entry.Step != "" {
				byID := must(a.guard.InspectID(t.Context(), " "+strings.ToUpper(entry.ID)))
				wantEqual(t, "found by its ID", byID.Call, entry.Call)
				a.wantSettle(byID, idempotency.Succeeded("found"), nil)
			}
		}
		wantEqual(t, "unknown keys", slices.Sorted(slices.Values(unknown)), []string{"k ", "k charge"})
		wantEqual(t, "results", a.charge("k").wantFresh(3).resp.GetLines(), []string{"reserve 1", "found", "publish 3"})
	})
	simulateCase(t, "even if the handler recovers from its panic", func(t *testing.T, r *rig) {
		call := r.replica().begin("k")
		func() {
			defer func() { wantEqual[any](t, "the panic", recover(), "boom") }()
			_, _ = idempotency.Step(call.ctx, "charge", func(context.Context) (int, error) { panic("boom") })
		}()
		call.finish(nil).wantRefusal(idempotency.ReasonOutcomeUnknown)
	})
}

func TestStepWithItsOwnPolicyNeedsNoOperator(t *testing.T) {
	for name, tc := range map[string]struct {
		opt     idempotency.Option
		effects []string
	}{
		"rerun": {idempotency.WithRerun(), []string{"charge", "charge"}},
		"an answer": {reconcileWith(func(ctx context.Context) (idempotency.Verdict, error) {
			call, _ := idempotency.FromContext(ctx)
			return idempotency.Succeeded("found " + call.Step), nil
		}), []string{"charge"}},
		"nothing happened": {reconcileTo(idempotency.NothingHappened()), []string{"charge", "charge"}},
	} {
		simulateCase(t, name, func(t *testing.T, r *rig) {
			var e effects
			for _, failure := range []error{status.Error(codes.Unavailable, "the bank hung up"), nil, nil, nil} {
				r.script(func(ctx context.Context, _ *testpb.Response) error {
					_, err := e.step(ctx, "charge", failure, tc.opt)
					return err
				})
			}
			a := r.replica(idempotency.WithRerun())
			a.client(idempotency.RetryClientInterceptor()).charge().wantCode(codes.OK)
			e.want(t, tc.effects...)
			for _, event := range a.events.all() {
				wantEqual(t, "needs an operator", event.NeedsOperator, false)
			}
		})
	}
}

func TestStepThatDidNothing(t *testing.T) {
	blips := map[string]func(*replica, *effects, context.Context) error{
		"by its own word": func(_ *replica, _ *effects, ctx context.Context) error {
			_, err := idempotency.Step(ctx, "charge", func(context.Context) (string, error) { return "", errNotTried })
			return err
		},
		"because the store failed": func(p *replica, e *effects, ctx context.Context) error {
			p.link.cut()
			defer p.link.heal()
			_, err := e.step(ctx, "charge", nil)
			return err
		},
	}
	for name, blip := range blips {
		interrupt := func(a *replica, e *effects) result {
			call := a.begin("k")
			must(e.step(call.ctx, "reserve", nil))
			synctest.Wait()
			defer a.awaitSaves()
			return call.finish(fmt.Errorf("checkout: %w", blip(a, e, call.ctx)))
		}
		simulateCase(t, name+" costs one retry", func(t *testing.T, r *rig) {
			var e effects
			a := r.replica(idempotency.WithRerun())
			interrupt(a, &e).wantCode(codes.Unavailable)
			wantEqual(t, "steps", statesOf(a.inspect("k", idempotency.StateAbsent)), []string{"reserve done"})
			time.Sleep(defaultTTL - time.Hour)

			r.script(e.steps("reserve", "charge"))
			a.charge("k").wantFresh(2)
			e.want(t, "reserve", "charge")
		})
		simulateCase(t, name+" says nothing of a handler that is not safe to repeat", func(t *testing.T, r *rig) {
			a := r.replica()
			wantEqual(t, "the reason", idempotency.Reason(interrupt(a, &effects{}).err), idempotency.ReasonOutcomeUnknown)
			a.inspect("k", idempotency.StateUnknown)
		})
	}
	simulateCase(t, "leaves its call's steps to no other request", func(t *testing.T, r *rig) {
		var e effects
		a := r.replica(idempotency.WithRerun())
		call := a.begin("k")
		must(e.step(call.ctx, "reserve", nil))
		call.finish(errNotTried)
		r.script(e.steps("reserve", "charge"))
		wantText(t, a.call(chargeMethod, &testpb.Request{Amount: 1}, "k").err, "different request")
		e.want(t, "reserve")
	})
}

func TestStepThatCannotBeLookedUpStopsItsCall(t *testing.T) {
	declined := status.Error(codes.FailedPrecondition, "the charge failed")
	for name, returned := range map[string]error{"and succeeds": nil, "and blames the step": declined} {
		simulateCase(t, "whose handler falls back "+name, func(t *testing.T, r *rig) {
			var e effects
			a := r.replica(idempotency.WithRerun())
			first := a.begin("k")
			must(e.step(first.ctx, "charge", nil))
			first.finish(errCut)
			a.awaitSaves()

			second := a.begin("k")
			a.link.cut()
			_, err := e.step(second.ctx, "charge", nil)
			wantEqual(t, "the step's reason", idempotency.Reason(err), idempotency.ReasonStoreUnavailable)
			a.link.heal()
			_, _ = e.step(second.ctx, "charge another card", nil)
			e.want(t, "charge")
			second.finish(returned).wantCode(codes.Unavailable)
			a.awaitSaves()

			r.script(e.steps("charge"))
			wantEqual(t, "results", a.charge("k").wantFresh(3).resp.GetLines(), []string{"charge 1"})
		})
	}
}

func TestStepsSettledErrorIsItsCallsAnswerWhateverItsCode(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		var e effects
		failed := idempotency.WithReconcile(func(context.Context, *testpb.Request) (idempotency.Verdict, error) {
			return idempotency.Failed(status.New(codes.Internal, "the bank gave up")), nil
		})
		charge := func(ctx context.Context, _ *testpb.Response) error {
			_, err := e.step(ctx, "charge", errCut, failed)
			return fmt.Errorf("checkout: %w", err)
		}
		a := r.replica(idempotency.WithRerun())
		r.script(charge, charge)
		a.charge("k")
		a.charge("k").wantCode(codes.Internal)
		wantText(t, a.inspect("k", idempotency.StateDone).Status.Err(), "the bank gave up")
		e.want(t, "charge")
	})
}

func TestHowLongStepsLast(t *testing.T) {
	begin := func(r *rig, end error) (*replica, *effects) {
		a, e := r.replica(idempotency.WithRerun()), &effects{}
		call := a.begin("k")
		must(e.step(call.ctx, "reserve", nil))
		time.Sleep(time.Hour)
		must(e.step(call.ctx, "charge", nil))
		call.finish(end)
		return a, e
	}
	for name, end := range map[string]error{"done": nil, "unknown": errCut, "released": errNotTried} {
		simulateCase(t, "no longer than a call that is "+name, func(t *testing.T, r *rig) {
			a, e := begin(r, end)
			time.Sleep(defaultTTL + time.Second)
			r.script(e.steps("reserve", "charge"))
			a.charge("k").wantFresh(2)
			e.want(t, "reserve", "charge", "reserve", "charge")
		})
	}
	simulateCase(t, "as long as their call may start any", func(t *testing.T, r *rig) {
		a, e := begin(r, errCut)
		for range 5 {
			time.Sleep(defaultTTL * 6 / 10)
			call := a.begin("k")
			_, _ = e.step(call.ctx, "reserve", nil, idempotency.WithRerun())
			wantEqual(t, "the reason", idempotency.Reason(call.finish(errCut).err), idempotency.ReasonOutcomeUnknown)
		}
		e.want(t, "reserve", "charge")
	})
}

func TestStepThatTheStoreMayHaveLostIsInDoubt(t *testing.T) {
	simulateCase(t, "with its call still there", func(t *testing.T, r *rig) {
		var e effects
		st := r.forgetful()
		a := r.replica(idempotency.WithRerun())
		a.leaveUnknown("k")
		time.Sleep(time.Second)
		st.doubt()
		r.script(e.steps("charge"))
		a.charge("k").wantRefusal(idempotency.ReasonOutcomeUnknown)
		wantEqual(t, "the cause", a.inspect("k", idempotency.StateUnknown).Steps[0].Cause, idempotency.CauseForgotten)
		e.want(t)
	})
	simulateCase(t, "with its call gone too, and keeps its ID", func(t *testing.T, r *rig) {
		st := r.forgetful()
		a := r.replica(idempotency.WithRerun())
		idOf := func(ctx context.Context) string { call, _ := idempotency.FromContext(ctx); return call.ID }
		var ids journal[string]
		charge := func(ctx context.Context, _ *testpb.Response) error {
			_, err := idempotency.Step(ctx, "charge", func(ctx context.Context) (int, error) { ids.add("ran " + idOf(ctx)); return 1, nil },
				reconcileWith(func(ctx context.Context) (idempotency.Verdict, error) {
					ids.add("asked " + idOf(ctx))
					return idempotency.Succeeded(1), nil
				}))
			return err
		}
		r.script(charge, charge)
		a.charge("k").wantFresh(1)
		time.Sleep(time.Second)
		st.forget()
		a.chargeIn(aged(t.Context(), "1000")).wantFresh(2)
		id := strings.TrimPrefix(ids.all()[0], "ran ")
		wantEqual(t, "the bank's view", ids.all(), []string{"ran " + id, "asked " + id})
	})
}

func TestInsideAStep(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		o := newOrders(r)
		call := o.begin("k")
		outer, _ := idempotency.FromContext(call.ctx)
		got := must(idempotency.Step(call.ctx, "a/b", func(ctx context.Context) (int, error) {
			return idempotency.Step(ctx, "c", func(ctx context.Context) (int, error) {
				own, keyed := idempotency.FromContext(ctx)
				wantEqual(t, "the call", []any{keyed, own.Key, own.Method, own.Step, own.ID == outer.ID}, []any{true, "k", chargeMethod, "a%2Fb/c", false})
				wantEqual(t, "shares derived keys", idempotency.DeriveKey(ctx, "x") == idempotency.DeriveKey(call.ctx, "x"), false)
				o.bank.chargeIn(ctx).wantFresh(1)
				tx := &fakeTx{store: r.store}
				wantText(t, idempotency.Complete(ctx, tx, "seven"), "must be a int")
				wantEqual(t, "Complete", idempotency.Complete(ctx, tx, 7), nil)
				tx.commit()
				return 0, errCut
			})
		}))
		wantEqual(t, "the committed result", got, 7)
		wantEqual(t, "handlers", o.guard.Stats().Running, 1)
		call.finish(nil).wantFresh(1)
	})
}

func TestStepsRunConcurrently(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		var e effects
		a := r.replica(idempotency.WithRerun())
		for range 3 {
			call, start := a.begin("k"), time.Now()
			many(50, func(i int) result {
				must(idempotency.Step(call.ctx, fmt.Sprint(i), func(context.Context) (int, error) { time.Sleep(time.Second); e.add(""); return i, nil }))
				return result{}
			})()
			wantEqual(t, "took at most a second", time.Since(start) <= time.Second, true)
			call.finish(errCut)
		}
		wantEqual(t, "effects and steps", []int{len(e.all()), len(a.inspect("k", idempotency.StateUnknown).Steps)}, []int{50, 50})
	})
}

func TestUsualStepsAreListedInOneWrite(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		var e effects
		a := r.replica()
		for i, writes := range []int64{11, 11, 9} {
			before := a.link.calls.Load()
			r.script(e.steps("a", "b", "c"))
			a.charge(fmt.Sprint(i)).wantFresh(i + 1)
			synctest.Wait()
			wantEqual(t, "store calls", a.link.calls.Load()-before, writes)
		}
		r.script(e.steps("a", "d"))
		a.charge("k")
		wantEqual(t, "steps", statesOf(a.inspect("k", idempotency.StateDone)), []string{"a done", "d done"})
	})
}

func TestStepIsSavedBeforeTheNextOneRuns(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		a, b := r.pair()
		ctx := a.begin("k").ctx
		must(idempotency.Step(ctx, "reserve", func(context.Context) (int, error) {
			a.link.injectOnce(store.Done, func(ctx context.Context, _ store.Record, send sender) (store.Record, error) {
				time.Sleep(time.Second)
				return send(ctx)
			})
			return 1, nil
		}))
		synctest.Wait()
		wantEqual(t, "steps", statesOf(b.inspect("k", idempotency.StateRunning)), []string{"reserve running"})
		must(idempotency.Step(ctx, "charge", func(context.Context) (int, error) {
			wantEqual(t, "steps", statesOf(b.inspect("k", idempotency.StateRunning)), []string{"reserve done", "charge running"})
			return 2, nil
		}))
	})
}

func TestStepsGoOnDuringShutdown(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		a := r.replica()
		call := a.begin("k")
		closed := inBackground(func() error { return a.guard.Close(t.Context()) })
		synctest.Wait()
		call.finishWith(new(effects).steps("reserve", "charge")).wantFresh(1)
		wantEqual(t, "Close", <-closed, nil)
	})
}

func TestMisusedStepDoesNotRun(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		var e effects
		ctx := r.replica().begin("k").ctx
		try := func(ctx context.Context, name string, opts ...idempotency.Option) error {
			_, err := e.step(ctx, name, nil, opts...)
			return err
		}
		wantEqual(t, "the first", try(ctx, "twice"), nil)
		wantText(t, try(ctx, "twice"), "twice", "used already")
		wantText(t, try(ctx, " "), "1 to 255 bytes")
		wantText(t, try(ctx, strings.Repeat("x", 256)), "1 to 255 bytes")
		wantText(t, try(ctx, "a", idempotency.WithTTL(time.Hour)), "WithTTL")
		wantText(t, try(ctx, "a", idempotency.WithLease(0)), "WithLease")
		wantText(t, try(ctx, "a", slowStore), "WithStoreTimeout")
		wantText(t, try(ctx, "a", idempotency.WithReconcile(func(context.Context, int) (idempotency.Verdict, error) { return foundRun(1), nil })), "takes a int")
		wantText(t, try(r.replica(idempotency.WithSingleTransaction()).begin("single").ctx, "a"), "WithSingleTransaction")
		e.want(t, "twice")

		depth := 0
		var nest func(context.Context) (int, error)
		nest = func(ctx context.Context) (int, error) { depth++; return idempotency.Step(ctx, "in", nest) }
		_, err := nest(ctx)
		wantText(t, err, "more than 8 deep")
		wantEqual(t, "the depth", depth, 9)

		ctx = r.replica().begin("long").ctx
		for i := range 10_000 {
			must(idempotency.Step(ctx, strconv.Itoa(i), func(context.Context) (int, error) { return i, nil }))
		}
		wantText(t, try(ctx, "one more"), "more than 10000 steps")
	})
}

func TestStepWithNoKeySimplyRuns(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		a, ids := r.replica(), map[string]bool{}
		for _, ctx := range []context.Context{t.Context(), r.hold(func() result { return a.charge() }).ctx} {
			for range 2 {
				_, err := idempotency.Step(ctx, "charge", func(ctx context.Context) (int, error) {
					call, _ := idempotency.FromContext(ctx)
					ids[call.ID] = true
					return 0, errors.Join(idempotency.Complete(ctx, &fakeTx{}, 1), errCut)
				})
				wantEqual(t, "the error", err.Error(), errCut.Error())
			}
		}
		wantEqual(t, "IDs and store calls", []any{len(ids), a.link.calls.Load()}, []any{4, int64(0)})
	})
}

func TestMaxReruns(t *testing.T) {
	for name, opt := range takeovers {
		simulateCase(t, name, func(t *testing.T, r *rig) {
			a := r.replica(opt, idempotency.WithMaxReruns(2), waitLong)
			for range 5 {
				r.script(failWith(errCut))
				wantEqual(t, "the reason", idempotency.Reason(a.charge("k").err), idempotency.ReasonOutcomeUnknown)
			}
			r.wantRuns(3)
			wantEqual(t, "needs an operator", a.events.all()[len(a.events.all())-1].NeedsOperator, true)
		})
	}
}
