package servers_test

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestRedisRestart(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		args []string
		want string
	}{
		"forgets by default": {},
		"remembers with AOF": {[]string{"--appendonly", "yes", "--appendfsync", "always"}, "v"},
	} {
		t.Run(name, func(t *testing.T) {
			r := servertest.Redis(t, tc.args...)
			must(t, r.Do("SET", "k", "v").Err())
			r.Pause()
			must(t, r.Restart())
			if got, err := r.Do("GET", "k").Text(); got != tc.want || err != nil && !errors.Is(err, redis.Nil) {
				t.Errorf("GET = %q, %v; want %q", got, err, tc.want)
			}
			if pid, err := r.Info("process_id"); pid != fmt.Sprint(r.Pid()) {
				t.Errorf("the server's pid is %s (%v), but Pid = %d", pid, err, r.Pid())
			}
		})
	}
}

func TestCloseLeavesNothing(t *testing.T) {
	t.Parallel()
	r := servertest.Redis(t)
	dir, err := r.Do("CONFIG", "GET", "dir").StringSlice()
	must(t, err)
	r.Close()
	if _, err := os.Stat(dir[1]); !errors.Is(err, os.ErrNotExist) || r.Running() {
		t.Errorf("after Close: directory: %v; running: %t", err, r.Running())
	}
}

func TestStartFailures(t *testing.T) {
	t.Parallel()
	if _, err := servers.StartRedisBinary("no-such-server"); !errors.Is(err, servers.ErrMissing) {
		t.Errorf("a missing binary gave %v", err)
	}
	servertest.Binary(t, "redis-server")
	if _, err := servers.StartRedis("--no-such-setting", "1"); err == nil || !strings.Contains(err.Error(), "no-such-setting") {
		t.Errorf("a bad setting gave %v, want the server's complaint", err)
	}
}

func TestSentinelFailover(t *testing.T) {
	t.Parallel()
	s := servertest.Sentinel(t, 1)
	must(t, s.Nodes[0].Do("SET", "k", "v").Err())
	must(t, s.Nodes[0].AwaitReplicas(1))
	must(t, s.Failover())
	master, err := s.Master()
	must(t, err)
	if old, err := master.Do("GETSET", "k", "w").Text(); master != s.Nodes[1] || old != "v" {
		t.Errorf("the master at %s has %q, %v", master.Addr, old, err)
	}
}

func TestClusterMovesSlotsAndFailsOver(t *testing.T) {
	t.Parallel()
	c := servertest.Cluster(t, 1)
	slot, err := c.Nodes[0].Do("CLUSTER", "KEYSLOT", "b").Int()
	must(t, err)
	must(t, c.Nodes[0].Do("SET", "b", "v").Err())
	must(t, c.MoveSlots(slot-1, slot+1, c.Nodes[1]))
	must(t, c.Nodes[1].AwaitReplicas(1))
	must(t, c.Failover(slot))
	owner, err := c.Owner(slot)
	must(t, err)
	if got, err := owner.Do("GET", "b").Text(); owner != c.Nodes[4] || got != "v" {
		t.Errorf("the owner at %s has %q, %v", owner.Addr, got, err)
	}
}

func TestPostgres(t *testing.T) {
	t.Parallel()
	query := func(t *testing.T, url, sql string) (out string) {
		t.Helper()
		conn, err := pgx.Connect(t.Context(), url)
		must(t, err)
		defer func() { _ = conn.Close(t.Context()) }()
		results, err := conn.PgConn().Exec(t.Context(), sql).ReadAll()
		must(t, err)
		return string(results[len(results)-1].Rows[0][0])
	}
	pg := servertest.Postgres(t, "work_mem=5MB")
	url := servertest.Database(t, pg)
	const settings = "current_setting('fsync') || ' ' || current_setting('work_mem')"
	query(t, url, "CREATE TABLE t AS SELECT "+settings+" AS v; TABLE t")
	must(t, pg.Restart())
	if got := query(t, url, "TABLE t"); got != "on 5MB" {
		t.Errorf("after a crash the table holds %q", got)
	}
	t.Run("PgBouncer", func(t *testing.T) {
		if got := query(t, servers.Via(url, servertest.PgBouncer(t, pg).Addr), "TABLE t"); got != "on 5MB" {
			t.Errorf("through the pooler the table holds %q", got)
		}
	})
}
