package redisstore_test

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/redisstore"
)

// TestFailoverLoss counts the granted claims that a promoted replica lacks. Each
// is a key that only its server can put back. Run it with -v for the figures.
func TestFailoverLoss(t *testing.T) {
	for _, tc := range []struct {
		name  string
		fault func(link *servers.Proxy)
		// certain says that the default must lose claims, which shows that the
		// test can see a loss.
		certain bool
	}{
		{"healthy link", func(*servers.Proxy) {}, false},
		{"link 10 ms behind", func(link *servers.Proxy) { link.DelayReplies(10 * time.Millisecond) }, false},
		{"link cut", (*servers.Proxy).Cut, true},
	} {
		t.Run(tc.name, func(t *testing.T) {
			granted, lost := measureLoss(t, 0, tc.fault)
			t.Logf("default:         %d of %d claims lost", lost, granted)
			if tc.certain && lost == 0 {
				t.Error("nothing was lost without replication")
			}
			granted, lost = measureLoss(t, 1, tc.fault)
			t.Logf("WithReplicas(1): %d of %d claims lost", lost, granted)
			if lost != 0 {
				t.Error("WithReplicas lost claims")
			}
		})
	}
}

// measureLoss has 32 callers claim keys while replication works, then for a
// quarter of a second under the fault, and then while the master dies.
func measureLoss(t *testing.T, replicas int, fault func(link *servers.Proxy)) (granted, lost int) {
	master := servertest.Redis(t)
	replica, link := replicate(t, master)
	s := open(t, connect(t, master.Addr), redisstore.WithReplicas(replicas))

	ctx, stop := context.WithCancel(t.Context())
	var callers sync.WaitGroup
	defer callers.Wait()
	defer stop()
	var count atomic.Int64
	claimed := make([][]store.ID, 32)
	for i := range claimed {
		callers.Go(func() {
			for ctx.Err() == nil {
				id, claim := random(), newClaim()
				if got, err := s.Put(ctx, id, none, claim); err == nil && got.Is(claim) {
					claimed[i] = append(claimed[i], id)
					count.Add(1)
				}
			}
		})
	}
	waitUntil(t, "claims are granted", func() bool { return count.Load() >= 1000 })
	fault(link)
	before := count.Load()
	time.Sleep(250 * time.Millisecond)
	if replicas == 0 {
		waitUntil(t, "claims are granted under the fault", func() bool { return count.Load() > before+int64(len(claimed)) })
	}
	master.Kill()
	link.Cut() // What is still on the wire goes down with the master's machine.
	stop()
	callers.Wait()

	must(t, replica.Do("REPLICAOF", "NO", "ONE").Err())
	survivors, ids := scanAll(t, peek(t, replica.Addr)), slices.Concat(claimed...)
	for _, id := range ids {
		if survivors[id].State != store.Held {
			lost++
		}
	}
	return len(ids), lost
}
