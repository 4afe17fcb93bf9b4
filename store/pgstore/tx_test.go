package pgstore_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/pgstore"
)

var committed = done("committed")

// begin opens a transaction and takes its snapshot.
func begin(t *testing.T, pool *pgxpool.Pool, level pgx.TxIsoLevel) pgx.Tx {
	t.Helper()
	tx, err := pool.BeginTx(t.Context(), pgx.TxOptions{IsoLevel: level})
	check(t, err)
	t.Cleanup(func() { _ = tx.Rollback(context.WithoutCancel(t.Context())) })
	_, err = tx.Exec(t.Context(), "SELECT 1")
	check(t, err)
	return tx
}

func complete(t *testing.T, tx store.Tx, id store.ID, owner store.Record) error {
	return tx.Complete(t.Context(), id, owner.Version.Owner, committed.Data, committed.TTL)
}

// inEachMode runs test at each isolation level, with lone and with batched Puts.
func inEachMode(t *testing.T, test func(t *testing.T, st *pgstore.Store, begin func() pgx.Tx)) {
	t.Parallel()
	url := database(t)
	for _, level := range isolationLevels {
		for _, batched := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s, batched=%t", level, batched), func(t *testing.T) {
				pool := connect(t, url, defaultIsolation(level))
				st := open(t, pool)
				if batched {
					st.AlwaysBatch()
				}
				test(t, st, func() pgx.Tx { return begin(t, pool, level) })
			})
		}
	}
}

// pooled runs test behind PgBouncer.
func pooled(t *testing.T, test func(t *testing.T, st *pgstore.Store, begin func() pgx.Tx)) {
	t.Run("behind PgBouncer", func(t *testing.T) {
		pool := connect(t, behindPgBouncer(t), func(cfg *pgxpool.Config) { cfg.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeExec })
		test(t, open(t, pool), func() pgx.Tx { return begin(t, pool, pgx.ReadCommitted) })
	})
}

// changes are the ways in which a key can be taken from its owner.
var changes = map[string]func(store.Record) store.Record{
	"takeover": func(store.Record) store.Record { return held() },
	"release":  released,
	"answer":   func(store.Record) store.Record { return done("other") },
}

func TestCommittedAnswerBeatsEveryLaterPut(t *testing.T) {
	inEachMode(t, func(t *testing.T, st *pgstore.Store, begin func() pgx.Tx) {
		for _, change := range []func(store.Record) store.Record{renewed, leaseEnded, changes["takeover"], released, changes["answer"]} {
			id, rec := claim(t, st)
			tx := begin()
			check(t, complete(t, st.InTx(tx), id, rec))
			expect(t, st, id, rec)
			check(t, tx.Commit(t.Context()))
			for _, old := range []store.Version{{}, rec.Version, rec.Version} {
				if got, err := st.Put(t.Context(), id, old, change(rec)); err != nil || !got.Is(committed) || got.TTL <= 0 {
					t.Fatalf("got %+v, %v, want the committed answer with its TTL", got, err)
				}
				expect(t, st, id, committed)
			}
			again := begin()
			if err := complete(t, st.InTx(again), id, rec); !errors.Is(err, store.ErrNotOwner) {
				t.Errorf("completing again: %v", err)
			}
			check(t, again.Rollback(t.Context()))
		}
	})
}

func TestOpenTransactionAllowsOnlyRenewals(t *testing.T) {
	inEachMode(t, func(t *testing.T, st *pgstore.Store, begin func() pgx.Tx) {
		id, rec := claim(t, st)
		tx := begin()
		rec = put(t, st, id, rec.Version, renewed(rec))
		check(t, complete(t, st.InTx(tx), id, rec))
		for name, change := range changes {
			rec = put(t, st, id, rec.Version, renewed(rec))
			if _, err := st.Put(t.Context(), id, rec.Version, change(rec)); !errors.Is(err, store.ErrBusy) {
				t.Errorf("%s: got %v, want ErrBusy", name, err)
			}
		}
		if got, err := st.Put(t.Context(), id, store.Version{}, held()); err != nil || !got.Is(rec) {
			t.Errorf("a duplicate got %+v, %v", got, err)
		}
		check(t, tx.Commit(t.Context()))
		expect(t, st, id, committed)
	})
}

