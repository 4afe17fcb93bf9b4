package scenario_test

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
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/memstore"
)

const nextCharge = "/next.Bank/Charge"

// nextBank links in a second version of Bank, with messages of its own.
var nextBank = sync.OnceValue(func() protoreflect.FileDescriptor {
	var file descriptorpb.FileDescriptorProto
	rig.Must(0, prototext.Unmarshal([]byte(`name: "next.proto" package: "next" syntax: "proto3"
		message_type { name: "Order"
			field { name: "payer" number: 1 type: TYPE_STRING } field { name: "cents" number: 4 type: TYPE_INT32 } }
		message_type { name: "Receipt" field { name: "id" number: 1 type: TYPE_STRING } }
		message_type { name: "Count" field { name: "n" number: 1 type: TYPE_INT64 } }
		service { name: "Bank"
			method { name: "Charge" input_type: "Order" output_type: "Receipt" }
			method { name: "Export" input_type: "Order" output_type: "Receipt" server_streaming: true
				options { [idempotency.v1.policy] { key_required: true } } }
			method { name: "Count" input_type: "Order" output_type: ".next.Count" } }`), &file))
	linked := rig.Must(protodesc.NewFile(&file, nil))
	return rig.Must(linked, protoregistry.GlobalFiles.RegisterFile(linked))
})

func nextReceipt(id string) proto.Message {
	m := dynamicpb.NewMessage(nextBank().Messages().ByName("Receipt"))
	m.Set(m.Descriptor().Fields().ByName("id"), protoreflect.ValueOfString(id))
	return m
}

// serveBothBanks returns the type of each response that leaves the guard.
func serveBothBanks(r *rig.Service) *rig.List[protoreflect.FullName] {
	order, types, register := nextBank().Messages().ByName("Order"), new(rig.List[protoreflect.FullName]), r.Register
	r.Before = append(r.Before, func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		resp, err := next(ctx, req)
		if err == nil {
			types.Add(proto.MessageName(resp.(proto.Message)))
		}
		return resp, err
	})
	charge := func(_ any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor) (any, error) {
		req := dynamicpb.NewMessage(order)
		rig.Must(0, decode(req))
		return intercept(ctx, req, &grpc.UnaryServerInfo{FullMethod: nextCharge}, func(ctx context.Context, _ any) (any, error) {
			resp, err := r.Handle(ctx)
			return nextReceipt(resp.GetReceipt()), err
		})
	}
	r.Register = func(srv *grpc.Server) {
		register(srv)
		srv.RegisterService(&grpc.ServiceDesc{ServiceName: "next.Bank", Methods: []grpc.MethodDesc{{MethodName: "Charge", Handler: charge}}}, nil)
	}
	return types
}

func TestWithNameSharesKeys(t *testing.T) {
	for name, rename := range map[string]idempotency.Option{
		"a method":  idempotency.ForMethod(nextCharge, idempotency.WithName(rig.ChargeMethod), idempotency.WithDefaults()),
		"a service": idempotency.ForMethod("/next.Bank/*", idempotency.WithName(bankService)),
	} {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			types := serveBothBanks(r)
			before, after := r.Replica(), r.Replica(rename)
			next := func(key string) rig.Result { return after.Call(nextCharge, rig.UsualRequest(), key) }
			before.Charge("k").WantFresh(1)
			next("k").WantReplay(1)
			next("j").WantFresh(2)
			after.Charge("j").WantReplay(2)
			rig.WantEqual(t, "the responses' types", types.All(),
				[]protoreflect.FullName{"idempotency.test.Response", "next.Receipt", "next.Receipt", "idempotency.test.Response"})
			after.Call(nextCharge, &testpb.Request{Amount: 1}, "k").WantRefusal(idempotency.ReasonKeyReused)
			after.Call(rig.RefundMethod, rig.UsualRequest(), "k").WantFresh(3)

			r.Script(rig.FailWith(rig.ErrInDoubt))
			next("u").WantRefusal(idempotency.ReasonOutcomeUnknown)
			e := rig.Must(after.Guard.Inspect(t.Context(), "shared", nextCharge, "u"))
			rig.WantEqual(t, "the entry", e.Call, after.Inspect("u", idempotency.StateUnknown).Call)
			rig.WantText(t, after.Guard.Settle(t.Context(), e, idempotency.Succeeded(rig.UsualRequest())), "not a idempotency.test.Request")
			rig.WantEqual(t, "Settle", after.Guard.Settle(t.Context(), e, idempotency.Succeeded(nextReceipt("run 9"))), nil)
			next("u").WantReplay(9)
			after.Charge("u").WantReplay(9)
			rig.WantEqual(t, "the responses' types", types.All()[5:], []protoreflect.FullName{"next.Receipt", "idempotency.test.Response"})
			r.WantRuns(4)
		})
	}
}

