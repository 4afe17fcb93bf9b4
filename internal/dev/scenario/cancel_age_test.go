package scenario_test

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	pb "github.com/idempotency/idempotency/proto/idempotency/v1"
)

func TestKeyThatMayBeForgottenIsUnknown(t *testing.T) {
	rig.SimulateCase(t, "expired", func(t *testing.T, r *rig.Service) {
		k := withKeyService(r)
		generated := generatedKey(k.Replica)
		k.Charge("k").WantFresh(1)
		k.Charge("in Go").WantFresh(2)
		sent := time.Now()
		time.Sleep(rig.DefaultTTL + time.Second)

		k.aged(time.Since(sent)).want("k", "UNKNOWN", "")
		k.Inspect("k", idempotency.StateAbsent) // To ask changes nothing.
		k.aged(time.Since(sent)).want("k", "UNKNOWN", "UNKNOWN")
		k.aged(0).want("k", "UNKNOWN", "UNKNOWN")
		k.aged(0).want(generated, "UNKNOWN", "UNKNOWN")
		e := rig.Must(k.Guard.Cancel(t.Context(), "shared", rig.ChargeMethod, "in Go", idempotency.WithFirstSent(sent)))
		rig.WantEqual(t, "the cause", e.Cause, idempotency.CauseForgotten)

		// An operator's word lets the key be cancelled, however often it is asked about first.
		time.Sleep(2 * rig.DefaultLease)
		k.WantSettle(k.Inspect("k", idempotency.StateUnknown), idempotency.NothingHappened(), nil)
		k.aged(time.Since(sent)).want("k", "ABSENT", "")
		k.aged(time.Since(sent)).want("k", "ABSENT", "CANCELLED")
	})
	rig.SimulateCase(t, "asking does not hide a loss", func(t *testing.T, r *rig.Service) {
		st := useForgetfulStore(r)
		k := withKeyService(r)
		k.Charge("k").WantFresh(1)
		time.Sleep(time.Second)
		st.forget()
		time.Sleep(time.Second)
		k.aged(time.Millisecond).want("k", "ABSENT", "")
		k.aged(2*time.Second).want("k", "UNKNOWN", "")
		k.ChargeIn(aged(rig.WithKeys(t.Context(), "k"), "2000")).WantRefusal(idempotency.ReasonOutcomeUnknown)
		r.WantRuns(1)
	})
}

func TestKeyWithNoAgeIsNeverTakenForOneThatHasNotRun(t *testing.T) {
	for name, opts := range map[string]rig.Options{"default": nil, "rerun": {idempotency.WithRerun()}, "encrypted": rig.Encrypted} {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			k := withKeyService(r, opts...).aged(0)
			refused := func(key string) {
				t.Helper()
				k.wantError(key, codes.InvalidArgument, "say when it was first sent")
				e, err := k.Guard.Cancel(t.Context(), "shared", rig.ChargeMethod, key)
				rig.WantEqual(t, "Cancel", []any{e.Cancelled(), status.Code(err)}, []any{false, codes.InvalidArgument})
				k.Inspect(key, idempotency.StateAbsent)
			}
			refused("k")
			k.Charge("k").WantFresh(1)
			k.want("k", "SUCCEEDED", "SUCCEEDED")
			time.Sleep(rig.DefaultTTL + time.Second)
			refused("k")

			r.Script(rig.FailWith(rig.ErrNotTried))
			k.Charge("released").WantCode(codes.Unavailable)
			refused("released")
			k.aged(time.Second).want("released", "", "CANCELLED")
			k.want("released", "CANCELLED", "CANCELLED")
			r.WantRuns(2)
		})
	}
}

