package engine

import (
	"sync"
	"sync/atomic"
)

// quota counts something that scopes share, in pools. A scope counts towards
// its pool for no more than its share, so that one cannot shut the others out.
// The zero quota is unused.
type quota struct {
	total atomic.Int64 // of all pools, in full

	mu      sync.Mutex
	byScope map[account]int64
	byPool  map[string]int64
}

type account struct {
	pool, scope string
	// share is for one scope, and limit for the pool.
	share, limit int64
}

// add takes n, or gives it back if it is negative.
func (q *quota) add(a account, n int64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.byScope == nil {
		q.byScope, q.byPool = map[account]int64{}, map[string]int64{}
	}
	before := q.byScope[a]
	adjust(q.byScope, a, n)
	adjust(q.byPool, a.pool, min(before+n, a.share)-min(before, a.share))
	q.total.Add(n)
}

func adjust[K comparable](counts map[K]int64, key K, n int64) {
	counts[key] += n
	if counts[key] == 0 {
		delete(counts, key)
	}
}

// spent reports whether the scope has used its share, or the pool its limit.
func (q *quota) spent(a account) bool {
	if q.total.Load() < a.share {
		return false
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.byScope[a] >= a.share || q.byPool[a.pool] >= a.limit
}
