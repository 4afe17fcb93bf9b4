// Package servertest starts the servers of package servers for one test, and
// closes them when it ends.
//
// A test whose server is not installed is skipped with a message, unless the
// environment variable CI is set: there it fails.
//
// Under -short, a test is skipped if it asks for more than a plain [Redis] or
// a [Database] on a shared server.
package servertest

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/idempotency/idempotency/internal/dev/servers"
)

// Missing ends a test that cannot run without what, such as "python3-grpcio".
func Missing(t testing.TB, what string) {
	t.Helper()
	if os.Getenv("CI") != "" {
		t.Fatalf("CI is set, so this test may not be skipped; it needs: %s", what)
	}
	t.Skipf("skipped; this test needs: %s", what)
}

// Slow skips the test under -short. why is what takes the time, such as
// "starts a Cluster".
func Slow(t testing.TB, why string) {
	t.Helper()
	if testing.Short() {
		t.Skipf("skipped under -short; this test %s", why)
	}
}

// DependOnTree lists every directory under root, so that go test does not reuse
// a result after a file has changed. It cannot see what other programs read.
func DependOnTree(t testing.TB, root string) {
	t.Helper()
	Check(t, filepath.WalkDir(root, func(_ string, d fs.DirEntry, err error) error {
		if err == nil && d.IsDir() && d.Name() == ".git" {
			return fs.SkipDir
		}
		return err
	}))
}

// Binary returns a program's path, or ends the test as [Missing] does.
func Binary(t testing.TB, name string) string {
	t.Helper()
	Slow(t, "runs "+name)
	path, err := servers.LookPath(name)
	if err != nil {
		Missing(t, name)
	}
	return path
}

// Check ends the test if err, from starting a server, is not nil: as [Missing]
// does if the server is not installed. It is for servers that tests share.
func Check(t testing.TB, err error) {
	t.Helper()
	if errors.Is(err, servers.ErrMissing) {
		Missing(t, "a server ("+err.Error()+")")
	}
	if err != nil {
		t.Fatal(err)
	}
}

// Redis is [servers.StartRedis].
func Redis(t testing.TB, args ...string) *servers.Redis {
	t.Helper()
	r, err := servers.StartRedis(args...)
	return keep(t, r, err)
}

// Redis8 is like [Redis], with the binary that [servers.EnvRedis8] names.
func Redis8(t testing.TB, args ...string) *servers.Redis {
	t.Helper()
	return redisFromEnv(t, servers.EnvRedis8, args)
}

// Valkey is like [Redis], with the binary that [servers.EnvValkey] names.
func Valkey(t testing.TB, args ...string) *servers.Redis {
	t.Helper()
	return redisFromEnv(t, servers.EnvValkey, args)
}

func redisFromEnv(t testing.TB, variable string, args []string) *servers.Redis {
	t.Helper()
	Slow(t, "repeats another on a second kind of Redis")
	binary := os.Getenv(variable)
	if binary == "" {
		Missing(t, "a server's path in "+variable)
	}
	r, err := servers.StartRedisBinary(binary, args...)
	return keep(t, r, err)
}

// Sentinel is [servers.StartSentinel].
func Sentinel(t testing.TB, replicas int, args ...string) *servers.Sentinel {
	t.Helper()
	Slow(t, "starts Sentinel")
	s, err := servers.StartSentinel(replicas, args...)
	return keep(t, s, err)
}

// Cluster is [servers.StartCluster].
func Cluster(t testing.TB, replicas int, args ...string) *servers.Cluster {
	t.Helper()
	Slow(t, "starts a Cluster")
	c, err := servers.StartCluster(replicas, args...)
	return keep(t, c, err)
}

// Postgres is [servers.StartPostgres].
func Postgres(t testing.TB, settings ...string) *servers.Postgres {
	t.Helper()
	Slow(t, "starts a PostgreSQL of its own")
	p, err := servers.StartPostgres(settings...)
	return keep(t, p, err)
}

// Database is [servers.Postgres.NewDatabase].
func Database(t testing.TB, pg *servers.Postgres) string {
	t.Helper()
	url, err := pg.NewDatabase()
	Check(t, err)
	return url
}

// PgBouncer is [servers.StartPgBouncer].
func PgBouncer(t testing.TB, pg *servers.Postgres, settings ...string) *servers.PgBouncer {
	t.Helper()
	Slow(t, "starts PgBouncer")
	b, err := servers.StartPgBouncer(pg, settings...)
	return keep(t, b, err)
}

// Proxy is [servers.StartProxy].
func Proxy(t testing.TB, target string) *servers.Proxy {
	t.Helper()
	Slow(t, "waits out network faults")
	p, err := servers.StartProxy(target)
	return keep(t, p, err)
}

// Router is [servers.StartRouter].
func Router(t testing.TB, shards ...string) *servers.Router {
	t.Helper()
	Slow(t, "starts a sharding proxy")
	r, err := servers.StartRouter(shards...)
	return keep(t, r, err)
}

func keep[S interface{ Close() }](t testing.TB, server S, err error) S {
	t.Helper()
	Check(t, err)
	t.Cleanup(server.Close)
	return server
}