func TestWithNameOfAMethodThatIsGone(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		const gone = "/old.Bank/Pay"
		a := r.Replica(idempotency.ForMethod(rig.ChargeMethod, idempotency.WithName(gone)), idempotency.ForMethod("/orders/send", idempotency.WithName("/orders/ship")))
		a.Charge("k").WantFresh(1)
		e := rig.Must(a.Guard.Inspect(t.Context(), "shared", gone, "k"))
		rig.WantEqual(t, "the answer", rig.Must(e.Response.UnmarshalNew()).(*testpb.Response).GetReceipt(), "run 1")
		rig.WantEqual(t, "the event's method", a.Events.All()[0].Method, gone)

		do := func(name string, opts ...idempotency.Option) (string, error) {
			return idempotency.Do(t.Context(), a.Guard, idempotency.Operation{Scope: "s", Name: name, Key: "k"},
				func(context.Context) (string, error) { return name, nil }, opts...)
		}
		rig.WantEqual(t, "the results", []string{rig.Must(do("/orders/ship")), rig.Must(do("/orders/send", idempotency.WithTTL(time.Hour)))}, []string{"/orders/ship", "/orders/ship"})
		_, err := do("/orders/pack", idempotency.WithName("/orders/ship"))
		rig.WantText(t, err, "inside ForMethod")
	})
}

func TestWithNameRefusesAccidents(t *testing.T) {
	nextBank()
	rename := func(from, to string) idempotency.Option { return idempotency.ForMethod(from, idempotency.WithName(to)) }
	for want, opts := range map[string]rig.Options{
		"inside ForMethod":                 {idempotency.WithName(rig.ChargeMethod)},
		"a service takes a service's":      {rename(bankService, rig.ChargeMethod)},
		"a method takes a method's":        {rename(rig.ChargeMethod, bankService)},
		`"charge" is not of the form`:      {rename(rig.ChargeMethod, "charge")},
		"own records under /c/m":           {rename("/a/m", "/b/m"), rename("/b/m", "/c/m")},
		"own records under /c/n":           {rename("/a/*", "/b/*"), rename("/b/m", "/c/n")},
		"only one of them is a stream":     {rename(rig.WatchMethod, rig.ChargeMethod)},
		"one number and different types":   {rename("/next.Bank/Count", rig.ChargeMethod)},
		"share records with /next.Bank/Co": {rename("/next.Bank/Count", "/old/m"), rename(rig.ChargeMethod, "/old/m")},
	} {
		_, err := idempotency.New(memstore.New(), idempotency.SharedScope, opts...)
		rig.WantText(t, err, "WithName", want)
	}
}

func TestUnaryMethodDoesNotReplayAStream(t *testing.T) {
	rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
		unary := r.Replica(idempotency.ForMethod(rig.ChargeMethod, idempotency.WithName("/old/m")))
		r.ServeFeed(rig.TwoRows)
		r.Replica(rig.GuardWatch(idempotency.WithName("/old/m"))).Watch("k").WantRows(1, 2)
		time.Sleep(time.Second)
		unary.Charge("k").WantRefusal(idempotency.ReasonResultLost)
		r.WantRuns(1)
	})
}

func TestKeylessObserver(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var seen rig.List[string]
		a := r.Replica(rig.GuardWatch(), idempotency.ForMethod(rig.RefundMethod, idempotency.WithRequiredKey()),
			idempotency.WithKeylessObserver(func(context.Context, string) { panic("an observer's bug") }),
			idempotency.WithKeylessObserver(func(_ context.Context, method string) { seen.Add(method) }))
		a.Charge().WantFresh(1)
		a.Watch().WantCode(codes.OK)
		a.Call(balanceMethod, rig.UsualRequest()).WantFresh(3)
		a.WantDecisions()
		a.Charge("k").WantFresh(4)
		a.Call(rig.RefundMethod, rig.UsualRequest()).WantRefusal(idempotency.ReasonKeyRequired)
		rig.WantEqual(t, "the keyless calls", seen.All(), []string{rig.ChargeMethod, rig.WatchMethod})
	})
}

