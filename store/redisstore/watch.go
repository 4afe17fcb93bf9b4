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

const (
	// settingsInterval is how often a healthy master's settings are read. An eviction
	// is noticed without that.
	settingsInterval = 2 * time.Second
	// claimsInterval is how often some of the write log's unknown claims are looked up.
	claimsInterval = time.Minute
)

var (
	// errMoved ends a watch whose marker no longer stands for a master.
	errMoved = errors.New("the cluster's slots have moved")
	errFull  = errors.New("the server has reached its maxmemory")
)

// watch follows the epochs of one master, and starts a put-back in each new one.
// It runs on a timer, so there is no goroutine between two heartbeats.
type watch struct {
	parent *watcher
	marker string
	view   atomic.Pointer[view]

	mu      sync.Mutex
	timer   *time.Timer
	hurried bool // the next step is wanted at once
	moved   bool

	// These belong to step, of which one runs at a time.
	settingsRead time.Time
	claimsRead   time.Time
	standIn      bool
	vouchedFor   string // the last epoch whose final date the watcher has
}

// view is what the heartbeats have found. A failed one keeps the findings before it.
type view struct {
	state
	check   *epochCheck
	putBack *putBack // of the epoch
	grants  bool
	// refusing is since when new keys have been refused, or zero.
	refusing time.Time
	unfit    error // Redis's settings are unsafe
	err      error // the heartbeat failed

	asked    time.Time
	replaced chan struct{} // nil in a watch's last view
}

// refusal returns why new keys are refused, if they are.
func (v *view) refusal() error {
	switch {
	case v.err != nil:
		return v.err
	case v.last.full:
		return errFull
	case !v.grants && v.last.standing != left:
		return errors.New("the servers are putting back records that Redis may have lost")
	}
	return nil
}

func startWatch(parent *watcher, marker string) *watch {
	w := &watch{parent: parent, marker: marker, claimsRead: time.Now()}
	w.view.Store(&view{check: w.newCheck(""), putBack: noPutBack(0), refusing: time.Now(), replaced: make(chan struct{})})
	w.mu.Lock()
	defer w.mu.Unlock()
	w.timer = time.AfterFunc(0, w.run)
	return w
}

func (w *watch) newCheck(epoch string) *epochCheck {
	return &epochCheck{marker: w.marker, name: w.parent.name, epoch: epoch, heedsEvictions: !w.parent.cfg.allowEviction, log: w.parent.log}
}

// look returns the view of a heartbeat that is sent after the call.
func (w *watch) look(ctx context.Context) (*view, error) {
	now, before := time.Now(), w.view.Load()
	w.hurry()
	v, err := w.await(ctx, func(v *view) bool { return v != before && !v.asked.Before(now) && (!v.jumped || v.err != nil) })
	if err := cmp.Or(err, v.err); err != nil {
		return nil, fmt.Errorf("check for lost records: %w", err)
	}
	return v, nil
}

// awaitGrants waits out a put-back.
func (w *watch) awaitGrants(ctx context.Context) (*view, error) {
	v, err := w.await(ctx, func(v *view) bool { return v.grants || v.unfit != nil })
	if err != nil {
		if v.err != nil && !errors.Is(err, v.err) {
			err = fmt.Errorf("%w, after %w", err, v.err)
		}
		return nil, fmt.Errorf("wait for lost records to be put back: %w", err)
	}
	return v, v.unfit
}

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

func (w *watch) retire() {
	w.mu.Lock()
	w.moved = true
	w.mu.Unlock()
	w.hurry()
}

func (w *watch) run() {
	w.mu.Lock()
	moved := w.moved
	w.hurried = false
	w.mu.Unlock()
	old := w.view.Load()
	defer close(old.replaced)
	next := *old
	next.asked, next.replaced = time.Now(), make(chan struct{})
	if moved || w.parent.stopped.Load() {
		next.putBack.cancel()
		next.grants, next.err, next.replaced = false, redis.ErrClosed, nil
		if moved {
			next.err = errMoved
		}
		w.view.Store(&next)
		return
	}

	// wait.For turns a panic in a hook or in the logger into an error.
	start, err := wait.For(context.Background(), func() (func(), error) { return w.step(&next) })
	next.err = err
	next.grants = next.unfit == nil && next.state.grants(w.parent.cfg.memory > 0)
	if next.refusal() == nil {
		next.refusing = time.Time{}
	} else if next.refusing.IsZero() {
		next.refusing = next.asked
	}
	w.view.Store(&next)
	if start != nil {
		go start() // only now, since a write that the put-back misses must see the new epoch
	}

	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case w.hurried:
		w.timer.Reset(0)
	case err != nil:
		w.timer.Reset(heartbeatInterval - time.Since(next.asked))
	default:
		w.timer.Reset(next.nextHeartbeat())
	}
}

