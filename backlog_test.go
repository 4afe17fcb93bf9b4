package idempotency_test

import (
	"context"
	"crypto/rand"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
)

func TestRetryThatOutrunsAPendingSaveGetsItsAnswer(t *testing.T) {
	for name, opts := range map[string]options{"default": nil, "rerun": {idempotency.WithRerun()}} {
		simulateCase(t, name, func(_ *testing.T, r *rig) {
			a := r.replica(opts...)
			call := a.begin("k")
			a.link.cut()
			call.finish(nil).wantFresh(1)
			time.Sleep(2 * defaultLease)
			a.charge("k").wantReplay(1)
			a.link.heal()
			a.charge("k").wantReplay(1)
			r.wantRuns(1)
		})
	}
}

func TestAnswerThatTheStoreNeverTakesIsLost(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		a, b := r.pair()
		a.link.inject(func(ctx context.Context, next store.Record, send sender) (store.Record, error) {
			if len(next.Data) > 100<<10 {
				return store.Record{}, errCut
			}
			return send(ctx)
		})
		r.script(func(_ context.Context, resp *testpb.Response) error {
			resp.Payload = make([]byte, 200<<10)
			_, err := rand.Read(resp.Payload)
			return err
		})
		a.charge("k").wantFresh(1)
		time.Sleep(2 * defaultLease)
		b.inspect("k", idempotency.StateRunning)
		time.Sleep(2 * defaultLease)
		wantEqual(t, "pending saves", a.guard.Stats().PendingSaves, 0)
		b.charge("k").wantRefusal(idempotency.ReasonResultLost)
		r.wantRuns(1)
	})
}

func TestLateUndoOfATakeoverLeavesAnOperatorsRelease(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		a, b := r.pair(idempotency.WithRerun())
		r.script(failWith(idempotency.OutcomeUnknown(nil)))
		a.charge("k")
		time.Sleep(3 * defaultLease)
		b.link.inject(func(ctx context.Context, _ store.Record, send sender) (store.Record, error) {
			b.link.cut() // the first look works, and the takeover does not arrive
			return send(ctx)
		})
		b.charge("k").wantRefusal(idempotency.ReasonStoreUnavailable)
		entry := a.inspect("k", idempotency.StateUnknown)
		wantEqual(t, "Settle", a.guard.Settle(t.Context(), entry, idempotency.NothingHappened()), nil)
		b.link.heal()
		b.awaitSaves()
		a.inspect("k", idempotency.StateAbsent)
		r.wantRuns(1)
	})
}

func TestTimeBehindADuplicateCountsTowardsTheStoreTimeout(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		a := r.replica()
		a.link.inject(neverAnswer)
		hurried := inBackground(func() result { return a.chargeWithin(defaultStoreTimeout/2, "k") })
		time.Sleep(time.Millisecond)
		a.charge("k").wantRefusal(idempotency.ReasonStoreUnavailable).wantTook(defaultStoreTimeout)
		<-hurried
		a.link.heal()
		r.wantRuns(0)
	})
}
