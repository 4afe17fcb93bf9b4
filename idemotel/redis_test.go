package idemotel_test

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/idemotel"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store/memstore"
	"github.com/idempotency/idempotency/store/redisstore"
	"github.com/idempotency/idempotency/store/tiered"
)

func connect(t *testing.T, addrs ...string) redis.UniversalClient {
	// With no read timeout, only the package's own bound ends a wait.
	rdb := redis.NewUniversalClient(&redis.UniversalOptions{Addrs: addrs, ReadTimeout: -1, MaxRetries: -1})
	t.Cleanup(func() { _ = rdb.Close() })
	return rdb
}

func TestRedisInfo(t *testing.T) {
	rdb := connect(t, servertest.Redis(t, "--maxmemory", "4mb", "--maxmemory-policy", "allkeys-random").Addr)
	r := newRig(t, memstore.New(), idemotel.WithRedis(rdb))
	r.scrape(t).expect(t, samples{"idempotency_redis_keys": 0, "idempotency_redis_keys_evicted_total": 0})

	check(t, rdb.Set(t.Context(), "a", "", 0).Err())
	check(t, rdb.Set(t.Context(), "b", "", time.Millisecond).Err())
	for rdb.Exists(t.Context(), "b").Val() == 1 {
		time.Sleep(time.Millisecond)
	}
	r.scrape(t).expect(t, samples{
		"idempotency_redis_up":                 1,
		"idempotency_redis_keys":               1,
		"idempotency_redis_keys_expired_total": 1,
		"idempotency_redis_memory_limit_bytes": 4 << 20,
	})

	for i := range 100 {
		check(t, rdb.Set(t.Context(), fmt.Sprint(i), strings.Repeat("x", 64<<10), 0).Err())
	}
	got := r.scrape(t)
	if got["idempotency_redis_keys_evicted_total"] == 0 || got["idempotency_redis_memory_used_bytes"] < 3<<20 {
		t.Errorf("a full server reports %v", got.containing("redis"))
	}
}

func TestClusterReportsEachMaster(t *testing.T) {
	cluster := servertest.Cluster(t, 0)
	rdb := connect(t, cluster.Addrs...)
	for i := range 30 {
		check(t, rdb.Set(t.Context(), fmt.Sprint(i), "", 0).Err())
	}
	r := newRig(t, memstore.New(), idemotel.WithRedis(rdb))
	got, total := r.scrape(t), 0.0
	for _, addr := range cluster.Addrs {
		total += got[fmt.Sprintf("idempotency_redis_keys{node=%q}", addr)]
	}
	if total != 30 || got["idempotency_redis_up"] != 1 {
		t.Errorf("want 30 keys on three masters, got %v", got.containing("redis"))
	}

	cluster.Nodes[0].Kill()
	got = r.scrape(t)
	got.expect(t, samples{"idempotency_redis_up": 0})
	if left := got.containing("idempotency_redis_keys{"); len(left) != 2 {
		t.Errorf("want the two other masters, got %v", left)
	}
}

func TestHungRedisHoldsOneConnection(t *testing.T) {
	servertest.Slow(t, "waits out a hung Redis")
	server := servertest.Redis(t)
	rdb := connect(t, server.Addr)
	r := newRig(t, memstore.New(), idemotel.WithRedis(rdb))
	r.scrape(t).expect(t, samples{"idempotency_redis_up": 1})

	server.Pause()
	for range 2 {
		r.scrape(t).expect(t, samples{"idempotency_redis_up": 0, "idempotency_handlers_running": 0})
	}
	if n := rdb.PoolStats().TotalConns; n != 1 {
		t.Errorf("%d connections, want 1", n)
	}
	server.Resume()
	r.scrape(t).expect(t, samples{"idempotency_redis_up": 1})
}

func TestMiniredisLeavesGaps(t *testing.T) {
	got := newRig(t, memstore.New(), idemotel.WithRedis(connect(t, miniredis.RunT(t).Addr()))).scrape(t)
	got.expect(t, samples{"idempotency_redis_up": 1})
	if made := got.containing("memory"); len(made) > 0 {
		t.Errorf("the server says nothing of memory, yet there is %v", made)
	}
}

func TestBreakerState(t *testing.T) {
	server := servertest.Redis(t)
	rdb := connect(t, server.Addr)
	st := tiered.New(redisstore.NewCache(rdb), memstore.New(), tiered.WithBreakerCooldown(time.Hour))
	r := newRig(t, st, idemotel.WithRedis(rdb))
	r.scrape(t).expect(t, samples{"idempotency_cache_breaker_state": 0})

	server.Kill()
	for i := range 10 {
		r.call(t.Context(), charge, fmt.Sprint(i), 1, succeed)
	}
	got := r.scrape(t)
	got.expect(t, samples{"idempotency_cache_breaker_state": 2, "idempotency_redis_up": 0, calls(charge, "executed"): 10})
	if got[`idempotency_events_total{event="cache_bypassed"}`] == 0 {
		t.Error("no bypass was counted")
	}
}

func TestLossIsCounted(t *testing.T) {
	servertest.Slow(t, "waits out a put-back")
	rdb := connect(t, servertest.Redis(t).Addr)
	st, err := redisstore.New(t.Context(), rdb, redisstore.WithLogger(slog.New(slog.DiscardHandler)))
	check(t, err)
	r := newRig(t, st)
	r.call(t.Context(), charge, "k", 1, succeed)
	r.scrape(t).expect(t, samples{`idempotency_events_total{event="records_lost"}`: 0})

	check(t, rdb.FlushAll(t.Context()).Err())
	// A replay need not wait until the store has reported the loss.
	for start := time.Now(); r.scrape(t)[`idempotency_events_total{event="records_lost"}`] == 0 && time.Since(start) < time.Minute; {
		r.call(t.Context(), charge, "k", 1, succeed)
	}
	r.call(t.Context(), charge, "k", 1, succeed)
	r.scrape(t).expect(t, samples{
		`idempotency_events_total{event="records_lost"}`: 1,
		`idempotency_events_total{event="executed"}`:     1,
	})
}

// panickingHook panics in every command.
type panickingHook struct{}

func (panickingHook) DialHook(next redis.DialHook) redis.DialHook { return next }

func (panickingHook) ProcessHook(redis.ProcessHook) redis.ProcessHook {
	return func(context.Context, redis.Cmder) error { panic("in the hook") }
}

func (panickingHook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}

func TestHookThatPanicsReadsAsDown(t *testing.T) {
	rdb := connect(t, miniredis.RunT(t).Addr())
	rdb.AddHook(panickingHook{})
	newRig(t, memstore.New(), idemotel.WithRedis(rdb)).scrape(t).expect(t, samples{"idempotency_redis_up": 0})
}
