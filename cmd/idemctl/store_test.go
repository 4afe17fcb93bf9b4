package main

import (
	"encoding/binary"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/redisstore"
)

func TestStats(t *testing.T) {
	onEachStore(t, func(t *testing.T, s *site) {
		var n uint64
		put := func(count int, rec store.Record) {
			for range count {
				var id store.ID
				n++
				binary.BigEndian.PutUint64(id[:], n)
				_, err := s.store.Put(t.Context(), id, store.Version{}, rec)
				check(t, err)
			}
		}
		version := store.Version{Owner: store.Token{1}, Rev: 1}
		put(scanPage+100, store.Record{State: store.Done, TTL: 20 * time.Hour, Data: make([]byte, 10)})
		put(3, store.Record{State: store.Held, Version: version, Lease: time.Hour, TTL: 2 * time.Hour, Data: make([]byte, 7)})
		put(2, store.Record{State: store.Held, Version: version, TTL: 30 * 24 * time.Hour, Data: make([]byte, 5)})
		put(1, store.Record{State: store.Released, Version: version, TTL: 15 * time.Minute})

		contains(t, s.run(exitOK, "stats").stdout,
			"running 3 21 unknown 2 10 done 1100 11000 released 1 0 total 1106 11031",
			"0-1m 0 0 1m-1h 1 0 1h-6h 3 21 6h-24h 1100 11000 1d-7d 0 0 7d+ 2 10")
		out := s.run(exitOK, "stats", "--json")
		if got := decode[statistics](t, out.stdout); got.States.Unknown != (tally{2, 10}) || got.Expiry[3].Records != 1100 {
			t.Errorf("got %s", out.stdout)
		}
		contains(t, out.stderr, "scanning: page 1")
	})
}

func TestCheckRedis(t *testing.T) {
	s := onRedis(t, "--appendonly", "yes", "--appendfsync", "always", "--maxmemory", "64mb")
	got := decode[struct {
		Safe     bool
		Findings []finding
	}](t, s.run(exitOK, "check", "--json").stdout)
	for _, f := range got.Findings {
		if f.Level != levelOK {
			t.Errorf("a well set server has %+v", f)
		}
	}
	if !got.Safe || len(got.Findings) != 6 {
		t.Errorf("got %+v", got)
	}

	contains(t, onRedis(t, "--appendonly", "yes", "--maxmemory-policy", "allkeys-lru").run(exitOK, "check").stdout,
		"warn redis eviction", "warn redis memory", "appendfsync everysec")
	contains(t, onRedis(t, "--appendonly", "yes", "--rename-command", "CONFIG", "").run(exitOK, "check").stdout, "how often it syncs")
	contains(t, onRedis(t, "--appendonly", "yes", "--maxmemory", "1").run(exitUnsafe, "check").stdout, "FAIL redis memory")
}

func TestCheckServersThatWillNotSay(t *testing.T) {
	server, sh := servertest.Redis(t), &shell{t: t}
	check(t, server.Do("acl", "setuser", "app", "on", ">pw", "~*", "+@all", "-@dangerous").Err())
	contains(t, sh.run(exitUnsafe, "check", "--redis", "redis://app:pw@"+server.Addr).stdout,
		"warn redis settings", "FAIL redis start-up", "forbids INFO")
	contains(t, sh.run(exitOK, "check", "--redis", "redis://"+miniredis.RunT(t).Addr()).stdout, "eviction the server does not say")
}

func TestCheckRunsTheServersProbe(t *testing.T) {
	server, sh := servertest.Redis(t, "--appendonly", "yes"), &shell{t: t}
	check(t, server.Do("acl", "setuser", "app", "on", ">pw", "~*", "+@all", "-getrange").Err())
	contains(t, sh.run(exitUnsafe, "check", "--redis", "redis://app:pw@"+server.Addr).stdout, "FAIL redis start-up", "GETRANGE")
	contains(t, sh.run(exitOK, "check", "--redis", server.URL).stdout, "ok redis start-up")
}

func TestUserWhoMayOnlyReadCanList(t *testing.T) {
	server := servertest.Redis(t)
	s := redisSite(t, "redis://reader:pw@"+server.Addr, &redis.UniversalOptions{Addrs: []string{server.Addr}})
	check(t, server.Do("acl", "setuser", "reader", "on", ">pw", "~*", "+@read", "+@scripting").Err())
	s.finish(agora("k"), "r")
	contains(t, s.run(exitOK, "unknown").stdout, "No key is unknown")
}

