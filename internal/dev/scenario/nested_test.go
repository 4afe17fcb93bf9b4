package scenario_test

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
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
)

func wantNotSure(r rig.Result) rig.Result {
	r.T.Helper()
	rig.WantText(r.T, r.WantCode(codes.FailedPrecondition).Err, "Step", "DeriveKey")
	return r
}

func TestRerunRepeatsNoDownstreamCall(t *testing.T) {
	for name, opt := range takeovers {
		rig.SimulateCase(t, "in a loop of equal requests, under "+name, func(_ *testing.T, r *rig.Service) {
			o := rig.NewOrders(r, opt, rig.WaitLong)
			for attempt := 1; attempt <= 4; attempt++ {
				call := o.Begin("k")
				for n := 1; n <= attempt; n++ {
					o.Pay(call, 100).WantAnswer(n).WantReplayed(n < attempt)
				}
				call.Finish(rig.ErrStoreCut)
			}
			o.Payments.WantRuns(4)
		})
	}
	rig.SimulateCase(t, "after a crash, in another order", func(_ *testing.T, r *rig.Service) {
		o := rig.NewOrders(r, idempotency.WithRerun())
		first := o.Begin("k")
		o.Pay(first, 1).WantFresh(1)
		o.Pay(first, 2).WantFresh(2)
		o.Store.Cut()
		time.Sleep(2 * rig.DefaultLease)

		rerun := r.Replica(idempotency.WithRerun()).Begin("k")
		o.Pay(rerun, 2).WantReplay(2)
		o.Pay(rerun, 1).WantReplay(1)
		o.Pay(rerun, 3).WantFresh(3)
	})
	rig.SimulateCase(t, "when they are concurrent", func(t *testing.T, r *rig.Service) {
		o := rig.NewOrders(r, idempotency.WithRerun())
		for range 5 {
			call := o.Begin("k")
			for _, res := range rig.Concurrently(20, func(i int) rig.Result { return o.Pay(call, int64(i)) })() {
				rig.WantEqual(t, "the error", res.Err, nil)
			}
			call.Finish(rig.ErrStoreCut)
		}
		o.Payments.WantRuns(20)
	})
	rig.SimulateCase(t, "when the handler retries by itself", func(_ *testing.T, r *rig.Service) {
		o := rig.NewOrders(r, idempotency.WithRerun())
		o.Payments.Script(rig.FailWith(idempotency.NotExecuted(rig.ErrDeclined)))
		first := o.Begin("k")
		o.Pay(first, 1).WantCode(codes.FailedPrecondition)
		o.Pay(first, 1).WantFresh(2)
		first.Finish(rig.ErrStoreCut)
		o.Pay(o.Begin("k"), 1).WantReplay(2)
	})
	rig.SimulateCase(t, "when the first attempt wakes up", func(_ *testing.T, r *rig.Service) {
		o := rig.NewOrders(r, idempotency.WithRerun())
		first := o.Crash("k")
		o.Pay(r.Replica(idempotency.WithRerun()).Begin("k"), 1).WantFresh(1)
		o.Store.Restore()
		first.Ctx = context.WithoutCancel(first.Ctx)
		o.Pay(first, 1).WantReplay(1)
	})
	rig.SimulateCase(t, "when a rerun in between did nothing", func(_ *testing.T, r *rig.Service) {
		o := rig.NewOrders(r, idempotency.WithRerun())
		o.LeaveUnknown("k")
		second := o.Begin("k")
		o.Pay(second, 1).WantFresh(1)
		second.Finish(rig.ErrNotTried)
		o.Pay(o.Begin("k"), 1).WantReplay(1)
	})
}

