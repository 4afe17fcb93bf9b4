package scenario_test

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/internal/skip"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
	"github.com/idempotency/idempotency/store/pgstore"
	"github.com/idempotency/idempotency/store/redisstore"
	"github.com/idempotency/idempotency/store/tiered"
)

func openRedis(t *testing.T, opts redis.UniversalOptions) (store.Store, redis.UniversalClient) {
	rdb := redis.NewUniversalClient(&opts)
	t.Cleanup(func() { _ = rdb.Close() })
	return rig.Must(redisstore.New(skip.With(t.Context(), skip.Pause), rdb)), rdb
}

func openPostgres(t *testing.T) store.Store {
	st, _ := openPostgresWithPool(t)
	return st
}

func openPostgresWithPool(t *testing.T) (store.Store, *pgxpool.Pool) {
	pool := rig.Must(pgxpool.New(t.Context(), servertest.Postgres(t, "fsync=off").URL))
	t.Cleanup(pool.Close)
	rig.Must(0, pgstore.Migrate(t.Context(), pool))
	st := rig.Must(pgstore.New(t.Context(), pool))
	t.Cleanup(st.Close)
	return st, pool
}

// abandonOrders leaves orders half done, calls meanwhile, and checks that each then ends. The
// odd ones cannot ship, and are refunded.
func abandonOrders(t *testing.T, st store.Store, meanwhile func()) {
	const orders = 20
	var effects rig.List[string]
	var up atomic.Bool
	checkout := func(ctx context.Context, _ string, order int) (int, error) {
		note := func(what string) { effects.Add(fmt.Sprint(what, order)) }
		charge, err := idempotency.Step(ctx, "charge", func(context.Context) (int, error) { note("charge"); return order, nil },
			// After a loss, an undo that has no record may have run on a server that has died.
			idempotency.WithUndo(func(context.Context, int) error { note("refund"); return nil }, idempotency.WithRerun()))
		switch {
		case err != nil:
			return 0, err
		case !up.Load():
			return 0, rig.ErrStoreCut
		case order%2 == 1:
			return 0, rig.ErrDeclined
		}
		note("ship")
		return charge, nil
	}
	g := rig.NewGuard(st, encrypted, rig.SlowStore, idempotency.WithLease(time.Second), idempotency.ForMethod(ship.Name, idempotency.WithResume(checkout)))
	defer func() { rig.WantEqual(t, "Close", g.Close(t.Context()), nil) }()

	var want []string
	for order := range orders {
		op := idempotency.Operation{Scope: "orders", Name: ship.Name, Key: strconv.Itoa(order), Request: order}
		_, err := idempotency.Do(t.Context(), g, op, func(ctx context.Context) (int, error) { return checkout(ctx, "", order) })
		rig.WantEqual(t, "the reason", idempotency.Reason(err), idempotency.ReasonOutcomeUnknown)
		want = append(want, fmt.Sprint("charge", order), fmt.Sprint([]string{"ship", "refund"}[order%2], order))
	}
	meanwhile()
	up.Store(true)
	for order := range orders {
		rig.Eventually(t, "the order has its answer", func() bool {
			e, err := g.Inspect(t.Context(), "orders", ship.Name, strconv.Itoa(order))
			return err == nil && e.State == idempotency.StateDone
		})
	}
	rig.WantEqual(t, "the effects", slices.Sorted(slices.Values(effects.All())), slices.Sorted(slices.Values(want)))
}

func TestAbandonedOrdersEndOnEveryStore(t *testing.T) {
	servertest.Slow(t, "waits for real leases")
	plain := func(t *testing.T) (store.Store, redis.UniversalClient) {
		return openRedis(t, redis.UniversalOptions{Addrs: []string{servertest.Redis(t).Addr}})
	}
	nothing := func() {}
	for name, test := range map[string]func(*testing.T){
		"memstore":   func(t *testing.T) { abandonOrders(t, memstore.New(), nothing) },
		"PostgreSQL": func(t *testing.T) { abandonOrders(t, openPostgres(t), nothing) },
		"Redis, which is never scanned and keeps no index": func(t *testing.T) {
			st, rdb := plain(t)
			rig.Must(rdb.ConfigResetStat(t.Context()).Result()) // New has looked for an earlier release's records.
			abandonOrders(t, st, nothing)
			rig.WantNoText(t, rdb.Info(t.Context(), "commandstats").Val(), "cmdstat_scan")
			rig.Eventually(t, "the index is empty", func() bool { return rdb.ZCard(t.Context(), "idem:index:claims").Val() == 0 })
		},
		"Redis that loses its index": func(t *testing.T) {
			st, rdb := plain(t)
			abandonOrders(t, st, func() { rig.Must(rdb.Del(t.Context(), "idem:index:claims").Result()) })
		},
		"Sentinel": func(t *testing.T) {
			set := servertest.Sentinel(t, 1)
			st, _ := openRedis(t, redis.UniversalOptions{MasterName: servers.MasterName, Addrs: set.Addrs})
			abandonOrders(t, st, nothing)
		},
		"Cluster": func(t *testing.T) {
			st, _ := openRedis(t, redis.UniversalOptions{Addrs: servertest.Cluster(t, 0).Addrs})
			abandonOrders(t, st, nothing)
		},
		"tiered": func(t *testing.T) {
			_, rdb := plain(t)
			abandonOrders(t, tiered.New(redisstore.NewCache(rdb), openPostgres(t)), nothing)
		},
		"a move, whose markers keep no request": func(t *testing.T) {
			from, _ := plain(t)
			abandonOrders(t, tiered.Move(from, openPostgres(t)), nothing)
			for e, err := range rig.NewGuard(lapsedMarkers{from}).UnknownKeys(t.Context()) {
				rig.WantEqual(t, "a marker has the request", rig.Must(e.Resumable, err), false)
			}
		},
		"Redis that is flushed": func(t *testing.T) {
			st, rdb := plain(t)
			time.Sleep(2 * time.Second) // An order that is as old as its server may have been another's.
			abandonOrders(t, st, func() { rig.Must(rdb.FlushAll(t.Context()).Result()) })
		},
	} {
		t.Run(name, test)
	}
}

// lapsedMarkers lists every claim as unknown.
type lapsedMarkers struct{ store.Store }

func (s lapsedMarkers) Scan(ctx context.Context, q store.Query) (store.Page, error) {
	page, err := s.Store.Scan(ctx, q)
	for i := range page.Entries {
		page.Entries[i].Lease = 0
	}
	return page, err
}
