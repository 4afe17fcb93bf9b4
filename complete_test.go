package idempotency_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
)

// fakeTx is a transaction on a rig's store. It rolls back unless commit is called.
type fakeTx struct {
	store  store.Store
	commit func()
}

func (tx *fakeTx) Complete(ctx context.Context, id store.ID, owner store.Token, data []byte, ttl time.Duration) error {
	ctx = context.WithoutCancel(ctx)
	rec := must(tx.store.Get(ctx, id))
	if rec.State != store.Held || rec.Version.Owner != owner {
		return store.ErrNotOwner
	}
	tx.commit = func() {
		must(tx.store.Put(ctx, id, must(tx.store.Get(ctx, id)).Version, store.Record{State: store.Done, TTL: ttl, Data: data}))
	}
	return nil
}

// complete passes resp to Complete, and returns the open transaction.
func (r *rig) complete(call running, resp *testpb.Response) *fakeTx {
	r.t.Helper()
	tx := &fakeTx{store: r.store}
	wantEqual(r.t, "Complete", idempotency.Complete(call.ctx, tx, resp), nil)
	return tx
}

func receiptOf(text string) *testpb.Response { return &testpb.Response{Receipt: text} }

func TestCommittedAnswerBeatsWhatTheHandlerReturns(t *testing.T) {
	for name, err := range map[string]error{
		"another response": nil, "an error": errDeclined, "NotExecuted": errNotTried, "OutcomeUnknown": errInDoubt,
	} {
		simulateCase(t, name, func(t *testing.T, r *rig) {
			a, b := r.pair(idempotency.WithRerun(), idempotency.WithRejectDuplicates())
			call := a.begin("k")
			_ = grpc.SetHeader(call.ctx, metadata.Pairs("x-when", "before"))
			r.complete(call, receiptOf("run 7")).commit()
			wantEqual(t, "the TTL", b.inspect("k", idempotency.StateDone).ExpiresIn, defaultTTL)
			_ = grpc.SetHeader(call.ctx, metadata.Pairs("x-when", "after"))
			time.Sleep(3 * defaultLease)
			wantEqual(t, "the handler's context", call.ctx.Err(), nil)

			first := call.finish(err).wantFresh(7)
			wantEqual(t, "the header", first.header["x-when"], []string{"before"})
			r.replica().charge("k").wantReplay(7).wantSameAs(first)
			a.wantDecisions(idempotency.Executed)
			r.wantRuns(1)
		})
	}
	simulateCase(t, "a panic", func(_ *testing.T, r *rig) {
		r.before = append(r.before, recoverAsInternal)
		a := r.replica(idempotency.WithRerun())
		call := a.begin("k")
		r.complete(call, receiptOf("run 1")).commit()
		call.finishWith(panicking).wantCode(codes.Internal)
		a.charge("k").wantReplay(1)
		r.wantRuns(1)
	})
}

func TestRolledBackAnswerCountsForNothing(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		a := r.replica()
		call := a.begin("k")
		r.complete(call, receiptOf("rolled back"))
		call.finish(errNotTried).wantCode(codes.Unavailable)

		call = a.begin("k")
		r.complete(call, receiptOf("rolled back"))
		r.complete(call, receiptOf("run 7")).commit()
		r.complete(a.begin("j"), receiptOf("rolled back"))
		call.finish(nil).wantFresh(7)
		a.charge("k").wantReplay(7)

		call = a.begin("declined")
		r.complete(call, receiptOf("rolled back"))
		call.finish(errDeclined).wantCode(codes.FailedPrecondition)
		a.charge("declined").wantCode(codes.FailedPrecondition).wantReplayed(true)
		r.wantRuns(4)
	})
}

func TestCommitInDoubt(t *testing.T) {
	// The store is out of reach when the handler returns.
	end := func(r *rig, completed string, commit bool, err error) (first, retry result) {
		a := r.replica()
		call := a.begin("k")
		if tx := r.complete(call, receiptOf(completed)); commit {
			tx.commit()
		}
		a.link.cut()
		first = call.finish(err)
		a.link.heal()
		a.awaitSaves()
		return first, a.charge("k")
	}
	simulateCase(t, "the response is true either way", func(_ *testing.T, r *rig) {
		first, retry := end(r, "run 1", true, nil)
		first.wantFresh(1)
		retry.wantReplay(1)
	})
	for name, err := range map[string]error{"another response": nil, "an error": errDeclined, "NotExecuted": errNotTried} {
		simulateCase(t, name+" after a commit", func(_ *testing.T, r *rig) {
			first, retry := end(r, "run 7", true, err)
			first.wantRefusal(idempotency.ReasonOutcomeUnknown)
			retry.wantReplay(7)
			r.wantRuns(1)
		})
	}
	simulateCase(t, "NotExecuted after a rollback", func(_ *testing.T, r *rig) {
		first, retry := end(r, "run 7", false, errNotTried)
		first.wantRefusal(idempotency.ReasonOutcomeUnknown)
		retry.wantFresh(2)
	})
}

