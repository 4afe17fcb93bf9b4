package redisstore

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/singleflight"

	"github.com/idempotency/idempotency/internal/wait"
	"github.com/idempotency/idempotency/store"
)

const (
	// remapInterval is how soon an idle store finds a new master of a Cluster.
	remapInterval = 10 * time.Second
	// nameLen gives a store's name 60 random bits.
	nameLen = 12
)

// watcher keeps a watch on each master, and adds up what they find. It does not
// point to its Store, which can therefore be collected.
type watcher struct {
	records *records
	log     *writeLog
	cfg     config
	name    string // of this store in a roster

	// watches are by the master's address in a Cluster, and else under "". The
	// map is replaced under mu, and never changed.
	watches atomic.Pointer[map[string]*watch]
	remaps  singleflight.Group
	untold  atomic.Pointer[error] // a loss that no observer has heard of
	// These are VouchedSince and PutBackSince. One time serves all masters, because keys move between them.
	vouched, putBack latestTime
	// leaving is set from a guard's Close until the next claim. The store goes on
	// watching and putting back, but nobody waits for it.
	leaving atomic.Bool
	stopped atomic.Bool

	mu       sync.Mutex
	remapped time.Time
}

func newWatcher(rs *records, cfg config) *watcher {
	ws := &watcher{records: rs, log: newWriteLog(cfg.memory), cfg: cfg, name: rand.Text()[:nameLen], remapped: time.Now()}
	ws.watches.Store(&map[string]*watch{})
	return ws
}

// start begins to watch, and spares the first calls a wait. Whatever it cannot
// do now is left to those calls.
func (ws *watcher) start(ctx context.Context) {
	limit := silence + maxRefusal
	if deadline, ok := ctx.Deadline(); ok {
		limit = min(limit, time.Until(deadline)/2)
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	_ = ws.remap(ctx)
	for _, w := range *ws.watches.Load() {
		_, _ = w.await(ctx, func(v *view) bool { return v.grants || v.err != nil })
	}
}

// stop ends each watch at its next heartbeat.
func (ws *watcher) stop() { ws.stopped.Store(true) }

// leave takes the store off the rosters, and waits until the other stores know.
func (ws *watcher) leave(ctx context.Context) {
	ws.leaving.Store(true)
	watches := *ws.watches.Load()
	for _, w := range watches {
		w.hurry()
	}
	for _, w := range watches {
		_, _ = w.await(ctx, func(v *view) bool {
			return v.err != nil || !ws.leaving.Load() || !v.last.isMember() && !v.last.sent.Before(v.announced)
		})
	}
}

// ready fails if some master has refused new keys for longer than a loss should take.
func (ws *watcher) ready() error {
	for _, w := range *ws.watches.Load() {
		if v := w.view.Load(); !v.refusing.IsZero() && time.Since(v.refusing) > maxRefusal {
			return fmt.Errorf("new keys have been refused for %v: %w", time.Since(v.refusing).Round(time.Second), v.refusal())
		}
	}
	return nil
}

// current returns the watch on key's master, if there is one yet.
func (ws *watcher) current(ctx context.Context, key string) *watch {
	if watches := *ws.watches.Load(); len(watches) > 0 { // so the slots are known
		if addr, err := ws.records.pipeliner.addrOf(ctx, key); err == nil {
			return watches[addr]
		}
	}
	return nil
}

// of returns the watch on key's master.
func (ws *watcher) of(ctx context.Context, key string) (*watch, error) {
	if w := ws.current(ctx, key); w != nil {
		return w, nil
	}
	err := ws.remap(ctx)
	if err == nil {
		_, err = ws.records.pipeliner.addrOf(ctx, key)
	}
	if w := ws.current(ctx, key); w != nil {
		return w, nil
	}
	return nil, cmp.Or(err, errors.New("the cluster has no master for the key"))
}

// viewOf returns the view of key's master, or an empty one.
func (ws *watcher) viewOf(ctx context.Context, key string) *view {
	if w := ws.current(ctx, key); w != nil {
		return w.view.Load()
	}
	return &view{putBack: noPutBack(0)}
}

// remap gives each master a watch. Callers share one look at the cluster.
func (ws *watcher) remap(ctx context.Context) error {
	select {
	case result := <-ws.remaps.DoChan("", ws.remapNow):
		return result.Err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (ws *watcher) remapNow() (any, error) {
	ctx, cancel := context.WithTimeout(context.Background(), heartbeatTimeout)
	defer cancel()
	found, err := wait.For(ctx, func() (markers, error) { return findMarkers(ctx, ws.records) })
	ws.mu.Lock()
	defer ws.mu.Unlock()
	ws.remapped = time.Now()
	if err != nil || ws.stopped.Load() {
		return nil, cmp.Or(err, redis.ErrClosed)
	}
	old := map[string]*watch{}
	for _, w := range *ws.watches.Load() {
		old[w.marker] = w
	}
	watches := map[string]*watch{}
	for addr, marker := range found.byAddr {
		watches[addr] = old[marker]
		if watches[addr] == nil {
			watches[addr] = startWatch(ws, marker)
		}
		delete(old, marker)
	}
	for marker, w := range old {
		if found.masterDown {
			watches[marker] = w // It may be that master's, and must see its successor.
		} else {
			w.retire()
		}
	}
	ws.watches.Store(&watches)
	return nil, nil
}

// followCluster remaps in the background: now and then, and at once if w's master
// has failed or changed.
func (ws *watcher) followCluster(w *watch, failed bool) {
	if ws.records.pipeliner.cluster == nil {
		return
	}
	moved := ws.current(context.Background(), w.marker) != w
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if failed || moved || time.Since(ws.remapped) > remapInterval {
		ws.remaps.DoChan("", ws.remapNow)
	}
}

// latestTime is a time that only moves forward.
type latestTime struct {
	mu    sync.RWMutex
	value time.Time
}

func (l *latestTime) get() time.Time {
	l.mu.RLock()
	defer l.mu.RUnlock()
	return l.value
}

func (l *latestTime) advance(to time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if to.After(l.value) {
		l.value = to
	}
}

func (ws *watcher) logger() *slog.Logger { return cmp.Or(ws.cfg.logger, slog.Default()) }

func (ws *watcher) reportLoss(marker, cause string, n tally) {
	loss := fmt.Errorf("redisstore: Redis %s; put back %d answers, %d identities and %d claims", cause, n.answers, n.identities, n.claims)
	ws.untold.Store(&loss)
	// A logger that panics must not stop the put-back.
	_, _ = wait.For(context.Background(), func() (struct{}, error) {
		ws.logger().Warn("idempotency: Redis may have lost records; this server has put back those that it had",
			"cause", "Redis "+cause, "marker", marker, "answers", n.answers, "identities", n.identities, "claims", n.claims)
		return struct{}{}, nil
	})
}

// takeNotices returns a loss that was found in the background, once. ws may be nil.
func (ws *watcher) takeNotices() []store.Notice {
	if ws == nil {
		return nil
	}
	loss := ws.untold.Swap(nil)
	if loss == nil {
		return nil
	}
	return []store.Notice{{Kind: store.RecordsLost, Err: *loss}}
}
