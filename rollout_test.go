package idempotency_test

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/reflection"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/memstore"
)

const nextCharge = "/next.Bank/Charge"

// nextBank links in a second version of Bank, with messages of its own.
var nextBank = sync.OnceValue(func() protoreflect.FileDescriptor {
	var file descriptorpb.FileDescriptorProto
	must(0, prototext.Unmarshal([]byte(`name: "next.proto" package: "next" syntax: "proto3"
		message_type { name: "Order"
			field { name: "payer" number: 1 type: TYPE_STRING } field { name: "cents" number: 4 type: TYPE_INT32 } }
		message_type { name: "Receipt" field { name: "id" number: 1 type: TYPE_STRING } }
		message_type { name: "Count" field { name: "n" number: 1 type: TYPE_INT64 } }
		service { name: "Bank"
			method { name: "Charge" input_type: "Order" output_type: "Receipt" }
			method { name: "Export" input_type: "Order" output_type: "Receipt" server_streaming: true
				options { [idempotency.v1.policy] { key_required: true } } }
			method { name: "Count" input_type: "Order" output_type: ".next.Count" } }`), &file))
	linked := must(protodesc.NewFile(&file, nil))
	return must(linked, protoregistry.GlobalFiles.RegisterFile(linked))
})

func nextReceipt(id string) proto.Message {
	m := dynamicpb.NewMessage(nextBank().Messages().ByName("Receipt"))
	m.Set(m.Descriptor().Fields().ByName("id"), protoreflect.ValueOfString(id))
	return m
}

// serveBothBanks returns the type of each response that leaves the guard.
func (r *rig) serveBothBanks() *journal[protoreflect.FullName] {
	order, types, register := nextBank().Messages().ByName("Order"), new(journal[protoreflect.FullName]), r.register
	r.before = append(r.before, func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		resp, err := next(ctx, req)
		if err == nil {
			types.add(proto.MessageName(resp.(proto.Message)))
		}
		return resp, err
	})
	charge := func(_ any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor) (any, error) {
		req := dynamicpb.NewMessage(order)
		must(0, decode(req))
		return intercept(ctx, req, &grpc.UnaryServerInfo{FullMethod: nextCharge}, func(ctx context.Context, _ any) (any, error) {
			resp, err := r.handle(ctx)
			return nextReceipt(resp.GetReceipt()), err
		})
	}
	r.register = func(srv *grpc.Server) {
		register(srv)
		srv.RegisterService(&grpc.ServiceDesc{ServiceName: "next.Bank", Methods: []grpc.MethodDesc{{MethodName: "Charge", Handler: charge}}}, nil)
	}
	return types
}

func TestWithNameSharesKeys(t *testing.T) {
	for name, rename := range map[string]idempotency.Option{
		"a method":  idempotency.ForMethod(nextCharge, idempotency.WithName(chargeMethod), idempotency.WithDefaults()),
		"a service": idempotency.ForMethod("/next.Bank/*", idempotency.WithName(bankService)),
	} {
		simulateCase(t, name, func(t *testing.T, r *rig) {
			types := r.serveBothBanks()
			before, after := r.replica(), r.replica(rename)
			next := func(key string) result { return after.call(nextCharge, usualRequest(), key) }
			before.charge("k").wantFresh(1)
			next("k").wantReplay(1)
			next("j").wantFresh(2)
			after.charge("j").wantReplay(2)
			wantEqual(t, "the responses' types", types.all(),
				[]protoreflect.FullName{"idempotency.test.Response", "next.Receipt", "next.Receipt", "idempotency.test.Response"})
			after.call(nextCharge, &testpb.Request{Amount: 1}, "k").wantRefusal(idempotency.ReasonKeyReused)
			after.call(refundMethod, usualRequest(), "k").wantFresh(3)

			r.script(failWith(errInDoubt))
			next("u").wantRefusal(idempotency.ReasonOutcomeUnknown)
			e := must(after.guard.Inspect(t.Context(), "shared", nextCharge, "u"))
			wantEqual(t, "the entry", e.Call, after.inspect("u", idempotency.StateUnknown).Call)
			wantText(t, after.guard.Settle(t.Context(), e, idempotency.Succeeded(usualRequest())), "not a idempotency.test.Request")
			wantEqual(t, "Settle", after.guard.Settle(t.Context(), e, idempotency.Succeeded(nextReceipt("run 9"))), nil)
			next("u").wantReplay(9)
			after.charge("u").wantReplay(9)
			wantEqual(t, "the responses' types", types.all()[5:], []protoreflect.FullName{"next.Receipt", "idempotency.test.Response"})
			r.wantRuns(4)
		})
	}
}

