package tiered

import (
	"context"
	"time"

	"github.com/idempotency/idempotency/store"
)

// Up to maxFilling bytes are written to the cache in the background, where each
// write counts for at least minFillSize. Past that, a caller waits for its write.
const (
	minFillSize = 16 << 10
	maxFilling  = 16 << 20
)

// fill caches an answer until expiry. It returns no error for a write in the background.
func (s *Store) fill(ctx context.Context, id store.ID, data []byte, expiry time.Time) (cacheErr error) {
	ttl := time.Until(expiry)
	if ttl < time.Millisecond {
		return nil
	}
	value := encodeValue(id, data, expiry)
	set := cacheCall(func(ctx context.Context) ([]byte, error) { return nil, s.cache.Set(ctx, id, value, ttl) })
	size := int64(max(len(value), minFillSize))
	// With the breaker not closed, tryCache returns at once, with an error for the observers.
	if s.Breaker() != BreakerClosed || !s.filling.TryAcquire(size) {
		_, cacheErr = s.tryCache(ctx, set)
		return cacheErr
	}
	go func() {
		defer s.filling.Release(size)
		_, _ = s.callWithBreaker(context.WithoutCancel(ctx), set) // The breaker gets the result.
	}()
	return nil
}

// Flush waits for the answers that are on their way to the cache, each of which
// has the cache's timeout. Without it, the only cost is a cache miss.
func (s *Store) Flush() {
	_ = s.filling.Acquire(context.Background(), maxFilling) // fails only when its context ends
	s.filling.Release(maxFilling)
}
