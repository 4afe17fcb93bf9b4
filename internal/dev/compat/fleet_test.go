package compat_test

import (
	"context"
	"fmt"
	"net"
	"net/http"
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

// maxWait bounds each wait. A busy machine must not look like a failure.
const maxWait = time.Minute

const serverPackage = "./internal/dev/compat/server"

// buildToday returns the path of ./server, built with the working tree.
func buildToday(t *testing.T) string {
	binary := filepath.Join(t.TempDir(), "today")
	run(t, workingTree(t), "go", "build", "-o", binary, serverPackage)
	return binary
}

// buildRelease returns the path of today's ./server, built with a release's library.
func buildRelease(t *testing.T, release string) string {
	dir, tree, binary := checkOut(t, release), workingTree(t), filepath.Join(t.TempDir(), release)
	for _, pkg := range []string{serverPackage, "internal/dev/testpb"} {
		check(t, os.RemoveAll(filepath.Join(dir, pkg)))
		check(t, os.CopyFS(filepath.Join(dir, pkg), os.DirFS(filepath.Join(tree, pkg))))
	}
	var tags string
	if release == firstRelease {
		tags = "firstrelease"
	}
	run(t, dir, "go", "build", "-tags="+tags, "-o", binary, serverPackage)
	return binary
}

// fleet starts servers that share a store, a downstream service, and a ledger of their effects.
type fleet struct {
	t      *testing.T
	flags  []string
	ledger string
}

func newFleet(t *testing.T, flags ...string) fleet {
	path := filepath.Join(t.TempDir(), "ledger")
	ledger, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	check(t, err)
	t.Cleanup(func() { ledger.Close() })

	lis, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	check(t, err)
	srv := grpc.NewServer()
	testpb.RegisterBankServer(srv, payments{ledger: ledger})
	go func() { _ = srv.Serve(lis) }()
	t.Cleanup(srv.Stop)
	return fleet{t, append(flags, "-ledger", path, "-payments", lis.Addr().String()), path}
}

// payments is the downstream service. It has no guard, and notes the key of every call.
type payments struct {
	testpb.UnimplementedBankServer
	ledger *os.File
}

func (p payments) Charge(ctx context.Context, req *testpb.Request) (*testpb.Response, error) {
	_, err := fmt.Fprintln(p.ledger, req.Account+"/downstream", metadata.ValueFromIncomingContext(ctx, idempotency.KeyHeader))
	return new(testpb.Response), err
}

// effects has the ledger's lines by their first word. For a key, they are the
// process id behind each of its effects.
func (f fleet) effects() map[string][]string {
	effects := map[string][]string{}
	for line := range strings.Lines(read(f.t, f.ledger)) {
		name, rest, _ := strings.Cut(line, " ")
		effects[name] = append(effects[name], rest)
	}
	return effects
}

func (f fleet) wantEffects(key string, want int) {
	f.t.Helper()
	if got := len(f.effects()[key]); got != want {
		f.t.Errorf("%s took effect %d times, want %d", key, got, want)
	}
}

type server struct {
	t    *testing.T
	name string
	conn *grpc.ClientConn
	url  string
	http *http.Client
}

func (f fleet) start(binary string) server {
	t, name := f.t, filepath.Base(binary)
	stdout, w, err := os.Pipe()
	check(t, err)
	defer stdout.Close()
	var stderr strings.Builder
	cmd := command(t, "", binary, f.flags...)
	cmd.Stdout, cmd.Stderr = w, &stderr
	process, err := servers.Spawn(cmd)
	w.Close()
	check(t, err)
	t.Cleanup(func() {
		if process.Kill(); t.Failed() {
			t.Logf("the log of %s:\n%s", name, &stderr)
		}
	})

	check(t, stdout.SetReadDeadline(time.Now().Add(maxWait)))
	var grpcAddr, httpAddr string
	if _, err := fmt.Fscanln(stdout, &grpcAddr, &httpAddr); err != nil {
		t.Fatalf("%s did not start: %v", name, err)
	}
	conn, err := grpc.NewClient(grpcAddr, grpc.WithTransportCredentials(insecure.NewCredentials()))
	check(t, err)
	t.Cleanup(func() { conn.Close() })
	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 32}}
	t.Cleanup(client.CloseIdleConnections)
	return server{t, name, conn, "http://" + httpAddr, client}
}