func TestWithNameOfAMethodThatIsGone(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		const gone = "/old.Bank/Pay"
		a := r.replica(idempotency.ForMethod(chargeMethod, idempotency.WithName(gone)), idempotency.ForMethod("/orders/send", idempotency.WithName("/orders/ship")))
		a.charge("k").wantFresh(1)
		e := must(a.guard.Inspect(t.Context(), "shared", gone, "k"))
		wantEqual(t, "the answer", must(e.Response.UnmarshalNew()).(*testpb.Response).GetReceipt(), "run 1")
		wantEqual(t, "the event's method", a.events.all()[0].Method, gone)

		do := func(name string, opts ...idempotency.Option) (string, error) {
			return idempotency.Do(t.Context(), a.guard, idempotency.Operation{Scope: "s", Name: name, Key: "k"},
				func(context.Context) (string, error) { return name, nil }, opts...)
		}
		wantEqual(t, "the results", []string{must(do("/orders/ship")), must(do("/orders/send", idempotency.WithTTL(time.Hour)))}, []string{"/orders/ship", "/orders/ship"})
		_, err := do("/orders/pack", idempotency.WithName("/orders/ship"))
		wantText(t, err, "inside ForMethod")
	})
}

func TestWithNameRefusesAccidents(t *testing.T) {
	nextBank()
	rename := func(from, to string) idempotency.Option { return idempotency.ForMethod(from, idempotency.WithName(to)) }
	for want, opts := range map[string]options{
		"inside ForMethod":                 {idempotency.WithName(chargeMethod)},
		"a service takes a service's":      {rename(bankService, chargeMethod)},
		"a method takes a method's":        {rename(chargeMethod, bankService)},
		`"charge" is not of the form`:      {rename(chargeMethod, "charge")},
		"own records under /c/m":           {rename("/a/m", "/b/m"), rename("/b/m", "/c/m")},
		"own records under /c/n":           {rename("/a/*", "/b/*"), rename("/b/m", "/c/n")},
		"only one of them is a stream":     {rename(watchMethod, chargeMethod)},
		"one number and different types":   {rename("/next.Bank/Count", chargeMethod)},
		"share records with /next.Bank/Co": {rename("/next.Bank/Count", "/old/m"), rename(chargeMethod, "/old/m")},
	} {
		_, err := idempotency.New(memstore.New(), idempotency.SharedScope, opts...)
		wantText(t, err, "WithName", want)
	}
}

func TestUnaryMethodDoesNotReplayAStream(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		unary := r.replica(idempotency.ForMethod(chargeMethod, idempotency.WithName("/old/m")))
		r.serveFeed(twoRows)
		r.replica(guardWatch(idempotency.WithName("/old/m"))).watch("k").wantRows(1, 2)
		time.Sleep(time.Second)
		unary.charge("k").wantRefusal(idempotency.ReasonResultLost)
		r.wantRuns(1)
	})
}

func TestKeylessObserver(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		var seen journal[string]
		a := r.replica(guardWatch(), idempotency.ForMethod(refundMethod, idempotency.WithRequiredKey()),
			idempotency.WithKeylessObserver(func(context.Context, string) { panic("an observer's bug") }),
			idempotency.WithKeylessObserver(func(_ context.Context, method string) { seen.add(method) }))
		a.charge().wantFresh(1)
		a.watch().wantCode(codes.OK)
		a.call(balanceMethod, usualRequest()).wantFresh(3)
		a.wantDecisions()
		a.charge("k").wantFresh(4)
		a.call(refundMethod, usualRequest()).wantRefusal(idempotency.ReasonKeyRequired)
		wantEqual(t, "the keyless calls", seen.all(), []string{chargeMethod, watchMethod})
	})
}

