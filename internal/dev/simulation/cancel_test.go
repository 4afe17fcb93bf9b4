package simulation

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/idempotency/idempotency"
)

const cancelledOrRuns invariant = "a key is cancelled or runs, never both"

// race is a scenario whose key is cancelled through one of its servers.
type race struct {
	scenario
	server int
	// The first call and the first Cancel come after these times. Cancel is repeated after an error.
	callAfter, cancelAfter time.Duration
}

func (r race) GoString() string {
	return fmt.Sprintf("cancel on server %d after %v, and begin after %v:%#v", r.server, r.cancelAfter, r.callAfter, r.scenario)
}

var races = rapid.Custom(func(t *rapid.T) race {
	// An HTTP request's key belongs to its route, which the guard learns only from a request.
	s := scenarios.Filter(func(s scenario) bool { return s.transport.name != "HTTP" }).Draw(t, "")
	// A loss may take the cancellation too.
	s.events = slices.DeleteFunc(s.events, func(e timedEvent) bool { _, ok := e.event.(loss); return ok })
	g := &generator{}
	return race{s, g.server(t), oneOf(t, 0, tick/2, tick, 3*tick), oneOf(t, 0, tick/2, g.moment(t), g.pause(t))}
})

func playRace(t *testing.T, r race, f flaws) (found *violation) {
	synctest.Test(t, func(*testing.T) {
		w := newWorld(r.scenario, f, true)
		var cancelled atomic.Bool
		w.running.Go(func() {
			time.Sleep(r.cancelAfter)
			for range 3 {
				e, err := w.server(r.server).guard.Cancel(context.Background(), scope, w.transport.method, key, idempotency.WithFirstSent(w.began))
				w.logf("Cancel gives %t, %v", e.Cancelled(), err)
				if err == nil {
					cancelled.Store(e.Cancelled())
					return
				}
				time.Sleep(2 * lease)
			}
		})
		time.Sleep(r.callAfter)
		w.playEvents(func() {})
		w.call(call{server: 1})
		w.awaitQuiet()
		w.close()

		// As in checkInSight, the guard knows nothing of a repeatable effect outside the steps.
		effects := w.bank.find(func(e effect) bool { return !e.repeatable || e.by.outer != nil && !e.by.stopped.Load() })
		if cancelled.Load() && len(effects) > 0 {
			found = violated(cancelledOrRuns, "the key was cancelled, and %s has happened", effects[0].receipt)
			found.log = w.log
		}
	})
	return found
}

func TestGeneratedCancellations(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(r *rapid.T) {
		if found := playRace(t, races.Draw(r, "race"), flaws{}); found != nil {
			r.Fatal(found)
		}
	})
}

func TestSimulationFindsACancelledKeyThatRuns(t *testing.T) {
	for seed := range 5000 {
		if found := playRace(t, races.Example(seed), flaws{txSurvivesFailure: true}); found != nil {
			t.Logf("race %d: %s", seed, found.detail)
			return
		}
	}
	t.Error("no cancelled key had an effect")
}
