package pgstore_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/pgstore"
	"github.com/idempotency/idempotency/store/storetest"
)

func TestConformance(t *testing.T) {
	t.Parallel()
	for name, newStore := range map[string]func(*testing.T) *pgstore.Store{
		"default": func(t *testing.T) *pgstore.Store { return open(t, connect(t, database(t))) },
		"in batches, serializable, being swept": func(t *testing.T) *pgstore.Store {
			pool := connect(t, database(t), defaultIsolation(pgx.Serializable))
			st := open(t, pool, pgstore.WithSweepInterval(50*time.Millisecond))
			st.AlwaysBatch()
			return st
		},
		"in batches, as if behind a pooler": func(t *testing.T) *pgstore.Store {
			st := open(t, connect(t, database(t)))
			st.AlwaysBatch()
			st.AsIfPooled()
			return st
		},
		"behind PgBouncer": func(t *testing.T) *pgstore.Store {
			return open(t, connect(t, behindPgBouncer(t)))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			st := newStore(t)
			storetest.Run(t, func(*testing.T) store.Store { return st })
		})
	}
}

// behindPgBouncer returns a database's URL through a pooler that moves clients
// from one server connection to another.
func behindPgBouncer(t *testing.T) string {
	bouncer := servertest.PgBouncer(t, cluster(t), "default_pool_size=3", "server_round_robin=1")
	return servers.Via(database(t), bouncer.Addr)
}

func TestNewRefusesBadSettings(t *testing.T) {
	t.Parallel()
	pool := connect(t, database(t))
	for _, tc := range []struct {
		name string
		opt  pgstore.Option
	}{
		{"WithTable", pgstore.WithTable("")},
		{"WithTable", pgstore.WithTable(strings.Repeat("t", 56))},
		{"WithTable", pgstore.WithTable("a\x00b")},
		{"WithSchema", pgstore.WithSchema(strings.Repeat("s", 64))},
		{"WithSchema", pgstore.WithSchema("\xff")},
		{"WithSweepInterval", pgstore.WithSweepInterval(-1)},
		{"WithSweepBatch", pgstore.WithSweepBatch(0)},
		{"WithLogger", pgstore.WithLogger(nil)},
	} {
		_, newErr := pgstore.New(t.Context(), pool, tc.opt)
		for _, err := range []error{newErr, pgstore.Migrate(t.Context(), pool, tc.opt)} {
			if err == nil || !strings.Contains(err.Error(), tc.name) {
				t.Errorf("got %v, want an error that names %s", err, tc.name)
			}
		}
	}
	if _, err := pgstore.New(t.Context(), nil); err == nil {
		t.Error("New accepted a nil pool")
	}
}

func TestStoreWorksWhileTheUsersPoolIsUsedUp(t *testing.T) {
	t.Parallel()
	pool := connect(t, database(t), func(cfg *pgxpool.Config) { cfg.MaxConns = 1 })
	st := open(t, pool)
	conn, err := pool.Acquire(t.Context())
	check(t, err)
	defer conn.Release()

	id, rec := claim(t, st)
	put(t, st, id, rec.Version, renewed(rec))
}

func TestCloseLeavesTheUsersPoolOpen(t *testing.T) {
	t.Parallel()
	st, pool := fresh(t)
	claim(t, st)
	st.Close()
	if _, err := st.Put(t.Context(), random(), store.Version{}, held()); !errors.Is(err, store.ErrNotWritten) {
		t.Errorf("Put after Close: %v", err)
	}
	eventually(t, "only the user's connections are left", func() bool {
		const sessions = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND backend_type = 'client backend'"
		return number(t, pool, sessions) == int64(pool.Stat().TotalConns())
	})
}

// A lock would set xmax, and a transaction that sets it must flush the WAL.
func TestRefusedPutsTakeNoLock(t *testing.T) {
	t.Parallel()
	st, pool := fresh(t)
	finished, running := store.ID(random()), store.ID(random())
	put(t, st, finished, store.Version{}, done("answer"))
	put(t, st, running, store.Version{}, held())
	for _, id := range []store.ID{finished, running} {
		for _, old := range []store.Version{{}, held().Version} {
			next := held()
			if got, err := st.Put(t.Context(), id, old, next); err != nil || got.Is(next) || got.TTL <= 0 {
				t.Fatalf("got %+v, %v, want the existing record with its TTL", got, err)
			}
		}
	}
	if n := number(t, pool, "SELECT count(*) FROM idempotency_records WHERE xmax::text <> '0'"); n != 0 {
		t.Errorf("%d rows were locked", n)
	}
}

