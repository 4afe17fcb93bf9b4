package scenario_test

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/memstore"
)

var encrypted = idempotency.WithEncryption(bytes.Repeat([]byte{1}, 32))

// resuming has servers resume Charge with the service's own handler.
func resuming(r *rig.Service, opts ...idempotency.Option) rig.Options {
	resume := idempotency.WithResume(func(ctx context.Context, scope string, req *testpb.Request) (*testpb.Response, error) {
		if md, _ := metadata.FromIncomingContext(ctx); md != nil || scope != "shared" || req.GetAccount() != "alice" {
			r.T.Errorf("a resumed run has the metadata %v, the scope %q and the request %v", md, scope, req)
		}
		return r.Handle(ctx)
	})
	return rig.Options{encrypted, idempotency.ForMethod(rig.ChargeMethod, append(opts, resume)...)}
}

func countEvents(decision idempotency.Decision, replicas ...*rig.Replica) (n int) {
	for _, p := range replicas {
		for _, e := range p.Events.All() {
			if e.Decision == decision {
				n++
			}
		}
	}
	return n
}

func TestAnotherServerFinishesTheCall(t *testing.T) {
	for name, keys := range map[string][]string{"with a key": {"k"}, "with none": nil} {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			var e rig.Effects
			a, b := r.Pair(resuming(r)...)
			others := []*rig.Replica{r.Replica(encrypted), r.Replica(slices.Concat(resuming(r), rig.Options{idempotency.WithEncryption(make([]byte, 32))})[1:]...)}
			call := r.Hold(func() rig.Result { return a.Charge(keys...) })
			id, _ := idempotency.FromContext(call.Ctx)
			rig.Must(e.Step(call.Ctx, "charge", nil))
			a.AwaitSaves()
			a.Store.Cut()
			rig.WantNoText(t, string(r.Record(id.Key).Data), "alice")

			r.Script(e.Steps("charge", "ship"))
			time.Sleep(2*rig.DefaultLease - time.Second)
			rig.WantEqual(t, "unfinished calls", b.Guard.Stats().Unfinished, 1)
			r.WantRuns(1)
			time.Sleep(rig.DefaultLease)
			e.Want(t, "charge", "ship")
			b.Charge(id.Key).WantReplay(2)
			rig.WantEqual(t, "resumes, here and elsewhere", []int{countEvents(idempotency.Resumed, b), countEvents(idempotency.Resumed, others...)}, []int{1, 0})
			rig.WantEqual(t, "Stats", b.Guard.Stats(), idempotency.Stats{})
		})
	}
}

func TestResumingBacksOffAndIsNotRefusedForGood(t *testing.T) {
	for name, failure := range map[string]rig.Action{
		"breakage": rig.FailWith(rig.ErrStoreCut), "NotExecuted": rig.FailWith(rig.ErrNotTried), "a panic": panicking,
		"no credentials": rig.FailWith(status.Error(codes.Unauthenticated, "who?")),
		"a step with no credentials": func(ctx context.Context, _ *testpb.Response) error {
			_, err := new(rig.Effects).Step(ctx, "ship", status.Error(codes.PermissionDenied, "who?"))
			return err
		},
	} {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			a, _ := r.Pair(resuming(r)...)
			a.LeaveUnknown("k")
			var tries rig.List[time.Time]
			for range 40 {
				r.Script(func(ctx context.Context, resp *testpb.Response) error {
					tries.Add(time.Now())
					return failure(ctx, resp)
				})
			}
			r.Script(new(rig.Effects).Steps("ship"))
			time.Sleep(4 * time.Hour)
			a.Charge("k").WantReplay(42)
			at := tries.All()
			for i := 1; i < len(at); i++ {
				if gap := at[i].Sub(at[i-1]); gap < rig.DefaultLease || gap > 5*time.Minute+rig.DefaultLease {
					t.Errorf("try %d came after %v", i+1, gap)
				}
			}
			if took := at[len(at)-1].Sub(at[0]); took < 30*time.Minute {
				t.Errorf("40 tries took only %v", took)
			}
		})
	}
}

