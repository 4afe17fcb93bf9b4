package main

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/skip"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
	"github.com/idempotency/idempotency/store/redisstore"
	"github.com/idempotency/idempotency/store/tiered"
)

var background = context.Background()

// unused opens a store on a Redis that has just been flushed for it.
var unused = skip.With(background, skip.Pause)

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
	guards  []*idempotency.Guard
	caches  []*tiered.Store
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

// drive is the function of that name, with the time that it takes to settle.
func (r *rig) drive(callers int, more func(int, time.Duration) bool, call func(ctx context.Context, who, i int) error) result {
	start := time.Now()
	res := drive(callers, more, call)
	r.settle()
	res.elapsed = time.Since(start)
	return res
}

type setUp func(side) *rig

func (r *rig) guard(st store.Store, opts ...idempotency.Option) grpc.UnaryServerInterceptor {
	return r.keep(must(idempotency.New(st, idempotency.SharedScope, opts...)))
}

func (r *rig) keep(g *idempotency.Guard) grpc.UnaryServerInterceptor {
	r.guards = append(r.guards, g)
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
		return r.guard(must(redisstore.New(unused, r.client(addrs...))))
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

// proxy returns a way to addr that adds delay to each round trip.
func (r *rig) proxy(addr string, delay time.Duration) *servers.Proxy {
	proxy := must(servers.StartProxy(addr))
	r.add(proxy.Close)
	proxy.DelayReplies(delay)
	return proxy
}

func (w *world) behindProxy(s side, delay time.Duration) (*rig, *servers.Proxy) {
	r := new(rig)
	proxy := r.proxy(w.redis().Addr, delay)
	return r.onRedis(s, proxy.Addr), proxy
}

func (w *world) onDistantRedis(s side) *rig {
	r, _ := w.behindProxy(s, time.Millisecond)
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
