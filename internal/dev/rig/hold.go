package rig

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
)

// HeldCall is a call whose handler has been entered, and stays there.
type HeldCall struct {
	Ctx    context.Context // the handler's
	Next   chan Action
	Result <-chan Result
}

// Begin calls Charge with key, and holds the call in its handler.
func (p *Replica) Begin(key string) HeldCall {
	p.T.Helper()
	return p.Service.Hold(func() Result { return p.Charge(key) })
}

// Hold makes call in the background, and returns once its handler has been entered.
func (r *Service) Hold(call func() Result) HeldCall {
	r.T.Helper()
	entered, next := make(chan context.Context, 1), make(chan Action, 1)
	r.Script(func(ctx context.Context, resp *testpb.Response) error {
		entered <- ctx
		select {
		case last := <-next:
			return last(ctx, resp)
		case <-r.T.Context().Done():
			return status.Error(codes.Aborted, "the test is over")
		}
	})
	done := InBackground(call)
	select {
	case ctx := <-entered:
		return HeldCall{ctx, next, done}
	case res := <-done:
		r.T.Fatalf("the call ended with %v, %v before its handler ran", res.Resp, res.Err)
		return HeldCall{}
	}
}

// Finish makes the handler return err, and returns what its caller gets.
func (c HeldCall) Finish(err error) Result { return c.FinishWith(FailWith(err)) }

// FinishWith makes the handler take one last action, and returns what its caller gets.
func (c HeldCall) FinishWith(last Action) Result {
	c.Next <- last
	return <-c.Result
}

// Crash starts a call and cuts its replica off from the store, which to the
// others is the same as its death. It returns once the lease has lapsed.
func (p *Replica) Crash(key string) HeldCall {
	p.T.Helper()
	call := p.Begin(key)
	p.Store.Cut()
	Eventually(p.T, "the lease lapses", func() bool {
		return Must(p.Service.Store.Get(p.T.Context(), IDOf(ChargeMethod, key))).Lease < 0
	})
	return call
}

// FakeTx is a transaction on a service's store. It rolls back unless Commit is called.
type FakeTx struct {
	Store  store.Store
	Commit func()
}

// Complete checks the owner now, and leaves the write to Commit.
func (tx *FakeTx) Complete(ctx context.Context, id store.ID, owner store.Token, data []byte, ttl time.Duration) error {
	ctx = context.WithoutCancel(ctx)
	rec := Must(tx.Store.Get(ctx, id))
	if rec.State != store.Held || rec.Version.Owner != owner {
		return store.ErrNotOwner
	}
	tx.Commit = func() {
		Must(tx.Store.Put(ctx, id, Must(tx.Store.Get(ctx, id)).Version, store.Record{State: store.Done, TTL: ttl, Data: data}))
	}
	return nil
}

// Complete passes resp to Complete, and returns the open transaction.
func (r *Service) Complete(call HeldCall, resp *testpb.Response) *FakeTx {
	r.T.Helper()
	tx := &FakeTx{Store: r.Store}
	WantEqual(r.T, "Complete", idempotency.Complete(call.Ctx, tx, resp), nil)
	return tx
}
