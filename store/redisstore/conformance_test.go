package redisstore_test

import (
	"testing"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/redisstore"
	"github.com/idempotency/idempotency/store/storetest"
)

func TestConformance(t *testing.T) {
	run := func(t *testing.T, rdb redis.UniversalClient, opts ...redisstore.Option) {
		storetest.Run(t, func(t *testing.T) store.Store { return open(t, rdb, opts...) })
	}
	t.Run("miniredis", func(t *testing.T) {
		storetest.Run(t, func(t *testing.T) store.Store {
			m := miniredis.RunT(t)
			m.ClockTTL(true)
			return open(t, connect(t, m.Addr()))
		})
	})
	eachServer(t, func(t *testing.T, r *servers.Redis) { run(t, connect(t, r.Addr)) })
	t.Run("RESP2", func(t *testing.T) {
		run(t, closing(t, redis.NewClient(&redis.Options{Addr: servertest.Redis(t).Addr, Protocol: 2})))
	})
	t.Run("Sentinel", func(t *testing.T) {
		rdb := connectSentinel(t, servertest.Sentinel(t, 1))
		t.Run("default", func(t *testing.T) { run(t, rdb) })
		t.Run("WithReplicas", func(t *testing.T) { run(t, rdb, redisstore.WithReplicas(1)) })
	})
	t.Run("Cluster", func(t *testing.T) {
		c := servertest.Cluster(t, 1)
		t.Run("default", func(t *testing.T) { run(t, connectCluster(t, c)) })
		t.Run("WithReplicas", func(t *testing.T) { run(t, connectCluster(t, c), redisstore.WithReplicas(1)) })
		t.Run("reading from replicas", func(t *testing.T) {
			run(t, closing(t, redis.NewClusterClient(&redis.ClusterOptions{Addrs: c.Addrs, ReadOnly: true})))
		})
	})
}
