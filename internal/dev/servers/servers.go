// Package servers runs real Redis and PostgreSQL servers, and a proxy that
// breaks the connections to them, for tests and for the measuring commands.
//
// Every server listens on a loopback port of its own and keeps its files in a
// temporary directory, which Close removes. On Linux a server also dies with
// the process that started it. Package servertest wraps these for tests.
package servers

import (
	"errors"
	"fmt"
	"net/url"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"time"
)

// patience bounds every wait for a server. It is far above the usual time,
// because a busy machine must not look like a failure.
const patience = 90 * time.Second

// ErrMissing marks a failure to find a server's binary.
var ErrMissing = errors.New("not installed")

// LookPath finds a binary by its path, on PATH, or where Debian keeps the
// server programs that it leaves off PATH. Its error is an [ErrMissing].
func LookPath(name string) (string, error) {
	candidates := []string{name}
	if filepath.Base(name) == name {
		for _, dir := range append(debianPostgresDirs(), "/usr/sbin") {
			candidates = append(candidates, filepath.Join(dir, name))
		}
	}
	for _, candidate := range candidates {
		if path, err := exec.LookPath(candidate); err == nil {
			return filepath.Abs(path)
		}
	}
	return "", fmt.Errorf("%s is %w", name, ErrMissing)
}

// debianPostgresDirs lists the newest version first.
func debianPostgresDirs() []string {
	dirs, _ := filepath.Glob("/usr/lib/postgresql/*/bin") // The only error is a malformed pattern.
	version := func(dir string) int {
		major, _ := strconv.Atoi(filepath.Base(filepath.Dir(dir))) // "9.6" sorts last, as it should.
		return major
	}
	slices.SortFunc(dirs, func(a, b string) int { return version(b) - version(a) })
	return dirs
}

// Via returns a server's URL with addr, such as a [Proxy]'s or a [PgBouncer]'s,
// as its host. It panics if the URL is malformed.
func Via(serverURL, addr string) string {
	u, err := url.Parse(serverURL)
	if err != nil {
		panic(err)
	}
	u.Host = addr
	return u.String()
}

// poll calls check until it returns nil, and gives its last error if it never does.
func poll(what string, check func() error) error {
	deadline := time.Now().Add(patience)
	for {
		err := check()
		if err == nil {
			return nil
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("waiting for %s: %w", what, err)
		}
		time.Sleep(20 * time.Millisecond)
	}
}
