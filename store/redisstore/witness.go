package redisstore

import (
	"context"
	"crypto/rand"
	_ "embed"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

//go:embed witness.lua
var witnessSource string

// countInterval is the least time between two counts of a server's evictions,
// while its policy is seen not to evict.
const countInterval = time.Millisecond

// witness tells cheaply that a master is still in an epoch.
//
// The marker alone cannot: it survives in a snapshot or on a replica that lacks
// later writes. So each witness is a script that nobody else has, loaded once,
// just before the heartbeat that checked the server. Redis neither saves nor
// replicates scripts, so any other process answers NOSCRIPT.
//
// The script can also count evictions, but that needs INFO, which costs Redis
// several times what a claim does. Where CONFIG GET shows that the server does
// not evict, the count is needed only for a policy that was set and unset again.
type witness struct {
	marker, source, hash string
	epoch                string // set by the heartbeat that loads it
	heedsEvictions       bool

	readsPolicy atomic.Bool
	counted     atomic.Int64 // when, since origin
}

// testimony is the commands that ask a witness once.
type testimony struct {
	script *redis.StringCmd
	policy *redis.MapStringStringCmd // nil unless asked
}

func newWitness(l *pipeliner, marker string, heedsEvictions bool) *witness {
	w := &witness{marker: marker, source: witnessSource + "-- " + rand.Text(), heedsEvictions: heedsEvictions}
	w.hash = redis.NewScript(w.source).Hash()
	w.readsPolicy.Store(heedsEvictions && l.oneShard.Load()) // CONFIG has no key to be routed by.
	return w
}

// load is like ask, and leaves the script on the server.
func (w *witness) load(ctx context.Context) testimony { return w.commands(ctx, "eval", w.source) }

func (w *witness) ask(ctx context.Context) testimony { return w.commands(ctx, "evalsha", w.hash) }

func (w *witness) commands(ctx context.Context, name, script string) testimony {
	var t testimony
	count := w.heedsEvictions
	if w.readsPolicy.Load() {
		t.policy = redis.NewMapStringStringCmd(ctx, "config", "get", "maxmemory-policy")
		now := int64(time.Since(origin))
		if count = now-w.counted.Load() >= int64(countInterval); count {
			w.counted.Store(now)
		}
	}
	t.script = redis.NewStringCmd(ctx, name, script, 1, w.marker, count)
	t.script.SetFirstKeyPos(3)
	return t
}

// confirms reports whether t, which has been sent, shows no sign of a loss.
func (w *witness) confirms(t testimony) bool {
	if t.policy != nil && t.policy.Val()["maxmemory-policy"] != "noeviction" {
		if err := t.policy.Err(); err == nil || isReply(err) {
			w.readsPolicy.Store(false) // Hosted services often forbid CONFIG.
		}
		return false
	}
	return t.script.Err() == nil && t.script.Val() == w.epoch
}

// appendTo adds t to a pipeline, which go-redis will then not send a second time.
func (t testimony) appendTo(cmds []redis.Cmder) []redis.Cmder {
	if t.policy != nil {
		cmds = append(cmds, t.policy)
	}
	return append(cmds, sentOnce{t.script})
}

type sentOnce struct{ *redis.StringCmd }

// NoRetry implements [redis.Cmder]. It applies to the command's whole pipeline.
func (sentOnce) NoRetry() bool { return true }
