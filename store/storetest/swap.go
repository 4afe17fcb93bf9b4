package storetest

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/store"
)

// testSwap writes each state over each state, with each kind of old version.
func testSwap(t *testing.T, s store.Store) {
	// A revision this large is rounded by a store that takes it for a float.
	v := store.Version{Owner: random(), Rev: math.MaxUint64 - 1}
	nearOwner := v
	nearOwner.Owner[15] ^= 1
	olds := []store.Version{none, v, after(v), nearOwner, {Owner: v.Owner}, {Rev: v.Rev}}

	lapsed := record(store.Held, v, "first")
	lapsed.Lease = -time.Minute
	firsts := []store.Record{{}, lapsed}
	for _, state := range writable {
		firsts = append(firsts, record(state, v, "first"))
	}
	for _, first := range firsts {
		for _, state := range writable {
			for _, old := range olds {
				c := newCell(t, s)
				if first.State == store.Absent {
					c.get()
				} else {
					c.put(none, first)
				}
				next := record(state, newVersion(), "second")
				next.TTL *= 2
				c.put(old, next)
			}
		}
	}
}

// testRepeats sends each step of a key's life twice, as a driver's retry does.
func testRepeats(t *testing.T, s store.Store) {
	c, old := newCell(t, s), none
	first, second := store.Version{Owner: random()}, newVersion()
	for _, next := range []store.Record{
		record(store.Held, first, "claim"),
		record(store.Held, after(first), "renewal"),
		record(store.Released, after(after(first)), ""),
		record(store.Held, second, "second claim"),
		record(store.Done, none, "answer"),
	} {
		c.put(old, next)
		c.put(old, next)
		old = next.Version
	}
}

func testLateArrivals(t *testing.T, s store.Store) {
	v := newVersion()
	claim, renewal := record(store.Held, v, "claim"), record(store.Held, after(v), "renewal")
	release := record(store.Released, after(after(v)), "")

	t.Run("claim after its release", func(t *testing.T) {
		c := newCell(t, s)
		c.put(v, release)
		c.put(none, claim)
		c.put(release.Version, record(store.Held, newVersion(), "retry"))
		c.put(v, release)
	})
	t.Run("renewal after the answer", func(t *testing.T) {
		c := newCell(t, s)
		c.put(none, claim)
		c.put(v, record(store.Done, none, "answer"))
		c.put(v, renewal)
		c.put(v, release)
		c.put(none, claim)
	})
	t.Run("answer after a takeover", func(t *testing.T) {
		c := newCell(t, s)
		c.put(none, claim)
		c.put(v, record(store.Held, newVersion(), "takeover"))
		c.put(v, record(store.Done, none, "stale answer"))
		c.put(v, renewal)
	})
}

// testSimilarIDs finds a store that shortens IDs, or treats them as text.
func testSimilarIDs(t *testing.T, s store.Store) {
	var cells []*cell
	base := random()
	for _, at := range []int{0, 7, 15} {
		base[at] = 1
	}
	for _, at := range []int{0, 7, 15} {
		for _, b := range []byte{0, 'a', 'A', 0xfe, 0xff} {
			c := newCell(t, s)
			c.id = base
			c.id[at] = b
			c.put(none, record(store.Held, newVersion(), "claim"))
			cells = append(cells, c)
		}
	}
	for _, c := range cells {
		c.get()
	}
}

func testData(t *testing.T, s store.Store) {
	everyByte := make([]byte, 256)
	for i := range everyByte {
		everyByte[i] = byte(i)
	}
	for _, test := range []struct {
		name string
		data []byte
	}{
		{"nil", nil},
		{"empty", []byte{}},
		{"zero byte", []byte{0}},
		{"every byte", everyByte},
		{"just under 64 KiB", incompressible(batch.Large - 1)},
		{"64 KiB", incompressible(batch.Large)},
		{"just over 64 KiB", incompressible(batch.Large + 1)},
	} {
		t.Run(test.name, func(t *testing.T) {
			for _, state := range writable {
				checkData(t, s, state, test.data)
			}
		})
	}
	t.Run("4 MiB", func(t *testing.T) { checkData(t, s, store.Done, incompressible(4<<20)) })
}

func checkData(t *testing.T, s store.Store, state store.State, data []byte) {
	t.Helper()
	created, swapped := newCell(t, s), newCell(t, s)
	claim, next := record(store.Held, newVersion(), "claim"), record(state, newVersion(), "")
	next.Data = data
	created.put(none, next)
	swapped.put(none, claim)
	swapped.put(claim.Version, next)
	kept := swapped.get()
	// Both ways of being refused must bring the data back.
	swapped.put(none, record(store.Held, newVersion(), "duplicate"))
	swapped.put(claim.Version, record(store.Done, none, "stale answer"))

	newCell(t, s).put(none, record(store.Done, none, "something else"))
	if !same(next, swapped.want) || !same(kept, swapped.want) {
		t.Error("the store changed Data that it had been given or had returned")
	}
}

// incompressible returns n random bytes.
func incompressible(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // It never fails.
	return b
}

func testEndedContext(t *testing.T, s store.Store) {
	expired, cancel := context.WithDeadline(t.Context(), time.Now().Add(-time.Second))
	defer cancel()
	absent, held, done := newCell(t, s), newCell(t, s), newCell(t, s)
	held.put(none, record(store.Held, newVersion(), "claim"))
	done.put(none, record(store.Done, none, "answer"))

	for _, c := range []*cell{absent, held, done} {
		if got, err := s.Get(expired, c.id); err == nil {
			t.Errorf("Get after the deadline gave %s and no error", show(got))
		}
		for _, state := range writable {
			got, err := s.Put(expired, c.id, c.want.Version, record(state, newVersion(), "too late"))
			if err == nil || errors.Is(err, store.ErrBusy) {
				t.Errorf("Put after the deadline gave %s, %v", show(got), err)
			}
		}
	}
	if _, err := s.Scan(expired, store.Query{Limit: 10}); err == nil {
		t.Error("Scan after the deadline gave no error")
	}
	for _, c := range []*cell{absent, held, done} {
		c.get()
	}
}
