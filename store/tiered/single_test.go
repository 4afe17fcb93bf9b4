package tiered_test

import (
	"cmp"
	"context"
	"crypto/rand"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
	"github.com/idempotency/idempotency/store/redisstore"
	"github.com/idempotency/idempotency/store/tiered"
)

func TestSingleTransaction(t *testing.T) {
	t.Parallel()
	redis, url := servertest.Redis(t), database(t)
	pool, err := pgxpool.New(t.Context(), url)
	check(t, err)
	defer pool.Close()
	_, err = pool.Exec(t.Context(), "CREATE TABLE ledger (key text, receipt text)")
	check(t, err)
	pg := postgresStore(t, url)
	st := tiered.New(redisstore.NewCache(redisClient(t, redis.Addr)), pg, tiered.WithCacheTimeout(time.Second))

	// Each call has a server of its own, and must get the receipt of the key's only row.
	pay := func(key string, meanwhile func()) {
		t.Helper()
		guard, err := idempotency.New(st, idempotency.SharedScope, idempotency.WithSingleTransaction())
		check(t, err)
		got, err := idempotency.Do(t.Context(), guard, idempotency.Operation{Scope: "s", Name: "pay", Key: key}, func(ctx context.Context) (string, error) {
			receipt := rand.Text()
			return receipt, pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
				_, err := tx.Exec(ctx, "INSERT INTO ledger VALUES ($1, $2)", key, receipt)
				meanwhile()
				return cmp.Or(err, idempotency.Complete(ctx, pg.InTx(tx), receipt))
			})
		})
		check(t, cmp.Or(err, guard.Close(t.Context())))
		st.Flush()
		var rows string
		check(t, pool.QueryRow(t.Context(), "SELECT string_agg(receipt, ' ') FROM ledger WHERE key = $1", key).Scan(&rows))
		if got != rows {
			t.Errorf("%s: the caller has %q, and the ledger %q", key, got, rows)
		}
	}
	first, again := func() {}, func() { t.Error("a retry ran") }

	pay("raced", func() { pay("raced", first) })
	pay("cached", first)
	pay("cached", again)
	_, err = pool.Exec(t.Context(), "TRUNCATE idempotency_records") // so that only Redis can answer
	check(t, err)
	pay("cached", again)
	pay("raced", again)

	redis.Kill()
	pay("without Redis", first)
	pay("without Redis", again)
}

func TestSingleTransactionDuringAMove(t *testing.T) {
	t.Parallel()
	url := database(t)
	pool, err := pgxpool.New(t.Context(), url)
	check(t, err)
	defer pool.Close()
	from, pg, runs := memstore.New(), postgresStore(t, url), 0
	pay := func(st store.Store, key string, opts ...idempotency.Option) error {
		guard, err := idempotency.New(st, idempotency.SharedScope, append(opts, idempotency.WithWait(0))...)
		check(t, err)
		_, err = idempotency.Do(t.Context(), guard, idempotency.Operation{Scope: "s", Name: "pay", Key: key}, func(ctx context.Context) (int, error) {
			runs++
			return 1, pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error { return idempotency.Complete(ctx, pg.InTx(tx), 1) })
		})
		check(t, guard.Close(t.Context()))
		return err
	}
	check(t, pay(tiered.Move(from, pg), "k", idempotency.WithSingleTransaction()))
	if err := pay(from, "k"); idempotency.Reason(err) != idempotency.ReasonInProgress || runs != 1 {
		t.Errorf("a replica that knows only the old store got %v, after %d runs", err, runs)
	}
}
