package packaging_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
)

func followTutorials(t *testing.T, env []string) {
	user := shell{t, t.TempDir(), env}
	user.run("go", "mod", "init", "shop")
	user.run("go", "get", module+"@"+version)
	with := func(t *testing.T, variable string) shell {
		return shell{t, user.dir, append(slices.Clip(env), variable)}
	}

	t.Run("guard in memory", func(t *testing.T) { follow(with(t, "REDIS_ADDR="), "guard.md") })
	t.Run("guard on Redis", func(t *testing.T) { follow(with(t, "REDIS_ADDR="+servertest.Redis(t).Addr), "guard.md") })
	t.Run("PostgreSQL", func(t *testing.T) {
		onPostgres := with(t, "DATABASE_URL="+servertest.Postgres(t).URL)
		follow(onPostgres, "commit.md")
		follow(onPostgres, "checkout.md")
	})
}

// follow saves a page's program, and checks the output of each command in its console blocks.
func follow(user shell, name string) {
	t, runs := user.t, 0
	for _, b := range readPage(t, filepath.Join(repository, "docs", name)).blocks {
		switch {
		case strings.HasPrefix(b.code, "package main"):
			check(t, os.WriteFile(filepath.Join(user.dir, "main.go"), []byte(b.code), 0o600))
			user.run("go", "build", "-mod=mod", ".")
		case b.language == "console":
			for _, session := range strings.Split(b.code, "$ ")[1:] {
				command, want, _ := strings.Cut(session, "\n")
				// This links the program once, and not for each command.
				if got := user.run("sh", "-c", strings.Replace(command, "go run .", "./shop", 1)); got != want {
					t.Errorf("%s: %s printed\n%swant\n%s", name, command, got, want)
				}
				runs++
			}
		}
	}
	if runs == 0 {
		t.Errorf("%s runs nothing", name)
	}
}
