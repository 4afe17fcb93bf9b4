package redisstore_test

import (
	"context"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store"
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

// asUser returns a client for a user with the ACL rules.
func asUser(t *testing.T, r *servers.Redis, rules string) *redis.Client {
	t.Helper()
	args := []any{"ACL", "SETUSER", "app", "reset", "on", ">secret"}
	for rule := range strings.FieldsSeq(rules) {
		args = append(args, rule)
	}
	must(t, r.Do(args...).Err())
	return closing(t, redis.NewClient(&redis.Options{Addr: r.Addr, Username: "app", Password: "secret"}))
}

// editInfo changes what a client sees of the server's INFO.
func editInfo(rdb *redis.Client, edit func(map[string]map[string]string)) *redis.Client {
	rdb.AddHook(hook(func(_ context.Context, cmds []redis.Cmder, next func() error) error {
		err := next()
		if info, ok := cmds[0].(*redis.InfoCmd); ok && err == nil {
			edit(info.Val())
		}
		return err
	}))
	return rdb
}

func TestNewRefusesAServerThatWillNotTell(t *testing.T) {
	r := servertest.Redis(t, "--maxmemory", "64mb", "--maxmemory-policy", "volatile-lru")
	rdb := asUser(t, r, "~idem:* +@all -@dangerous")
	expectRefusal(t, rdb, "+info")
	expectRefusal(t, rdb, "WithEvictionRisk")
	expectWrite(t, open(t, rdb, redisstore.WithEvictionRisk()), random(), none, newClaim())

	hidesLimit := editInfo(connect(t, r.Addr), func(info map[string]map[string]string) { delete(info["Memory"], "maxmemory") })
	expectRefusal(t, hidesLimit, "volatile-lru")
}

func TestNewRefusesAServerOnWhichItCouldNotNoticeALoss(t *testing.T) {
	r := servertest.Redis(t)
	// Dragonfly has no run_id.
	anonymous := editInfo(connect(t, r.Addr), func(info map[string]map[string]string) { delete(info["Server"], "run_id") })
	expectRefusal(t, anonymous, "run_id")
	expectRefusal(t, anonymous, "run_id", redisstore.WithEvictionRisk())

	// Redis Enterprise forbids INFO only in scripts.
	rdb := connect(t, r.Addr)
	rdb.AddHook(hook(func(_ context.Context, cmds []redis.Cmder, next func() error) error {
		for _, cmd := range cmds {
			if cmd.Name() == "eval" {
				cmd.Args()[1] = strings.ReplaceAll(cmd.Args()[1].(string), "'INFO'", "'MONITOR'")
			}
		}
		return next()
	}))
	expectRefusal(t, rdb, "a script cannot read")
	open(t, rdb, redisstore.WithEvictionRisk())
}

// leastACL returns the rules that the manual gives.
func leastACL(t *testing.T) []string {
	page, err := os.ReadFile("../../docs/redis.md")
	must(t, err)
	_, rules, _ := strings.Cut(string(page), "ACL SETUSER app on >PASSWORD")
	rules, _, _ = strings.Cut(rules, "```")
	return strings.Fields(rules)
}

func TestLeastACLIsEnough(t *testing.T) {
	servertest.Slow(t, "waits out a put-back")
	eachServer(t, func(t *testing.T, r *servers.Redis) {
		s := open(t, asUser(t, r, strings.Join(leastACL(t), " ")))
		must(t, r.Do("HSET", marker, "due", 0, "?gone", "ready", "@gone", -60_000).Err())
		waitUntil(t, "a silent store is dropped", func() bool { return r.Do("HEXISTS", marker, "@gone").Val() == int64(0) })
		for _, answer := range []store.Record{newAnswer(10), newAnswer(batch.Large + 1)} {
			id, claim := random(), newClaim()
			expectWrite(t, s, id, none, claim)
			expectPut(t, s, id, none, newClaim(), claim)
			expectWrite(t, s, id, claim.Version, answer)
			must(t, r.Do("FLUSHALL").Err())
			expectPut(t, s, id, none, newClaim(), answer)
		}
	})
}

func TestLeastACLOnACluster(t *testing.T) {
	c := servertest.Cluster(t, 0)
	for _, node := range c.Nodes {
		asUser(t, node, strings.Join(leastACL(t), " ")+" +cluster|slots +cluster|shards +command +asking")
	}
	s := open(t, closing(t, redis.NewClusterClient(&redis.ClusterOptions{Addrs: c.Addrs, Username: "app", Password: "secret"})))
	ids, answers := callMany(t, s, 200)
	flush(t, c.Nodes[0])
	expectReplays(t, s, ids, answers)
}

func TestNewNamesEachMissingCommand(t *testing.T) {
	eachServer(t, func(t *testing.T, r *servers.Redis) {
		rules := leastACL(t)
		for i, rule := range rules {
			rdb := asUser(t, r, strings.Join(slices.Delete(slices.Clone(rules), i, i+1), " "))
			_, err := redisstore.New(t.Context(), rdb)
			if err == nil || !strings.Contains(strings.ToLower(err.Error()), strings.Trim(rule, "+~*")) {
				t.Errorf("without %s, New gave %v", rule, err)
			}
		}
		expectRefusal(t, asUser(t, r, "~* +@all -@scripting"), "@scripting")
	})
}

func TestCommandDeniedLaterFailsAtOnce(t *testing.T) {
	r := servertest.Redis(t)
	s, id, claim := open(t, asUser(t, r, "~* +@all")), random(), newClaim()
	expectWrite(t, s, id, none, claim)
	must(t, r.Do("ACL", "SETUSER", "app", "-getrange").Err())
	if got, err := s.Put(t.Context(), id, claim.Version, newAnswer(10)); err == nil {
		t.Errorf("a save gave state %d and no error", got.State)
	}
}

func TestNewRefusesTheWrongServer(t *testing.T) {
	t.Run("replica", func(t *testing.T) {
		replica, _ := replicate(t, servertest.Redis(t))
		expectRefusal(t, connect(t, replica.Addr), "is a replica")
		expectRefusal(t, asUser(t, replica, "~* +@all -info"), "is a replica", redisstore.WithEvictionRisk())
	})
	t.Run("sentinel", func(t *testing.T) {
		expectRefusal(t, connect(t, servertest.Sentinel(t, 0).Addrs[0]), "is a sentinel")
	})
	t.Run("node of a Cluster", func(t *testing.T) {
		for _, addr := range servertest.Cluster(t, 0).Addrs {
			expectRefusal(t, connect(t, addr), "NewClusterClient")
		}
	})
	t.Run("no WAIT", func(t *testing.T) {
		rdb := connect(t, servertest.Redis(t, "--rename-command", "WAIT", "").Addr)
		expectRefusal(t, rdb, "WAIT", redisstore.WithReplicas(1))
		open(t, rdb)
	})
}

func TestNewAcceptsAServerThatIsFailingOver(t *testing.T) {
	works := func(t *testing.T, s store.Store) {
		for range 10 {
			waitUntil(t, "a claim is granted", func() bool {
				claim := newClaim()
				got, err := s.Put(t.Context(), random(), none, claim)
				return err == nil && got.Is(claim)
			})
		}
	}
	t.Run("Sentinel", func(t *testing.T) {
		s := servertest.Sentinel(t, 1)
		s.Nodes[0].Kill()
		works(t, open(t, connectSentinel(t, s)))
	})
	t.Run("Cluster", func(t *testing.T) {
		c := servertest.Cluster(t, 1)
		c.Nodes[0].Kill()
		works(t, open(t, connectCluster(t, c)))
	})
	t.Run("no sentinel answers", func(t *testing.T) {
		s := servertest.Sentinel(t, 0)
		s.Close()
		expectRefusal(t, connectSentinel(t, s), "reach Redis")
	})
}

func TestProbeLeavesOnlyTheMarkers(t *testing.T) {
	r := servertest.Redis(t)
	open(t, connect(t, r.Addr))
	keys, err := r.Do("KEYS", "*").StringSlice()
	slices.Sort(keys)
	if err != nil || !slices.Equal(keys, []string{"idem:epoch:0", marker}) {
		t.Errorf("Redis holds %q, %v", keys, err)
	}
}

func TestNewRefusesAnOldServer(t *testing.T) {
	rdb := editInfo(connect(t, servertest.Redis(t).Addr), func(info map[string]map[string]string) {
		info["Server"]["redis_version"] = "6.2.14"
	})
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
	expectRefusal(t, connect(t, r.Addr), "WithPutBackMemory", redisstore.WithPutBackMemory(-1))
}
