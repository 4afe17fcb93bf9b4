// Package pgstore keeps records in PostgreSQL, where a unique index decides
// each claim and a handler can save its answer in its own transaction.
//
// Run [Migrate] once, or apply this package's schema.sql with a migration tool,
// and then call [New]. The store works under any default isolation level and
// behind PgBouncer in transaction mode. Concurrent calls share a commit.
package pgstore

import (
	"context"
	"fmt"
	"sync"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/internal/skip"
	"github.com/idempotency/idempotency/store"
)

// Store is a [store.Store] in PostgreSQL. It is safe for concurrent use.
type Store struct {
	cfg  config
	sql  statements
	pool *pgxpool.Pool
	// direct says that each connection is one session of the server's, with no
	// pooler in between, and so keeps its settings and prepared statements.
	direct bool
	// shortcuts is nil behind a pooler.
	shortcuts *shortcuts

	puts  *batch.Batcher[putOp]
	gets  *batch.Batcher[getOp]
	folds *batch.Batcher[getOp]
	slow  slowShare

	completed completions

	stopSweeper context.CancelFunc
	sweeper     sync.WaitGroup
}

var _ store.Store = (*Store)(nil)

// New returns a store in pool's database and starts its sweeper. It fails with
// [ErrSchemaMissing] or [ErrSchemaVersion] unless the schema is in place, and with
// [ErrNotGranted] unless the pool's role may use it. ctx bounds only those
// checks. Call [Store.Close] when done.
//
// After that the store takes no connection from pool, so handlers that use all
// of them cannot hold up a renewal. It opens up to 8 of its own, with pool's
// settings and connect hooks, but without its tracer or its other hooks.
func New(ctx context.Context, pool *pgxpool.Pool, opts ...Option) (*Store, error) {
	cfg, err := prepare(pool, opts)
	if err != nil {
		return nil, fmt.Errorf("pgstore: %w", err)
	}
	var found installation
	err = pgx.BeginTxFunc(ctx, pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) (err error) {
		if found, err = inspect(ctx, tx, cfg.names); err != nil || skip.Has(ctx, skip.Probe) {
			return err
		}
		return checkGrants(ctx, tx, found.names)
	})
	if err != nil {
		return nil, fmt.Errorf("pgstore: %w", err)
	}
	ownCfg, direct := ownConfig(pool, found.pooled)
	own, err := pgxpool.NewWithConfig(ctx, ownCfg)
	if err != nil {
		return nil, fmt.Errorf("pgstore: %w", err)
	}

	s := &Store{cfg: cfg, sql: newStatements(found.names), pool: own, direct: direct, slow: newSlowShare()}
	if direct {
		s.shortcuts = newShortcuts(found.names)
	}
	s.puts = batch.New(batch.Config[putOp]{Send: s.sendPuts, InFlight: putConns, Prompt: true})
	s.gets = batch.New(batch.Config[getOp]{Send: s.sendGets, InFlight: getConns, Prompt: true})
	s.folds = batch.New(batch.Config[getOp]{Send: s.sendFolds, InFlight: 1, Prompt: true})

	background, stop := context.WithCancel(context.Background())
	s.stopSweeper = stop
	if cfg.sweepInterval > 0 {
		s.sweeper.Go(func() { s.keepSweeping(background) })
	}
	return s, nil
}

// Close stops the sweeper, waits for calls under way and closes the store's own
// connections. Close the guard first. The pool given to [New] stays open.
// Calling Close again does nothing.
func (s *Store) Close() {
	s.stopSweeper()
	s.sweeper.Wait()
	s.pool.Close()
}

// statements is the SQL that a store sends, with its names filled in.
type statements struct {
	get, put, putNew, sweep, scan string
	finish, create, replace       txStatement
}

func newStatements(n names) statements {
	insertAnswer := `INSERT INTO ` + n.object("") + ` AS r (id, expires_at, state, data)
		VALUES (` + lockedID(`$1::uuid`) + `, clock_timestamp() + $3::bigint * interval '1 millisecond', 3, $2::bytea)
		ON CONFLICT (id) `
	put := `SELECT * FROM ` + n.object("_put") + `($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)`
	return statements{
		get:    `SELECT * FROM ` + n.object("_get") + `($1, $2)`,
		put:    put,
		putNew: unlessLocked(put),
		finish: txStatement{sql: `SELECT true WHERE ` + n.object("_finish") + `($1::uuid, $2::uuid, $3::bytea, $4::bigint)`},
		create: txStatement{insertAnswer + `DO NOTHING`, ` RETURNING true`},
		// A claim that has expired still counts while its committed answer has not.
		replace: txStatement{insertAnswer + `DO UPDATE
			SET owner = NULL, rev = NULL, lease_ends = NULL, expires_at = excluded.expires_at, state = 3, data = excluded.data
			WHERE r.state = 2 OR clock_timestamp() >= coalesce(
				(SELECT a.expires_at FROM ` + n.object("_answers") + ` a WHERE r.state = 1 AND a.id = r.id), r.expires_at)`,
			` RETURNING true`},
		sweep: `SELECT * FROM ` + n.object("_sweep") + `($1, $2)`,
		scan:  `SELECT * FROM ` + n.object("_scan") + `($1, $2, $3)`,
	}
}
