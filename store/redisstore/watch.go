package redisstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/wait"
)

// watch follows the epochs of one master, and puts records back in each new one.
// It runs on a timer, so there is no goroutine between two heartbeats.
type watch struct {
	parent *watcher
	marker string
	view   atomic.Pointer[view]

	mu      sync.Mutex
	timer   *time.Timer
	hurried bool  // the next step is wanted at once
	retired error // why there are to be no more steps

	// These belong to step, of which one runs at a time.
	last     pulse
	witness  *witness
	doubt    bool      // Redis has been set to evict since the last pulse
	seen     time.Time // when the last pulse was asked for
	seenWell time.Time // the same, but only outside a put-back
	vouched  pulse     // the last that moved the watcher's time of loss
	repair   *repair   // of the last pulse's epoch
	isLoss   bool      // that epoch is to be reported
}

// view is what one heartbeat found. A failed one keeps the findings before it.
type view struct {
	epoch     string // empty until Redis has answered
	witness   *witness
	peers     int64
	repairing bool  // records are being put back
	unfit     error // Redis's settings are unsafe
	err       error // the heartbeat failed

	asked    time.Time
	replaced chan struct{} // nil in a watch's last view
}

// grants reports whether a claim may be granted in this view's epoch.
func (v *view) grants() bool { return v.epoch != "" && !v.repairing && v.unfit == nil }

func startWatch(parent *watcher, marker string) *watch {
	// No server has the first witness, so the first heartbeat loads another.
	first := newWitness(parent.records.pipeliner, marker, false)
	w := &watch{parent: parent, marker: marker, witness: first, repair: &repair{}}
	w.view.Store(&view{replaced: make(chan struct{})})
	w.mu.Lock()
	defer w.mu.Unlock()
	w.timer = time.AfterFunc(0, w.run)
	return w
}

// look returns the view of a heartbeat that is sent after the call.
func (w *watch) look(ctx context.Context) (*view, error) {
	now := time.Now()
	w.hurry()
	v, err := w.await(ctx, func(v *view) bool { return !v.asked.Before(now) })
	if err = cmp.Or(err, v.err); err != nil {
		return nil, fmt.Errorf("check for lost records: %w", err)
	}
	return v, nil
}

// awaitGrants waits out a put-back.
func (w *watch) awaitGrants(ctx context.Context) (*view, error) {
	v, err := w.await(ctx, func(v *view) bool { return v.grants() || v.unfit != nil })
	if err != nil {
		if v.err != nil && !errors.Is(err, v.err) {
			err = fmt.Errorf("%w, after %w", err, v.err)
		}
		return nil, fmt.Errorf("wait for lost records to be put back: %w", err)
	}
	return v, v.unfit
}

// errMoved ends a watch whose marker no longer stands for a master.
var errMoved = errors.New("the cluster's slots have moved")

// await returns the latest view, also with an error.
func (w *watch) await(ctx context.Context, enough func(*view) bool) (*view, error) {
	for {
		v := w.view.Load()
		switch {
		case enough(v):
			return v, nil
		case v.replaced == nil:
			return v, v.err
		}
		select {
		case <-v.replaced:
		case <-ctx.Done():
			return v, ctx.Err()
		}
	}
}

func (w *watch) hurry() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.timer.Stop() {
		w.timer.Reset(0)
	} else {
		w.hurried = true
	}
}

func (w *watch) retire(why error) {
	w.mu.Lock()
	w.retired = why
	w.mu.Unlock()
	w.hurry()
}

