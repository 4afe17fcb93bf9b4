package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"strconv"
	"syscall"
	"time"

	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/wait"
)

// fault breaks something, and has mended it by the time it returns nil.
type fault struct {
	row    row
	inject func(context.Context, *rand.Rand) error
}

// outage lasts from well under the store timeout to well over two leases.
func outage(ctx context.Context, rng *rand.Rand) error {
	return wait.Sleep(ctx, between(rng, lease/10, 5*lease/2))
}

func pick[T any](rng *rand.Rand, from []T) T { return from[rng.IntN(len(from))] }

func serverFaults(f *fleet) []fault {
	replace := func(sig syscall.Signal) func(context.Context, *rand.Rand) error {
		return func(ctx context.Context, rng *rand.Rand) error {
			return f.replace(ctx, sig, pick(rng, f.slots))
		}
	}
	return []fault{
		{rowKilled, replace(syscall.SIGKILL)},
		{rowShutDown, replace(stopGracefully)},
		{rowShutDownHastily, replace(stopHastily)},
		{rowPaused, func(ctx context.Context, rng *rand.Rand) error {
			proc := pick(rng, f.slots).proc
			proc.Pause()
			defer proc.Resume()
			return wait.Sleep(ctx, between(rng, lease+lease/10, 4*lease))
		}},
	}
}

func wireFaults(proxies []*servers.Proxy) []fault {
	return []fault{
		{rowRequestDropped, func(ctx context.Context, rng *rand.Rand) error {
			p := pick(rng, proxies)
			return spring(ctx, func() *servers.Fault { return p.DropNextRequest("") })
		}},
		{rowReplyLost, func(ctx context.Context, rng *rand.Rand) error {
			p := pick(rng, proxies)
			return spring(ctx, func() *servers.Fault { return p.LoseNextReply("") })
		}},
		{rowRequestLate, func(ctx context.Context, rng *rand.Rand) error {
			p := pick(rng, proxies)
			var held servers.HeldRequest
			hold := func() *servers.Fault { held = p.HoldNextRequest(""); return held.Fault }
			if err := errors.Join(spring(ctx, hold), outage(ctx, rng)); err != nil {
				return err
			}
			// Another fault may have taken its connection, or frozen its server.
			go func() { _ = held.Deliver() }()
			return nil
		}},
		{rowRepliesDelayed, func(ctx context.Context, rng *rand.Rand) error {
			p := pick(rng, proxies)
			p.DelayReplies(between(rng, storeTimeout/10, 3*storeTimeout/2))
			defer p.DelayReplies(0)
			return outage(ctx, rng)
		}},
	}
}

// spring sets a trap until one fires. A trap is spent without firing if another
// fault closes the connection of the request that it caught.
func spring(ctx context.Context, set func() *servers.Fault) error {
	for {
		select {
		case <-set().Fired():
			return nil
		case <-time.After(4 * lease):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func redisFaults(r *servers.Redis, isCache bool) []fault {
	limit := func(ctx context.Context, rng *rand.Rand, bytes int, policy string) error {
		if err := r.Do("CONFIG", "SET", "maxmemory-policy", policy, "maxmemory", bytes).Err(); err != nil {
			return err
		}
		return errors.Join(outage(ctx, rng), r.Do("CONFIG", "SET", "maxmemory", 0).Err())
	}
	faults := []fault{
		{rowRedisPaused, func(ctx context.Context, rng *rand.Rand) error {
			r.Pause()
			defer r.Resume()
			return outage(ctx, rng)
		}},
		{rowRedisFull, func(ctx context.Context, rng *rand.Rand) error { return limit(ctx, rng, 1, "noeviction") }},
		{rowScriptsFlushed, func(context.Context, *rand.Rand) error { return r.Do("SCRIPT", "FLUSH").Err() }},
		{rowRedisRestarted, func(context.Context, *rand.Rand) error { return r.Restart() }},
	}
	if !isCache {
		return faults
	}
	return append(faults,
		fault{rowRedisFlushed, func(context.Context, *rand.Rand) error { return r.Do("FLUSHALL").Err() }},
		fault{rowRedisEvicting, func(ctx context.Context, rng *rand.Rand) error {
			info, err := r.Info("used_memory")
			if err != nil {
				return err
			}
			used, err := strconv.Atoi(info)
			if err != nil {
				return err
			}
			return limit(ctx, rng, used*3/4, "allkeys-random")
		}},
	)
}

func postgresFaults(pg *servers.Postgres, proxy *servers.Proxy) []fault {
	return []fault{
		{rowPostgresRestarted, func(context.Context, *rand.Rand) error { return pg.Restart() }},
		{rowPostgresCut, func(ctx context.Context, rng *rand.Rand) error {
			proxy.Cut()
			return errors.Join(outage(ctx, rng), proxy.Heal())
		}},
	}
}
