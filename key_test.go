package idempotency_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/memstore"
)

func TestSpellingsOfAKey(t *testing.T) {
	upper := strings.ToUpper(rig.SomeUUID)
	rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
		a := r.Replica()
		// Each row is one key, and each of its entries is one call's values.
		for i, spellings := range [][][]string{
			{{"k"}, {"  k "}, {`"k"`}, {` "k" `}, {"k", "k"}, {"k", `"k"`}},
			{{"K"}},
			{{rig.SomeUUID}, {upper}, {`"` + upper + `"`}, {rig.SomeUUID, upper}},
			{{`a"b\c`}, {`"a\"b\\c"`}},
			{{"a b"}, {`"a b"`}},
			{{`"`}},
			{{strings.Repeat("x", 255)}, {`"` + strings.Repeat("x", 255) + `"`}},
		} {
			for _, values := range spellings {
				a.Charge(values...).WantAnswer(i + 1)
			}
		}
	})
}

func TestMalformedKeyIsRefused(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a := r.Replica()
		for _, values := range [][]string{
			{""}, {"  "}, {`""`}, {"secret", "other"}, {"secret", ""}, {`"secret"x"`}, {`"secret\"`}, {`"secret\n"`},
			{"secret" + strings.Repeat("x", 250)},
		} {
			rig.WantNoText(t, a.Charge(values...).WantRefusal(idempotency.ReasonKeyInvalid).Err.Error(), "secret")
		}
		// gRPC's Go client will not send these, but others do.
		for _, key := range []string{"é", "a\x00", "a\x7f", "a\nb"} {
			_, err := rig.CallDirectly(t.Context(), a.Guard, key, rig.UsualRequest(), r.Handler)
			rig.WantEqual(t, "the reason", idempotency.Reason(err), idempotency.ReasonKeyInvalid)
		}
		rig.WantEqual(t, "store calls", a.Store.Calls.Load(), 0)
		r.WantRuns(0)
	})
}

// keyParser returns what the server makes of a value, or "" if it refuses it.
func keyParser(ctx context.Context) func(value string) string {
	var key string
	g := rig.NewGuard(memstore.New(memstore.WithMaxBytes(1)), idempotency.WithObserver(func(_ context.Context, e idempotency.Event) {
		if key = e.Key; e.Reason == idempotency.ReasonKeyInvalid {
			key = ""
		}
	}))
	return func(value string) string {
		key = "no event"
		_, _ = rig.CallDirectly(ctx, g, value, rig.UsualRequest(), func(context.Context, any) (any, error) { return nil, rig.ErrNotTried })
		return key
	}
}

func TestKeyKeepsItsPartsApart(t *testing.T) {
	parse := keyParser(t.Context())
	part := rapid.OneOf(rapid.StringMatching(`(:|%|%3A|"| |a|){0,3}`), rapid.String(), rapid.StringMatching(`a{250,258}`))
	parts := rapid.SliceOfN(part, 1, 3)
	rapid.Check(t, func(t *rapid.T) {
		x, y := parts.Draw(t, "x"), parts.Draw(t, "y")
		key := idempotency.KeyWithEmptyParts(x...)
		if strings.Join(x, "") == "" {
			t.Skip("no text gives no key")
		}
		if got := parse(key); got != key {
			t.Fatalf("the server reads %q as %q", key, got)
		}
		for _, other := range [][]string{y, {strings.Join(x, ":")}, {key}} {
			if !slices.Equal(x, other) && idempotency.KeyWithEmptyParts(other...) == key {
				t.Fatalf("%q and %q both give %q", x, other, key)
			}
		}
	})
}

func TestKeyFunc(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a, b := r.Pair(idempotency.WithRequiredKey(), idempotency.WithKeyFunc(func(_ context.Context, req *testpb.Request) (string, error) {
			return req.GetNote(), map[string]error{"status": rig.ErrDeclined, "plain": errors.New("secret")}[req.GetNote()]
		}))
		send := func(p *rig.Replica, note string, keys ...string) rig.Result {
			return p.Call(rig.ChargeMethod, &testpb.Request{Note: note}, keys...)
		}
		text := "Zoë\n" + strings.Repeat("x", 1000)

		send(a, text, "one").WantFresh(1)
		send(b, text, "two").WantReplay(1)
		send(b, " "+text).WantFresh(2)
		send(a, "", "k").WantFresh(3)
		send(b, "", "k").WantReplay(3)

		send(a, "").WantRefusal(idempotency.ReasonKeyRequired)
		send(a, strings.Repeat("x", 16<<10+1)).WantRefusal(idempotency.ReasonKeyInvalid)
		send(a, "status").WantCode(codes.FailedPrecondition)
		rig.WantNoText(t, send(a, "plain").WantCode(codes.InvalidArgument).Err.Error(), "secret")
		r.WantRuns(3)
	})
}

