package idempotency_test

import (
	"context"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// This file tells the main story, with two replicas on a real Redis. The other
// files take each part of it further, mostly on a fake clock.

// A slow machine must not turn a wait into a refusal.
var (
	waitLong  = idempotency.WithWait(patience)
	slowStore = idempotency.WithStoreTimeout(patience)
)

const shortLease = 150 * time.Millisecond

func TestRetryGetsTheFirstAnswer(t *testing.T) {
	r := onRedis(t)
	a, b := r.pair(slowStore)

	a.charge("k").wantFresh(1)
	a.charge("k").wantReplay(1)
	b.charge("k").wantReplay(1)
	b.call(chargeMethod, &testpb.Request{Account: "alice", Amount: 999}, "k").wantRefusal(idempotency.ReasonKeyReused)
	r.wantRuns(1)

	b.charge("another key").wantFresh(2)
	b.call(refundMethod, usualRequest(), "k").wantFresh(3)
	b.charge().wantFresh(4)
	b.charge().wantFresh(5)
}

func TestSimultaneousDuplicatesRunOnce(t *testing.T) {
	r := onRedis(t)
	a, b := r.pair(waitLong, slowStore)
	release := make(chan struct{})
	r.script(func(context.Context, *testpb.Response) error {
		select {
		case <-release:
		case <-t.Context().Done():
		}
		return nil
	})

	results := many(200, func(i int) result { return []*replica{a, b}[i%2].charge("k") })
	eventually(t, "all but one wait", func() bool { return a.guard.Stats().Waiting+b.guard.Stats().Waiting == 199 })
	close(release)

	replays := 0
	for _, res := range results() {
		if res.wantAnswer(1).replayed() {
			replays++
		}
	}
	wantEqual(t, "replays", replays, 199)
	r.wantRuns(1)
}

func TestDeadlineMidHandlerRunsOnce(t *testing.T) {
	r := onRedis(t)
	a, b := r.pair(waitLong, slowStore)
	a.charge("to open the connections").wantFresh(1)

	first := r.hold(func() result { return a.chargeWithin(time.Second, "k") })
	(<-first.result).wantCode(codes.DeadlineExceeded)
	retry := inBackground(func() result { return b.charge("k") })
	b.awaitWaiters(1)
	first.next <- func(ctx context.Context, _ *testpb.Response) error { return ctx.Err() }

	(<-retry).wantReplay(2)
	r.wantRuns(2)
}

func TestFailureAfterTheEffectRunsOnce(t *testing.T) {
	r := onRedis(t)
	a, b := r.pair(slowStore)
	broke := status.Error(codes.Unavailable, "charged, but the mail server is down")
	r.script(failWith(broke))

	a.charge("k").wantBroken(broke)
	b.charge("k").wantBroken(broke)
	wantEqual(t, "the cause", b.inspect("k", idempotency.StateUnknown).Cause, idempotency.CauseError)
	r.wantRuns(1)
}

func TestHandlerThatOutlastsLeaseAndTTLRunsOnce(t *testing.T) {
	const lease, ttl = 600 * time.Millisecond, 2 * time.Second
	r := onRedis(t)
	a, b := r.pair(idempotency.WithLease(lease), idempotency.WithTTL(ttl), idempotency.WithWait(50*time.Millisecond), slowStore)

	first := a.begin("k")
	for start := time.Now(); time.Since(start) < lease+ttl+200*time.Millisecond; {
		// A stalled machine may miss a renewal, which is a refusal too.
		if res := b.charge("k"); idempotency.Reason(res.err) != idempotency.ReasonOutcomeUnknown {
			res.wantRefusal(idempotency.ReasonInProgress)
		}
	}
	first.finish(nil).wantFresh(1)

	b.charge("k").wantReplay(1)
	r.wantRuns(1)
}

func TestOwnerThatDies(t *testing.T) {
	die := func(t *testing.T, opts ...idempotency.Option) (redisRig, *replica) {
		r := onRedis(t)
		r.replica(idempotency.WithLease(shortLease), slowStore).crash("k")
		return r, r.replica(append(opts, waitLong, slowStore)...)
	}
	t.Run("leaves the outcome unknown", func(t *testing.T) {
		r, b := die(t)
		b.charge("k").wantRefusal(idempotency.ReasonOutcomeUnknown)
		b.charge("k").wantRefusal(idempotency.ReasonOutcomeUnknown)
		r.wantRuns(1)
	})
	t.Run("is run again, once, under WithRerun", func(t *testing.T) {
		r, b := die(t, idempotency.WithRerun())
		c := r.replica(idempotency.WithRerun(), waitLong, slowStore)
		for _, res := range many(20, func(i int) result { return []*replica{b, c}[i%2].charge("k") })() {
			res.wantAnswer(2)
		}
		r.wantRuns(2)
	})
	t.Run("gets the reconciler's answer", func(t *testing.T) {
		r, b := die(t, reconcileTo(foundRun(1)))
		b.charge("k").wantReplay(1)
		r.wantRuns(1)
	})
	t.Run("is run again if the reconciler finds nothing", func(t *testing.T) {
		r, b := die(t, reconcileTo(idempotency.NothingHappened()))
		b.charge("k").wantFresh(2)
		b.charge("k").wantReplay(2)
		r.wantRuns(2)
	})
}

func TestCallersWithOneKeyNeverShareAnAnswer(t *testing.T) {
	r := onRedis(t)
	r.scope = idempotency.HeaderScope("x-user")
	a, b := r.pair(slowStore)
	as := func(p *replica, user, key string) result {
		return p.chargeIn(metadata.AppendToOutgoingContext(keyed(t.Context(), key), "x-user", user))
	}

	alice := r.hold(func() result { return as(a, "alice", "k") })
	as(a, "bob", "k").wantFresh(2)
	alice.finish(nil).wantFresh(1)
	as(b, "alice", "k").wantReplay(1)
	as(b, "bob", "k").wantReplay(2)

	// These two would be one if scope, method and key were merely joined.
	as(a, "x", "y"+chargeMethod+"z").wantFresh(3)
	as(a, "x"+chargeMethod+"y", "z").wantFresh(4)
	r.wantRuns(4)
}

func TestRoundTrips(t *testing.T) {
	r := onRedis(t)
	a, b := r.pair(idempotency.WithLease(time.Hour), slowStore)
	a.charge("to load the scripts").wantFresh(1)

	start := r.trips.Load()
	a.charge("k").wantFresh(2)
	wantEqual(t, "round trips of a first call", r.trips.Load()-start, 2)
	b.charge("k").wantReplay(2)
	wantEqual(t, "round trips with a replay", r.trips.Load()-start, 3)
	b.charge().wantFresh(3)
	wantEqual(t, "round trips with a call that has no key", r.trips.Load()-start, 3)
}

func TestDuplicatesOnOneReplicaShareTheStoreTraffic(t *testing.T) {
	r := onRedis(t)
	a := r.replica(idempotency.WithLease(time.Hour), waitLong, slowStore)
	a.charge("to load the scripts").wantFresh(1)

	start := r.trips.Load()
	first := a.begin("k")
	results := many(1000, func(int) result { return a.charge("k") })
	a.awaitWaiters(1000)
	first.finish(nil).wantFresh(2)

	for _, res := range results() {
		res.wantReplay(2)
	}
	wantEqual(t, "round trips", r.trips.Load()-start, 2)
	r.wantRuns(2)
}
