package scenario_test

import (
	"context"
	"flag"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"pgregory.net/rapid"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
)

// The property is seeded; -rapid.seed and -rapid.checks explore further.
func init() {
	rig.Must(0, flag.Set("rapid.seed", "1"))
	rig.Must(0, flag.Set("rapid.nofailfile", "true"))
}

// within is a handler whose one step, which has WithRerun, runs inner.
func within(inner rig.Action) rig.Action {
	return func(ctx context.Context, resp *testpb.Response) error {
		_, err := idempotency.Step(ctx, "outer", func(ctx context.Context) (bool, error) { return true, inner(ctx, resp) }, idempotency.WithRerun())
		return err
	}
}

func TestARenamedStepDoesNotRunAgain(t *testing.T) {
	for name, wrap := range map[string]func(rig.Action) rig.Action{"outermost": func(a rig.Action) rig.Action { return a }, "nested": within} {
		leaveCharged := func(t *testing.T, r *rig.Service) (e *rig.Effects, old, deployed *rig.Replica) {
			e, old, deployed = &rig.Effects{}, r.Replica(idempotency.WithRerun()), r.Deploy(idempotency.WithRerun())
			r.Script(wrap(then(e.Steps("reserve", "charge"), breaking)))
			old.Charge("k")
			for range 2 {
				r.Script(wrap(e.Steps("reserve", "pay", "ship")))
				got := deployed.Charge("k")
				rig.WantEqual(t, "reason", idempotency.Reason(got.Err), idempotency.ReasonOutcomeUnknown)
				rig.WantText(t, got.Err, `charge", which an earlier run has taken`, "as by a rollback")
			}
			e.Want(t, "reserve", "charge")
			return e, old, deployed
		}
		rig.SimulateCase(t, name+", and the old build can finish the call", func(t *testing.T, r *rig.Service) {
			e, old, _ := leaveCharged(t, r)
			r.Script(wrap(e.Steps("reserve", "charge", "ship")))
			old.Charge("k").WantFresh(4)
			e.Want(t, "reserve", "charge", "ship")
		})
		rig.SimulateCase(t, name+", until an operator releases the call", func(t *testing.T, r *rig.Service) {
			e, _, deployed := leaveCharged(t, r)
			release(deployed)
			r.Script(wrap(e.Steps("reserve", "pay", "ship")))
			deployed.Charge("k").WantFresh(4)
			e.Want(t, "reserve", "charge", "pay", "ship")
		})
	}
	rig.SimulateCase(t, "in a call that servers resume, which a rollback finishes", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		old := r.Replica(resuming(r)...)
		r.Script(then(e.Steps("charge"), breaking), e.Steps("pay"), e.Steps("charge", "ship"))
		old.Charge("k")
		rig.Must(0, old.Guard.Close(t.Context()))
		deployed := r.Deploy(resuming(r)...)
		time.Sleep(time.Hour)
		rig.WantEqual(t, "reports", countEvents(idempotency.GaveUp, deployed), 1)
		r.WantRuns(2)
		rolledBack := r.Replica(resuming(r)...)
		time.Sleep(time.Minute)
		rolledBack.Charge("k").WantReplay(3)
		e.Want(t, "charge", "ship")
	})
	rig.SimulateCase(t, "nor do two new builds keep trying", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		old := r.Replica(resuming(r)...)
		r.Script(then(e.Steps("charge"), breaking))
		r.Script(slices.Repeat([]rig.Action{e.Steps("pay")}, 100)...)
		old.Charge("k")
		rig.Must(0, old.Guard.Close(t.Context()))
		r.Deploy(resuming(r)...)
		deployed := r.Deploy(resuming(r)...)
		time.Sleep(time.Hour)
		rig.WantEqual(t, "given up", deployed.Inspect("k", idempotency.StateUnknown).GaveUp, true)
		r.WantRuns(3)
		e.Want(t, "charge")
	})
	rig.SimulateCase(t, "and a crash while it waits leaves no step in doubt", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		old, deployed := r.Replica(idempotency.WithRerun()), r.Deploy(idempotency.WithRerun())
		r.Script(then(e.Steps("charge"), breaking), e.Steps("pay"), e.Steps("charge", "ship"))
		old.Charge("k")
		crashed := rig.InBackground(func() rig.Result { return deployed.Charge("k") })
		time.Sleep(rig.DefaultLease / 2)
		deployed.Store.Cut()
		time.Sleep(2 * rig.DefaultLease)
		old.Charge("k").WantFresh(3)
		deployed.Store.Restore()
		<-crashed
		e.Want(t, "charge", "ship")
	})
	rig.SimulateCase(t, "even if its own claim could not be given back", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		r.Script(then(repeatable(&e, "charge"), breaking), repeatable(&e, "pay"), repeatable(&e, "pay"))
		r.Replica(idempotency.WithRerun()).Charge("k")
		deployed := r.Deploy(idempotency.WithRerun())
		deployed.Store.Inject(func(ctx context.Context, next store.Record, send rig.Send) (store.Record, error) {
			if next.State == store.Released {
				return rig.DropRequest(ctx, next, send)
			}
			return send(ctx)
		})
		deployed.Charge("k")
		time.Sleep(2 * rig.DefaultLease)
		rig.WantEqual(t, "the steps", rig.StepStates(deployed.Inspect("k", idempotency.StateUnknown)), []string{"charge done", "pay unknown"})
		rig.WantText(t, deployed.Charge("k").Err, `did not reach step "charge"`)
		e.Want(t, "charge")
		deployed.Store.Restore()
	})
	rig.SimulateCase(t, "after an operator has released a call that has no option", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		r.Script(then(e.Steps("charge"), breaking), e.Steps("pay"))
		r.Replica().Charge("k")
		deployed := r.Deploy()
		release(deployed)
		rig.WantText(t, deployed.Charge("k").Err, `did not reach step "charge"`)
		e.Want(t, "charge")
	})
}

