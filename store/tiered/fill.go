package tiered

import (
	"context"
	"time"

	"github.com/idempotency/idempotency/store"
)

// Writes to the cache that nobody waits for weigh their size, and at least
// leastFill. Past maxFilling, each caller waits for its own.
const (
	leastFill  = 16 << 10
	maxFilling = 16 << 20
)

// fill caches an answer until expiry. If the caller had to wait for that, bypass is why it failed.
func (s *Store) fill(ctx context.Context, id store.ID, data []byte, expiry time.Time) (bypass error) {
	ttl := time.Until(expiry)
	if ttl < time.Millisecond {
		return nil
	}
	value := seal(id, data, expiry)
	set := cacheCall(func(ctx context.Context) ([]byte, error) { return nil, s.cache.Set(ctx, id, value, ttl) })
	weight := int64(max(len(value), leastFill))
	// A breaker that is not closed costs no time, and the caller's observers hear of it.
	if s.Breaker() != BreakerClosed || !s.filling.TryAcquire(weight) {
		_, bypass = s.try(ctx, set)
		return bypass
	}
	go func() {
		defer s.filling.Release(weight)
		_, _ = s.guarded(context.WithoutCancel(ctx), set) // The breaker gets the result.
	}()
	return nil
}

// Flush waits for the answers that are on their way to the cache, each of which
// has the cache's timeout. Nothing but a cache miss comes of not calling it.
func (s *Store) Flush() {
	_ = s.filling.Acquire(context.Background(), maxFilling) // fails only when its context ends
	s.filling.Release(maxFilling)
}
