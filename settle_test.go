package idempotency_test

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
)

func (p *replica) wantSettle(e idempotency.Entry, v idempotency.Verdict, want error) {
	p.t.Helper()
	if err := p.guard.Settle(p.t.Context(), e, v); !errors.Is(err, want) {
		p.t.Fatalf("Settle = %v, want %v", err, want)
	}
}

func TestIncidentIsListedAndSettled(t *testing.T) {
	const keys = 1100 // more than two pages
	r := onRedis(t)
	a, operator := r.pair(slowStore, idempotency.WithLease(time.Hour))
	a.charge("done").wantFresh(1)
	a.begin("running")
	r.replica(slowStore, idempotency.WithLease(shortLease)).crash("crashed")
	for range keys {
		r.script(failWith(errInDoubt))
	}
	many(keys, func(i int) result { return a.charge(fmt.Sprint(i)) })()

	for _, err := range operator.guard.UnknownKeys(t.Context()) {
		wantEqual(t, "the listing's error", err, nil)
		break // the iterator panics if it goes on
	}
	settled := 0
	for e, err := range operator.guard.UnknownKeys(t.Context()) {
		wantEqual(t, "the listing's error", err, nil)
		operator.wantSettle(e, idempotency.Succeeded(receiptOf("for "+e.Key)), nil)
		settled++
	}
	wantEqual(t, "keys settled", settled, keys+1)
	wantEqual(t, "the receipt", a.charge("crashed").wantReplayed(true).resp.GetReceipt(), "for crashed")
	a.call(chargeMethod, &testpb.Request{}, "crashed").wantRefusal(idempotency.ReasonKeyReused)
	r.wantRuns(keys + 3)
}

func TestOperatorIsToldOfAStoreFailure(t *testing.T) {
	r := onRedis(t)
	a := r.replica(slowStore)
	a.leaveUnknown("k")
	e := a.inspect("k", idempotency.StateUnknown)
	r.do("ACL", "SETUSER", "default", "-@all", "+ping")

	_, err := a.guard.Inspect(t.Context(), "shared", chargeMethod, "k")
	wantText(t, err, "NOPERM")
	wantText(t, a.guard.Settle(t.Context(), e, foundRun(1)), "NOPERM")
	var errs []error
	for _, err := range a.guard.UnknownKeys(t.Context()) {
		errs = append(errs, err)
	}
	wantEqual(t, "items listed", len(errs), 1)
	wantText(t, errs[0], "NOPERM")
}

func TestInspect(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		a := r.replica()
		a.inspect(someUUID, idempotency.StateAbsent)
		call := a.begin(someUUID)
		want, _ := idempotency.FromContext(call.ctx)
		e := a.inspect(`"`+strings.ToUpper(someUUID)+`"`, idempotency.StateRunning)
		wantEqual(t, "the call", fmt.Sprint(e.Call), fmt.Sprint(want))
		wantEqual(t, "the host", e.Host, must(os.Hostname()))
		wantEqual(t, "expires in", e.ExpiresIn, defaultLease+defaultTTL)

		call.finish(errInDoubt)
		time.Sleep(time.Minute)
		wantEqual(t, "unknown for", a.inspect(someUUID, idempotency.StateUnknown).UnknownFor, time.Minute)

		resp := a.charge("succeeded").wantFresh(2).resp
		e = a.inspect("succeeded", idempotency.StateDone)
		wantEqual(t, "has the response", proto.Equal(must(e.Response.UnmarshalNew()), resp), true)
		wantNoText(t, string(r.record("succeeded").Data), "succeeded", "shared", chargeMethod)
		a.begin("failed").finish(errDeclined)
		wantEqual(t, "the status", a.inspect("failed", idempotency.StateDone).Status.Err().Error(), errDeclined.Error())
		r.plant("damaged", store.Held, []byte("damaged"))
		e = a.inspect("damaged", idempotency.StateDone)
		wantText(t, e.Lost, "format version")
		a.wantSettle(e, foundRun(1), idempotency.ErrNotUnknown)
	})
}

