package idempotency_test

import (
	"context"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// This file tells the main story, with two replicas on a real Redis. The tests in
// internal/dev/scenario take each part of it further, mostly on a fake clock.

func TestRetryGetsTheFirstAnswer(t *testing.T) {
	r := rig.OnRedis(t)
	a, b := r.Pair(rig.SlowStore)

	a.Charge("k").WantFresh(1)
	a.Charge("k").WantReplay(1)
	b.Charge("k").WantReplay(1)
	b.Call(rig.ChargeMethod, &testpb.Request{Account: "alice", Amount: 999}, "k").WantRefusal(idempotency.ReasonKeyReused)
	r.WantRuns(1)

	b.Charge("another key").WantFresh(2)
	b.Call(rig.RefundMethod, rig.UsualRequest(), "k").WantFresh(3)
	b.Charge().WantFresh(4)
	b.Charge().WantFresh(5)
}

func TestSimultaneousDuplicatesRunOnce(t *testing.T) {
	r := rig.OnRedis(t)
	a, b := r.Pair(rig.WaitLong, rig.SlowStore)
	release := make(chan struct{})
	r.Script(func(context.Context, *testpb.Response) error {
		select {
		case <-release:
		case <-t.Context().Done():
		}
		return nil
	})

	results := rig.Concurrently(200, func(i int) rig.Result { return []*rig.Replica{a, b}[i%2].Charge("k") })
	rig.Eventually(t, "all but one wait", func() bool { return a.Guard.Stats().Waiting+b.Guard.Stats().Waiting == 199 })
	close(release)

	replays := 0
	for _, res := range results() {
		if res.WantAnswer(1).Replayed() {
			replays++
		}
	}
	rig.WantEqual(t, "replays", replays, 199)
	r.WantRuns(1)
}

func TestDeadlineMidHandlerRunsOnce(t *testing.T) {
	r := rig.OnRedis(t)
	a, b := r.Pair(rig.WaitLong, rig.SlowStore)
	a.Charge("to open the connections").WantFresh(1)

	first := r.Hold(func() rig.Result { return a.ChargeWithin(time.Second, "k") })
	(<-first.Result).WantCode(codes.DeadlineExceeded)
	retry := rig.InBackground(func() rig.Result { return b.Charge("k") })
	b.AwaitWaiters(1)
	first.Next <- func(ctx context.Context, _ *testpb.Response) error { return ctx.Err() }

	(<-retry).WantReplay(2)
	r.WantRuns(2)
}

func TestFailureAfterTheEffectRunsOnce(t *testing.T) {
	r := rig.OnRedis(t)
	a, b := r.Pair(rig.SlowStore)
	broke := status.Error(codes.Unavailable, "charged, but the mail server is down")
	r.Script(rig.FailWith(broke))

	a.Charge("k").WantUnknownWith(broke)
	b.Charge("k").WantUnknownWith(broke)
	rig.WantEqual(t, "the cause", b.Inspect("k", idempotency.StateUnknown).Cause, idempotency.CauseError)
	r.WantRuns(1)
}

func TestHandlerThatOutlastsLeaseAndTTLRunsOnce(t *testing.T) {
	const lease, ttl = 600 * time.Millisecond, 2 * time.Second
	r := rig.OnRedis(t)
	a, b := r.Pair(idempotency.WithLease(lease), idempotency.WithTTL(ttl), idempotency.WithWait(50*time.Millisecond), rig.SlowStore)

	first := a.Begin("k")
	for start := time.Now(); time.Since(start) < lease+ttl+200*time.Millisecond; {
		// A stalled machine may miss a renewal, which is a refusal too.
		if res := b.Charge("k"); idempotency.Reason(res.Err) != idempotency.ReasonOutcomeUnknown {
			res.WantRefusal(idempotency.ReasonInProgress)
		}
	}
	first.Finish(nil).WantFresh(1)

	b.Charge("k").WantReplay(1)
	r.WantRuns(1)
}

func TestOwnerThatDies(t *testing.T) {
	die := func(t *testing.T, opts ...idempotency.Option) (rig.RedisService, *rig.Replica) {
		r := rig.OnRedis(t)
		r.Replica(idempotency.WithLease(rig.ShortLease), rig.SlowStore).Crash("k")
		return r, r.Replica(append(opts, rig.WaitLong, rig.SlowStore)...)
	}
	t.Run("leaves the outcome unknown", func(t *testing.T) {
		r, b := die(t)
		b.Charge("k").WantRefusal(idempotency.ReasonOutcomeUnknown)
		b.Charge("k").WantRefusal(idempotency.ReasonOutcomeUnknown)
		r.WantRuns(1)
	})
	t.Run("is run again, once, under WithRerun", func(t *testing.T) {
		r, b := die(t, idempotency.WithRerun())
		c := r.Replica(idempotency.WithRerun(), rig.WaitLong, rig.SlowStore)
		for _, res := range rig.Concurrently(20, func(i int) rig.Result { return []*rig.Replica{b, c}[i%2].Charge("k") })() {
			res.WantAnswer(2)
		}
		r.WantRuns(2)
	})
	t.Run("gets the reconciler's answer", func(t *testing.T) {
		r, b := die(t, rig.ReconcileTo(rig.FoundRun(1)))
		b.Charge("k").WantReplay(1)
		r.WantRuns(1)
	})
	t.Run("is run again if the reconciler finds nothing", func(t *testing.T) {
		r, b := die(t, rig.ReconcileTo(idempotency.NothingHappened()))
		b.Charge("k").WantFresh(2)
		b.Charge("k").WantReplay(2)
		r.WantRuns(2)
	})
}

func TestCallersWithOneKeyNeverShareAnAnswer(t *testing.T) {
	r := rig.OnRedis(t)
	r.Scope = idempotency.HeaderScope("x-user")
	a, b := r.Pair(rig.SlowStore)
	as := func(p *rig.Replica, user, key string) rig.Result {
		return p.ChargeIn(metadata.AppendToOutgoingContext(rig.WithKeys(t.Context(), key), "x-user", user))
	}

	alice := r.Hold(func() rig.Result { return as(a, "alice", "k") })
	as(a, "bob", "k").WantFresh(2)
	alice.Finish(nil).WantFresh(1)
	as(b, "alice", "k").WantReplay(1)
	as(b, "bob", "k").WantReplay(2)

	// These two would be one if scope, method and key were merely joined.
	as(a, "x", "y"+rig.ChargeMethod+"z").WantFresh(3)
	as(a, "x"+rig.ChargeMethod+"y", "z").WantFresh(4)
	r.WantRuns(4)
}

func TestRoundTrips(t *testing.T) {
	r := rig.OnRedis(t)
	a, b := r.Pair(idempotency.WithLease(time.Hour), rig.SlowStore)
	a.Charge("to load the scripts").WantFresh(1)

	start := r.Trips.Load()
	a.Charge("k").WantFresh(2)
	rig.WantEqual(t, "round trips of a first call", r.Trips.Load()-start, 2)
	b.Charge("k").WantReplay(2)
	rig.WantEqual(t, "round trips with a replay", r.Trips.Load()-start, 3)
	b.Charge().WantFresh(3)
	rig.WantEqual(t, "round trips with a call that has no key", r.Trips.Load()-start, 3)
}

func TestDuplicatesOnOneReplicaShareTheStoreTraffic(t *testing.T) {
	r := rig.OnRedis(t)
	a := r.Replica(idempotency.WithLease(time.Hour), rig.WaitLong, rig.SlowStore)
	a.Charge("to load the scripts").WantFresh(1)

	start := r.Trips.Load()
	first := a.Begin("k")
	results := rig.Concurrently(1000, func(int) rig.Result { return a.Charge("k") })
	a.AwaitWaiters(1000)
	first.Finish(nil).WantFresh(2)

	for _, res := range results() {
		res.WantReplay(2)
	}
	rig.WantEqual(t, "round trips", r.Trips.Load()-start, 2)
	r.WantRuns(2)
}