func TestResumingGivesUpOnce(t *testing.T) {
	rig.SimulateCase(t, "at a step, and goes on after the operator", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a, b := r.Pair(resuming(r)...)
		call := a.Begin("k")
		_, err := e.Step(call.Ctx, "charge", rig.ErrStoreCut)
		call.Finish(err)
		r.Script(e.Steps("charge", "ship"))
		time.Sleep(time.Hour)
		entry := a.Inspect("k", idempotency.StateUnknown)
		rig.WantEqual(t, "reports, and the mark", []any{countEvents(idempotency.GaveUp, a, b), entry.GaveUp}, []any{1, true})
		r.WantRuns(1)
		a.WantSettle(entry.Steps[0], idempotency.Succeeded("charged"), nil)
		time.Sleep(rig.DefaultLease)
		b.Charge("k").WantReplay(2)
		e.Want(t, "charge", "ship")
	})
	rig.SimulateCase(t, "at WithMaxReruns, and goes on after a release", func(t *testing.T, r *rig.Service) {
		a, b := r.Pair(resuming(r, idempotency.WithMaxReruns(1))...)
		a.LeaveUnknown("k")
		r.Script(rig.FailWith(rig.ErrStoreCut))
		time.Sleep(time.Hour)
		r.WantRuns(2)
		rig.WantEqual(t, "reports", countEvents(idempotency.GaveUp, a, b), 1)
		a.WantSettle(a.Inspect("k", idempotency.StateUnknown), idempotency.NothingHappened(), nil)
		time.Sleep(time.Minute)
		b.Charge("k").WantReplay(3)
	})
	rig.SimulateCase(t, "at a call that the store has forgotten", func(t *testing.T, r *rig.Service) {
		a := r.Replica(resuming(r)...)
		r.Script(rig.FailWith(rig.ErrNotTried))
		a.ChargeIn(aged(t.Context(), "90000000"))
		time.Sleep(time.Hour)
		r.WantRuns(1)
		rig.WantEqual(t, "reports", countEvents(idempotency.GaveUp, a), 1)
		rig.WantEqual(t, "the age", a.Guard.Stats().OldestUnfinished.Round(time.Hour), 26*time.Hour)
	})
	rig.SimulateCase(t, "when the steps expire", func(t *testing.T, r *rig.Service) {
		a, b := r.Pair(resuming(r, idempotency.WithTTL(time.Minute))...)
		a.LeaveUnknown("k")
		r.Script(slices.Repeat([]rig.Action{rig.FailWith(rig.ErrNotTried)}, 10)...)
		time.Sleep(time.Hour)
		rig.WantEqual(t, "reports", countEvents(idempotency.GaveUp, a, b), 1)
		rig.WantEqual(t, "the age", a.Guard.Stats().OldestUnfinished.Round(time.Minute), time.Hour)
	})
}

func TestBacklogEndsSoonAfterItsDependencyReturns(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		const orders = 500
		var up atomic.Bool
		var shipped, poisonTries atomic.Int64
		work := func(ctx context.Context, _ string, order int) (struct{}, error) {
			return idempotency.Step(ctx, "ship", func(context.Context) (struct{}, error) {
				if order == 0 {
					poisonTries.Add(1)
				}
				if order == 0 || !up.Load() {
					return struct{}{}, rig.ErrStoreCut
				}
				shipped.Add(1)
				return struct{}{}, nil
			}, idempotency.WithRerun())
		}
		g := r.Replica(encrypted, idempotency.ForMethod(ship.Name, idempotency.WithResume(work))).Guard
		for order := range orders + 1 {
			op := idempotency.Operation{Scope: "orders", Name: ship.Name, Key: strconv.Itoa(order), Request: order}
			_, _ = idempotency.Do(t.Context(), g, op, func(ctx context.Context) (struct{}, error) { return work(ctx, "", order) })
		}
		time.Sleep(20 * time.Minute)
		up.Store(true)
		time.Sleep(30 * time.Second)
		rig.WantEqual(t, "shipped and unfinished", []int{int(shipped.Load()), g.Stats().Unfinished}, []int{orders, 1})
		before := poisonTries.Load()
		time.Sleep(time.Hour)
		if tries := poisonTries.Load() - before; tries > 60 {
			t.Errorf("the order that always fails was tried %d times in an hour", tries)
		}
	})
}

