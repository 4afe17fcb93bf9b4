package packaging_test

import (
	"debug/buildinfo"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/alicebob/miniredis/v2"

	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
)

const (
	module  = "github.com/idempotency/idempotency"
	version = "v0.0.1"
)

// heavy matches the modules that only the users of other packages should get.
var heavy = regexp.MustCompile("jackc/|grpc-gateway|opentelemetry|prometheus|miniredis|cobra|connectrpc|httpsnoop")

func TestAsAUser(t *testing.T) {
	servertest.Slow(t, "builds several programs")
	servertest.Binary(t, "git")
	bin := t.TempDir()
	env := append(publish(t), "GOBIN="+bin)

	t.Run("import", func(t *testing.T) {
		user := shell{t, t.TempDir(), env}
		check(t, os.CopyFS(user.dir, os.DirFS("testdata/shop")))
		user.run("go", "mod", "init", "shop")
		user.run("go", "get", module+"@"+version, module+"/store/redisstore@"+version)
		user.run("go", "install")

		shop := filepath.Join(bin, "shop")
		wantText(t, user.run(shop, miniredis.RunT(t).Addr()), "runs: 1\n")

		info, err := buildinfo.ReadFile(shop)
		check(t, err)
		wantText(t, info.String(), module+"\t"+version)
		for _, dep := range info.Deps {
			if heavy.MatchString(dep.Path) {
				t.Errorf("the root package and redisstore link %s", dep.Path)
			}
		}
	})

	// go mod tidy also follows the imports of the imported packages' tests.
	t.Run("tidy", func(t *testing.T) {
		user := shell{t, t.TempDir(), env}
		source := fmt.Sprintf("package shop\nimport (_ %q; _ %q)", module, module+"/store/memstore")
		check(t, os.WriteFile(filepath.Join(user.dir, "shop.go"), []byte(source), 0o600))
		user.run("go", "mod", "init", "shop")
		user.run("go", "get", module+"@"+version)
		user.run("go", "mod", "tidy")

		sums, err := os.ReadFile(filepath.Join(user.dir, "go.sum"))
		check(t, err)
		wantText(t, string(sums), module+" "+version)
		for line := range strings.Lines(string(sums)) {
			if dep := strings.Fields(line)[0]; heavy.MatchString(dep) {
				t.Errorf("the root package and memstore put %s in go.sum:\n%s", dep, user.run("go", "mod", "why", "-m", dep))
			}
		}
	})

	t.Run("tutorials", func(t *testing.T) { followTutorials(t, env) })

	for adapter, own := range map[string]string{"idemconnect": "connectrpc.com/connect", "idemhttp": "github.com/felixge/httpsnoop"} {
		t.Run(adapter, func(t *testing.T) {
			deps := shell{t, ".", os.Environ()}.run("go", "list", "-deps", module+"/"+adapter)
			wantText(t, deps, own)
			for dep := range strings.FieldsSeq(deps) {
				if heavy.MatchString(dep) && !strings.HasPrefix(dep, own) {
					t.Errorf("%s links %s", adapter, dep)
				}
			}
		})
	}

	t.Run("install the example", func(t *testing.T) {
		user := shell{t, t.TempDir(), env}
		user.run("go", "install", module+"/examples/payments@"+version)
		wantText(t, user.run(filepath.Join(bin, "payments")), "The ledger is right")
	})

	t.Run("install idemctl", func(t *testing.T) {
		user := shell{t, t.TempDir(), env}
		user.run("go", "install", module+"/cmd/idemctl@"+version)
		wantText(t, user.run(filepath.Join(bin, "idemctl"), "--help"), "resolve")
	})
}

// publish tags the working tree in a temporary repository, and returns an
// environment in which the go command fetches the module from there, and its
// dependencies from the real module cache, which it only reads.
func publish(t *testing.T) []string {
	root, err := filepath.Abs(repository)
	check(t, err)
	servertest.DependOnTree(t, root)

	// Inherited settings, as in a git hook, could point at the real repository.
	env := slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "GIT_") })
	author := shell{t, root, env}
	author.run("go", "mod", "download")
	downloads := filepath.Join(strings.TrimSpace(author.run("go", "env", "GOMODCACHE")), "cache", "download")
	proxy := strings.TrimSpace(author.run("go", "env", "GOPROXY")) // for what only the dependencies' tests import

	repo := t.TempDir()
	env = append(env, "GIT_CONFIG_GLOBAL="+os.DevNull, "GIT_CONFIG_NOSYSTEM=1", "GIT_ALLOW_PROTOCOL=file")
	author.env = append(slices.Clone(env), "GIT_DIR="+repo, "GIT_WORK_TREE="+root)
	shell{t, repo, env}.run("git", "init", "--bare")
	author.run("git", "add", "--all")
	author.run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--message=Release")
	author.run("git", "tag", version)

	return append(env,
		"GIT_CONFIG_COUNT=1",
		"GIT_CONFIG_KEY_0=url.file://"+filepath.ToSlash(repo)+".insteadOf",
		"GIT_CONFIG_VALUE_0=https://"+module,
		"GOPROXY=file://"+filepath.ToSlash(downloads)+","+proxy,
		"GONOPROXY="+path.Dir(module),
		"GOSUMDB=off",
		"GOWORK=off",
		// A cache of its own keeps the made-up version out of the real one.
		// -trimpath lets the build cache serve it, wherever it is.
		"GOMODCACHE="+t.TempDir(),
		"GOFLAGS=-modcacherw -trimpath -buildvcs=false",
	)
}

type shell struct {
	t   *testing.T
	dir string
	env []string
}

// run returns the standard output of a command that must succeed.
func (s shell) run(name string, args ...string) string {
	s.t.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(s.t.Context(), name, args...)
	cmd.Dir, cmd.Env, cmd.Stderr = s.dir, s.env, &stderr
	out, err := cmd.Output()
	if err != nil {
		s.t.Fatalf("%s: %v\n%s%s", cmd, err, out, &stderr)
	}
	return string(out)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantText(t *testing.T, got, want string) {
	t.Helper()
	if !strings.Contains(got, want) {
		t.Errorf("%q is missing from:\n%s", want, got)
	}
}