func TestSettle(t *testing.T) {
	simulateCase(t, "with a failure, for the owner's TTL", func(t *testing.T, r *rig) {
		a, operator := r.replica(idempotency.WithTTL(time.Hour)), r.replica()
		a.leaveUnknown("k")
		operator.wantSettle(operator.inspect("k", idempotency.StateUnknown), idempotency.Failed(status.Convert(errDeclined)), nil)
		e := operator.wantDecisions(idempotency.Settled)[0]
		wantEqual(t, "the event", []any{e.Key, e.Code, e.Final}, []any{"k", codes.FailedPrecondition, false})
		wantEqual(t, "the TTL", a.inspect("k", idempotency.StateDone).ExpiresIn, time.Hour)
		a.charge("k").wantCode(codes.FailedPrecondition).wantReplayed(true)
		r.wantRuns(1)
	})
	simulateCase(t, "as not happened, once that can be believed", func(_ *testing.T, r *rig) {
		a, operator := r.replica(), r.replica(idempotency.WithLease(time.Second))
		a.leaveUnknown("k")
		time.Sleep(defaultLease - time.Millisecond)
		early := operator.inspect("k", idempotency.StateUnknown)
		time.Sleep(time.Millisecond)
		operator.wantSettle(early, idempotency.NothingHappened(), idempotency.ErrTooEarly)
		a.charge("k").wantRefusal(idempotency.ReasonOutcomeUnknown)

		e := operator.inspect("k", idempotency.StateUnknown)
		operator.wantSettle(e, idempotency.NothingHappened(), nil)
		a.leaveUnknown("k")
		operator.wantSettle(e, idempotency.NothingHappened(), idempotency.ErrNotUnknown)
		r.wantRuns(2)
	})
	simulateCase(t, "leaves a key that a transaction has locked", func(_ *testing.T, r *rig) {
		a := r.replica()
		a.leaveUnknown("k")
		a.link.injectOnce(store.Done, locked)
		a.wantSettle(a.inspect("k", idempotency.StateUnknown), foundRun(1), idempotency.ErrNotUnknown)
	})
	simulateCase(t, "refuses a verdict that cannot be used", func(t *testing.T, r *rig) {
		a := r.replica()
		a.leaveUnknown("k")
		for _, v := range unusableVerdicts {
			wantText(t, a.guard.Settle(t.Context(), a.inspect("k", idempotency.StateUnknown), v), "idempotency: settle: ")
		}
		a.charge("k").wantRefusal(idempotency.ReasonOutcomeUnknown)
	})
}

func TestSettleNeverChangesARunningOrDoneKey(t *testing.T) {
	for name, v := range map[string]idempotency.Verdict{"release": idempotency.NothingHappened(), "resolve": foundRun(7)} {
		simulateCase(t, name, func(_ *testing.T, r *rig) {
			a, operator := r.pair()
			operator.wantSettle(idempotency.Entry{State: idempotency.StateUnknown}, v, idempotency.ErrNotUnknown)
			operator.wantSettle(operator.inspect("k", idempotency.StateAbsent), v, idempotency.ErrNotUnknown)
			owner := a.crash("k")
			time.Sleep(2 * defaultLease)
			stale := operator.inspect("k", idempotency.StateUnknown)

			a.link.heal()
			time.Sleep(defaultLease)
			operator.wantSettle(stale, v, idempotency.ErrNotUnknown)
			operator.wantSettle(operator.inspect("k", idempotency.StateRunning), v, idempotency.ErrNotUnknown)

			owner.finish(nil).wantFresh(1)
			operator.wantSettle(stale, v, idempotency.ErrNotUnknown)
			operator.wantSettle(operator.inspect("k", idempotency.StateDone), v, idempotency.ErrNotUnknown)
			operator.charge("k").wantReplay(1)
		})
	}
}

func TestOwnerThatComesBackToASettledKey(t *testing.T) {
	comeBack := func(r *rig, v idempotency.Verdict) (first, retry result) {
		a, operator := r.pair()
		owner := a.crash("k")
		time.Sleep(2 * defaultLease)
		operator.wantSettle(operator.inspect("k", idempotency.StateUnknown), v, nil)
		a.link.heal()
		return owner.finish(nil), operator.charge("k")
	}
	simulateCase(t, "gives the operator's answer", func(_ *testing.T, r *rig) {
		first, retry := comeBack(r, foundRun(7))
		first.wantReplay(7)
		retry.wantReplay(7)
	})
	simulateCase(t, "saves its answer if nobody has claimed it", func(_ *testing.T, r *rig) {
		first, retry := comeBack(r, idempotency.NothingHappened())
		first.wantFresh(1)
		retry.wantReplay(1)
	})
}
