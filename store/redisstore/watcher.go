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

// remapInterval is how soon an idle store finds a new master of a Cluster.
const remapInterval = 10 * time.Second

// watcher keeps a watch on each master, and adds up what they find. It does not
// point to its Store, which can therefore be collected.
type watcher struct {
	records  *records
	writeLog *writeLog
	cfg      config
	name     string // of this store among those on a marker

	// watches are by the master's address in a Cluster, and else under "". The
	// map is replaced under mu, and never changed.
	watches atomic.Pointer[map[string]*watch]
	remaps  singleflight.Group
	losses  atomic.Int64 // counts the put-backs that have begun
	vouched atomic.Pointer[time.Time]
	untold  atomic.Pointer[error] // a loss that no observer has heard of

	mu       sync.Mutex
	stopped  bool
	remapped time.Time
}

func newWatcher(rs *records, cfg config) *watcher {
	ws := &watcher{records: rs, writeLog: newWriteLog(cfg.memory), cfg: cfg, name: rand.Text(), remapped: time.Now()}
	ws.watches.Store(&map[string]*watch{})
	return ws
}

// start begins to watch, and spares the first calls a wait. Whatever it cannot
// do now is left to those calls.
func (ws *watcher) start(ctx context.Context) {
	limit := patience + beatTimeout
	if deadline, ok := ctx.Deadline(); ok {
		limit = min(limit, time.Until(deadline)/2)
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	_ = ws.remap(ctx)
	joined, alone := time.Now(), true
	for _, w := range *ws.watches.Load() {
		v, _ := w.await(ctx, func(v *view) bool { return v.grants() || v.err != nil })
		alone = alone && v.peers <= 1
	}
	if !alone && ws.cfg.memory > 0 && !ws.cfg.skipPause {
		// The others must have counted this store before it writes, or they could
		// take a put-back for complete without it.
		_ = wait.Sleep(ctx, time.Until(joined.Add(beatInterval+beatInterval/4)))
	}
}

func (ws *watcher) stop() {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	ws.stopped = true
	for _, w := range *ws.watches.Load() {
		w.retire(redis.ErrClosed)
	}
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

func (ws *watcher) look(ctx context.Context, key string) (*view, error) {
	w, err := ws.of(ctx, key)
	if err != nil {
		return nil, err
	}
	return w.look(ctx)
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
	ctx, cancel := context.WithTimeout(context.Background(), beatTimeout)
	defer cancel()
	found, err := wait.For(ctx, func() (markers, error) { return findMarkers(ctx, ws.records) })
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if ws.remapped = time.Now(); err != nil || ws.stopped {
		return nil, cmp.Or(err, redis.ErrClosed)
	}
	old := map[string]*watch{}
	for _, w := range *ws.watches.Load() {
		old[w.marker] = w
	}
	watches := map[string]*watch{}
	for addr, marker := range found.byAddr {
		if watches[addr] = old[marker]; watches[addr] == nil {
			watches[addr] = startWatch(ws, marker)
		}
		delete(old, marker)
	}
	for marker, w := range old {
		if found.masterDown {
			watches[marker] = w // It may be that master's, and must see its successor.
		} else {
			w.retire(errMoved)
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

func (ws *watcher) vouchedSince() time.Time {
	if since := ws.vouched.Load(); since != nil {
		return *since
	}
	return time.Time{}
}

// vouch moves the time of the last loss forward to since. One time serves all
// masters, because keys move between them.
func (ws *watcher) vouch(since time.Time) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if since.After(ws.vouchedSince()) {
		ws.vouched.Store(&since)
	}
}

func (ws *watcher) logger() *slog.Logger { return cmp.Or(ws.cfg.logger, slog.Default()) }

func (ws *watcher) reportLoss(marker, cause string, n tally) {
	ws.logger().Warn("idempotency: Redis may have lost records; this server has put back those that it had",
		"cause", "Redis "+cause, "marker", marker, "answers", n.answers, "identities", n.identities, "claims", n.claims)
	loss := fmt.Errorf("redisstore: Redis %s; put back %d answers, %d identities and %d claims", cause, n.answers, n.identities, n.claims)
	ws.untold.Store(&loss)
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
