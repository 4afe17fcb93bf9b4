package main

import (
	"context"
	"errors"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/wait"
)

// loss is a way for Redis to lose records.
type loss string

const (
	lossSnapshot loss = "snapshot" // killed, and restarted from an old snapshot
	lossEmpty    loss = "empty"    // killed, and restarted with nothing
	lossFlush    loss = "flush"
	lossTwice    loss = "twice" // restarted empty, and flushed during the put-back
	lossSentinel loss = "sentinel"
	lossCluster  loss = "cluster"
	lossEviction loss = "eviction" // switched on, and later off again
)

var losses = []loss{lossSnapshot, lossEmpty, lossFlush, lossTwice, lossSentinel, lossCluster, lossEviction}

// forgetful is a Redis with no AOF, and the steps of its loss.
type forgetful struct {
	address redisAddress
	// lag is the moment from which writes will be lost.
	lag, lose func() error
	// recover returns as soon as Redis serves again.
	recover func(context.Context) error
	close   func()
}

// redisAddress is the part of [redis.UniversalOptions] that a server is told.
type redisAddress struct {
	Addrs      []string
	MasterName string
}

func (a redisAddress) connect() redis.UniversalClient {
	return redis.NewUniversalClient(&redis.UniversalOptions{Addrs: a.Addrs, MasterName: a.MasterName})
}

func startForgetful(l loss) (*forgetful, error) {
	switch l {
	case lossSentinel:
		s, err := servers.StartSentinel(1)
		if err != nil {
			return nil, err
		}
		f := failover(s.Nodes[0], s.Nodes[1], func() error { _, err := s.Master(); return err })
		f.address, f.close = redisAddress{s.Addrs, servers.MasterName}, s.Close
		return f, nil
	case lossCluster:
		c, err := servers.StartCluster(1)
		if err != nil {
			return nil, err
		}
		f := failover(c.Nodes[0], c.Nodes[len(c.Nodes)/2], func() error { return c.AwaitRecovery(0) })
		f.address, f.close = redisAddress{Addrs: c.Addrs}, c.Close
		return f, nil
	}

	r, err := servers.StartRedis()
	if err != nil {
		return nil, err
	}
	flush := func() error { return r.Do("FLUSHALL").Err() }
	restart := func(ctx context.Context) error { return errors.Join(wait.Sleep(ctx, phase), r.Restart()) }
	f := &forgetful{
		address: redisAddress{Addrs: []string{r.Addr}}, close: r.Close,
		lag: func() error { return nil }, lose: func() error { r.Kill(); return nil }, recover: restart,
	}
	switch l {
	case lossSnapshot:
		f.lag = func() error { return r.Do("SAVE").Err() }
	case lossFlush:
		f.lose, f.recover = flush, func(context.Context) error { return nil }
	case lossTwice:
		f.recover = func(ctx context.Context) error {
			err := restart(ctx)
			// With no server alive, no put-back comes.
			for start := time.Now(); err == nil && time.Since(start) < 2*phase; {
				var keys int
				if keys, err = r.Do("DBSIZE").Int(); keys > 100 {
					break
				}
			}
			return errors.Join(err, flush())
		}
	case lossEviction:
		f.lose = func() error { return evictSome(r) }
		f.recover = func(ctx context.Context) error {
			return errors.Join(wait.Sleep(ctx, phase), r.Do("CONFIG", "SET", "maxmemory", 0, "maxmemory-policy", "noeviction").Err())
		}
	}
	return f, nil
}

// failover loses what master takes once replica has been cut off from it.
func failover(master, replica *servers.Redis, await func() error) *forgetful {
	return &forgetful{
		lag: func() error {
			return errors.Join(replica.Do("CONFIG", "SET", "masterauth", "wrong").Err(), master.Do("CLIENT", "KILL", "TYPE", "replica").Err())
		},
		lose:    func() error { master.Kill(); return nil },
		recover: func(context.Context) error { return await() },
	}
}

// evictSome lowers the limit until records go. Those that expire first are
// chosen, which spares the store's marker and so hides the loss best.
func evictSome(r *servers.Redis) error {
	for {
		text, err := r.Info("used_memory")
		if err != nil {
			return err
		}
		used, _ := strconv.Atoi(text)
		if err := r.Do("CONFIG", "SET", "maxmemory-policy", "volatile-ttl", "maxmemory", used-100<<10).Err(); err != nil {
			return err
		}
		if evicted, err := r.Info("evicted_keys"); err != nil || evicted != "0" {
			return err
		}
	}
}
