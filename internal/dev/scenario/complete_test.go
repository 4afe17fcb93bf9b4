package scenario_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
)

func TestCommittedAnswerBeatsWhatTheHandlerReturns(t *testing.T) {
	for name, err := range map[string]error{
		"another response": nil, "an error": rig.ErrDeclined, "NotExecuted": rig.ErrNotTried, "OutcomeUnknown": rig.ErrInDoubt,
	} {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			a, b := r.Pair(idempotency.WithRerun(), idempotency.WithRejectDuplicates())
			call := a.Begin("k")
			_ = grpc.SetHeader(call.Ctx, metadata.Pairs("x-when", "before"))
			r.Complete(call, rig.ReceiptOf("run 7")).Commit()
			rig.WantEqual(t, "the TTL", b.Inspect("k", idempotency.StateDone).ExpiresIn, rig.DefaultTTL)
			_ = grpc.SetHeader(call.Ctx, metadata.Pairs("x-when", "after"))
			time.Sleep(3 * rig.DefaultLease)
			rig.WantEqual(t, "the handler's context", call.Ctx.Err(), nil)

			first := call.Finish(err).WantFresh(7)
			rig.WantEqual(t, "the header", first.Header["x-when"], []string{"before"})
			r.Replica().Charge("k").WantReplay(7).WantSameAs(first)
			a.WantDecisions(idempotency.Executed)
			r.WantRuns(1)
		})
	}
	rig.SimulateCase(t, "a panic", func(_ *testing.T, r *rig.Service) {
		r.Before = append(r.Before, recoverAsInternal)
		a := r.Replica(idempotency.WithRerun())
		call := a.Begin("k")
		r.Complete(call, rig.ReceiptOf("run 1")).Commit()
		call.FinishWith(panicking).WantCode(codes.Internal)
		a.Charge("k").WantReplay(1)
		r.WantRuns(1)
	})
}

func TestRolledBackAnswerCountsForNothing(t *testing.T) {
	rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
		a := r.Replica()
		call := a.Begin("k")
		r.Complete(call, rig.ReceiptOf("rolled back"))
		call.Finish(rig.ErrNotTried).WantCode(codes.Unavailable)

		call = a.Begin("k")
		r.Complete(call, rig.ReceiptOf("rolled back"))
		r.Complete(call, rig.ReceiptOf("run 7")).Commit()
		r.Complete(a.Begin("j"), rig.ReceiptOf("rolled back"))
		call.Finish(nil).WantFresh(7)
		a.Charge("k").WantReplay(7)

		call = a.Begin("declined")
		r.Complete(call, rig.ReceiptOf("rolled back"))
		call.Finish(rig.ErrDeclined).WantCode(codes.FailedPrecondition)
		a.Charge("declined").WantCode(codes.FailedPrecondition).WantReplayed(true)
		r.WantRuns(4)
	})
}

func TestCommitInDoubt(t *testing.T) {
	// The store is out of reach when the handler returns.
	end := func(r *rig.Service, completed string, commit bool, err error) (first, retry rig.Result) {
		a := r.Replica()
		call := a.Begin("k")
		if tx := r.Complete(call, rig.ReceiptOf(completed)); commit {
			tx.Commit()
		}
		a.Store.Cut()
		first = call.Finish(err)
		a.Store.Restore()
		a.AwaitSaves()
		return first, a.Charge("k")
	}
	rig.SimulateCase(t, "the same response after a commit", func(_ *testing.T, r *rig.Service) {
		first, retry := end(r, "run 1", true, nil)
		first.WantRefusal(idempotency.ReasonOutcomeUnknown)
		retry.WantReplay(1)
	})
	for name, err := range map[string]error{"another response": nil, "an error": rig.ErrDeclined, "NotExecuted": rig.ErrNotTried} {
		rig.SimulateCase(t, name+" after a commit", func(_ *testing.T, r *rig.Service) {
			first, retry := end(r, "run 7", true, err)
			first.WantRefusal(idempotency.ReasonOutcomeUnknown)
			retry.WantReplay(7)
			r.WantRuns(1)
		})
	}
	rig.SimulateCase(t, "NotExecuted after a rollback", func(_ *testing.T, r *rig.Service) {
		first, retry := end(r, "run 7", false, rig.ErrNotTried)
		first.WantRefusal(idempotency.ReasonOutcomeUnknown)
		retry.WantFresh(2)
	})
}

func TestDisplacedOwnerCannotComplete(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a, b := r.Pair(idempotency.WithRerun())
		first, second := a.Crash("k"), b.Begin("k")
		err := idempotency.Complete(first.Ctx, &rig.FakeTx{Store: r.Store}, rig.ReceiptOf("run 1"))
		rig.WantEqual(t, "is ErrNotOwner", errors.Is(err, store.ErrNotOwner), true)

		r.Complete(second, rig.ReceiptOf("run 2")).Commit()
		second.Finish(nil).WantFresh(2)
		a.Store.Restore()
		first.Finish(err).WantReplay(2)
	})
}

