package pgstore_test

import (
	"context"
	"database/sql"
	"errors"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/pgstore"
)

// ledgerTx is a transaction that has written a ledger row.
type ledgerTx struct {
	store.CreatingTx
	// query leaves its rows unread until done is called.
	query  func(sql string) (done func())
	commit func() error
}

const insertLedgerRow = "INSERT INTO ledger VALUES ('account', 'receipt')"

func beginWithPgx(t *testing.T, st *pgstore.Store, pool *pgxpool.Pool) ledgerTx {
	tx := begin(t, pool, pgx.ReadCommitted)
	check(t, errorOf(tx.Exec(t.Context(), insertLedgerRow)))
	return ledgerTx{
		CreatingTx: st.InTx(tx).(store.CreatingTx),
		query: func(sql string) func() {
			rows, _ := tx.Query(t.Context(), sql) // Some queries are meant to fail.
			return rows.Close
		},
		commit: func() error { return tx.Commit(t.Context()) },
	}
}

func beginWithSQL(t *testing.T, st *pgstore.Store, pool *pgxpool.Pool, wrap func(*sql.Tx) pgstore.SQLTx) ledgerTx {
	db := stdlib.OpenDBFromPool(pool)
	t.Cleanup(func() { check(t, db.Close()) })
	tx, err := db.BeginTx(t.Context(), nil)
	check(t, err)
	check(t, errorOf(tx.ExecContext(t.Context(), insertLedgerRow)))
	return ledgerTx{
		CreatingTx: st.InSQLTx(wrap(tx)).(store.CreatingTx),
		query: func(sql string) func() {
			rows, err := tx.QueryContext(t.Context(), sql) //nolint:rowserrcheck // The rows are never read.
			if err != nil {
				return func() {}
			}
			return func() { _ = rows.Close() }
		},
		commit: tx.Commit,
	}
}

// preparingTx prepares each query and loses the error from that, as GORM does
// under PrepareStmt.
type preparingTx struct{ *sql.Tx }

func (tx preparingTx) QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row {
	stmt, err := tx.PrepareContext(ctx, query) //nolint:sqlclosecheck // The transaction closes it.
	if err != nil {
		return new(sql.Row)
	}
	return stmt.QueryRowContext(ctx, args...)
}

// completeFailures each make Complete or Create fail, given a claim. want is nil if any error will do.
var completeFailures = map[string]struct {
	want error
	fail func(context.Context, ledgerTx, store.ID, store.Token) error
}{
	"another owner": {store.ErrNotOwner, func(ctx context.Context, tx ledgerTx, id store.ID, _ store.Token) error {
		return tx.Complete(ctx, id, random(), nil, time.Hour)
	}},
	"creating a claimed key": {store.ErrNotOwner, func(ctx context.Context, tx ledgerTx, id store.ID, _ store.Token) error {
		return tx.Create(ctx, id, []byte("answer"), time.Hour)
	}},
	"zero token": {store.ErrNotOwner, func(ctx context.Context, tx ledgerTx, _ store.ID, _ store.Token) error {
		return tx.Complete(ctx, store.ID{}, store.Token{}, nil, 0)
	}},
	"zero token, ended context": {store.ErrNotOwner, func(ctx context.Context, tx ledgerTx, _ store.ID, _ store.Token) error {
		return tx.Complete(ended(ctx), store.ID{}, store.Token{}, nil, 0)
	}},
	"completing with an ended context": {nil, func(ctx context.Context, tx ledgerTx, id store.ID, owner store.Token) error {
		return tx.Complete(ended(ctx), id, owner, nil, time.Hour)
	}},
	"creating with an ended context": {nil, func(ctx context.Context, tx ledgerTx, _ store.ID, _ store.Token) error {
		return tx.Create(ended(ctx), random(), []byte("answer"), time.Hour)
	}},
	"unread rows": {nil, func(ctx context.Context, tx ledgerTx, id store.ID, owner store.Token) error {
		defer tx.query("SELECT generate_series(1, 10)")()
		return tx.Complete(ctx, id, owner, nil, time.Hour)
	}},
	"aborted already": {nil, func(ctx context.Context, tx ledgerTx, id store.ID, owner store.Token) error {
		tx.query("SELECT 1 / 0")()
		return tx.Complete(ctx, id, owner, nil, time.Hour)
	}},
}

