package pgstore_test

import (
	"cmp"
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/pgstore"
)

var single = idempotency.WithSingleTransaction()

// counted is a store that counts its calls.
type counted struct {
	store.Store
	gets, puts atomic.Int64
}

func (s *counted) Get(ctx context.Context, id store.ID) (store.Record, error) {
	s.gets.Add(1)
	return s.Store.Get(ctx, id)
}

func (s *counted) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	s.puts.Add(1)
	return s.Store.Put(ctx, id, old, next)
}

func TestSingleTransactionMakesNoOtherWrite(t *testing.T) {
	t.Parallel()
	st, pool := fresh(t)
	execSQL(t, pool, createLedger)
	via, runs := &counted{Store: st}, atomic.Int64{}
	client := (&bank{pool: pool, store: st, via: via, at: func(s stage, _ *testpb.Request) error {
		if s == beforeComplete {
			runs.Add(1)
		}
		return nil
	}}).serve(t, single)
	want := func(what string, counts ...int64) {
		t.Helper()
		if got := []int64{runs.Load(), via.gets.Load(), via.puts.Load()}; !slices.Equal(got, counts) {
			t.Errorf("after %s, runs, reads and writes are %v, want %v", what, got, counts)
		}
	}

	for range 2 {
		receipt, err := charge(t, client, "own")
		check(t, err)
		expectOneRow(t, pool, "own", receipt)
	}
	want("a caller's own key and its retry", 1, 2, 0)
	check(t, errorOf(client.Charge(t.Context(), &testpb.Request{Account: "generated"})))
	want("a generated key", 2, 2, 0)
}

func TestDuplicatesRaceASingleTransaction(t *testing.T) {
	t.Parallel()
	st, pool := fresh(t)
	execSQL(t, pool, createLedger)
	for _, level := range isolationLevels {
		for _, loserAt := range []stage{beforeComplete, beforeCommit} {
			account := fmt.Sprint(level, loserAt)
			inside, resume := make(chan struct{}), make(chan struct{})
			// The first to arrive stands still: before Complete it loses, and after it, it wins.
			slow := (&bank{pool: connect(t, pool.Config().ConnString()), store: st, level: level, at: func(s stage, _ *testpb.Request) error {
				if s == loserAt {
					close(inside)
					<-resume
				}
				return nil
			}}).serve(t, single)
			var once sync.Once
			release := func() { once.Do(func() { close(resume) }) }
			quick := (&bank{pool: connect(t, pool.Config().ConnString()), store: st, level: level, at: func(s stage, _ *testpb.Request) error {
				if s == afterCommit || loserAt == beforeCommit {
					release()
				}
				return nil
			}}).serve(t, single)

			var group errgroup.Group
			var receipts [2]string
			group.Go(func() (err error) { receipts[0], err = charge(t, slow, account); return err })
			<-inside
			group.Go(func() (err error) { defer release(); receipts[1], err = charge(t, quick, account); return err })
			check(t, group.Wait())
			expectOneRow(t, pool, account, receipts[0])
			expectOneRow(t, pool, account, receipts[1])
		}
	}
}

// once is an operation whose one effect is a ledger row.
type once struct {
	t     *testing.T
	st    *pgstore.Store
	pool  *pgxpool.Pool
	guard *idempotency.Guard
}

func newOnce(t *testing.T, opts ...idempotency.Option) once {
	t.Parallel()
	st, pool := fresh(t)
	execSQL(t, pool, createLedger)
	return once{t: t, st: st, pool: pool}.with(append(opts, single)...)
}

func (o once) with(opts ...idempotency.Option) once {
	var err error
	o.guard, err = idempotency.New(o.st, idempotency.SharedScope, append(opts, idempotency.WithLogger(slog.New(slog.DiscardHandler)))...)
	check(o.t, err)
	o.t.Cleanup(func() { check(o.t, o.guard.Close(context.Background())) })
	return o
}

func (o once) do(key string, fn func(context.Context) (string, error)) (string, error) {
	return idempotency.Do(o.t.Context(), o.guard, idempotency.Operation{Scope: "s", Name: "pay", Key: key}, fn)
}

// pay commits unless it is given an error.
func (o once) pay(key string, instead error) (string, error) {
	return o.do(key, func(ctx context.Context) (string, error) {
		receipt := rand.Text()
		return receipt, pgx.BeginFunc(ctx, o.pool, func(tx pgx.Tx) error {
			_, err := tx.Exec(ctx, "INSERT INTO ledger VALUES ($1, $2)", key, receipt)
			return cmp.Or(err, idempotency.Complete(ctx, o.st.InTx(tx), receipt), instead)
		})
	})
}

func (o once) wantPaidOnce(key string) string {
	o.t.Helper()
	receipt, err := o.pay(key, nil)
	check(o.t, err)
	expectOneRow(o.t, o.pool, key, receipt)
	return receipt
}

func (o once) wantState(key string, want idempotency.State) {
	o.t.Helper()
	if e, err := o.guard.Inspect(o.t.Context(), "s", "pay", key); err != nil || e.State != want {
		o.t.Errorf("key %q is %q (%v), want %q", key, e.State, err, want)
	}
}

