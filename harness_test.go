package idempotency_test

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
)

const (
	chargeMethod = testpb.Bank_Charge_FullMethodName
	refundMethod = testpb.Bank_Refund_FullMethodName

	// The documented defaults, which tests on a fake clock use as they are.
	defaultTTL          = 24 * time.Hour
	defaultLease        = 10 * time.Second
	defaultWait         = 5 * time.Second
	defaultGrace        = time.Minute
	defaultStoreTimeout = 2 * time.Second
)

type options = []idempotency.Option

// rig is one service: its replicas share a store and a count of handler runs.
// Run n answers with the receipt "run n", so a second run shows in answers too.
type rig struct {
	t     *testing.T
	store store.Store
	runs  atomic.Int64

	// These shape the replicas that are started afterwards.
	scope         func(context.Context) (string, error)
	before, after []grpc.UnaryServerInterceptor
	serverOptions []grpc.ServerOption
	register      func(*grpc.Server)
	unobserved    bool

	mu    sync.Mutex
	steps []step
}

// step is what one run of the handler does. It may change resp.
type step func(ctx context.Context, resp *testpb.Response) error

func failWith(err error) step {
	return func(context.Context, *testpb.Response) error { return err }
}

func newRig(t *testing.T, st store.Store) *rig {
	r := &rig{t: t, store: st, scope: idempotency.SharedScope}
	r.register = func(srv *grpc.Server) {
		testpb.RegisterBankServer(srv, rigService{rig: r})
		testpb.RegisterAnnotatedServer(srv, rigService{rig: r})
	}
	return r
}

// simulate runs test on a fake clock and a memstore. It fails if any goroutine
// is left behind.
func simulate(t *testing.T, test func(t *testing.T, r *rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) { test(t, newRig(t, memstore.New())) })
}

func simulateCase(t *testing.T, name string, test func(t *testing.T, r *rig)) {
	t.Helper()
	t.Run(name, func(t *testing.T) { simulate(t, test) })
}

// script queues what the next runs do. Any further run succeeds.
func (r *rig) script(steps ...step) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.steps = append(r.steps, steps...)
}

func (r *rig) handle(ctx context.Context) (*testpb.Response, error) {
	resp, next := &testpb.Response{Receipt: fmt.Sprint("run ", r.runs.Add(1))}, failWith(nil)
	r.mu.Lock()
	if len(r.steps) > 0 {
		next, r.steps = r.steps[0], r.steps[1:]
	}
	r.mu.Unlock()
	if err := next(ctx, resp); err != nil {
		return nil, err
	}
	return resp, nil
}

func (r *rig) wantRuns(want int) {
	r.t.Helper()
	if got := r.runs.Load(); got != int64(want) {
		r.t.Fatalf("the handler ran %d times, want %d", got, want)
	}
}

// replica is a gRPC server with a guard of its own, and a plain client of it.
type replica struct {
	caller
	rig      *rig
	guard    *idempotency.Guard
	link     *link
	listener *bufconn.Listener
	server   *grpc.Server
	events   journal[idempotency.Event]
}

func (r *rig) pair(opts ...idempotency.Option) (a, b *replica) {
	r.t.Helper()
	return r.replica(opts...), r.replica(opts...)
}

func (r *rig) replica(opts ...idempotency.Option) *replica {
	r.t.Helper()
	p := &replica{rig: r, link: &link{Store: r.store, test: r.t.Context()}, listener: bufconn.Listen(64 << 10)}
	opts = append(options{idempotency.WithLogger(slog.New(slog.DiscardHandler))}, opts...)
	var chain []grpc.UnaryServerInterceptor
	if !r.unobserved {
		opts = append(opts, idempotency.WithObserver(p.observe))
		chain = append(chain, r.checkEndings)
	}
	p.guard = must(idempotency.New(p.link, r.scope, opts...))
	chain = append(append(chain, r.before...), p.guard.UnaryServerInterceptor(), countUnguarded)
	srv := grpc.NewServer(append([]grpc.ServerOption{
		grpc.ChainUnaryInterceptor(append(chain, r.after...)...),
		grpc.ChainStreamInterceptor(p.guard.StreamServerInterceptor()),
		grpc.WaitForHandlers(true),
	}, r.serverOptions...)...)
	p.server = srv
	r.register(srv)
	go func() { _ = srv.Serve(p.listener) }()
	r.t.Cleanup(func() {
		srv.Stop()
		ctx, cancel := context.WithTimeout(context.WithoutCancel(r.t.Context()), patience)
		defer cancel()
		if err := p.guard.Close(ctx); err != nil || p.guard.Stats() != (idempotency.Stats{}) {
			r.t.Errorf("after the test, Close = %v and Stats = %+v", err, p.guard.Stats())
		}
	})
	p.caller = p.dial()
	return p
}

