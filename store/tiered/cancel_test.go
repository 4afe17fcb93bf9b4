package tiered_test

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	idempotencyv1 "github.com/idempotency/idempotency/proto/idempotency/v1"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
	"github.com/idempotency/idempotency/store/pgstore"
	"github.com/idempotency/idempotency/store/redisstore"
	"github.com/idempotency/idempotency/store/tiered"
)

// till is a set of servers whose handler writes a row for its key.
type till struct {
	t      *testing.T
	pool   *pgxpool.Pool
	pg     *pgstore.Store
	single bool
}

func newTill(t *testing.T) *till {
	url := database(t)
	pool, err := pgxpool.New(t.Context(), url)
	check(t, err)
	t.Cleanup(pool.Close)
	_, err = pool.Exec(t.Context(), "CREATE TABLE ledger (key text)")
	check(t, err)
	return &till{t: t, pool: pool, pg: postgresStore(t, url)}
}

func (l *till) guard(st store.Store) *idempotency.Guard {
	opts := []idempotency.Option{idempotency.WithLogger(slog.New(slog.DiscardHandler)), idempotency.WithStoreTimeout(time.Minute), idempotency.WithWait(0)}
	if l.single {
		opts = append(opts, idempotency.WithSingleTransaction())
	}
	guard, err := idempotency.New(st, idempotency.SharedScope, opts...)
	check(l.t, err)
	l.t.Cleanup(func() { check(l.t, guard.Close(context.WithoutCancel(l.t.Context()))) })
	return guard
}

// pay runs before and after in the handler's transaction, on either side of Complete.
func (l *till) pay(g *idempotency.Guard, key string, before, after func()) error {
	op := idempotency.Operation{Scope: "shared", Name: testpb.Bank_Charge_FullMethodName, Key: key}
	_, err := idempotency.Do(l.t.Context(), g, op, func(ctx context.Context) (*testpb.Response, error) {
		resp := &testpb.Response{Receipt: key}
		return resp, pgx.BeginFunc(ctx, l.pool, func(tx pgx.Tx) error {
			_, err := tx.Exec(ctx, "INSERT INTO ledger VALUES ($1)", key)
			before()
			if l.single {
				err = cmp.Or(err, idempotency.Complete(ctx, l.pg.InTx(tx), resp))
			}
			after()
			return err
		})
	})
	return err
}

func (l *till) cancel(g *idempotency.Guard, key string) idempotency.Entry {
	e, err := g.Cancel(l.t.Context(), "shared", testpb.Bank_Charge_FullMethodName, key, idempotency.WithFirstSent(time.Now()))
	if err != nil {
		l.t.Errorf("%s: %v", key, err)
	}
	return e
}

func (l *till) rows(key string) (n int) {
	check(l.t, l.pool.QueryRow(l.t.Context(), "SELECT count(*) FROM ledger WHERE key = $1", key).Scan(&n))
	return n
}

func nothing() {}

