package scenario_test

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
)

func TestIncidentIsListedAndSettled(t *testing.T) {
	const keys = 1100 // more than two pages
	r := rig.OnRedis(t)
	a, operator := r.Pair(rig.SlowStore, idempotency.WithLease(time.Hour))
	a.Charge("done").WantFresh(1)
	a.Begin("running")
	r.Replica(rig.SlowStore, idempotency.WithLease(rig.ShortLease)).Crash("crashed")
	for range keys {
		r.Script(rig.FailWith(rig.ErrInDoubt))
	}
	rig.Concurrently(keys, func(i int) rig.Result { return a.Charge(fmt.Sprint(i)) })()

	for _, err := range operator.Guard.UnknownKeys(t.Context()) {
		rig.WantEqual(t, "the listing's error", err, nil)
		break // the iterator panics if it goes on
	}
	settled := 0
	for e, err := range operator.Guard.UnknownKeys(t.Context()) {
		rig.WantEqual(t, "the listing's error", err, nil)
		operator.WantSettle(e, idempotency.Succeeded(rig.ReceiptOf("for "+e.Key)), nil)
		settled++
	}
	rig.WantEqual(t, "keys settled", settled, keys+1)
	rig.WantEqual(t, "the receipt", a.Charge("crashed").WantReplayed(true).Resp.GetReceipt(), "for crashed")
	a.Call(rig.ChargeMethod, &testpb.Request{}, "crashed").WantRefusal(idempotency.ReasonKeyReused)
	r.WantRuns(keys + 3)
}

func TestOperatorIsToldOfAStoreFailure(t *testing.T) {
	r := rig.OnRedis(t)
	a := r.Replica(rig.SlowStore)
	a.LeaveUnknown("k")
	e := a.Inspect("k", idempotency.StateUnknown)
	r.Do("ACL", "SETUSER", "default", "-@all", "+ping")

	_, err := a.Guard.Inspect(t.Context(), "shared", rig.ChargeMethod, "k")
	rig.WantText(t, err, "NOPERM")
	rig.WantText(t, a.Guard.Settle(t.Context(), e, rig.FoundRun(1)), "NOPERM")
	var errs []error
	for _, err := range a.Guard.UnknownKeys(t.Context()) {
		errs = append(errs, err)
	}
	rig.WantEqual(t, "items listed", len(errs), 1)
	rig.WantText(t, errs[0], "NOPERM")
}

func TestInspect(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a := r.Replica()
		a.Inspect(rig.SomeUUID, idempotency.StateAbsent)
		call := a.Begin(rig.SomeUUID)
		want, _ := idempotency.FromContext(call.Ctx)
		e := a.Inspect(`"`+strings.ToUpper(rig.SomeUUID)+`"`, idempotency.StateRunning)
		rig.WantEqual(t, "the call", fmt.Sprint(e.Call), fmt.Sprint(want))
		rig.WantEqual(t, "the host", e.Host, rig.Must(os.Hostname()))
		rig.WantEqual(t, "expires in", e.ExpiresIn, rig.DefaultLease+rig.DefaultUnknownTTL)

		call.Finish(rig.ErrInDoubt)
		time.Sleep(time.Minute)
		rig.WantEqual(t, "unknown for", a.Inspect(rig.SomeUUID, idempotency.StateUnknown).UnknownFor, time.Minute)

		resp := a.Charge("succeeded").WantFresh(2).Resp
		e = a.Inspect("succeeded", idempotency.StateDone)
		rig.WantEqual(t, "has the response", proto.Equal(rig.Must(e.Response.UnmarshalNew()), resp), true)
		rig.WantNoText(t, string(r.Record("succeeded").Data), "succeeded", "shared", rig.ChargeMethod)
		a.Begin("failed").Finish(rig.ErrDeclined)
		rig.WantEqual(t, "the status", a.Inspect("failed", idempotency.StateDone).Status.Err().Error(), rig.ErrDeclined.Error())
		r.Plant("damaged", store.Held, []byte("damaged"))
		e = a.Inspect("damaged", idempotency.StateDone)
		rig.WantText(t, e.Lost, "format version")
		a.WantSettle(e, rig.FoundRun(1), idempotency.ErrNotUnknown)
	})
}

