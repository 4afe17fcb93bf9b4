package rig

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"runtime"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/test/bufconn"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/core"
)

// Replica is a gRPC server with a guard of its own, and a plain client of it.
type Replica struct {
	Caller
	Service  *Service
	Guard    *idempotency.Guard
	Store    *FaultyStore
	Listener *bufconn.Listener
	Server   *grpc.Server
	Events   List[idempotency.Event]
}

// Pair starts two replicas with the same options.
func (r *Service) Pair(opts ...idempotency.Option) (a, b *Replica) {
	r.T.Helper()
	return r.Replica(opts...), r.Replica(opts...)
}

// Replica starts a replica, which stops with the test. The test fails if
// the replica's guard has work left after Close.
func (r *Service) Replica(opts ...idempotency.Option) *Replica {
	r.T.Helper()
	p := &Replica{Service: r, Store: NewFaultyStore(r.T, r.Store), Listener: bufconn.Listen(64 << 10)}
	opts = append(Options{idempotency.WithLogger(slog.New(slog.DiscardHandler))}, opts...)
	var chain []grpc.UnaryServerInterceptor
	if !r.Unobserved {
		opts = append(opts, idempotency.WithObserver(p.observe))
		chain = append(chain, r.checkEndings)
	}
	p.Guard = Must(idempotency.New(p.Store, r.Scope, opts...))
	chain = append(append(chain, r.Before...), p.Guard.UnaryServerInterceptor(), countUnguarded)
	srv := grpc.NewServer(append([]grpc.ServerOption{
		grpc.ChainUnaryInterceptor(append(chain, r.After...)...),
		grpc.ChainStreamInterceptor(p.Guard.StreamServerInterceptor()),
		grpc.WaitForHandlers(true),
	}, r.ServerOptions...)...)
	p.Server = srv
	r.Register(srv)
	go func() { _ = srv.Serve(p.Listener) }()
	r.T.Cleanup(func() {
		srv.Stop()
		ctx, cancel := context.WithTimeout(context.WithoutCancel(r.T.Context()), MaxWait)
		defer cancel()
		err, stats := p.Guard.Close(ctx), p.Guard.Stats()
		stats.DroppedObservations, stats.EvictedNotes = 0, 0 // which are totals
		if err != nil || stats != (idempotency.Stats{}) {
			r.T.Errorf("after the test, Close = %v and Stats = %+v", err, stats)
		}
	})
	p.Caller = p.Dial()
	return p
}

// Deploy starts a replica that counts as a new build of the program.
func (r *Service) Deploy(opts ...idempotency.Option) *Replica {
	p := r.Replica(opts...)
	guard, _ := core.Open(p.Guard)
	guard.Engine.Build = rand.Text()
	p.Guard.Stats() // takes the resumer's lock, which orders that write before any resumed run
	return p
}

// Dial opens another connection to the replica.
func (p *Replica) Dial(opts ...grpc.DialOption) Caller {
	conn := Must(grpc.NewClient("passthrough:///replica", append([]grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return p.Listener.DialContext(ctx) }),
	}, opts...)...))
	p.Service.T.Cleanup(func() { _ = conn.Close() })
	return Caller{p.Service.T, conn, p.awaitFirstSaves}
}

// Client is Dial with client interceptors.
func (p *Replica) Client(chain ...grpc.UnaryClientInterceptor) Caller {
	return p.Dial(grpc.WithChainUnaryInterceptor(chain...))
}

func (p *Replica) observe(ctx context.Context, e idempotency.Event) {
	p.Events.Add(e)
	if e.Final && !e.Observed {
		CountEnding(ctx)
	}
}

// Inspect looks at a key of Charge, which must be in the given state.
func (p *Replica) Inspect(key string, want idempotency.State) idempotency.Entry {
	p.T.Helper()
	e, err := p.Guard.Inspect(p.T.Context(), "shared", ChargeMethod, key)
	if err != nil || e.State != want {
		p.T.Fatalf("key %q is %q (error %v), want %q", key, e.State, err, want)
	}
	return e
}

// awaitFirstSaves lets no fake time pass while the store is well.
func (p *Replica) awaitFirstSaves() {
	for p.Guard.Stats().Saving > 0 {
		runtime.Gosched()
		if p.Store.fault.Load() != nil && p.Store.testCtx.Err() == nil {
			time.Sleep(time.Millisecond)
		}
	}
}

// AwaitSaves waits until the guard has saved every answer, retries included.
func (p *Replica) AwaitSaves() {
	p.T.Helper()
	Eventually(p.T, "no save is pending", func() bool { s := p.Guard.Stats(); return s.Saving+s.PendingSaves == 0 })
}

// AwaitWaiters waits until exactly n duplicates wait at this replica.
func (p *Replica) AwaitWaiters(n int) {
	p.T.Helper()
	Eventually(p.T, fmt.Sprint(n, " duplicates wait"), func() bool { return p.Guard.Stats().Waiting == n })
}

// WantDecisions checks the decisions of all events so far, and returns the events.
func (p *Replica) WantDecisions(want ...idempotency.Decision) []idempotency.Event {
	p.T.Helper()
	var got []idempotency.Decision
	events := p.Events.All()
	for _, e := range events {
		got = append(got, e.Decision)
	}
	WantEqual(p.T, "decisions", got, want)
	return events
}

// LeaveUnknown spends one run on making key unknown.
func (p *Replica) LeaveUnknown(key string) {
	p.T.Helper()
	p.Service.Script(FailWith(ErrInDoubt))
	p.Charge(key).WantRefusal(idempotency.ReasonOutcomeUnknown)
}

// WantSettle checks the error that Settle returns.
func (p *Replica) WantSettle(e idempotency.Entry, v idempotency.Verdict, want error) {
	p.T.Helper()
	if err := p.Guard.Settle(p.T.Context(), e, v); !errors.Is(err, want) {
		p.T.Fatalf("Settle = %v, want %v", err, want)
	}
}

type endingsKey struct{}

// checkEndings holds every call of every test to one rule: it goes to the
// handler unguarded, or has exactly one Final event.
func (r *Service) checkEndings(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	var endings atomic.Int64
	defer func() {
		if n := endings.Load(); n != 1 {
			r.T.Errorf("a call to %s had %d Final events", info.FullMethod, n)
		}
	}()
	return next(context.WithValue(ctx, endingsKey{}, &endings), req)
}

func countUnguarded(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	if _, guarded := idempotency.FromContext(ctx); !guarded {
		CountEnding(ctx)
	}
	return next(ctx, req)
}

// CountEnding counts one ending of the call in ctx. A test's interceptor that
// ends a call itself, before the guard sees it, must call it.
func CountEnding(ctx context.Context) {
	if endings, ok := ctx.Value(endingsKey{}).(*atomic.Int64); ok {
		endings.Add(1)
	}
}