func TestDisplacedOwnerCannotComplete(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		a, b := r.pair(idempotency.WithRerun())
		first, second := a.crash("k"), b.begin("k")
		err := idempotency.Complete(first.ctx, &fakeTx{store: r.store}, receiptOf("run 1"))
		wantEqual(t, "is ErrNotOwner", errors.Is(err, store.ErrNotOwner), true)

		r.complete(second, receiptOf("run 2")).commit()
		second.finish(nil).wantFresh(2)
		a.link.heal()
		first.finish(err).wantReplay(2)
	})
}

func TestCommittedAnswerOverTheLimit(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		a := r.replica(idempotency.WithMaxAnswerSize(1), idempotency.WithRerun())
		call := a.begin("k")
		r.complete(call, receiptOf("run 1")).commit()
		call.finish(nil).wantFresh(1)
		a.charge("k").wantRefusal(idempotency.ReasonResultLost)

		call = a.begin("j")
		r.complete(call, receiptOf("run 2")).commit()
		call.finish(errNotTried).wantRefusal(idempotency.ReasonResultLost)
		r.wantRuns(2)
	})
}

func TestCompleteOutsideAClaim(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		tx, resp := &fakeTx{store: r.store}, receiptOf("none")
		var inReconciler error
		a := r.replica(reconcileWith(func(ctx context.Context) (idempotency.Verdict, error) {
			inReconciler = idempotency.Complete(ctx, tx, resp)
			return idempotency.Verdict{}, nil
		}))
		a.leaveUnknown("unknown")
		a.charge("unknown")
		wantText(t, inReconciler, "Verdict")

		wantText(t, idempotency.Complete(t.Context(), tx, resp), "not a handler's")
		off := r.replica(idempotency.Off()).begin("k").ctx
		wantEqual(t, "in a method that is off", idempotency.Complete(off, tx, resp), nil)
		unguarded := metadata.NewIncomingContext(off, metadata.Pairs(idempotency.KeyHeader, "k"))
		wantText(t, idempotency.Complete(unguarded, tx, resp), "no guard has claimed it")
		guarded := a.begin("k").ctx
		wantText(t, idempotency.Complete(guarded, nil, resp), "is nil")
		wantText(t, idempotency.Complete(guarded, tx, nil), "is nil")
		wantEqual(t, "with no key", idempotency.Complete(r.hold(func() result { return a.charge() }).ctx, tx, resp), nil)
		wantEqual(t, "the transaction was left alone", tx.commit == nil, true)
	})
}

func TestCompleteRefusesWhatCannotBeTheResponse(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		a, tx := r.replica(), &fakeTx{store: r.store}
		call := a.begin("k")
		wantText(t, idempotency.Complete(call.ctx, tx, (*testpb.Response)(nil)), "is nil")
		wantText(t, idempotency.Complete(call.ctx, tx, usualRequest()), "returns a idempotency.test.Response, not a idempotency.test.Request")
		wantEqual(t, "the transaction was left alone", tx.commit == nil, true)
		call.finish(nil).wantFresh(1)
		a.charge("k").wantReplay(1)
	})
	simulateCase(t, "by the server's method, where there is no descriptor", func(t *testing.T, r *rig) {
		r.servePay(struct{ legacyServer }{}, func() any { return &legacyMessage{} }, func(text string) any { return &legacyMessage{Text: text} })
		a := r.replica()
		call := r.hold(func() result { return a.call(payMethod, usualRequest(), "k") })
		wantText(t, idempotency.Complete(call.ctx, &fakeTx{store: r.store}, usualRequest()), "not a idempotency.test.Request")
	})
}

func TestKeylessCallInsideAHandlerIsNotTheOuterCall(t *testing.T) {
	for _, method := range []string{refundMethod, balanceMethod} {
		simulateCase(t, method, func(t *testing.T, r *rig) {
			a, tx := r.replica(), &fakeTx{store: r.store}
			outer := a.begin("k")
			must(a.guard.UnaryServerInterceptor()(outer.ctx, usualRequest(), &grpc.UnaryServerInfo{FullMethod: method},
				func(ctx context.Context, _ any) (any, error) {
					_, keyed := idempotency.FromContext(ctx)
					wantEqual(t, "has a key", keyed, false)
					wantEqual(t, "shares derived keys", idempotency.DeriveKey(ctx, "x") == idempotency.DeriveKey(outer.ctx, "x"), false)
					return nil, idempotency.Complete(ctx, tx, receiptOf("the inner call's"))
				}))
			wantEqual(t, "the transaction was left alone", tx.commit == nil, true)
			outer.finish(nil).wantFresh(1)
			a.charge("k").wantReplay(1)
		})
	}
}
