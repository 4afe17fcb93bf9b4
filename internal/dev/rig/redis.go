package rig

import (
	"context"
	"encoding/base64"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/redis/go-redis/v9"
	"go.uber.org/goleak"

	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/internal/skip"
	"github.com/idempotency/idempotency/store/redisstore"
)

// RedisService is a Service on a real Redis, which it reaches through a proxy.
type RedisService struct {
	*Service
	redis *servers.Redis
	Proxy *servers.Proxy
	Trips *TripCounter
}

// OnRedis returns a service on a Redis of its own. It fails the test if any goroutine
// is left behind. The driver has its default settings, under which it re-sends
// commands and ignores deadlines.
func OnRedis(t *testing.T) RedisService {
	t.Helper()
	existing := goleak.IgnoreCurrent()
	t.Cleanup(func() { Eventually(t, "no goroutine is left", func() bool { return goleak.Find(existing) == nil }) })
	server := servertest.Redis(t)
	proxy := servertest.Proxy(t, server.Addr)
	rdb := redis.NewClient(&redis.Options{Addr: proxy.Addr})
	t.Cleanup(func() { _ = rdb.Close() })
	trips := &TripCounter{}
	rdb.AddHook(trips)
	return RedisService{NewService(t, Must(redisstore.New(skip.With(t.Context(), skip.Pause), rdb))), server, proxy, trips}
}

// Do sends a command straight to Redis. It must succeed.
func (r RedisService) Do(args ...any) *redis.Cmd {
	r.T.Helper()
	cmd := r.redis.Do(args...)
	WantEqual(r.T, "Redis's error", cmd.Err(), nil)
	return cmd
}

// RedisKey returns the Redis key of the record of a key of Charge.
func RedisKey(key string) string {
	id := IDOf(ChargeMethod, key)
	return "idem:" + base64.RawURLEncoding.EncodeToString(id[:])
}

// TripCounter counts the round trips that touch a record, which leaves out the
// store's heartbeats.
type TripCounter struct{ atomic.Int64 }

func (c *TripCounter) count(cmds ...redis.Cmder) {
	isRecord := func(arg any) bool {
		key, _ := arg.(string)
		return strings.HasPrefix(key, "idem:") && !strings.HasPrefix(key, "idem:marker") && !strings.HasPrefix(key, "idem:epoch")
	}
	if slices.ContainsFunc(cmds, func(cmd redis.Cmder) bool { return slices.ContainsFunc(cmd.Args(), isRecord) }) {
		c.Add(1)
	}
}

// DialHook implements redis.Hook.
func (*TripCounter) DialHook(next redis.DialHook) redis.DialHook { return next }

// ProcessHook implements redis.Hook.
func (c *TripCounter) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error { c.count(cmd); return next(ctx, cmd) }
}

// ProcessPipelineHook implements redis.Hook.
func (c *TripCounter) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error { c.count(cmds...); return next(ctx, cmds) }
}
