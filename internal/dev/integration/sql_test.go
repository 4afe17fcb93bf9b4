package integration

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/jmoiron/sqlx"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store/pgstore"
)

type ledgerRow struct{ Receipt string }

// A writer inserts row and calls Complete in one transaction, which it commits
// unless beforeCommit fails.
type writer func(ctx context.Context, db *sql.DB, pg *pgstore.Store, row ledgerRow, beforeCommit func() error) error

func writeWithSQLX(ctx context.Context, db *sql.DB, pg *pgstore.Store, row ledgerRow, beforeCommit func() error) error {
	tx, err := sqlx.NewDb(db, "pgx").BeginTxx(ctx, nil)
	if err != nil {
		return err
	}
	defer tx.Rollback() //nolint:errcheck // Does nothing after a commit.
	if _, err := tx.NamedExecContext(ctx, "INSERT INTO ledger_rows VALUES (:receipt)", row); err != nil {
		return err
	}
	if err := idempotency.Complete(ctx, pg.InSQLTx(tx), row); err != nil {
		return err
	}
	if err := beforeCommit(); err != nil {
		return err
	}
	return tx.Commit()
}

func writeWithGORM(prepare bool) writer {
	return func(ctx context.Context, conns *sql.DB, pg *pgstore.Store, row ledgerRow, beforeCommit func() error) error {
		db, err := gorm.Open(postgres.New(postgres.Config{Conn: conns}), &gorm.Config{PrepareStmt: prepare})
		if err != nil {
			return err
		}
		return db.WithContext(ctx).Transaction(func(tx *gorm.DB) error {
			if err := tx.Create(&row).Error; err != nil {
				return err
			}
			if err := idempotency.Complete(ctx, pg.InSQLTx(tx.Statement.ConnPool.(pgstore.SQLTx)), row); err != nil {
				return err
			}
			return beforeCommit()
		})
	}
}

// The first run rolls back after Complete. The second commits and then fails, so
// only an answer that was in its transaction can stop a third.
func TestRowAndAnswerCommitTogether(t *testing.T) {
	server := servertest.Postgres(t, "fsync=off")
	errLost := errors.New("connection lost")
	for name, write := range map[string]writer{
		"sqlx": writeWithSQLX, "GORM": writeWithGORM(false), "GORM with prepared statements": writeWithGORM(true),
	} {
		t.Run(name, func(t *testing.T) {
			db, pg := openLedger(t, servertest.Database(t, server))
			runs := 0
			charge := func() (ledgerRow, error) {
				op := idempotency.Operation{Scope: "shop", Name: "/ledger/charge", Key: "k"}
				return idempotency.Do(t.Context(), newGuard(t, pg), op, func(ctx context.Context) (ledgerRow, error) {
					runs++
					err := write(ctx, db, pg, ledgerRow{fmt.Sprint("receipt-", runs)}, func() error {
						if runs == 1 {
							return errLost
						}
						return nil
					})
					if err != nil && !errors.Is(err, errLost) {
						t.Error(err)
					}
					return ledgerRow{}, errLost
				}, idempotency.WithRerun())
			}

			_, err := charge()
			wantEqual(t, "the refusal after a rollback", idempotency.Reason(err), idempotency.ReasonOutcomeUnknown)
			wantEqual(t, "the ledger after a rollback", receipts(t, db), "")
			for range 2 {
				row, err := charge()
				check(t, err)
				wantEqual(t, "the answer", row.Receipt, "receipt-2")
			}
			wantEqual(t, "the ledger", receipts(t, db), "receipt-2")
			wantEqual(t, "runs", runs, 2)
		})
	}
}

func openLedger(t *testing.T, url string) (*sql.DB, *pgstore.Store) {
	t.Helper()
	pool, err := pgxpool.New(t.Context(), url)
	check(t, err)
	t.Cleanup(pool.Close)
	check(t, pgstore.Migrate(t.Context(), pool))
	pg, err := pgstore.New(t.Context(), pool)
	check(t, err)
	t.Cleanup(pg.Close)

	db := stdlib.OpenDBFromPool(pool)
	t.Cleanup(func() { _ = db.Close() })
	_, err = db.ExecContext(t.Context(), "CREATE TABLE ledger_rows (receipt text)")
	check(t, err)
	return db, pg
}

func receipts(t *testing.T, db *sql.DB) (all string) {
	t.Helper()
	check(t, db.QueryRowContext(t.Context(), "SELECT coalesce(string_agg(receipt, ' '), '') FROM ledger_rows").Scan(&all))
	return all
}
