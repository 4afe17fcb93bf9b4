package compat_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
)

// The releases, by commit. The working tree must keep the API of the latest, and
// must share a store with each.
const (
	firstRelease  = "1b629ba"
	latestRelease = "ab89550"
)

// checkOut returns a temporary copy of a release.
func checkOut(t *testing.T, release string) string {
	servertest.Slow(t, "builds a release")
	git := servertest.Binary(t, "git")
	if command(t, workingTree(t), git, "cat-file", "-e", release).Run() != nil {
		servertest.Missing(t, "a clone whose history has commit "+release)
	}
	archive, dir := filepath.Join(t.TempDir(), "release.tar"), t.TempDir()
	run(t, workingTree(t), git, "archive", "--output", archive, release)
	run(t, dir, "tar", "-xf", archive)
	return dir
}

func workingTree(t *testing.T) string {
	root, err := filepath.Abs("../../..")
	check(t, err)
	servertest.DependOnTree(t, root)
	return root
}

func command(t *testing.T, dir, name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), name, args...)
	// -trimpath lets the build cache serve the release, wherever its copy is.
	cmd.Dir, cmd.Env = dir, append(os.Environ(), "GOFLAGS=-trimpath -buildvcs=false", "GOWORK=off")
	return cmd
}

// run returns the standard output of a command that must succeed.
func run(t *testing.T, dir, name string, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := command(t, dir, name, args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", cmd, err, out, &stderr)
	}
	return string(out)
}

func read(t *testing.T, path ...string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(path...))
	check(t, err)
	return string(data)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
