package main

import (
	"context"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/pgstore"
	"github.com/idempotency/idempotency/store/redisstore"
	"github.com/idempotency/idempotency/store/tiered"
)

// backend is the databases of one round. Those that it does not use are nil.
type backend struct {
	redis               *servers.Redis
	postgres            *servers.Postgres
	toRedis, toPostgres *servers.Proxy

	// Server processes go through the proxies, and the checks go direct.
	proxied, direct endpoints
}

// start leaves whatever it has started to close, after an error too.
func (b *backend) start(ctx context.Context, kind storeKind) (err error) {
	b.proxied.Kind, b.direct.Kind = kind, kind
	if kind.usesRedis() {
		// A rewrite forks a child, which would outlive a killed Redis.
		b.redis, err = servers.StartRedis("--appendonly", "yes", "--appendfsync", "always", "--auto-aof-rewrite-percentage", "0")
		if err != nil {
			return err
		}
		if b.toRedis, err = servers.StartProxy(b.redis.Addr); err != nil {
			return err
		}
		b.proxied.RedisAddr, b.direct.RedisAddr = b.toRedis.Addr, b.redis.Addr
	}
	if !kind.usesPostgres() {
		return nil
	}
	// Only processes crash here, never the kernel, so fsync would change nothing
	// but the speed. A commit still waits for its WAL to be written.
	if b.postgres, err = servers.StartPostgres("fsync=off"); err != nil {
		return err
	}
	if b.toPostgres, err = servers.StartProxy(b.postgres.Addr); err != nil {
		return err
	}
	b.proxied.PostgresURL, b.direct.PostgresURL = servers.Via(b.postgres.URL, b.toPostgres.Addr), b.postgres.URL
	return migrate(ctx, b.postgres.URL)
}

func migrate(ctx context.Context, url string) error {
	pool, err := pgxpool.New(ctx, url)
	if err != nil {
		return err
	}
	defer pool.Close()
	if err := pgstore.Migrate(ctx, pool); err != nil {
		return err
	}
	_, err = pool.Exec(ctx, createTransfers)
	return err
}

func (b *backend) proxies() []*servers.Proxy {
	var proxies []*servers.Proxy
	for _, p := range []*servers.Proxy{b.toRedis, b.toPostgres} {
		if p != nil {
			proxies = append(proxies, p)
		}
	}
	return proxies
}

func (b *backend) close() {
	for _, p := range b.proxies() {
		p.Close()
	}
	if b.redis != nil {
		b.redis.Close()
	}
	if b.postgres != nil {
		b.postgres.Close()
	}
}

// endpoints says how to reach a store.
type endpoints struct {
	Kind                   storeKind
	RedisAddr, PostgresURL string
}

// connection is an open store and the clients beneath it, which may be nil.
type connection struct {
	store store.Store
	rdb   *redis.Client
	pool  *pgxpool.Pool
	pg    *pgstore.Store
}

const handlerConns = 8

func (e endpoints) connect(ctx context.Context) (_ *connection, err error) {
	c := &connection{}
	defer func() {
		if err != nil {
			c.close()
		}
	}()
	if e.Kind.usesRedis() {
		// The defaults stay, since they send a command again after a lost reply.
		c.rdb = redis.NewClient(&redis.Options{Addr: e.RedisAddr})
	}
	if !e.Kind.usesPostgres() {
		// This Redis syncs every write, but the store must take a restart for a loss.
		// The keys that would then be unknown are left to the loss rounds, so that
		// here every unknown key needs another cause.
		st, err := redisstore.New(ctx, c.rdb)
		c.store = undated{st}
		return c, err
	}
	cfg, err := pgxpool.ParseConfig(e.PostgresURL)
	if err != nil {
		return nil, err
	}
	cfg.MaxConns = handlerConns
	if c.pool, err = pgxpool.NewWithConfig(ctx, cfg); err != nil {
		return nil, err
	}
	if c.pg, err = pgstore.New(ctx, c.pool); err != nil {
		return nil, err
	}
	c.store = c.pg
	if e.Kind == onTiered {
		// With the default cooldown, the cache would sit out most of its faults.
		c.store = tiered.New(redisstore.NewCache(c.rdb), c.pg, tiered.WithBreakerCooldown(lease/3))
	}
	return c, nil
}

func (c *connection) close() {
	if c.pg != nil {
		c.pg.Close()
	}
	if c.pool != nil {
		c.pool.Close()
	}
	if c.rdb != nil {
		_ = c.rdb.Close() // Nothing is left to send.
	}
}
