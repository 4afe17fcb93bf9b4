package main

import (
	"fmt"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store/redisstore"
)

func TestThereIsNoDefaultStore(t *testing.T) {
	for _, command := range []string{"unknown", "stats", "check", "migrate", "sweep"} {
		contains(t, (&shell{t: t}).run(exitUsage, command).stderr, "IDEMCTL_POSTGRES")
	}
	if _, err := parseRedis("redis://"); err == nil {
		t.Error("a URL with no host was accepted")
	}
}

func TestWhichStoreDecides(t *testing.T) {
	pg, cache := onPostgres(t), onRedis(t)
	pg.abandon(agora("in-postgres"))
	cache.abandon(agora("in-redis"))
	redisURL := cache.env["IDEMCTL_REDIS"]
	pg.env["IDEMCTL_REDIS"] = redisURL
	contains(t, pg.run(exitOK, "unknown").stdout, "in-postgres")
	contains(t, pg.run(exitOK, "unknown", "--redis", redisURL).stdout, "in-redis")
	contains(t, pg.run(exitOK, "unknown", "--redis", redisURL, "--postgres", pg.env["IDEMCTL_POSTGRES"]).stdout, "in-postgres")
}

func TestPrefix(t *testing.T) {
	server := servertest.Redis(t)
	s := redisSite(t, server.URL, &redis.UniversalOptions{Addrs: []string{server.Addr}}, redisstore.WithPrefix("pay:"))
	s.abandon(agora("k"))
	s.run(exitState, "show", "agora", charge, "k")
	s.run(exitOK, "show", "agora", charge, "k", "--prefix", "pay:")
	s.env["IDEMCTL_PREFIX"] = "pay:"
	s.run(exitOK, "show", "agora", charge, "k")
	s.run(exitState, "show", "agora", charge, "k", "--prefix", "idem:")
}

// settleMany lists keys that are spread over every node, and resolves them.
func settleMany(t *testing.T, s *site) {
	const keys = 20
	for i := range keys {
		s.abandon(agora(fmt.Sprint(i)))
	}
	listed := decode[[]entryJSON](t, s.run(exitOK, "unknown", "--json").stdout)
	if len(listed) != keys {
		t.Fatalf("%d keys are listed, want %d", len(listed), keys)
	}
	for _, e := range listed {
		s.run(exitOK, decline(e.Key, "--yes")...)
		contains(t, s.retry(agora(e.Key)), "declined")
	}
}

func TestCluster(t *testing.T) {
	cluster := servertest.Cluster(t, 0)
	s := redisSite(t, cluster.Nodes[0].URL, &redis.UniversalOptions{Addrs: cluster.Addrs})
	settleMany(t, s)
	contains(t, s.run(exitUnsafe, "check", "--redis", cluster.Nodes[0].URL+"?addr="+cluster.Addrs[1]).stdout, cluster.Addrs...)
}

func TestSentinel(t *testing.T) {
	sentinel := servertest.Sentinel(t, 1)
	url := "redis://" + sentinel.Addrs[0]
	s := redisSite(t, url+"?master_name="+servers.MasterName, &redis.UniversalOptions{Addrs: sentinel.Addrs, MasterName: servers.MasterName})
	settleMany(t, s)
	contains(t, s.run(exitUnsafe, "check").stdout, "WithReplicas(1)")
	contains(t, s.run(exitUnsafe, "check", "--redis", url).stdout, "this is a sentinel")
	contains(t, s.run(exitUnsafe, "check", "--redis", sentinel.Nodes[1].URL).stdout, "this is a replica")
}

func TestPgBouncer(t *testing.T) {
	s := onPostgres(t)
	s.env["IDEMCTL_POSTGRES"] = servers.Via(s.env["IDEMCTL_POSTGRES"], servertest.PgBouncer(t, postgres).Addr)
	settleMany(t, s)
	contains(t, s.run(exitOK, "check").stdout, "ok postgres schema")
}

