package redisstore_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/redisstore"
)

// forever is a driver timeout that outlasts the test. A call on a hung server
// then returns because it heeds its context, or else never.
const forever = 24 * time.Hour

func patientClient(t *testing.T, addr string, timeout time.Duration) *redis.Client {
	return closing(t, redis.NewClient(&redis.Options{
		Addr: addr, DialTimeout: forever, PoolTimeout: forever, ReadTimeout: timeout, WriteTimeout: timeout,
	}))
}

func patientSentinel(t *testing.T, addrs ...string) *redis.Client {
	return closing(t, redis.NewFailoverClient(&redis.FailoverOptions{
		MasterName: servers.MasterName, SentinelAddrs: addrs, DialTimeout: forever, ReadTimeout: forever,
	}))
}

func patientCluster(t *testing.T, c *servers.Cluster) *redis.ClusterClient {
	return closing(t, redis.NewClusterClient(&redis.ClusterOptions{Addrs: c.Addrs, DialTimeout: forever, ReadTimeout: forever}))
}

// checkHang freezes the servers under a store whose driver waits forever.
func checkHang(t *testing.T, s store.Store, hang, heal func()) {
	hang()
	// The first round uses up the open connections; later ones hang in a
	// handshake, alone and in a queue.
	for _, callers := range []int{1, 1, 10} {
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		concurrently(callers, func(int) {
			for call, err := range everyCall(ctx, s) {
				if err == nil {
					t.Errorf("%s succeeded on a hung server", call)
				}
			}
		})
		cancel()
	}
	heal()
	waitUntil(t, "the store works again", func() bool {
		claim := newClaim()
		got, err := s.Put(t.Context(), random(), none, claim)
		return err == nil && got.Is(claim)
	})
}

func onAll(nodes []*servers.Redis, fn func(*servers.Redis)) func() {
	return func() {
		for _, node := range nodes {
			fn(node)
		}
	}
}

func TestHungServer(t *testing.T) {
	for name, timeout := range map[string]time.Duration{"long timeouts": forever, "no timeouts": -1, "no socket deadlines": -2} {
		t.Run(name, func(t *testing.T) {
			r := servertest.Redis(t)
			checkHang(t, open(t, patientClient(t, r.Addr, timeout)), r.Pause, r.Resume)
		})
	}
	t.Run("Sentinel", func(t *testing.T) {
		s := servertest.Sentinel(t, 0)
		checkHang(t, open(t, patientSentinel(t, s.Addrs...)), s.Nodes[0].Pause, s.Nodes[0].Resume)
	})
	t.Run("sentinels", func(t *testing.T) {
		s := servertest.Sentinel(t, 0)
		p := servertest.Proxy(t, s.Addrs[0])
		rdb := patientSentinel(t, p.Addr)
		checkHang(t, open(t, rdb), func() { p.Hang(); s.Nodes[0].Pause() }, func() { must(t, p.Heal()); s.Nodes[0].Resume() })
	})
	t.Run("Cluster", func(t *testing.T) {
		c := servertest.Cluster(t, 0)
		checkHang(t, open(t, patientCluster(t, c)), onAll(c.Nodes, (*servers.Redis).Pause), onAll(c.Nodes, (*servers.Redis).Resume))
	})
}

func TestNewEndsWithItsContext(t *testing.T) {
	check := func(t *testing.T, rdb redis.UniversalClient, nodes ...*servers.Redis) {
		onAll(nodes, (*servers.Redis).Pause)()
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		if _, err := redisstore.New(ctx, rdb); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("New gave %v", err)
		}
	}
	t.Run("standalone", func(t *testing.T) {
		r := servertest.Redis(t)
		check(t, patientClient(t, r.Addr, forever), r)
	})
	t.Run("Cluster", func(t *testing.T) {
		c := servertest.Cluster(t, 0)
		check(t, patientCluster(t, c), c.Nodes...)
	})
}

func TestClientOptionsAreLeftAlone(t *testing.T) {
	rdb := closing(t, redis.NewClient(&redis.Options{Addr: servertest.Redis(t).Addr, ReadTimeout: time.Minute, WriteTimeout: time.Hour}))
	expectWrite(t, open(t, rdb), random(), none, newClaim())
	if o := rdb.Options(); o.ContextTimeoutEnabled || o.ReadTimeout != time.Minute || o.WriteTimeout != time.Hour {
		t.Errorf("the client now has ContextTimeoutEnabled %t, timeouts %v and %v", o.ContextTimeoutEnabled, o.ReadTimeout, o.WriteTimeout)
	}
	// The connection that the store has used must not heed deadlines either.
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	if err := rdb.Do(ctx, "BLPOP", "empty", 1.2).Err(); !errors.Is(err, redis.Nil) {
		t.Errorf("a command that outlasts its context gave %v", err)
	}
}
