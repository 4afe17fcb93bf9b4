// Package tiered puts a cache of finished answers in front of a store, and
// moves a service from one store to another.
//
// The primary store decides every claim, so the cache may be down, slow,
// flushed or stale without any key running twice. While the primary is down,
// the cache still replays the answers that it has.
package tiered

import (
	"context"
	"slices"
	"time"

	"github.com/sony/gobreaker/v2"
	"golang.org/x/sync/semaphore"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/internal/purpose"
	"github.com/idempotency/idempotency/store"
)

// Cache holds values that it may lose at any time. The Store checks each one
// for damage and expiry. The methods are safe for concurrent use and return no
// later than their context's deadline; neither side changes a value afterwards.
type Cache interface {
	// Get returns the value, or nil and no error if there is none.
	Get(ctx context.Context, id store.ID) ([]byte, error)
	// Set keeps the value for at most ttl, which is a millisecond or more.
	Set(ctx context.Context, id store.ID, value []byte, ttl time.Duration) error
}

// Store is a [store.Store] with a cache. It is safe for concurrent use, and has
// nothing of its own to close.
type Store struct {
	cache   Cache
	primary store.Store
	cfg     config
	breaker *gobreaker.TwoStepCircuitBreaker[struct{}]
	filling *semaphore.Weighted
}

var _ store.Store = (*Store)(nil)

// New returns primary with cache in front of it, and contacts neither. Only the
// Done records that primary returns with a TTL are cached; pgstore gives all of
// them one. A cache must serve only one primary.
func New(cache Cache, primary store.Store, opts ...Option) *Store {
	cfg := config{timeout: 100 * time.Millisecond, cooldown: time.Second}
	for _, opt := range opts {
		opt(&cfg)
	}
	return &Store{cache: cache, primary: primary, cfg: cfg, breaker: newBreaker(cfg.cooldown), filling: semaphore.NewWeighted(maxFilling)}
}

// Get implements [store.Store]. It asks the cache first.
func (s *Store) Get(ctx context.Context, id store.ID) (store.Record, error) {
	return s.callPrimary(ctx, id, true, func() (store.Record, error) {
		return s.primary.Get(ctx, id)
	})
}

// Put implements [store.Store]. A claim, which has the zero version, asks the
// cache first. Like Get, it does not wait for the answer to reach the cache.
func (s *Store) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	ctx = batch.ForPut(ctx, old, next)
	return s.callPrimary(ctx, id, purpose.Of(old, next) == purpose.Claim, func() (store.Record, error) {
		return s.primary.Put(ctx, id, old, next)
	})
}

// Scan implements [store.Store], on the primary alone.
func (s *Store) Scan(ctx context.Context, q store.Query) (store.Page, error) {
	return s.primary.Scan(ctx, q)
}

// callPrimary makes a call to the primary unless the cache has the answer, and
// caches the answer that comes back.
func (s *Store) callPrimary(ctx context.Context, id store.ID, askCache bool, call func() (store.Record, error)) (store.Record, error) {
	var cacheErr error
	if askCache {
		var value []byte
		value, cacheErr = s.tryCache(ctx, func(ctx context.Context) ([]byte, error) { return s.cache.Get(ctx, id) })
		if rec, ok := decodeValue(id, value); ok {
			return rec, nil
		}
	}

	// The TTL counts from some moment after this, so the copy expires first.
	start := time.Now()
	rec, err := call()
	if err == nil && cacheErr == nil && rec.State == store.Done && len(rec.Data) > 0 {
		cacheErr = s.fill(ctx, id, rec.Data, start.Add(rec.TTL))
	}
	if cacheErr != nil {
		rec.Notices = append(slices.Clip(rec.Notices), store.Notice{Kind: store.CacheBypassed, Err: cacheErr})
	}
	return rec, err
}
