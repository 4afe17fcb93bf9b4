package pgstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/semaphore"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/store"
)

// How the store's connections are shared out.
const (
	putConns  = 2
	getConns  = 2
	slowConns = 4
)

// slowShare gives out the connections for large records, folds, scans and sweeps,
// so that those cannot take the ones that batches need. Work without priority holds
// or awaits all but one at most, so a large save never queues behind a crowd of
// large replays.
type slowShare struct{ all, ordinary *semaphore.Weighted }

func newSlowShare() slowShare {
	return slowShare{all: semaphore.NewWeighted(slowConns), ordinary: semaphore.NewWeighted(slowConns - 1)}
}

func (s slowShare) acquire(ctx context.Context) error {
	if batch.HasPriority(ctx) {
		return s.all.Acquire(ctx, 1)
	}
	if err := s.ordinary.Acquire(ctx, 1); err != nil {
		return err
	}
	err := s.all.Acquire(ctx, 1)
	if err != nil {
		s.ordinary.Release(1)
	}
	return err
}

// release takes the context that acquire was given.
func (s slowShare) release(ctx context.Context) {
	s.all.Release(1)
	if !batch.HasPriority(ctx) {
		s.ordinary.Release(1)
	}
}

// ownConfig derives the store's pool from the user's. direct says that each of its
// connections is one session of the server's, which keeps settings and plans.
func ownConfig(pool *pgxpool.Pool, pooled bool) (_ *pgxpool.Config, direct bool) {
	cfg := pool.Config()
	cfg.MaxConns, cfg.MinConns, cfg.MinIdleConns = putConns+getConns+slowConns, 0, 0
	// These expect a request's context, which a shared batch does not have.
	cfg.PrepareConn, cfg.AfterRelease, cfg.ConnConfig.Tracer = nil, nil, nil
	cfg.BeforeAcquire = nil //nolint:staticcheck // Deprecated, but a user may have set it.
	// One dead connection must not use up a call's whole deadline.
	cfg.PingTimeout = cmp.Or(cfg.PingTimeout, time.Second)

	conn := cfg.ConnConfig
	conn.ConnectTimeout = cmp.Or(conn.ConnectTimeout, 10*time.Second)
	if direct = !pooled && conn.DefaultQueryExecMode == pgx.QueryExecModeCacheStatement; direct {
		maps.Copy(conn.RuntimeParams, shortcutSettings)
	} else {
		// Still binary parameters and one round trip, but without the named
		// statements that a pooler may lose.
		conn.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
	}
	conn.StatementCacheCapacity, conn.DescriptionCacheCapacity = 16, 16
	// The other handlers let a call run past its deadline.
	conn.BuildContextWatcherHandler = func(c *pgconn.PgConn) ctxwatch.Handler {
		return &pgconn.DeadlineContextWatcherHandler{Conn: c.Conn()}
	}
	return cfg, direct
}

// rowFunc reads the current row.
type rowFunc func(pgx.Rows) error

// transact runs one query in a READ COMMITTED transaction of its own, in one
// round trip, and calls each for every row. The rows count only if it returns
// nil. Reads go this way too: under a SERIALIZABLE default they would
// otherwise take predicate locks that can fail a handler's transaction.
func (s *Store) transact(ctx context.Context, sql string, args []any, each rowFunc) error {
	return s.withConn(ctx, func(conn *pgx.Conn) error {
		var b pgx.Batch
		queried := false
		b.Queue("BEGIN ISOLATION LEVEL READ COMMITTED")
		b.Queue(sql, args...).Query(func(rows pgx.Rows) error {
			err := forEach(rows, each)
			queried = err == nil
			return err
		})
		b.Queue("COMMIT")
		err := conn.SendBatch(ctx, &b).Close()
		return classify(err, queried)
	})
}

// query is transact with no BEGIN, for a statement that is right at any isolation
// level and that returns a row if it writes.
func (s *Store) query(ctx context.Context, sql string, args []any, each rowFunc) error {
	return s.withConn(ctx, func(conn *pgx.Conn) error {
		queried := false
		rows, _ := conn.Query(ctx, sql, args...) // The rows have its error too.
		defer rows.Close()
		err := forEach(rows, func(rows pgx.Rows) error {
			queried = true
			return each(rows)
		})
		return classify(err, queried)
	})
}

// withConn runs use on one of the store's connections. Every statement goes through it.
func (s *Store) withConn(ctx context.Context, use func(*pgx.Conn) error) error {
	conn, err := s.pool.Acquire(ctx)
	if err != nil {
		return notWritten(err)
	}
	defer conn.Release()

	err = use(conn.Conn())
	// A pooler keeps reporting the parameters of the first server that it reached.
	onStandby := s.direct && conn.Conn().PgConn().ParameterStatus("in_hot_standby") == "on"
	if onStandby || refusedAsReadOnly(err) {
		// Only a new connection can find the primary after a failover.
		s.pool.Reset()
	}
	return err
}

func refusedAsReadOnly(err error) bool {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	return ok && pgErr.Code == "25006"
}

func forEach(rows pgx.Rows, each rowFunc) error {
	for rows.Next() {
		if err := each(rows); err != nil {
			return err
		}
	}
	return rows.Err()
}

// classify marks an error that certainly came before the commit.
func classify(err error, queried bool) error {
	if err != nil && !queried && (pgconn.SafeToRetry(err) || aborted(err)) {
		return notWritten(err)
	}
	return err
}

// transactSlow is transact for work that may take long.
func (s *Store) transactSlow(ctx context.Context, sql string, args []any, each rowFunc) error {
	if err := s.slow.acquire(ctx); err != nil {
		return notWritten(err)
	}
	defer s.slow.release(ctx)
	return s.transact(ctx, sql, args, each)
}

// aborted reports whether the server refused a statement, and so skipped the
// COMMIT behind it. Class 08 is also how a pooler says that it lost the server,
// perhaps after the commit.
func aborted(err error) bool {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	return ok && pgErr.SeverityUnlocalized == "ERROR" && !strings.HasPrefix(pgErr.Code, "08")
}

func notWritten(cause error) error {
	if errors.Is(cause, store.ErrNotWritten) {
		return cause
	}
	return fmt.Errorf("%w: %w", store.ErrNotWritten, cause)
}
