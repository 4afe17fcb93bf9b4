package tiered_test

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
	"github.com/idempotency/idempotency/store/storetest"
	"github.com/idempotency/idempotency/store/tiered"
)

func TestMoveConformance(t *testing.T) {
	t.Parallel()
	redis := servertest.Redis(t)
	st := tiered.Move(redisStore(t, redis.Addr), cached(t, redis.Addr, database(t)))
	storetest.Run(t, func(*testing.T) store.Store { return st })
}

// fleet has a replica from each step of a move. One Redis is both the old store
// and the new one's cache.
type fleet struct {
	old, moving, moved replica
	redis              *servers.Redis
}

func newFleet(t *testing.T, b *bank, opts ...idempotency.Option) fleet {
	t.Parallel()
	redis, url := servertest.Redis(t), database(t)
	opts = append(opts, idempotency.WithWait(0))
	return fleet{
		old:    b.serve(t, redisStore(t, redis.Addr), opts...),
		moving: b.serve(t, tiered.Move(redisStore(t, redis.Addr), cached(t, redis.Addr, url)), opts...),
		moved:  b.serve(t, cached(t, redis.Addr, url), opts...),
		redis:  redis,
	}
}

func TestMoveGivesEachKeyOneHome(t *testing.T) {
	f := newFleet(t, &bank{})
	f.old.answers("early")
	f.moving.answers("early")

	f.moving.answers("middle")
	f.old.refuses("middle", idempotency.ReasonInProgress)
	f.moved.answers("middle")

	f.moved.answers("late")
	f.moving.answers("late")
}

func TestMoveRunsRacingDuplicatesOnce(t *testing.T) {
	f := newFleet(t, &bank{})
	for name, peer := range map[string]replica{"old": f.old, "moved": f.moved} {
		for n := range 150 {
			account := fmt.Sprint(name, n)
			var wg sync.WaitGroup
			for _, r := range []replica{peer, f.moving, peer, f.moving} {
				wg.Go(func() {
					if err := r.charge(account); err != nil && idempotency.Reason(err) != idempotency.ReasonInProgress {
						t.Errorf("%s: %v", account, err)
					}
				})
			}
			wg.Wait()
			f.moving.answers(account)
		}
	}
}

// failOnce makes the first call for each account fail with err.
func failOnce(err error) func(string) error {
	var seen sync.Map
	return func(account string) error {
		if _, again := seen.LoadOrStore(account, true); again {
			return nil
		}
		return err
	}
}

func TestMoveTakesAFreedKeyAlong(t *testing.T) {
	f := newFleet(t, &bank{before: failOnce(idempotency.NotExecuted(errors.New("not now")))})
	for account, first := range map[string]replica{"freed in the old store": f.old, "freed in the new store": f.moving} {
		if first.charge(account) == nil {
			t.Fatal("the first call succeeded")
		}
		f.moving.answers(account)
		f.old.refuses(account, idempotency.ReasonInProgress)
		f.moved.answers(account)
	}
}

func TestMoveKeepsAnUnknownKeyUnknown(t *testing.T) {
	f := newFleet(t, &bank{before: failOnce(idempotency.OutcomeUnknown(errors.New("no reply")))})
	for account, first := range map[string]replica{"early": f.old, "middle": f.moving} {
		if first.charge(account) == nil {
			t.Fatal("the first call succeeded")
		}
		f.moving.refuses(account, idempotency.ReasonOutcomeUnknown)
	}
	f.old.refuses("middle", idempotency.ReasonInProgress)
	f.moved.refuses("middle", idempotency.ReasonOutcomeUnknown)
}

func TestMoveRerunsAnUnknownKeyWhereItLives(t *testing.T) {
	f := newFleet(t, &bank{before: failOnce(idempotency.OutcomeUnknown(errors.New("no reply")))}, idempotency.WithRerun())
	if f.old.charge("early") == nil || f.moving.charge("middle") == nil {
		t.Fatal("a first call succeeded")
	}
	f.moving.answers("early")
	f.old.answers("early")

	f.old.refuses("middle", idempotency.ReasonInProgress)
	f.moving.answers("middle")
	f.moved.answers("middle")
}

func TestMoveStartsNoKeyWhileTheOldStoreHangs(t *testing.T) {
	servertest.Slow(t, "waits out a hung store")
	var pause atomic.Pointer[servers.Redis]
	f := newFleet(t, &bank{before: func(account string) error {
		if account == "running" {
			pause.Load().Pause()
		}
		return nil
	}})
	pause.Store(f.redis)
	f.old.answers("early")
	f.moving.answers("running")
	f.moving.answers("running")
	f.moving.refuses("early", idempotency.ReasonStoreUnavailable)
	f.moving.refuses("new", idempotency.ReasonStoreUnavailable)

	f.redis.Resume()
	f.moving.answers("early")
	f.moving.answers("new")
}

func TestMarkerOutlivesItsRecord(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		from, id := memstore.New(), store.ID{}
		st := tiered.Move(from, memstore.New())
		expectMarker := func() {
			t.Helper()
			marker, err := from.Get(t.Context(), id)
			if err != nil || marker.State != store.Held || marker.Lease <= 0 || string(marker.Data) != "claim" {
				t.Fatalf("the old store has %+v, %v", marker, err)
			}
		}
		var old store.Version
		held := claim
		held.Data = []byte("claim")
		for range 5 {
			held.Version.Rev++
			put(t.Context(), t, st, id, old, held, held)
			old = held.Version
			time.Sleep(held.TTL - time.Second)
			expectMarker()
		}
		put(t.Context(), t, st, id, old, answer, answer)
		time.Sleep(answer.TTL)
		expectMarker()
	})
}

func TestMoveScansBothStoresWithoutMarkers(t *testing.T) {
	from := memstore.New()
	st := tiered.Move(from, memstore.New())
	const keys = 200
	for n := range keys {
		timeClaim(t.Context(), t, []store.Store{from, st}[n%2], n)
	}
	seen := map[store.ID]bool{}
	for q := (store.Query{Limit: 7, HeldOnly: true}); ; {
		page, err := st.Scan(t.Context(), q)
		check(t, err)
		for _, e := range page.Entries {
			seen[e.ID] = true
			if !e.Is(claim) {
				t.Errorf("found %+v", e)
			}
		}
		q.Cursor = page.Next
		if q.Cursor == "" {
			break
		}
	}
	if len(seen) != keys {
		t.Errorf("found %d of %d keys", len(seen), keys)
	}
}

// A key whose record the old store has lost looks new, and moves.
func TestMoveVouchesNoFurtherThanTheOldStore(t *testing.T) {
	before := time.Now()
	st := tiered.Move(redisStore(t, servertest.Redis(t).Addr), memstore.New())
	claim := store.Record{State: store.Held, Version: store.Version{Owner: store.Token{1}}, Lease: time.Hour, TTL: time.Hour}
	got, err := st.Put(t.Context(), store.ID{1}, store.Version{}, claim)
	if err != nil || !got.Is(claim) || got.VouchedSince.Before(before) {
		t.Errorf("a claim gave %+v, %v; want it vouched for only since Redis was first used", got, err)
	}
}
