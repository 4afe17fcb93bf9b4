package idempotency_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

func TestShutdown(t *testing.T) {
	untilCancelled := func(end func(error) error) step {
		return func(ctx context.Context, _ *testpb.Response) error { <-ctx.Done(); return end(ctx.Err()) }
	}
	simulateCase(t, "saves how stalled handlers end", func(t *testing.T, r *rig) {
		a, b := r.pair()
		wantEqual(t, "Ready", a.guard.Ready(t.Context()), nil)
		slow, notSent, sent := a.begin("slow"), a.begin("not sent"), a.begin("sent")
		notSent.next <- untilCancelled(idempotency.NotExecuted)
		sent.next <- untilCancelled(func(err error) error { return err })
		start := time.Now()
		signalled, signal := context.WithCancel(t.Context())
		signal()
		done := inBackground(func() error { return a.guard.Shutdown(signalled, a.server) })

		time.Sleep(19 * time.Second)
		wantText(t, a.guard.Ready(t.Context()), "closed")
		wantEqual(t, "a handler's context", slow.ctx.Err(), nil)
		slow.finish(nil).wantFresh(1)

		wantEqual(t, "Shutdown", <-done, nil)
		wantEqual(t, "its time", time.Since(start).Truncate(time.Second), 20*time.Second)
		wantText(t, context.Cause(sent.ctx), "shutting down")
		(<-sent.result).wantRefusal(idempotency.ReasonOutcomeUnknown)
		b.charge("slow").wantReplay(1)
		b.charge("not sent").wantFresh(4).wantTook(0)
		wantEqual(t, "the cause", b.inspect("sent", idempotency.StateUnknown).Cause, idempotency.CauseCancelled)
	})
	for name, keys := range map[string][]string{"1 handlers running": {"k"}, "calls with no key were cut off": nil} {
		simulateCase(t, "ends with "+name, func(t *testing.T, r *rig) {
			a := r.replica()
			deaf, start := r.hold(func() result { return a.charge(keys...) }), time.Now()
			wantText(t, a.guard.Shutdown(context.Background(), a.server), name)
			wantEqual(t, "its time", time.Since(start), 25*time.Second)
			(<-deaf.result).wantCode(codes.Unavailable)
		})
	}
	simulateCase(t, "starts no handler for a duplicate that was waiting", func(t *testing.T, r *rig) {
		a, b := r.pair()
		first := b.begin("k")
		waiter := inBackground(func() result { return a.charge("k") })
		a.awaitWaiters(1)
		done := inBackground(func() error { return a.guard.Shutdown(within(t, time.Minute), a.server) })
		synctest.Wait()
		first.finish(errNotTried)
		(<-waiter).wantRefusal(idempotency.ReasonStoreUnavailable)
		wantEqual(t, "Shutdown", <-done, nil)
		r.wantRuns(1)
	})
}

func TestReadyNeedsTheStore(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		a := r.replica()
		a.link.cut()
		wantEqual(t, "is the store's error", errors.Is(a.guard.Ready(t.Context()), errCut), true)
		a.link.heal()
		wantEqual(t, "Ready", a.guard.Ready(t.Context()), nil)
	})
}
