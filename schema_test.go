package idempotency_test

import (
	"fmt"
	"os"
	"os/exec"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/dynamicpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/memstore"
)

func TestPolicyInAGeneratedSchema(t *testing.T) {
	simulateCase(t, "key_required, wait and ignored_fields", func(_ *testing.T, r *rig) {
		a := r.replica()
		send := func(keys ...string) result {
			time.Sleep(time.Second)
			return a.call(requiredMethod, &testpb.Request{SentAt: timestamppb.Now()}, keys...)
		}
		send().wantRefusal(idempotency.ReasonKeyRequired)
		first := r.hold(func() result { return send("k") })
		send("k").wantRefusal(idempotency.ReasonInProgress).wantTook(0)
		first.finish(nil).wantFresh(1)
		send("k").wantReplay(1)
	})
	simulateCase(t, "rerun and reject_duplicates", func(_ *testing.T, r *rig) {
		a := r.replica()
		send := func() result { return a.call(testpb.Annotated_Rerun_FullMethodName, usualRequest(), "k") }
		r.hold(send).finish(errInDoubt).wantRefusal(idempotency.ReasonOutcomeUnknown)
		send().wantFresh(2)
		send().wantRefusal(idempotency.ReasonDuplicate)
		r.wantRuns(2)
	})
}

func TestPolicyInADynamicSchema(t *testing.T) {
	simulateCase(t, "false overrides the server's options", func(_ *testing.T, r *rig) {
		r.serveDynamic(tillFile("key_required: false rerun: false reject_duplicates: false"))
		a := r.replica(idempotency.WithRequiredKey(), idempotency.WithRerun(), idempotency.WithRejectDuplicates())
		pay := func(keys ...string) result { return a.call(payMethod, usualRequest(), keys...) }
		pay().wantFresh(1)
		pay("k").wantFresh(2)
		pay("k").wantReplay(2)
		r.script(failWith(errInDoubt))
		pay("j")
		pay("j").wantRefusal(idempotency.ReasonOutcomeUnknown)
		r.wantRuns(3)
	})
	simulateCase(t, "lease and grace", func(t *testing.T, r *rig) {
		r.serveDynamic(tillFile("lease { seconds: 77 } grace { seconds: 3 }"))
		a := r.replica()
		ctx := within(t, time.Second, "k")
		deadline, _ := r.hold(func() result { return a.invoke(ctx, payMethod, usualRequest()) }).ctx.Deadline()
		wantEqual(t, "the handler's time", time.Until(deadline), 4*time.Second)
		wantEqual(t, "the lease", must(r.store.Get(t.Context(), idOf(payMethod, "k"))).Lease, 77*time.Second)
	})
	simulateCase(t, "as unknown bytes, on server and client", func(t *testing.T, r *rig) {
		// This is how a descriptor set arrives in a program that lacks the extension.
		raw := &descriptorpb.FileDescriptorProto{}
		wire := must(proto.Marshal(protodesc.ToFileDescriptorProto(tillFile(`key_field: "note"`))))
		wantEqual(t, "Unmarshal", proto.UnmarshalOptions{Resolver: new(protoregistry.Types)}.Unmarshal(wire, raw), nil)
		file := must(protodesc.NewFile(raw, nil))
		r.serveDynamic(file)
		attempts := r.attempts(0)
		a := r.replica(idempotency.WithKeyHeader("unused"))

		a.client(idempotency.UnaryClientInterceptor()).call(payMethod, dynamicpb.NewMessage(file.Messages().Get(0))).wantFresh(1)
		a.call(payMethod, &testpb.Request{Note: attempts.all()[0]}).wantReplay(1)
	})
}

