package redisstore

import (
	"context"
	"crypto/rand"
	"errors"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	beatInterval = 250 * time.Millisecond
	beatTimeout  = time.Second

	// pause is the least time for which a new epoch grants no claim. Every living
	// store must notice the epoch in that time, and go-redis can take a second to
	// dial again. It is below the guard's default timeout, so a call can wait it out.
	pause = 1500 * time.Millisecond
	// patience takes the place of pause while a store from before is missing.
	patience = 2500 * time.Millisecond
	// hold is how much longer a store asks for whenever it has put something back.
	hold = 2*beatInterval + 100*time.Millisecond
)

// beat is what a store tells a marker in one heartbeat.
type beat struct {
	marker, store  string
	heedsEvictions bool
	pause          time.Duration // for an epoch that this beat starts
	hold           time.Duration

	// epoch is the one that the store knows, and peers the number of stores in it.
	epoch string
	peers int64
	// doubt says that the store has signs of a loss during epoch. They count only
	// on a server that will not tell a script about itself.
	doubt bool
	// finished, if set, says that the store has put everything back in epoch. It is
	// when it last saw the epoch before.
	finished time.Time
}

// pulse is the marker's reply.
type pulse struct {
	epoch, cause string
	wait         time.Duration // until the put-back is over
	lost         int64         // no write after this time of Redis's is missing
	lostAgo      time.Duration
	peers        int64
}

// causes are beat.lua's, in words.
var causes = map[string]string{
	"emptied":  "was flushed, or started empty",
	"replaced": "restarted or failed over",
	"evicted":  "evicted keys",
}

// send runs beat.lua, on the same connection as a witness's command and after it.
func (b beat) send(ctx context.Context, l *pipeliner, t testimony) (pulse, error) {
	doubted, seenAgo := "", int64(-1)
	if b.doubt {
		doubted = b.epoch
	}
	if !b.finished.IsZero() {
		seenAgo = time.Since(b.finished).Milliseconds()
	}
	cmd := redis.NewSliceCmd(ctx, "evalsha", beatHash, 1, b.marker, b.store, rand.Text(), doubted, b.heedsEvictions,
		b.pause.Milliseconds(), patience.Milliseconds(), b.hold.Milliseconds(), b.epoch, b.peers, seenAgo)
	cmd.SetFirstKeyPos(3)
	if t.script.Name() == "eval" {
		// A witness must be loaded on the server that the beat checks, which a
		// second try after NOSCRIPT might not reach.
		cmd.Args()[0], cmd.Args()[1] = "eval", beatSource
	}
	var ops []*op
	for _, cmd := range append(t.appendTo(nil), cmd) {
		ops = append(ops, &op{cmd: cmd})
	}
	if err := l.together(ctx, ops); err != nil {
		return pulse{}, err
	}
	reply, err := cmd.Result()
	if err != nil {
		return pulse{}, err
	}
	if len(reply) != 6 {
		return pulse{}, errors.New("the heartbeat script's reply is malformed")
	}
	text := func(i int) string { s, _ := reply[i].(string); return s }
	number := func(i int) int64 { n, _ := reply[i].(int64); return n }
	return pulse{
		epoch: text(0), cause: text(1), wait: time.Duration(number(2)) * time.Millisecond,
		lost: number(3), lostAgo: time.Duration(number(4)) * time.Millisecond, peers: number(5),
	}, nil
}
