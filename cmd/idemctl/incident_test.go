package main

import (
	"context"
	"encoding/hex"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// TestIncident follows docs/operations.md. It uses the real binary, which unlike
// this test knows the service only from a descriptor set.
func TestIncident(t *testing.T) {
	servertest.Slow(t, "waits for leases to lapse")
	binary := filepath.Join(t.TempDir(), "idemctl")
	if out, err := exec.Command("go", "build", "-buildvcs=false", "-o", binary, ".").CombinedOutput(); err != nil {
		t.Fatalf("go build: %v\n%s", err, out)
	}
	t.Run("redis", func(t *testing.T) {
		url := servertest.Redis(t).URL
		incident(t, url, operator(t, binary, "IDEMCTL_REDIS="+url))
	})
	t.Run("postgres", func(t *testing.T) {
		url := newDatabase(t)
		idemctl := operator(t, binary, "IDEMCTL_POSTGRES="+url)
		idemctl(exitOK, "migrate")
		incident(t, url, idemctl)
	})
}

func incident(t *testing.T, url string, idemctl func(exitCode, ...string) string) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	victim, survivor := startBank(t, url), startBank(t, url)
	_, err := survivor.Charge(ctx, &testpb.Request{}) // an earlier customer
	check(t, err)
	const unknownSeries = `idempotency_unknown_total{cause="crash",needs="operator"}`
	contains(t, survivor.scrape(t), unknownSeries+" 0")

	// The server dies after the money has moved.
	ctx = idempotency.ContextWithKey(ctx, "order-17")
	req := &testpb.Request{Amount: 4200, Note: "hang"}
	failed := make(chan error, 1)
	go func() {
		_, err := victim.Charge(ctx, req)
		failed <- err
	}()
	for len(victim.charges(t)) == 0 {
		check(t, ctx.Err())
		time.Sleep(5 * time.Millisecond)
	}
	contains(t, idemctl(exitState, "release", "shared", charge, "order-17", "--yes"), "the key is running")
	victim.process.Kill()
	if err := <-failed; status.Code(err) != codes.Unavailable {
		t.Fatalf("the first attempt ended with %v", err)
	}

	// The retry waits out the lease and is refused, which raises the alarm.
	if _, err := survivor.Charge(ctx, req); idempotency.Reason(err) != idempotency.ReasonOutcomeUnknown {
		t.Fatalf("the retry ended with %v", err)
	}
	contains(t, survivor.scrape(t), unknownSeries+" 1")
	contains(t, readFile(t, survivor.log), `level=WARN msg="idempotency: a call's outcome is unknown" method=`+charge+" scope=shared key=order-17")

	// The operator finds the charge at the bank by its ID, and gives the answer.
	listed := decode[[]entryJSON](t, idemctl(exitOK, "unknown", "--json"))
	if len(listed) != 1 || listed[0].ID != victim.charges(t)[0] || listed[0].Cause != "crash" || listed[0].Error != nil {
		t.Fatalf("listed %+v, but the bank has %v", listed, victim.charges(t))
	}
	e, set := listed[0], descriptorSet(t)
	resolve := []string{"resolve", e.Scope, e.Method, e.Key, "-d", set, "--response", `{"receipt": "ch_1", "amount": 4200}`}
	contains(t, idemctl(exitUsage, resolve...), "no terminal")
	contains(t, idemctl(exitOK, append(resolve, "--yes", "--started", e.Started)...), "decision=settled")
	contains(t, idemctl(exitOK, "show", e.Scope, e.Method, e.Key, "-d", set), `{"receipt":"ch_1","amount":"4200"}`)
	contains(t, idemctl(exitOK, "unknown"), "No key is unknown")

	var header metadata.MD
	resp, err := survivor.Charge(ctx, req, grpc.Header(&header))
	check(t, err)
	if resp.GetReceipt() != "ch_1" || resp.GetAmount() != 4200 || len(header.Get(idempotency.ReplayedHeader)) != 1 {
		t.Errorf("the last retry got %v with headers %v", resp, header)
	}
	all := strings.Join(append(victim.charges(t), survivor.charges(t)...), " ")
	if runs := strings.Count(all, e.ID); runs != 1 {
		t.Errorf("the handler ran %d times", runs)
	}
}

// operator returns a function that runs the binary and returns what it printed.
func operator(t *testing.T, binary, storeVariable string) func(exitCode, ...string) string {
	return func(want exitCode, args ...string) string {
		t.Helper()
		var stdout, stderr strings.Builder
		cmd := exec.CommandContext(t.Context(), binary, args...)
		cmd.Env = []string{storeVariable, "IDEMCTL_KEYS=" + hex.EncodeToString(newKey)}
		cmd.Stdout, cmd.Stderr = &stdout, &stderr
		err := cmd.Run()
		if cmd.ProcessState.ExitCode() != int(want) {
			t.Fatalf("idemctl %q: %v, want exit code %d\n%s%s", args, err, want, &stdout, &stderr)
		}
		if want != exitOK {
			return stderr.String()
		}
		return stdout.String()
	}
}

// bankProcess is a server in a process of its own, and a client of it.
type bankProcess struct {
	testpb.BankClient
	process              *servers.Process
	metrics, ledger, log string
}

func startBank(t *testing.T, url string) *bankProcess {
	cmd := exec.Command(os.Args[0])
	cmd.Env = append(os.Environ(), envStore+"="+url)
	var addrs [2]string
	for i := range addrs {
		listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
		check(t, err)
		defer listener.Close()
		file, err := listener.File()
		check(t, err)
		defer file.Close()
		addrs[i], cmd.ExtraFiles = listener.Addr().String(), append(cmd.ExtraFiles, file)
	}
	stdout, err := os.CreateTemp(t.TempDir(), "ledger")
	check(t, err)
	defer stdout.Close()
	stderr, err := os.CreateTemp(t.TempDir(), "log")
	check(t, err)
	defer stderr.Close()
	cmd.Stdout, cmd.Stderr = stdout, stderr
	process, err := servers.Spawn(cmd)
	check(t, err)

	conn, err := grpc.NewClient(addrs[0], grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithUnaryInterceptor(idempotency.UnaryClientInterceptor()))
	check(t, err)
	t.Cleanup(func() {
		_ = conn.Close()
		process.Kill()
		if t.Failed() {
			t.Logf("server log:\n%s", readFile(t, stderr.Name()))
		}
	})
	return &bankProcess{testpb.NewBankClient(conn), process, "http://" + addrs[1], stdout.Name(), stderr.Name()}
}

func (b *bankProcess) charges(t *testing.T) []string { return strings.Fields(readFile(t, b.ledger)) }

func (b *bankProcess) scrape(t *testing.T) string {
	resp, err := http.Get(b.metrics)
	check(t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	check(t, err)
	return string(body)
}

func readFile(t *testing.T, path string) string {
	data, err := os.ReadFile(path)
	check(t, err)
	return string(data)
}
