package idempotency

import (
	"errors"
	"sync"
	"time"

	"github.com/idempotency/idempotency/internal/fingerprint"
	"github.com/idempotency/idempotency/store"
)

var (
	errClosed     = errors.New("the guard is closed")
	errSlowLeader = errors.New("the store did not answer a duplicate of this call in time")
)

// flights lets the duplicates on one server share one call's dealings with the
// store. Only the store decides who runs; this merely saves it the traffic.
// It also counts the work that Close waits for.
type flights struct {
	mu     sync.Mutex
	byKey  map[flightKey]*flight
	work   int
	closed bool
	idle   chan struct{} // closed once the guard is, and work is zero
}

type flightKey struct {
	id      store.ID
	request fingerprint.Digest
}

// flight is the leading call's progress, as its followers see it.
type flight struct {
	// Under flights.mu.
	running bool // the key is known to be claimed, here or elsewhere
	ended   bool
	changed chan struct{} // made by the first follower to wait

	// What holds for the followers too, if anything. They read it once ended.
	answer  []byte
	refusal *refusal
	cause   error
}

// coalesce runs decide, unless a duplicate that is already doing so gives this
// call its answer.
func (c *call) coalesce() (any, error) {
	fs, key := &c.g.flights, flightKey{c.id, c.sum.Sorted}
	for leader := fs.join(key, &c.flight); leader != &c.flight; leader = fs.join(key, &c.flight) {
		if leader == nil {
			return c.refuse(storeUnavailable, errClosed)
		}
		switch r, cause := c.follow(leader); {
		case r != nil:
			return c.refuse(r, cause)
		case leader.answer != nil:
			return c.replay(leader.answer)
		case leader.refusal != nil:
			return c.refuse(leader.refusal, leader.cause)
		}
	}
	defer fs.land(key, &c.flight)
	return c.decide()
}

// follow waits for f to end, or returns why this call cannot.
func (c *call) follow(f *flight) (*refusal, error) {
	// Until the store has spoken, this is a store call rather than a wait.
	if c.wait.lookBy.IsZero() {
		c.wait.lookBy = time.Now().Add(c.g.storeTimeout)
	}
	timer := time.NewTimer(time.Until(c.wait.lookBy))
	defer timer.Stop()
	for {
		running, changed := c.g.flights.watch(f)
		if changed == nil {
			return nil, nil
		}
		giveUp, cause := storeUnavailable, errSlowLeader
		if running {
			c.wait.lookBy = time.Time{}
			timer.Reset(c.waitLeft())
			giveUp, cause = inProgress, nil
		}
		select {
		case <-changed:
		case <-timer.C:
			return giveUp, cause
		case <-c.ctx.Done():
			return giveUp, nil
		}
	}
}

// join returns the flight under way for key, which is own if there was none,
// or nil if the guard is closed.
func (fs *flights) join(key flightKey, own *flight) *flight {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	if f := fs.byKey[key]; f != nil || fs.closed {
		return f
	}
	fs.byKey[key] = own
	fs.work++
	return own
}

func (fs *flights) land(key flightKey, f *flight) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	delete(fs.byKey, key)
	f.ended = true
	f.announce()
	fs.addWork(-1)
}

func (fs *flights) markRunning(f *flight) {
	if f.running { // only the leader writes it
		return
	}
	fs.mu.Lock()
	defer fs.mu.Unlock()
	f.running = true
	f.announce()
}

// watch returns a channel that closes when f next changes, or nil if it has ended.
func (fs *flights) watch(f *flight) (running bool, changed <-chan struct{}) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	if f.changed == nil && !f.ended {
		f.changed = make(chan struct{})
	}
	return f.running, f.changed
}

func (f *flight) announce() {
	if f.changed != nil {
		close(f.changed)
		f.changed = nil
	}
}

// hold makes Close wait until letGo. Only work that is already counted calls it.
func (fs *flights) hold() {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	fs.addWork(1)
}

func (fs *flights) letGo() {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	fs.addWork(-1)
}

func (fs *flights) addWork(n int) {
	if fs.work += n; fs.work == 0 && fs.closed {
		close(fs.idle)
	}
}

func (fs *flights) close() <-chan struct{} {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	if !fs.closed {
		fs.closed = true
		fs.addWork(0)
	}
	return fs.idle
}
