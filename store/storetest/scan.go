package storetest

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/store"
)

func testScan(t *testing.T, s store.Store) {
	const population = 150
	cells := map[store.ID]*cell{}
	for i := range population {
		c, r := newCell(t, s), record(writable[i%len(writable)], newVersion(), fmt.Sprint("record ", i))
		switch i / len(writable) {
		case 0:
			r.Data = nil
		case 1:
			r.Data = incompressible(batch.Large + 1)
		case 2:
			r.Lease = -r.Lease
		}
		c.put(none, r)
		cells[c.id] = c
	}
	for _, state := range writable {
		c := newCell(t, s)
		c.putBrief(none, briefRecord(state, time.Millisecond))
		c.want = store.Record{}
		cells[c.id] = c
	}
	time.Sleep(time.Millisecond + slack)

	for _, q := range []store.Query{{Limit: 10}, {Limit: 10, HeldOnly: true}, {Limit: 1000}} {
		found := map[store.ID]bool{}
		for pages := 0; pages == 0 || q.Cursor != ""; pages++ {
			q.Cursor = scanPage(t, s, q, cells, found)
			if pages < 10 { // Writes must not make a scan skip anything.
				newCell(t, s).put(none, record(store.Held, newVersion(), "newcomer"))
			}
		}
		for id, c := range cells {
			want := c.want.State == store.Held || c.want.State != store.Absent && !q.HeldOnly
			if found[id] != want {
				t.Fatalf("Scan(%+v) lists %s: %t, want %t", q, show(c.want), found[id], want)
			}
		}
	}
}

func testIndexedScan(t *testing.T, s store.Store) {
	indexed := func(state store.State) store.Record {
		r := record(state, newVersion(), "indexed")
		r.Indexed = true
		return r
	}
	cells := map[store.ID]*cell{}
	for i := range 60 {
		c, claim := newCell(t, s), indexed(store.Held)
		c.put(none, claim)
		c.put(claim.Version, indexed(writable[i%len(writable)]))
		cells[c.id] = c
	}
	found, q := map[store.ID]bool{}, store.Query{Limit: 10, HeldOnly: true, Indexed: true}
	for pages := 0; pages == 0 || q.Cursor != ""; pages++ {
		q.Cursor = scanPage(t, s, q, cells, found)
	}
	for id, c := range cells {
		if want := c.want.State == store.Held; found[id] != want {
			t.Fatalf("Scan(%+v) lists %s: %t, want %t", q, show(c.want), found[id], want)
		}
	}
}

// scanPage checks the entries that are among cells, adds them to found, and
// returns the next cursor.
func scanPage(t *testing.T, s store.Store, q store.Query, cells map[store.ID]*cell, found map[store.ID]bool) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), callTimeout)
	defer cancel()
	start := time.Now()
	page, err := s.Scan(ctx, q)
	when := span{start, time.Now()}
	if err != nil {
		t.Fatalf("Scan(%+v): %v", q, err)
	}
	if page.Next != "" && page.Next == q.Cursor {
		t.Fatalf("Scan(%+v) does not advance", q)
	}
	for _, e := range page.Entries {
		c := cells[e.ID]
		if c == nil {
			continue
		}
		found[e.ID] = true
		if e.State != store.Held {
			if len(e.Data) != 0 {
				c.check("Scan", fmt.Errorf("got %s, which should come without its data", show(e.Record)))
			}
			e.Data = c.want.Data
		}
		c.check("Scan", c.compare(e.Record, when))
		if e.Size != len(c.want.Data) {
			c.check("Scan", fmt.Errorf("got size %d, want %d", e.Size, len(c.want.Data)))
		}
	}
	return page.Next
}
