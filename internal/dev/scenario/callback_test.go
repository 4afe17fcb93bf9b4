package scenario_test

import (
	"context"
	"log/slog"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
)

func TestObserverThatPanicsChangesNothing(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var book logBook
		a := r.Replica(idempotency.WithRerun(), idempotency.WithLogger(book.logger()),
			idempotency.WithObserver(func(context.Context, idempotency.Event) { panic("boom") }))
		first := r.Replica().Begin("k")
		waiter := rig.InBackground(func() rig.Result { return a.Charge("k") })
		a.AwaitWaiters(1)
		r.Script(func(context.Context, *testpb.Response) error { a.Store.Cut(); return nil })
		first.Finish(rig.ErrInDoubt)
		(<-waiter).WantFresh(2)
		a.Store.Restore()
		a.AwaitSaves()
		a.Charge("k").WantReplay(2)

		a.WantDecisions(idempotency.TakenOver, idempotency.Waited, idempotency.SaveFailed, idempotency.Executed,
			idempotency.SavedLate, idempotency.Replayed)
		rig.WantEqual(t, "panics logged", strings.Count(book.text(), "an observer panicked"), 6)
		rig.WantEqual(t, "Close", a.Guard.Close(t.Context()), nil)
		r.WantRuns(2)
	})
}

type panickingWriter struct{}

func (panickingWriter) Write([]byte) (int, error) { panic("boom") }

func TestLoggerThatPanicsChangesNothing(t *testing.T) {
	rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
		logger := slog.New(slog.NewTextHandler(panickingWriter{}, nil))
		a := r.Replica(idempotency.WithLogger(logger), idempotency.WithAuditLog(logger))
		a.Store.InjectOnce(store.Done, rig.DropRequest)
		a.Charge("k").WantFresh(1)
		a.AwaitSaves()
		a.Charge("k").WantReplay(1)
	})
}

// No recovery can stop a Goexit, which is how a test's t.Fatal leaves.
func TestObserverThatExitsStrandsNoKey(t *testing.T) {
	for _, at := range []idempotency.Decision{idempotency.Waited, idempotency.TakenOver, idempotency.SaveFailed, idempotency.SavedLate} {
		rig.SimulateCase(t, string(at), func(t *testing.T, r *rig.Service) {
			b := r.Replica(idempotency.WithRerun())
			r.Unobserved = true
			a := r.Replica(idempotency.WithRerun(), idempotency.WithObserver(func(_ context.Context, e idempotency.Event) {
				if e.Decision == at {
					runtime.Goexit()
				}
			}))
			first := b.Begin("k")
			waiter := rig.InBackground(func() rig.Result { return a.ChargeWithin(time.Second, "k") })
			a.AwaitWaiters(1)
			a.Store.InjectOnce(store.Done, rig.DropRequest)
			first.Finish(rig.ErrInDoubt)
			<-waiter

			rig.WantEqual(t, "Close", a.Guard.Close(t.Context()), nil)
			b.Charge("k").WantAnswer(2).WantTook(0)
			calls := a.Store.Calls.Load()
			time.Sleep(time.Hour)
			rig.WantEqual(t, "store calls after Close", a.Store.Calls.Load(), calls)
			rig.WantEqual(t, "Close again", a.Guard.Close(t.Context()), nil)
			r.WantRuns(2)
		})
	}
}

func TestStoreThatPanicsStrandsNoKey(t *testing.T) {
	for state, want := range map[store.State]idempotency.State{store.Held: idempotency.StateAbsent, store.Done: idempotency.StateDone} {
		rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
			a := r.Replica()
			a.Store.InjectOnce(state, func(ctx context.Context, _ store.Record, send rig.Send) (store.Record, error) {
				rig.Must(send(ctx))
				panic("boom")
			})
			a.Charge("k")
			a.AwaitSaves()
			a.Inspect("k", want)
		})
	}
}
