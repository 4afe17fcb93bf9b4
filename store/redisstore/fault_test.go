package redisstore_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store"
)

// proxied returns a store that reaches a new server through a proxy, and whose
// scripts are loaded, so that the next request is the one that acts.
func proxied(t *testing.T, opts *redis.Options) (store.Store, *servers.Proxy, *servers.Redis) {
	r := servertest.Redis(t)
	p := servertest.Proxy(t, r.Addr)
	opts.Addr = p.Addr
	s, id, answer := open(t, closing(t, redis.NewClient(opts))), random(), newAnswer(1)
	expectWrite(t, s, id, none, answer)
	expectGet(t, s, id, answer)
	return s, p, r
}

func expectFired(t *testing.T, f *servers.Fault) {
	t.Helper()
	select {
	case <-f.Fired():
	case <-time.After(time.Minute):
		t.Fatal("the fault never happened")
	}
}

func TestResentWritesSucceed(t *testing.T) {
	s, p, _ := proxied(t, &redis.Options{})
	for _, inject := range []func(string) *servers.Fault{p.LoseNextReply, p.DropNextRequest} {
		for _, last := range []store.Record{newRelease(), newAnswer(10), newAnswer(batch.Large + 1)} {
			id, old := random(), none
			for _, next := range []store.Record{newClaim(), newClaim(), last} {
				fault := inject(redisKey(id))
				expectWrite(t, s, id, old, next)
				expectFired(t, fault)
				old = next.Version
			}
		}
	}
}

func TestLostReplyLeavesAWriteInDoubt(t *testing.T) {
	for name, next := range map[string]store.Record{"claim": newClaim(), "answer": newAnswer(10)} {
		t.Run(name, func(t *testing.T) {
			s, p, _ := proxied(t, &redis.Options{MaxRetries: -1})
			id := random()
			p.LoseNextReply(redisKey(id))
			if _, err := s.Put(t.Context(), id, none, next); err == nil || errors.Is(err, store.ErrNotWritten) {
				t.Errorf("Put gave %v", err)
			}
			expectGet(t, s, id, next)
		})
	}
}

func TestUnreachableServerWritesNothing(t *testing.T) {
	s, _, r := proxied(t, &redis.Options{})
	rdb := closing(t, redis.NewClient(&redis.Options{Addr: r.Addr, MaxRetries: -1, DialerRetries: 1}))
	direct := open(t, rdb)
	r.Kill()
	for call, err := range everyCall(t.Context(), s) {
		if err == nil {
			t.Errorf("%s succeeded", call)
		}
	}
	// A write on a connection that only seems alive would be in doubt.
	waitUntil(t, "no connection is left", func() bool { return rdb.Ping(t.Context()).Err() != nil && rdb.PoolStats().IdleConns == 0 })
	for _, next := range []store.Record{newClaim(), newAnswer(10)} {
		if _, err := direct.Put(t.Context(), random(), none, next); !errors.Is(err, store.ErrNotWritten) {
			t.Errorf("Put of state %d gave %v", next.State, err)
		}
	}
}

func TestClaimThatLandsAfterItsRelease(t *testing.T) {
	s, p, _ := proxied(t, &redis.Options{})
	id, claim, release := random(), newClaim(), newRelease()
	held := p.HoldNextRequest(redisKey(id))
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	if _, err := s.Put(ctx, id, none, claim); err == nil || errors.Is(err, store.ErrNotWritten) {
		t.Fatalf("a claim that is still on its way gave %v", err)
	}
	expectFired(t, held.Fault)
	expectWrite(t, s, id, claim.Version, release)
	must(t, held.Deliver())
	expectGet(t, s, id, release)
}

