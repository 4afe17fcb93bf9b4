package idempotency_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
)

// orders is a service whose handler calls another, payments, with no thought for keys.
type orders struct {
	*replica
	payments *rig
	bank     caller
}

func newOrders(r *rig, opts ...idempotency.Option) orders {
	payments := newRig(r.t, memstore.New())
	return orders{r.replica(opts...), payments, payments.replica().client(idempotency.RetryClientInterceptor())}
}

func (o orders) pay(call running, amount int64) result {
	return o.bank.invoke(call.ctx, chargeMethod, &testpb.Request{Amount: amount})
}

func (r result) wantNotSure() result {
	r.t.Helper()
	wantText(r.t, r.wantCode(codes.FailedPrecondition).err, "Step", "DeriveKey")
	return r
}

func TestRerunRepeatsNoDownstreamCall(t *testing.T) {
	for name, opt := range takeovers {
		simulateCase(t, "in a loop of equal requests, under "+name, func(_ *testing.T, r *rig) {
			o := newOrders(r, opt, waitLong)
			for attempt := 1; attempt <= 4; attempt++ {
				call := o.begin("k")
				for n := 1; n <= attempt; n++ {
					o.pay(call, 100).wantAnswer(n).wantReplayed(n < attempt)
				}
				call.finish(errCut)
			}
			o.payments.wantRuns(4)
		})
	}
	simulateCase(t, "after a crash, in another order", func(_ *testing.T, r *rig) {
		o := newOrders(r, idempotency.WithRerun())
		first := o.begin("k")
		o.pay(first, 1).wantFresh(1)
		o.pay(first, 2).wantFresh(2)
		o.link.cut()
		time.Sleep(2 * defaultLease)

		rerun := r.replica(idempotency.WithRerun()).begin("k")
		o.pay(rerun, 2).wantReplay(2)
		o.pay(rerun, 1).wantReplay(1)
		o.pay(rerun, 3).wantFresh(3)
	})
	simulateCase(t, "when they are concurrent", func(t *testing.T, r *rig) {
		o := newOrders(r, idempotency.WithRerun())
		for range 5 {
			call := o.begin("k")
			for _, res := range many(20, func(i int) result { return o.pay(call, int64(i)) })() {
				wantEqual(t, "the error", res.err, nil)
			}
			call.finish(errCut)
		}
		o.payments.wantRuns(20)
	})
	simulateCase(t, "when the handler retries by itself", func(_ *testing.T, r *rig) {
		o := newOrders(r, idempotency.WithRerun())
		o.payments.script(failWith(idempotency.NotExecuted(errDeclined)))
		first := o.begin("k")
		o.pay(first, 1).wantCode(codes.FailedPrecondition)
		o.pay(first, 1).wantFresh(2)
		first.finish(errCut)
		o.pay(o.begin("k"), 1).wantReplay(2)
	})
	simulateCase(t, "when the first attempt wakes up", func(_ *testing.T, r *rig) {
		o := newOrders(r, idempotency.WithRerun())
		first := o.crash("k")
		o.pay(r.replica(idempotency.WithRerun()).begin("k"), 1).wantFresh(1)
		o.link.heal()
		first.ctx = context.WithoutCancel(first.ctx)
		o.pay(first, 1).wantReplay(1)
	})
	simulateCase(t, "when a rerun in between did nothing", func(_ *testing.T, r *rig) {
		o := newOrders(r, idempotency.WithRerun())
		o.leaveUnknown("k")
		second := o.begin("k")
		o.pay(second, 1).wantFresh(1)
		second.finish(errNotTried)
		o.pay(o.begin("k"), 1).wantReplay(1)
	})
}