func TestCheck(t *testing.T) {
	srv := grpc.NewServer()
	defer srv.Stop()
	testpb.RegisterBankServer(srv, rigService{})
	reflection.RegisterV1(srv)
	srv.RegisterService(&grpc.ServiceDesc{ServiceName: "own.Files", Streams: []grpc.StreamDesc{{StreamName: "Upload", ClientStreams: true}}}, nil)
	check := func(opts options, others ...string) ([]idempotency.MethodPolicy, error) {
		return must(idempotency.New(memstore.New(), idempotency.SharedScope, opts...)).Check(srv.GetServiceInfo(), others...)
	}

	opts := options{
		idempotency.ForMethod(bankService, idempotency.WithRequiredKey()),
		idempotency.ForMethod(chargeMethod, idempotency.WithTTL(time.Hour), idempotency.WithName("/old.Bank/Charge"),
			idempotency.WithKeyField("request_id"), idempotency.WithRetryableCodes(codes.Aborted)),
		idempotency.ForMethod("/orders/*", idempotency.WithRerun()),
	}
	wantEqual(t, "the policies", must(check(opts, "/orders/ship")), []idempotency.MethodPolicy{
		{Method: "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", Summary: "not guarded: a client stream"},
		{Method: balanceMethod, Summary: "off"},
		{Method: chargeMethod, Guarded: true, KeyRequired: true,
			Summary: "key required, ttl 1h0m0s, records under /old.Bank/Charge, key field request_id, retryable codes [Aborted]"},
		{Method: refundMethod, Guarded: true, KeyRequired: true, Summary: "key required, ttl 24h0m0s"},
		{Method: watchMethod, Summary: "not guarded: a server stream that no policy names"},
		{Method: "/orders/ship", Guarded: true, Summary: "key optional, ttl 24h0m0s, rerun"},
		{Method: "/own.Files/Upload", Summary: "not guarded: a client stream"},
	})
	wantEqual(t, "a named stream is guarded", must(check(options{guardWatch()}))[4].Guarded, true)

	_, err := must(idempotency.New(memstore.New(), idempotency.SharedScope, guardWatch())).Check(nil, watchMethod)
	wantText(t, err, "only on a grpc-go server")

	_, err = check(append(opts, idempotency.ForMethod("/idempotency.test.Bnak/*"), idempotency.ForMethod(requiredMethod), idempotency.ForMethod("/own.Files/Upload")))
	wantText(t, err, `"/idempotency.test.Bnak/*") names nothing`, `"/orders/*") names nothing`, requiredMethod+`") names nothing`, "Upload: the method is client-streaming")
}

// grpc-go does not hedge, so the test sends the hedges as a client that does would.
func TestHedgedAttemptsRunOnce(t *testing.T) {
	hedge := func(t *testing.T, p *replica, n int) result {
		return p.chargeIn(metadata.AppendToOutgoingContext(keyed(t.Context(), "k"), "grpc-previous-rpc-attempts", fmt.Sprint(n)))
	}
	simulateCase(t, "a hedge waits for the answer", func(t *testing.T, r *rig) {
		a, b := r.pair()
		first := a.begin("k")
		hedges := many(2, func(i int) result { return hedge(t, b, i+1) })
		b.awaitWaiters(2)
		first.finish(nil).wantFresh(1)
		for _, res := range hedges() {
			res.wantReplay(1)
		}
		r.wantRuns(1)
	})
	simulateCase(t, "a refused hedge has the original cancelled", func(t *testing.T, r *rig) {
		a, b := r.pair()
		ctx, cancel := context.WithCancel(keyed(t.Context(), "k"))
		first := r.hold(func() result { return a.chargeIn(ctx) })
		hedge(t, b, 1).wantRefusal(idempotency.ReasonInProgress)
		cancel()
		time.Sleep(time.Second)
		first.finish(first.ctx.Err()).wantCode(codes.Canceled)
		b.charge("k").wantReplay(1)
		r.wantRuns(1)
	})
	simulateCase(t, "grpc-go ignores a hedging policy", func(t *testing.T, r *rig) {
		a := r.replica()
		c := a.dial(grpc.WithDefaultServiceConfig(`{"methodConfig": [{"name": [{}],
			"hedgingPolicy": {"maxAttempts": 3, "hedgingDelay": "0.5s", "nonFatalStatusCodes": ["UNAVAILABLE"]}}]}`))
		first := r.hold(func() result { return c.charge("k") })
		time.Sleep(2 * time.Second)
		wantEqual(t, "hedges that wait", a.guard.Stats().Waiting, 0)
		first.finish(nil).wantFresh(1)
	})
}
