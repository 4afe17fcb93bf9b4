package redisstore_test

import (
	"context"
	"errors"
	"net"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/redisstore"
)

// replicate gives master a replica of its own kind. The master's writes are the
// proxy's replies.
func replicate(t *testing.T, master *servers.Redis) (*servers.Redis, *servers.Proxy) {
	t.Helper()
	binary, err := master.Info("executable")
	must(t, err)
	link := servertest.Proxy(t, master.Addr)
	host, port, err := net.SplitHostPort(link.Addr)
	must(t, err)
	replica, err := servers.StartRedisBinary(binary, "--replicaof", host, port)
	must(t, err)
	t.Cleanup(replica.Close)
	must(t, master.AwaitReplicas(1))
	return replica, link
}

func expectUnconfirmed(t *testing.T, s store.Store, id store.ID, old store.Version, next store.Record) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
	defer cancel()
	if _, err := s.Put(ctx, id, old, next); err == nil {
		t.Errorf("Put of state %d succeeded though no replica has it", next.State)
	} else if got, _ := s.Get(t.Context(), id); got.Is(next) && errors.Is(err, store.ErrNotWritten) {
		t.Errorf("Put gave %v, but the master has the write", err)
	}
}

func TestWithReplicasWaitsForTheReplica(t *testing.T) {
	eachServer(t, func(t *testing.T, master *servers.Redis) {
		replica, link := replicate(t, master)
		s, copied := open(t, connect(t, master.Addr), redisstore.WithReplicas(1)), peek(t, replica.Addr)
		link.DelayReplies(50 * time.Millisecond)
		for _, answer := range []store.Record{newAnswer(0), newAnswer(100), newAnswer(batch.Large + 1)} {
			id, old := random(), none
			for _, next := range []store.Record{newClaim(), answer} {
				expectWrite(t, s, id, old, next)
				expectGet(t, copied, id, next)
				old = next.Version
			}
		}
	})
}

func TestWithReplicasWhileReplicationIsDown(t *testing.T) {
	eachServer(t, func(t *testing.T, master *servers.Redis) {
		_, link := replicate(t, master)
		s := open(t, connect(t, master.Addr), redisstore.WithReplicas(1))
		done, id, claim, answer := random(), random(), newClaim(), newAnswer(10)
		expectWrite(t, s, done, none, answer)

		link.Hang()
		expectUnconfirmed(t, s, id, none, claim)
		// A repeat writes nothing, and its client's connection never has.
		expectUnconfirmed(t, open(t, connect(t, master.Addr), redisstore.WithReplicas(1)), id, none, claim)
		expectWrite(t, s, id, claim.Version, newRelease())
		expectPut(t, s, done, none, newClaim(), answer)
		saved := random()
		expectUnconfirmed(t, s, saved, claim.Version, answer)

		must(t, link.Heal())
		expectWrite(t, s, saved, claim.Version, answer)
		expectUnconfirmed(t, open(t, connect(t, master.Addr), redisstore.WithReplicas(2)), random(), none, claim)
	})
}

// After a failover, WAIT succeeds on a master that may never have had the write.
func TestWithReplicasNoticesAVanishedWrite(t *testing.T) {
	master := servertest.Redis(t)
	replicate(t, master)
	rdb := connect(t, master.Addr)
	rdb.AddHook(hook(func(_ context.Context, cmds []redis.Cmder, next func() error) error {
		if cmds[len(cmds)-1].Name() == "wait" {
			master.Do("FLUSHALL")
		}
		return next()
	}))
	if _, err := open(t, rdb, redisstore.WithReplicas(1)).Put(t.Context(), random(), none, newClaim()); err == nil {
		t.Error("a claim that no server has was granted")
	}
}

func TestWithReplicasSparesAKeyWithNoExpiry(t *testing.T) {
	master := servertest.Redis(t)
	replicate(t, master)
	s, id, answer := open(t, connect(t, master.Addr), redisstore.WithReplicas(1)), random(), newAnswer(10)
	expectWrite(t, s, id, none, answer)
	must(t, master.Do("PERSIST", redisKey(id)).Err())
	expectWrite(t, s, id, none, answer)
	expectGet(t, s, id, answer)
}

func TestWithReplicasSavesOnAFullServer(t *testing.T) {
	eachServer(t, func(t *testing.T, master *servers.Redis) {
		replicate(t, master)
		s, id, claim := open(t, connect(t, master.Addr), redisstore.WithReplicas(1)), random(), newClaim()
		expectWrite(t, s, id, none, claim)
		setFull(t, master)
		expectWrite(t, s, id, claim.Version, newAnswer(10))
	})
}
