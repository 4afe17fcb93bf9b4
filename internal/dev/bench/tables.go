package main

import (
	"context"
	"io"
	"log/slog"
	"math/rand/v2"
	"strconv"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemotel"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

func (b *bench) redisRates() {
	local, away := load{on: onRedis}, load{on: onRedis, via: distant}
	b.rates("local, first calls", local, 1, 8, 64, 1024)
	b.rates("local, replays", local.replayed(), 64) // Transports has 1 and 8.
	b.rates("1 ms away, first calls", away, 1, 8, 64, 1024)
	b.rates("1 ms away, replays", away.replayed(), 1, 8, 64)
	b.writes("a first call", local)
	b.tripsWaited("a first call", local)
	b.count(row{"memory per record", "bytes"}, func(s side) float64 { return b.memory(s, usualResponse, 1500) })
	b.count(row{"memory per record, 16 KiB of text", "bytes"}, func(s side) float64 { return b.memory(s, textResponse(16<<10), 50) })
	b.count(row{"from the reply to a waiter on another replica", "ms"}, b.waiterDelay)
}

// memory is what Redis's own count grows by for each record, key and tables
// included, with the connections closed so that their buffers do not count.
func (b *bench) memory(s side, response *testpb.Response, perCaller int) float64 {
	r := b.rig(onRedis, nil)
	defer r.close()
	used := func() float64 {
		time.Sleep(b.span) // for Redis to finish resizing its tables
		return must(strconv.ParseFloat(must(b.redis.Info("used_memory")), 64))
	}
	before := used()
	r.prepare(load{callers: 64, response: response}, s, 0).run(times(perCaller - 1))
	r.close()
	return (used() - before) / float64(r.keys.Load())
}

// waiterDelay is how long after a call its duplicate is answered. The baseline refuses a duplicate.
func (b *bench) waiterDelay(s side) float64 {
	if s == baseline {
		return none
	}
	r, l, running := b.rig(onRedis, nil), load{request: usualRequest, response: usualResponse}, make(chan struct{}, 2)
	defer r.close()
	slow := func(ctx context.Context, req *testpb.Request) (*testpb.Response, error) {
		running <- struct{}{}
		time.Sleep(10*time.Millisecond + rand.N(20*time.Millisecond))
		return r.answer(usualResponse)(ctx, req)
	}
	replicas := []caller{l.through(r, r.interceptor(s), slow), l.through(r, r.interceptor(s), slow)}
	var delays []float64
	for start := time.Now(); time.Since(start) < 4*b.span; {
		var answered [2]time.Time
		key := r.newKey()
		r.drive(2, times(1), func(ctx context.Context, who, _ int) error {
			if who == 1 {
				select {
				case <-running:
				case <-time.After(time.Minute): // The first call has failed.
				}
			}
			defer func() { answered[who] = time.Now() }()
			return replicas[who](ctx, key)
		})
		delays = append(delays, micros(answered[1].Sub(answered[0]))/1e3)
	}
	expect("effects", int(r.effects.Load()), len(delays))
	return quantile(delays, 0.5)
}

func (b *bench) stores() {
	b.rates("PostgreSQL, first calls", load{on: onPostgres}, 1, 8, 64)
	b.rates("PostgreSQL, replays", load{on: onPostgres, replay: true}, 1, 64)
	b.writes("PostgreSQL, a first call", load{on: onPostgres})
	for _, on := range []backend{onTiered, onCluster} {
		b.rates(string(on)+", first calls", load{on: on}, 64)
		b.rates(string(on)+", replays", load{on: on, replay: true}, 64)
	}
	b.rates("memstore, first calls", load{on: inMemory}, 64)
}

func (b *bench) transports() {
	for _, t := range []struct {
		name  string
		serve transport
	}{{"gRPC", overGRPC}, {"stream", overStream}, {"Connect", overConnect}, {"net/http", overHTTP}, {"gateway", overGateway}} {
		l := load{on: onRedis, serve: t.serve}
		b.rates(t.name+", first calls", l, 64)
		b.rates(t.name+", replays", l.replayed(), 1, 8)
		l.response = binaryResponse(64 << 10)
		b.rates(t.name+", 64 KiB answers, first calls", l, 1, 64)
		b.rates(t.name+", 64 KiB answers, replays", l.replayed(), 8)
	}
}

func (b *bench) sizes() {
	b.rates("64 KiB requests, first calls", load{on: onRedis, request: flatRequest(64 << 10)}, 8)
	b.rates("requests of 100 nested items, first calls", load{on: onRedis, request: nestedRequest(100)}, 8)
	text := load{on: onRedis, response: textResponse(16 << 10)}
	b.rates("16 KiB text answers, first calls", text, 64)
	b.rates("16 KiB text answers, replays", text.replayed(), 64)
	b.rates("4 MiB answers, first calls", load{on: onRedis, response: binaryResponse(4 << 20)}, 4)
}

// features has as its baseline the library with the feature off, unless a row names another.
func (b *bench) features() {
	with := func(guard func(*rig) *idempotency.Guard, beside side) load {
		return load{on: onRedis, serve: func(r *rig, l load, s side) caller {
			if s == baseline {
				return overGRPC(r, l, beside)
			}
			return l.through(r, guard(r).UnaryServerInterceptor(), r.answer(l.response))
		}}
	}
	option := func(opt idempotency.Option) func(*rig) *idempotency.Guard {
		return func(r *rig) *idempotency.Guard { return r.guard(opt) }
	}
	b.rates("observing beside no guard", with(option(idempotency.WithObserveOnly()), unguarded), 1, 64)
	b.rates("metrics", with(func(r *rig) *idempotency.Guard {
		provider := sdkmetric.NewMeterProvider(sdkmetric.WithReader(sdkmetric.NewManualReader()))
		return r.keep(must(must(idemotel.New(idemotel.WithMeterProvider(provider))).NewGuard(r.store(), idempotency.SharedScope)))
	}, library), 64)
	b.rates("audit log as JSON", with(option(idempotency.WithAuditLog(slog.New(slog.NewJSONHandler(io.Discard, nil)))), library), 64)
	b.rates("encryption", with(option(idempotency.WithEncryption(noise(32))), library), 64)
	b.rates("RetryClientInterceptor beside a UUID and plain retries", load{on: onRedis, serve: func(r *rig, l load, s side) caller {
		if s == baseline {
			return l.keyedBy(r, r.interceptor(library), r.answer(l.response), addUUID, retry.UnaryClientInterceptor(retry.WithMax(5)))
		}
		return l.keyedBy(r, r.interceptor(library), r.answer(l.response), idempotency.RetryClientInterceptor())
	}}, 64)
}
