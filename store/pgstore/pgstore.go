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

	puts  *batch.Batcher[putOp]
	gets  *batch.Batcher[getOp]
	folds *batch.Batcher[getOp]
	slow  slowLimiter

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
	cfg, err := configure(pool, opts)
	if err != nil {
		return nil, fmt.Errorf("pgstore: %w", err)
	}
	var found installation
	err = pgx.BeginTxFunc(ctx, pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) (err error) {
		found, err = inspect(ctx, tx, cfg.names)
		if err != nil || skip.Has(ctx, skip.Probe) {
			return err
		}
		return checkGrants(ctx, tx, found.names)
	})
	if err != nil {
		return nil, fmt.Errorf("pgstore: %w", err)
	}
	direct := !found.pooled && pool.Config().ConnConfig.DefaultQueryExecMode == pgx.QueryExecModeCacheStatement
	own, err := pgxpool.NewWithConfig(ctx, ownConfig(pool, direct))
	if err != nil {
		return nil, fmt.Errorf("pgstore: %w", err)
	}

	s := &Store{cfg: cfg, sql: newStatements(found.names), pool: own, direct: direct, slow: newSlowLimiter()}
	s.puts = batch.New(batch.Config[putOp]{Send: s.sendPuts, InFlight: putConns, Prompt: true})
	s.gets = batch.New(batch.Config[getOp]{Send: s.sendGets, InFlight: getConns, Prompt: true})
	s.folds = batch.New(batch.Config[getOp]{Send: s.sendFolds, InFlight: 1, Prompt: true})

	background, stop := context.WithCancel(context.Background())
	s.stopSweeper = stop
	if cfg.sweepInterval > 0 {
		s.sweeper.Go(func() { s.sweepPeriodically(background) })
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