// TestResultsAreTrueUnderFaults breaks shared pipelines at random, and then
// checks what each caller was told against what the server holds.
func TestResultsAreTrueUnderFaults(t *testing.T) {
	s, p, r := proxied(t, &redis.Options{MaxRetries: 1, MinRetryBackoff: time.Millisecond, DialerRetries: 1})
	p.DelayReplies(time.Millisecond)
	var mu sync.Mutex
	settled := map[store.ID]store.Record{}
	var written, unwritten, doubtful int
	call := func() {
		ctx, cancel := context.WithTimeout(t.Context(), rand.N(40*time.Millisecond))
		defer cancel()
		id, next := random(), []store.Record{newClaim(), newAnswer(10)}[rand.N(2)]
		got, err := s.Put(ctx, id, none, next)
		mu.Lock()
		defer mu.Unlock()
		switch {
		case errors.Is(err, store.ErrNotWritten):
			settled[id] = store.Record{}
			unwritten++
		case err != nil:
			doubtful++
		case got.Is(next):
			settled[id] = next
			written++
		default:
			t.Errorf("a new key was refused by a record in state %d", got.State)
		}
	}
	faults := []func(){
		p.DropConnections, p.Cut, p.Hang,
		func() { p.LoseNextReply("idem:") },
		func() { p.DropNextRequest("idem:") },
		func() { r.Do("SCRIPT", "FLUSH") },
	}
	round := 0
	waitUntil(t, "every kind of result has been seen", func() bool {
		round++
		concurrently(32, func(i int) {
			call()
			if i == 0 {
				faults[round%len(faults)]()
			}
			call()
		})
		must(t, p.Heal())
		return round >= 5*len(faults) && min(written, unwritten, doubtful) >= 20
	})
	p.Close()
	direct := peek(t, r.Addr)
	for id, want := range settled {
		expectGet(t, direct, id, want)
	}
}

func TestLostScripts(t *testing.T) {
	life := func(t *testing.T, s store.Store, nodes ...*servers.Redis) {
		forget := func() {
			for _, node := range nodes {
				must(t, node.Do("SCRIPT", "FLUSH").Err())
			}
		}
		id, claim, answer := random(), newClaim(), newAnswer(10)
		expectWrite(t, s, id, none, claim)
		forget()
		expectPut(t, s, id, none, newClaim(), claim)
		forget()
		expectWrite(t, s, id, claim.Version, answer)
		forget()
		if got := scanAll(t, s); got[id].State != store.Done {
			t.Errorf("a scan found %v", got)
		}
		for range 5 {
			forget()
			concurrently(20, func(int) {
				for call, err := range everyCall(t.Context(), s) {
					if err != nil {
						t.Errorf("%s: %v", call, err)
					}
				}
			})
		}
	}
	eachServer(t, func(t *testing.T, r *servers.Redis) { life(t, open(t, connect(t, r.Addr)), r) })
	t.Run("Cluster", func(t *testing.T) {
		c := servertest.Cluster(t, 0)
		life(t, open(t, connectCluster(t, c)), c.Nodes...)
	})
}

func TestRoundTrips(t *testing.T) {
	p := servertest.Proxy(t, servertest.Redis(t).Addr)
	rdb := connect(t, p.Addr)
	// Heartbeats come on a timer, so they are not counted. Instead they fail, and
	// with them any call that needs one.
	var trips atomic.Int64
	var started atomic.Bool
	rdb.AddHook(hook(func(_ context.Context, cmds []redis.Cmder, next func() error) error {
		switch name := cmds[0].Name(); {
		case name == "info" && started.Load():
			return errors.New("no heartbeat")
		case name == "set" || strings.Contains(cmds[0].String(), "(record)"):
			trips.Add(1)
		}
		return next()
	}))
	s, id, claim, answer := open(t, rdb), random(), newClaim(), newAnswer(200)
	started.Store(true)
	trips.Store(0)
	expectWrite(t, s, id, none, claim)
	expectWrite(t, s, id, claim.Version, answer)
	first := trips.Swap(0)
	expectPut(t, s, id, none, newClaim(), answer)
	if replay := trips.Swap(0); first != 2 || replay != 1 {
		t.Errorf("a first call took %d round trips and a replay %d, want 2 and 1", first, replay)
	}

	const callers = 200
	p.DelayReplies(100 * time.Millisecond)
	concurrently(callers, func(int) {
		if _, err := s.Put(t.Context(), random(), none, newClaim()); err != nil {
			t.Error(err)
		}
	})
	if n := trips.Load(); n >= callers {
		t.Errorf("%d simultaneous claims took %d round trips", callers, n)
	}
}
