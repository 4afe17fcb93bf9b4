package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/wait"
)

// topology is how the Redis of a loss round is set up.
type topology string

const (
	standalone topology = "standalone"
	sentinel   topology = "sentinel"
	cluster    topology = "cluster"
)

var topologies = []topology{standalone, sentinel, cluster}

// lossEvent is one thing that can happen to Redis or to the servers.
type lossEvent func(context.Context, *rand.Rand) error

// forgetful is a Redis with no AOF, and what can happen to it.
type forgetful struct {
	address redisAddress
	masters []*servers.Redis
	events  []lossEvent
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

func sleepUpTo(ctx context.Context, rng *rand.Rand, limit time.Duration) error {
	return wait.Sleep(ctx, time.Duration(rng.Int64N(int64(limit))))
}

func startForgetful(t topology) (*forgetful, error) {
	f := &forgetful{}
	f.events = []lossEvent{f.flush, f.stall, f.evict}
	switch t {
	case sentinel:
		s, err := servers.StartSentinel(1)
		if err != nil {
			return nil, err
		}
		f.address, f.masters, f.close = redisAddress{s.Addrs, servers.MasterName}, []*servers.Redis{s.Nodes[0]}, s.Close
		f.events = append(f.events, f.failover(s.Nodes[1], func() error { _, err := s.Master(); return err }))
	case cluster:
		c, err := servers.StartCluster(1)
		if err != nil {
			return nil, err
		}
		f.address, f.masters, f.close = redisAddress{Addrs: c.Addrs}, []*servers.Redis{c.Nodes[0], c.Nodes[1], c.Nodes[2]}, c.Close
		f.events = append(f.events, f.failover(c.Nodes[3], func() error { return c.AwaitRecovery(0) }))
	default:
		r, err := servers.StartRedis()
		if err != nil {
			return nil, err
		}
		f.address, f.masters, f.close = redisAddress{Addrs: []string{r.Addr}}, []*servers.Redis{r}, r.Close
		f.events = append(f.events, f.crash, f.restoreBackup)
	}
	return f, nil
}

func (f *forgetful) anyMaster(rng *rand.Rand) *servers.Redis {
	return f.masters[rng.IntN(len(f.masters))]
}

func (f *forgetful) flush(_ context.Context, rng *rand.Rand) error {
	return f.anyMaster(rng).Do("FLUSHALL").Err()
}

// stall is too short to start a failover.
func (f *forgetful) stall(ctx context.Context, rng *rand.Rand) error {
	r := f.anyMaster(rng)
	r.Pause()
	defer r.Resume()
	return sleepUpTo(ctx, rng, phase/2)
}

// crash restarts Redis from a snapshot that lacks the latest writes.
func (f *forgetful) crash(ctx context.Context, rng *rand.Rand) error {
	r := f.masters[0]
	if err := errors.Join(r.Do("SAVE").Err(), sleepUpTo(ctx, rng, 2*phase)); err != nil {
		return err
	}
	r.Kill()
	return errors.Join(sleepUpTo(ctx, rng, 2*phase), r.Restart())
}

// restoreBackup takes Redis back to older data with no restart.
func (f *forgetful) restoreBackup(ctx context.Context, rng *rand.Rand) error {
	backup, err := servers.StartRedis()
	if err != nil {
		return err
	}
	defer backup.Close()
	if err := errors.Join(copyData(ctx, f.masters[0], backup), sleepUpTo(ctx, rng, 2*phase)); err != nil {
		return err
	}
	return copyData(ctx, backup, f.masters[0])
}

func copyData(ctx context.Context, from, to *servers.Redis) error {
	host, port, _ := net.SplitHostPort(from.Addr)
	err := to.Do("REPLICAOF", host, port).Err()
	for status := ""; err == nil && status != "up"; err = wait.Sleep(ctx, phase/60) {
		status, _ = to.Info("master_link_status")
	}
	return errors.Join(err, to.Do("REPLICAOF", "NO", "ONE").Err())
}

// failover loses what the first master takes once replica has been cut off from it.
// It can happen only once, and is a flush after that.
func (f *forgetful) failover(replica *servers.Redis, await func() error) lossEvent {
	return func(ctx context.Context, rng *rand.Rand) error {
		master := f.masters[0]
		if master == replica {
			return f.flush(ctx, rng)
		}
		err := errors.Join(replica.Do("CONFIG", "SET", "masterauth", "wrong").Err(), master.Do("CLIENT", "KILL", "TYPE", "replica").Err(),
			sleepUpTo(ctx, rng, 2*phase))
		master.Kill()
		f.masters[0] = replica
		return errors.Join(err, await())
	}
}

// evict lowers the limit until records go, and later lifts it. Those that expire
// first are chosen, which spares the store's marker and so hides the loss best.
func (f *forgetful) evict(ctx context.Context, rng *rand.Rand) error {
	r := f.anyMaster(rng)
	text, err := r.Info("used_memory")
	if err != nil {
		return err
	}
	used, _ := strconv.Atoi(text)
	return errors.Join(r.Do("CONFIG", "SET", "maxmemory-policy", "volatile-ttl", "maxmemory", used-200<<10).Err(),
		wait.Sleep(ctx, phase), sleepUpTo(ctx, rng, phase),
		r.Do("CONFIG", "SET", "maxmemory", 0, "maxmemory-policy", "noeviction").Err())
}