func TestKeyField(t *testing.T) {
	byField := idempotency.ForMethod(rig.ChargeMethod, idempotency.WithKeyField("request_id"))
	for method, opts := range map[string]rig.Options{rig.ChargeMethod: {byField}, testpb.Annotated_ByField_FullMethodName: nil} {
		rig.SimulateCase(t, "on the server of "+method, func(_ *testing.T, r *rig.Service) {
			a := r.Replica(opts...)
			send := func(field string, keys ...string) rig.Result {
				return a.Call(method, &testpb.Request{RequestId: field}, keys...)
			}
			send(rig.SomeUUID).WantFresh(1)
			send(strings.ToUpper(rig.SomeUUID), rig.SomeUUID).WantReplay(1)
			send("", rig.SomeUUID).WantReplay(1)
			send(rig.SomeUUID, "other").WantRefusal(idempotency.ReasonKeyInvalid)
			send("é").WantRefusal(idempotency.ReasonKeyInvalid)
			send("").WantFresh(2)
			send("").WantFresh(3)
		})
		rig.SimulateCase(t, "on the client of "+method, func(t *testing.T, r *rig.Service) {
			var fields rig.List[string]
			r.Before = append(r.Before, func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
				fields.Add(req.(*testpb.Request).GetRequestId())
				return next(ctx, req)
			})
			attempts := r.Attempts(1)
			a := r.Replica(opts...)
			c := a.Client(idempotency.UnaryClientInterceptor(opts...), rig.StockRetry())
			req := &testpb.Request{Labels: map[string]string{"a": "b"}, Source: &testpb.Request_Card{Card: "visa"}}
			req.ProtoReflect().SetUnknown([]byte{0xf8, 0x07, 0x01})
			original := proto.Clone(req)

			c.Call(method, req).WantReplay(1)
			rig.WantEqual(t, "the caller's message is unchanged", proto.Equal(req, original), true)
			key := attempts.All()[0]
			c.Call(method, &testpb.Request{RequestId: "mine"}).WantFresh(2)
			rig.WantEqual(t, "fields", fields.All(), []string{key, key, "mine"})
			a.Call(method, req, key).WantReplay(1) // so the copy lacked nothing

			err := c.Call(method, &testpb.Request{RequestId: "mine"}, "other").Err
			rig.WantEqual(t, "the reason", idempotency.Reason(err), idempotency.ReasonKeyInvalid)
		})
	}
}

func TestKeyWithAnEmptyPartIsRefused(t *testing.T) {
	for name, key := range map[string]string{
		"last": idempotency.Key("charge", "u1", ""), "only": idempotency.Key(""), "all": idempotency.Key("", ""),
		"inside other text": "v1/" + idempotency.Key("u1", ""), "inside another key": idempotency.Key("v1", idempotency.Key("u1", "")),
	} {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			a, ctx := r.Replica(), idempotency.ContextWithKey(t.Context(), key)
			err := a.Client(idempotency.RetryClientInterceptor()).ChargeIn(ctx).Err
			rig.WantEqual(t, "the reason", idempotency.Reason(err), idempotency.ReasonKeyInvalid)
			rig.WantText(t, err, "is empty")
			a.ChargeIn(ctx).WantCode(codes.Internal) // gRPC will not send it

			fromRequest := r.Replica(idempotency.WithKeyFunc(func(context.Context, *testpb.Request) (string, error) { return key, nil }))
			rig.WantText(t, fromRequest.Charge().WantRefusal(idempotency.ReasonKeyInvalid).Err, "is empty")
			fromRequest.Charge("k").WantRefusal(idempotency.ReasonKeyInvalid)
			r.Replica(idempotency.WithKeyField("request_id")).Call(rig.ChargeMethod, &testpb.Request{RequestId: key}).WantRefusal(idempotency.ReasonKeyInvalid)
			r.WantRuns(0)
		})
	}
	rig.WantEqual(t, "the key as it was", idempotency.KeyWithEmptyParts("charge", "u1", ""), "charge:u1:")
}
