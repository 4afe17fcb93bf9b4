package redisstore

import (
	"context"
	"crypto/rand"
	_ "embed"
	"errors"
	"math"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

//go:embed epoch.lua
var epochSource string

var epochHash = redis.NewScript(epochSource).Hash()

// epochCheck confirms, in the round trip of a write, that a master is still in an epoch.
//
// Each check and heartbeat leaves the store's stamp in the marker: the time at which
// it was sent, on the write log's clock. A marker with an older stamp than Redis has
// acknowledged has gone backwards.
type epochCheck struct {
	marker, name, epoch string
	heedsEvictions      bool
	log                 *writeLog

	acked   atomic.Int64 // the latest stamp that Redis has acknowledged
	reading atomic.Pointer[reading]
	// readsPolicy is set while CONFIG GET shows that the server does not evict. The
	// script then counts evictions only once a millisecond, which is much cheaper.
	readsPolicy atomic.Bool
}

// epochCheckCmds is one use of an epochCheck.
type epochCheckCmds struct {
	stamp  time.Duration
	script *redis.IntCmd
	policy *redis.MapStringStringCmd // nil unless asked
}

// args returns the arguments that a check and a heartbeat share.
func (c *epochCheck) args(stamp time.Duration, evictions string) []any {
	if !c.heedsEvictions {
		evictions = "ignore"
	}
	return []any{"evalsha", epochHash, 1, c.marker, c.name, c.epoch, stamp.Microseconds(), time.Duration(c.acked.Load()).Microseconds(), evictions}
}

func (c *epochCheck) commands(ctx context.Context) epochCheckCmds {
	cmds, evictions := epochCheckCmds{stamp: c.log.now()}, "always"
	if c.readsPolicy.Load() {
		cmds.policy, evictions = redis.NewMapStringStringCmd(ctx, "config", "get", "maxmemory-policy"), "sample"
	}
	cmds.script = redis.NewIntCmd(ctx, c.args(cmds.stamp, evictions)...)
	cmds.script.SetFirstKeyPos(3)
	return cmds
}

// appendTo adds the commands to a pipeline, which go-redis will then not send a second time.
func (cmds epochCheckCmds) appendTo(pipeline []redis.Cmder) []redis.Cmder {
	if cmds.policy != nil {
		pipeline = append(pipeline, cmds.policy)
	}
	return append(pipeline, sentOnce{cmds.script})
}

type sentOnce struct{ *redis.IntCmd }

// NoRetry implements [redis.Cmder]. It applies to the command's whole pipeline.
func (sentOnce) NoRetry() bool { return true }

// passed reports whether cmds, which have been sent, show no sign of a loss. The
// script returns Redis's time, or 0 if the check has failed.
func (c *epochCheck) passed(cmds epochCheckCmds) bool {
	if cmds.policy != nil && cmds.policy.Val()["maxmemory-policy"] != "noeviction" {
		if err := cmds.policy.Err(); err == nil || isReply(err) {
			c.readsPolicy.Store(false)
		}
		return false
	}
	now, err := cmds.script.Result()
	if err != nil || now == 0 || (reading{redis: time.UnixMilli(now), received: time.Now()}).jumpedSince(*c.reading.Load()) {
		return false
	}
	c.acknowledge(cmds.stamp)
	return true
}

func (c *epochCheck) acknowledge(stamp time.Duration) {
	for old := c.acked.Load(); int64(stamp) > old && !c.acked.CompareAndSwap(old, int64(stamp)); {
		old = c.acked.Load()
	}
}

// heartbeat is what a store tells a marker.
type heartbeat struct {
	state
	check    *epochCheck
	status   standing
	putsBack bool
	// These two are for an epoch that this heartbeat begins.
	pause        time.Duration
	inheritedAge time.Duration // how long Redis is known to have lost nothing, if it has no marker
}

// heartbeatReply is the marker's reply. One that came too late has only a reading.
type heartbeatReply struct {
	reading
	epoch, cause string
	standing     standing
	stamp        time.Duration
	clock        time.Duration // the epoch's own, which heartbeats advance
	pauseLeft    time.Duration
	open         bool          // the epoch grants claims
	lostAgo      time.Duration // no later write is missing; until the epoch is open, its age
	putBackAgo   time.Duration // every later write that was lost has been put back
	full         bool          // Redis refuses claims for lack of memory
	// roster has the stores' names, with spaces between. It is sent only when rev changes.
	rev    int64
	roster string
}

func (r heartbeatReply) isMember() bool { return r.epoch != "" && r.standing != left }

// causes are epoch.lua's, in words.
var causes = map[string]string{
	"emptied":  "was flushed, or started empty",
	"replaced": "restarted, failed over or was restored",
	"evicted":  "evicted keys",
	"clock":    "moved its clock forward",
	"rewound":  "went back to older data",
	"late":     "lost records while a server was out of reach",
}

func (h heartbeat) send(ctx context.Context, p *pipeliner) (heartbeatReply, error) {
	sent, doubt := time.Now(), ""
	if h.jumped {
		doubt = "clock"
	}
	cmd := h.command(ctx, sent, doubt)
	err := p.together(ctx, []*op{{cmd: cmd}})
	if err == nil && isNoScript(cmd.Err()) {
		// Redis neither saves nor replicates scripts. Where INFO is forbidden, that is the sign of a new process.
		if doubt == "" {
			doubt = "replaced"
		}
		cmd = h.command(ctx, time.Now(), doubt)
		cmd.Args()[0], cmd.Args()[1] = "eval", epochSource
		err = p.together(ctx, []*op{{cmd: cmd}})
	}
	if err != nil {
		return heartbeatReply{}, err
	}
	return parseHeartbeat(cmd, sent)
}

func (h heartbeat) command(ctx context.Context, now time.Time, doubt string) *redis.SliceCmd {
	deadline, seen := int64(math.MaxInt64), h.seen
	if !h.reading.sent.IsZero() {
		deadline = h.reading.latestAt(now).UnixMilli()
	}
	kept := h.keptSince(h.check.log.dropped.get())
	if !h.putsBack {
		seen, kept = 0, 0 // Whatever this store has written is lost.
	}
	// Time in which Redis served nobody must not count as anybody's silence.
	elapsed := min(now.Sub(h.last.received), heartbeatTimeout)
	cmd := redis.NewSliceCmd(ctx, append(h.check.args(h.check.log.now(), "always"),
		deadline, string(h.status), doubt, rand.Text(), h.pause.Milliseconds(), h.inheritedAge.Milliseconds(),
		h.last.clock.Milliseconds(), elapsed.Milliseconds(), now.UnixMilli(), h.last.rev,
		h.earlier.epoch, h.earlier.rev, h.earlier.roster, seen.Milliseconds(), kept.Milliseconds())...)
	cmd.SetFirstKeyPos(3)
	return cmd
}

func parseHeartbeat(cmd *redis.SliceCmd, sent time.Time) (heartbeatReply, error) {
	reply, err := cmd.Result()
	if err != nil {
		return heartbeatReply{}, err
	}
	if len(reply) != 1 && len(reply) != 13 {
		return heartbeatReply{}, errors.New("the heartbeat script's reply is malformed")
	}
	text := func(i int) string { s, _ := reply[i].(string); return s }
	number := func(i int) int64 { n, _ := reply[i].(int64); return n }
	millis := func(i int) time.Duration { return time.Duration(number(i)) * time.Millisecond }
	at := reading{redis: time.UnixMilli(number(0)), sent: sent, received: time.Now()}
	if len(reply) == 1 {
		return heartbeatReply{reading: at}, nil
	}
	return heartbeatReply{
		reading: at, epoch: text(1), cause: text(2), standing: standing(text(3)), stamp: time.Duration(number(4)) * time.Microsecond,
		clock: millis(5), pauseLeft: millis(6), open: number(7) == 1, lostAgo: millis(8), full: number(9) == 1,
		rev: number(10), roster: text(11), putBackAgo: millis(12),
	}, nil
}
