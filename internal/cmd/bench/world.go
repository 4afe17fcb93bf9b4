package main

import (
	"context"
	"slices"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/servers"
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
	redisServer    *servers.Redis
	clusterServers *servers.Cluster
	postgresServer *servers.Postgres
}

func started[S interface {
	comparable
	Close()
}](w *world, server *S, start func() (S, error)) S {
	var missing S
	if *server == missing {
		*server = must(start())
		w.add((*server).Close)
	}
	return *server
}

func (w *world) redis() *servers.Redis {
	return started(w, &w.redisServer, func() (*servers.Redis, error) { return servers.StartRedis() })
}

func (w *world) redisInfo(field string) float64 {
	return must(strconv.ParseFloat(must(w.redis().Info(field)), 64))
}

// rig is one side set up on an empty store, for one round.
type rig struct {
	closers
	// replica returns the interceptor of a new server, with its own connections.
	replica func() grpc.UnaryServerInterceptor
}

type setUp func(side) *rig

func (r *rig) guard(st store.Store, opts ...idempotency.Option) grpc.UnaryServerInterceptor {
	return r.keep(must(idempotency.New(st, idempotency.SharedScope, opts...)))
}

func (r *rig) keep(g *idempotency.Guard) grpc.UnaryServerInterceptor {
	r.add(func() { _ = g.Close(background) }) // fails only when its context ends
	return g.UnaryServerInterceptor()
}

func (r *rig) client(addrs ...string) redis.UniversalClient {
	rdb := redis.NewUniversalClient(&redis.UniversalOptions{Addrs: addrs})
	r.add(func() { _ = rdb.Close() })
	return rdb
}

func (r *rig) onRedis(s side, addrs ...string) *rig {
	for _, addr := range addrs {
		check(r.client(addr).FlushAll(background).Err())
	}
	r.replica = func() grpc.UnaryServerInterceptor {
		if s == baseline {
			return redisTextbook(r.client(addrs...)).intercept
		}
		return r.guard(must(redisstore.New(background, r.client(addrs...))))
	}
	return r
}

func (w *world) onRedis(s side) *rig { return new(rig).onRedis(s, w.redis().Addr) }

func (w *world) onCluster(s side) *rig {
	cluster := started(w, &w.clusterServers, func() (*servers.Cluster, error) {
		return servers.StartCluster(0, "--cluster-node-timeout", "15000")
	})
	return new(rig).onRedis(s, cluster.Addrs...)
}

func (w *world) behindProxy(s side, delay time.Duration) (*rig, *servers.Proxy) {
	r, proxy := new(rig), must(servers.StartProxy(w.redis().Addr))
	r.add(proxy.Close)
	proxy.DelayReplies(delay)
	return r.onRedis(s, proxy.Addr), proxy
}

func (w *world) onDistantRedis(s side) *rig {
	r, _ := w.behindProxy(s, time.Millisecond)
	return r
}

func (w *world) onPostgres(s side) *rig { return w.postgresRig(s, false) }
func (w *world) onTiered(s side) *rig   { return w.postgresRig(s, true) }

func (w *world) postgresRig(s side, cached bool) *rig {
	server := started(w, &w.postgresServer, func() (*servers.Postgres, error) { return servers.StartPostgres() })
	r := new(rig)
	connect := func() *pgxpool.Pool {
		cfg := must(pgxpool.ParseConfig(server.URL))
		cfg.MaxConns = 16
		pool := must(pgxpool.NewWithConfig(background, cfg))
		r.add(pool.Close)
		return pool
	}
	admin := connect()
	must(admin.Exec(background, "DROP SCHEMA public CASCADE; CREATE SCHEMA public;"+textbookTable))
	check(pgstore.Migrate(background, admin))
	if cached {
		check(r.client(w.redis().Addr).FlushAll(background).Err())
	}
	r.replica = func() grpc.UnaryServerInterceptor {
		if s == baseline {
			return postgresTextbook(connect()).intercept
		}
		pg := must(pgstore.New(background, connect()))
		r.add(pg.Close)
		if cached {
			return r.guard(tiered.New(redisstore.NewCache(r.client(w.redis().Addr)), pg))
		}
		return r.guard(pg)
	}
	return r
}

// inMemory has the textbook design on Redis as its baseline.
func (w *world) inMemory(s side) *rig {
	if s == baseline {
		return w.onRedis(s)
	}
	r, st := new(rig), memstore.New(memstore.WithMaxBytes(4<<30))
	r.replica = func() grpc.UnaryServerInterceptor { return r.guard(st) }
	return r
}
