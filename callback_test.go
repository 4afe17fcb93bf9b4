package idempotency_test

import (
	"context"
	"log/slog"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
)

func TestObserverThatPanicsChangesNothing(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		var book logBook
		a := r.replica(idempotency.WithRerun(), idempotency.WithLogger(book.logger()),
			idempotency.WithObserver(func(context.Context, idempotency.Event) { panic("boom") }))
		first := r.replica().begin("k")
		waiter := inBackground(func() result { return a.charge("k") })
		a.awaitWaiters(1)
		r.script(func(context.Context, *testpb.Response) error { a.link.cut(); return nil })
		first.finish(errInDoubt)
		(<-waiter).wantFresh(2)
		a.link.heal()
		a.awaitSaves()
		a.charge("k").wantReplay(2)

		a.wantDecisions(idempotency.TakenOver, idempotency.Waited, idempotency.SaveFailed, idempotency.Executed,
			idempotency.SavedLate, idempotency.Replayed)
		wantEqual(t, "panics logged", strings.Count(book.text(), "an observer panicked"), 6)
		wantEqual(t, "Close", a.guard.Close(t.Context()), nil)
		r.wantRuns(2)
	})
}

type panickingWriter struct{}

func (panickingWriter) Write([]byte) (int, error) { panic("boom") }

func TestLoggerThatPanicsChangesNothing(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		logger := slog.New(slog.NewTextHandler(panickingWriter{}, nil))
		a := r.replica(idempotency.WithLogger(logger), idempotency.WithAuditLog(logger))
		a.link.injectOnce(store.Done, dropRequest)
		a.charge("k").wantFresh(1)
		a.awaitSaves()
		a.charge("k").wantReplay(1)
	})
}

// No recovery can stop a Goexit, which is how a test's t.Fatal leaves.
func TestObserverThatExitsStrandsNoKey(t *testing.T) {
	for _, at := range []idempotency.Decision{idempotency.Waited, idempotency.TakenOver, idempotency.SaveFailed, idempotency.SavedLate} {
		simulateCase(t, string(at), func(t *testing.T, r *rig) {
			b := r.replica(idempotency.WithRerun())
			r.unobserved = true
			a := r.replica(idempotency.WithRerun(), idempotency.WithObserver(func(_ context.Context, e idempotency.Event) {
				if e.Decision == at {
					runtime.Goexit()
				}
			}))
			first := b.begin("k")
			waiter := inBackground(func() result { return a.chargeWithin(time.Second, "k") })
			a.awaitWaiters(1)
			a.link.injectOnce(store.Done, dropRequest)
			first.finish(errInDoubt)
			<-waiter

			wantEqual(t, "Close", a.guard.Close(t.Context()), nil)
			b.charge("k").wantAnswer(2).wantTook(0)
			calls := a.link.calls.Load()
			time.Sleep(time.Hour)
			wantEqual(t, "store calls after Close", a.link.calls.Load(), calls)
			wantEqual(t, "Close again", a.guard.Close(t.Context()), nil)
			r.wantRuns(2)
		})
	}
}

func TestStoreThatPanicsStrandsNoKey(t *testing.T) {
	for state, want := range map[store.State]idempotency.State{store.Held: idempotency.StateAbsent, store.Done: idempotency.StateDone} {
		simulate(t, func(_ *testing.T, r *rig) {
			a := r.replica()
			a.link.injectOnce(state, func(ctx context.Context, _ store.Record, send sender) (store.Record, error) {
				must(send(ctx))
				panic("boom")
			})
			a.charge("k")
			a.awaitSaves()
			a.inspect("k", want)
		})
	}
}
