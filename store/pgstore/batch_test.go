package pgstore_test

import (
	"context"
	"log/slog"
	"strconv"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/idempotency/idempotency"
)

// A consumer opens one transaction around a batch of messages, and each calls Complete in it.
func TestBatchThatRollsBackLeavesNoAnswer(t *testing.T) {
	t.Parallel()
	rerun := idempotency.WithRerun()
	for name, opts := range map[string][]idempotency.Option{ // of the call, and of a step if there is one
		"WithRerun": {rerun}, "WithSingleTransaction": {single}, "in a step": {rerun, rerun}, "in a step with no claim": {rerun, single},
	} {
		t.Run(name, func(t *testing.T) {
			st, pool := fresh(t)
			execSQL(t, pool, createLedger)
			guard, err := idempotency.New(st, idempotency.SharedScope, opts[0], idempotency.WithLogger(slog.New(slog.DiscardHandler)))
			check(t, err)
			const size = 20
			runs := 0
			deliver := func(end func(pgx.Tx, context.Context) error) (receipts []string) {
				tx, err := pool.Begin(t.Context())
				check(t, err)
				defer func() { check(t, end(tx, t.Context())) }()
				for i := range size {
					op := idempotency.Operation{Scope: "orders", Name: "book", Key: strconv.Itoa(i)}
					book := func(ctx context.Context) (string, error) {
						runs++
						receipt := strconv.Itoa(runs)
						if _, err := tx.Exec(ctx, "INSERT INTO ledger VALUES ($1, $2)", op.Key, receipt); err != nil {
							return "", err
						}
						return receipt, idempotency.Complete(ctx, st.InTx(tx), receipt)
					}
					receipt, err := idempotency.Do(t.Context(), guard, op, func(ctx context.Context) (string, error) {
						if len(opts) > 1 {
							return idempotency.Step(ctx, "book", book, opts[1])
						}
						return book(ctx)
					})
					check(t, err)
					receipts = append(receipts, receipt)
				}
				return receipts
			}

			deliver(pgx.Tx.Rollback)
			deliver(pgx.Tx.Commit)
			for i, receipt := range deliver(pgx.Tx.Commit) {
				expectOneRow(t, pool, strconv.Itoa(i), receipt)
			}
			if runs != 2*size {
				t.Errorf("the function ran %d times, want %d", runs, 2*size)
			}
			check(t, guard.Close(t.Context()))
			for e, err := range guard.UnknownKeys(t.Context()) {
				t.Errorf("key %s is left unknown (%v)", e.Key, err)
			}
		})
	}
}
