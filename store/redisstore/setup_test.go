package redisstore_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/base64"
	"io"
	"log/slog"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/internal/skip"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/redisstore"
)

// none is the version that matches no record.
var none store.Version

var quiet = redisstore.WithLogger(slog.New(slog.DiscardHandler))

// eachServer runs test on a new server of each supported kind.
func eachServer(t *testing.T, test func(*testing.T, *servers.Redis)) {
	t.Run("Redis", func(t *testing.T) { test(t, servertest.Redis(t)) })
	t.Run("Redis 8", func(t *testing.T) { test(t, servertest.Redis8(t)) })
	t.Run("Valkey", func(t *testing.T) { test(t, servertest.Valkey(t)) })
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func closing[C io.Closer](t *testing.T, client C) C {
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func connect(t *testing.T, addr string) *redis.Client {
	return closing(t, redis.NewClient(&redis.Options{Addr: addr}))
}

func connectSentinel(t *testing.T, s *servers.Sentinel) *redis.Client {
	return closing(t, redis.NewFailoverClient(&redis.FailoverOptions{MasterName: servers.MasterName, SentinelAddrs: s.Addrs}))
}

func connectCluster(t *testing.T, c *servers.Cluster) *redis.ClusterClient {
	return closing(t, redis.NewClusterClient(&redis.ClusterOptions{Addrs: c.Addrs}))
}

// open returns a store that takes a Redis with no marker for a new one.
func open(t *testing.T, rdb redis.UniversalClient, opts ...redisstore.Option) *redisstore.Store {
	t.Helper()
	s, err := redisstore.New(skip.With(t.Context(), skip.Pause), rdb, append([]redisstore.Option{quiet}, opts...)...)
	must(t, err)
	t.Cleanup(func() { runtime.KeepAlive(s) }) // as a running server does
	return s
}

// peek returns a store that shows what a server holds, and changes nothing.
func peek(t *testing.T, addr string) *redisstore.Store {
	t.Helper()
	s, err := redisstore.New(skip.With(t.Context(), skip.Probe|skip.Watch), connect(t, addr))
	must(t, err)
	return s
}

func random() (b [16]byte) {
	_, _ = rand.Read(b[:])
	return b
}

// redisKey pins the layout of keys: changing it would make every key look new.
func redisKey(id store.ID) string { return "idem:" + base64.RawURLEncoding.EncodeToString(id[:]) }

func newClaim() store.Record {
	version := store.Version{Owner: random(), Rev: 1}
	return store.Record{State: store.Held, Version: version, Lease: time.Hour, TTL: 2 * time.Hour, Data: []byte("claim")}
}

func newRelease() store.Record {
	return store.Record{State: store.Released, Version: store.Version{Owner: random(), Rev: 1}, TTL: time.Hour}
}

func newAnswer(size int) store.Record {
	data := make([]byte, size)
	_, _ = rand.Read(data)
	return store.Record{State: store.Done, TTL: time.Hour, Data: data}
}

// expectPut checks that a Put leaves want.
func expectPut(t *testing.T, s store.Store, id store.ID, old store.Version, next, want store.Record) {
	t.Helper()
	got, err := s.Put(t.Context(), id, old, next)
	expectRecord(t, "Put", got, err, want)
}

func expectWrite(t *testing.T, s store.Store, id store.ID, old store.Version, next store.Record) {
	t.Helper()
	expectPut(t, s, id, old, next, next)
}

func expectGet(t *testing.T, s store.Store, id store.ID, want store.Record) {
	t.Helper()
	got, err := s.Get(t.Context(), id)
	expectRecord(t, "Get", got, err, want)
}

func expectRecord(t *testing.T, call string, got store.Record, err error, want store.Record) {
	t.Helper()
	if err != nil || !got.Is(want) || !bytes.Equal(got.Data, want.Data) {
		t.Fatalf("%s gave state %d, %x, %.20q, error %v; want state %d, %x, %.20q",
			call, got.State, got.Version, got.Data, err, want.State, want.Version, want.Data)
	}
}

func scanAll(t *testing.T, s store.Store) map[store.ID]store.Entry {
	t.Helper()
	entries := map[store.ID]store.Entry{}
	for q := (store.Query{Limit: 50}); ; {
		page, err := s.Scan(t.Context(), q)
		must(t, err)
		for _, e := range page.Entries {
			entries[e.ID] = e
		}
		q.Cursor = page.Next
		if q.Cursor == "" {
			return entries
		}
	}
}

func waitUntil(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(90 * time.Second); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func concurrently(n int, fn func(i int)) {
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() { fn(i) })
	}
	wg.Wait()
}

// everyCall takes each of the store's paths to Redis at once, on new keys.
func everyCall(ctx context.Context, s store.Store) map[string]error {
	var errs [5]error
	var wg sync.WaitGroup
	wg.Go(func() { _, errs[0] = s.Get(ctx, random()) })
	wg.Go(func() { _, errs[1] = s.Put(ctx, random(), none, newClaim()) })
	wg.Go(func() { _, errs[2] = s.Put(ctx, random(), newClaim().Version, newAnswer(10)) })
	wg.Go(func() { _, errs[3] = s.Put(ctx, random(), newClaim().Version, newAnswer(batch.Large+1)) })
	wg.Go(func() { _, errs[4] = s.Scan(ctx, store.Query{Limit: 10}) })
	wg.Wait()
	return map[string]error{"get": errs[0], "claim": errs[1], "save": errs[2], "large save": errs[3], "scan": errs[4]}
}