func TestSettle(t *testing.T) {
	rig.SimulateCase(t, "with a failure, for the owner's TTL", func(t *testing.T, r *rig.Service) {
		a, operator := r.Replica(idempotency.WithTTL(time.Hour)), r.Replica()
		a.LeaveUnknown("k")
		operator.WantSettle(operator.Inspect("k", idempotency.StateUnknown), idempotency.Failed(status.Convert(rig.ErrDeclined)), nil)
		e := operator.WantDecisions(idempotency.Settled)[0]
		rig.WantEqual(t, "the event", []any{e.Key, e.Code, e.Final}, []any{"k", codes.FailedPrecondition, false})
		rig.WantEqual(t, "the TTL", a.Inspect("k", idempotency.StateDone).ExpiresIn, time.Hour)
		a.Charge("k").WantCode(codes.FailedPrecondition).WantReplayed(true)
		r.WantRuns(1)
	})
	rig.SimulateCase(t, "as not happened, once that can be believed", func(_ *testing.T, r *rig.Service) {
		a, operator := r.Replica(), r.Replica(idempotency.WithLease(time.Second))
		a.LeaveUnknown("k")
		time.Sleep(rig.DefaultLease - time.Millisecond)
		early := operator.Inspect("k", idempotency.StateUnknown)
		time.Sleep(time.Millisecond)
		operator.WantSettle(early, idempotency.NothingHappened(), idempotency.ErrTooEarly)
		a.Charge("k").WantRefusal(idempotency.ReasonOutcomeUnknown)

		e := operator.Inspect("k", idempotency.StateUnknown)
		operator.WantSettle(e, idempotency.NothingHappened(), nil)
		a.LeaveUnknown("k")
		operator.WantSettle(e, idempotency.NothingHappened(), idempotency.ErrNotUnknown)
		r.WantRuns(2)
	})
	rig.SimulateCase(t, "leaves a key that a transaction has locked", func(_ *testing.T, r *rig.Service) {
		a := r.Replica()
		a.LeaveUnknown("k")
		a.Store.InjectOnce(store.Done, rig.AnswerBusy)
		a.WantSettle(a.Inspect("k", idempotency.StateUnknown), rig.FoundRun(1), idempotency.ErrNotUnknown)
	})
	rig.SimulateCase(t, "refuses a verdict that cannot be used", func(t *testing.T, r *rig.Service) {
		a := r.Replica()
		a.LeaveUnknown("k")
		for _, v := range unusableVerdicts {
			rig.WantText(t, a.Guard.Settle(t.Context(), a.Inspect("k", idempotency.StateUnknown), v), "idempotency: settle: ")
		}
		a.Charge("k").WantRefusal(idempotency.ReasonOutcomeUnknown)
	})
}

func TestSettleNeverChangesARunningOrDoneKey(t *testing.T) {
	for name, v := range map[string]idempotency.Verdict{"release": idempotency.NothingHappened(), "resolve": rig.FoundRun(7)} {
		rig.SimulateCase(t, name, func(_ *testing.T, r *rig.Service) {
			a, operator := r.Pair()
			operator.WantSettle(idempotency.Entry{State: idempotency.StateUnknown}, v, idempotency.ErrNotUnknown)
			operator.WantSettle(operator.Inspect("k", idempotency.StateAbsent), v, idempotency.ErrNotUnknown)
			owner := a.Crash("k")
			time.Sleep(2 * rig.DefaultLease)
			stale := operator.Inspect("k", idempotency.StateUnknown)

			a.Store.Restore()
			time.Sleep(rig.DefaultLease)
			operator.WantSettle(stale, v, idempotency.ErrNotUnknown)
			operator.WantSettle(operator.Inspect("k", idempotency.StateRunning), v, idempotency.ErrNotUnknown)

			owner.Finish(nil).WantFresh(1)
			operator.WantSettle(stale, v, idempotency.ErrNotUnknown)
			operator.WantSettle(operator.Inspect("k", idempotency.StateDone), v, idempotency.ErrNotUnknown)
			operator.Charge("k").WantReplay(1)
		})
	}
}

func TestOwnerThatComesBackToASettledKey(t *testing.T) {
	comeBack := func(r *rig.Service, v idempotency.Verdict) (first, retry rig.Result) {
		a, operator := r.Pair()
		owner := a.Crash("k")
		time.Sleep(2 * rig.DefaultLease)
		operator.WantSettle(operator.Inspect("k", idempotency.StateUnknown), v, nil)
		a.Store.Restore()
		return owner.Finish(nil), operator.Charge("k")
	}
	rig.SimulateCase(t, "gives the operator's answer", func(_ *testing.T, r *rig.Service) {
		first, retry := comeBack(r, rig.FoundRun(7))
		first.WantReplay(7)
		retry.WantReplay(7)
	})
	rig.SimulateCase(t, "saves its answer if nobody has claimed it", func(_ *testing.T, r *rig.Service) {
		first, retry := comeBack(r, idempotency.NothingHappened())
		first.WantFresh(1)
		retry.WantReplay(1)
	})
}