func TestRerunThatCannotBeSureRefusesTheCall(t *testing.T) {
	paidOnce := func(r *rig, opts ...idempotency.Option) orders {
		o := newOrders(r, opts...)
		first := o.begin("k")
		o.pay(first, 1).wantFresh(1)
		first.finish(errCut)
		return o
	}
	simulateCase(t, "with a fresh timestamp", func(t *testing.T, r *rig) {
		o := paidOnce(r, idempotency.WithRerun())
		for _, end := range []func(error) error{
			func(err error) error { return err },
			func(err error) error { return status.Errorf(codes.InvalidArgument, "payment: %v", err) },
		} {
			rerun := o.begin("k")
			err := o.bank.invoke(rerun.ctx, chargeMethod, &testpb.Request{Amount: 1, SentAt: timestamppb.Now()}).wantNotSure().err
			wantText(t, rerun.finish(end(err)).wantRefusal(idempotency.ReasonOutcomeUnknown).err, "DeriveKey")
			wantEqual(t, "needs an operator", o.events.all()[len(o.events.all())-1].NeedsOperator, true)
		}
		o.inspect("k", idempotency.StateUnknown)
		o.payments.wantRuns(1)
	})
	simulateCase(t, "but not if the timestamp is ignored", func(_ *testing.T, r *rig) {
		o := newOrders(r, idempotency.WithRerun())
		for range 2 {
			call := o.begin("k")
			o.bank.invoke(call.ctx, requiredMethod, &testpb.Request{SentAt: timestamppb.Now()}).wantAnswer(1)
			call.finish(errCut)
			time.Sleep(time.Second)
		}
	})
	simulateCase(t, "with equal requests for two accounts", func(_ *testing.T, r *rig) {
		o := newOrders(r, idempotency.WithRerun())
		pay := func(call running, account string) result {
			return o.bank.chargeIn(metadata.AppendToOutgoingContext(call.ctx, "x-account", account))
		}
		first := o.begin("k")
		pay(first, "alice").wantFresh(1)
		pay(first, "bob").wantFresh(2)
		first.finish(errCut)
		pay(o.begin("k"), "bob").wantNotSure()
	})
	simulateCase(t, "with equal requests that overlapped", func(_ *testing.T, r *rig) {
		o := newOrders(r, idempotency.WithRerun())
		first := o.begin("k")
		slow := o.payments.hold(func() result { return o.pay(first, 1) })
		o.pay(first, 1).wantFresh(2)
		slow.finish(nil).wantFresh(1)
		first.finish(errCut)
		o.pay(o.begin("k"), 1).wantNotSure()
	})
	simulateCase(t, "with equal requests under two credentials", func(_ *testing.T, r *rig) {
		o := newOrders(r, idempotency.WithRerun())
		first := o.begin("k")
		o.bank.chargeIn(first.ctx, grpc.PerRPCCredentials(bearer("alice"))).wantFresh(1)
		o.bank.chargeIn(first.ctx, grpc.PerRPCCredentials(bearer("bob"))).wantFresh(2)
		first.finish(errCut)
		o.bank.chargeIn(o.begin("k").ctx, grpc.PerRPCCredentials(bearer("bob"))).wantNotSure()
	})
	simulateCase(t, "and takes no passing refusal for an answer", func(_ *testing.T, r *rig) {
		o := paidOnce(r, idempotency.WithRerun())
		o.bank = o.payments.replica().client(idempotency.UnaryClientInterceptor(),
			func(context.Context, string, any, any, *grpc.ClientConn, grpc.UnaryInvoker, ...grpc.CallOption) error {
				return status.Error(codes.ResourceExhausted, "slow down")
			})
		rerun := o.begin("k")
		rerun.finish(o.pay(rerun, 1).wantCode(codes.ResourceExhausted).err).wantRefusal(idempotency.ReasonOutcomeUnknown)
	})
	simulateCase(t, "after an attempt that kept no record", func(_ *testing.T, r *rig) {
		o := paidOnce(r)
		o.pay(r.replica(idempotency.WithRerun()).begin("k"), 1).wantNotSure()
	})
	simulateCase(t, "after the store may have lost it", func(_ *testing.T, r *rig) {
		st := r.forgetful()
		o := paidOnce(r, idempotency.WithRerun())
		time.Sleep(time.Second)
		st.doubt()
		o.pay(o.begin("k"), 1).wantNotSure()
	})
	simulateCase(t, "after it has expired", func(_ *testing.T, r *rig) {
		o := paidOnce(r, idempotency.WithRerun())
		for range 3 {
			time.Sleep(defaultTTL * 9 / 10)
			o.leaveUnknown("k")
		}
		o.pay(o.begin("k"), 1).wantNotSure()
	})
	simulateCase(t, "and sends nothing that it cannot record", func(t *testing.T, r *rig) {
		o := newOrders(r, idempotency.WithRerun())
		call := o.begin("k")
		o.link.injectOnce(store.Done, dropReply)
		wantEqual(t, "the reason", idempotency.Reason(o.pay(call, 1).err), idempotency.ReasonStoreUnavailable)
		o.payments.wantRuns(0)
		o.pay(call, 1).wantFresh(1)
	})
	simulateCase(t, "and takes no downstream KEY_REUSED for an answer", func(_ *testing.T, r *rig) {
		o := newOrders(r, idempotency.WithRerun())
		pay := func(call running, amount int64) result {
			call.ctx = idempotency.ContextWithKey(call.ctx, idempotency.DeriveKey(call.ctx, "pay"))
			return o.pay(call, amount)
		}
		first := o.begin("k")
		pay(first, 1).wantFresh(1)
		first.finish(errCut)
		rerun := o.begin("k")
		rerun.finish(pay(rerun, 2).err).wantRefusal(idempotency.ReasonOutcomeUnknown)
	})
}

