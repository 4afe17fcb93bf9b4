package idempotency_test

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
		opts   options
		hours  int
	}{
		"the default":                    {chargeMethod, nil, 24},
		"all methods":                    {chargeMethod, options{ttl(2)}, 2},
		"the later of two":               {chargeMethod, options{in(chargeMethod, ttl(2)), in(chargeMethod, ttl(3))}, 3},
		"service over all":               {chargeMethod, options{in(bankService, ttl(3)), ttl(2)}, 3},
		"method over service":            {chargeMethod, options{in(chargeMethod, ttl(4)), in(bankService, ttl(3))}, 4},
		"what a method leaves unsaid":    {chargeMethod, options{in(chargeMethod, idempotency.WithRerun()), ttl(2)}, 2},
		"not another's":                  {chargeMethod, options{in(refundMethod, ttl(4)), in(annotatedService, ttl(3))}, 24},
		"WithDefaults":                   {chargeMethod, options{ttl(2), in(chargeMethod, idempotency.WithDefaults())}, 24},
		"schema over all":                {requiredMethod, options{ttl(2)}, 1},
		"service over schema":            {requiredMethod, options{in(annotatedService, ttl(3))}, 3},
		"method over schema":             {requiredMethod, options{in(requiredMethod, ttl(4))}, 4},
		"all off":                        {chargeMethod, options{switchOff}, off},
		"all off but a method":           {chargeMethod, options{switchOff, in(chargeMethod)}, 24},
		"all off but a service":          {chargeMethod, options{switchOff, in(bankService)}, 24},
		"all off but the schema's":       {requiredMethod, options{switchOff}, 1},
		"service off":                    {requiredMethod, options{in(annotatedService, switchOff)}, off},
		"service off but a method":       {chargeMethod, options{in(bankService, switchOff), in(chargeMethod)}, 24},
		"method off":                     {chargeMethod, options{in(bankService), in(chargeMethod, switchOff)}, off},
		"no side effects":                {balanceMethod, options{ttl(2)}, off},
		"no side effects, service named": {balanceMethod, options{in(bankService, ttl(2))}, off},
		"no side effects, method named":  {balanceMethod, options{in(balanceMethod)}, 24},
		"off in schema, service named":   {offMethod, options{in(annotatedService, ttl(2))}, off},
		"off in schema, method named":    {offMethod, options{in(offMethod)}, 24},
	} {
		simulateCase(t, name, func(t *testing.T, r *rig) {
			attempts := r.attempts(0)
			a := r.replica(tc.opts...)
			a.call(tc.method, usualRequest(), "k").wantFresh(1)
			a.call(tc.method, usualRequest(), "k").wantReplayed(tc.hours != off)
			wantEqual(t, "the TTL", must(a.guard.Inspect(t.Context(), "shared", tc.method, "k")).ExpiresIn.Hours(), float64(tc.hours))

			a.client(idempotency.UnaryClientInterceptor(tc.opts...)).call(tc.method, usualRequest()).wantCode(codes.OK)
			wantEqual(t, "the client sends a key", attempts.all()[2] != "", tc.hours != off)
		})
	}
}

func TestOptionsThatReplaceAWiderOne(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		over := func(narrow, wide idempotency.Option) *replica {
			return r.replica(idempotency.ForMethod(chargeMethod, narrow), wide)
		}
		rerun, reconcile := idempotency.WithRerun(), reconcileTo(foundRun(1))
		a := r.replica()
		a.leaveUnknown("k")
		over(reconcile, rerun).charge("k").wantReplay(1)
		a.leaveUnknown("alice")
		over(rerun, reconcile).charge("alice").wantFresh(3)

		function := idempotency.WithKeyFunc(func(context.Context, proto.Message) (string, error) { return "k", nil })
		field := idempotency.WithKeyField("request_id")
		req := usualRequest()
		over(function, field).call(chargeMethod, req).wantReplay(1)
		req.RequestId = "alice"
		over(field, function).call(chargeMethod, req).wantReplay(3)
	})
}