func TestBadPolicyInADynamicSchemaRefusesItsCalls(t *testing.T) {
	for policy, want := range map[string]string{
		"ttl {}":                    "ttl",
		"wait { seconds: -1 }":      "wait",
		"off: true rerun: true":     "off cannot be set together",
		`key_field: "request_id"`:   `no string field "request_id"`,
		`ignored_fields: "sent_at"`: `no field "sent_at"`,
	} {
		simulateCase(t, policy, func(t *testing.T, r *rig) {
			file := tillFile(policy)
			r.serveDynamic(file)
			a, req := r.replica(), dynamicpb.NewMessage(file.Messages().Get(0))
			wantText(t, a.call(payMethod, req, "k").wantCode(codes.Internal).err, payMethod, want)
			wantText(t, a.client(idempotency.UnaryClientInterceptor()).call(payMethod, req).wantCode(codes.FailedPrecondition).err, payMethod, want)
			r.wantRuns(0)
		})
	}
}

// Linking a bad schema spoils every later New, so it is done in a child process.
func TestBadPolicyInALinkedSchemaFailsNew(t *testing.T) {
	const inChild = "IDEMPOTENCY_TEST_BAD_SCHEMA"
	if os.Getenv(inChild) == "" {
		child := exec.CommandContext(t.Context(), must(os.Executable()), "-test.v", "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), inChild+"=1")
		out, err := child.CombinedOutput()
		wantText(t, string(out), "--- PASS: "+t.Name())
		wantEqual(t, "the child's error", err, nil)
		return
	}
	file := protodesc.ToFileDescriptorProto(tillFile("ttl {}"))
	streaming := protodesc.ToFileDescriptorProto(tillFile("rerun: true")).GetService()[0].GetMethod()[0]
	streaming.Name, streaming.ClientStreaming = new("Watch"), new(true)
	file.Service[0].Method = append(file.Service[0].Method, streaming)
	wantEqual(t, "RegisterFile", protoregistry.GlobalFiles.RegisterFile(must(protodesc.NewFile(file, nil))), nil)

	_, err := idempotency.New(memstore.New(), idempotency.SharedScope)
	wantText(t, err, payMethod+": option (idempotency.v1.policy): ttl", "/unlinked.Till/Watch", "streaming")
}

func TestReadsAreOffUnlessNamed(t *testing.T) {
	field := func(number protowire.Number, value string) string {
		return string(protowire.AppendString(protowire.AppendTag(nil, number, protowire.BytesType), value))
	}
	get, post := field(2, "/v1/orders"), field(4, "/v1/orders:search")
	for rule, off := range map[string]bool{
		get: true, get + field(11, get): true, get + field(11, post): false, post + field(11, get): false, post: false, "": false,
	} {
		simulateCase(t, fmt.Sprintf("%q", rule), func(_ *testing.T, r *rig) {
			file := protodesc.ToFileDescriptorProto(tillFile(""))
			file.Service[0].Method[0].Options = &descriptorpb.MethodOptions{}
			file.Service[0].Method[0].Options.ProtoReflect().SetUnknown([]byte(field(72295728, rule))) // google.api.http
			r.serveDynamic(must(protodesc.NewFile(file, nil)))
			a, named := r.replica(), r.replica(idempotency.ForMethod(payMethod))
			a.call(payMethod, usualRequest(), "k").wantFresh(1)
			a.call(payMethod, usualRequest(), "k").wantCode(codes.OK).wantReplayed(!off)
			named.call(payMethod, usualRequest(), "j")
			named.call(payMethod, usualRequest(), "j").wantReplayed(true)
		})
	}
	for method, runs := range map[string]int{"GetOperation": 2, "ListOperations": 2, "WaitOperation": 2, "CancelOperation": 1} {
		r := newRig(t, memstore.New())
		intercept, ctx := bareGuard(r.store).UnaryServerInterceptor(), metadata.NewIncomingContext(t.Context(), metadata.Pairs("idempotency-key", "k"))
		for range 2 {
			must(intercept(ctx, usualRequest(), &grpc.UnaryServerInfo{FullMethod: "/google.longrunning.Operations/" + method}, r.handleAny))
		}
		r.wantRuns(runs)
	}
}
