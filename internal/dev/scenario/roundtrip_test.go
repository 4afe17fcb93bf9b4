package scenario_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
)

// distant is a memstore whose writes share round trips, each of which takes tripTime.
type distant struct {
	store.Store
	puts *batch.Batcher[func()]

	mu    sync.Mutex
	trips int
}

const tripTime = 10 * time.Millisecond

func newDistant() *distant {
	d := &distant{Store: memstore.New()}
	d.puts = batch.New(batch.Config[func()]{InFlight: 8, Prompt: true, Send: func(_ context.Context, puts []*func()) {
		d.mu.Lock()
		d.trips++
		d.mu.Unlock()
		for _, put := range puts {
			(*put)()
		}
		time.Sleep(tripTime)
	}})
	return d
}

func (d *distant) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (rec store.Record, err error) {
	put := func() { rec, err = d.Store.Put(ctx, id, old, next) }
	rig.Must(0, d.puts.Do(ctx, &put, 0, next.Hold))
	return rec, err
}

func (d *distant) takeTrips() (trips int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	trips, d.trips = d.trips, 0
	return trips
}

func orderWithKey(key string) idempotency.Operation {
	return idempotency.Operation{Scope: "orders", Name: "order", Key: key}
}

// A step with no option costs one round trip, and one that may be run again two. No write
// waits for a companion that is not coming.
func TestGeneratedCallsMakeOneRoundTripForEachStep(t *testing.T) {
	for seed := range uint64(200) {
		synctest.Test(t, func(t *testing.T) {
			random, st := rand.New(rand.NewPCG(seed, 0)), newDistant()
			g := rig.NewGuard(st)
			defer func() { rig.WantEqual(t, "Close", g.Close(t.Context()), nil) }()
			steps, newNames := random.IntN(6), random.IntN(2) == 0
			for call := range 4 { // by when the same names are predicted
				want, runs, start := steps+2, 0, time.Now()
				_, err := idempotency.Do(t.Context(), g, orderWithKey(strconv.Itoa(call)), func(ctx context.Context) (int, error) {
					for i := range steps {
						name, opts := strconv.Itoa(i), []idempotency.Option{}
						if newNames {
							name += "-" + strconv.Itoa(call)
						}
						if random.IntN(3) == 0 {
							opts, want = append(opts, idempotency.WithRerun()), want+1
						}
						if random.IntN(3) == 0 {
							opts = append(opts, idempotency.WithUndo(func(context.Context, int) error { return nil }))
						}
						if _, err := idempotency.Step(ctx, name, func(context.Context) (int, error) { runs++; return i, nil }, opts...); err != nil {
							return 0, err
						}
					}
					return 0, nil
				})
				rig.WantEqual(t, fmt.Sprint("seed ", seed, ": error, runs, round trips and time"),
					[]any{err, runs, st.takeTrips(), time.Since(start)}, []any{nil, steps, want, time.Duration(want) * tripTime})
			}
		})
	}
}

func TestStepThatIsFollowedBySlowWorkIsSavedPromptly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		st := newDistant()
		g, other := rig.NewGuard(st), rig.NewGuard(st)
		var effects rig.Effects
		rig.Must(idempotency.Do(t.Context(), g, orderWithKey("k"), func(ctx context.Context) (string, error) {
			rig.Must(effects.Step(ctx, "charge", nil))
			time.Sleep(2 * time.Millisecond)
			synctest.Wait()
			rig.WantEqual(t, "the steps", rig.StepStates(rig.Must(other.Inspect(ctx, "orders", "order", "k"))), []string{"charge done"})
			return effects.Step(ctx, "ship", nil)
		}))
		effects.Want(t, "charge", "ship")
	})
}