func TestCommittedAnswerOverTheLimit(t *testing.T) {
	rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
		a := r.Replica(idempotency.WithMaxAnswerSize(1), idempotency.WithRerun())
		call := a.Begin("k")
		r.Complete(call, rig.ReceiptOf("run 1")).Commit()
		call.Finish(nil).WantFresh(1)
		a.Charge("k").WantRefusal(idempotency.ReasonResultLost)

		call = a.Begin("j")
		r.Complete(call, rig.ReceiptOf("run 2")).Commit()
		call.Finish(rig.ErrNotTried).WantRefusal(idempotency.ReasonResultLost)
		r.WantRuns(2)
	})
}

func TestCompleteOutsideAClaim(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		tx, resp := &rig.FakeTx{Store: r.Store}, rig.ReceiptOf("none")
		var inReconciler error
		a := r.Replica(rig.ReconcileWith(func(ctx context.Context) (idempotency.Verdict, error) {
			inReconciler = idempotency.Complete(ctx, tx, resp)
			return idempotency.Verdict{}, nil
		}))
		a.LeaveUnknown("unknown")
		a.Charge("unknown")
		rig.WantText(t, inReconciler, "Verdict")

		rig.WantText(t, idempotency.Complete(t.Context(), tx, resp), "not a handler's")
		off := r.Replica(idempotency.Off()).Begin("k").Ctx
		rig.WantEqual(t, "in a method that is off", idempotency.Complete(off, tx, resp), nil)
		unguarded := metadata.NewIncomingContext(off, metadata.Pairs(idempotency.KeyHeader, "k"))
		rig.WantText(t, idempotency.Complete(unguarded, tx, resp), "no guard has claimed it")
		guarded := a.Begin("k").Ctx
		rig.WantText(t, idempotency.Complete(guarded, nil, resp), "is nil")
		rig.WantText(t, idempotency.Complete(guarded, tx, nil), "is nil")
		rig.WantEqual(t, "with no key", idempotency.Complete(r.Hold(func() rig.Result { return a.Charge() }).Ctx, tx, resp), nil)
		rig.WantEqual(t, "the transaction was left alone", tx.Commit == nil, true)
	})
}

func TestCompleteRefusesWhatCannotBeTheResponse(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a, tx := r.Replica(), &rig.FakeTx{Store: r.Store}
		call := a.Begin("k")
		rig.WantText(t, idempotency.Complete(call.Ctx, tx, (*testpb.Response)(nil)), "is nil")
		rig.WantText(t, idempotency.Complete(call.Ctx, tx, rig.UsualRequest()), "returns a idempotency.test.Response, not a idempotency.test.Request")
		rig.WantEqual(t, "the transaction has no answer", tx.Commit == nil, true)
		wantRolledBack(t, call.Finish(nil))
		a.Charge("k").WantRefusal(idempotency.ReasonOutcomeUnknown)
	})
	rig.SimulateCase(t, "by the server's method, where there is no descriptor", func(t *testing.T, r *rig.Service) {
		r.ServePay(struct{ legacyServer }{}, func() any { return &legacyMessage{} }, func(text string) any { return &legacyMessage{Text: text} })
		a := r.Replica()
		call := r.Hold(func() rig.Result { return a.Call(rig.PayMethod, rig.UsualRequest(), "k") })
		rig.WantText(t, idempotency.Complete(call.Ctx, &rig.FakeTx{Store: r.Store}, rig.UsualRequest()), "not a idempotency.test.Request")
	})
}

func TestKeylessCallInsideAHandlerIsNotTheOuterCall(t *testing.T) {
	for _, method := range []string{rig.RefundMethod, balanceMethod} {
		rig.SimulateCase(t, method, func(t *testing.T, r *rig.Service) {
			a, tx := r.Replica(), &rig.FakeTx{Store: r.Store}
			outer := a.Begin("k")
			rig.Must(a.Guard.UnaryServerInterceptor()(outer.Ctx, rig.UsualRequest(), &grpc.UnaryServerInfo{FullMethod: method},
				func(ctx context.Context, _ any) (any, error) {
					_, keyed := idempotency.FromContext(ctx)
					rig.WantEqual(t, "has a key", keyed, false)
					rig.WantEqual(t, "shares derived keys", idempotency.DeriveKey(ctx, "x") == idempotency.DeriveKey(outer.Ctx, "x"), false)
					return nil, idempotency.Complete(ctx, tx, rig.ReceiptOf("the inner call's"))
				}))
			rig.WantEqual(t, "the transaction was left alone", tx.Commit == nil, true)
			outer.Finish(nil).WantFresh(1)
			a.Charge("k").WantReplay(1)
		})
	}
}

func wantRolledBack(t *testing.T, res rig.Result) {
	t.Helper()
	rig.WantEqual(t, "the reason", idempotency.Reason(res.Err), idempotency.ReasonOutcomeUnknown)
	rig.WantText(t, res.Err, "Internal", "did not commit")
}

func TestSuccessAfterARollbackIsNoAnswer(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a := r.Replica(idempotency.WithRerun())
		call := a.Begin("k")
		r.Complete(call, rig.ReceiptOf("run 1"))
		wantRolledBack(t, call.Finish(nil))
		rig.WantEqual(t, "the cause", a.Inspect("k", idempotency.StateUnknown).Cause, idempotency.CauseRolledBack)
		a.Charge("k").WantFresh(2)
	})
}
