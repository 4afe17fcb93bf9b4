package redisstore

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/internal/purpose"
	"github.com/idempotency/idempotency/internal/skip"
	"github.com/idempotency/idempotency/store"
)

// Store is a [store.Store] on Redis. It needs no closing: its heartbeat stops
// when its client is closed, or when the store is garbage collected.
type Store struct {
	records  *records
	replicas *replicas // nil unless asked for
	watcher  *watcher  // nil only in this module's own commands
}

// New returns a store on rdb, which stays the caller's to close. Add any hooks
// to rdb first: those added later may not see the store's commands.
//
// New claims, saves and reads some keys of its own, and names what is wrong. It
// refuses clients other than [redis.Client] and [redis.ClusterClient], and a
// server that it cannot reach, is too old, is not a master, denies a command
// that the store needs, may evict records or will not say whether it does. It
// accepts one that is full or failing over.
//
// A Redis that no store has used looks like one that has lost everything. On
// such a server New takes 1.5 s, so that the first call need not wait for others
// to put their records back. It uses at most half of ctx's time for that.
func New(ctx context.Context, rdb redis.UniversalClient, opts ...Option) (*Store, error) {
	cfg := newConfig(opts)
	cfg.skipPause = skip.Has(ctx, skip.Pause)
	if err := errors.Join(cfg.validate(), checkClient(rdb)); err != nil {
		return nil, fmt.Errorf("redisstore: %w", err)
	}
	l := newPipeliner(rdb)
	s := &Store{records: &records{pipeliner: l, prefix: cfg.prefix}}
	if cfg.replicas > 0 {
		s.replicas = newReplicas(l, cfg.replicas)
	}
	if !skip.Has(ctx, skip.Probe) {
		if err := runProbe(ctx, l, cfg); err != nil {
			return nil, fmt.Errorf("redisstore: %w", err)
		}
	}
	if !skip.Has(ctx, skip.Watch) {
		s.watcher = newWatcher(s.records, cfg)
		runtime.AddCleanup(s, (*watcher).stop, s.watcher)
		s.watcher.start(ctx)
	}
	return s, nil
}

// Get implements [store.Store].
func (s *Store) Get(ctx context.Context, id store.ID) (store.Record, error) {
	r, err := s.records.read(ctx, s.records.key(id))
	if err != nil {
		return store.Record{}, fmt.Errorf("redisstore: get: %w", err)
	}
	return r, nil
}

// Put implements [store.Store]. After Redis has lost records, a Put that would
// acquire a key waits until they have been put back.
func (s *Store) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	var w write
	w.key, w.old, w.next, w.value = s.records.key(id), old, next, encode(next)
	ctx = batch.ForPut(ctx, old, next)
	err := s.records.index(ctx, &w)
	if err == nil {
		err = s.put(ctx, id, &w)
	}
	if err == nil && s.replicas != nil && w.written {
		err = s.replicate(ctx, &w)
	}
	if err == nil {
		s.records.unindex(ctx, &w)
	}
	notices := s.watcher.takeNotices()
	if err != nil {
		return store.Record{Notices: notices}, fmt.Errorf("redisstore: put: %w", err)
	}
	found := w.found
	found.Notices = notices
	return found, nil
}

func (s *Store) replicate(ctx context.Context, w *write) error {
	if w.purpose() == purpose.Release {
		return nil
	}
	w.found.Replicated = w.purpose().Acquires()
	return s.replicas.await(ctx, w.key, w.value)
}

// answeredOtherwise reports whether a read finds an answer that is not w's own.
func (s *Store) answeredOtherwise(ctx context.Context, w *write) bool {
	w.found, _ = s.records.read(ctx, w.key)
	w.written = w.found.Is(w.next)
	return w.found.State == store.Done && !w.written
}

