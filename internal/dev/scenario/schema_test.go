package scenario_test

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
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/memstore"
)

func TestPolicyInAGeneratedSchema(t *testing.T) {
	rig.SimulateCase(t, "key_required, wait and ignored_fields", func(_ *testing.T, r *rig.Service) {
		a := r.Replica()
		send := func(keys ...string) rig.Result {
			time.Sleep(time.Second)
			return a.Call(requiredMethod, &testpb.Request{SentAt: timestamppb.Now()}, keys...)
		}
		send().WantRefusal(idempotency.ReasonKeyRequired)
		first := r.Hold(func() rig.Result { return send("k") })
		send("k").WantRefusal(idempotency.ReasonInProgress).WantTook(0)
		first.Finish(nil).WantFresh(1)
		send("k").WantReplay(1)
	})
	rig.SimulateCase(t, "rerun and reject_duplicates", func(_ *testing.T, r *rig.Service) {
		a := r.Replica()
		send := func() rig.Result { return a.Call(testpb.Annotated_Rerun_FullMethodName, rig.UsualRequest(), "k") }
		r.Hold(send).Finish(rig.ErrInDoubt).WantRefusal(idempotency.ReasonOutcomeUnknown)
		send().WantFresh(2)
		send().WantRefusal(idempotency.ReasonDuplicate)
		r.WantRuns(2)
	})
}

