package pgstore_test

import (
	"crypto/rand"
	"log"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/pgstore"
)

// shared is the cluster of all tests that do not break it.
var shared struct {
	once sync.Once
	pg   *servers.Postgres
	err  error
}

func TestMain(m *testing.M) {
	if url := os.Getenv(envChildDatabase); url != "" {
		log.Fatal(serveAsChild(url))
	}
	code := m.Run()
	if shared.pg != nil {
		shared.pg.Close()
	}
	os.Exit(code)
}

func cluster(t testing.TB) *servers.Postgres {
	shared.once.Do(func() { shared.pg, shared.err = servers.StartPostgres("fsync=off") })
	servertest.Check(t, shared.err)
	return shared.pg
}

var isolationLevels = []pgx.TxIsoLevel{pgx.ReadCommitted, pgx.RepeatableRead, pgx.Serializable}

func database(t testing.TB) string {
	return servertest.Database(t, cluster(t))
}

func connect(t testing.TB, url string, edits ...func(*pgxpool.Config)) *pgxpool.Pool {
	t.Helper()
	cfg, err := pgxpool.ParseConfig(url)
	check(t, err)
	for _, edit := range edits {
		edit(cfg)
	}
	pool, err := pgxpool.NewWithConfig(t.Context(), cfg)
	check(t, err)
	t.Cleanup(pool.Close)
	return pool
}

func defaultIsolation(level pgx.TxIsoLevel) func(*pgxpool.Config) {
	return func(cfg *pgxpool.Config) {
		cfg.ConnConfig.RuntimeParams["default_transaction_isolation"] = string(level)
	}
}

func open(t testing.TB, pool *pgxpool.Pool, opts ...pgstore.Option) *pgstore.Store {
	t.Helper()
	check(t, pgstore.Migrate(t.Context(), pool, opts...))
	st, err := pgstore.New(t.Context(), pool, opts...)
	check(t, err)
	t.Cleanup(st.Close)
	return st
}

// fresh returns a store in a database of its own.
func fresh(t testing.TB, opts ...pgstore.Option) (*pgstore.Store, *pgxpool.Pool) {
	t.Helper()
	pool := connect(t, database(t))
	return open(t, pool, opts...), pool
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func execSQL(t testing.TB, pool *pgxpool.Pool, sql string, args ...any) {
	t.Helper()
	_, err := pool.Exec(t.Context(), sql, args...)
	check(t, err)
}

func number(t testing.TB, pool *pgxpool.Pool, sql string, args ...any) (n int64) {
	t.Helper()
	check(t, pool.QueryRow(t.Context(), sql, args...).Scan(&n))
	return n
}

func random() (b [16]byte) {
	_, _ = rand.Read(b[:])
	return b
}

func held() store.Record {
	return store.Record{
		State: store.Held, Version: store.Version{Owner: random(), Rev: 1},
		Lease: time.Minute, TTL: time.Hour, Data: []byte("claim"),
	}
}

func renewed(r store.Record) store.Record {
	r.Version.Rev++
	return r
}

func leaseEnded(r store.Record) store.Record {
	r = renewed(r)
	r.Lease = 0
	return r
}

func released(r store.Record) store.Record {
	return store.Record{State: store.Released, Version: renewed(r).Version, TTL: time.Hour}
}

func done(data string) store.Record {
	return store.Record{State: store.Done, TTL: time.Hour, Data: []byte(data)}
}

// put fails the test unless next is written.
func put(t testing.TB, st store.Store, id store.ID, old store.Version, next store.Record) store.Record {
	t.Helper()
	got, err := st.Put(t.Context(), id, old, next)
	if err != nil || !got.Is(next) {
		t.Fatalf("Put: got %+v, %v, want %+v", got, err, next)
	}
	return next
}

func claim(t testing.TB, st store.Store) (store.ID, store.Record) {
	t.Helper()
	id := store.ID(random())
	return id, put(t, st, id, store.Version{}, held())
}

func expect(t testing.TB, st store.Store, id store.ID, want store.Record) {
	t.Helper()
	if got, err := st.Get(t.Context(), id); err != nil || !got.Is(want) {
		t.Fatalf("Get: got %+v, %v, want %+v", got, err, want)
	}
}

func eventually(t testing.TB, what string, ok func() bool) {
	t.Helper()
	for deadline := time.Now().Add(20 * time.Second); !ok(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func awaitExpiry(t testing.TB, st store.Store, id store.ID) {
	t.Helper()
	eventually(t, "the record expires", func() bool {
		rec, err := st.Get(t.Context(), id)
		check(t, err)
		return rec.State == store.Absent
	})
}