func TestRollbackLeavesTheClaim(t *testing.T) {
	inEachMode(t, func(t *testing.T, st *pgstore.Store, begin func() pgx.Tx) {
		id, rec := claim(t, st)
		tx := begin()
		check(t, complete(t, st.InTx(tx), id, rec))
		check(t, tx.Rollback(t.Context()))
		expect(t, st, id, rec)
		put(t, st, id, rec.Version, released(rec))
	})
}

func TestCompleteFailsOnceTheKeyIsLost(t *testing.T) {
	inEachMode(t, func(t *testing.T, st *pgstore.Store, begin func() pgx.Tx) {
		for name, change := range changes {
			for renewals := range 3 {
				id, rec := claim(t, st)
				// An earlier try leaves its lock's traces in the row.
				tx, earlier := begin(), begin()
				check(t, complete(t, st.InTx(earlier), id, rec))
				for range renewals {
					rec = put(t, st, id, rec.Version, renewed(rec))
				}
				check(t, earlier.Rollback(t.Context()))
				now := put(t, st, id, rec.Version, change(rec))
				if now.State == store.Held && renewals > 0 {
					now = put(t, st, id, now.Version, renewed(now))
				}
				if err := complete(t, st.InTx(tx), id, rec); !errors.Is(err, store.ErrNotOwner) {
					t.Fatalf("%s after %d renewals: got %v, want ErrNotOwner", name, renewals, err)
				}
				_ = tx.Commit(t.Context()) // Even a handler that ignores the error saves nothing.
				expect(t, st, id, now)
			}
		}
	})
}

func TestCompleteFailsWithoutALiveRecord(t *testing.T) {
	inEachMode(t, func(t *testing.T, st *pgstore.Store, begin func() pgx.Tx) {
		expired, rec := store.ID(random()), held()
		rec.Lease, rec.TTL = time.Millisecond, time.Millisecond
		put(t, st, expired, store.Version{}, rec)
		awaitExpiry(t, st, expired)
		for _, id := range []store.ID{expired, random()} {
			if err := complete(t, st.InTx(begin()), id, rec); !errors.Is(err, store.ErrNotOwner) {
				t.Errorf("got %v, want ErrNotOwner", err)
			}
		}
	})
}

func TestCommitAndTakeoverNeverBothWin(t *testing.T) {
	inEachMode(t, func(t *testing.T, st *pgstore.Store, begin func() pgx.Tx) {
		for i := range 40 {
			id, rec := claim(t, st)
			tx, rival := begin(), held()
			var wg sync.WaitGroup
			var tookOver bool
			wg.Go(func() { tookOver = putPatiently(t, st, id, rec.Version, rival).Is(rival) })
			time.Sleep(time.Duration(i) * 20 * time.Microsecond) // Varies who is first.
			didCommit := complete(t, st.InTx(tx), id, rec) == nil && tx.Commit(t.Context()) == nil
			_ = tx.Rollback(t.Context())
			wg.Wait()
			if tookOver == didCommit {
				t.Fatalf("took over: %t, committed: %t", tookOver, didCommit)
			}
		}
	})
}

func TestHandlersDoNotConflictWithEachOther(t *testing.T) {
	inEachMode(t, func(t *testing.T, st *pgstore.Store, begin func() pgx.Tx) {
		txs := map[store.ID]pgx.Tx{}
		for range 3 {
			id, rec := claim(t, st)
			txs[id] = begin()
			check(t, complete(t, st.InTx(txs[id]), id, rec))
			expect(t, st, id, put(t, st, id, rec.Version, renewed(rec)))
		}
		for id, tx := range txs {
			check(t, tx.Commit(t.Context()))
			expect(t, st, id, committed)
		}
	})
}

func TestCompleteInEveryDriverAndQueryMode(t *testing.T) {
	t.Parallel()
	direct := database(t)
	for mode, url := range map[pgx.QueryExecMode]string{
		pgx.QueryExecModeCacheStatement: direct,
		pgx.QueryExecModeSimpleProtocol: direct,
		pgx.QueryExecModeExec:           behindPgBouncer(t),
	} {
		pool := connect(t, url, func(cfg *pgxpool.Config) { cfg.ConnConfig.DefaultQueryExecMode = mode })
		st, db := open(t, pool), stdlib.OpenDBFromPool(pool)
		for _, want := range []store.Record{done("\x00\xff'\\"), {State: store.Done}} {
			id, rec := claim(t, st)
			tx := begin(t, pool, pgx.RepeatableRead)
			check(t, st.InTx(tx).Complete(t.Context(), id, rec.Version.Owner, want.Data, time.Hour))
			check(t, tx.Commit(t.Context()))
			expect(t, st, id, want)

			id, rec = claim(t, st)
			sqlTx, err := db.BeginTx(t.Context(), &sql.TxOptions{Isolation: sql.LevelSerializable})
			check(t, err)
			check(t, st.InSQLTx(sqlTx).Complete(t.Context(), id, rec.Version.Owner, want.Data, time.Hour))
			check(t, sqlTx.Commit())
			expect(t, st, id, want)
		}
		check(t, db.Close())
	}
}

