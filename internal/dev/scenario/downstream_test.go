package scenario_test

import (
	"context"
	"fmt"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
)

func forwardMetadata(ctx context.Context) context.Context {
	md, _ := metadata.FromIncomingContext(ctx)
	return metadata.NewOutgoingContext(ctx, md)
}

func TestForwardedMetadataCarriesNoKey(t *testing.T) {
	for _, by := range []string{"the handler", "an outer interceptor"} {
		rig.SimulateCase(t, "forwarded by "+by, func(t *testing.T, r *rig.Service) {
			if by != "the handler" {
				r.Before = append(r.Before, func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
					return next(forwardMetadata(ctx), req)
				})
			}
			a, down := r.Replica(), rig.NewService(t, memstore.New()).Replica()
			retried := metadata.AppendToOutgoingContext(rig.WithKeys(t.Context(), "k"), "x-retry-attempt", "1", "x-retry-attempty", "1", "idempotency-age-ms", "5", "x-trace", "7")
			ctx := r.Hold(func() rig.Result { return a.ChargeIn(retried) }).Ctx
			rig.WantEqual(t, "other metadata", metadata.ValueFromIncomingContext(ctx, "x-trace"), []string{"7"})
			if by == "the handler" {
				ctx = forwardMetadata(ctx)
			}

			keying := down.Client(idempotency.UnaryClientInterceptor())
			for i, c := range []rig.Caller{down.Caller, down.Caller, keying, keying} {
				c.ChargeIn(ctx).WantFresh(i + 1)
			}
		})
	}
}

func TestDeriveKeyMakesDownstreamCallsOnceAcrossReruns(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a, down := r.Replica(idempotency.WithRerun()), rig.NewService(t, memstore.New()).Replica()
		step := func(ctx context.Context, name string) rig.Result {
			return down.ChargeIn(idempotency.ContextWithKey(ctx, idempotency.DeriveKey(ctx, name)))
		}

		first := a.Begin("k")
		step(first.Ctx, "debit").WantFresh(1)
		first.Finish(rig.ErrInDoubt)

		rerun := a.Begin("k").Ctx
		step(rerun, "debit").WantReplay(1)
		step(rerun, "credit").WantFresh(2)
		step(a.Begin("another key").Ctx, "debit").WantFresh(3)
		step(t.Context(), "debit").WantFresh(4)
		step(t.Context(), "debit").WantFresh(5)
	})
}

func TestPassedUpRefusal(t *testing.T) {
	for reason, provoke := range map[idempotency.RefusalReason]func(down *rig.Replica){
		idempotency.ReasonInProgress:       func(down *rig.Replica) { down.Begin("d") },
		idempotency.ReasonOutcomeUnknown:   func(down *rig.Replica) { down.LeaveUnknown("d") },
		idempotency.ReasonStoreUnavailable: func(down *rig.Replica) { down.Store.Cut() },
		idempotency.ReasonResultLost:       func(down *rig.Replica) { down.Service.Plant("d", store.Done, nil) },
		idempotency.ReasonDuplicate:        func(down *rig.Replica) { down.Charge("d") },
		idempotency.ReasonKeyReused:        func(down *rig.Replica) { down.Call(rig.ChargeMethod, &testpb.Request{}, "d") },
	} {
		rig.SimulateCase(t, string(reason), func(t *testing.T, r *rig.Service) {
			a, b := r.Pair()
			down := rig.NewService(t, memstore.New()).Replica(idempotency.WithRejectDuplicates())
			provoke(down)
			refusal := down.Client(idempotency.UnaryClientInterceptor()).Charge("d").WantRefusal(reason).Err

			first := a.Begin("k").Finish(fmt.Errorf("the bank said: %w", refusal))
			for _, res := range []rig.Result{first, b.Charge("k")} {
				switch reason {
				case idempotency.ReasonInProgress, idempotency.ReasonOutcomeUnknown, idempotency.ReasonResultLost:
					res.WantRefusal(idempotency.ReasonOutcomeUnknown)
					rig.WantEqual(t, "details", len(status.Convert(res.Err).Details()), 1)
				case idempotency.ReasonStoreUnavailable:
					res.WantUnknownWith(status.Error(codes.Unavailable, "the bank said: "+refusal.Error()))
				default:
					res.WantCode(rig.CodeOf(reason))
					rig.WantEqual(t, "details", len(status.Convert(res.Err).Details()), 0)
				}
			}
			r.WantRuns(1)

			a.Begin("freed").Finish(idempotency.NotExecuted(refusal)).WantCode(rig.CodeOf(reason))
			a.Inspect("freed", idempotency.StateAbsent)
		})
	}
}

func TestReasonIsEmptyForOtherErrors(t *testing.T) {
	for _, err := range []error{nil, context.Canceled, rig.ErrDeclined, rig.DetailedStatus(codes.Unavailable).Err()} {
		rig.WantEqual(t, fmt.Sprint("the reason of ", err), idempotency.Reason(err), "")
	}
}

func TestMethodThatIsOffForwardsNoKey(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a, down := r.Replica(idempotency.Off()), rig.NewService(t, memstore.New()).Replica()
		unary := a.Begin("k").Ctx
		stream := r.Hold(func() rig.Result {
			_, err := rig.Must(testpb.NewBankClient(a.Conn).Watch(rig.WithKeys(t.Context(), "k"), rig.UsualRequest())).Recv()
			return rig.Result{Err: err}
		}).Ctx
		for i, ctx := range []context.Context{unary, unary, stream, stream} {
			down.ChargeIn(forwardMetadata(ctx)).WantFresh(i + 1)
		}
	})
}