// An age goes stale while its question waits, and a time is wrong if the caller's clock is.
func TestKeyIsAsOldAsItsOldestDate(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		k := withKeyService(r)
		sent, generated := timestamppb.Now(), generatedKey(k.Replica)
		time.Sleep(rig.DefaultTTL + time.Second)
		now, age, young := timestamppb.Now(), durationpb.New(time.Since(sent.AsTime())), durationpb.New(time.Second)
		for name, c := range map[string]struct {
			req  *pb.CancelKeyRequest
			want string
		}{
			"a stale age":       {&pb.CancelKeyRequest{Key: "stale", FirstSent: sent, Age: young}, "KEY_STATE_UNKNOWN"},
			"a fast clock":      {&pb.CancelKeyRequest{Key: "fast", FirstSent: now, Age: age}, "KEY_STATE_UNKNOWN"},
			"its own date":      {&pb.CancelKeyRequest{Key: generated, FirstSent: now, Age: young}, "KEY_STATE_UNKNOWN"},
			"an age beside its": {&pb.CancelKeyRequest{Key: generatedKey(k.Replica), Age: age}, "KEY_STATE_UNKNOWN"},
			"a young key":       {&pb.CancelKeyRequest{Key: "young", FirstSent: now, Age: young}, "KEY_STATE_CANCELLED"},
			"only an age":       {&pb.CancelKeyRequest{Key: "k", Age: young}, "KEY_INVALID"},
			"only a time":       {&pb.CancelKeyRequest{Key: "k", FirstSent: now}, "KEY_INVALID"},
			"an empty time":     {&pb.CancelKeyRequest{Key: "k", FirstSent: new(timestamppb.Timestamp), Age: young}, "KEY_INVALID"},
			"a time in ms":      {&pb.CancelKeyRequest{Key: "k", FirstSent: &timestamppb.Timestamp{Seconds: time.Now().UnixMilli()}, Age: young}, "KEY_INVALID"},
		} {
			c.req.Method = rig.ChargeMethod
			got, err := k.client.GetKey(k.ctx, &pb.GetKeyRequest{Method: c.req.Method, Key: c.req.Key, FirstSent: c.req.FirstSent, Age: c.req.Age})
			rig.WantEqual(t, "GetKey with "+name, cmp.Or(string(idempotency.Reason(err)), got.GetStatus().GetState().String()), strings.Replace(c.want, "CANCELLED", "ABSENT", 1))
			resp, err := k.client.CancelKey(k.ctx, c.req)
			rig.WantEqual(t, "CancelKey with "+name, cmp.Or(string(idempotency.Reason(err)), resp.GetStatus().GetState().String()), c.want)
		}
		k.Charge("k").WantFresh(1)
	})
}

func TestUndatedAttemptThatDoesNothingHidesNoEarlierRun(t *testing.T) {
	for name, lose := range map[string]func(forget func()){
		"expired": func(func()) { time.Sleep(rig.DefaultTTL + time.Second) },
		"lost":    func(forget func()) { time.Sleep(time.Second); forget() },
	} {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			st := useForgetfulStore(r)
			k, sent := withKeyService(r), time.Now()
			doNothing := func() {
				for range 2 {
					r.Script(rig.FailWith(rig.ErrNotTried))
					k.Charge("k").WantCode(codes.Unavailable)
					time.Sleep(time.Second)
				}
			}
			retry := func() context.Context {
				return aged(rig.WithKeys(t.Context(), "k"), fmt.Sprint(time.Since(sent).Milliseconds()))
			}
			k.Charge("k").WantFresh(1)
			lose(st.forget)
			time.Sleep(time.Second)
			doNothing()
			k.aged(time.Since(sent)).want("k", "UNKNOWN", "")
			k.ChargeIn(retry()).WantRefusal(idempotency.ReasonOutcomeUnknown)
			r.WantRuns(3)

			// An operator's word outlasts such attempts.
			time.Sleep(2 * rig.DefaultLease)
			k.WantSettle(k.Inspect("k", idempotency.StateUnknown), idempotency.NothingHappened(), nil)
			doNothing()
			k.ChargeIn(retry()).WantFresh(6)
		})
	}
}
