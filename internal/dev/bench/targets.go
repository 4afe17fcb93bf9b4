package main

import (
	"context"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"

	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/redisstore"
)

const usualCallers = 64

func (b *bench) targets() {
	b.rates("Redis, 64 callers", b.onRedis, load{callers: usualCallers})
	b.row("Redis CPU per first call", "µs", b.redisCPU)
	b.latency("Latency, one caller, first call", b.onRedis, false)
	b.latency("Latency, one caller, replay", b.onRedis, true)
	b.row("Round trips, first call", "trips", func(s side) float64 { return b.roundTrips(s, false) })
	b.row("Round trips, replay", "trips", func(s side) float64 { return b.roundTrips(s, true) })
	b.row("Round trips that a first call waits for", "trips", func(s side) float64 {
		r, _ := b.behindProxy(s, farAway)
		return b.round(r, load{callers: 1}).tripsWaited()
	})
	b.rate("PostgreSQL, 64 callers, first calls", b.onPostgres, load{callers: usualCallers})
	b.row("Redis memory per record", "bytes", func(s side) float64 { return b.memory(s, usualResponse, 1500) })
	b.row("Redis memory, 16 KiB of text", "bytes", func(s side) float64 { return b.memory(s, textResponse(16<<10), 50) })
	b.row("From the reply to a waiter on another replica", "ms", libraryOnly(b.waiterDelay))
	b.row("Store calls while 1 duplicate waits 200 ms", "calls", libraryOnly(func() float64 { return b.waiterTraffic(1) }))
	b.row("Store calls while 1,000 duplicates wait 200 ms", "calls", libraryOnly(func() float64 { return b.waiterTraffic(1000) }))
}

func libraryOnly(measure func() float64) func(side) float64 {
	return func(s side) float64 {
		if s == baseline {
			return none
		}
		return measure()
	}
}

func (b *bench) redisCPU(s side) float64 {
	r := b.onRedis(s)
	defer r.close()
	used := func() float64 { return b.redisInfo("used_cpu_sys") + b.redisInfo("used_cpu_user") }
	round := load{callers: usualCallers}.prepare(r, b.span)
	before := used()
	calls := round().calls
	return (used() - before) * 1e6 / float64(calls)
}

func (b *bench) roundTrips(s side, replay bool) float64 {
	r, proxy := b.behindProxy(s, 0)
	defer r.close()
	round := load{callers: 1, replay: replay}.prepare(r, b.span/4)
	before := proxy.Writes()
	calls := round().calls
	return float64(proxy.Writes()-before) / float64(calls)
}

// memory is what Redis's own count grows by for each record, key and tables
// included, with the connections closed so that their buffers do not count.
func (b *bench) memory(s side, response *testpb.Response, perCaller int) float64 {
	r := b.onRedis(s)
	before := b.redisInfo("used_memory")
	call := (&service{response: response}).direct(r.replica())
	res := r.drive(usualCallers, times(perCaller), func(ctx context.Context, who, i int) error { return call(ctx, i*usualCallers+who) })
	r.close()
	time.Sleep(b.span) // for Redis to finish growing its tables
	return (b.redisInfo("used_memory") - before) / float64(res.calls)
}

// duplicates starts a call that takes work on first, then n duplicates of it on
// second, and returns how long after the first call the last of them returned.
func duplicates(first, second grpc.UnaryServerInterceptor, key, n int, work time.Duration) time.Duration {
	s := &service{response: usualResponse, work: work}
	run, duplicate := s.direct(first), s.direct(second)
	var replied time.Time
	failed := make(chan error, 1)
	go func() {
		err := run(background, key)
		replied = time.Now()
		failed <- err
	}()
	for s.runs.Load() == 0 && len(failed) == 0 {
		time.Sleep(50 * time.Microsecond)
	}
	drive(n, times(1), func(ctx context.Context, _, _ int) error { return duplicate(ctx, key) })
	answered := time.Now()
	check(<-failed)
	return answered.Sub(replied)
}

func (b *bench) waiterDelay() float64 {
	r := b.onRedis(library)
	defer r.close()
	first, second := r.replica(), r.replica()
	var delays []float64
	for key, start := 0, time.Now(); key == 0 || time.Since(start) < b.span; key++ {
		work := 10*time.Millisecond + rand.N(20*time.Millisecond)
		delays = append(delays, duplicates(first, second, key, 1, work).Seconds()*1e3)
	}
	return median(delays)
}

// counted counts the calls to a store.
type counted struct {
	store.Store
	calls atomic.Int64
}

func (c *counted) Get(ctx context.Context, id store.ID) (store.Record, error) {
	c.calls.Add(1)
	return c.Store.Get(ctx, id)
}

func (c *counted) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	c.calls.Add(1)
	return c.Store.Put(ctx, id, old, next)
}

func (b *bench) waiterTraffic(n int) float64 {
	r := b.onRedis(library)
	defer r.close()
	st := &counted{Store: must(redisstore.New(unused, r.client(b.redis().Addr)))}
	duplicates(r.replica(), r.guard(st), 0, n, 200*time.Millisecond)
	return float64(st.calls.Load())
}