func TestCheck(t *testing.T) {
	srv := grpc.NewServer()
	defer srv.Stop()
	testpb.RegisterBankServer(srv, testpb.UnimplementedBankServer{})
	reflection.RegisterV1(srv)
	srv.RegisterService(&grpc.ServiceDesc{ServiceName: "own.Files", Streams: []grpc.StreamDesc{{StreamName: "Upload", ClientStreams: true}}}, nil)
	check := func(opts rig.Options, others ...string) ([]idempotency.MethodPolicy, error) {
		return rig.Must(idempotency.New(memstore.New(), idempotency.SharedScope, opts...)).Check(srv.GetServiceInfo(), others...)
	}

	opts := rig.Options{
		idempotency.ForMethod(bankService, idempotency.WithRequiredKey()),
		idempotency.ForMethod(rig.ChargeMethod, idempotency.WithTTL(time.Hour), idempotency.WithName("/old.Bank/Charge"),
			idempotency.WithKeyField("request_id"), idempotency.WithRetryableCodes(codes.Aborted)),
		idempotency.ForMethod("/orders/*", idempotency.WithRerun()),
	}
	rig.WantEqual(t, "the policies", rig.Must(check(opts, "/orders/ship")), []idempotency.MethodPolicy{
		{Method: "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", Summary: "not guarded: a client stream"},
		{Method: balanceMethod, Summary: "off"},
		{Method: rig.ChargeMethod, Guarded: true, KeyRequired: true,
			Summary: "key required, ttl 1h0m0s, records under /old.Bank/Charge, key field request_id, retryable codes [Aborted]"},
		{Method: rig.RefundMethod, Guarded: true, KeyRequired: true, Summary: "key required, ttl 24h0m0s"},
		{Method: rig.WatchMethod, Summary: "not guarded: a server stream that no policy names"},
		{Method: "/orders/ship", Guarded: true, Summary: "key optional, ttl 24h0m0s, rerun"},
		{Method: "/own.Files/Upload", Summary: "not guarded: a client stream"},
	})
	rig.WantEqual(t, "a named stream is guarded", rig.Must(check(rig.Options{rig.GuardWatch()}))[4].Guarded, true)

	_, err := rig.Must(idempotency.New(memstore.New(), idempotency.SharedScope, rig.GuardWatch())).Check(nil, rig.WatchMethod)
	rig.WantText(t, err, "only on a grpc-go server")

	_, err = check(append(opts, idempotency.ForMethod("/idempotency.test.Bnak/*"), idempotency.ForMethod(requiredMethod), idempotency.ForMethod("/own.Files/Upload")))
	rig.WantText(t, err, `"/idempotency.test.Bnak/*") names nothing`, `"/orders/*") names nothing`, requiredMethod+`") names nothing`, "Upload: the method is client-streaming")
}

// grpc-go does not hedge, so the test sends the hedges as a client that does would.
func TestHedgedAttemptsRunOnce(t *testing.T) {
	hedge := func(t *testing.T, p *rig.Replica, n int) rig.Result {
		return p.ChargeIn(metadata.AppendToOutgoingContext(rig.WithKeys(t.Context(), "k"), "grpc-previous-rpc-attempts", fmt.Sprint(n)))
	}
	rig.SimulateCase(t, "a hedge waits for the answer", func(t *testing.T, r *rig.Service) {
		a, b := r.Pair()
		first := a.Begin("k")
		hedges := rig.Concurrently(2, func(i int) rig.Result { return hedge(t, b, i+1) })
		b.AwaitWaiters(2)
		first.Finish(nil).WantFresh(1)
		for _, res := range hedges() {
			res.WantReplay(1)
		}
		r.WantRuns(1)
	})
	rig.SimulateCase(t, "a refused hedge has the original cancelled", func(t *testing.T, r *rig.Service) {
		a, b := r.Pair()
		ctx, cancel := context.WithCancel(rig.WithKeys(t.Context(), "k"))
		first := r.Hold(func() rig.Result { return a.ChargeIn(ctx) })
		hedge(t, b, 1).WantRefusal(idempotency.ReasonInProgress)
		cancel()
		time.Sleep(time.Second)
		first.Finish(first.Ctx.Err()).WantCode(codes.Canceled)
		b.Charge("k").WantReplay(1)
		r.WantRuns(1)
	})
	rig.SimulateCase(t, "grpc-go ignores a hedging policy", func(t *testing.T, r *rig.Service) {
		a := r.Replica()
		c := a.Dial(grpc.WithDefaultServiceConfig(`{"methodConfig": [{"name": [{}],
			"hedgingPolicy": {"maxAttempts": 3, "hedgingDelay": "0.5s", "nonFatalStatusCodes": ["UNAVAILABLE"]}}]}`))
		first := r.Hold(func() rig.Result { return c.Charge("k") })
		time.Sleep(2 * time.Second)
		rig.WantEqual(t, "hedges that wait", a.Guard.Stats().Waiting, 0)
		first.Finish(nil).WantFresh(1)
	})
}
