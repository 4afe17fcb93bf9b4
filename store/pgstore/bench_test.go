package pgstore_test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/pgstore"
)

// firstCall is the store's share of a call: one claim and one answer.
func firstCall(ctx context.Context, st store.Store) error {
	id, claim := store.ID(random()), held()
	if _, err := st.Put(ctx, id, store.Version{}, claim); err != nil {
		return err
	}
	_, err := st.Put(ctx, id, claim.Version, store.Record{State: store.Done, TTL: time.Hour, Data: make([]byte, 200)})
	return err
}

func BenchmarkFirstCall(b *testing.B) {
	st := open(b, connect(b, servertest.Postgres(b).URL))
	for _, callers := range []int{1, 64} {
		b.Run(fmt.Sprint("callers=", callers), func(b *testing.B) {
			var calls atomic.Int64
			var wg sync.WaitGroup
			for range callers {
				wg.Go(func() {
					for calls.Add(1) <= int64(b.N) {
						if err := firstCall(b.Context(), st); err != nil {
							b.Error(err)
							return
						}
					}
				})
			}
			wg.Wait()
		})
	}
}

// BenchmarkTableSize keeps one store, and so its cached plans, while the table
// grows, and ends by making calls while all those rows are swept.
func BenchmarkTableSize(b *testing.B) {
	pool := connect(b, servertest.Postgres(b, "max_wal_size=4GB").URL)
	st := open(b, pool, pgstore.WithSweepInterval(0))
	for _, rows := range []int{1000, 1_000_000} {
		fillExpired(b, pool, rows)
		execSQL(b, pool, "CHECKPOINT")
		b.Run(fmt.Sprint("call/rows=", rows), func(b *testing.B) { timeCalls(b, st, b.Loop) })
		b.Run(fmt.Sprint("scan-held/rows=", rows), func(b *testing.B) {
			for b.Loop() {
				_, err := st.Scan(b.Context(), store.Query{Limit: 100, HeldOnly: true})
				check(b, err)
			}
		})
	}
	b.Run("call/sweeping", func(b *testing.B) {
		for b.Loop() {
			b.StopTimer()
			fillExpired(b, pool, 1_000_000)
			execSQL(b, pool, "CHECKPOINT")
			b.StartTimer()
			var swept atomic.Bool
			go func() {
				defer swept.Store(true)
				if _, err := st.Sweep(b.Context()); err != nil {
					b.Error(err)
				}
			}()
			timeCalls(b, st, func() bool { return !swept.Load() })
		}
	})
}

func timeCalls(b *testing.B, st store.Store, more func() bool) {
	var times []time.Duration
	for more() {
		start := time.Now()
		check(b, firstCall(b.Context(), st))
		times = append(times, time.Since(start))
	}
	slices.Sort(times)
	for unit, percent := range map[string]int{"p50-µs": 50, "p99-µs": 99, "max-µs": 100} {
		b.ReportMetric(float64(times[(len(times)-1)*percent/100].Microseconds()), unit)
	}
}

// fillExpired adds expired answers until the table has that many.
func fillExpired(t testing.TB, pool *pgxpool.Pool, rows int) {
	t.Helper()
	execSQL(t, pool, `
		INSERT INTO idempotency_records (id, expires_at, state, data)
		SELECT gen_random_uuid(), now() - interval '1 day' + i / 10 * interval '1 ms', 3, repeat('x', 200)::bytea
		FROM generate_series(1, $1 - (SELECT count(*) FROM idempotency_records WHERE expires_at < now())) i`, rows)
}