// step sends one heartbeat, and takes its reply into v. It may return a put-back to start.
func (w *watch) step(v *view) (start func(), _ error) {
	ctx, cancel := context.WithTimeout(context.Background(), heartbeatTimeout)
	defer cancel()
	ws := w.parent
	r, err := w.heartbeat(ctx, v)
	ws.followCluster(w, err != nil)
	if err != nil {
		if errors.Is(err, redis.ErrClosed) {
			ws.stop()
		}
		return nil, err
	}
	before := v.state
	v.state = before.after(r, ws.cfg.joinWait())
	if r.epoch == "" {
		return nil, nil
	}
	if r.epoch != before.last.epoch {
		intact := before.intactBefore(r, v.putBack.endedAt())
		v.putBack.cancel()
		if before.jumped {
			ws.log.reviseClaims()
		}
		v.check, v.putBack = w.newCheck(r.epoch), noPutBack(ws.log.now())
		if r.standing == awaited {
			// To a store that has just started, an empty Redis is no news.
			v.putBack, start = newPutBack(w, v.check, intact, before.last.epoch != "" || r.cause != "emptied", r.cause)
		}
	} else {
		v.check.acknowledge(r.stamp)
	}
	v.check.reading.Store(&r.reading)
	if w.vouchedFor != r.epoch && (r.open || ws.cfg.memory == 0) {
		at := r.received // The latest that the reply can have been made.
		if w.standIn {
			at = r.sent // With no pause, a slow reply would date the first epoch after its first claims.
			if w.vouchedFor == "" {
				at = at.Add(-standInHeadStart)
			}
		}
		ws.putBack.advance(at.Add(-r.putBackAgo))
		ws.vouched.advance(at.Add(-r.lostAgo))
		w.vouchedFor = r.epoch
		prepareRollback(ctx, ws.records.pipeliner, ws.records.prefix, w.marker, r.lostAgo)
	}
	if r.open && v.marked && time.Since(w.claimsRead) >= claimsInterval {
		w.claimsRead = time.Now()
		(&restorer{records: ws.records, log: ws.log, check: v.check}).forgetSettled(ctx)
	}
	return start, nil
}

func (w *watch) heartbeat(ctx context.Context, v *view) (heartbeatReply, error) {
	ws := w.parent
	h := heartbeat{state: v.state, check: v.check, status: ready, putsBack: ws.cfg.memory > 0, pause: pause}
	master, err := ws.records.pipeliner.masterOf(ctx, w.marker)
	if err != nil {
		return heartbeatReply{}, err
	}
	if err := w.checkSettings(ctx, master, v); err != nil {
		return heartbeatReply{}, err
	}
	if v.last.epoch == "" {
		if w.standIn || ws.cfg.skipPause {
			h.pause = 0
		}
		h.inheritedAge, err = inheritedAge(ctx, master, ws.records.prefix, w.marker)
		if err != nil {
			return heartbeatReply{}, err
		}
	}
	switch {
	case !v.putBack.restored.Load():
		h.status = restoring
	case ws.leaving.Load():
		h.status = left
	}
	if h.status == left || !v.marked {
		v.check.acked.Store(0) // The stamp goes, even if the reply is lost.
	}
	return h.send(ctx, ws.records.pipeliner)
}

// checkSettings reads the master's settings if they are due, and fails if they are unsafe.
func (w *watch) checkSettings(ctx context.Context, master redis.UniversalClient, v *view) error {
	ws := w.parent
	due := time.Since(w.settingsRead) >= settingsInterval || v.unfit != nil || !v.marked && v.last.isMember()
	if v.last.epoch != "" && (!due || ws.cfg.allowEviction) {
		return nil
	}
	found, err := readSettings(ctx, master, ws.cfg)
	if _, isUnfit := errors.AsType[unfitError](err); isUnfit {
		isNews := v.unfit == nil
		v.unfit = err
		v.putBack.ended.Store(0) // A restart may hide the evictions, so no stamp proves anything now.
		if isNews {
			ws.logger().Error("idempotency: new keys are refused", "error", err.Error())
		}
	}
	if err != nil {
		return err
	}
	v.unfit, w.standIn, w.settingsRead = nil, found.standIn, time.Now()
	if !v.marked && v.check.heedsEvictions && ws.records.pipeliner.oneShard.Load() { // CONFIG has no key to be routed by.
		v.check.readsPolicy.Store(master.ConfigGet(ctx, "maxmemory-policy").Val()["maxmemory-policy"] == "noeviction")
	}
	return nil
}
