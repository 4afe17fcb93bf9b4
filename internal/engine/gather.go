package engine

import (
	"sync"
	"time"

	"github.com/idempotency/idempotency/store"
)

// maxHold is the longest that a write waits for others. It covers a look at a cache that
// is a millisecond away.
const maxHold = 2 * time.Millisecond

// gathering is writes that share a round trip, if their store allows: a step's answer, the
// next step's claim and its entry in the index, or the answers of a busy server. Each is a Put
// of its own, with its own result, so nothing but speed depends on their leaving together.
//
// They leave when the last member is ready, or maxHold after the first was.
type gathering struct {
	released chan struct{}

	mu      sync.Mutex
	missing int // members that are not yet ready; 0 once they have been released
	timer   *time.Timer
}

// member is one write's place in a gathering. A nil member waits for nothing.
type member struct {
	gathering *gathering
	ready     bool // under gathering.mu
}

// withCompanion returns m and another member of its gathering. If m is nil or has been
// released, they are the two members of a new one.
func (m *member) withCompanion() (_, companion *member) {
	if m != nil {
		g := m.gathering
		g.mu.Lock()
		defer g.mu.Unlock()
		if g.missing > 0 {
			g.missing++
			return m, &member{gathering: g}
		}
	}
	g := &gathering{released: make(chan struct{}), missing: 2}
	return &member{gathering: g}, &member{gathering: g}
}

// write returns rec as m's write.
func (m *member) write(rec store.Record) store.Record {
	if m != nil {
		rec.Hold = m.hold
	}
	return rec
}

// hold is [store.Record.Hold]. Only its first call counts, so it is also called
// whenever a member may have made no write, lest the others wait for it.
func (m *member) hold() <-chan struct{} {
	if m == nil {
		return nil
	}
	g := m.gathering
	g.mu.Lock()
	defer g.mu.Unlock()
	if m.ready || g.missing == 0 {
		return nil
	}
	m.ready = true
	if g.missing == 1 {
		g.release()
		return nil
	}
	g.missing--
	if g.timer == nil {
		g.timer = time.AfterFunc(maxHold, func() {
			g.mu.Lock()
			defer g.mu.Unlock()
			g.release()
		})
	}
	return g.released
}

// release needs g.mu.
func (g *gathering) release() {
	if g.missing > 0 {
		g.missing = 0
		close(g.released)
	}
	if g.timer != nil {
		g.timer.Stop()
	}
}

// heldSaves is saves that nobody waits for yet, and that wait for a further write.
type heldSaves struct {
	mu   sync.Mutex
	next *member // the place of that write
}

// add returns the place of one more save.
func (h *heldSaves) add() (place *member) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.next, place = h.next.withCompanion()
	return place
}

// take returns the place of the write that they wait for, or nil if there are none.
func (h *heldSaves) take() (next *member) {
	h.mu.Lock()
	defer h.mu.Unlock()
	next, h.next = h.next, nil
	return next
}
