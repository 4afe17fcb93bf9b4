package memstore

import (
	"maps"

	"github.com/idempotency/idempotency/store"
)

// table is a map split by the first byte of the ID, which gives a scan a
// position to resume from and keeps each rebuild short.
type table [256]struct {
	cells map[store.ID]*cell
	peak  int
}

func (t *table) get(id store.ID) *cell { return t[id[0]].cells[id] }

func (t *table) add(c *cell) {
	b := &t[c.id[0]]
	if b.cells == nil {
		b.cells = map[store.ID]*cell{}
	}
	b.cells[c.id] = c
	b.peak = max(b.peak, len(b.cells))
}

func (t *table) remove(id store.ID) {
	b := &t[id[0]]
	delete(b.cells, id)
	// A Go map never shrinks, and its clone is as large.
	if len(b.cells) < b.peak/4 {
		b.cells, b.peak = maps.Collect(maps.All(b.cells)), len(b.cells)
	}
}
