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
	return handlerTx{s, func(ctx context.Context, st txStatement, args ...any) (bool, error) {
		tag, err := tx.Exec(ctx, st.sql, args...)
		return tag.RowsAffected() > 0, err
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
	return handlerTx{s, func(ctx context.Context, st txStatement, args ...any) (saved bool, err error) {
		if err = tx.QueryRowContext(ctx, st.sql+st.returning, args...).Scan(&saved); errors.Is(err, sql.ErrNoRows) {
			return false, nil
		}
		return saved, err
	}}
}

// txStatement affects one row if it has saved the answer, and otherwise none. With
// returning after it, it also returns that row, as true, which takes a little longer.
type txStatement struct{ sql, returning string }

// handlerTx is a [store.CreatingTx]. Its arguments are strings, bytes and integers,
// which every driver and query mode can send.
type handlerTx struct {
	store *Store
	run   func(ctx context.Context, st txStatement, args ...any) (saved bool, err error)
}

func (tx handlerTx) Complete(ctx context.Context, id store.ID, owner store.Token, data []byte, ttl time.Duration) error {
	tx.store.completed.add(id)
	return outcome(tx.run(ctx, tx.store.sql.finish, asUUID(id).String(), asUUID(owner).String(), data, ttl.Milliseconds()))
}

func (tx handlerTx) Create(ctx context.Context, id store.ID, data []byte, ttl time.Duration) error {
	args := []any{asUUID(id).String(), data, ttl.Milliseconds()}
	err := outcome(tx.run(ctx, tx.store.sql.create, args...))
	if errors.Is(err, errRefused) {
		// A row is seldom in the way, and the statement that can replace one is slower to start.
		err = outcome(tx.run(ctx, tx.store.sql.replace, args...))
	}
	return err
}

// errRefused, unlike other errors, leaves the transaction usable.
var errRefused = fmt.Errorf("pgstore: complete: %w", store.ErrNotOwner)

func outcome(saved bool, err error) error {
	switch {
	case changedSinceSnapshot(err):
		return fmt.Errorf("pgstore: complete: %w: %w", store.ErrNotOwner, err)
	case err != nil:
		return fmt.Errorf("pgstore: complete: %w", err)
	case !saved:
		return errRefused
	}
	return nil
}

// conflictRoutines are where the server finds that a row is newer than the snapshot.
var conflictRoutines = []string{"ExecLockRows", "ExecCheckTupleVisible", "ExecOnConflictUpdate"}

// changedSinceSnapshot tells a record that changed hands from a serialization
// failure caused by the handler's own work. The two have the same code.
func changedSinceSnapshot(err error) bool {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	return ok && pgErr.Code == "40001" && slices.Contains(conflictRoutines, pgErr.Routine)
}
