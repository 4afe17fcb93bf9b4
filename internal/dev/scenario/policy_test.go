package scenario_test

import (
	"context"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/memstore"
)

const (
	bankService      = "/idempotency.test.Bank/*"
	annotatedService = "/idempotency.test.Annotated/*"
	balanceMethod    = testpb.Bank_Balance_FullMethodName
	requiredMethod   = testpb.Annotated_Required_FullMethodName
	offMethod        = testpb.Annotated_Off_FullMethodName
)

func TestMostSpecificPolicyWins(t *testing.T) {
	const off = 0
	ttl := func(hours int) idempotency.Option { return idempotency.WithTTL(time.Duration(hours) * time.Hour) }
	in, switchOff := idempotency.ForMethod, idempotency.Off()
	for name, tc := range map[string]struct {
		method string
		opts   rig.Options
		hours  int
	}{
		"the default":                    {rig.ChargeMethod, nil, 24},
		"all methods":                    {rig.ChargeMethod, rig.Options{ttl(2)}, 2},
		"the later of two":               {rig.ChargeMethod, rig.Options{in(rig.ChargeMethod, ttl(2)), in(rig.ChargeMethod, ttl(3))}, 3},
		"service over all":               {rig.ChargeMethod, rig.Options{in(bankService, ttl(3)), ttl(2)}, 3},
		"method over service":            {rig.ChargeMethod, rig.Options{in(rig.ChargeMethod, ttl(4)), in(bankService, ttl(3))}, 4},
		"what a method leaves unsaid":    {rig.ChargeMethod, rig.Options{in(rig.ChargeMethod, idempotency.WithRerun()), ttl(2)}, 2},
		"not another's":                  {rig.ChargeMethod, rig.Options{in(rig.RefundMethod, ttl(4)), in(annotatedService, ttl(3))}, 24},
		"WithDefaults":                   {rig.ChargeMethod, rig.Options{ttl(2), in(rig.ChargeMethod, idempotency.WithDefaults())}, 24},
		"schema over all":                {requiredMethod, rig.Options{ttl(2)}, 1},
		"service over schema":            {requiredMethod, rig.Options{in(annotatedService, ttl(3))}, 3},
		"method over schema":             {requiredMethod, rig.Options{in(requiredMethod, ttl(4))}, 4},
		"all off":                        {rig.ChargeMethod, rig.Options{switchOff}, off},
		"all off but a method":           {rig.ChargeMethod, rig.Options{switchOff, in(rig.ChargeMethod)}, 24},
		"all off but a service":          {rig.ChargeMethod, rig.Options{switchOff, in(bankService)}, 24},
		"all off but the schema's":       {requiredMethod, rig.Options{switchOff}, 1},
		"service off":                    {requiredMethod, rig.Options{in(annotatedService, switchOff)}, off},
		"service off but a method":       {rig.ChargeMethod, rig.Options{in(bankService, switchOff), in(rig.ChargeMethod)}, 24},
		"method off":                     {rig.ChargeMethod, rig.Options{in(bankService), in(rig.ChargeMethod, switchOff)}, off},
		"no side effects":                {balanceMethod, rig.Options{ttl(2)}, off},
		"no side effects, service named": {balanceMethod, rig.Options{in(bankService, ttl(2))}, off},
		"no side effects, method named":  {balanceMethod, rig.Options{in(balanceMethod)}, 24},
		"off in schema, service named":   {offMethod, rig.Options{in(annotatedService, ttl(2))}, off},
		"off in schema, method named":    {offMethod, rig.Options{in(offMethod)}, 24},
	} {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			attempts := r.Attempts(0)
			a := r.Replica(tc.opts...)
			a.Call(tc.method, rig.UsualRequest(), "k").WantFresh(1)
			a.Call(tc.method, rig.UsualRequest(), "k").WantReplayed(tc.hours != off)
			rig.WantEqual(t, "the TTL", rig.Must(a.Guard.Inspect(t.Context(), "shared", tc.method, "k")).ExpiresIn.Hours(), float64(tc.hours))

			a.Client(idempotency.UnaryClientInterceptor(tc.opts...)).Call(tc.method, rig.UsualRequest()).WantCode(codes.OK)
			rig.WantEqual(t, "the client sends a key", attempts.All()[2] != "", tc.hours != off)
		})
	}
}

