package rig

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
)

// The methods that most tests call, and the defaults.
const (
	ChargeMethod = testpb.Bank_Charge_FullMethodName
	RefundMethod = testpb.Bank_Refund_FullMethodName

	// The documented defaults, which tests on a fake clock use as they are.
	DefaultTTL          = 24 * time.Hour
	DefaultLease        = 10 * time.Second
	DefaultUnknownTTL   = 30 * 24 * time.Hour
	DefaultWait         = 5 * time.Second
	DefaultGrace        = time.Minute
	DefaultStoreTimeout = 2 * time.Second
)

// Options is a list of a guard's options.
type Options = []idempotency.Option

// A slow machine must not turn a wait into a refusal.
var (
	WaitLong  = idempotency.WithWait(MaxWait)
	SlowStore = idempotency.WithStoreTimeout(MaxWait)
)

// ShortLease is for tests that wait for a lease to lapse on the real clock.
const ShortLease = 150 * time.Millisecond

// SomeUUID is a key in the canonical form of a UUID.
const SomeUUID = "8e03978e-40d5-43e8-bc93-6894a57f9324"

// Encryption keys. The golden files use OldSecret.
var (
	OldSecret = bytes.Repeat([]byte{1}, 32)
	NewSecret = bytes.Repeat([]byte{2}, 32)
)

// Encrypted encrypts with OldSecret.
var Encrypted = Options{idempotency.WithEncryption(OldSecret)}

// Service is a set of replicas that share a store and a count of handler runs.
// Run n answers with the receipt "run n", so a second run shows in answers too.
type Service struct {
	T     *testing.T
	Store store.Store
	Runs  atomic.Int64

	// These shape the replicas that are started afterwards.
	Scope         func(context.Context) (string, error)
	Before, After []grpc.UnaryServerInterceptor
	ServerOptions []grpc.ServerOption
	Register      func(*grpc.Server)
	Unobserved    bool

	mu      sync.Mutex
	actions []Action
}

// NewService returns a service on st that has no replicas yet.
func NewService(t *testing.T, st store.Store) *Service {
	r := &Service{T: t, Store: st, Scope: idempotency.SharedScope}
	r.Register = func(srv *grpc.Server) {
		testpb.RegisterBankServer(srv, server{service: r})
		testpb.RegisterAnnotatedServer(srv, server{service: r})
	}
	return r
}

// Simulate runs test on a fake clock and a memstore. It fails if any goroutine
// is left behind.
func Simulate(t *testing.T, test func(t *testing.T, r *Service)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) { test(t, NewService(t, memstore.New())) })
}

// SimulateCase is Simulate as a subtest.
func SimulateCase(t *testing.T, name string, test func(t *testing.T, r *Service)) {
	t.Helper()
	t.Run(name, func(t *testing.T) { Simulate(t, test) })
}

// Script queues what the next runs do. Any further run succeeds.
func (r *Service) Script(steps ...Action) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.actions = append(r.actions, steps...)
}

// Handle is the handler of every method. It counts the run and takes the next action of the script.
func (r *Service) Handle(ctx context.Context) (*testpb.Response, error) {
	resp, next := &testpb.Response{Receipt: fmt.Sprint("run ", r.Runs.Add(1))}, FailWith(nil)
	r.mu.Lock()
	if len(r.actions) > 0 {
		next, r.actions = r.actions[0], r.actions[1:]
	}
	r.mu.Unlock()
	if err := next(ctx, resp); err != nil {
		return nil, err
	}
	return resp, nil
}

// Handler is Handle as a grpc.UnaryHandler.
func (r *Service) Handler(ctx context.Context, _ any) (any, error) { return r.Handle(ctx) }

// WantRuns checks how often the handler has run, on all replicas together.
func (r *Service) WantRuns(want int) {
	r.T.Helper()
	if got := r.Runs.Load(); got != int64(want) {
		r.T.Fatalf("the handler ran %d times, want %d", got, want)
	}
}

// Attempts notes the key of each attempt that reaches a server, or "" for none.
// The first lost of them get Unavailable in place of their answer.
func (r *Service) Attempts(lost int) *List[string] {
	var keys List[string]
	r.Before = append(r.Before, func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		keys.Add(append(metadata.ValueFromIncomingContext(ctx, "idempotency-key"), "")[0])
		n := len(keys.All())
		resp, err := next(ctx, req)
		if n <= lost {
			return nil, status.Error(codes.Unavailable, "the response was lost")
		}
		return resp, err
	})
	return &keys
}

// NewGuard returns a silent guard, for tests that make too many calls to go through a server.
func NewGuard(st store.Store, opts ...idempotency.Option) *idempotency.Guard {
	return Must(idempotency.New(st, idempotency.SharedScope, append(opts, idempotency.WithLogger(slog.New(slog.DiscardHandler)))...))
}

// CallDirectly calls Charge through g's interceptor, with no server.
func CallDirectly(ctx context.Context, g *idempotency.Guard, key string, req any, handler grpc.UnaryHandler) (any, error) {
	ctx = metadata.NewIncomingContext(ctx, metadata.MD{"idempotency-key": {key}})
	return g.UnaryServerInterceptor()(ctx, req, &grpc.UnaryServerInfo{FullMethod: ChargeMethod}, handler)
}
