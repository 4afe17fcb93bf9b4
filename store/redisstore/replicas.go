package redisstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/wait"
)

// maxWait keeps WAIT within go-redis's default read timeout.
const maxWait = 2 * time.Second

// replicas confirms that writes have been replicated.
//
// WAIT covers only its own connection, and go-redis may have sent a write on
// any, or to a master that has since been replaced. So each confirmation
// checks and touches its key on the connection that then waits.
type replicas struct {
	pipeliner *pipeliner
	count     int
	shards    *shards[confirmation]
}

type confirmation struct {
	key  string
	head []byte
	err  error
}

func newReplicas(l *pipeliner, count int) *replicas {
	r := &replicas{pipeliner: l, count: count}
	r.shards = newShards(l, r.send)
	return r
}

func (r *replicas) await(ctx context.Context, key string, value []byte) error {
	c := &confirmation{key: key, head: value[:min(len(value), headLen)]}
	if err := r.shards.of(ctx, key).Do(ctx, c, 0, nil); err != nil {
		return afterWrite(err)
	}
	return c.err
}

func (r *replicas) send(ctx context.Context, all []*confirmation) {
	byMaster := map[redis.UniversalClient][]*confirmation{}
	for _, c := range all {
		master, err := r.pipeliner.masterOf(ctx, c.key)
		if err != nil {
			c.err = err
			continue
		}
		byMaster[master] = append(byMaster[master], c)
	}
	var wg sync.WaitGroup
	for master, some := range byMaster {
		wg.Go(func() {
			// wait.For turns a hook's panic or Goexit into an error. confirm has its own time limit.
			_, err := wait.For(context.WithoutCancel(ctx), func() (struct{}, error) {
				r.confirm(ctx, master, some)
				return struct{}{}, nil
			})
			for _, c := range some {
				c.err = cmp.Or(err, c.err)
			}
		})
	}
	wg.Wait()
}

func (r *replicas) confirm(ctx context.Context, master redis.UniversalClient, some []*confirmation) {
	limit := maxWait
	if deadline, ok := ctx.Deadline(); ok {
		// Ending early gets a count instead of a broken connection. Zero would
		// mean no limit.
		limit = max(min(limit, time.Until(deadline)*9/10), time.Millisecond)
	}
	pipe := master.Pipeline()
	touches := make([]*redis.Cmd, len(some))
	for i, c := range some {
		touches[i] = pipe.Eval(ctx, touchSource, []string{c.key}, c.head)
	}
	acks := pipe.Do(ctx, "wait", r.count, limit.Milliseconds())
	_, _ = pipe.Exec(ctx) // each command has its own error

	reached, waitErr := acks.Int()
	if waitErr == nil && reached < r.count {
		waitErr = fmt.Errorf("the write reached %d of %d replicas", reached, r.count)
	}
	for i, c := range some {
		touched, err := touches[i].Int()
		if err == nil && touched != 1 {
			err = errors.New("the record changed before it was replicated")
		}
		c.err = errors.Join(err, waitErr)
	}
}