func TestRequiredKey(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		a := r.replica(idempotency.WithRequiredKey(), idempotency.ForMethod(refundMethod, idempotency.WithDefaults()))
		wantText(t, a.charge().wantRefusal(idempotency.ReasonKeyRequired).err, idempotency.KeyHeader)
		a.call(refundMethod, usualRequest()).wantFresh(1)
		a.call(balanceMethod, usualRequest(), "", "not even read").wantFresh(2)
		wantEqual(t, "store calls", a.link.calls.Load(), 0)
	})
}

func TestHealthChecksAreOffUnlessNamed(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		attempts := r.attempts(0)
		r.register = func(srv *grpc.Server) { grpc_health_v1.RegisterHealthServer(srv, health.NewServer()) }
		check := func(c caller) error {
			_, err := grpc_health_v1.NewHealthClient(c.conn).Check(t.Context(), &grpc_health_v1.HealthCheckRequest{})
			return err
		}
		wantEqual(t, "the check", check(r.replica(idempotency.WithRequiredKey()).client(idempotency.UnaryClientInterceptor())), nil)
		wantEqual(t, "keys", attempts.all(), []string{""})
		for _, name := range []string{"/grpc.health.v1.Health/*", grpc_health_v1.Health_Check_FullMethodName} {
			err := check(r.replica(idempotency.ForMethod(name, idempotency.WithRequiredKey())).caller)
			wantEqual(t, name, idempotency.Reason(err), idempotency.ReasonKeyRequired)
		}
	})
}

func TestIgnoredFields(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		a := r.replica(idempotency.WithIgnoredFields("note", "of_another_method"),
			idempotency.ForMethod(chargeMethod, idempotency.WithIgnoredFields("sent_at", "items.note")))
		a.call(chargeMethod, &testpb.Request{Items: []*testpb.Request{{Note: "a"}}}, "k").wantFresh(1)
		a.call(chargeMethod, &testpb.Request{Items: []*testpb.Request{{Note: "b"}}, SentAt: timestamppb.Now()}, "k").wantReplay(1)
		a.call(chargeMethod, &testpb.Request{Items: []*testpb.Request{{}}, Note: "c"}, "k").wantRefusal(idempotency.ReasonKeyReused)

		a.call(refundMethod, &testpb.Request{Note: "a"}, "k").wantFresh(2)
		a.call(refundMethod, &testpb.Request{Note: "b"}, "k").wantReplay(2)
	})
}

func TestWithoutFingerprint(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		// One of each, as in the deploy that brings the option in.
		loose, strict := r.replica(idempotency.WithoutFingerprint()), r.replica()
		loose.charge("k").wantFresh(1)
		strict.charge("j").wantFresh(2)
		loose.call(chargeMethod, &testpb.Request{}, "k").wantReplay(1)
		loose.call(chargeMethod, &testpb.Request{}, "j").wantReplay(2)
		strict.charge("k").wantReplay(1)
	})
}

func TestFunctionOfAnotherRequestTypeRefusesTheCall(t *testing.T) {
	nextBank() // a linked service with no Go types must not excuse the function
	simulate(t, func(t *testing.T, r *rig) {
		a := r.replica(idempotency.WithKeyFunc(func(context.Context, *testpb.Response) (string, error) { return "k", nil }))
		wantText(t, a.charge("k").wantCode(codes.Internal).err, "WithKeyFunc", chargeMethod)
		r.wantRuns(0)
	})
}

