package tiered_test

import (
	"bytes"
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
	"github.com/idempotency/idempotency/store/tiered"
)

// mapCache never expires a value, as if every write had landed very late.
type mapCache struct {
	mu     sync.Mutex
	values map[store.ID][]byte
	calls  int
	hung   func(store.ID) bool
}

func (c *mapCache) use(ctx context.Context, id store.ID, fn func()) error {
	c.mu.Lock()
	c.calls++
	hung := c.hung != nil && c.hung(id)
	if !hung {
		fn()
	}
	c.mu.Unlock()
	if hung {
		<-ctx.Done()
		return ctx.Err()
	}
	return nil
}

func (c *mapCache) Get(ctx context.Context, id store.ID) (value []byte, err error) {
	err = c.use(ctx, id, func() { value = c.values[id] })
	return value, err
}

func (c *mapCache) Set(ctx context.Context, id store.ID, value []byte, _ time.Duration) error {
	return c.use(ctx, id, func() { c.values[id] = value })
}

func always(store.ID) bool { return true }

var (
	claim  = store.Record{State: store.Held, Version: store.Version{Owner: store.Token{1}, Rev: 1}, Lease: time.Minute, TTL: time.Hour}
	answer = store.Record{State: store.Done, TTL: time.Hour, Data: []byte("answer")}
)

// onFakeClock runs test where time passes only while everything waits, so that
// durations are exact.
func onFakeClock(t *testing.T, test func(*testing.T, *tiered.Store, *mapCache)) {
	synctest.Test(t, func(t *testing.T) {
		cache := &mapCache{values: map[store.ID][]byte{}}
		test(t, tiered.New(cache, memstore.New()), cache)
		time.Sleep(time.Second) // Calls that nobody waits for reach their timeout.
	})
}

func put(ctx context.Context, t *testing.T, st store.Store, id store.ID, old store.Version, next, want store.Record) {
	t.Helper()
	if got, err := st.Put(ctx, id, old, next); err != nil || !got.Is(want) {
		t.Fatalf("got %+v, %v, want %+v", got, err, want)
	}
}

// putAndFill is put, and waits for the cache to be filled.
func putAndFill(t *testing.T, st *tiered.Store, id store.ID, old store.Version, next, want store.Record) {
	t.Helper()
	put(t.Context(), t, st, id, old, next, want)
	st.Flush()
}

// timeClaim returns how long a claim of the numbered key took.
func timeClaim(ctx context.Context, t *testing.T, st store.Store, n int) time.Duration {
	t.Helper()
	start := time.Now()
	put(ctx, t, st, store.ID{byte(n)}, store.Version{}, claim, claim)
	return time.Since(start)
}

func expectBreaker(t *testing.T, st *tiered.Store, want string) {
	t.Helper()
	synctest.Wait()
	if got := st.Breaker().String(); got != want {
		t.Fatalf("the breaker is %s, want %s", got, want)
	}
}

func TestOnlyWhatThePrimaryCallsDoneIsCached(t *testing.T) {
	onFakeClock(t, func(t *testing.T, st *tiered.Store, cache *mapCache) {
		id := store.ID{}
		putAndFill(t, st, id, store.Version{}, claim, claim)
		putAndFill(t, st, id, store.Version{Rev: 99}, answer, claim)
		if len(cache.values) != 0 {
			t.Fatal("a claim or a refused answer was cached")
		}
		putAndFill(t, st, id, claim.Version, answer, answer)
		put(t.Context(), t, tiered.New(cache, memstore.New()), id, store.Version{}, claim, answer)
	})
}

func TestCachedAnswerEndsWithItsRecord(t *testing.T) {
	onFakeClock(t, func(t *testing.T, st *tiered.Store, cache *mapCache) {
		id := store.ID{}
		putAndFill(t, st, id, store.Version{}, answer, answer)
		time.Sleep(answer.TTL / 2)
		clear(cache.values)
		putAndFill(t, st, id, store.Version{}, claim, answer)
		if len(cache.values) != 1 {
			t.Fatal("a replay did not refill the cache")
		}
		time.Sleep(answer.TTL / 2)
		putAndFill(t, st, id, store.Version{}, claim, claim)
	})
}

func TestCallersWaitForTheCacheOnlyWhenFillsPileUp(t *testing.T) {
	onFakeClock(t, func(t *testing.T, st *tiered.Store, cache *mapCache) {
		cache.hung = always
		large := store.Record{State: store.Done, TTL: time.Hour, Data: make([]byte, 6<<20)}
		start := time.Now()
		for n, want := range []time.Duration{0, 0, 100 * time.Millisecond, 100 * time.Millisecond} {
			synctest.Wait() // for writes that ended at the same instant as the last one
			put(t.Context(), t, st, store.ID{byte(n)}, store.Version{}, large, large)
			if waited := time.Since(start); waited != want {
				t.Fatalf("%d answers took %v, want %v", n+1, waited, want)
			}
		}
		st.Flush()
		if time.Since(start) != 200*time.Millisecond {
			t.Errorf("Flush returned after %v, and not with the last write", time.Since(start))
		}
	})
}

