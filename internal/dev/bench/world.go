package main

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/skip"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
	"github.com/idempotency/idempotency/store/pgstore"
	"github.com/idempotency/idempotency/store/redisstore"
	"github.com/idempotency/idempotency/store/tiered"
)

var background = context.Background()

// closers runs clean-ups in reverse order.
type closers []func()

func (c *closers) add(fn func()) { *c = append(*c, fn) }

func (c *closers) close() {
	for _, fn := range slices.Backward(*c) {
		fn()
	}
	*c = nil
}

// world is the servers, each started when a row first needs it.
type world struct {
	closers
	redis    *servers.Redis
	cluster  *servers.Cluster
	postgres *servers.Postgres
}

// backend is a kind of store. The baseline of memstore is on Redis, and that of tiered on PostgreSQL.
type backend string

const (
	onRedis    backend = "Redis"
	onCluster  backend = "Redis Cluster"
	onPostgres backend = "PostgreSQL"
	onTiered   backend = "tiered"
	inMemory   backend = "memstore"
)

// route returns the address at which clients reach a store's server.
type route func(r *rig, addr string) string

// rig is an empty store, and the clients and servers that use it.
type rig struct {
	closers
	on          backend
	redisAddrs  []string
	postgresURL string
	admin       *pgxpool.Pool // takes no route
	proxy       *servers.Proxy
	guards      []*idempotency.Guard
	caches      []*tiered.Store
	// keys counts the keys that have been used, and effects what handlers have done.
	keys, effects atomic.Int64
}

// rig empties a store. If via is nil, clients connect to it directly.
func (w *world) rig(on backend, via route) *rig {
	r := &rig{on: on}
	if via == nil {
		via = func(_ *rig, addr string) string { return addr }
	}
	switch on {
	case onCluster:
		if w.cluster == nil {
			w.cluster = must(servers.StartCluster(0, "--cluster-node-timeout", "15000"))
			w.add(w.cluster.Close)
		}
		for _, node := range w.cluster.Nodes {
			check(node.Do("FLUSHALL").Err())
		}
		r.redisAddrs = w.cluster.Addrs
	case onRedis, onTiered, inMemory:
		if w.redis == nil {
			w.redis = must(servers.StartRedis())
			w.add(w.redis.Close)
		}
		check(w.redis.Do("FLUSHALL").Err())
		r.redisAddrs = []string{via(r, w.redis.Addr)}
	}
	if on == onPostgres || on == onTiered {
		if w.postgres == nil {
			w.postgres = must(servers.StartPostgres())
			w.add(w.postgres.Close)
		}
		r.admin = must(pgxpool.New(background, w.postgres.URL))
		r.add(r.admin.Close)
		must(r.admin.Exec(background, "DROP SCHEMA public CASCADE; CREATE SCHEMA public;"+textbookTable+";"+ledgerTable))
		check(pgstore.Migrate(background, r.admin))
		r.postgresURL = servers.Via(w.postgres.URL, via(r, w.postgres.Addr))
	}
	return r
}

func (r *rig) client() redis.UniversalClient {
	rdb := redis.NewUniversalClient(&redis.UniversalOptions{Addrs: r.redisAddrs})
	r.add(func() { _ = rdb.Close() })
	return rdb
}

// deleteRecords empties Redis of all but its marker, so that the library sees no loss.
func (r *rig) deleteRecords() {
	rdb := redis.NewClient(&redis.Options{Addr: r.redisAddrs[0]})
	defer rdb.Close()
	records := slices.DeleteFunc(must(rdb.Keys(background, "*").Result()), func(key string) bool {
		return strings.HasPrefix(key, "idem:marker:") || strings.HasPrefix(key, "idem:epoch:")
	})
	check(rdb.Del(background, records...).Err())
}

const poolSize = 16

// pool has all its connections open, so that no round pays for one.
func (r *rig) pool() *pgxpool.Pool {
	cfg := must(pgxpool.ParseConfig(r.postgresURL))
	cfg.MaxConns = poolSize
	pool := must(pgxpool.NewWithConfig(background, cfg))
	r.add(pool.Close)
	for range poolSize {
		defer must(pool.Acquire(background)).Release()
	}
	return pool
}

func (r *rig) number(query string) (n int) {
	check(r.admin.QueryRow(background, query).Scan(&n))
	return n
}

// textbook and store each open connections of their own, as a new replica would.
func (r *rig) textbook() textbook {
	if r.postgresURL != "" {
		return postgresTextbook(r.pool())
	}
	return redisTextbook(r.client())
}

func (r *rig) store() store.Store {
	switch r.on {
	case inMemory:
		return memstore.New(memstore.WithMaxBytes(4 << 30))
	case onPostgres, onTiered:
		_, st := r.storeOn(r.pool())
		return st
	default:
		// Redis has just been emptied, so there are no other servers to wait for.
		return must(redisstore.New(skip.With(background, skip.Pause), r.client()))
	}
}

// storeOn returns a store on pool, and the same behind the cache if there is one.
func (r *rig) storeOn(pool *pgxpool.Pool) (*pgstore.Store, store.Store) {
	pg := must(pgstore.New(background, pool))
	r.add(pg.Close)
	if r.on != onTiered {
		return pg, pg
	}
	cached := tiered.New(redisstore.NewCache(r.client()), pg)
	r.caches = append(r.caches, cached)
	return pg, cached
}

func (r *rig) guard(opts ...idempotency.Option) *idempotency.Guard {
	return r.keep(must(idempotency.New(r.store(), idempotency.SharedScope, opts...)))
}

func (r *rig) keep(g *idempotency.Guard) *idempotency.Guard {
	r.guards = append(r.guards, g)
	r.add(func() { _ = g.Close(background) }) // fails only when its context ends
	return g
}

// settle waits for the saves that go on after their callers have been answered.
func (r *rig) settle() {
	deadline := time.Now().Add(time.Minute)
	for _, g := range r.guards {
		for s := g.Stats(); s.Saving+s.PendingSaves > 0; s = g.Stats() {
			if time.Now().After(deadline) {
				check(errors.New("the saves did not finish"))
			}
			time.Sleep(20 * time.Microsecond)
		}
	}
	for _, cache := range r.caches {
		cache.Flush()
	}
}