func (p *replica) dial(opts ...grpc.DialOption) caller {
	conn := must(grpc.NewClient("passthrough:///replica", append([]grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return p.listener.DialContext(ctx) }),
	}, opts...)...))
	p.rig.t.Cleanup(func() { _ = conn.Close() })
	return caller{p.rig.t, conn, p.awaitFirstSaves}
}

func (p *replica) client(chain ...grpc.UnaryClientInterceptor) caller {
	return p.dial(grpc.WithChainUnaryInterceptor(chain...))
}

type endingsKey struct{}

// checkEndings holds every call of every test to one rule: it goes to the
// handler unguarded, or has exactly one Final event.
func (r *rig) checkEndings(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	var endings atomic.Int64
	defer func() {
		if n := endings.Load(); n != 1 {
			r.t.Errorf("a call to %s had %d Final events", info.FullMethod, n)
		}
	}()
	return next(context.WithValue(ctx, endingsKey{}, &endings), req)
}

func countEnding(ctx context.Context) {
	if endings, ok := ctx.Value(endingsKey{}).(*atomic.Int64); ok {
		endings.Add(1)
	}
}

func countUnguarded(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	if _, guarded := idempotency.FromContext(ctx); !guarded {
		countEnding(ctx)
	}
	return next(ctx, req)
}

func (p *replica) observe(ctx context.Context, e idempotency.Event) {
	p.events.add(e)
	if e.Final {
		countEnding(ctx)
	}
}

// inspect looks at a key of Charge, which must be in the given state.
func (p *replica) inspect(key string, want idempotency.State) idempotency.Entry {
	p.t.Helper()
	e, err := p.guard.Inspect(p.t.Context(), "shared", chargeMethod, key)
	if err != nil || e.State != want {
		p.t.Fatalf("key %q is %q (error %v), want %q", key, e.State, err, want)
	}
	return e
}

// awaitFirstSaves lets no fake time pass while the store is well.
func (p *replica) awaitFirstSaves() {
	for p.guard.Stats().Saving > 0 {
		if runtime.Gosched(); p.link.fault.Load() != nil && p.link.test.Err() == nil {
			time.Sleep(time.Millisecond)
		}
	}
}

func (p *replica) awaitSaves() {
	p.t.Helper()
	eventually(p.t, "no save is pending", func() bool { s := p.guard.Stats(); return s.Saving+s.PendingSaves == 0 })
}

func (p *replica) awaitWaiters(n int) {
	p.t.Helper()
	eventually(p.t, fmt.Sprint(n, " duplicates wait"), func() bool { return p.guard.Stats().Waiting == n })
}

// running is a call whose handler has been entered, and stays there.
type running struct {
	ctx    context.Context // the handler's
	next   chan step
	result <-chan result
}

func (p *replica) begin(key string) running {
	p.t.Helper()
	return p.rig.hold(func() result { return p.charge(key) })
}

func (r *rig) hold(call func() result) running {
	r.t.Helper()
	entered, next := make(chan context.Context, 1), make(chan step, 1)
	r.script(func(ctx context.Context, resp *testpb.Response) error {
		entered <- ctx
		select {
		case last := <-next:
			return last(ctx, resp)
		case <-r.t.Context().Done():
			return status.Error(codes.Aborted, "the test is over")
		}
	})
	done := inBackground(call)
	select {
	case ctx := <-entered:
		return running{ctx, next, done}
	case res := <-done:
		r.t.Fatalf("the call ended with %v, %v before its handler ran", res.resp, res.err)
		return running{}
	}
}

// finish makes the handler return err, and returns what its caller gets.
func (c running) finish(err error) result { return c.finishWith(failWith(err)) }

func (c running) finishWith(last step) result {
	c.next <- last
	return <-c.result
}

// crash starts a call and cuts its replica off from the store, which to the
// others is the same as its death. It returns once the lease has lapsed.
func (p *replica) crash(key string) running {
	p.t.Helper()
	call := p.begin(key)
	p.link.cut()
	eventually(p.t, "the lease lapses", func() bool {
		return must(p.rig.store.Get(p.t.Context(), idOf(chargeMethod, key))).Lease < 0
	})
	return call
}

// keyed sends the keys as they are, with no help from the library.
func keyed(ctx context.Context, keys ...string) context.Context {
	for _, key := range keys {
		ctx = metadata.AppendToOutgoingContext(ctx, "idempotency-key", key)
	}
	return ctx
}
