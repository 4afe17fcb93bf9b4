package engine

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/idempotency/idempotency/store"
)

var errSlowLeader = errors.New("the store did not answer a duplicate of this call in time")

// flights lets the duplicates on one server share one call's store calls. Only the
// store decides who runs; this only saves it traffic.
type flights struct {
	mu    sync.Mutex
	byKey map[flightKey]*flight
}

type flightKey struct {
	id      store.ID
	request [16]byte
}

// flight is the leading call's progress, as its followers see it.
type flight struct {
	// Under flights.mu.
	running bool // the key is known to be claimed, here or elsewhere
	ended   bool
	changed chan struct{} // made by the first follower to wait
	// result is the leader's, if that holds for the followers too.
	result Result
}

func (f *flight) announce() {
	if f.changed != nil {
		close(f.changed)
		f.changed = nil
	}
}

// join returns the flight under way for key, which is own if there was none.
func (fs *flights) join(key flightKey, own *flight) *flight {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	if f := fs.byKey[key]; f != nil {
		return f
	}
	if fs.byKey == nil {
		fs.byKey = map[flightKey]*flight{}
	}
	fs.byKey[key] = own
	return own
}

func (fs *flights) count() int {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	return len(fs.byKey)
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

// end gives the followers shared, which may be nil.
func (fs *flights) end(key flightKey, f *flight, shared *Result) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	delete(fs.byKey, key)
	if shared != nil {
		f.result = *shared
	}
	f.ended = true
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

// follow waits for f to end and returns its result, or else returns the refusal for a call that cannot.
func (fs *flights) follow(ctx context.Context, f *flight, w *waiter, storeTimeout time.Duration) (_ Result, ended bool) {
	// Until the store has answered the leader, the limit is the store timeout, not the wait.
	if w.firstReadBy.IsZero() {
		w.firstReadBy = time.Now().Add(storeTimeout)
	}
	for {
		running, changed := fs.watch(f)
		if changed == nil {
			return f.result, true
		}
		left, giveUp := time.Until(w.firstReadBy), refused(StoreUnavailable, errSlowLeader)
		if running {
			left, giveUp = w.left(ctx), refused(InProgress, nil)
		}
		select {
		case <-changed:
		case <-time.After(left):
			return giveUp, false
		case <-ctx.Done():
			return refused(giveUp.Reason, nil), false
		}
	}
}
