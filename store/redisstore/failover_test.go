package redisstore_test

import (
	"slices"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store/redisstore"
)

func TestLoadThroughASentinelFailover(t *testing.T) {
	// The second replica is the one that the new master waits for.
	s := servertest.Sentinel(t, 2)
	l := startLoad(t, func() redis.UniversalClient { return connectSentinel(t, s) }, redisstore.WithReplicas(1))
	l.advance()
	must(t, s.Failover())
	l.advance()
	l.verify()
}

const movedSlots = 500

func TestLoadThroughResharding(t *testing.T) {
	c := servertest.Cluster(t, 0)
	l := startLoad(t, func() redis.UniversalClient { return connectCluster(t, c) })
	l.advance()
	must(t, c.MoveSlots(0, movedSlots-1, c.Nodes[1]))
	l.advance()
	// A marker that moves looks like a loss on both masters.
	slot, err := c.Nodes[0].Do("CLUSTER", "KEYSLOT", marker).Int()
	must(t, err)
	from, err := c.Owner(slot)
	must(t, err)
	must(t, c.MoveSlots(slot, slot, c.Nodes[(slices.Index(c.Nodes, from)+1)%len(c.Nodes)]))
	l.advance()
	l.verify()
	if n := l.refusals.Load(); n > 0 {
		t.Errorf("%d calls were refused", n)
	}
}

func TestLoadThroughReshardingAndAClusterFailover(t *testing.T) {
	c := servertest.Cluster(t, 1)
	l := startLoad(t, func() redis.UniversalClient { return connectCluster(t, c) }, redisstore.WithReplicas(1))
	l.advance()
	target := c.Nodes[1]
	must(t, c.MoveSlots(0, movedSlots-1, target))
	// MIGRATE does not wait for the target's replicas.
	must(t, target.AwaitReplicas(1))
	l.advance()
	must(t, c.Failover(0))
	// The new master takes no claim until the old one is back as its replica.
	must(t, target.Restart())
	l.advance()
	l.verify()
}
