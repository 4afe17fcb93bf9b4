package memstore

import (
	"container/heap"
	"slices"
	"time"
	"weak"
)

const (
	// sweepPause delays a sweep, so that it drops many records at once.
	sweepPause = 100 * time.Millisecond
	// sweepStep bounds how long a sweep keeps calls waiting.
	sweepStep = 1024
)

// scheduleSweep makes sure that a sweep follows the earliest expiry.
func (s *Store) scheduleSweep(now time.Time) {
	if len(s.byExpiry) == 0 {
		return
	}
	at := s.byExpiry[0].expiry.Add(sweepPause)
	if !s.sweepAt.IsZero() && !at.Before(s.sweepAt) {
		return
	}
	s.sweepAt = at
	if s.sweeper != nil {
		s.sweeper.Reset(at.Sub(now))
		return
	}
	// The timer must not keep a store alive that nobody else uses.
	ref := weak.Make(s)
	s.sweeper = time.AfterFunc(at.Sub(now), func() {
		for s := ref.Value(); s != nil && s.sweep(); {
		}
	})
}

// sweep drops some expired records and reports whether there may be more.
func (s *Store) sweep() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	for range sweepStep {
		if !s.dropExpired(now) {
			s.sweepAt = time.Time{}
			s.scheduleSweep(now)
			return false
		}
	}
	return true
}

// dropExpired drops one expired record, if there is one.
func (s *Store) dropExpired(now time.Time) bool {
	if len(s.byExpiry) == 0 || s.byExpiry[0].expiry.After(now) {
		return false
	}
	c := heap.Pop(&s.byExpiry).(*cell)
	s.cells.remove(c.id)
	s.held.remove(c.id)
	*s.usedBy(c.version) -= overhead + len(c.data)
	if len(s.byExpiry) < cap(s.byExpiry)/4 {
		s.byExpiry = slices.Concat(s.byExpiry)
	}
	return true
}

// expiryHeap is a [heap.Interface] with the first cell to expire on top.
type expiryHeap []*cell

func (h expiryHeap) Len() int           { return len(h) }
func (h expiryHeap) Less(i, j int) bool { return h[i].expiry.Before(h[j].expiry) }

func (h expiryHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i, j
}

func (h *expiryHeap) Push(x any) {
	c := x.(*cell)
	c.index = len(*h)
	*h = append(*h, c)
}

func (h *expiryHeap) Pop() any {
	last := len(*h) - 1
	c := (*h)[last]
	(*h)[last] = nil
	*h = (*h)[:last]
	return c
}
