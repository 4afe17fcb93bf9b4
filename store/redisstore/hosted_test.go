package redisstore_test

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store"
)

// oneNodeCluster refuses a script whose keys span slots, as Redis Enterprise does.
func oneNodeCluster(t *testing.T) *servers.Redis {
	servertest.Slow(t, "starts a Cluster")
	r, err := servers.StartOneNodeCluster()
	servertest.Check(t, err)
	t.Cleanup(r.Close)
	return r
}

// callMany takes keys through a first call from 64 callers, whose saves therefore
// travel together, and returns each one's answer.
func callMany(t *testing.T, s store.Store, keys int) ([]store.ID, []store.Record) {
	const callers = 64
	ids, answers := make([]store.ID, keys), make([]store.Record, keys)
	concurrently(callers, func(caller int) {
		for i := caller; i < keys; i += callers {
			ids[i], answers[i] = random(), newAnswer(20)
			claim, old := newClaim(), none
			for _, next := range []store.Record{claim, answers[i]} {
				if got, err := s.Put(t.Context(), ids[i], old, next); err != nil || !got.Is(next) {
					t.Errorf("a write of state %d gave state %d, %v", next.State, got.State, err)
					return
				}
				old = claim.Version
			}
		}
	})
	return ids, answers
}

func expectReplays(t *testing.T, s store.Store, ids []store.ID, answers []store.Record) {
	t.Helper()
	for i, id := range ids {
		expectPut(t, s, id, none, newClaim(), answers[i])
	}
}

func TestOneAddressForManyShards(t *testing.T) {
	check := func(t *testing.T, addr string, shards ...*servers.Redis) {
		a, b := open(t, connect(t, addr)), open(t, connect(t, addr))
		ids, answers := callMany(t, a, 2000)
		expectReplays(t, b, ids, answers)
		// The marker's shard goes last, since only its loss is noticed.
		for _, markers := range []int64{0, 1} {
			for _, shard := range shards {
				if shard.Do("EXISTS", marker).Val() == markers {
					flush(t, shard)
				}
			}
		}
		expectReplays(t, b, ids, answers)

		l := startLoad(t, func() redis.UniversalClient { return connect(t, addr) })
		l.advance()
		l.verify()
	}
	t.Run("that refuses keys of several slots", func(t *testing.T) {
		r := oneNodeCluster(t)
		check(t, r.Addr, r)
	})
	t.Run("that routes by the first key", func(t *testing.T) {
		shards := []*servers.Redis{servertest.Redis(t), servertest.Redis(t), servertest.Redis(t)}
		check(t, servertest.Router(t, shards[0].Addr, shards[1].Addr, shards[2].Addr).Addr, shards...)
	})
}

// crossSlot is the reply of a service that has been given more shards.
type crossSlot struct{}

func (crossSlot) Error() string { return "CROSSSLOT Keys in request don't hash to the same slot" }
func (crossSlot) RedisError()   {}

func TestServiceThatIsShardedLater(t *testing.T) {
	var sharded, refused atomic.Bool
	rdb := connect(t, servertest.Redis(t).Addr)
	rdb.AddHook(hook(func(_ context.Context, cmds []redis.Cmder, next func() error) error {
		var shared []redis.Cmder
		for _, cmd := range cmds {
			if args := cmd.Args(); sharded.Load() && strings.HasPrefix(cmd.Name(), "eval") && args[2] != 1 {
				args[1], shared = strings.Repeat("0", 40), append(shared, cmd) // so that it does not run
			}
		}
		err := next()
		for _, cmd := range shared {
			refused.Store(true)
			cmd.SetErr(crossSlot{})
			err = crossSlot{}
		}
		return err
	}))
	s := open(t, rdb)
	sharded.Store(true)
	waitUntil(t, "saves have shared a script", func() bool {
		ids, answers := callMany(t, s, 500)
		expectReplays(t, s, ids, answers)
		return refused.Load()
	})
}