func ended(ctx context.Context) context.Context {
	ctx, cancel := context.WithCancel(ctx)
	cancel()
	return ctx
}

func TestFailedCompleteCannotBeCommitted(t *testing.T) {
	t.Parallel()
	for _, mode := range []pgx.QueryExecMode{pgx.QueryExecModeCacheStatement, pgx.QueryExecModeSimpleProtocol, pgx.QueryExecModeExec} {
		t.Run(mode.String(), func(t *testing.T) {
			address := database
			if mode == pgx.QueryExecModeExec {
				address = func(testing.TB) string { return behindPgBouncer(t) }
			}
			pool := connect(t, address(t), func(cfg *pgxpool.Config) { cfg.ConnConfig.DefaultQueryExecMode = mode })
			st := open(t, pool)
			execSQL(t, pool, createLedger)
			drivers := map[string]func(*testing.T) ledgerTx{
				"pgx": func(t *testing.T) ledgerTx { return beginWithPgx(t, st, pool) },
				"database/sql": func(t *testing.T) ledgerTx {
					return beginWithSQL(t, st, pool, func(tx *sql.Tx) pgstore.SQLTx { return tx })
				},
			}
			if mode == pgx.QueryExecModeCacheStatement {
				drivers["prepared"] = func(t *testing.T) ledgerTx {
					return beginWithSQL(t, st, pool, func(tx *sql.Tx) pgstore.SQLTx { return preparingTx{tx} })
				}
			}
			for driver, begin := range drivers {
				for name, failure := range completeFailures {
					t.Run(driver+", "+name, func(t *testing.T) {
						id, rec := claim(t, st)
						tx := begin(t)
						err := failure.fail(t.Context(), tx, id, rec.Version.Owner)
						if err == nil || failure.want != nil && !errors.Is(err, failure.want) {
							t.Errorf("got %v, want a failure (%v)", err, failure.want)
						}
						if tx.commit() == nil {
							t.Error("the commit succeeded")
						}
						if n := number(t, pool, "WITH d AS (DELETE FROM ledger RETURNING 1) SELECT count(*) FROM d"); n != 0 {
							t.Errorf("the ledger has %d rows", n)
						}
						expect(t, st, id, rec)
					})
				}
			}
		})
	}
}

func TestFailedCompleteKeepsTheConnection(t *testing.T) {
	t.Parallel()
	pool := connect(t, database(t), func(cfg *pgxpool.Config) { cfg.MaxConns = 1 })
	st := open(t, pool)
	session := number(t, pool, "SELECT pg_backend_pid()")
	tx := begin(t, pool, pgx.ReadCommitted)
	for range 2 { // The second time, the transaction has ended.
		if complete(t, st.InTx(tx), random(), held()) == nil {
			t.Fatal("Complete succeeded with no claim")
		}
		_ = tx.Rollback(t.Context())
	}
	if number(t, pool, "SELECT pg_backend_pid()") != session {
		t.Error("the connection was closed")
	}
}

func TestCompleteIsOneRoundTrip(t *testing.T) {
	t.Parallel()
	proxy, url := servertest.Proxy(t, cluster(t).Addr), database(t)
	st := open(t, connect(t, url))
	tx := st.InTx(begin(t, connect(t, servers.Via(url, proxy.Addr)), pgx.ReadCommitted)).(store.CreatingTx)
	var trips int
	for range 2 { // The first round prepares the statements.
		id, rec := claim(t, st)
		before := proxy.Writes()
		check(t, complete(t, tx, id, rec))
		check(t, tx.Create(t.Context(), random(), committed.Data, committed.TTL))
		trips = proxy.Writes() - before
	}
	if trips != 2 {
		t.Errorf("Complete and Create took %d round trips", trips)
	}
}