func TestPolicyInADynamicSchema(t *testing.T) {
	rig.SimulateCase(t, "false overrides the server's options", func(_ *testing.T, r *rig.Service) {
		serveDynamic(r, tillFile("key_required: false rerun: false reject_duplicates: false"))
		a := r.Replica(idempotency.WithRequiredKey(), idempotency.WithRerun(), idempotency.WithRejectDuplicates())
		pay := func(keys ...string) rig.Result { return a.Call(rig.PayMethod, rig.UsualRequest(), keys...) }
		pay().WantFresh(1)
		pay("k").WantFresh(2)
		pay("k").WantReplay(2)
		r.Script(rig.FailWith(rig.ErrInDoubt))
		pay("j")
		pay("j").WantRefusal(idempotency.ReasonOutcomeUnknown)
		r.WantRuns(3)
	})
	rig.SimulateCase(t, "lease and grace", func(t *testing.T, r *rig.Service) {
		serveDynamic(r, tillFile("lease { seconds: 77 } grace { seconds: 3 }"))
		a := r.Replica()
		ctx := rig.WithTimeout(t, time.Second, "k")
		deadline, _ := r.Hold(func() rig.Result { return a.Invoke(ctx, rig.PayMethod, rig.UsualRequest()) }).Ctx.Deadline()
		rig.WantEqual(t, "the handler's time", time.Until(deadline), 4*time.Second)
		rig.WantEqual(t, "the lease", rig.Must(r.Store.Get(t.Context(), rig.IDOf(rig.PayMethod, "k"))).Lease, 77*time.Second)
	})
	rig.SimulateCase(t, "as unknown bytes, on server and client", func(t *testing.T, r *rig.Service) {
		// This is how a descriptor set arrives in a program that lacks the extension.
		raw := &descriptorpb.FileDescriptorProto{}
		wire := rig.Must(proto.Marshal(protodesc.ToFileDescriptorProto(tillFile(`key_field: "note"`))))
		rig.WantEqual(t, "Unmarshal", proto.UnmarshalOptions{Resolver: new(protoregistry.Types)}.Unmarshal(wire, raw), nil)
		file := rig.Must(protodesc.NewFile(raw, nil))
		serveDynamic(r, file)
		attempts := r.Attempts(0)
		a := r.Replica(idempotency.WithKeyHeader("unused"))

		a.Client(idempotency.UnaryClientInterceptor()).Call(rig.PayMethod, dynamicpb.NewMessage(file.Messages().Get(0))).WantFresh(1)
		a.Call(rig.PayMethod, &testpb.Request{Note: attempts.All()[0]}).WantReplay(1)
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
		rig.SimulateCase(t, policy, func(t *testing.T, r *rig.Service) {
			file := tillFile(policy)
			serveDynamic(r, file)
			a, req := r.Replica(), dynamicpb.NewMessage(file.Messages().Get(0))
			rig.WantText(t, a.Call(rig.PayMethod, req, "k").WantCode(codes.Internal).Err, rig.PayMethod, want)
			rig.WantText(t, a.Client(idempotency.UnaryClientInterceptor()).Call(rig.PayMethod, req).WantCode(codes.FailedPrecondition).Err, rig.PayMethod, want)
			r.WantRuns(0)
		})
	}
}

// Linking a bad schema spoils every later New, so it is done in a child process.
func TestBadPolicyInALinkedSchemaFailsNew(t *testing.T) {
	const inChild = "IDEMPOTENCY_TEST_BAD_SCHEMA"
	if os.Getenv(inChild) == "" {
		child := exec.CommandContext(t.Context(), rig.Must(os.Executable()), "-test.v", "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), inChild+"=1")
		out, err := child.CombinedOutput()
		rig.WantText(t, string(out), "--- PASS: "+t.Name())
		rig.WantEqual(t, "the child's error", err, nil)
		return
	}
	file := protodesc.ToFileDescriptorProto(tillFile("ttl {}"))
	streaming := protodesc.ToFileDescriptorProto(tillFile("rerun: true")).GetService()[0].GetMethod()[0]
	streaming.Name, streaming.ClientStreaming = new("Watch"), new(true)
	file.Service[0].Method = append(file.Service[0].Method, streaming)
	rig.WantEqual(t, "RegisterFile", protoregistry.GlobalFiles.RegisterFile(rig.Must(protodesc.NewFile(file, nil))), nil)

	_, err := idempotency.New(memstore.New(), idempotency.SharedScope)
	rig.WantText(t, err, rig.PayMethod+": option (idempotency.v1.policy): ttl", "/unlinked.Till/Watch", "streaming")
}

func TestReadsAreOffUnlessNamed(t *testing.T) {
	field := func(number protowire.Number, value string) string {
		return string(protowire.AppendString(protowire.AppendTag(nil, number, protowire.BytesType), value))
	}
	get, post := field(2, "/v1/orders"), field(4, "/v1/orders:search")
	for rule, off := range map[string]bool{
		get: true, get + field(11, get): true, get + field(11, post): false, post + field(11, get): false, post: false, "": false,
	} {
		rig.SimulateCase(t, fmt.Sprintf("%q", rule), func(_ *testing.T, r *rig.Service) {
			file := protodesc.ToFileDescriptorProto(tillFile(""))
			file.Service[0].Method[0].Options = &descriptorpb.MethodOptions{}
			file.Service[0].Method[0].Options.ProtoReflect().SetUnknown([]byte(field(72295728, rule))) // google.api.http
			serveDynamic(r, rig.Must(protodesc.NewFile(file, nil)))
			a, named := r.Replica(), r.Replica(idempotency.ForMethod(rig.PayMethod))
			a.Call(rig.PayMethod, rig.UsualRequest(), "k").WantFresh(1)
			a.Call(rig.PayMethod, rig.UsualRequest(), "k").WantCode(codes.OK).WantReplayed(!off)
			named.Call(rig.PayMethod, rig.UsualRequest(), "j")
			named.Call(rig.PayMethod, rig.UsualRequest(), "j").WantReplayed(true)
		})
	}
	for method, runs := range map[string]int{"GetOperation": 2, "ListOperations": 2, "WaitOperation": 2, "CancelOperation": 1} {
		r := rig.NewService(t, memstore.New())
		intercept, ctx := rig.NewGuard(r.Store).UnaryServerInterceptor(), metadata.NewIncomingContext(t.Context(), metadata.Pairs("idempotency-key", "k"))
		for range 2 {
			rig.Must(intercept(ctx, rig.UsualRequest(), &grpc.UnaryServerInfo{FullMethod: "/google.longrunning.Operations/" + method}, r.Handler))
		}
		r.WantRuns(runs)
	}
}