func TestNewNamesWhatIsWrong(t *testing.T) {
	in, rerun := idempotency.ForMethod, idempotency.WithRerun()
	keyFunc := idempotency.WithKeyFunc(func(context.Context, *testpb.Response) (string, error) { return "", nil })
	reconcile := idempotency.WithReconcile(func(context.Context, *testpb.Response) (idempotency.Verdict, error) { return foundRun(1), nil })
	cases := map[string]options{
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
		"WithRerun and WithReconcile":    {rerun, reconcileTo(foundRun(1))},
		"WithKeyFunc and WithKeyField":   {in(bankService, keyFunc), in(bankService, idempotency.WithKeyField("note"))},
		`Charge"): WithTTL`:              {in(chargeMethod, idempotency.WithTTL(0))},
		"WithStoreTimeout cannot be set": {in(chargeMethod, slowStore)},
		`Charge") cannot be set`:         {in(bankService, in(chargeMethod))},
		"has no method Chrage":           {in("/idempotency.test.Bank/Chrage")},
		"streaming":                      {in("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", rerun)},
		`has no field "sent"`:            {in(chargeMethod, idempotency.WithIgnoredFields("nested.sent"))},
		`no string field "amount"`:       {in(chargeMethod, idempotency.WithKeyField("amount"))},
		"/*\"): WithKeyFunc":             {in(bankService, keyFunc)},
		`string field "request-id"`:      {in(bankService, idempotency.WithKeyField("request-id"))},
		`string field "amount_due"`:      {idempotency.WithKeyField("amount_due")},
		"WithKeyFunc: the function":      {in(chargeMethod, keyFunc)},
		"WithReconcile: the function":    {in(chargeMethod, reconcile)},
	}
	for _, name := range []string{"", "Charge", "pkg.Service/Method", "/pkg.Service/", "/*", "/*/*", "/pkg.Service/Get*", "/a/b/c", "/a/b "} {
		cases[`"`+name+`"): the name is not of the form`] = options{in(name)}
	}
	for want, opts := range cases {
		_, err := idempotency.New(memstore.New(), idempotency.SharedScope, opts...)
		wantText(t, err, "idempotency: ", want)
	}

	_, err := idempotency.New(nil, idempotency.SharedScope)
	wantText(t, err, "store is nil")
	_, err = idempotency.New(memstore.New(), nil)
	wantText(t, err, "SharedScope")
	_, err = idempotency.New(memstore.New(), idempotency.SharedScope, in("/not.Linked/Method", rerun))
	wantEqual(t, "the error for a service that may be hand-written", err, nil)
}

func TestUnguardedCallAllocatesNothing(t *testing.T) {
	intercept, req := bareGuard(memstore.New()).UnaryServerInterceptor(), usualRequest()
	for method, md := range map[string]metadata.MD{
		chargeMethod:                            {"user-agent": {"test"}},
		testpb.Annotated_ByField_FullMethodName: {"user-agent": {"test"}},
		balanceMethod:                           {"user-agent": {"test"}},
	} {
		ctx, info, runs := metadata.NewIncomingContext(t.Context(), md), &grpc.UnaryServerInfo{FullMethod: method}, 0
		var handler grpc.UnaryHandler = func(_ context.Context, req any) (any, error) { runs++; return req, nil }
		wantEqual(t, "allocations for "+method, testing.AllocsPerRun(999, func() { _, _ = intercept(ctx, req, info, handler) }), 0)
		wantEqual(t, "runs", runs, 1000)
	}
}

func TestFunctionForManyMethodsAppliesToThoseThatItFits(t *testing.T) {
	keyFunc := idempotency.WithKeyFunc(func(_ context.Context, req *testpb.Request) (string, error) { return req.GetAccount(), nil })
	simulate(t, func(_ *testing.T, r *rig) {
		opts := options{reconcileTo(foundRun(1)), keyFunc}
		fitting := r.replica(opts...)
		fitting.leaveUnknown("alice")
		fitting.charge().wantReplay(1)

		r.serveDynamic(tillFile(""))
		other := r.replica(opts...)
		pay := func(keys ...string) result { return other.call(payMethod, usualRequest(), keys...) }
		pay().wantFresh(2)
		pay("k").wantFresh(3)
		pay("k").wantReplay(3)
		r.script(failWith(errInDoubt))
		pay("j")
		time.Sleep(time.Hour)
		pay("j").wantRefusal(idempotency.ReasonOutcomeUnknown)
		r.wantRuns(4)
	})
}
