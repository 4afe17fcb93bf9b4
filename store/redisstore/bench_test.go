package redisstore_test

import (
	"runtime"
	"strconv"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/redisstore"
)

func liveHeap() int {
	var m runtime.MemStats
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&m)
	return int(m.HeapAlloc)
}

// BenchmarkPutBack makes first calls as fast as it can, flushes Redis, and times
// the wait of the next new key. Run it with -benchtime 1x.
func BenchmarkPutBack(b *testing.B) {
	for _, calls := range []int{10_000, 100_000, 2_000_000} {
		b.Run(strconv.Itoa(calls), func(b *testing.B) {
			r := servertest.Redis(b)
			rdb := redis.NewClient(&redis.Options{Addr: r.Addr})
			defer rdb.Close()
			s, err := redisstore.New(b.Context(), rdb, quiet)
			if err != nil {
				b.Fatal(err)
			}
			put := func(id store.ID, old store.Version, next store.Record) {
				if _, err := s.Put(b.Context(), id, old, next); err != nil {
					b.Error(err)
				}
			}
			before, start := liveHeap(), time.Now()
			concurrently(100, func(int) {
				for range calls / 100 {
					id, claim := random(), newClaim()
					put(id, none, claim)
					put(id, claim.Version, newAnswer(250))
				}
			})
			rate, heap := float64(calls)/time.Since(start).Seconds(), liveHeap()-before
			for b.Loop() {
				b.StopTimer()
				r.Do("FLUSHALL")
				b.StartTimer()
				put(random(), none, newClaim())
			}
			keys, _ := r.Do("DBSIZE").Int()
			b.ReportMetric(rate, "calls/s")
			b.ReportMetric(float64(heap)/(1<<20), "MiB")
			b.ReportMetric(float64(keys), "keys-back")
		})
	}
}

// BenchmarkIdle measures what stores that take no calls cost Redis, and then how long a
// new key waits after a flush. Run it with -benchtime 1x.
func BenchmarkIdle(b *testing.B) {
	const span = 10 * time.Second
	for _, n := range []int{1, 50, 500} {
		b.Run(strconv.Itoa(n), func(b *testing.B) {
			r, stores := servertest.Redis(b), make([]*redisstore.Store, n)
			for first := 0; first < n; first += 50 {
				concurrently(min(n, 50), func(i int) {
					rdb := redis.NewClient(&redis.Options{Addr: r.Addr})
					b.Cleanup(func() { _ = rdb.Close() })
					s, err := redisstore.New(b.Context(), rdb, quiet)
					if err != nil {
						b.Error(err)
					}
					stores[first+i] = s
				})
			}
			time.Sleep(time.Second)
			r.Do("CONFIG", "RESETSTAT")
			time.Sleep(span)
			perStore := func(field string) float64 {
				text, _ := r.Info(field)
				total, _ := strconv.ParseFloat(text, 64)
				return total / span.Seconds() / float64(n)
			}
			sent, commands := perStore("total_net_output_bytes"), perStore("total_commands_processed")
			for b.Loop() {
				r.Do("FLUSHALL")
				if _, err := stores[0].Put(b.Context(), random(), none, newClaim()); err != nil {
					b.Error(err)
				}
			}
			b.ReportMetric(commands, "commands/s/store")
			b.ReportMetric(sent, "B/s/store")
			runtime.KeepAlive(stores)
		})
	}
}