func TestAReleaseAllowsOnlyTheOmissionsThatWereShown(t *testing.T) {
	releaseFor := func(t *testing.T, r *rig.Service) (*rig.Effects, *rig.Replica) {
		e, deployed := &rig.Effects{}, r.Deploy(idempotency.WithRerun())
		r.Script(then(e.Steps("reserve", "hold"), breaking), e.Steps("ship"))
		r.Replica(idempotency.WithRerun()).Charge("k")
		rig.WantText(t, deployed.Charge("k").Err, `step "reserve" and step "hold"`)
		release(deployed)
		return e, deployed
	}
	rig.SimulateCase(t, "not those of another build", func(t *testing.T, r *rig.Service) {
		e, _ := releaseFor(t, r)
		r.Script(e.Steps("book", "hold"))
		rig.WantText(t, r.Deploy(idempotency.WithRerun()).Charge("k").Err, `did not reach step "reserve"`)
		e.Want(t, "reserve", "hold")
	})
	rig.SimulateCase(t, "not a step that is taken later", func(t *testing.T, r *rig.Service) {
		e, deployed := releaseFor(t, r)
		r.Script(then(e.Steps("reserve", "hold", "charge"), breaking), e.Steps("pay"))
		r.Replica(idempotency.WithRerun()).Charge("k")
		rig.WantText(t, deployed.Charge("k").Err, `did not reach step "charge", which`)
		e.Want(t, "reserve", "hold", "charge")
	})
}

func TestAStepThatIsMovedOutOfAnUnfinishedOneDoesNotRunAgain(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		r.Script(within(then(e.Steps("tax", "charge"), breaking)), then(within(e.Steps("tax")), e.Steps("charge")))
		r.Replica(idempotency.WithRerun()).Charge("k")
		rig.WantText(t, r.Deploy(idempotency.WithRerun()).Charge("k").Err, `did not reach step "outer/charge"`)
		e.Want(t, "tax", "charge")
	})
}

func TestAfterADeployAStepWaitsForAnotherGoroutineToCatchUp(t *testing.T) {
	// The step ship is ready at once, and other begins a little later.
	shipBeside := func(e *rig.Effects, other rig.Action) rig.Action {
		return func(ctx context.Context, resp *testpb.Response) error {
			var group errgroup.Group
			group.Go(func() error { return e.Steps("ship")(ctx, &testpb.Response{}) })
			group.Go(func() error {
				time.Sleep(rig.DefaultLease / 2)
				return other(ctx, resp)
			})
			return group.Wait()
		}
	}
	rig.SimulateCase(t, "and then runs", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		r.Script(then(e.Steps("charge"), breaking), shipBeside(&e, e.Steps("charge")))
		r.Replica(idempotency.WithRerun()).Charge("k")
		r.Deploy(idempotency.WithRerun()).Charge("k").WantFresh(2)
		e.Want(t, "charge", "ship")
	})
	rig.SimulateCase(t, "and needs no operator if the store holds that one up", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		old := r.Replica(resuming(r)...)
		r.Script(then(e.Steps("reserve", "charge"), breaking))
		old.Charge("k")
		rig.Must(0, old.Guard.Close(t.Context()))
		deployed := r.Deploy(resuming(r)...)
		r.Script(shipBeside(&e, func(ctx context.Context, resp *testpb.Response) error {
			deployed.Store.Cut()
			defer deployed.Store.Restore()
			return e.Steps("reserve", "charge")(ctx, resp)
		}), shipBeside(&e, e.Steps("reserve", "charge")))
		time.Sleep(time.Hour)
		deployed.Charge("k").WantReplay(3)
		e.Want(t, "reserve", "charge", "ship")
	})
}

