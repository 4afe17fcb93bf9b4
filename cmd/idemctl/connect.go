package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/skip"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/pgstore"
	"github.com/idempotency/idempotency/store/redisstore"
)

var errNoStore = exitUsage.errorf("no store is named: give --redis or --postgres, or set IDEMCTL_REDIS or IDEMCTL_POSTGRES")

// openStore returns the store that decides. A cache in front of PostgreSQL holds
// only finished answers, which never change, so it is left alone.
func (a *app) openStore(ctx context.Context) (store.Store, error) {
	// Skip the start-up checks: keys on an unsafe server still need settling, and a
	// read-only user must be able to list them.
	return a.openStoreSkipping(ctx, skip.Probe|skip.Watch)
}

func (a *app) openStoreSkipping(ctx context.Context, skipped skip.Part) (store.Store, error) {
	ctx = skip.With(ctx, skipped)
	switch {
	case a.postgresURL != "":
		pool, err := a.connectPostgres(ctx)
		if err != nil {
			return nil, err
		}
		return a.openPostgresStore(ctx, pool)
	case a.redisURL != "":
		rdb, err := a.connectRedis(ctx)
		if err != nil {
			return nil, err
		}
		return a.openRedisStore(ctx, rdb)
	default:
		return nil, errNoStore
	}
}

// openRedisStore refuses a Redis that is only a cache, where every key would look
// absent and none unknown.
func (a *app) openRedisStore(ctx context.Context, rdb redis.UniversalClient) (store.Store, error) {
	st, err := redisstore.New(ctx, rdb, redisstore.WithPrefix(a.prefix))
	if err != nil {
		return nil, err
	}
	if empty, err := a.isEmpty(ctx, st); err != nil || !empty {
		return st, nil //nolint:nilerr // A command that needs to scan meets the error again.
	}
	cache, err := redisstore.New(skip.With(ctx, skip.Probe|skip.Watch), rdb, redisstore.WithPrefix(a.prefix+"cache:"))
	if err != nil {
		return nil, err
	}
	switch empty, err := a.isEmpty(ctx, cache); {
	case err != nil:
		return nil, err
	case !empty:
		return nil, exitUsage.errorf("this Redis is the cache of a tiered store, whose keys are in PostgreSQL: give --postgres, or set IDEMCTL_POSTGRES")
	}
	fmt.Fprintf(a.stderr, "Redis holds no records under the prefix %q. Check --prefix; for a tiered store, give --postgres.\n", a.prefix)
	return st, nil
}

func (a *app) isEmpty(ctx context.Context, st store.Store) (bool, error) {
	for _, err := range a.records(ctx, st) {
		return false, err
	}
	return true, nil
}

// newGuard returns a guard that serves no calls, and so needs no closing.
func (a *app) newGuard(st store.Store, opts ...idempotency.Option) (*idempotency.Guard, error) {
	return idempotency.New(st, idempotency.SharedScope, append(opts, idempotency.WithStoreTimeout(a.timeout))...)
}

func (a *app) connectRedis(ctx context.Context) (redis.UniversalClient, error) {
	rdb, err := parseRedis(a.redisURL)
	if err != nil {
		return nil, exitUsage.errorf("bad Redis address: %w", err)
	}
	a.closers = append(a.closers, func() { _ = rdb.Close() })

	ctx, cancel := context.WithTimeout(ctx, a.timeout)
	defer cancel()
	if err := rdb.Ping(ctx).Err(); err != nil && !redis.IsPermissionError(err) {
		return nil, fmt.Errorf("reach Redis: %w", err)
	}
	// One node of a Cluster, taken for a whole server, would hide most keys.
	node, ok := rdb.(*redis.Client)
	if !ok {
		return rdb, nil
	}
	//nolint:staticcheck // It is what a cluster client sends, so an ACL will allow it.
	if err := node.ClusterSlots(ctx).Err(); isRefusal(err) {
		return rdb, nil
	} else if err != nil {
		return nil, fmt.Errorf("reach Redis: %w", err)
	}
	cluster, err := newClusterClient(a.redisURL)
	if err != nil {
		return nil, exitUsage.errorf("bad address for a Redis Cluster: %w", err)
	}
	a.closers = append(a.closers, func() { _ = cluster.Close() })
	return cluster, nil
}

// isRefusal reports whether Redis itself answered with an error.
func isRefusal(err error) bool {
	_, refused := errors.AsType[redis.Error](err)
	return refused
}

func (a *app) connectPostgres(ctx context.Context) (*pgxpool.Pool, error) {
	cfg, err := parsePostgres(a.postgresURL)
	if err != nil {
		return nil, exitUsage.errorf("bad PostgreSQL address: %w", err)
	}
	cfg.ConnConfig.ConnectTimeout = a.timeout
	pool, err := pgxpool.NewWithConfig(ctx, cfg)
	if err != nil {
		return nil, exitUsage.errorf("bad PostgreSQL address: %w", err)
	}
	a.closers = append(a.closers, pool.Close)

	ctx, cancel := context.WithTimeout(ctx, a.timeout)
	defer cancel()
	if err := pool.Ping(ctx); err != nil {
		return nil, fmt.Errorf("reach PostgreSQL: %w", err)
	}
	return pool, nil
}

func (a *app) postgresOptions() []pgstore.Option {
	return []pgstore.Option{pgstore.WithSchema(a.schema), pgstore.WithTable(a.table), pgstore.WithSweepInterval(0)}
}

func (a *app) openPostgresStore(ctx context.Context, pool *pgxpool.Pool) (*pgstore.Store, error) {
	ctx, cancel := context.WithTimeout(ctx, a.timeout)
	defer cancel()
	st, err := pgstore.New(ctx, pool, a.postgresOptions()...)
	if errors.Is(err, pgstore.ErrSchemaMissing) {
		return nil, fmt.Errorf("%w (idemctl migrate does that; --schema and --table name another table)", err)
	}
	if err != nil {
		return nil, err
	}
	a.closers = append(a.closers, st.Close)
	return st, nil
}
