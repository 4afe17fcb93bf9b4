package engine

import (
	"context"
	"fmt"
	"sync"

	"golang.org/x/sync/semaphore"
)

// A large answer takes one place for each MiB, and at least one.
const (
	gatePlaces  = 16
	scopePlaces = 8
)

// gate bounds the large answers that are being encoded and written at once. Each
// is copied more than once on its way, and takes a connection to itself. A scope
// queues behind its own answers first, so that others need not.
type gate struct {
	all *semaphore.Weighted

	mu      sync.Mutex
	byScope map[string]*queue
}

type queue struct {
	*semaphore.Weighted
	users int
}

func newGate() *gate {
	return &gate{all: semaphore.NewWeighted(gatePlaces), byScope: map[string]*queue{}}
}

// enter waits for room for an answer of size, and fails only if ctx ends first.
// After that, leave must be called.
func (g *gate) enter(ctx context.Context, scope string, size int) (leave func(), err error) {
	leave, ok := g.take(scope, size, func(s *semaphore.Weighted, places int64) bool { return s.Acquire(ctx, places) == nil })
	if !ok {
		err = fmt.Errorf("waiting behind other large answers: %w", ctx.Err())
	}
	return leave, err
}

// tryEnter is enter for an answer that may not wait, nor pass others that do.
func (g *gate) tryEnter(scope string, size int) (leave func(), ok bool) {
	return g.take(scope, size, (*semaphore.Weighted).TryAcquire)
}

func (g *gate) take(scope string, size int, acquire func(*semaphore.Weighted, int64) bool) (leave func(), ok bool) {
	if size <= largeAnswer {
		return func() {}, true
	}
	places, own := int64(min(max(size>>20, 1), scopePlaces)), g.use(scope, 1)
	if acquire(own, places) {
		if acquire(g.all, places) {
			return func() { g.all.Release(places); own.Release(places); g.use(scope, -1) }, true
		}
		own.Release(places)
	}
	g.use(scope, -1)
	return func() {}, false
}

// use counts a scope's users, and keeps its queue while it has any.
func (g *gate) use(scope string, n int) *semaphore.Weighted {
	g.mu.Lock()
	defer g.mu.Unlock()
	q := g.byScope[scope]
	if q == nil {
		q = &queue{Weighted: semaphore.NewWeighted(scopePlaces)}
		g.byScope[scope] = q
	}
	if q.users += n; q.users == 0 {
		delete(g.byScope, scope)
	}
	return q.Weighted
}
