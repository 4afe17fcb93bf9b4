package idempotency

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync/atomic"

	"github.com/idempotency/idempotency/internal/notice"
	"github.com/idempotency/idempotency/store"
)

// Guard makes each keyed call of a server run once. It is safe for concurrent
// use. Servers that share a store give one guarantee between them.
type Guard struct {
	*config
	store    store.Store
	scope    func(context.Context) (string, error)
	host     string
	policies policies
	timeouts timeouts

	flights flights
	backlog backlog

	running, waiting, polling atomic.Int64
	lastOutageLog             atomic.Int64 // Unix seconds
}

// New returns a guard that keeps its records in st.
//
// scope says who is calling, so that no caller is handed another's answer. It
// returns a stable identity such as a user id, never a token that may be
// refreshed between retries. An error or an empty scope refuses the call, as
// Unauthenticated unless the error is a gRPC status. See [SharedScope],
// [CertificateScope] and [HeaderScope].
//
// The error names any option that has a bad value or does not fit its method,
// in Go or in the .proto file of a service that is linked into the program.
func New(st store.Store, scope func(context.Context) (string, error), opts ...Option) (*Guard, error) {
	if st == nil {
		return nil, errors.New("idempotency: the store is nil")
	}
	if scope == nil {
		return nil, errors.New("idempotency: the scope function is nil; a server with a single caller passes SharedScope")
	}
	cfg, err := newConfig(opts)
	if err == nil {
		err = cfg.checkSchemas()
	}
	if err != nil {
		return nil, fmt.Errorf("idempotency: %w", err)
	}
	g := &Guard{config: cfg, store: st, scope: scope}
	g.host, _ = os.Hostname() // only a hint for operators
	g.timeouts.limit = cfg.storeTimeout
	g.flights.byKey = map[flightKey]*flight{}
	g.flights.idle = make(chan struct{})
	g.backlog.ctx, g.backlog.giveUp = context.WithCancel(context.Background())
	return g, nil
}

// Close refuses new keyed calls, and waits for running handlers and for writes
// that are still being retried. Call it after the server's GracefulStop and
// before closing the store. If ctx ends first, those writes are given up, which
// leaves their keys unknown, and the error says how many there were.
func (g *Guard) Close(ctx context.Context) error {
	defer g.backlog.giveUp()
	idle := g.flights.close()
	select {
	case <-idle:
	case <-ctx.Done():
	}
	select {
	case <-idle:
		return nil
	default:
		s := g.Stats()
		return fmt.Errorf("idempotency: closed with %d handlers running and %d writes pending: %w",
			s.Running, s.PendingSaves, ctx.Err())
	}
}

// Stats is what a guard is doing at one moment.
type Stats struct {
	// Running counts handlers.
	Running int
	// Waiting counts duplicates that wait for an answer.
	Waiting int
	// PendingSaves counts answers and releases that the store has not yet taken.
	PendingSaves int
}

// Stats returns the current counts.
func (g *Guard) Stats() Stats {
	return Stats{
		Running:      int(g.running.Load()),
		Waiting:      int(g.waiting.Load()),
		PendingSaves: int(g.backlog.count.Load()),
	}
}

func (g *Guard) get(ctx context.Context, id store.ID) (store.Record, error) {
	return g.store.Get(g.timeouts.within(ctx), id)
}

func (g *Guard) put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	return g.store.Put(g.timeouts.within(ctx), id, old, next)
}

// storeContext is the caller's context for store calls, listening to the store
// if anybody listens to the guard.
func (c *call) storeContext() context.Context {
	if !c.g.observed() {
		return c.ctx
	}
	return notice.OnCacheBypass(c.ctx, func(cause error) {
		c.report(Event{Decision: CacheBypassed, Why: "the cache did not answer", Err: cause})
	})
}
