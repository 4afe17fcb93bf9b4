package scenario_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

func TestShutdown(t *testing.T) {
	untilCancelled := func(end func(error) error) rig.Action {
		return func(ctx context.Context, _ *testpb.Response) error { <-ctx.Done(); return end(ctx.Err()) }
	}
	rig.SimulateCase(t, "saves how stalled handlers end", func(t *testing.T, r *rig.Service) {
		a, b := r.Pair()
		rig.WantEqual(t, "Ready", a.Guard.Ready(t.Context()), nil)
		slow, notSent, sent := a.Begin("slow"), a.Begin("not sent"), a.Begin("sent")
		notSent.Next <- untilCancelled(idempotency.NotExecuted)
		sent.Next <- untilCancelled(func(err error) error { return err })
		start := time.Now()
		signalled, signal := context.WithCancel(t.Context())
		signal()
		done := rig.InBackground(func() error { return a.Guard.Shutdown(signalled, a.Server) })

		time.Sleep(19 * time.Second)
		rig.WantText(t, a.Guard.Ready(t.Context()), "closed")
		rig.WantEqual(t, "a handler's context", slow.Ctx.Err(), nil)
		slow.Finish(nil).WantFresh(1)

		rig.WantEqual(t, "Shutdown", <-done, nil)
		rig.WantEqual(t, "its time", time.Since(start).Truncate(time.Second), 20*time.Second)
		rig.WantText(t, context.Cause(sent.Ctx), "shutting down")
		(<-sent.Result).WantRefusal(idempotency.ReasonOutcomeUnknown)
		b.Charge("slow").WantReplay(1)
		b.Charge("not sent").WantFresh(4).WantTook(0)
		rig.WantEqual(t, "the cause", b.Inspect("sent", idempotency.StateUnknown).Cause, idempotency.CauseCancelled)
	})
	for name, keys := range map[string][]string{"1 handlers running": {"k"}, "calls with no key were cut off": nil} {
		rig.SimulateCase(t, "ends with "+name, func(t *testing.T, r *rig.Service) {
			a := r.Replica()
			deaf, start := r.Hold(func() rig.Result { return a.Charge(keys...) }), time.Now()
			rig.WantText(t, a.Guard.Shutdown(context.Background(), a.Server), name)
			rig.WantEqual(t, "its time", time.Since(start), 25*time.Second)
			(<-deaf.Result).WantCode(codes.Unavailable)
		})
	}
	rig.SimulateCase(t, "starts no handler for a duplicate that was waiting", func(t *testing.T, r *rig.Service) {
		a, b := r.Pair()
		first := b.Begin("k")
		waiter := rig.InBackground(func() rig.Result { return a.Charge("k") })
		a.AwaitWaiters(1)
		done := rig.InBackground(func() error { return a.Guard.Shutdown(rig.WithTimeout(t, time.Minute), a.Server) })
		synctest.Wait()
		first.Finish(rig.ErrNotTried)
		(<-waiter).WantRefusal(idempotency.ReasonStoreUnavailable)
		rig.WantEqual(t, "Shutdown", <-done, nil)
		r.WantRuns(1)
	})
}

func TestReadyNeedsTheStore(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a := r.Replica()
		a.Store.Cut()
		rig.WantEqual(t, "is the store's error", errors.Is(a.Guard.Ready(t.Context()), rig.ErrStoreCut), true)
		a.Store.Restore()
		rig.WantEqual(t, "Ready", a.Guard.Ready(t.Context()), nil)
	})
}
