package storetest

import (
	"testing"
	"time"

	"github.com/idempotency/idempotency/store"
)

// brief is long enough, next to slack, to tell a clock that stands still.
const brief = 4 * slack

func testLease(t *testing.T, s store.Store) {
	for _, lease := range []time.Duration{-72 * time.Hour, -time.Millisecond, 0, time.Millisecond, longTTL} {
		r := record(store.Held, newVersion(), "claim")
		r.Lease = lease
		newCell(t, s).put(none, r)
	}

	c, claim := newCell(t, s), record(store.Held, newVersion(), "claim")
	claim.Lease = slack
	c.put(none, claim)
	time.Sleep(brief)
	// A lapse frees nothing, and neither a rival nor a repeat starts the clock again.
	c.put(none, record(store.Held, newVersion(), "rival"))
	c.put(none, claim)
	if got := c.get(); got.Lease >= 0 {
		t.Errorf("a lease of %v reads as %v after %v", claim.Lease, got.Lease, brief)
	}
	c.put(claim.Version, record(store.Held, after(claim.Version), "late renewal"))
}

func testExpiry(t *testing.T, s store.Store) {
	extended, first := newCell(t, s), briefRecord(store.Held, brief)
	extended.putBrief(none, first)
	extended.put(first.Version, record(store.Held, after(first.Version), "renewal"))

	var cells []*cell
	for _, ttl := range []time.Duration{time.Millisecond, brief} {
		for _, state := range writable {
			created, shortened := newCell(t, s), newCell(t, s)
			created.putBrief(none, briefRecord(state, ttl))
			shortened.put(none, record(store.Held, newVersion(), "claim"))
			shortened.putBrief(shortened.want.Version, briefRecord(state, ttl))
			cells = append(cells, created, shortened)
		}
	}
	for _, c := range cells {
		c.awaitExpiry()
		c.put(none, record(store.Held, newVersion(), "new life"))
		c.put(c.want.Version, record(store.Done, none, "new answer"))
	}
	extended.get()
}

// testUnseenExpiry has a Put be the first to meet an expired record.
func testUnseenExpiry(t *testing.T, s store.Store) {
	olds := map[*cell]store.Version{}
	for _, old := range []store.Version{none, newVersion()} {
		for _, state := range writable {
			c := newCell(t, s)
			c.putBrief(none, briefRecord(state, time.Millisecond))
			olds[c] = old
		}
	}
	time.Sleep(time.Millisecond + slack)
	for c, old := range olds {
		c.want = store.Record{}
		c.put(old, record(store.Held, newVersion(), "new life"))
	}
}

func briefRecord(state store.State, ttl time.Duration) store.Record {
	r := record(state, newVersion(), "brief")
	r.TTL, r.Lease = ttl, min(r.Lease, ttl)
	return r
}
