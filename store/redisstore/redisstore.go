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
// when its client is closed, or when the store is garbage collected. Close the
// guard before the client, or a loss in the next 10 s waits for this server.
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
// that the store needs, may evict records or will not say whether it does, or on
// which it could not notice a loss. It accepts one that is full or failing over.
//
// A Redis that no store has used looks like one that has lost everything. On
// such a server New takes 1.5 s, so that the first call need not wait for others
// to put their records back. After a loss it waits for the put-back, for up to 12 s.
// It uses at most half of ctx's time for either.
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

// Get implements [store.Store]. For [store.ReadyID] it also fails once new keys have
// been refused for 2 s. For [store.LeaveID] it tells the other servers not to wait for
// this one after a loss, until it next claims a key.
func (s *Store) Get(ctx context.Context, id store.ID) (store.Record, error) {
	if id == store.LeaveID && s.watcher != nil {
		s.watcher.leave(ctx)
	}
	r, err := s.records.read(ctx, s.records.key(id))
	if err == nil && id == store.ReadyID && s.watcher != nil {
		err = s.watcher.ready()
	}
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
	epoch := s.indexEpoch(ctx, next)
	var err error
	if s.records.pipeliner.cluster != nil { // Elsewhere, the addition shares the write's round trip.
		err = s.records.index(ctx, &w)
	}
	if err == nil {
		err = s.put(ctx, id, &w)
	}
	if err == nil && w.written && s.indexEpoch(ctx, next) != epoch {
		// The loss may have come between the two writes, and the put-back may have missed the second.
		_ = s.records.index(ctx, &w) // or else the claim's next write does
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

// indexEpoch returns the epoch of the index's master, if rec belongs in the index.
func (s *Store) indexEpoch(ctx context.Context, rec store.Record) string {
	if !rec.Indexed || s.watcher == nil {
		return ""
	}
	return s.watcher.viewOf(ctx, s.records.prefix+indexSuffix).last.epoch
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

func (s *Store) put(ctx context.Context, id store.ID, w *write) error {
	switch {
	case s.watcher == nil:
		return s.records.put(ctx, w)
	case w.old != store.Version{} && !w.purpose().Acquires():
		return s.putAsOwner(ctx, id, w)
	}
	log := s.watcher.log
	sent := log.now()
	err := s.acquire(ctx, id, w)
	// A claim that is given back must not be put back, even if it was gone already.
	if err == nil && w.next.State == store.Held && w.next.Lease <= 0 && log.claim(id).ownedBy(w.old.Owner) {
		log.add(id, w, sent)
	}
	return err
}

// acquire makes a write that asks for a key.
//
// A record that is absent, free or lapsed may only look so because of a loss. So
// any result but somebody's answer counts only if the epoch was open before the write
// was sent, and its check passed. A write that was made too early stays in Redis,
// where a put-back replaces it if the key had a record, and is made again afterwards.
func (s *Store) acquire(ctx context.Context, id store.ID, w *write) error {
	ws := s.watcher
	sent := ws.log.now()
	for wrote, logged, retried := false, false, false; ; retried = true {
		watch, err := ws.of(ctx, w.key)
		if err != nil {
			return unwrittenIf(!wrote, err)
		}
		if ws.leaving.Load() {
			ws.leaving.Store(false)
			watch.hurry()
		}
		v := watch.view.Load()
		if !v.grants {
			if s.answeredOtherwise(ctx, w) {
				return nil
			}
			v, err = watch.awaitGrants(ctx)
			if errors.Is(err, errMoved) {
				continue
			}
			if err != nil {
				return unwrittenIf(!wrote, err)
			}
		}

		if !wrote {
			sent = ws.log.now()
		}
		w.check = v.check
		err = s.records.put(ctx, w)
		if err != nil && wrote {
			return afterWrite(err)
		}
		if err != nil {
			return err
		}
		if logged && !w.written && w.next.Lease > 0 {
			ws.log.forget(id, w.next.Version.Owner)
		}
		wrote = wrote || w.written
		// A Cluster redirects every write to a slot that is moving, so a second try must do.
		confirmed := w.checked && (!w.resent || retried && s.records.pipeliner.cluster != nil)
		switch {
		case w.found.State == store.Done && !w.written:
			return nil
		case !s.records.pipeliner.sameMaster(ctx, w.key, watch.marker):
			// The key or the marker has moved, so the wrong server was asked.
			if err := ws.remap(ctx); err != nil {
				return unwrittenIf(!wrote, err)
			}
		case confirmed && !w.written:
			return nil
		case confirmed:
			ws.log.add(id, w, sent)
			logged = true
			// If the epoch has ended meanwhile, the put-back may have missed this write.
			if watch.view.Load().last.epoch == v.last.epoch {
				w.found.VouchedSince, w.found.PutBackSince = ws.vouched.get(), ws.putBack.get()
				return nil
			}
		default:
			_, err := watch.look(ctx)
			switch {
			case err == nil, errors.Is(err, errMoved):
			case w.written:
				return err
			default:
				return nil // It found another's claim, which runs nothing here.
			}
		}
	}
}

// putAsOwner makes a write by a key's owner.
//
// Another owner's record normally means that the key was taken over. But after a
// loss it may be an old one from a snapshot, or a claim that was made too early. So
// it counts only once this store's own claim has been put back against it.
func (s *Store) putAsOwner(ctx context.Context, id store.ID, w *write) error {
	ws, owner := s.watcher, w.old.Owner
	switch w.next.State {
	case store.Released:
		ws.log.forget(id, owner) // first, since a release that seems to fail may have landed
	case store.Held:
		markGranted(w.value)
	}
	v := ws.viewOf(ctx, w.key)
	for contested := v.putBack.restored.Load(); ; contested = true {
		sent, quiet := ws.log.now(), v.putBack.restored.Load()
		if err := s.records.put(ctx, w); err != nil {
			return err
		}
		found := w.found
		switch {
		case w.written:
			e := ws.log.add(id, w, sent)
			if e.value == nil || quiet && ws.viewOf(ctx, w.key).last.epoch == v.last.epoch {
				return nil
			}
			// A put-back has overlapped this write, and may have missed or undone it.
			return s.restore(ctx, e, ws.log.now()+1)
		case found.Version == w.old:
			continue // A put-back has just restored it.
		case found.State == store.Done, found.Version.Owner == owner, !ws.log.claim(id).ownedBy(owner):
			return nil
		}

		watch, err := ws.of(ctx, w.key)
		if err != nil {
			return err
		}
		now, err := watch.look(ctx)
		if err != nil {
			return err
		}
		if contested && now.last.epoch == v.last.epoch {
			ws.log.forget(id, owner)
			return nil
		}
		v = now
		if !v.putBack.restored.Load() {
			if err := s.restore(ctx, ws.log.claim(id), v.putBack.intact); err != nil {
				return err
			}
		}
	}
}

// restore puts one entry back at once.
func (s *Store) restore(ctx context.Context, e entry, intact time.Duration) error {
	return (&restorer{records: s.records, log: s.watcher.log, intact: intact}).restore(ctx, e)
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
