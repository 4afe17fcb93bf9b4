package simulation

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/store"
)

// storeTick is not quite a tick, so that a write and an effect seldom race.
const storeTick = tick + 3*time.Microsecond

var errStoreDown = errors.New("the store is down")

// period is a stretch of time, with both of its ends.
type period struct{ from, to time.Time }

func (p period) has(t time.Time) bool   { return !t.Before(p.from) && !t.After(p.to) }
func (p period) overlaps(q period) bool { return p.has(q.from) || q.has(p.from) }

// server is a process with a guard, and that guard's connection to the database.
//
// A goroutine cannot be killed. So those of a dead server run on, but they reach
// neither the database, the bank nor a caller.
type server struct {
	*database
	world *world
	guard *idempotency.Guard

	mu      sync.Mutex
	died    time.Time
	outages []pastOutage
	open    []*tx
}

type pastOutage struct {
	period
	outage
}

func newGuard(st store.Store, opts ...idempotency.Option) *idempotency.Guard {
	return must(idempotency.New(st, idempotency.SharedScope, append(opts, idempotency.WithLogger(slog.New(slog.DiscardHandler)))...))
}

// closeNow stops a guard's background work, without waiting for any of it.
func closeNow(g *idempotency.Guard) {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	_ = g.Close(ctx) // which says what it has given up
}

func (s *server) kill() {
	s.world.noteTrouble()
	s.mu.Lock()
	if s.died.IsZero() {
		s.died = time.Now()
	}
	for _, tx := range s.open {
		tx.end(false)
	}
	s.mu.Unlock()
	closeNow(s.guard)
}

func (s *server) dead() bool { return s.diedBy(time.Now()) }

func (s *server) diedBy(t time.Time) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return !s.died.IsZero() && !s.died.After(t)
}

func (s *server) cutOff(o outage) {
	s.world.noteTrouble()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.outages = append(s.outages, pastOutage{period{time.Now(), time.Now().Add(o.length)}, o})
}

func (s *server) cutOffDuring(p period) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.outages, func(o pastOutage) bool { return o.overlaps(p) })
}

// failing says what becomes of a write to a record now, or "" if the store works.
func (s *server) failing(id store.ID) failedWrite {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.died.IsZero() {
		return writesRefused
	}
	for _, o := range s.outages {
		if o.has(time.Now()) && (o.shard == 0 || o.shard == 1+int(id[0])%shardCount) {
			return o.writes
		}
	}
	return ""
}

// begin opens a transaction, on a connection that outages spare.
func (s *server) begin() *tx {
	tx := s.database.begin()
	tx.survivesFailure = s.world.flaws.txSurvivesFailure
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.open = append(s.open, tx); !s.died.IsZero() {
		tx.end(false)
	}
	return tx
}

func (s *server) Get(ctx context.Context, id store.ID) (store.Record, error) {
	if s.failing(id) != "" {
		return store.Record{}, errStoreDown
	}
	return s.database.Get(ctx, id)
}

func (s *server) Scan(ctx context.Context, q store.Query) (store.Page, error) {
	switch {
	case s.failing(store.ID{}) != "":
		return store.Page{}, errStoreDown
	case s.world.flaws.scanFindsNothing:
		return store.Page{}, nil
	default:
		return s.database.Scan(ctx, q)
	}
}

// Put takes a tick each way, unless it creates a Done record. The guard holds a mutex
// while it does that, as it does while it reads, and the fake clock stands still for
// as long as a goroutine waits for a mutex.
func (s *server) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	if next.State != store.Done || old != (store.Version{}) {
		time.Sleep(storeTick)
		defer time.Sleep(storeTick)
	}
	put := func() { _, _ = s.database.Put(context.Background(), id, old, next) }
	switch s.failing(id) {
	case "":
		if s.world.flaws.errorUnrecorded && next.Lease > 0 && next.Version.Owner == old.Owner {
			if was, err := s.database.Get(ctx, id); err == nil && was.Version == old {
				next.Data = was.Data
			}
		}
		rec, err := s.database.Put(ctx, id, old, next)
		if s.world.flaws.lossUnnoticed {
			rec.VouchedSince = time.Time{}
		}
		return rec, err
	case writesRefused:
		return store.Record{}, errors.Join(errStoreDown, store.ErrNotWritten)
	case writesLand:
		put()
	case writesLandLate:
		time.AfterFunc(time.Second, put)
	}
	return store.Record{}, errStoreDown
}
