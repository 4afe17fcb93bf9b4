package redisstore_test

import (
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/servers/servertest"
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
	l.verify()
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
