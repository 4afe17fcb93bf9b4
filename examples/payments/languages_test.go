package main

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/idempotency/idempotency"
	pb "github.com/idempotency/idempotency/examples/payments/paymentsv1"
	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	idempotencyv1 "github.com/idempotency/idempotency/proto/idempotency/v1"
)

const replayedLine = idempotency.ReplayedHeader + ": true"

// mishap is the example behind a network that breaks during a charge, after its
// ledger entry and before its response.
type mishap struct {
	addr       string
	ledger     ledger
	inProgress atomic.Int32 // how many calls were refused as such
}

// startMishap starts one. If slow, the charge goes on running until a retry has
// been told that it is in progress.
func startMishap(t *testing.T, slow bool) *mishap {
	m := &mishap{}
	var proxy atomic.Pointer[servers.Proxy]
	refused, signal := context.WithCancel(t.Context())
	t.Cleanup(signal)

	srv, l := startTapped(t, config{}, func(e entry, add func(entry) error) error {
		err := add(e)
		proxy.Load().DropConnections()
		if slow {
			<-refused.Done()
		}
		return err
	}, idempotency.WithObserver(func(_ context.Context, e idempotency.Event) {
		if e.Final && e.Reason == idempotency.ReasonInProgress {
			m.inProgress.Add(1)
			signal()
		}
	}))
	proxy.Store(servertest.Proxy(t, srv.addr))
	m.addr, m.ledger = proxy.Load().Addr, l
	return m
}

func eachMishap(t *testing.T, test func(t *testing.T, m *mishap, slow bool)) {
	for name, slow := range map[string]bool{"lost response": false, "call in progress": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m := startMishap(t, slow)
			test(t, m, slow)
			if slow && m.inProgress.Load() == 0 {
				t.Error("no retry met the call in progress")
			}
		})
	}
}

// documented returns the first block of code in a language on a page of the manual.
func documented(t *testing.T, name, language string) string {
	t.Helper()
	page, err := os.ReadFile("../../docs/" + name)
	check(t, err)
	_, rest, found := strings.Cut(string(page), "```"+language+"\n")
	if !found {
		t.Fatalf("docs/%s has no %s block", name, language)
	}
	block, _, _ := strings.Cut(rest, "```")
	return block
}

func runClient(t *testing.T, name string, args ...string) (string, error) {
	cmd := exec.CommandContext(t.Context(), name, args...)
	cmd.Env = append(os.Environ(), "no_grpc_proxy=127.0.0.1", "NO_PROXY=127.0.0.1")
	out, err := cmd.CombinedOutput()
	return string(out), err
}

func TestGrpcurl(t *testing.T) {
	t.Parallel()
	servertest.Binary(t, "grpcurl")
	eachMishap(t, func(t *testing.T, m *mishap, slow bool) {
		script := strings.ReplaceAll(documented(t, "clients.md", "sh"), "localhost:50051", m.addr)
		attempt := func(wantSuccess bool, wants ...string) {
			t.Helper()
			out, err := runClient(t, "sh", "-c", script)
			if (err == nil) != wantSuccess {
				t.Fatalf("grpcurl ended with the error %v:\n%s", err, out)
			}
			wantText(t, out, wants...)
		}
		attempt(false, "Unavailable")
		if slow {
			attempt(false, "Unavailable", "still running")
		}
		attempt(true, replayedLine, onlyEntry(t, m.ledger))
		onlyEntry(t, m.ledger)
	})
}

// python is the first python3 on PATH that has the libraries, or "".
var python = sync.OnceValue(func() string {
	for _, dir := range filepath.SplitList(os.Getenv("PATH")) {
		path, err := exec.LookPath(filepath.Join(dir, "python3"))
		if err == nil && exec.Command(path, "-c", "import grpc, google.protobuf").Run() == nil {
			return path
		}
	}
	return ""
})

func TestPython(t *testing.T) {
	t.Parallel()
	if python() == "" {
		servertest.Missing(t, "a python3 with grpcio and protobuf")
	}
	descriptors := writeDescriptors(t)
	eachMishap(t, func(t *testing.T, m *mishap, _ bool) {
		out, err := runClient(t, python(), "testdata/client.py", m.addr, descriptors, documented(t, "clients.md", "json"))
		if err != nil {
			t.Fatalf("%v:\n%s", err, out)
		}
		wantText(t, out, replayedLine, onlyEntry(t, m.ledger))
	})
}

func TestKeyServiceWithGrpcurl(t *testing.T) {
	t.Parallel()
	servertest.Binary(t, "grpcurl")
	srv, l := startTapped(t, config{}, func(e entry, add func(entry) error) error { return add(e) })
	run := func(page, key, age string) string {
		now := time.Now().UTC().Format(time.RFC3339Nano)
		script := strings.NewReplacer("localhost:50051", srv.addr, "invoice-17", key, "90s", age, "2027-01-05T09:30:00Z", now).Replace(documented(t, page, "sh"))
		out, _ := runClient(t, "sh", "-c", script)
		return out
	}
	wantText(t, run("cancel.md", "older than the store", "90s"), "KEY_STATE_UNKNOWN")
	wantText(t, run("cancel.md", "delayed", "0s"), "InvalidArgument", "both first_sent and age")
	wantText(t, run("cancel.md", "delayed", "0.001s"), "KEY_STATE_CANCELLED")
	wantText(t, run("clients.md", "delayed", ""), "FailedPrecondition", "was cancelled")
	run("clients.md", "paid", "")
	wantText(t, run("cancel.md", "paid", "90s"), "KEY_STATE_SUCCEEDED", onlyEntry(t, l))
}

func TestKeyServiceFromPython(t *testing.T) {
	t.Parallel()
	if python() == "" {
		servertest.Missing(t, "a python3 with grpcio and protobuf")
	}
	srv, l := startTapped(t, config{}, func(e entry, add func(entry) error) error { return add(e) })
	out, err := runClient(t, python(), "testdata/keys.py", srv.addr, writeDescriptors(t))
	if err != nil {
		t.Fatalf("%v:\n%s", err, out)
	}
	wantText(t, out, "paid: KEY_STATE_SUCCEEDED "+onlyEntry(t, l), "another caller's: KEY_STATE_ABSENT",
		"delayed: KEY_STATE_CANCELLED", "its call: FAILED_PRECONDITION", "a year old: KEY_STATE_UNKNOWN")
}

func writeDescriptors(t *testing.T) string {
	var set descriptorpb.FileDescriptorSet
	for _, file := range []protoreflect.FileDescriptor{
		descriptorpb.File_google_protobuf_descriptor_proto,
		durationpb.File_google_protobuf_duration_proto,
		idempotencyv1.File_idempotency_v1_options_proto,
		anypb.File_google_protobuf_any_proto,
		timestamppb.File_google_protobuf_timestamp_proto,
		idempotencyv1.File_idempotency_v1_keys_proto,
		pb.File_payments_v1_payments_proto,
	} {
		set.File = append(set.File, protodesc.ToFileDescriptorProto(file))
	}
	b, err := proto.Marshal(&set)
	check(t, err)
	path := filepath.Join(t.TempDir(), "payments.binpb")
	check(t, os.WriteFile(path, b, 0o600))
	return path
}