func TestWithResumeAndWithUndoAreRefusedWhereTheyCannotWork(t *testing.T) {
	resume := idempotency.WithResume(func(context.Context, string, *testpb.Request) (*testpb.Response, error) { return nil, nil })
	charge := func(opts ...idempotency.Option) idempotency.Option {
		return idempotency.ForMethod(rig.ChargeMethod, opts...)
	}
	undo := idempotency.WithUndo(func(context.Context, string) error { return nil })
	type payout struct {
		Cents int
		IBAN  string `json:"-"`
	}
	for want, opts := range map[string]rig.Options{
		"only under WithEncryption": {charge(resume)},
		"goes inside a ForMethod":   {encrypted, resume},
		"one unary method":          {encrypted, idempotency.ForMethod("/idempotency.test.Bank/*", resume)},
		"a stream cannot":           {encrypted, idempotency.ForMethod(rig.WatchMethod, resume)},
		"exclude each other":        {encrypted, charge(resume, idempotency.WithSingleTransaction())},
		"not the method's request":  {encrypted, charge(idempotency.WithResume(func(context.Context, string, int) (*testpb.Response, error) { return nil, nil }))},
		"must return":               {encrypted, charge(idempotency.WithResume(func(context.Context, string, *testpb.Request) (int, error) { return 0, nil }))},
		"an option of Step":         {charge(undo)},
		"a request of type scenario_test.payout cannot be stored: field IBAN": {
			encrypted, idempotency.ForMethod("/payouts/send", idempotency.WithResume(func(context.Context, string, payout) (int, error) { return 0, nil })),
		},
	} {
		_, err := idempotency.New(memstore.New(), idempotency.SharedScope, opts...)
		rig.WantText(t, err, want)
	}
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a := r.Replica(resuming(r)...)
		rig.WantText(t, a.Call(rig.ChargeMethod, &testpb.Request{Note: strings.Repeat("x", 65<<10)}, "large").Err, "at most 65536")
		_, err := e.Step(t.Context(), "charge", nil, undo)
		rig.WantText(t, err, "has no key")
		ctx := a.Begin("k").Ctx
		_, err = e.Step(ctx, "charge", nil, idempotency.WithUndo(func(context.Context, int) error { return nil }))
		rig.WantText(t, err, "takes a int")
		_, err = idempotency.Step(ctx, "outer", func(ctx context.Context) (string, error) { return e.Step(ctx, "inner", nil, undo) })
		rig.WantText(t, err, "outermost")
		e.Want(t)
	})
}

// order is a checkout whose steps have undos, and whose last step fails for good.
type order struct {
	rig.Effects
	refundFailures []error
	shipping       error
}

func (o *order) checkout(ctx context.Context, _ *testpb.Response) error {
	for _, name := range []string{"reserve", "charge"} {
		_, err := o.Step(ctx, name, nil, idempotency.WithUndo(func(_ context.Context, result string) (err error) {
			if name == "charge" && len(o.refundFailures) > 0 {
				err, o.refundFailures = o.refundFailures[0], o.refundFailures[1:]
				return err
			}
			o.Add("undo " + result)
			return nil
		}))
		if err != nil {
			return err
		}
	}
	if o.shipping != nil { // outside any step, so that a later run could decide otherwise
		return o.shipping
	}
	_, err := o.Step(ctx, "ship", nil)
	return err
}