func TestHungStoreTimesOut(t *testing.T) {
	servertest.Check(t, startPostgres())
	proxy := servertest.Proxy(t, postgres.Addr)
	proxy.Hang()
	sh := &shell{t: t}
	contains(t, sh.run(exitStore, "unknown", "--timeout=50ms", "--postgres", servers.Via(postgres.URL, proxy.Addr)).stderr, "reach PostgreSQL")
	contains(t, sh.run(exitStore, "unknown", "--timeout=50ms", "--redis", "redis://"+proxy.Addr).stderr, "reach Redis")
}

// The first half of the password could pass for a port.
const firstHalf, secondHalf = "8642", "hunter"

func mustHidePassword(t *testing.T, out output) {
	t.Helper()
	if all := out.stdout + out.stderr; strings.Contains(all, secondHalf) {
		t.Errorf("the password is in %q", all)
	}
}

func TestMalformedAddressesAreNotPrinted(t *testing.T) {
	refused := func(flag, address string, err error) {
		t.Helper()
		if err == nil { // and so it is not tried
			t.Errorf("%s was accepted", address)
			return
		}
		out := (&shell{t: t}).run(exitUsage, "unknown", flag, address)
		if all := out.stderr; strings.Contains(all, firstHalf) || strings.Contains(all, secondHalf) {
			t.Errorf("the password of %s is in %q", address, all)
		}
	}
	redisURLs := []string{"u:8642hunter@h", "redis://:8642hunter", "redis://u:8642hunter@h:port", "redis://u:8642hunter@h/db",
		"redis://h?master_name=m&password=8642&hunter=1", "redis://u:8642hunter@h?addr=nonsense"}
	postgresURLs := []string{"postgres://u:8642hunter@h:port/db", "postgre://u:8642hunter@h/db?sslmode=disable", "u:8642hunter@h",
		"postgres://h/db?password=8642hunter&sslmode=maybe", "postgres://h/db?password=8642&hunter",
		"host=h password='8642 hunter", "password=8642 hunter host=h", "host=h user= password=8642hunter", "host=h password = 8642hunter port=x"}
	for _, stray := range []string{"/", "?", "#", "@", "%"} {
		redisURLs = append(redisURLs, "redis://u:8642"+stray+"hunter@h")
		postgresURLs = append(postgresURLs, "postgres://u:8642"+stray+"hunter@h/db")
	}
	for _, address := range redisURLs {
		_, err := parseRedis(address)
		refused("--redis", address, err)
	}
	for _, address := range postgresURLs {
		_, err := parsePostgres(address)
		refused("--postgres", address, err)
	}
}

func TestPasswordsAreNotPrinted(t *testing.T) {
	servertest.Check(t, startPostgres())
	server := servertest.Redis(t)
	check(t, server.Do("acl", "setuser", "ops", "on", ">right", "~*", "+@all").Err())
	redisURL := "redis://ops:" + firstHalf + secondHalf + "@" + server.Addr
	postgresURL := "postgres://nobody:" + firstHalf + secondHalf + "@" + postgres.Addr + "/postgres"
	sh := &shell{t: t, env: map[string]string{"IDEMCTL_REDIS": redisURL, "IDEMCTL_POSTGRES": postgresURL}}

	mustHidePassword(t, sh.run(exitOK, "--help"))
	mustHidePassword(t, sh.run(exitOK, "check", "--redis", redisURL, "--help"))
	mustHidePassword(t, sh.run(exitUsage, "help", redisURL))
	mustHidePassword(t, sh.run(exitStore, "check"))
	mustHidePassword(t, sh.run(exitStore, "check", "--redis", redisURL))
	for _, args := range [][]string{{redisURL}, {"check", postgresURL}, {"check", "-redis=" + redisURL}, {"check", "--timeout", redisURL}} {
		mustHidePassword(t, sh.run(exitUsage, args...))
	}
	sh.run(exitOK, "unknown", "--redis", "redis://ops:right@"+server.Addr)
}
