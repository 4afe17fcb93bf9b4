// Package idempotency makes a retried gRPC call run once.
//
// For one caller, method and key, the handler runs at most once and every retry
// gets the first answer, for as long as the store keeps the record. It runs
// again only where the method's owner has said that this is safe. When in
// doubt, the call is refused.
//
// A server makes a [Guard] with [New] and installs its interceptors. A client
// installs [RetryClientInterceptor], or [UnaryClientInterceptor] ahead of its
// own retries. A handler may say how it ended with [NotExecuted] and
// [OutcomeUnknown], and save its answer in its own transaction with [Complete].
//
// [Step] lets a rerun skip the parts of a handler that have finished, and [Do]
// guards any function, such as a queue's consumer. Packages idemconnect and
// idemhttp put the same guard in front of Connect and net/http handlers.
//
// The repository's README leads to the manual.
package idempotency

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc"

	"github.com/idempotency/idempotency/internal/core"
	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/store"
)

//go:generate go run github.com/bufbuild/buf/cmd/buf@v1.75.0 generate

// Guard makes each keyed call of a server run once. It is safe for concurrent
// use. Servers that share a store give one guarantee between them.
type Guard struct {
	core     *core.Guard
	resumers map[string]core.Resumer
	handle
}

// handle lets idemconnect and idemhttp reach the core.
type handle = core.Handle[Option]

// New returns a guard that keeps its records in st.
//
// scope says who is calling, so that no caller is handed another's answer. It
// returns a stable identity such as a user id, never a token that may be
// refreshed between retries. An error or an empty scope refuses the call, as
// Unauthenticated unless the error is a gRPC status. See [SharedScope],
// [CertificateScope] and [HeaderScope].
//
// The first New in a process checksums the program's file, so that [Step] can notice a deploy. That
// takes about 10 ms for 50 MB.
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
		err = cfg.policies.CheckDescriptors()
	}
	if err != nil {
		return nil, fmt.Errorf("idempotency: %w", err)
	}
	inner := &core.Guard{
		Engine: engine.New(engine.Config{
			Store: st, StoreTimeout: cfg.storeTimeout, Keys: cfg.keys, Report: cfg.publish, SaveFirst: cfg.saveFirst,
		}),
		Policies: &cfg.policies, KeyHeader: cfg.keyHeader, Scope: scope, Encrypted: cfg.keys.Current != nil,
		Report: cfg.publish, ReportKeyless: cfg.reportKeyless,
	}
	resumables, err := cfg.resumables(inner)
	if err != nil {
		return nil, fmt.Errorf("idempotency: %w", err)
	}
	if len(resumables) > 0 {
		inner.Engine.StartResuming(resumables)
	}
	return &Guard{core: inner, resumers: cfg.resumers, handle: core.NewHandle(inner, policyOptions)}, nil
}

// shutdownLimit leaves some of the 30 seconds that Kubernetes allows.
const shutdownLimit = 25 * time.Second

// Shutdown stops srv and closes the guard, in no more than 25 seconds, or by
// ctx's deadline if it has one. It lets calls finish as [Guard.Close] does, and
// then cuts off any that remain. A ctx that has ended already, as a signal's has,
// sets no limit. Close the store afterwards.
func (g *Guard) Shutdown(ctx context.Context, srv *grpc.Server) error {
	if ctx.Err() != nil {
		ctx = context.WithoutCancel(ctx)
	}
	if _, ok := ctx.Deadline(); !ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, shutdownLimit)
		defer cancel()
	}
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		srv.GracefulStop()
	}()
	err := g.Close(ctx)
	select {
	case <-stopped:
		return err
	case <-ctx.Done():
		go srv.Stop() // which may wait for a handler that never returns
		return cmp.Or(err, fmt.Errorf("idempotency: calls with no key were cut off: %w", ctx.Err()))
	}
}

// Ready is a readiness check. It fails once the guard is closing, and while the
// store does not answer a read or keeps refusing new keys. On Redis that means for 2 seconds,
// whether it has lost records, is full, is evicting or refuses writes.
func (g *Guard) Ready(ctx context.Context) error {
	if err := g.core.Engine.Ready(ctx); err != nil {
		return fmt.Errorf("idempotency: not ready: %w", err)
	}
	return nil
}

// Close refuses new keyed calls with [ReasonStoreUnavailable], stops resuming, and waits for running
// handlers and for answers that are still being saved. It has no time limit of its own.
// A gRPC server calls [Guard.Shutdown] instead.
//
// If ctx has a deadline, handlers that are still running are cancelled 5 seconds
// before it, or with a third of the time left if that is less, so that how they
// end is still saved. When ctx ends, the remaining writes are given up, which
// leaves their keys unknown, and the error says how many there were.
func (g *Guard) Close(ctx context.Context) error {
	if err := g.core.Engine.Close(ctx); err != nil {
		return fmt.Errorf("idempotency: %w", err)
	}
	return nil
}

// Stats is what a guard is doing at one moment.
type Stats struct {
	// Running counts handlers.
	Running int
	// Waiting counts duplicates that wait for an answer.
	Waiting int
	// PendingSaves counts answers and releases that the store has failed to take,
	// and that are being tried again.
	PendingSaves int
	// Saving counts answers that have been sent, and are on their first way to the store.
	Saving int
	// Unfinished counts the calls, of the methods that this guard resumes, that have lost their
	// first attempt and have no answer yet. OldestUnfinished is how long ago the oldest began.
	// Both are from the last search of the store, so servers that share one give the same.
	Unfinished       int
	OldestUnfinished time.Duration

	// These are totals since New, for [WithObserveOnly]. DroppedObservations counts calls that
	// were not compared with earlier ones, or not noted for later ones. EvictedNotes counts keys
	// that were forgotten before their TTL, to make room for newer ones.
	DroppedObservations, EvictedNotes int64
}

// Stats returns the current counts.
func (g *Guard) Stats() Stats { return Stats(g.core.Engine.Stats()) }