func TestDownstreamKeysAreFreshAfterAReleaseOrAnExpiry(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		o := newOrders(r, idempotency.WithRerun(), idempotency.WithTTL(time.Minute))
		for run, err := range []error{errNotTried, nil, errCut, nil} {
			call := o.begin("k")
			o.pay(call, 1).wantFresh(run + 1)
			if call.finish(err); run > 0 {
				time.Sleep(time.Minute + time.Second)
			}
		}
	})
}

func TestHandlerCannotRewordADownstreamDoubt(t *testing.T) {
	unknown, absent, done := idempotency.StateUnknown, idempotency.StateAbsent, idempotency.StateDone
	for name, tc := range map[string]struct {
		downstream, returned error
		want                 idempotency.State
	}{
		"unknown, as a definite error":  {errInDoubt, errDeclined, unknown},
		"unknown, as NotExecuted":       {errInDoubt, errNotTried, unknown},
		"broken, as a definite error":   {errNotTried, errDeclined, unknown},
		"broken, as NotExecuted":        {errNotTried, errNotTried, absent},
		"declined, as a definite error": {errDeclined, errDeclined, done},
	} {
		simulateCase(t, name, func(_ *testing.T, r *rig) {
			o := newOrders(r)
			o.payments.script(slices.Repeat([]step{failWith(tc.downstream)}, 5)...)
			call := o.begin("k")
			o.pay(call, 1)
			call.finish(tc.returned)
			o.inspect("k", tc.want)
		})
	}
}

func TestHandlersOwnRetryLoopChargesOnce(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		o := newOrders(r)
		for i, fresh := range []bool{false, true} {
			bank := o.payments.replica().client(idempotency.UnaryClientInterceptor(), losingFirstReply())
			call := o.begin(fmt.Sprint(i))
			try := func(n int) result {
				return bank.chargeIn(metadata.AppendToOutgoingContext(call.ctx, "x-request-id", fmt.Sprint(fresh && n > 1)))
			}
			if try(1).wantCode(codes.Unavailable); fresh {
				try(2).wantNotSure()
			} else {
				try(2).wantReplay(1)
				call.finish(errDeclined).wantCode(codes.FailedPrecondition)
			}
			o.payments.wantRuns(i + 1)
		}
	})
}