func TestOptionsThatReplaceAWiderOne(t *testing.T) {
	rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
		over := func(narrow, wide idempotency.Option) *rig.Replica {
			return r.Replica(idempotency.ForMethod(rig.ChargeMethod, narrow), wide)
		}
		rerun, reconcile := idempotency.WithRerun(), rig.ReconcileTo(rig.FoundRun(1))
		a := r.Replica()
		a.LeaveUnknown("k")
		over(reconcile, rerun).Charge("k").WantReplay(1)
		a.LeaveUnknown("alice")
		over(rerun, reconcile).Charge("alice").WantFresh(3)

		function := idempotency.WithKeyFunc(func(context.Context, proto.Message) (string, error) { return "k", nil })
		field := idempotency.WithKeyField("request_id")
		req := rig.UsualRequest()
		over(function, field).Call(rig.ChargeMethod, req).WantReplay(1)
		req.RequestId = "alice"
		over(field, function).Call(rig.ChargeMethod, req).WantReplay(3)
	})
}

func TestRequiredKey(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a := r.Replica(idempotency.WithRequiredKey(), idempotency.ForMethod(rig.RefundMethod, idempotency.WithDefaults()))
		rig.WantText(t, a.Charge().WantRefusal(idempotency.ReasonKeyRequired).Err, idempotency.KeyHeader)
		a.Call(rig.RefundMethod, rig.UsualRequest()).WantFresh(1)
		a.Call(balanceMethod, rig.UsualRequest(), "", "not even read").WantFresh(2)
		rig.WantEqual(t, "store calls", a.Store.Calls.Load(), 0)
	})
}

func TestHealthChecksAreOffUnlessNamed(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		attempts := r.Attempts(0)
		r.Register = func(srv *grpc.Server) { grpc_health_v1.RegisterHealthServer(srv, health.NewServer()) }
		check := func(c rig.Caller) error {
			_, err := grpc_health_v1.NewHealthClient(c.Conn).Check(t.Context(), &grpc_health_v1.HealthCheckRequest{})
			return err
		}
		rig.WantEqual(t, "the check", check(r.Replica(idempotency.WithRequiredKey()).Client(idempotency.UnaryClientInterceptor())), nil)
		rig.WantEqual(t, "keys", attempts.All(), []string{""})
		for _, name := range []string{"/grpc.health.v1.Health/*", grpc_health_v1.Health_Check_FullMethodName} {
			err := check(r.Replica(idempotency.ForMethod(name, idempotency.WithRequiredKey())).Caller)
			rig.WantEqual(t, name, idempotency.Reason(err), idempotency.ReasonKeyRequired)
		}
	})
}

func TestIgnoredFields(t *testing.T) {
	rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
		a := r.Replica(idempotency.WithIgnoredFields("note", "of_another_method"),
			idempotency.ForMethod(rig.ChargeMethod, idempotency.WithIgnoredFields("sent_at", "items.note")))
		a.Call(rig.ChargeMethod, &testpb.Request{Items: []*testpb.Request{{Note: "a"}}}, "k").WantFresh(1)
		a.Call(rig.ChargeMethod, &testpb.Request{Items: []*testpb.Request{{Note: "b"}}, SentAt: timestamppb.Now()}, "k").WantReplay(1)
		a.Call(rig.ChargeMethod, &testpb.Request{Items: []*testpb.Request{{}}, Note: "c"}, "k").WantRefusal(idempotency.ReasonKeyReused)

		a.Call(rig.RefundMethod, &testpb.Request{Note: "a"}, "k").WantFresh(2)
		a.Call(rig.RefundMethod, &testpb.Request{Note: "b"}, "k").WantReplay(2)
	})
}

