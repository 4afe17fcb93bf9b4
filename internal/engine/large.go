package engine

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
)

// An answer of more than largeAnswer bytes takes one slot for each MiB, and at least one.
const (
	largeAnswer = 64 << 10
	totalSlots  = 16
	scopeSlots  = 8
)

// largeWriteLimiter bounds the large answers that are being encoded and written at once.
// Each is copied more than once on its way, and takes a connection to itself. A scope
// queues behind its own answers first, so that other scopes need not.
type largeWriteLimiter struct {
	all     *semaphore.Weighted
	written atomic.Int64 // counts the large answers that the store has taken

	mu      sync.Mutex
	byScope map[string]*scopeLimiter
}

type scopeLimiter struct {
	*semaphore.Weighted
	users int
}

func newLargeWriteLimiter() *largeWriteLimiter {
	return &largeWriteLimiter{all: semaphore.NewWeighted(totalSlots), byScope: map[string]*scopeLimiter{}}
}

// acquire waits for the slots of an answer of size, which release gives back.
func (g *largeWriteLimiter) acquire(ctx context.Context, timeout time.Duration, scope string, size int) (release func(), _ error) {
	if size <= largeAnswer {
		return func() {}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	release = g.take(scope, size, func(s *semaphore.Weighted, slots int64) bool { return s.Acquire(ctx, slots) == nil })
	if release == nil {
		return nil, fmt.Errorf("waiting behind other large answers: %w", ctx.Err())
	}
	return release, nil
}

// tryAcquire returns nil if the answer would have to wait, or pass others that do.
func (g *largeWriteLimiter) tryAcquire(scope string, size int) (release func()) {
	if size <= largeAnswer {
		return func() {}
	}
	return g.take(scope, size, (*semaphore.Weighted).TryAcquire)
}

func (g *largeWriteLimiter) take(scope string, size int, acquire func(*semaphore.Weighted, int64) bool) (release func()) {
	slots, own := int64(min(max(size>>20, 1), scopeSlots)), g.addUsers(scope, 1)
	if acquire(own, slots) {
		if acquire(g.all, slots) {
			return func() { g.all.Release(slots); own.Release(slots); g.addUsers(scope, -1) }
		}
		own.Release(slots)
	}
	g.addUsers(scope, -1)
	return nil
}

// addUsers returns a scope's semaphore, which is kept while the scope has users.
func (g *largeWriteLimiter) addUsers(scope string, n int) *semaphore.Weighted {
	g.mu.Lock()
	defer g.mu.Unlock()
	own := g.byScope[scope]
	if own == nil {
		own = &scopeLimiter{Weighted: semaphore.NewWeighted(scopeSlots)}
		g.byScope[scope] = own
	}
	own.users += n
	if own.users == 0 {
		delete(g.byScope, scope)
	}
	return own.Weighted
}