func TestUndo(t *testing.T) {
	limited := status.Error(codes.ResourceExhausted, "slow down")
	wholly := []string{"reserve", "charge", "undo charge 2", "undo reserve 1"}
	rig.SimulateCase(t, "runs newest first, before the answer", func(t *testing.T, r *rig.Service) {
		o, a := &order{shipping: rig.ErrDeclined}, r.Replica()
		r.Script(o.checkout)
		first := a.Charge("k").WantCode(codes.FailedPrecondition)
		o.Want(t, wholly...)
		a.Charge("k").WantReplayed(true).WantSameAs(first)
	})
	rig.SimulateCase(t, "is resumed until it succeeds, and the call never goes forward", func(t *testing.T, r *rig.Service) {
		o, a := &order{shipping: rig.ErrDeclined, refundFailures: []error{limited, rig.ErrNotTried}}, r.Replica(resuming(r)...)
		couldShip := func(ctx context.Context, resp *testpb.Response) error { o.shipping = nil; return o.checkout(ctx, resp) }
		r.Script(o.checkout, couldShip, couldShip)
		rig.WantText(t, a.Charge("k").WantCode(codes.Unavailable).Err, "not yet undone", "slow down")
		rig.WantEqual(t, "the recorded error", a.Inspect("k", idempotency.StateUnknown).Undoing.Code(), codes.FailedPrecondition)
		time.Sleep(time.Minute)
		o.Want(t, wholly...)
		rig.WantEqual(t, "the answer", fmt.Sprint(a.Charge("k").WantReplayed(true).Err), rig.ErrDeclined.Error())
	})
	rig.SimulateCase(t, "that is in doubt waits for an operator", func(t *testing.T, r *rig.Service) {
		o, a := &order{shipping: rig.ErrDeclined, refundFailures: []error{rig.ErrStoreCut}}, r.Replica(resuming(r)...)
		r.Script(o.checkout, o.checkout)
		rig.WantEqual(t, "the reason", idempotency.Reason(a.Charge("k").Err), idempotency.ReasonOutcomeUnknown)
		time.Sleep(time.Hour)
		entry := a.Inspect("k", idempotency.StateUnknown)
		rig.WantEqual(t, "the steps", rig.StepStates(entry), []string{"reserve done", "charge done", "charge%undo unknown"})
		rig.WantText(t, a.Guard.Settle(t.Context(), entry.Steps[2], idempotency.Failed(status.Convert(limited))), "only success")
		a.WantSettle(entry.Steps[2], idempotency.NothingHappened(), nil)
		time.Sleep(time.Minute)
		o.Want(t, wholly...)
		a.Charge("k").WantCode(codes.FailedPrecondition)
	})
	rig.SimulateCase(t, "is not skipped by a rerun that fails before its step", func(t *testing.T, r *rig.Service) {
		o, a := &order{shipping: rig.ErrStoreCut}, r.Replica(idempotency.WithRerun())
		r.Script(o.checkout, rig.FailWith(rig.ErrDeclined), o.checkout)
		a.Charge("k")
		rig.WantText(t, a.Charge("k").Err, "did not reach step")
		o.shipping = nil
		a.Charge("k").WantFresh(3)
		o.Want(t, "reserve", "charge", "ship")
	})
	rig.SimulateCase(t, "does not run after a commit", func(t *testing.T, r *rig.Service) {
		o, a := &order{shipping: rig.ErrDeclined}, r.Replica(idempotency.WithRerun())
		call := a.Begin("k")
		err := o.checkout(call.Ctx, nil)
		r.Complete(call, rig.ReceiptOf("run 1")).Commit()
		call.Finish(err).WantFresh(1)
		o.Want(t, "reserve", "charge")
	})
}

func TestResumedUndoHasItsStepsValuesAndADeadline(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		type userKey struct{}
		var e rig.Effects
		var tries atomic.Int32
		refund := idempotency.WithUndo(func(ctx context.Context, _ string) error {
			if tries.Add(1) == 1 {
				<-ctx.Done() // The bank hangs.
			}
			if ctx.Err() == nil {
				e.Add(fmt.Sprint("refund for ", ctx.Value(userKey{})))
			}
			return ctx.Err()
		}, idempotency.WithRerun())
		checkout := func(ctx context.Context, _ *testpb.Response) error {
			ctx, cancel := context.WithTimeout(context.WithValue(ctx, userKey{}, "alice"), time.Second)
			defer cancel()
			_, err := e.Step(ctx, "charge", nil, refund)
			return cmp.Or(err, rig.ErrDeclined)
		}
		a := r.Replica(resuming(r)...)
		a.LeaveUnknown("k")
		r.Script(checkout, checkout)
		time.Sleep(10 * time.Minute)
		e.Want(t, "charge", "refund for alice")
		a.Charge("k").WantCode(codes.FailedPrecondition).WantReplayed(true)
	})
}

func TestResumingDoesNotBackOffWhileItWaitsForAnOperator(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a, reached := r.Replica(resuming(r)...), make(chan struct{})
		r.Script(slices.Repeat([]rig.Action{breaking}, 12)...)
		r.Script(func(ctx context.Context, _ *testpb.Response) error {
			defer close(reached)
			_, err := e.Step(ctx, "charge", rig.ErrStoreCut)
			return err
		})
		r.Script(slices.Repeat([]rig.Action{then(e.Steps("charge"), rig.FailWith(idempotency.NotExecuted(rig.ErrStoreCut)))}, 1000)...)
		a.Charge("k")
		<-reached
		time.Sleep(2*rig.DefaultLease + time.Millisecond) // so that no look coincides with a try
		call := a.Inspect("k", idempotency.StateUnknown)
		rig.WantEqual(t, "given up", call.GaveUp, true)

		a.WantSettle(call.Steps[0], idempotency.Succeeded("settled"), nil)
		time.Sleep(3 * rig.DefaultLease / 4) // Any later, and the next try may have come too.
		r.WantRuns(14)
		time.Sleep(time.Hour)
		if resumes := a.Inspect("k", idempotency.StateUnknown).Resumes; resumes > 50 {
			t.Errorf("%d resumes, so it no longer backs off after later failures", resumes)
		}
		e.Want(t, "charge")
	})
}
