package scenario_test

import (
	"context"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/dynamicpb"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
)

// Two builds of a server in a rolling deploy, whose requests differ in field 2.
const (
	lacksField    = ``
	plainField    = `field {name: "tip" number: 2 type: TYPE_INT64}`
	optionalField = `field {name: "tip" number: 2 type: TYPE_INT64 proto3_optional: true oneof_index: 0} oneof_decl {name: "_tip"}`
)

// replicaOfBuild serves a request with `int64 amount = 1`, `Request inner = 3` and field.
func replicaOfBuild(r *rig.Service, field string) *rig.Replica {
	file := &descriptorpb.FileDescriptorProto{}
	rig.Must(0, prototext.Unmarshal([]byte(`name: "build.proto" syntax: "proto3" message_type {name: "Request"
		field {name: "amount" number: 1 type: TYPE_INT64}
		field {name: "inner" number: 3 type: TYPE_MESSAGE type_name: "Request"}`+field+`}`), file))
	md := rig.Must(protodesc.NewFile(file, nil)).Messages().Get(0)
	handle := func(_ any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor) (any, error) {
		req := dynamicpb.NewMessage(md)
		if err := decode(req); err != nil {
			return nil, err
		}
		return intercept(ctx, req, &grpc.UnaryServerInfo{FullMethod: "/builds.Till/Pay"},
			func(ctx context.Context, _ any) (any, error) { return r.Handle(ctx) })
	}
	r.Register = func(srv *grpc.Server) {
		srv.RegisterService(&grpc.ServiceDesc{ServiceName: "builds.Till", Methods: []grpc.MethodDesc{{MethodName: "Pay", Handler: handle}}}, nil)
	}
	return r.Replica()
}

// payBytes sends exactly these bytes as the request.
func payBytes(c rig.Caller, wire string) rig.Result {
	req := &emptypb.Empty{}
	req.ProtoReflect().SetUnknown([]byte(wire))
	return c.Call("/builds.Till/Pay", req, "k")
}

func TestWrittenOutZeroReplaysOnAnotherBuild(t *testing.T) {
	for order, builds := range map[string][2]string{
		"field added":            {lacksField, plainField},
		"field removed":          {plainField, lacksField},
		"optional field added":   {lacksField, optionalField},
		"optional field removed": {optionalField, lacksField},
	} {
		for where, wire := range map[string]string{"top": "\x08\x07\x10\x00", "nested": "\x1a\x04\x08\x07\x10\x00"} {
			rig.SimulateCase(t, order+"/"+where, func(_ *testing.T, r *rig.Service) {
				a, b := replicaOfBuild(r, builds[0]), replicaOfBuild(r, builds[1])
				first := r.Hold(func() rig.Result { return payBytes(a.Caller, wire) })
				payBytes(b.Caller, wire).WantRefusal(idempotency.ReasonInProgress)
				first.Finish(nil).WantFresh(1)
				payBytes(b.Caller, wire).WantReplay(1)
				payBytes(a.Caller, wire).WantReplay(1)
				payBytes(b.Caller, wire[:len(wire)-1]+"\x01").WantRefusal(idempotency.ReasonKeyReused)
				r.WantRuns(1)
			})
		}
	}
}

func TestOptionalZeroDiffersFromNoneOnAnotherBuild(t *testing.T) {
	const with, without = "\x08\x07\x10\x00", "\x08\x07"
	for first, second := range map[string]string{with: without, without: with} {
		rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
			payBytes(replicaOfBuild(r, lacksField).Caller, first).WantFresh(1)
			payBytes(replicaOfBuild(r, optionalField).Caller, second).WantRefusal(idempotency.ReasonKeyReused)
			r.WantRuns(1)
		})
	}
}
