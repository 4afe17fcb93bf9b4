package idempotency_test

import (
	"context"
	"fmt"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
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
		simulateCase(t, "forwarded by "+by, func(t *testing.T, r *rig) {
			if by != "the handler" {
				r.before = append(r.before, func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
					return next(forwardMetadata(ctx), req)
				})
			}
			a, down := r.replica(), newRig(t, memstore.New()).replica()
			retried := metadata.AppendToOutgoingContext(keyed(t.Context(), "k"), "x-retry-attempt", "1", "x-retry-attempty", "1", "idempotency-age-ms", "5", "x-trace", "7")
			ctx := r.hold(func() result { return a.chargeIn(retried) }).ctx
			wantEqual(t, "other metadata", metadata.ValueFromIncomingContext(ctx, "x-trace"), []string{"7"})
			if by == "the handler" {
				ctx = forwardMetadata(ctx)
			}

			keying := down.client(idempotency.UnaryClientInterceptor())
			for i, c := range []caller{down.caller, down.caller, keying, keying} {
				c.chargeIn(ctx).wantFresh(i + 1)
			}
		})
	}
}

func TestDeriveKeyMakesDownstreamCallsOnceAcrossReruns(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		a, down := r.replica(idempotency.WithRerun()), newRig(t, memstore.New()).replica()
		step := func(ctx context.Context, name string) result {
			return down.chargeIn(idempotency.ContextWithKey(ctx, idempotency.DeriveKey(ctx, name)))
		}

		first := a.begin("k")
		step(first.ctx, "debit").wantFresh(1)
		first.finish(errInDoubt)

		rerun := a.begin("k").ctx
		step(rerun, "debit").wantReplay(1)
		step(rerun, "credit").wantFresh(2)
		step(a.begin("another key").ctx, "debit").wantFresh(3)
		step(t.Context(), "debit").wantFresh(4)
		step(t.Context(), "debit").wantFresh(5)
	})
}

func TestPassedUpRefusal(t *testing.T) {
	for reason, provoke := range map[idempotency.RefusalReason]func(down *replica){
		idempotency.ReasonInProgress:       func(down *replica) { down.begin("d") },
		idempotency.ReasonOutcomeUnknown:   func(down *replica) { down.leaveUnknown("d") },
		idempotency.ReasonStoreUnavailable: func(down *replica) { down.link.cut() },
		idempotency.ReasonResultLost:       func(down *replica) { down.rig.plant("d", store.Done, nil) },
		idempotency.ReasonDuplicate:        func(down *replica) { down.charge("d") },
		idempotency.ReasonKeyReused:        func(down *replica) { down.call(chargeMethod, &testpb.Request{}, "d") },
	} {
		simulateCase(t, string(reason), func(t *testing.T, r *rig) {
			a, b := r.pair()
			down := newRig(t, memstore.New()).replica(idempotency.WithRejectDuplicates())
			provoke(down)
			refusal := down.client(idempotency.UnaryClientInterceptor()).charge("d").wantRefusal(reason).err

			first := a.begin("k").finish(fmt.Errorf("the bank said: %w", refusal))
			for _, res := range []result{first, b.charge("k")} {
				switch reason {
				case idempotency.ReasonInProgress, idempotency.ReasonOutcomeUnknown, idempotency.ReasonResultLost:
					res.wantRefusal(idempotency.ReasonOutcomeUnknown)
					wantEqual(t, "details", len(status.Convert(res.err).Details()), 1)
				case idempotency.ReasonStoreUnavailable:
					res.wantBroken(status.Error(codes.Unavailable, "the bank said: "+refusal.Error()))
				default:
					res.wantCode(wireContract[reason].code)
					wantEqual(t, "details", len(status.Convert(res.err).Details()), 0)
				}
			}
			r.wantRuns(1)

			a.begin("freed").finish(idempotency.NotExecuted(refusal)).wantCode(wireContract[reason].code)
			a.inspect("freed", idempotency.StateAbsent)
		})
	}
}

func TestReasonIsEmptyForOtherErrors(t *testing.T) {
	for _, err := range []error{nil, context.Canceled, errDeclined, detailedStatus(codes.Unavailable).Err()} {
		wantEqual(t, fmt.Sprint("the reason of ", err), idempotency.Reason(err), "")
	}
}

func TestMethodThatIsOffForwardsNoKey(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		a, down := r.replica(idempotency.Off()), newRig(t, memstore.New()).replica()
		unary := a.begin("k").ctx
		stream := r.hold(func() result {
			_, err := must(testpb.NewBankClient(a.conn).Watch(keyed(t.Context(), "k"), usualRequest())).Recv()
			return result{err: err}
		}).ctx
		for i, ctx := range []context.Context{unary, unary, stream, stream} {
			down.chargeIn(forwardMetadata(ctx)).wantFresh(i + 1)
		}
	})
}