func TestRerunThatCannotBeSureRefusesTheCall(t *testing.T) {
	paidOnce := func(r *rig.Service, opts ...idempotency.Option) rig.Orders {
		o := rig.NewOrders(r, opts...)
		first := o.Begin("k")
		o.Pay(first, 1).WantFresh(1)
		first.Finish(rig.ErrStoreCut)
		return o
	}
	rig.SimulateCase(t, "with a fresh timestamp", func(t *testing.T, r *rig.Service) {
		o := paidOnce(r, idempotency.WithRerun())
		for _, end := range []func(error) error{
			func(err error) error { return err },
			func(err error) error { return status.Errorf(codes.InvalidArgument, "payment: %v", err) },
		} {
			rerun := o.Begin("k")
			err := wantNotSure(o.Bank.Invoke(rerun.Ctx, rig.ChargeMethod, &testpb.Request{Amount: 1, SentAt: timestamppb.Now()})).Err
			rig.WantText(t, rerun.Finish(end(err)).WantRefusal(idempotency.ReasonOutcomeUnknown).Err, "DeriveKey")
			rig.WantEqual(t, "needs an operator", o.Events.All()[len(o.Events.All())-1].NeedsOperator, true)
		}
		o.Inspect("k", idempotency.StateUnknown)
		o.Payments.WantRuns(1)
	})
	rig.SimulateCase(t, "but not if the timestamp is ignored", func(_ *testing.T, r *rig.Service) {
		o := rig.NewOrders(r, idempotency.WithRerun())
		for range 2 {
			call := o.Begin("k")
			o.Bank.Invoke(call.Ctx, requiredMethod, &testpb.Request{SentAt: timestamppb.Now()}).WantAnswer(1)
			call.Finish(rig.ErrStoreCut)
			time.Sleep(time.Second)
		}
	})
	rig.SimulateCase(t, "with equal requests for two accounts", func(_ *testing.T, r *rig.Service) {
		o := rig.NewOrders(r, idempotency.WithRerun())
		pay := func(call rig.HeldCall, account string) rig.Result {
			return o.Bank.ChargeIn(metadata.AppendToOutgoingContext(call.Ctx, "x-account", account))
		}
		first := o.Begin("k")
		pay(first, "alice").WantFresh(1)
		pay(first, "bob").WantFresh(2)
		first.Finish(rig.ErrStoreCut)
		wantNotSure(pay(o.Begin("k"), "bob"))
	})
	rig.SimulateCase(t, "with equal requests that overlapped", func(_ *testing.T, r *rig.Service) {
		o := rig.NewOrders(r, idempotency.WithRerun())
		first := o.Begin("k")
		slow := o.Payments.Hold(func() rig.Result { return o.Pay(first, 1) })
		o.Pay(first, 1).WantFresh(2)
		slow.Finish(nil).WantFresh(1)
		first.Finish(rig.ErrStoreCut)
		wantNotSure(o.Pay(o.Begin("k"), 1))
	})
	rig.SimulateCase(t, "with equal requests under two credentials", func(_ *testing.T, r *rig.Service) {
		o := rig.NewOrders(r, idempotency.WithRerun())
		first := o.Begin("k")
		o.Bank.ChargeIn(first.Ctx, grpc.PerRPCCredentials(bearer("alice"))).WantFresh(1)
		o.Bank.ChargeIn(first.Ctx, grpc.PerRPCCredentials(bearer("bob"))).WantFresh(2)
		first.Finish(rig.ErrStoreCut)
		wantNotSure(o.Bank.ChargeIn(o.Begin("k").Ctx, grpc.PerRPCCredentials(bearer("bob"))))
	})
	rig.SimulateCase(t, "and takes no passing refusal for an answer", func(_ *testing.T, r *rig.Service) {
		o := paidOnce(r, idempotency.WithRerun())
		o.Bank = o.Payments.Replica().Client(idempotency.UnaryClientInterceptor(),
			func(context.Context, string, any, any, *grpc.ClientConn, grpc.UnaryInvoker, ...grpc.CallOption) error {
				return status.Error(codes.ResourceExhausted, "slow down")
			})
		rerun := o.Begin("k")
		rerun.Finish(o.Pay(rerun, 1).WantCode(codes.ResourceExhausted).Err).WantRefusal(idempotency.ReasonOutcomeUnknown)
	})
	rig.SimulateCase(t, "after an attempt that kept no record", func(_ *testing.T, r *rig.Service) {
		o := paidOnce(r)
		wantNotSure(o.Pay(r.Replica(idempotency.WithRerun()).Begin("k"), 1))
	})
	rig.SimulateCase(t, "after the store may have lost it", func(_ *testing.T, r *rig.Service) {
		st := useForgetfulStore(r)
		o := paidOnce(r, idempotency.WithRerun())
		time.Sleep(time.Second)
		st.doubt()
		wantNotSure(o.Pay(o.Begin("k"), 1))
	})
	rig.SimulateCase(t, "after it has expired", func(_ *testing.T, r *rig.Service) {
		o := paidOnce(r, idempotency.WithRerun())
		for range 3 {
			time.Sleep(rig.DefaultTTL * 9 / 10)
			o.LeaveUnknown("k")
		}
		wantNotSure(o.Pay(o.Begin("k"), 1))
	})
	rig.SimulateCase(t, "and sends nothing that it cannot record", func(t *testing.T, r *rig.Service) {
		o := rig.NewOrders(r, idempotency.WithRerun())
		call := o.Begin("k")
		o.Store.InjectOnce(store.Done, rig.DropReply)
		rig.WantEqual(t, "the reason", idempotency.Reason(o.Pay(call, 1).Err), idempotency.ReasonStoreUnavailable)
		o.Payments.WantRuns(0)
		o.Pay(call, 1).WantFresh(1)
	})
	rig.SimulateCase(t, "and takes no downstream KEY_REUSED for an answer", func(_ *testing.T, r *rig.Service) {
		o := rig.NewOrders(r, idempotency.WithRerun())
		pay := func(call rig.HeldCall, amount int64) rig.Result {
			call.Ctx = idempotency.ContextWithKey(call.Ctx, idempotency.DeriveKey(call.Ctx, "pay"))
			return o.Pay(call, amount)
		}
		first := o.Begin("k")
		pay(first, 1).WantFresh(1)
		first.Finish(rig.ErrStoreCut)
		rerun := o.Begin("k")
		rerun.Finish(pay(rerun, 2).Err).WantRefusal(idempotency.ReasonOutcomeUnknown)
	})
}