func (w *watch) run() {
	w.mu.Lock()
	retired := w.retired
	w.hurried = false
	w.mu.Unlock()
	if retired != nil {
		w.publish(func(v *view) { v.epoch, v.err, v.replaced = "", retired, nil })
		return
	}
	delay, err := wait.For(context.Background(), func() (time.Duration, error) { return w.step(), nil })
	if err != nil { // A hook or the logger has panicked.
		w.fail(time.Now(), err)
		delay = beatInterval
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.hurried {
		delay = 0
	}
	w.timer.Reset(delay)
}

func (w *watch) publish(change func(*view)) {
	old := w.view.Load()
	next := *old
	next.replaced = make(chan struct{})
	change(&next)
	w.view.Store(&next)
	close(old.replaced)
}

// step is one heartbeat and some of the put-back. It returns the time to the next.
func (w *watch) step() time.Duration {
	asked := time.Now()
	p, err := w.beat()
	w.parent.followCluster(w, err != nil)
	if err != nil {
		w.fail(asked, err)
		return beatInterval - time.Since(asked)
	}
	if p.epoch != w.last.epoch {
		w.begin(p)
	}
	r := w.repair
	repairing := w.parent.cfg.memory > 0 && (p.wait > 0 || r.needed)
	if !repairing {
		w.seenWell = asked
		if p.epoch != w.vouched.epoch || p.lost != w.vouched.lost {
			w.parent.vouch(time.Now().Add(-p.lostAgo))
			w.vouched = p
		}
	}
	w.last, w.seen, w.doubt = p, asked, false
	w.publish(func(v *view) {
		*v = view{epoch: p.epoch, witness: w.witness, peers: p.peers, repairing: repairing, asked: asked, replaced: v.replaced}
	})

	if p.wait > 0 {
		r.refresh()
	}
	if r.done {
		r.needed = false
		return min(cmp.Or(p.wait, beatInterval), beatInterval)
	}
	if !r.work() {
		return beatInterval
	}
	if r.done && w.isLoss {
		w.parent.reportLoss(w.marker, causes[p.cause], r.restored)
	}
	return 0
}

// begin starts the put-back for an epoch that is new to this watch.
func (w *watch) begin(p pulse) {
	// To a store that has just started, an empty Redis is no news.
	w.isLoss = w.last.epoch != "" || p.wait > 0 && p.cause != "emptied"
	w.repair = &repair{
		records: w.parent.records, writeLog: w.parent.writeLog, marker: w.marker,
		seen: w.seen, seenWell: w.seenWell, done: true,
	}
	if w.isLoss || p.wait > 0 {
		w.parent.losses.Add(1)
		w.repair.start()
	}
}

func (w *watch) fail(asked time.Time, err error) {
	_, isUnfit := errors.AsType[unfitError](err)
	if isUnfit && w.view.Load().unfit == nil {
		w.parent.logger().Error("idempotency: new keys are refused", "error", err.Error())
	}
	w.doubt = w.doubt || isUnfit
	w.publish(func(v *view) {
		if v.asked, v.err = asked, err; isUnfit {
			v.unfit = err
		}
	})
	if errors.Is(err, redis.ErrClosed) {
		w.parent.stop()
	}
}

// beat checks the server, and leaves a witness of its epoch in w.witness.
func (w *watch) beat() (pulse, error) {
	ctx, cancel := context.WithTimeout(context.Background(), beatTimeout)
	defer cancel()
	l, cfg := w.parent.records.pipeliner, w.parent.cfg
	master, err := l.masterOf(ctx, w.marker)
	if err != nil {
		return pulse{}, err
	}
	b := beat{
		marker: w.marker, store: w.parent.name, heedsEvictions: !cfg.allowEviction, pause: pause,
		epoch: w.last.epoch, peers: w.last.peers, doubt: w.doubt,
	}
	if b.heedsEvictions || b.epoch == "" {
		found, err := readSettings(ctx, master, cfg)
		if err != nil {
			return pulse{}, err
		}
		if (found.standIn || cfg.skipPause) && b.epoch == "" {
			b.pause = 0
		}
	}
	if w.repair.needed {
		b.hold = hold
	}
	if w.repair.done && cfg.memory > 0 {
		b.finished = w.repair.seen
	}

	t := w.witness.ask(ctx)
	p, err := b.send(ctx, l, t)
	if err != nil || p.epoch == w.witness.epoch && t.script.Err() == nil && t.script.Val() == p.epoch {
		return p, err
	}
	b.doubt = b.doubt || isNoScript(t.script.Err())
	next := newWitness(l, w.marker, b.heedsEvictions)
	t = next.load(ctx)
	if p, err = b.send(ctx, l, t); err != nil {
		return pulse{}, err
	}
	next.epoch, w.witness = p.epoch, next
	next.confirms(t) // learns whether CONFIG is allowed
	return p, t.script.Err()
}