func TestAnAnswerSurvivesAStoreThatFailsWhileAnotherBuildsStepsAreLookedUp(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		old, deployed := r.Replica(idempotency.WithRerun()), r.Deploy(idempotency.WithRerun())
		for _, key := range []string{"a", "b"} { // so that the index of k lists a step that never begins
			r.Script(new(rig.Effects).Steps("charge", "ship"))
			old.Charge(key)
		}
		r.Script(then(e.Steps("charge"), breaking), e.Steps("charge"))
		old.Charge("k")

		var emptyReads atomic.Int32 // The first finds the end of the index, and the others look for that step.
		deployed.Store.Inject(func(ctx context.Context, next store.Record, send rig.Send) (store.Record, error) {
			found, err := send(ctx)
			if next.State == store.Absent && found.State == store.Absent && emptyReads.Add(1) > 1 {
				return rig.DropRequest(ctx, next, send)
			}
			return found, err
		})
		time.AfterFunc(rig.DefaultLease/2, deployed.Store.Restore)
		deployed.Charge("k").WantFresh(4)
		rig.WantEqual(t, "a read has failed", emptyReads.Load() > 1, true)
		e.Want(t, "charge")
	})
}

func TestARollbackUndoesACallThatServersHaveGivenUpOn(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		old := r.Replica(resuming(r)...)
		r.Script(charging(&e, refunds, breaking))
		r.Script(slices.Repeat([]rig.Action{then(e.Steps("charge"), declining)}, 5)...) // with no undo
		r.Script(charging(&e, refunds, declining))
		old.Charge("k")
		rig.Must(0, old.Guard.Close(t.Context()))
		deployed := r.Deploy(resuming(r)...)
		time.Sleep(time.Hour)
		r.WantRuns(5)

		r.Deploy(resuming(r)...) // Another build that lacks the undo gets one try.
		time.Sleep(time.Hour)
		rig.WantEqual(t, "given up", deployed.Inspect("k", idempotency.StateUnknown).GaveUp, true)
		r.WantRuns(6)

		r.Replica(resuming(r)...)
		time.Sleep(time.Minute)
		deployed.Charge("k").WantCode(codes.FailedPrecondition).WantReplayed(true)
		e.Want(t, "charge", "refund")
	})
}

func TestARollbackFinishesACallWhoseResultTheNewBuildCannotRead(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		retyped := func(ctx context.Context, _ *testpb.Response) error {
			_, err := idempotency.Step(ctx, "charge", func(context.Context) (int, error) { e.Add("charge"); return 1, nil })
			return err
		}
		old := r.Replica(resuming(r)...)
		r.Script(then(e.Steps("charge"), breaking), retyped, e.Steps("charge", "ship"))
		old.Charge("k")
		rig.Must(0, old.Guard.Close(t.Context()))
		deployed := r.Deploy(resuming(r)...)
		time.Sleep(time.Hour)
		wantListed(t, deployed, "k  doubt", "k charge%fix1 unreadable")
		r.WantRuns(2)

		r.Replica(resuming(r)...)
		time.Sleep(time.Minute)
		deployed.Charge("k").WantReplay(3)
		e.Want(t, "charge", "ship")
		rig.WantEqual(t, "the steps", rig.StepStates(deployed.Inspect("k", idempotency.StateDone)), []string{"charge done", "ship done"})
		wantListed(t, deployed)
		time.Sleep(2 * rig.DefaultTTL) // The key that stood in for the step outlasts the answer.
		wantListed(t, deployed)
	})
}

// Two builds take turns at one call, and each run breaks somewhere. The second build may have renamed any step.
func TestNoEffectRepeatsWhateverADeployRenames(t *testing.T) {
	rapid.Check(t, func(rt *rapid.T) {
		renamed := rapid.SliceOfN(rapid.Bool(), 1, 4).Draw(rt, "renamed")
		builds := rapid.SliceOfN(rapid.IntRange(0, 1), 2, 5).Draw(rt, "builds")
		reaches := rapid.SliceOfN(rapid.IntRange(0, len(renamed)), len(builds), len(builds)).Draw(rt, "reaches")
		predicted := rapid.Bool().Draw(rt, "predicted")
		var names [2][]string
		for i, isRenamed := range renamed {
			names[0] = append(names[0], fmt.Sprint(i))
			names[1] = append(names[1], fmt.Sprint(i, map[bool]string{true: "!"}[isRenamed]))
		}
		var e rig.Effects
		var last rig.Result
		rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
			replicas := [2]*rig.Replica{r.Replica(idempotency.WithRerun()), r.Deploy(idempotency.WithRerun())}
			for i := 0; predicted && i < 4; i++ {
				r.Script(new(rig.Effects).Steps(names[i%2]...))
				replicas[i%2].Charge(fmt.Sprint("warm-up ", i))
			}
			for i, build := range builds {
				r.Script(then(e.Steps(names[build][:reaches[i]]...), breaking))
				replicas[build].Charge("k")
			}
			r.Script(e.Steps(names[1]...))
			last = replicas[1].Charge("k")
		})
		effects := strings.Fields(strings.ReplaceAll(strings.Join(e.All(), " "), "!", ""))
		if !slices.Equal(effects, names[0][:min(len(effects), len(renamed))]) {
			rt.Fatalf("the steps that ran are %q", e.All())
		}
		if fits := slices.Equal(e.All(), names[1][:len(effects)]); fits != (last.Err == nil) {
			rt.Fatalf("after the steps %q, the last run ended with %v", e.All(), last.Err)
		}
	})
}
