package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"strconv"
	"syscall"
	"time"

	"github.com/idempotency/idempotency/internal/servers"
)

// fault breaks something, and has mended it by the time it returns nil.
type fault struct {
	row    row
	inject func(context.Context, *rand.Rand) error
}

// outage lasts from well under the store timeout to well over two leases.
func outage(ctx context.Context, rng *rand.Rand) error {
	return sleep(ctx, between(rng, lease/10, 5*lease/2))
}

func pick[T any](rng *rand.Rand, from []T) T { return from[rng.IntN(len(from))] }

func serverFaults(f *fleet) []fault {
	replace := func(sig syscall.Signal) func(context.Context, *rand.Rand) error {
		return func(ctx context.Context, rng *rand.Rand) error {
			s := pick(rng, f.slots)
			if err := f.stop(ctx, sig, s); err != nil {
				return err
			}
			return f.start(ctx, s)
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
			return sleep(ctx, between(rng, lease+lease/10, 4*lease))
		}},
	}
}

func wireFaults(proxies []*servers.Proxy) []fault {
	return []fault{
		{rowRequestDropped, func(ctx context.Context, rng *rand.Rand) error {
			return sprung(ctx, pick(rng, proxies).DropNextRequest(""))
		}},
		{rowReplyLost, func(ctx context.Context, rng *rand.Rand) error {
			// This trap is spent without firing if another fault takes the reply
			// first, so it may have to be set again.
			p := pick(rng, proxies)
			for {
				select {
				case <-p.LoseNextReply("").Fired():
					return nil
				case <-time.After(lease):
				case <-ctx.Done():
					return context.Cause(ctx)
				}
			}
		}},
		{rowRequestLate, func(ctx context.Context, rng *rand.Rand) error {
			held := pick(rng, proxies).HoldNextRequest("")
			if err := errors.Join(sprung(ctx, held.Fault), outage(ctx, rng)); err != nil {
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

func sprung(ctx context.Context, trap *servers.Fault) error {
	select {
	case <-trap.Fired():
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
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