func TestWithoutFingerprint(t *testing.T) {
	rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
		// One of each, as in the deploy that brings the option in.
		loose, strict := r.Replica(idempotency.WithoutFingerprint()), r.Replica()
		loose.Charge("k").WantFresh(1)
		strict.Charge("j").WantFresh(2)
		loose.Call(rig.ChargeMethod, &testpb.Request{}, "k").WantReplay(1)
		loose.Call(rig.ChargeMethod, &testpb.Request{}, "j").WantReplay(2)
		strict.Charge("k").WantReplay(1)
	})
}

func TestFunctionOfAnotherRequestTypeRefusesTheCall(t *testing.T) {
	nextBank() // a linked service with no Go types must not excuse the function
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a := r.Replica(idempotency.WithKeyFunc(func(context.Context, *testpb.Response) (string, error) { return "k", nil }))
		rig.WantText(t, a.Charge("k").WantCode(codes.Internal).Err, "WithKeyFunc", rig.ChargeMethod)
		r.WantRuns(0)
	})
}

func TestNewNamesWhatIsWrong(t *testing.T) {
	in, rerun := idempotency.ForMethod, idempotency.WithRerun()
	keyFunc := idempotency.WithKeyFunc(func(context.Context, *testpb.Response) (string, error) { return "", nil })
	reconcile := idempotency.WithReconcile(func(context.Context, *testpb.Response) (idempotency.Verdict, error) { return rig.FoundRun(1), nil })
	cases := map[string]rig.Options{
		"WithTTL: 0s":                    {idempotency.WithTTL(0)},
		"WithTTL: 100000h":               {idempotency.WithTTL(100_000 * time.Hour)},
		"WithLease":                      {idempotency.WithLease(time.Microsecond)},
		"WithWait":                       {idempotency.WithWait(-1)},
		"WithGrace":                      {idempotency.WithGrace(-1)},
		"WithMaxAbandoned: 0":            {idempotency.WithMaxAbandoned(0)},
		"WithStoreTimeout":               {idempotency.WithStoreTimeout(0)},
		"WithRetryableCodes: OK":         {idempotency.WithRetryableCodes(codes.Aborted, codes.OK)},
		"WithRetryableCodes: Code(17)":   {idempotency.WithRetryableCodes(17)},
		"WithMaxAnswerSize: 0":           {idempotency.WithMaxAnswerSize(0)},
		"WithMaxAnswerSize: 268435457":   {idempotency.WithMaxAnswerSize(256<<20 + 1)},
		"WithReconcile":                  {idempotency.WithReconcile[any](nil)},
		"WithKeyFunc":                    {idempotency.WithKeyFunc[any](nil)},
		"WithKeyField":                   {idempotency.WithKeyField(" ")},
		"WithIgnoredFields":              {idempotency.WithIgnoredFields("note", "")},
		`WithKeyHeader: "grpc-key"`:      {idempotency.WithKeyHeader("grpc-key")},
		`WithKeyHeader: "key-bin"`:       {idempotency.WithKeyHeader("key-bin")},
		`WithKeyHeader: ""`:              {idempotency.WithKeyHeader("")},
		"WithEncryption":                 {idempotency.WithEncryption(nil)},
		"WithDecryptionKeys":             {idempotency.WithDecryptionKeys(make([]byte, 32), make([]byte, 64))},
		"WithObserver":                   {idempotency.WithObserver(nil)},
		"WithLogger":                     {idempotency.WithLogger(nil)},
		"WithAuditLog":                   {idempotency.WithAuditLog(nil)},
		"WithHashedLogs":                 {idempotency.WithHashedLogs([]byte("short"))},
		"zero value":                     {{}},
		"WithRerun and WithReconcile":    {rerun, rig.ReconcileTo(rig.FoundRun(1))},
		"WithKeyFunc and WithKeyField":   {in(bankService, keyFunc), in(bankService, idempotency.WithKeyField("note"))},
		`Charge"): WithTTL`:              {in(rig.ChargeMethod, idempotency.WithTTL(0))},
		"WithStoreTimeout cannot be set": {in(rig.ChargeMethod, rig.SlowStore)},
		`Charge") cannot be set`:         {in(bankService, in(rig.ChargeMethod))},
		"has no method Chrage":           {in("/idempotency.test.Bank/Chrage")},
		"streaming":                      {in("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", rerun)},
		`has no field "sent"`:            {in(rig.ChargeMethod, idempotency.WithIgnoredFields("nested.sent"))},
		`no string field "amount"`:       {in(rig.ChargeMethod, idempotency.WithKeyField("amount"))},
		"/*\"): WithKeyFunc":             {in(bankService, keyFunc)},
		`string field "request-id"`:      {in(bankService, idempotency.WithKeyField("request-id"))},
		`string field "amount_due"`:      {idempotency.WithKeyField("amount_due")},
		"WithKeyFunc: the function":      {in(rig.ChargeMethod, keyFunc)},
		"WithReconcile: the function":    {in(rig.ChargeMethod, reconcile)},
	}
	for _, name := range []string{"", "Charge", "pkg.Service/Method", "/pkg.Service/", "/*", "/*/*", "/pkg.Service/Get*", "/a/b/c", "/a/b "} {
		cases[`"`+name+`"): the name is not of the form`] = rig.Options{in(name)}
	}
	for want, opts := range cases {
		_, err := idempotency.New(memstore.New(), idempotency.SharedScope, opts...)
		rig.WantText(t, err, "idempotency: ", want)
	}

	_, err := idempotency.New(nil, idempotency.SharedScope)
	rig.WantText(t, err, "store is nil")
	_, err = idempotency.New(memstore.New(), nil)
	rig.WantText(t, err, "SharedScope")
	_, err = idempotency.New(memstore.New(), idempotency.SharedScope, in("/not.Linked/Method", rerun))
	rig.WantEqual(t, "the error for a service that may be hand-written", err, nil)
}

