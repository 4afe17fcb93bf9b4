package redisstore_test

import (
	"context"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/servers"
	"github.com/idempotency/idempotency/internal/servers/servertest"
	"github.com/idempotency/idempotency/store/redisstore"
)

func expectRefusal(t *testing.T, rdb redis.UniversalClient, says string, opts ...redisstore.Option) {
	t.Helper()
	if _, err := redisstore.New(t.Context(), rdb, opts...); err == nil || !strings.Contains(err.Error(), says) {
		t.Errorf("New gave %v, want an error that says %q", err, says)
	}
}

func TestNewRefusesEviction(t *testing.T) {
	eachServer(t, func(t *testing.T, r *servers.Redis) {
		// Managed services block CONFIG.
		must(t, r.Do("ACL", "SETUSER", "app", "on", ">secret", "~*", "+@all", "-config").Err())
		rdb := closing(t, redis.NewClient(&redis.Options{Addr: r.Addr, Username: "app", Password: "secret"}))
		for _, policy := range []string{"volatile-lru", "volatile-ttl", "allkeys-random"} {
			must(t, r.Do("CONFIG", "SET", "maxmemory-policy", policy, "maxmemory", "0").Err())
			open(t, rdb)
			must(t, r.Do("CONFIG", "SET", "maxmemory", "64mb").Err())
			expectRefusal(t, rdb, policy)
			open(t, rdb, redisstore.WithEvictionRisk())
		}
		must(t, r.Do("CONFIG", "SET", "maxmemory-policy", "noeviction").Err())
		open(t, rdb)
	})
}

func TestNewChecksEveryMaster(t *testing.T) {
	c := servertest.Cluster(t, 0)
	rdb := connectCluster(t, c)
	for _, master := range c.Nodes {
		must(t, master.Do("CONFIG", "SET", "maxmemory-policy", "volatile-lru", "maxmemory", "64mb").Err())
		expectRefusal(t, rdb, "volatile-lru")
		must(t, master.Do("CONFIG", "SET", "maxmemory", "0").Err())
	}
	open(t, rdb)
}

func TestNewAcceptsAServerThatWillNotTell(t *testing.T) {
	r := servertest.Redis(t, "--maxmemory", "64mb", "--maxmemory-policy", "volatile-lru")
	must(t, r.Do("ACL", "SETUSER", "app", "on", ">secret", "~idem:*", "+@all", "-info", "-ping").Err())
	s := open(t, closing(t, redis.NewClient(&redis.Options{Addr: r.Addr, Username: "app", Password: "secret"})))
	expectWrite(t, s, random(), none, newClaim())
}

func TestNewRefusesAnOldServer(t *testing.T) {
	rdb := connect(t, servertest.Redis(t).Addr)
	rdb.AddHook(hook(func(_ context.Context, cmds []redis.Cmder, next func() error) error {
		err := next()
		if info, ok := cmds[0].(*redis.InfoCmd); ok {
			info.Val()["Server"]["redis_version"] = "6.2.14"
		}
		return err
	}))
	expectRefusal(t, rdb, "6.2.14")
}

func TestNewRefusesAServerThatItCannotUse(t *testing.T) {
	r := servertest.Redis(t)
	expectRefusal(t, closing(t, redis.NewClient(&redis.Options{Addr: r.Addr, Username: "nobody", Password: "wrong"})), "WRONGPASS")
	must(t, r.Do("CONFIG", "SET", "requirepass", "secret").Err())
	expectRefusal(t, connect(t, r.Addr), "NOAUTH")
	r.Kill()
	expectRefusal(t, connect(t, r.Addr), "reach Redis")
}

func TestNewRefusesBadArguments(t *testing.T) {
	r := servertest.Redis(t)
	multi, err := redis.NewMultiDBClient(t.Context(), &redis.MultiDBOptions{
		Clients: []redis.MultiDBClientConfig{{Options: &redis.Options{Addr: r.Addr}, Weight: 1}},
	})
	must(t, err)
	expectRefusal(t, closing(t, multi), "MultiDBClient")
	expectRefusal(t, closing(t, redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"a": r.Addr}})), "Ring")
	for _, rdb := range []redis.UniversalClient{nil, (*redis.Client)(nil), (*redis.ClusterClient)(nil)} {
		expectRefusal(t, rdb, "nil")
	}
	expectRefusal(t, connect(t, r.Addr), "WithReplicas", redisstore.WithReplicas(-1))
}
