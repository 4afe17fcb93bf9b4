package redisstore_test

import (
	"context"
	"log/slog"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
	"github.com/idempotency/idempotency/store/tiered"
)

// consumer is a guard on the model, which counts its runs.
type consumer struct {
	*idempotency.Guard
	server *server
	runs   atomic.Int64
}

func newConsumer(f *fleet, wrap func(store.Store) store.Store) *consumer {
	s := f.join()
	guard, err := idempotency.New(wrap(s.store), idempotency.SharedScope, idempotency.WithLogger(slog.New(slog.DiscardHandler)))
	must(f.t, err)
	f.t.Cleanup(func() { _ = guard.Close(context.Background()) })
	return &consumer{Guard: guard, server: s}
}

func bare(s store.Store) store.Store { return s }

// wrapped hides any method of s that a [store.Store] lacks.
func wrapped(s store.Store) store.Store { return tiered.Move(s, memstore.New()) }

func (c *consumer) do(key int, firstSent time.Time) error {
	op := idempotency.Operation{Scope: "queue", Name: "ship", Key: strconv.Itoa(key), FirstSent: firstSent}
	_, err := idempotency.Do(context.Background(), c.Guard, op, func(context.Context) (int64, error) { return c.runs.Add(1), nil })
	return err
}

func (c *consumer) shutDown(f *fleet) {
	must(f.t, c.Close(context.Background()))
	f.kill(c.server)
}

func TestDatedOperationsAfterADeployAndACrash(t *testing.T) {
	onModel(t, "of a stock Redis", func(t *testing.T, f *fleet) {
		old := newConsumer(f, bare)
		snapshot, published := f.redis.snapshot(), time.Now()
		for key := range 500 {
			must(t, old.do(key, published))
		}
		current := newConsumer(f, bare)
		old.shutDown(f)
		f.redis.restart(snapshot)
		for key := range 500 {
			if err := current.do(key, published); idempotency.Reason(err) != idempotency.ReasonOutcomeUnknown {
				t.Fatalf("a redelivery gave %v", err)
			}
		}
		must(t, current.do(500, time.Now()))
		if runs := current.runs.Load(); runs != 1 {
			t.Errorf("the new server ran %d operations, want only the new one", runs)
		}
	})
}

func TestGuardReachesItsStoreThroughAWrapper(t *testing.T) {
	for name, wrap := range map[string]func(store.Store) store.Store{"bare": bare, "wrapped": wrapped} {
		onModel(t, name+", a restart with AOF after a server has left refuses nothing", func(t *testing.T, f *fleet) {
			stays, leaves := newConsumer(f, wrap), newConsumer(f, bare)
			if name == "wrapped" {
				stays, leaves = leaves, stays // Move gives its old store only half of a call's time.
			}
			leaves.shutDown(f)
			time.Sleep(2 * time.Second)
			f.redis.restart(f.redis.snapshot())
			concurrently(700, func(key int) {
				time.Sleep(time.Duration(key) * 5 * time.Millisecond)
				if err := stays.do(key, time.Time{}); err != nil {
					t.Error(err)
				}
			})
			if runs := stays.runs.Load(); runs != 700 {
				t.Errorf("%d of 700 calls ran", runs)
			}
		})
		onModel(t, name+", Ready fails while a dead server is waited for", func(t *testing.T, f *fleet) {
			c := newConsumer(f, wrap)
			f.kill(f.join())
			f.redis.load(dataset{})
			for _, step := range []struct {
				after time.Duration
				ready bool
			}{{time.Second, true}, {2 * time.Second, false}, {8 * time.Second, true}} {
				time.Sleep(step.after)
				if err := c.Ready(t.Context()); (err == nil) != step.ready {
					t.Errorf("after a further %v, Ready gave %v", step.after, err)
				}
			}
		})
	}
}
