package engine

import (
	"sync"
	"time"
)

// How long each kind of work may gather, when calls come faster than that.
const (
	// A store does several saves for little more than the price of one, which leaves
	// it free for the claims that callers do wait for.
	saveWait = 500 * time.Microsecond
	// An answer that its handler has committed is safe already. Its save only tidies up.
	tidyWait = 5 * time.Millisecond
	// A call that has been saved by this time needs no timer and no callbacks.
	watchWait = 4 * time.Millisecond
)

// convoy gathers work that nobody waits for. It takes the items that come less than
// wait apart, and passes them to leave together, wait after the first.
type convoy[T any] struct {
	wait  time.Duration
	leave func([]T) // must not keep the slice

	mu             sync.Mutex
	last           time.Time
	waiting, spare []T
}

// join takes item, or reports false if it is better dealt with at once.
func (c *convoy[T]) join(item T) bool {
	now := time.Now()
	c.mu.Lock()
	defer c.mu.Unlock()
	gap := now.Sub(c.last)
	// No time passes between calls only on a test's fake clock.
	if c.last = now; gap >= c.wait || gap == 0 {
		return false
	}
	if c.waiting = append(c.waiting, item); len(c.waiting) == 1 {
		time.AfterFunc(c.wait, c.depart)
	}
	return true
}

func (c *convoy[T]) depart() {
	c.mu.Lock()
	items := c.waiting
	c.waiting, c.spare = c.spare, nil
	c.mu.Unlock()

	c.leave(items)
	clear(items)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.spare = items[:0]
}