func TestCreateAfterAnothersCommitIsRefused(t *testing.T) {
	inEachMode(t, func(t *testing.T, st *pgstore.Store, begin func() pgx.Tx) {
		id, loser, winner := store.ID(random()), begin(), begin()
		create := func(tx pgx.Tx, rec store.Record) error {
			return st.InTx(tx).(store.CreatingTx).Create(t.Context(), id, rec.Data, rec.TTL)
		}
		check(t, create(winner, committed))
		check(t, winner.Commit(t.Context()))
		if err := create(loser, done("other")); !errors.Is(err, store.ErrNotOwner) {
			t.Errorf("got %v, want ErrNotOwner", err)
		}
		expect(t, st, id, committed)
	})
}

func TestOpenCreationHoldsUpNobody(t *testing.T) {
	test := func(t *testing.T, st *pgstore.Store, begin func() pgx.Tx) {
		id, expired := store.ID(random()), store.ID(random())
		short := done("expired")
		short.TTL = time.Millisecond
		put(t, st, expired, store.Version{}, short)
		awaitExpiry(t, st, expired)
		tx := begin()
		for _, id := range []store.ID{id, expired} {
			check(t, st.InTx(tx).(store.CreatingTx).Create(t.Context(), id, committed.Data, committed.TTL))
		}

		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		var wg sync.WaitGroup
		for range 20 {
			for _, id := range []store.ID{id, expired} {
				for _, duplicate := range []store.Record{held(), done("declined")} {
					wg.Go(func() {
						if got, err := st.Put(ctx, id, store.Version{}, duplicate); !errors.Is(err, store.ErrBusy) {
							t.Errorf("a duplicate got %+v, %v, want ErrBusy", got, err)
						}
					})
				}
			}
			wg.Go(func() {
				other, old := store.ID(random()), store.Version{}
				first := held()
				for _, next := range []store.Record{first, renewed(first), done("other")} {
					_, err := st.Put(ctx, other, old, next)
					if got, _ := st.Get(ctx, other); err != nil || !got.Is(next) {
						t.Errorf("another key is %+v after error %v, want %+v", got, err, next)
					}
					old = next.Version
				}
			})
		}
		wg.Wait()
		check(t, tx.Commit(t.Context()))
		expect(t, st, id, committed)
		expect(t, st, expired, committed)
	}
	inEachMode(t, test)
	pooled(t, test)
}

func TestClaimsTakeNoMoreThanTheirShareOfLocks(t *testing.T) {
	t.Parallel()
	st, pool := fresh(t)
	execSQL(t, pool, `CREATE TABLE held (locks bigint);
		CREATE FUNCTION count_locks() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
			INSERT INTO held SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid();
			PERFORM pg_sleep(0.02);
			RETURN NULL;
		END $$;
		CREATE TRIGGER count_locks AFTER INSERT ON idempotency_records EXECUTE FUNCTION count_locks()`)
	const claims = 1000
	var wg sync.WaitGroup
	for range claims {
		wg.Go(func() {
			rec := held()
			if got, err := st.Put(t.Context(), random(), store.Version{}, rec); err != nil || !got.Is(rec) {
				t.Errorf("a claim got %+v, %v", got, err)
			}
		})
	}
	wg.Wait()
	rows, most := number(t, pool, "SELECT count(*) FROM idempotency_records"), number(t, pool, "SELECT max(locks) FROM held")
	if rows != claims || most > 64 {
		t.Errorf("got %d rows, and up to %d locks in a transaction", rows, most)
	}
}

func TestSQLDBIsNotATransaction(t *testing.T) {
	if _, ok := any(&sql.DB{}).(pgstore.SQLTx); ok {
		t.Error("*sql.DB satisfies SQLTx")
	}
}
