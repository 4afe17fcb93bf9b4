package pgstore

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/idempotency/idempotency/store"
)

// InTx lets idempotency.Complete save an answer in tx, a transaction on the
// store's database at any isolation level. The caller still commits or rolls
// back, and must roll back if Complete fails.
//
// From Complete until the transaction ends, nobody can take the key over or
// settle it. Its lease is still renewed, and other keys are not held up.
func (s *Store) InTx(tx pgx.Tx) store.Tx {
	return handlerTx{s, func(ctx context.Context, query string, args ...any) error {
		return tx.QueryRow(ctx, query, args...).Scan(new(bool))
	}}
}

// SQLTx is a database/sql transaction, such as *sql.Tx or *sqlx.Tx. Commit and
// Rollback are never called: they are there to rule out *sql.DB, which would
// commit the answer apart from the handler's work.
type SQLTx interface {
	QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row
	Commit() error
	Rollback() error
}

// InSQLTx is [Store.InTx] for database/sql, with any PostgreSQL driver. Inside
// a GORM transaction, pass tx.Statement.ConnPool.(pgstore.SQLTx).
//
// With a driver other than pgx, a key lost after a REPEATABLE READ or
// SERIALIZABLE snapshot was taken gives the driver's serialization failure,
// without [store.ErrNotOwner].
func (s *Store) InSQLTx(tx SQLTx) store.Tx {
	return handlerTx{s, func(ctx context.Context, query string, args ...any) error {
		return tx.QueryRowContext(ctx, query, args...).Scan(new(bool))
	}}
}

// handlerTx is a [store.CreatingTx]. Its arguments are strings, bytes and integers,
// which every driver and query mode can send.
type handlerTx struct {
	store *Store
	// queryRow returns [sql.ErrNoRows] if the query returns no row.
	queryRow func(ctx context.Context, query string, args ...any) error
}

func (tx handlerTx) Complete(ctx context.Context, id store.ID, owner store.Token, data []byte, ttl time.Duration) error {
	return tx.save(ctx, tx.store.sql.complete, asUUID(id).String(), asUUID(owner).String(), data, ttl.Milliseconds())
}

func (tx handlerTx) Create(ctx context.Context, id store.ID, data []byte, ttl time.Duration) error {
	return tx.save(ctx, tx.store.sql.create, asUUID(id).String(), data, ttl.Milliseconds())
}

func (tx handlerTx) save(ctx context.Context, query string, args ...any) error {
	err := tx.queryRow(ctx, query, args...)
	switch {
	case err == nil:
		return nil
	case errors.Is(err, sql.ErrNoRows):
		err = store.ErrNotOwner
	case changedSinceSnapshot(err):
		err = fmt.Errorf("%w: %w", store.ErrNotOwner, err)
	}
	return fmt.Errorf("pgstore: complete: %w", err)
}

// conflictRoutines are where the server finds that a row is newer than the snapshot.
var conflictRoutines = []string{"ExecLockRows", "ExecCheckTupleVisible", "ExecOnConflictUpdate"}

// changedSinceSnapshot reports whether the key's record changed after the transaction's
// snapshot. A serialization failure caused by the handler's own work has the same code.
func changedSinceSnapshot(err error) bool {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	return ok && pgErr.Code == "40001" && slices.Contains(conflictRoutines, pgErr.Routine)
}
