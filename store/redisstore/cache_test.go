package redisstore_test

import (
	"bytes"
	"context"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/redisstore"
)

func cacheServer(t *testing.T) (*servers.Redis, *redis.Client) {
	server := servertest.Redis(t)
	rdb := redis.NewClient(&redis.Options{Addr: server.Addr})
	t.Cleanup(func() { rdb.Close() })
	return server, rdb
}

func TestCacheKeepsValuesOfAnySize(t *testing.T) {
	_, rdb := cacheServer(t)
	cache := redisstore.NewCache(rdb)
	for i, size := range []int{1, batch.Large, batch.Large + 1, batch.Large + 2, 4 << 20} {
		id, want := store.ID{byte(i)}, bytes.Repeat([]byte{byte(i)}, size)
		if got, err := cache.Get(t.Context(), id); got != nil || err != nil {
			t.Fatalf("before Set: %q, %v", got, err)
		}
		if err := cache.Set(t.Context(), id, want, time.Minute); err != nil {
			t.Fatal(err)
		}
		if got, err := cache.Get(t.Context(), id); err != nil || !bytes.Equal(got, want) {
			t.Errorf("got %d bytes and %v, want %d", len(got), err, size)
		}
	}
	for _, key := range rdb.Keys(t.Context(), "*").Val() {
		if ttl := rdb.PTTL(t.Context(), key).Val(); ttl <= 0 || ttl > time.Minute {
			t.Errorf("%q has TTL %v", key, ttl)
		}
	}
}

func TestCacheAndStoreShareAPrefix(t *testing.T) {
	_, rdb := cacheServer(t)
	prefix := redisstore.WithPrefix("app:")
	st, err := redisstore.New(t.Context(), rdb, prefix)
	if err != nil {
		t.Fatal(err)
	}
	if err := redisstore.NewCache(rdb, prefix).Set(t.Context(), store.ID{}, []byte("cached"), time.Minute); err != nil {
		t.Fatal(err)
	}
	if rec, err := st.Get(t.Context(), store.ID{}); err != nil || rec.State != store.Absent {
		t.Errorf("the store's Get sees %+v, %v", rec, err)
	}
	if page, err := st.Scan(t.Context(), store.Query{Limit: 100}); err != nil || len(page.Entries) > 0 {
		t.Errorf("the store's Scan sees %+v, %v", page, err)
	}
	if got, err := redisstore.NewCache(rdb).Get(t.Context(), store.ID{}); got != nil || err != nil {
		t.Errorf("a cache with another prefix sees %q, %v", got, err)
	}
}

func TestCacheTreatsAnotherTypeAsAMiss(t *testing.T) {
	_, rdb := cacheServer(t)
	cache := redisstore.NewCache(rdb)
	if err := cache.Set(t.Context(), store.ID{}, []byte("cached"), time.Minute); err != nil {
		t.Fatal(err)
	}
	key := rdb.RandomKey(t.Context()).Val()
	rdb.Del(t.Context(), key)
	rdb.LPush(t.Context(), key, "junk")
	if got, err := cache.Get(t.Context(), store.ID{}); got != nil || err != nil {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestCacheReportsAHungOrDeadServer(t *testing.T) {
	server, rdb := cacheServer(t)
	for _, fault := range []func(){server.Pause, server.Kill} {
		fault()
		cache := redisstore.NewCache(rdb)
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		_, getErr := cache.Get(ctx, store.ID{})
		setErr := cache.Set(ctx, store.ID{}, []byte("cached"), time.Minute)
		cancel()
		if getErr == nil || setErr == nil {
			t.Errorf("Get: %v, Set: %v, want two errors", getErr, setErr)
		}
	}
}