// race sends each key to be run and to be cancelled, on two servers each. last is a server that sees every record.
func (l *till) race(name string, payers, cancellers [2]*idempotency.Guard, last *idempotency.Guard) {
	ran := 0
	const keys = 60
	for i := range keys {
		key := fmt.Sprint(name, i)
		var paid [2]error
		var cancelled [2]bool
		var payments, cancellations sync.WaitGroup
		pay := func() {
			for n, g := range payers {
				payments.Go(func() { paid[n] = l.pay(g, key, nothing, nothing) })
			}
		}
		// The first key is sure to run, and the second to be cancelled. Cancel reads before it
		// claims, so the others hold the calls back by various times.
		if i == 0 {
			pay()
			payments.Wait()
		}
		for n, g := range cancellers {
			cancellations.Go(func() { cancelled[n] = l.cancel(g, key).Cancelled() })
		}
		if i == 1 {
			cancellations.Wait()
		}
		if i > 0 {
			time.Sleep(time.Duration(i%10) * 50 * time.Microsecond)
			pay()
		}
		payments.Wait()
		cancellations.Wait()

		rows, final := l.rows(key), l.cancel(last, key).Cancelled()
		saidRan := paid[0] == nil || paid[1] == nil
		saidCancelled := cancelled[0] || cancelled[1] ||
			idempotency.Reason(paid[0]) == idempotency.ReasonKeyCancelled || idempotency.Reason(paid[1]) == idempotency.ReasonKeyCancelled
		if rows > 1 || final != (rows == 0) || saidRan != (rows == 1) || saidCancelled != (rows == 0) {
			l.t.Errorf("%s has %d rows; the calls got %v, and Cancel said %v and then %v", key, rows, paid, cancelled, final)
		}
		ran += rows
	}
	l.t.Logf("%d keys ran, and %d were cancelled", ran, keys-ran)
	if ran == 0 || ran == keys {
		l.t.Errorf("%d of %d keys ran", ran, keys)
	}
}

func TestKeyIsCancelledOrRuns(t *testing.T) {
	t.Parallel()
	addr, l := servertest.Redis(t).Addr, newTill(t)
	memory, redis := memstore.New(), redisStore(t, addr)
	cached := tiered.New(redisstore.NewCache(redisClient(t, addr), redisstore.WithPrefix("cache:")), l.pg)
	move := tiered.Move(redis, l.pg)
	time.Sleep(200 * time.Millisecond) // An age is rounded up, and a key older than Redis is unknown.
	for name, c := range map[string]struct {
		// old is the store of one server of each kind, if that differs.
		store, old store.Store
		single     bool
	}{
		"memstore": {store: memory}, "redis": {store: redis}, "postgres": {store: l.pg}, "tiered": {store: cached},
		"the start of a move": {store: move, old: redis}, "the end of a move": {store: move, old: l.pg},
		"single transaction": {store: l.pg, single: true}, "single transaction, tiered": {store: cached, single: true},
		"single transaction, move": {store: move, single: true},
	} {
		t.Run(name, func(t *testing.T) {
			l := &till{t, l.pool, l.pg, c.single}
			pair := func() [2]*idempotency.Guard {
				return [2]*idempotency.Guard{l.guard(c.store), l.guard(cmp.Or(c.old, c.store))}
			}
			l.race(name, pair(), pair(), l.guard(c.store))
		})
	}
}

func TestCancelMeetsASingleTransaction(t *testing.T) {
	t.Parallel()
	l := newTill(t)
	l.single = true
	a, b := l.guard(l.pg), l.guard(l.pg)

	var e idempotency.Entry
	err := l.pay(a, "before", func() { e = l.cancel(b, "before") }, nothing)
	if !e.Cancelled() || idempotency.Reason(err) != idempotency.ReasonKeyCancelled || l.rows("before") != 0 {
		t.Errorf("cancelled before Complete, the key is %s, the call got %v, and there are %d rows", e.State, err, l.rows("before"))
	}

	check(t, l.pay(a, "after", nothing, func() { e = l.cancel(b, "after") }))
	if e.State != idempotency.StateRunning || l.rows("after") != 1 {
		t.Errorf("cancelled after Complete, the key is %s, and there are %d rows", e.State, l.rows("after"))
	}

	check(t, l.pay(a, "asked", func() {
		_, err := b.KeyService().GetKey(t.Context(), &idempotencyv1.GetKeyRequest{Method: testpb.Bank_Charge_FullMethodName, Key: "asked", Age: durationpb.New(time.Second), FirstSent: timestamppb.Now()})
		check(t, err)
		var records int
		check(t, l.pool.QueryRow(t.Context(), "SELECT count(*) FROM idempotency_records").Scan(&records))
		if records != 2 {
			t.Errorf("after GetKey there are %d records, want the 2 from before", records)
		}
	}, nothing))
}
