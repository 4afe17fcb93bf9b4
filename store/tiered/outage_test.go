package tiered_test

import (
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/redisstore"
	"github.com/idempotency/idempotency/store/storetest"
	"github.com/idempotency/idempotency/store/tiered"
)

// cached returns a replica's own view of the Redis and the database.
func cached(t *testing.T, redisAddr, postgresURL string, opts ...tiered.Option) *tiered.Store {
	return tiered.New(redisstore.NewCache(redisClient(t, redisAddr)), postgresStore(t, postgresURL), opts...)
}

func TestConformance(t *testing.T) {
	t.Parallel()
	for _, redisUp := range []bool{true, false} {
		t.Run(fmt.Sprint("Redis up: ", redisUp), func(t *testing.T) {
			t.Parallel()
			redis := servertest.Redis(t)
			if !redisUp {
				redis.Kill()
			}
			st := cached(t, redis.Addr, database(t))
			storetest.Run(t, func(*testing.T) store.Store { return st })
		})
	}
}

func TestCallsGoOnThroughRedisFaults(t *testing.T) {
	t.Parallel()
	redis, url := servertest.Redis(t), database(t)
	proxy := servertest.Proxy(t, redis.Addr)
	cooldown := tiered.WithBreakerCooldown(100 * time.Millisecond)
	stores := [2]*tiered.Store{cached(t, redis.Addr, url, cooldown), cached(t, proxy.Addr, url, cooldown)}
	b := &bank{}
	replicas := [2]replica{b.serve(t, stores[0]), b.serve(t, stores[1])}

	// Each new key goes to both servers at once, and an old one is retried.
	var keys atomic.Int64
	var stop atomic.Bool
	var load sync.WaitGroup
	defer load.Wait()
	defer stop.Store(true)
	for range 4 {
		load.Go(func() {
			for !stop.Load() && !t.Failed() {
				n := keys.Add(1)
				var both sync.WaitGroup
				for _, r := range replicas {
					both.Go(func() {
						r.answers(fmt.Sprint(n))
						r.answers(fmt.Sprint(1 + rand.Int64N(n)))
					})
				}
				both.Wait()
			}
		})
	}

	for _, phase := range []struct {
		name    string
		begin   func()
		inTouch [2]bool
	}{
		{"well", func() {}, [2]bool{true, true}},
		{"killed", redis.Kill, [2]bool{false, false}},
		{"restarted empty", func() { check(t, redis.Restart()) }, [2]bool{true, true}},
		{"paused", redis.Pause, [2]bool{false, false}},
		{"resumed", redis.Resume, [2]bool{true, true}},
		{"cut off from one server", proxy.Cut, [2]bool{true, false}},
		{"healed", func() { check(t, proxy.Heal()) }, [2]bool{true, true}},
		{"flushed", func() { check(t, redis.Do("FLUSHALL").Err()) }, [2]bool{true, true}},
	} {
		phase.begin()
		eventually(t, "the breakers see that Redis is "+phase.name, func() bool {
			return phase.inTouch == [2]bool{stores[0].Breaker() == tiered.BreakerClosed, stores[1].Breaker() == tiered.BreakerClosed}
		})
		target := keys.Load() + 50
		eventually(t, "more keys have run", func() bool { return keys.Load() >= target })
	}
	stop.Store(true)
	load.Wait()
	for n := range keys.Load() {
		replicas[n%2].answers(fmt.Sprint(n + 1))
	}
}

func TestRedisReplaysWhilePostgresIsDown(t *testing.T) {
	t.Parallel()
	redis, pg := servertest.Redis(t), servertest.Postgres(t)
	patient := tiered.WithCacheTimeout(time.Second)
	b := &bank{}
	st := cached(t, redis.Addr, pg.URL, patient)
	first, second := b.serve(t, st, idempotency.WithSaveBeforeReply()), b.serve(t, cached(t, redis.Addr, pg.URL, patient))
	first.answers("refilled")
	st.Flush()
	check(t, redis.Do("FLUSHALL").Err())
	first.answers("refilled")
	first.answers("finished")
	st.Flush()

	pg.Kill()
	for _, r := range []replica{second, first} {
		r.answers("finished")
		r.answers("refilled")
		r.refuses("new", idempotency.ReasonStoreUnavailable)
	}

	check(t, pg.Restart())
	eventually(t, "the refused key runs", func() bool { return first.charge("new") == nil })
	second.answers("new")
}
