package storetest

import (
	"errors"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/idempotency/idempotency/store"
)

const racers = 16

// concurrently calls fn n times at once, and ends the test if any call fails.
func concurrently(t *testing.T, n int, fn func(i int) error) {
	t.Helper()
	start, errs := make(chan struct{}), make([]error, n)
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() {
			<-start
			errs[i] = fn(i)
		})
	}
	close(start)
	wg.Wait()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// testOneWinner races writers that all expect the same version. Each write is
// sent twice at once, as when a driver gives up on a copy that is still on its way.
func testOneWinner(t *testing.T, s store.Store) {
	for round := range 24 {
		c := newCell(t, s)
		if first := store.State(round % 3); first != store.Absent {
			c.put(none, record(first, newVersion(), "first"))
		}
		writes := make([]store.Record, racers)
		for i := range writes {
			writes[i] = record(store.Held, newVersion(), strconv.Itoa(i))
			if round%2 == 1 {
				writes[i] = record(writable[i%len(writable)], newVersion(), strconv.Itoa(i))
			}
		}
		results := make([]store.Record, 2*racers)
		concurrently(t, len(results), func(i int) (err error) {
			results[i], err = put(s, c.id, c.want.Version, writes[i/2])
			return err
		})

		final, _ := c.read()
		if i, err := strconv.Atoi(string(final.Data)); err != nil || i < 0 || i >= racers || !same(final, writes[i]) {
			t.Fatalf("the race left %s, which no racer wrote", show(final))
		}
		for _, got := range results {
			if !same(got, final) {
				t.Fatalf("a racer was told %s, but the winner is %s", show(got), show(final))
			}
		}
	}
}

// testNoLostUpdate counts with compare and swap, which loses a step unless it
// is atomic. A store that confirms its writes may fail one that is overwritten
// meanwhile, so here an error only leaves the step in doubt.
func testNoLostUpdate(t *testing.T, s store.Store) {
	const writers, steps = 8, 8
	c := newCell(t, s)
	c.put(none, record(store.Held, newVersion(), ""))
	var doubtful atomic.Int64
	concurrently(t, writers, func(int) error {
		seen := c.want
		for done, tries := 0, 0; done < steps; tries++ {
			next := record(store.Held, newVersion(), string(seen.Data)+"+")
			got, err := put(s, c.id, seen.Version, next)
			switch {
			case tries > 100*writers*steps:
				return errors.Join(fmt.Errorf("a writer is still not done after %d tries", tries), err)
			case err != nil:
				doubtful.Add(1)
				continue
			case got.Is(next):
				done++
			}
			seen = got
		}
		return nil
	})
	got, _ := c.read()
	if extra := int64(len(got.Data) - writers*steps); extra < 0 || extra > doubtful.Load() {
		t.Errorf("%d swaps succeeded and %d are in doubt, but the record shows %d", writers*steps, doubtful.Load(), len(got.Data))
	}
}

// testConcurrentKeys finds a store that mixes up calls which share a round trip.
func testConcurrentKeys(t *testing.T, s store.Store) {
	concurrently(t, 64, func(i int) error {
		id := store.ID(random())
		claim := record(store.Held, newVersion(), fmt.Sprint("claim ", i))
		answer := record(store.Done, none, fmt.Sprint("answer ", i))
		if i%16 == 0 {
			answer.Data = append(answer.Data, incompressible(100<<10)...)
		}
		for _, step := range []struct {
			old        store.Version
			next, want store.Record
		}{
			{none, claim, claim},
			{none, record(store.Held, newVersion(), "duplicate"), claim},
			{newVersion(), record(store.Done, none, "stranger"), claim},
			{claim.Version, answer, answer},
			{none, record(store.Held, newVersion(), "retry"), answer},
		} {
			got, err := put(s, id, step.old, step.next)
			if err != nil {
				return err
			}
			if !same(got, step.want) {
				return fmt.Errorf("Put(%s) gave %s, want %s", show(step.next), show(got), show(step.want))
			}
		}
		return nil
	})
}