func (s *Store) put(ctx context.Context, id store.ID, w *write) (err error) {
	if s.watcher == nil {
		return s.records.put(ctx, w)
	}
	sent := time.Since(origin)
	if w.old == (store.Version{}) || w.purpose().Acquires() {
		if err = s.acquire(ctx, w); err == nil && w.written {
			w.found.VouchedSince = s.watcher.vouchedSince()
		}
	} else {
		err = s.putAsOwner(ctx, id, w)
	}
	// A claim that is given back must not be put back, even if it was gone already.
	givenBack := w.next.State == store.Held && w.next.Lease <= 0 && s.watcher.writeLog.holds(id, w.old.Owner)
	if err == nil && (w.written || givenBack) {
		s.watcher.writeLog.add(id, w, sent)
	}
	return err
}

// acquire makes a write that asks for a key.
//
// A record that is absent, free or lapsed may only look so because of a loss. So
// any result but somebody's answer counts only if the write was made in an epoch
// whose put-back was over before it was sent. A write that was made too early
// stays in Redis, where the put-back replaces it if the key had a record, and is
// simply made again afterwards.
func (s *Store) acquire(ctx context.Context, w *write) error {
	for wrote := false; ; {
		watch, err := s.watcher.of(ctx, w.key)
		if err != nil {
			return unwrittenIf(!wrote, err)
		}
		before := watch.view.Load()
		if !before.grants() {
			if s.answeredOtherwise(ctx, w) {
				return nil
			}
			if before, err = watch.awaitGrants(ctx); errors.Is(err, errMoved) {
				continue
			} else if err != nil {
				return unwrittenIf(!wrote, err)
			}
		}

		w.witness = before.witness
		if err = s.records.put(ctx, w); wrote {
			err = afterWrite(err)
		}
		if err != nil {
			return err
		}
		wrote = wrote || w.written
		switch {
		case w.found.State == store.Done && !w.written:
			return nil
		case !s.records.pipeliner.sameMaster(ctx, w.key, watch.marker):
			// The key or the marker has moved, so the wrong server was asked.
			if err := s.watcher.remap(ctx); err != nil {
				return unwrittenIf(!wrote, err)
			}
			continue
		case w.witnessed:
			return nil
		}

		now, err := watch.look(ctx)
		switch {
		case errors.Is(err, errMoved):
		case err != nil && w.written:
			return err
		case err != nil, now.grants() && now.epoch == before.epoch:
			return nil // With an error, it found another's claim, which runs nothing here.
		}
	}
}

// putAsOwner makes a write by a key's owner.
//
// Another owner's record normally means that the key was taken over. But after a
// loss it may be an old one from a snapshot, or a claim that was made too early,
// and then this owner's write takes its place as the put-back would have.
func (s *Store) putAsOwner(ctx context.Context, id store.ID, w *write) error {
	own, owner, writeLog := w.old, w.old.Owner, s.watcher.writeLog
	defer func() { w.old = own }()
	if w.next.State == store.Released {
		writeLog.forget(id, owner) // first, since a release that seems to fail may have landed
	}
	for r := &w.found; ; {
		losses := s.watcher.losses.Load()
		if err := s.records.put(ctx, w); err != nil || w.written {
			return err
		}
		if r.Version == own {
			w.old = own // The put-back has just restored it.
			continue
		}
		if r.State == store.Done || r.Version.Owner == owner || !writeLog.holds(id, owner) {
			return nil
		}
		now, err := s.watcher.look(ctx, w.key)
		if err != nil {
			return err
		}
		if now.repairing || s.watcher.losses.Load() != losses {
			w.old = r.Version
			continue
		}
		writeLog.forget(id, owner)
		return nil
	}
}

// Scan implements [store.Store] with SCAN, one master after another. In a
// Cluster it can miss a key that moves to another master meanwhile.
func (s *Store) Scan(ctx context.Context, q store.Query) (store.Page, error) {
	page, err := scan(ctx, s.records, q)
	if err != nil {
		return store.Page{}, fmt.Errorf("redisstore: scan: %w", err)
	}
	return page, nil
}