func TestAnswersTooBigForOneBatchArriveWhole(t *testing.T) {
	t.Parallel()
	st, _ := fresh(t)
	answers := map[store.ID][]byte{}
	for i := range 48 {
		id, data := store.ID(random()), bytes.Repeat([]byte{byte(i)}, batch.Large+i/40)
		answers[id] = put(t, st, id, store.Version{}, done(string(data))).Data
	}
	var wg sync.WaitGroup
	for id, want := range answers {
		wg.Go(func() {
			if got, err := st.Put(t.Context(), id, store.Version{}, held()); err != nil || !bytes.Equal(got.Data, want) {
				t.Errorf("got %d bytes and %v, want %d", len(got.Data), err, len(want))
			}
		})
	}
	wg.Wait()
}

func TestOverlappingBatchesDoNotDeadlock(t *testing.T) {
	t.Parallel()
	pool := connect(t, database(t))
	replicas := []*pgstore.Store{open(t, pool), open(t, pool), open(t, pool)}
	for range 15 {
		var ids [40]store.ID
		for i := range ids {
			ids[i] = random()
		}
		var winners [len(ids)]atomic.Int32
		var wg sync.WaitGroup
		for _, st := range replicas {
			for _, i := range rand.Perm(len(ids)) {
				wg.Go(func() {
					next := held()
					if putPatiently(t, st, ids[i], store.Version{}, next).Is(next) {
						winners[i].Add(1)
						putPatiently(t, st, ids[i], next.Version, done("answer"))
					}
				})
			}
		}
		wg.Wait()
		for i, id := range ids {
			if n := winners[i].Load(); n != 1 {
				t.Fatalf("%d claims won one key", n)
			}
			expect(t, replicas[0], id, done("answer"))
		}
	}
}

// putPatiently tries again after ErrBusy, as the guard does.
func putPatiently(t *testing.T, st store.Store, id store.ID, old store.Version, next store.Record) store.Record {
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	for {
		rec, err := st.Put(ctx, id, old, next)
		if errors.Is(err, store.ErrBusy) {
			continue
		}
		if err != nil {
			t.Error(err)
		}
		return rec
	}
}

// Each cached plan is made while the analysed tables are empty, which is when
// reading all of a table looks cheapest.
func TestLookupsStayOnTheKeyAsTheTableGrows(t *testing.T) {
	t.Parallel()
	st, pool := fresh(t)
	execSQL(t, pool, "VACUUM ANALYZE")
	execSQL(t, pool, "ALTER TABLE idempotency_records SET (autovacuum_enabled = off)")
	work := func() {
		for range 8 {
			id, rec := claim(t, st)
			putPatiently(t, st, id, store.Version{}, held())
			rec = put(t, st, id, rec.Version, renewed(rec))
			put(t, st, id, rec.Version, done("answer"))
			expect(t, st, id, done("answer"))

			id, rec = claim(t, st)
			tx := begin(t, pool, pgx.ReadCommitted)
			check(t, complete(t, st.InTx(tx), id, rec))
			check(t, tx.Commit(t.Context()))
			put(t, st, id, rec.Version, committed)
			_, err := st.Scan(t.Context(), store.Query{Limit: 10, HeldOnly: true})
			check(t, err)
		}
	}
	work()
	alone := st
	st = open(t, pool)
	st.AlwaysBatch()
	work()
	const rows = 10_000
	execSQL(t, pool, `INSERT INTO idempotency_records (id, expires_at, state, data)
		SELECT gen_random_uuid(), now() + interval '1 hour', 3, '' FROM generate_series(1, $1)`, rows)
	work()
	st.Close()
	st = alone
	work()

	pool.Reset()
	st.Close() // A session reports its counts when it ends.
	const stat = " FROM pg_stat_user_tables WHERE relname = 'idempotency_records'"
	eventually(t, "the counts are in", func() bool { return number(t, pool, "SELECT n_tup_upd"+stat) == 4*8*3 })
	if n := number(t, pool, "SELECT seq_tup_read + idx_tup_fetch"+stat); n >= rows {
		t.Errorf("%d rows were read", n)
	}
}