// maxKeylessAllocs is a small part of what gRPC itself allocates for a call.
const maxKeylessAllocs = 10

func TestUnguardedCallLeavesTheStoreAlone(t *testing.T) {
	st := rig.NewFaultyStore(t, memstore.New())
	intercept, req := rig.NewGuard(st).UnaryServerInterceptor(), rig.UsualRequest()
	for method, md := range map[string]metadata.MD{
		rig.ChargeMethod:                        {"user-agent": {"test"}},
		testpb.Annotated_ByField_FullMethodName: {"user-agent": {"test"}},
		balanceMethod:                           {"user-agent": {"test"}},
	} {
		ctx, info, runs := metadata.NewIncomingContext(t.Context(), md), &grpc.UnaryServerInfo{FullMethod: method}, 0
		var handler grpc.UnaryHandler = func(_ context.Context, req any) (any, error) { runs++; return req, nil }
		if n := testing.AllocsPerRun(999, func() { _, _ = intercept(ctx, req, info, handler) }); n > maxKeylessAllocs {
			t.Errorf("a call to %s makes %v allocations", method, n)
		}
		rig.WantEqual(t, "store calls", st.Calls.Load(), 0)
		rig.WantEqual(t, "runs", runs, 1000)
	}
}

func TestFunctionForManyMethodsAppliesToThoseThatItFits(t *testing.T) {
	keyFunc := idempotency.WithKeyFunc(func(_ context.Context, req *testpb.Request) (string, error) { return req.GetAccount(), nil })
	rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
		opts := rig.Options{rig.ReconcileTo(rig.FoundRun(1)), keyFunc}
		fitting := r.Replica(opts...)
		fitting.LeaveUnknown("alice")
		fitting.Charge().WantReplay(1)

		serveDynamic(r, tillFile(""))
		other := r.Replica(opts...)
		pay := func(keys ...string) rig.Result { return other.Call(rig.PayMethod, rig.UsualRequest(), keys...) }
		pay().WantFresh(2)
		pay("k").WantFresh(3)
		pay("k").WantReplay(3)
		r.Script(rig.FailWith(rig.ErrInDoubt))
		pay("j")
		time.Sleep(time.Hour)
		pay("j").WantRefusal(idempotency.ReasonOutcomeUnknown)
		r.WantRuns(4)
	})
}