func TestAnswerWaitsForAnotherWriteOnlyOnABusyServer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		st, runs := newDistant(), new(atomic.Int64)
		g, other := rig.NewGuard(st), rig.NewGuard(st)
		defer func() { rig.WantEqual(t, "Close", g.Close(t.Context()), nil) }()
		charge := func(key string, work time.Duration) error {
			_, err := rig.CallDirectly(t.Context(), g, key, rig.UsualRequest(), func(context.Context, any) (any, error) {
				runs.Add(1)
				time.Sleep(work)
				return rig.ReceiptOf(key), nil
			})
			return err
		}
		wantState := func(key string, want idempotency.State) {
			t.Helper()
			synctest.Wait()
			rig.WantEqual(t, key, rig.Must(other.Inspect(t.Context(), "shared", rig.ChargeMethod, key)).State, want)
		}
		rig.Must(0, charge("alone", 0))
		wantState("alone", idempotency.StateDone)

		slow := rig.InBackground(func() error { return charge("slow", time.Second) })
		time.Sleep(2 * tripTime)
		rig.Must(0, charge("first", 0))
		wantState("first", idempotency.StateRunning)
		st.takeTrips()
		rig.Must(0, charge("last", 0))
		rig.WantEqual(t, "round trips for an answer and the next claim", st.takeTrips(), 1)
		wantState("first", idempotency.StateDone)
		time.Sleep(2 * time.Millisecond)
		wantState("last", idempotency.StateDone)
		rig.WantEqual(t, "the slow call's error, and the runs", []any{<-slow, runs.Load()}, []any{nil, int64(4)})
	})
}

func TestConcurrentStepsShareTheirIndexEntries(t *testing.T) {
	const steps = 200
	st := newDistant()
	g := rig.NewGuard(st, rig.SlowStore)
	var effects rig.Effects
	rig.Must(idempotency.Do(t.Context(), g, orderWithKey("k"), func(ctx context.Context) (int, error) {
		var group errgroup.Group
		for i := range steps {
			group.Go(func() error {
				_, err := effects.Step(ctx, strconv.Itoa(i), nil)
				return err
			})
		}
		return 0, group.Wait()
	}))
	records := rig.Must(st.Scan(t.Context(), store.Query{Limit: 10 * steps})).Entries
	if entries := len(records) - steps - 1; entries < 1 || entries > steps/2 {
		t.Errorf("the index has %d entries", entries)
	}
	rig.WantEqual(t, "runs", len(effects.All()), steps)
	rig.WantEqual(t, "listed steps", len(rig.Must(g.Inspect(t.Context(), "orders", "order", "k")).Steps), steps)
}

// A heartbeat or a busy machine can add to a call's count, so the test looks for one call that has the least.
func TestCallOfThreeNewStepsMakesFiveWrites(t *testing.T) {
	test := func(t *testing.T, st store.Store, count func() int) {
		r := rig.NewService(t, st)
		server, calls := r.Replica(rig.SlowStore, idempotency.WithRerun()), 0
		var effects rig.Effects
		rig.Eventually(t, "a call makes five writes", func() bool {
			calls++
			key := strconv.Itoa(calls)
			r.Script(effects.Steps("a"+key, "b"+key, "c"+key))
			before := count()
			rig.WantEqual(t, "the error", server.Charge(key).Err, nil)
			return count()-before == 5
		})
		rig.WantEqual(t, "runs of steps", len(effects.All()), 3*calls)
	}
	t.Run("Redis", func(t *testing.T) {
		proxy := servertest.Proxy(t, servertest.Redis(t).Addr)
		st, _ := openRedis(t, redis.UniversalOptions{Addrs: []string{proxy.Addr}})
		test(t, st, proxy.Writes)
	})
	t.Run("PostgreSQL", func(t *testing.T) {
		st, pool := openPostgresWithPool(t)
		test(t, st, func() (commits int) {
			rig.Must(0, pool.QueryRow(t.Context(), "SELECT txid_snapshot_xmax(txid_current_snapshot())").Scan(&commits))
			return commits
		})
	})
}

func TestResumableCallDoesNotRunIfItCannotBeIndexed(t *testing.T) {
	st, rdb := openRedis(t, redis.UniversalOptions{Addrs: []string{servertest.Redis(t).Addr}})
	r := rig.NewService(t, st)
	resume := func(ctx context.Context, _ string, _ *testpb.Request) (*testpb.Response, error) { return r.Handle(ctx) }
	server := r.Replica(encrypted, rig.SlowStore, rig.WaitLong, idempotency.ForMethod(rig.ChargeMethod, idempotency.WithResume(resume)))
	rig.Must(rdb.Set(t.Context(), "idem:index:claims", "not a sorted set", 0).Result())
	rig.WantEqual(t, "the reason", idempotency.Reason(server.Charge("k").Err), idempotency.ReasonStoreUnavailable)
	r.WantRuns(0)
	rig.Must(rdb.Del(t.Context(), "idem:index:claims").Result())
	rig.WantEqual(t, "the retry's error", server.Charge("k").Err, nil)
	r.WantRuns(1)
}