func TestCacheIsNotTakenForTheStore(t *testing.T) {
	server := servertest.Redis(t)
	sh, rdb := &shell{t: t, env: map[string]string{"IDEMCTL_REDIS": server.URL}}, redis.NewClient(&redis.Options{Addr: server.Addr})
	defer rdb.Close()
	contains(t, sh.run(exitOK, "unknown").stderr, "holds no records", "--postgres")

	check(t, redisstore.NewCache(rdb).Set(t.Context(), store.ID{1}, []byte("answer"), time.Hour))
	for _, command := range []string{"unknown", "stats"} {
		out := sh.run(exitUsage, command)
		contains(t, out.stderr, "cache of a tiered store", "--postgres")
		if out.stdout != "" {
			t.Errorf("%s printed %q", command, out.stdout)
		}
	}

	// During a move, one Redis is both the old store and the new one's cache.
	s := redisSite(t, server.URL, &redis.UniversalOptions{Addrs: []string{server.Addr}})
	s.finish(agora("k"), "r")
	contains(t, s.run(exitOK, "unknown").stdout, "No key is unknown")
}

func TestCheckNamesMissingGrants(t *testing.T) {
	url := newDatabase(t)
	sh, pool := &shell{t: t, env: map[string]string{"IDEMCTL_POSTGRES": url}}, newPool(t, url)
	sh.run(exitOK, "migrate")
	role := "reader_" + pool.Config().ConnConfig.Database
	_, err := pool.Exec(t.Context(), "CREATE ROLE "+role+"; GRANT SELECT ON idempotency_records, idempotency_records_answers TO "+role)
	check(t, err)
	sh.env["IDEMCTL_POSTGRES"] = url + "&role=" + role
	contains(t, sh.run(exitUnsafe, "check").stdout, "FAIL postgres grants", "GRANT INSERT, UPDATE, DELETE ON")
	contains(t, sh.run(exitOK, "unknown").stdout, "No key is unknown")
}

func TestEvictingRedisIsReportedAndUsable(t *testing.T) {
	s := onRedis(t, "--maxmemory", "64mb", "--maxmemory-policy", "volatile-lru")
	contains(t, s.run(exitUnsafe, "check").stdout,
		"FAIL redis eviction", "fix: set maxmemory-policy noeviction", "FAIL redis persistence", "fix: set appendonly yes")
	settleMany(t, s)
}

func TestMigrateAndCheckPostgres(t *testing.T) {
	url, cache := newDatabase(t), servertest.Redis(t, "--maxmemory", "64mb", "--maxmemory-policy", "allkeys-lru")
	sh := &shell{t: t, env: map[string]string{"IDEMCTL_POSTGRES": url, "IDEMCTL_REDIS": cache.URL, "IDEMCTL_SCHEMA": "Pay", "IDEMCTL_TABLE": "keys"}}
	contains(t, sh.run(exitUnsafe, "check").stdout, "FAIL postgres schema", "fix: run idemctl migrate")
	contains(t, sh.run(exitStore, "unknown").stderr, "idemctl migrate")
	for range 2 {
		contains(t, sh.run(exitOK, "migrate").stdout, "keys is ready")
	}
	contains(t, sh.run(exitOK, "check").stdout, "ok postgres schema", "ok postgres persistence", "ok postgres replication", "ok redis cache")
	sh.run(exitUnsafe, "check", "--table", "other")
	proxy := servertest.Proxy(t, cache.Addr)
	proxy.Cut()
	contains(t, sh.run(exitOK, "check", "--postgres", url, "--redis", "redis://"+proxy.Addr, "--timeout=1s").stdout, "warn redis cache")

	pool := newPool(t, url)
	database := pool.Config().ConnConfig.Database
	_, err := pool.Exec(t.Context(), `ALTER TABLE "Pay".keys SET UNLOGGED; CREATE TABLE "Pay".orders ();
		ALTER DATABASE `+database+` SET synchronous_commit = off;
		ALTER DATABASE `+database+` SET default_transaction_read_only = on`)
	check(t, err)
	contains(t, sh.run(exitUnsafe, "check").stdout, "unlogged", "synchronous_commit is off", "read-only")
	contains(t, sh.run(exitUnsafe, "check", "--table", "orders").stdout, "wrong schema version")
}

func TestPostgresReplicationFindings(t *testing.T) {
	for settings, want := range map[postgresSettings]level{
		{Commit: "on", Senders: 1}:                       levelWarn,
		{Commit: "local", Senders: 1, SyncStandbys: "*"}: levelWarn,
		{Commit: "on", Senders: 1, SyncStandbys: "*"}:    levelOK,
		{Commit: "on", SyncStandbys: "*"}:                levelFail,
	} {
		var r report
		r.postgresReplication(settings)
		if r.findings[0].Level != want {
			t.Errorf("%+v gives %+v, want %s", settings, r.findings, want)
		}
	}
}

func TestSweep(t *testing.T) {
	s := onPostgres(t)
	s.finish(agora("expired"), "r", idempotency.WithTTL(10*time.Millisecond))
	s.finish(agora("live"), "kept")
	time.Sleep(20 * time.Millisecond)
	contains(t, s.run(exitOK, "sweep", "--json").stdout, `"deleted": 1`)
	contains(t, s.run(exitOK, "sweep").stdout, "deleted: 0")
	contains(t, s.retry(agora("live")), "kept")
}
