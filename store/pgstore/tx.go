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
// back.
//
// From Complete until the transaction ends, nobody can take the key over or
// settle it. Its lease is still renewed, and other keys are not held up.
//
// If Complete fails for any reason, it aborts tx as a failed statement does: later
// statements and Commit fail. Rolling back to a savepoint undoes that, so a savepoint
// around Complete must enclose the handler's writes too. If the server cannot be
// told to abort, as when tx has unread rows, Complete closes the connection.
func (s *Store) InTx(tx pgx.Tx) store.Tx {
	return handlerTx{&s.sql, pgxDriver{tx}}
}

// SQLTx is a database/sql transaction, such as *sql.Tx or *sqlx.Tx. Commit is
// never called: it is there to rule out *sql.DB, which would commit the answer
// apart from the handler's work.
type SQLTx interface {
	QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row
	Commit() error
	Rollback() error
}

// InSQLTx is [Store.InTx] for database/sql, with any PostgreSQL driver. Inside
// a GORM transaction, pass tx.Statement.ConnPool.(pgstore.SQLTx). If the server
// cannot be told to abort, a Complete that fails calls tx.Rollback.
//
// With a driver other than pgx, a key lost after a REPEATABLE READ or
// SERIALIZABLE snapshot was taken gives the driver's serialization failure,
// without [store.ErrNotOwner].
func (s *Store) InSQLTx(tx SQLTx) store.Tx {
	return handlerTx{&s.sql, sqlDriver{tx}}
}

// txDriver is a handler's transaction in one driver's API. Arguments are strings,
// bytes and integers, which every driver and query mode can send.
type txDriver interface {
	// queryRow returns [sql.ErrNoRows] if the query returns no row.
	queryRow(ctx context.Context, query string, args ...any) error
	// discard ends the transaction without a commit, even if it can take no statement.
	discard(ctx context.Context)
}

type pgxDriver struct{ tx pgx.Tx }

func (d pgxDriver) queryRow(ctx context.Context, query string, args ...any) error {
	return d.tx.QueryRow(ctx, query, args...).Scan(new(bool))
}

// discard does not use Rollback: if that fails for a nested transaction, the outer
// one can still commit all of its writes.
func (d pgxDriver) discard(ctx context.Context) {
	_ = d.tx.Conn().Close(ctx) // The socket is closed even after an error.
}

type sqlDriver struct{ tx SQLTx }

func (d sqlDriver) queryRow(ctx context.Context, query string, args ...any) error {
	row := d.tx.QueryRowContext(ctx, query, args...)
	// GORM returns this in place of an error from preparing, and Scan would panic.
	if *row == (sql.Row{}) {
		return errors.New("the statement could not be prepared")
	}
	return row.Scan(new(bool))
}

func (d sqlDriver) discard(context.Context) {
	_ = d.tx.Rollback() // Commit is refused even after an error.
}

// handlerTx is a [store.CreatingTx]. After any error, its transaction cannot commit.
type handlerTx struct {
	sql    *statements
	driver txDriver
}

func (tx handlerTx) Complete(ctx context.Context, id store.ID, owner store.Token, data []byte, ttl time.Duration) error {
	// The zero Token owns nothing, whatever state the context and the transaction are in.
	if owner == (store.Token{}) {
		return tx.fail(ctx, store.ErrNotOwner)
	}
	return tx.save(ctx, tx.sql.complete, asUUID(id).String(), asUUID(owner).String(), data, ttl.Milliseconds())
}

func (tx handlerTx) Create(ctx context.Context, id store.ID, data []byte, ttl time.Duration) error {
	return tx.save(ctx, tx.sql.create, asUUID(id).String(), data, ttl.Milliseconds())
}

func (tx handlerTx) save(ctx context.Context, query string, args ...any) error {
	err := tx.driver.queryRow(ctx, query, args...)
	switch {
	case err == nil:
		return nil
	case errors.Is(err, sql.ErrNoRows):
		err = store.ErrNotOwner
	case changedSinceSnapshot(err):
		err = fmt.Errorf("%w: %w", store.ErrNotOwner, err)
	}
	return tx.fail(ctx, err)
}

const (
	abortSQL = `DO $$ BEGIN RAISE 'idempotency: Complete failed, so this transaction must not commit'; END $$`
	// abortTimeout stands in for the handler's context, which may have ended.
	abortTimeout = 5 * time.Second
)

// fail leaves the transaction unable to commit, and returns the error for cause.
func (tx handlerTx) fail(ctx context.Context, cause error) error {
	if !cannotCommit(cause) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), abortTimeout)
		defer cancel()
		err := tx.driver.queryRow(ctx, abortSQL)
		if !cannotCommit(err) {
			tx.driver.discard(ctx)
		}
	}
	return fmt.Errorf("pgstore: complete: %w", cause)
}

// serverError is an error that PostgreSQL sent, in pgx or lib/pq.
type serverError interface {
	error
	SQLState() string
}

// cannotCommit reports whether err, from a statement, shows that its transaction is
// aborted or has ended. The connection of one that has ended may be in other hands.
func cannotCommit(err error) bool {
	_, aborted := errors.AsType[serverError](err)
	return aborted || errors.Is(err, pgx.ErrTxClosed) || errors.Is(err, sql.ErrTxDone)
}

// conflictRoutines are where the server finds that a row is newer than the snapshot.
var conflictRoutines = []string{"ExecLockRows", "ExecCheckTupleVisible", "ExecOnConflictUpdate"}

// changedSinceSnapshot reports whether the key's record changed after the transaction's
// snapshot. A serialization failure caused by the handler's own work has the same code.
func changedSinceSnapshot(err error) bool {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	return ok && pgErr.Code == "40001" && slices.Contains(conflictRoutines, pgErr.Routine)
}