func TestDamagedValueIsAMiss(t *testing.T) {
	onFakeClock(t, func(t *testing.T, st *tiered.Store, cache *mapCache) {
		id, other := store.ID{1}, store.ID{2}
		putAndFill(t, st, id, store.Version{}, answer, answer)
		good := cache.values[id]
		expectMiss := func(id store.ID, value []byte) {
			cache.values[id] = value
			put(t.Context(), t, tiered.New(cache, memstore.New()), id, store.Version{}, claim, claim)
		}
		expectMiss(other, good)
		for i := range good {
			flipped := bytes.Clone(good)
			flipped[i] ^= 1
			expectMiss(id, flipped)
			expectMiss(id, good[:i])
		}
	})
}

// bypassLog keeps the cause of each bypass that a Put reports.
type bypassLog struct {
	*tiered.Store
	causes []error
}

func (l *bypassLog) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	rec, err := l.Store.Put(ctx, id, old, next)
	for _, n := range rec.Notices {
		if n.Kind == store.CacheBypassed {
			l.causes = append(l.causes, n.Err)
		}
	}
	return rec, err
}

func TestBreakerOpensAndClosesByItself(t *testing.T) {
	onFakeClock(t, func(t *testing.T, tiers *tiered.Store, cache *mapCache) {
		ctx, st := t.Context(), &bypassLog{Store: tiers}
		cache.hung = always
		for n := range 5 {
			if d := timeClaim(ctx, t, st, n); d != 100*time.Millisecond {
				t.Fatalf("waited %v for a hung cache", d)
			}
		}
		expectBreaker(t, tiers, "open")
		if d := timeClaim(ctx, t, st, 5); d != 0 || cache.calls != 5 {
			t.Fatalf("with the breaker open: waited %v, %d cache calls", d, cache.calls)
		}
		if len(st.causes) != 6 || !errors.Is(st.causes[0], context.DeadlineExceeded) {
			t.Errorf("bypasses reported: %v", st.causes)
		}

		time.Sleep(1001 * time.Millisecond)
		expectBreaker(t, tiers, "half-open")
		if d := timeClaim(ctx, t, st, 6); d != 0 {
			t.Fatalf("waited %v for the test of the cache", d)
		}
		time.Sleep(100 * time.Millisecond)
		expectBreaker(t, tiers, "open")

		cache.hung = nil
		time.Sleep(1001 * time.Millisecond)
		timeClaim(ctx, t, st, 7)
		expectBreaker(t, tiers, "closed")
	})
}

func TestBreakerOpensWhenOneShardHangs(t *testing.T) {
	onFakeClock(t, func(t *testing.T, st *tiered.Store, cache *mapCache) {
		cache.hung = func(id store.ID) bool { return id[0]%3 == 0 }
		for n := range 60 {
			timeClaim(t.Context(), t, st, n)
		}
		expectBreaker(t, st, "open")
	})
}

func TestCancellationCountsNeitherWay(t *testing.T) {
	onFakeClock(t, func(t *testing.T, st *tiered.Store, cache *mapCache) {
		cache.hung = always
		for n := range 4 {
			timeClaim(t.Context(), t, st, n)
		}
		for range 30 {
			ctx, cancel := context.WithCancel(t.Context())
			time.AfterFunc(time.Millisecond, cancel)
			if _, err := st.Get(ctx, store.ID{}); !errors.Is(err, context.Canceled) {
				t.Fatalf("got %v, want the cancellation", err)
			}
		}
		expectBreaker(t, st, "closed")
		timeClaim(t.Context(), t, st, 4)
		expectBreaker(t, st, "open")
	})
}

func TestHungCacheLeavesAShortDeadlineToThePrimary(t *testing.T) {
	onFakeClock(t, func(t *testing.T, st *tiered.Store, cache *mapCache) {
		cache.hung = always
		for n := range 5 {
			ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
			if d := timeClaim(ctx, t, st, n); d != 5*time.Millisecond {
				t.Errorf("waited %v of 20ms", d)
			}
			cancel()
		}
		// The cache is judged only when its own time is up.
		expectBreaker(t, st, "closed")
		time.Sleep(100 * time.Millisecond)
		expectBreaker(t, st, "open")
	})
}
