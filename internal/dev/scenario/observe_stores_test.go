package scenario_test

import (
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
	"github.com/idempotency/idempotency/store/pgstore"
	"github.com/idempotency/idempotency/store/tiered"
)

func TestObserversCountEachDuplicateOnce(t *testing.T) {
	for name, open := range map[string]func(*testing.T) store.Store{
		"one cell": func(*testing.T) store.Store { return oneCell{memstore.New()} },
		"Redis":    func(t *testing.T) store.Store { return rig.OnRedis(t).Store },
		"a move":   func(t *testing.T) store.Store { return tiered.Move(rig.OnRedis(t).Store, memstore.New()) },
		"PostgreSQL": func(t *testing.T) store.Store {
			servertest.Slow(t, "it starts a PostgreSQL of its own")
			pool := rig.Must(pgxpool.New(t.Context(), servertest.Database(t, servertest.Postgres(t))))
			t.Cleanup(pool.Close)
			servertest.Check(t, pgstore.Migrate(t.Context(), pool))
			st := rig.Must(pgstore.New(t.Context(), pool))
			t.Cleanup(st.Close)
			return st
		},
	} {
		t.Run(name, func(t *testing.T) {
			const keys, copies = 16, 6
			r := rig.NewService(t, open(t))
			a, b := r.Pair(observeOnly, rig.SlowStore, rig.WaitLong)
			servers := []*rig.Replica{a, b}
			rig.Concurrently(keys*copies, func(i int) rig.Result { return servers[i%2].Charge(fmt.Sprint("k", i/copies)) })()
			r.WantRuns(keys * copies)

			got := map[idempotency.Decision]int{}
			for _, p := range servers {
				servertest.Check(t, p.Guard.Close(t.Context()))
				rig.WantEqual(t, "stats", p.Guard.Stats(), idempotency.Stats{})
				for _, e := range p.Events.All() {
					got[e.Decision]++
				}
			}
			rig.WantEqual(t, "decisions", got, map[idempotency.Decision]int{idempotency.Executed: keys, idempotency.Replayed: keys * (copies - 1)})

			enforcing := r.Replica(rig.SlowStore)
			for e, err := range enforcing.Guard.UnknownKeys(t.Context()) {
				t.Errorf("listed: %+v, %v", e, err)
			}
			enforcing.Inspect("k0", idempotency.StateAbsent)
		})
	}
}
