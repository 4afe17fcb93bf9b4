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
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/memstore"
)

const someUUID = "8e03978e-40d5-43e8-bc93-6894a57f9324"

func TestSpellingsOfAKey(t *testing.T) {
	upper := strings.ToUpper(someUUID)
	simulate(t, func(_ *testing.T, r *rig) {
		a := r.replica()
		// Each row is one key, and each of its entries is one call's values.
		for i, spellings := range [][][]string{
			{{"k"}, {"  k "}, {`"k"`}, {` "k" `}, {"k", "k"}, {"k", `"k"`}},
			{{"K"}},
			{{someUUID}, {upper}, {`"` + upper + `"`}, {someUUID, upper}},
			{{`a"b\c`}, {`"a\"b\\c"`}},
			{{"a b"}, {`"a b"`}},
			{{`"`}},
			{{strings.Repeat("x", 255)}, {`"` + strings.Repeat("x", 255) + `"`}},
		} {
			for _, values := range spellings {
				a.charge(values...).wantAnswer(i + 1)
			}
		}
	})
}

func TestMalformedKeyIsRefused(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		a := r.replica()
		for _, values := range [][]string{
			{""}, {"  "}, {`""`}, {"secret", "other"}, {"secret", ""}, {`"secret"x"`}, {`"secret\"`}, {`"secret\n"`},
			{"secret" + strings.Repeat("x", 250)},
		} {
			wantNoText(t, a.charge(values...).wantRefusal(idempotency.ReasonKeyInvalid).err.Error(), "secret")
		}
		// gRPC's Go client will not send these, but others do.
		for _, key := range []string{"é", "a\x00", "a\x7f", "a\nb"} {
			_, err := callDirectly(t.Context(), a.guard, key, usualRequest(), r.handleAny)
			wantEqual(t, "the reason", idempotency.Reason(err), idempotency.ReasonKeyInvalid)
		}
		wantEqual(t, "store calls", a.link.calls.Load(), 0)
		r.wantRuns(0)
	})
}

// keyParser returns what the server makes of a value, or "" if it refuses it.
func keyParser(ctx context.Context) func(value string) string {
	var key string
	g := bareGuard(memstore.New(memstore.WithMaxBytes(1)), idempotency.WithObserver(func(_ context.Context, e idempotency.Event) {
		if key = e.Key; e.Reason == idempotency.ReasonKeyInvalid {
			key = ""
		}
	}))
	return func(value string) string {
		key = "no event"
		_, _ = callDirectly(ctx, g, value, usualRequest(), func(context.Context, any) (any, error) { return nil, errNotTried })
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
	simulate(t, func(t *testing.T, r *rig) {
		a, b := r.pair(idempotency.WithRequiredKey(), idempotency.WithKeyFunc(func(_ context.Context, req *testpb.Request) (string, error) {
			return req.GetNote(), map[string]error{"status": errDeclined, "plain": errors.New("secret")}[req.GetNote()]
		}))
		send := func(p *replica, note string, keys ...string) result {
			return p.call(chargeMethod, &testpb.Request{Note: note}, keys...)
		}
		text := "Zoë\n" + strings.Repeat("x", 1000)

		send(a, text, "one").wantFresh(1)
		send(b, text, "two").wantReplay(1)
		send(b, " "+text).wantFresh(2)
		send(a, "", "k").wantFresh(3)
		send(b, "", "k").wantReplay(3)

		send(a, "").wantRefusal(idempotency.ReasonKeyRequired)
		send(a, strings.Repeat("x", 16<<10+1)).wantRefusal(idempotency.ReasonKeyInvalid)
		send(a, "status").wantCode(codes.FailedPrecondition)
		wantNoText(t, send(a, "plain").wantCode(codes.InvalidArgument).err.Error(), "secret")
		r.wantRuns(3)
	})
}

func TestKeyField(t *testing.T) {
	byField := idempotency.ForMethod(chargeMethod, idempotency.WithKeyField("request_id"))
	for method, opts := range map[string]options{chargeMethod: {byField}, testpb.Annotated_ByField_FullMethodName: nil} {
		simulateCase(t, "on the server of "+method, func(_ *testing.T, r *rig) {
			a := r.replica(opts...)
			send := func(field string, keys ...string) result {
				return a.call(method, &testpb.Request{RequestId: field}, keys...)
			}
			send(someUUID).wantFresh(1)
			send(strings.ToUpper(someUUID), someUUID).wantReplay(1)
			send("", someUUID).wantReplay(1)
			send(someUUID, "other").wantRefusal(idempotency.ReasonKeyInvalid)
			send("é").wantRefusal(idempotency.ReasonKeyInvalid)
			send("").wantFresh(2)
			send("").wantFresh(3)
		})
		simulateCase(t, "on the client of "+method, func(t *testing.T, r *rig) {
			var fields journal[string]
			r.before = append(r.before, func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
				fields.add(req.(*testpb.Request).GetRequestId())
				return next(ctx, req)
			})
			attempts := r.attempts(1)
			a := r.replica(opts...)
			c := a.client(idempotency.UnaryClientInterceptor(opts...), stockRetry())
			req := &testpb.Request{Labels: map[string]string{"a": "b"}, Source: &testpb.Request_Card{Card: "visa"}}
			req.ProtoReflect().SetUnknown([]byte{0xf8, 0x07, 0x01})
			original := proto.Clone(req)

			c.call(method, req).wantReplay(1)
			wantEqual(t, "the caller's message is unchanged", proto.Equal(req, original), true)
			key := attempts.all()[0]
			c.call(method, &testpb.Request{RequestId: "mine"}).wantFresh(2)
			wantEqual(t, "fields", fields.all(), []string{key, key, "mine"})
			a.call(method, req, key).wantReplay(1) // so the copy lacked nothing

			err := c.call(method, &testpb.Request{RequestId: "mine"}, "other").err
			wantEqual(t, "the reason", idempotency.Reason(err), idempotency.ReasonKeyInvalid)
		})
	}
}

func TestKeyWithAnEmptyPartIsRefused(t *testing.T) {
	for name, key := range map[string]string{
		"last": idempotency.Key("charge", "u1", ""), "only": idempotency.Key(""), "all": idempotency.Key("", ""),
		"inside other text": "v1/" + idempotency.Key("u1", ""), "inside another key": idempotency.Key("v1", idempotency.Key("u1", "")),
	} {
		simulateCase(t, name, func(t *testing.T, r *rig) {
			a, ctx := r.replica(), idempotency.ContextWithKey(t.Context(), key)
			err := a.client(idempotency.RetryClientInterceptor()).chargeIn(ctx).err
			wantEqual(t, "the reason", idempotency.Reason(err), idempotency.ReasonKeyInvalid)
			wantText(t, err, "is empty")
			a.chargeIn(ctx).wantCode(codes.Internal) // gRPC will not send it

			fromRequest := r.replica(idempotency.WithKeyFunc(func(context.Context, *testpb.Request) (string, error) { return key, nil }))
			wantText(t, fromRequest.charge().wantRefusal(idempotency.ReasonKeyInvalid).err, "is empty")
			fromRequest.charge("k").wantRefusal(idempotency.ReasonKeyInvalid)
			r.replica(idempotency.WithKeyField("request_id")).call(chargeMethod, &testpb.Request{RequestId: key}).wantRefusal(idempotency.ReasonKeyInvalid)
			r.wantRuns(0)
		})
	}
	wantEqual(t, "the key as it was", idempotency.KeyWithEmptyParts("charge", "u1", ""), "charge:u1:")
}