func TestSingleTransactionThatFails(t *testing.T) {
	o := newOnce(t)
	broke, declined := errors.New("the commit got no reply"), idempotency.Permanent(errors.New("declined"))

	if _, err := o.pay("broke", broke); idempotency.Reason(err) != idempotency.ReasonOutcomeUnknown {
		t.Errorf("a commit in doubt gave %v", err)
	}
	o.wantState("broke", idempotency.StateAbsent)
	o.wantPaidOnce("broke")

	func() {
		defer func() { _ = recover() }()
		_, _ = o.do("panicked", func(context.Context) (string, error) { panic("boom") })
	}()
	o.wantPaidOnce("panicked")

	for _, instead := range []error{declined, nil} {
		if _, err := o.pay("declined", instead); !idempotency.IsFinal(err) || err.Error() != "declined" {
			t.Errorf("a declined call gave %v", err)
		}
	}

	// The winner has spent the money by the time that the loser looks.
	var winner string
	got, err := o.do("raced", func(context.Context) (string, error) {
		winner = o.with(single).wantPaidOnce("raced")
		return "", declined
	})
	if got != winner || err != nil {
		t.Errorf("the loser got %q, %v; want %q", got, err, winner)
	}
}

func TestSingleTransactionThroughDatabaseSQL(t *testing.T) {
	t.Parallel()
	for mode, url := range map[pgx.QueryExecMode]string{
		pgx.QueryExecModeCacheStatement: database(t),
		pgx.QueryExecModeSimpleProtocol: database(t),
		pgx.QueryExecModeExec:           behindPgBouncer(t),
	} {
		pool := connect(t, url, func(cfg *pgxpool.Config) { cfg.ConnConfig.DefaultQueryExecMode = mode })
		execSQL(t, pool, createLedger)
		o, db := once{t: t, st: open(t, pool), pool: pool}.with(single), stdlib.OpenDBFromPool(pool)
		for _, level := range []sql.IsolationLevel{sql.LevelReadCommitted, sql.LevelRepeatableRead, sql.LevelSerializable} {
			pay := func(key string, meanwhile func()) string {
				receipt, err := o.do(key, func(ctx context.Context) (string, error) {
					tx, err := db.BeginTx(ctx, &sql.TxOptions{Isolation: level})
					check(t, err)
					defer tx.Rollback() //nolint:errcheck // It fails after a commit.
					receipt := rand.Text()
					_, err = tx.ExecContext(ctx, "INSERT INTO ledger VALUES ($1, $2)", key, receipt)
					check(t, err)
					meanwhile()
					if err := idempotency.Complete(ctx, o.st.InSQLTx(tx), receipt); err != nil {
						return "", err
					}
					return receipt, tx.Commit()
				})
				check(t, err)
				expectOneRow(t, pool, key, receipt)
				return receipt
			}
			key, raced, expired := level.String(), level.String()+" raced", level.String()+" expired"
			pay(key, func() {})
			pay(key, func() { t.Errorf("%v, %v: a retry ran", mode, level) })
			pay(raced, func() { o.with(single).wantPaidOnce(raced) })

			o.wantPaidOnce(expired)
			execSQL(t, pool, "DELETE FROM ledger; UPDATE idempotency_records SET expires_at = now()")
			pay(expired, func() {})
		}
		check(t, db.Close())
	}
}

func TestSingleTransactionWithoutComplete(t *testing.T) {
	o, runs := newOnce(t), 0
	forgetful := func(context.Context) (string, error) { runs++; return "paid", nil }
	if _, err := o.do("k", forgetful); status.Code(err) != codes.Internal || !strings.Contains(err.Error(), "without Complete") {
		t.Errorf("got %v", err)
	}
	if _, err := o.do("k", forgetful); idempotency.Reason(err) != idempotency.ReasonOutcomeUnknown || runs != 1 {
		t.Errorf("the retry got %v, after %d runs", err, runs)
	}
}

func TestSingleTransactionBesideClaims(t *testing.T) {
	o := newOnce(t)
	claiming := o.with(idempotency.WithRerun())
	_, _ = claiming.pay("released", idempotency.NotExecuted(errors.New("later")))
	o.wantPaidOnce("released")
	claiming.wantPaidOnce("released")
	claiming.wantPaidOnce("committed")
	o.wantPaidOnce("committed")

	// A claim is made while the transaction is under way.
	_, err := o.do("claimed", func(ctx context.Context) (string, error) {
		_, _ = claiming.pay("claimed", errors.New("broke"))
		return "", pgx.BeginFunc(ctx, o.pool, func(tx pgx.Tx) error { return idempotency.Complete(ctx, o.st.InTx(tx), "") })
	})
	if idempotency.Reason(err) != idempotency.ReasonOutcomeUnknown {
		t.Errorf("a key that is unknown gave %v", err)
	}

	// An expired row gives way before it is swept.
	first := o.wantPaidOnce("expired")
	execSQL(t, o.pool, "DELETE FROM ledger; UPDATE idempotency_records SET expires_at = now()")
	if o.wantPaidOnce("expired") == first {
		t.Error("an expired answer was replayed")
	}
}
