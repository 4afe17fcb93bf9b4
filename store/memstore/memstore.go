// Package memstore keeps records in the memory of one process. It suits tests
// and servers that run as a single process; a restart forgets every key, and a
// retry that says that it is older than the restart is unknown.
package memstore

import (
	"cmp"
	"container/heap"
	"context"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/internal/purpose"
	"github.com/idempotency/idempotency/store"
)

const (
	defaultMaxBytes = 256 << 20
	// overhead is about what a record takes beside its data.
	overhead = 192
	// minRestartTime is the least time that a process is assumed to take to restart.
	// A call's age is rounded up, so without it the first calls would seem to be
	// older than the store, and be unknown.
	minRestartTime = 110 * time.Millisecond
)

// Store is a [store.Store] in memory. It needs no closing, and gives memory
// back as records expire.
type Store struct {
	maxBytes     int
	vouchedSince time.Time

	mu       sync.Mutex
	cells    table
	held     table // those of the cells that are claims
	byExpiry expiryHeap
	bytes    int
	sweeper  *time.Timer
	sweepAt  time.Time // zero while no sweep is due

	noteBytes int // which are not in bytes, so that notes never get a claim refused
}

type cell struct {
	id       store.ID
	state    store.State
	version  store.Version
	leaseEnd time.Time
	expiry   time.Time
	data     []byte
	index    int // in the heap
}

// Option configures a store.
type Option func(*Store)

// WithMaxBytes sets the size at which the store is full; the default is
// 256 MiB. A full store refuses new keys until records expire. It never evicts,
// and calls that are already running still save answers of up to 64 KiB. A
// larger one is refused if it would leave less than an eighth of the size free.
// The notes of idempotency.WithObserveOnly may take a sixteenth on top of the size.
func WithMaxBytes(n int) Option {
	return func(s *Store) { s.maxBytes = n }
}

// New returns an empty store.
func New(opts ...Option) *Store {
	s := &Store{maxBytes: defaultMaxBytes, vouchedSince: time.Now().Add(-minRestartTime)}
	for _, opt := range opts {
		opt(s)
	}
	return s
}

// Get implements [store.Store].
func (s *Store) Get(ctx context.Context, id store.ID) (store.Record, error) {
	if err := ctx.Err(); err != nil {
		return store.Record{}, fmt.Errorf("memstore: get: %w", err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.cells.get(id).record(time.Now()), nil
}

// Put implements [store.Store].
func (s *Store) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	if err := ctx.Err(); err != nil {
		return store.Record{}, fmt.Errorf("memstore: put: %w: %w", store.ErrNotWritten, err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	found := s.cells.get(id).record(now)
	if found.State != store.Absent && (found.State == store.Done || found.Version != old || old == store.Version{}) {
		return found, nil
	}
	switch size := overhead + len(next.Data); {
	case next.State == store.Held && found.State == store.Absent && !s.makeRoom(now, size):
		return store.Record{}, fmt.Errorf("memstore: full at %d bytes: %w", s.maxBytes, store.ErrNotWritten)
	case next.State == store.Done && len(next.Data) > batch.Large && !s.makeRoom(now, size+s.maxBytes/8):
		return store.Record{}, fmt.Errorf("memstore: a large answer would leave less than an eighth of %d bytes free: %w", s.maxBytes, store.ErrNotWritten)
	case purpose.IsNote(next.Version) && len(next.Data) > len(found.Data) && s.noteBytes+size > s.maxBytes/16:
		return store.Record{}, fmt.Errorf("memstore: notes have filled their %d bytes: %w", s.maxBytes/16, store.ErrNotWritten)
	}

	c := s.cells.get(id) // only now, since making room may have dropped it
	if c == nil {
		c = &cell{id: id, expiry: now.Add(next.TTL)}
		s.cells.add(c)
		*s.usedBy(next.Version) += overhead
		heap.Push(&s.byExpiry, c)
	}
	*s.usedBy(next.Version) += len(next.Data) - len(c.data)
	if next.State == store.Held {
		s.held.add(c)
	} else {
		s.held.remove(id)
	}
	c.state, c.version, c.data = next.State, next.Version, next.Data
	c.leaseEnd, c.expiry = now.Add(next.Lease), now.Add(next.TTL)
	heap.Fix(&s.byExpiry, c.index)
	s.scheduleSweep(now)
	if old == (store.Version{}) || purpose.Of(old, next).Acquires() {
		next.VouchedSince = s.vouchedSince
	}
	return next, nil
}

// usedBy returns the count of bytes that a record of that version goes into.
func (s *Store) usedBy(v store.Version) *int {
	if purpose.IsNote(v) {
		return &s.noteBytes
	}
	return &s.bytes
}

func (s *Store) makeRoom(now time.Time, size int) bool {
	for s.bytes+size > s.maxBytes {
		if !s.dropExpired(now) {
			return false
		}
	}
	return true
}

// record is absent for a nil or expired cell.
func (c *cell) record(now time.Time) store.Record {
	if c == nil || !c.expiry.After(now) {
		return store.Record{}
	}
	r := store.Record{State: c.state, Version: c.version, TTL: c.expiry.Sub(now), Data: c.data}
	if c.state == store.Held {
		r.Lease = c.leaseEnd.Sub(now)
	}
	return r
}

// Scan implements [store.Store]. A page is made of whole buckets of the table.
func (s *Store) Scan(ctx context.Context, q store.Query) (store.Page, error) {
	if err := ctx.Err(); err != nil {
		return store.Page{}, fmt.Errorf("memstore: scan: %w", err)
	}
	i, err := strconv.Atoi(cmp.Or(q.Cursor, "0"))
	if err != nil || i < 0 || i >= len(s.cells) || q.Limit <= 0 {
		return store.Page{}, fmt.Errorf("memstore: scan: bad cursor %q or limit %d", q.Cursor, q.Limit)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	var page store.Page
	now := time.Now()
	from := &s.cells
	if q.HeldOnly {
		from = &s.held
	}
	for seen := 0; i < len(from) && seen < q.Limit; i++ {
		seen += len(from[i].cells)
		for id, c := range from[i].cells {
			r := c.record(now)
			if r.State != store.Held {
				if r.State == store.Absent {
					continue
				}
				r.Data = nil
			}
			page.Entries = append(page.Entries, store.Entry{ID: id, Record: r, Size: len(c.data)})
		}
	}
	if i < len(s.cells) {
		page.Next = strconv.Itoa(i)
	}
	return page, nil
}
