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

// How the store's connections are shared out. If reads and slow work have all of theirs, batches
// of writes take turns on the other two.
const (
	maxConns  = 8
	putConns  = 4
	getConns  = 2
	slowConns = 4
)

// slowLimiter limits the connections used for large records, folds, scans and sweeps,
// so that those cannot take the ones that batches need. One connection is kept for work
// with priority, so that a large save never queues behind many large replays.
type slowLimiter struct{ all, ordinary *semaphore.Weighted }

func newSlowLimiter() slowLimiter {
	return slowLimiter{all: semaphore.NewWeighted(slowConns), ordinary: semaphore.NewWeighted(slowConns - 1)}
}

func (s slowLimiter) acquire(ctx context.Context) error {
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
func (s slowLimiter) release(ctx context.Context) {
	s.all.Release(1)
	if !batch.HasPriority(ctx) {
		s.ordinary.Release(1)
	}
}

// A commit that is cancelled while it waits for a synchronous standby succeeds, with
// a warning, though a failover may lose it. The warning sets unreplicatedKey in the
// connection's data, and withConn turns that into errUnreplicated.
const unreplicatedKey = "pgstore.unreplicated"

var errUnreplicated = errors.New("the commit's wait for a synchronous standby was cancelled")

// ownConfig derives the store's pool from the user's.
func ownConfig(pool *pgxpool.Pool, direct bool) *pgxpool.Config {
	cfg := pool.Config()
	cfg.MaxConns, cfg.MinConns, cfg.MinIdleConns = maxConns, 0, 0
	// These expect a request's context, which a shared batch does not have.
	cfg.PrepareConn, cfg.AfterRelease, cfg.ConnConfig.Tracer = nil, nil, nil
	cfg.BeforeAcquire = nil //nolint:staticcheck // Deprecated, but a user may have set it.
	// One dead connection must not use up a call's whole deadline.
	cfg.PingTimeout = cmp.Or(cfg.PingTimeout, time.Second)

	conn := cfg.ConnConfig
	conn.ConnectTimeout = cmp.Or(conn.ConnectTimeout, 10*time.Second)
	if direct {
		maps.Copy(conn.RuntimeParams, directSettings)
		conn.RuntimeParams["client_min_messages"] = "warning" // OnNotice needs warnings.
	} else {
		// Still binary parameters and one round trip, but without the named
		// statements that a pooler may lose.
		conn.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
	}
	userOnNotice := conn.OnNotice
	conn.OnNotice = func(c *pgconn.PgConn, n *pgconn.Notice) {
		// The warning has no code of its own, and its text depends on the locale.
		if n.Routine == "SyncRepWaitForLSN" {
			c.CustomData()[unreplicatedKey] = true
		}
		if userOnNotice != nil {
			userOnNotice(c, n)
		}
	}
	conn.StatementCacheCapacity, conn.DescriptionCacheCapacity = 16, 16
	// pgx's other context watchers let a call run past its deadline.
	conn.BuildContextWatcherHandler = func(c *pgconn.PgConn) ctxwatch.Handler {
		return &pgconn.DeadlineContextWatcherHandler{Conn: c.Conn()}
	}
	return cfg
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

	session := conn.Conn().PgConn()
	delete(session.CustomData(), unreplicatedKey)
	err = use(conn.Conn())
	if err == nil && session.CustomData()[unreplicatedKey] != nil {
		return errUnreplicated
	}
	// A pooler keeps reporting the parameters of the first server that it reached.
	onStandby := s.direct && session.ParameterStatus("in_hot_standby") == "on"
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

// classify marks an error as [store.ErrNotWritten] if it certainly came before the
// commit. queried says that the statement has run, so the commit may have followed.
func classify(err error, queried bool) error {
	if err != nil && !queried && (pgconn.SafeToRetry(err) || refusedByServer(err)) {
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

// refusedByServer reports whether the server refused a statement, and so skipped the
// COMMIT after it. That excludes class 08, which a pooler also uses to say that it
// lost the server, perhaps after the commit.
func refusedByServer(err error) bool {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	return ok && pgErr.SeverityUnlocalized == "ERROR" && !strings.HasPrefix(pgErr.Code, "08")
}

func notWritten(cause error) error {
	if errors.Is(cause, store.ErrNotWritten) {
		return cause
	}
	return fmt.Errorf("%w: %w", store.ErrNotWritten, cause)
}
