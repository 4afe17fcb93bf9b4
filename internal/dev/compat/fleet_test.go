package compat_test

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// patience bounds each wait. A busy machine must not look like a failure.
const patience = time.Minute

// buildServers returns the paths of ./server, built with each tree.
func buildServers(t *testing.T) (old, today string) {
	const pkg = "./internal/dev/compat/server"
	dir, bin := checkOutRelease(t), t.TempDir()
	check(t, os.RemoveAll(filepath.Join(dir, pkg))) // A later release has its own.
	check(t, os.CopyFS(filepath.Join(dir, pkg), os.DirFS("server")))
	old, today = filepath.Join(bin, "release"), filepath.Join(bin, "today")
	run(t, dir, "go", "build", "-o", old, pkg)
	run(t, workingTree(t), "go", "build", "-o", today, pkg)
	return old, today
}

// fleet starts servers that share a store, and a ledger of their effects.
type fleet struct {
	t      *testing.T
	flags  []string
	ledger string
}

// effects lists, for each key, the process id behind each of its effects.
func (f fleet) effects() map[string][]string {
	effects := map[string][]string{}
	for line := range strings.Lines(read(f.t, f.ledger)) {
		key, pid, _ := strings.Cut(line, " ")
		effects[key] = append(effects[key], pid)
	}
	return effects
}

type server struct {
	t    *testing.T
	name string
	conn *grpc.ClientConn
}

func (f fleet) start(binary string) server {
	t, name := f.t, filepath.Base(binary)
	stdout, w, err := os.Pipe()
	check(t, err)
	defer stdout.Close()
	var stderr strings.Builder
	cmd := command(t, "", binary, append([]string{"-ledger", f.ledger}, f.flags...)...)
	cmd.Stdout, cmd.Stderr = w, &stderr
	process, err := servers.Spawn(cmd)
	w.Close()
	check(t, err)
	t.Cleanup(func() {
		if process.Kill(); t.Failed() {
			t.Logf("the log of %s:\n%s", name, &stderr)
		}
	})

	check(t, stdout.SetReadDeadline(time.Now().Add(patience)))
	addr, err := bufio.NewReader(stdout).ReadString('\n')
	if err != nil {
		t.Fatalf("%s did not start: %v", name, err)
	}
	conn, err := grpc.NewClient(strings.TrimSpace(addr), grpc.WithTransportCredentials(insecure.NewCredentials()))
	check(t, err)
	t.Cleanup(func() { conn.Close() })
	return server{t, name, conn}
}

// call is a request, and how its handler ends if it runs.
type call struct {
	method, key, ending string
	req                 *testpb.Request
}

func (c call) endingWith(ending string) call {
	c.ending = ending
	return c
}

type result struct {
	resp            *testpb.Response
	err             error
	header, trailer metadata.MD
}

func (r result) String() string {
	return fmt.Sprintf("receipt %q, error %v, header %q, trailer %q", r.resp.Receipt, r.err, r.header, r.trailer)
}

// send retries for as long as the guard asks it to.
func (s server) send(c call) result {
	ctx, cancel := context.WithTimeout(s.t.Context(), patience)
	defer cancel()
	ctx = metadata.AppendToOutgoingContext(ctx, idempotency.KeyHeader, c.key, "ending", c.ending)
	for ; ; time.Sleep(10 * time.Millisecond) {
		r := result{resp: new(testpb.Response)}
		r.err = s.conn.Invoke(ctx, c.method, c.req, r.resp, grpc.Header(&r.header), grpc.Trailer(&r.trailer))
		if reason := idempotency.Reason(r.err); reason != idempotency.ReasonInProgress && reason != idempotency.ReasonStoreUnavailable {
			return r
		}
	}
}
