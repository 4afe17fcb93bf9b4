package scenario_test

import (
	"context"
	"crypto/rand"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
)

func TestRetryThatOutrunsAPendingSaveGetsItsAnswer(t *testing.T) {
	for name, opts := range map[string]rig.Options{"default": nil, "rerun": {idempotency.WithRerun()}} {
		rig.SimulateCase(t, name, func(_ *testing.T, r *rig.Service) {
			a := r.Replica(opts...)
			call := a.Begin("k")
			a.Store.Cut()
			call.Finish(nil).WantFresh(1)
			time.Sleep(2 * rig.DefaultLease)
			a.Charge("k").WantReplay(1)
			a.Store.Restore()
			a.Charge("k").WantReplay(1)
			r.WantRuns(1)
		})
	}
}

func TestAnswerThatTheStoreNeverTakesIsLost(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a, b := r.Pair()
		a.Store.Inject(func(ctx context.Context, next store.Record, send rig.Send) (store.Record, error) {
			if len(next.Data) > 100<<10 {
				return store.Record{}, rig.ErrStoreCut
			}
			return send(ctx)
		})
		r.Script(func(_ context.Context, resp *testpb.Response) error {
			resp.Payload = make([]byte, 200<<10)
			_, err := rand.Read(resp.Payload)
			return err
		})
		a.Charge("k").WantFresh(1)
		time.Sleep(2 * rig.DefaultLease)
		b.Inspect("k", idempotency.StateRunning)
		time.Sleep(2 * rig.DefaultLease)
		rig.WantEqual(t, "pending saves", a.Guard.Stats().PendingSaves, 0)
		b.Charge("k").WantRefusal(idempotency.ReasonResultLost)
		r.WantRuns(1)
	})
}

func TestLateUndoOfATakeoverLeavesAnOperatorsRelease(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a, b := r.Pair(idempotency.WithRerun())
		r.Script(rig.FailWith(idempotency.OutcomeUnknown(nil)))
		a.Charge("k")
		time.Sleep(3 * rig.DefaultLease)
		b.Store.Inject(func(ctx context.Context, _ store.Record, send rig.Send) (store.Record, error) {
			b.Store.Cut() // the first look works, and the takeover does not arrive
			return send(ctx)
		})
		b.Charge("k").WantRefusal(idempotency.ReasonStoreUnavailable)
		entry := a.Inspect("k", idempotency.StateUnknown)
		rig.WantEqual(t, "Settle", a.Guard.Settle(t.Context(), entry, idempotency.NothingHappened()), nil)
		b.Store.Restore()
		b.AwaitSaves()
		a.Inspect("k", idempotency.StateAbsent)
		r.WantRuns(1)
	})
}

func TestTimeBehindADuplicateCountsTowardsTheStoreTimeout(t *testing.T) {
	rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
		a := r.Replica()
		a.Store.Inject(rig.NeverAnswer)
		hurried := rig.InBackground(func() rig.Result { return a.ChargeWithin(rig.DefaultStoreTimeout/2, "k") })
		time.Sleep(time.Millisecond)
		a.Charge("k").WantRefusal(idempotency.ReasonStoreUnavailable).WantTook(rig.DefaultStoreTimeout)
		<-hurried
		a.Store.Restore()
		r.WantRuns(0)
	})
}