func TestDownstreamKeysAreFreshAfterAReleaseOrAnExpiry(t *testing.T) {
	rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
		o := rig.NewOrders(r, idempotency.WithRerun(), idempotency.WithTTL(time.Minute), idempotency.WithUnknownTTL(time.Minute))
		for run, err := range []error{rig.ErrNotTried, nil, rig.ErrStoreCut, nil} {
			call := o.Begin("k")
			o.Pay(call, 1).WantFresh(run + 1)
			if call.Finish(err); run > 0 {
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
		"unknown, as a definite error":  {rig.ErrInDoubt, rig.ErrDeclined, unknown},
		"unknown, as NotExecuted":       {rig.ErrInDoubt, rig.ErrNotTried, unknown},
		"broken, as a definite error":   {rig.ErrNotTried, rig.ErrDeclined, unknown},
		"broken, as NotExecuted":        {rig.ErrNotTried, rig.ErrNotTried, absent},
		"declined, as a definite error": {rig.ErrDeclined, rig.ErrDeclined, done},
	} {
		rig.SimulateCase(t, name, func(_ *testing.T, r *rig.Service) {
			o := rig.NewOrders(r)
			o.Payments.Script(slices.Repeat([]rig.Action{rig.FailWith(tc.downstream)}, 5)...)
			call := o.Begin("k")
			o.Pay(call, 1)
			call.Finish(tc.returned)
			o.Inspect("k", tc.want)
		})
	}
}

func TestHandlersOwnRetryLoopChargesOnce(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		o := rig.NewOrders(r)
		for i, fresh := range []bool{false, true} {
			bank := o.Payments.Replica().Client(idempotency.UnaryClientInterceptor(), losingFirstReply())
			call := o.Begin(fmt.Sprint(i))
			try := func(n int) rig.Result {
				return bank.ChargeIn(metadata.AppendToOutgoingContext(call.Ctx, "x-request-id", fmt.Sprint(fresh && n > 1)))
			}
			if try(1).WantCode(codes.Unavailable); fresh {
				wantNotSure(try(2))
			} else {
				try(2).WantReplay(1)
				call.Finish(rig.ErrDeclined).WantCode(codes.FailedPrecondition)
			}
			o.Payments.WantRuns(i + 1)
		}
	})
}
