package scenario_test

import (
	"context"
	"fmt"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/memstore"
)

// tillFile describes payMethod, in no registry. Its messages are, on the wire,
// parts of testpb's. policy is the method's option in text format, if any.
func tillFile(policy string) protoreflect.FileDescriptor {
	if policy != "" {
		policy = "options { [idempotency.v1.policy] {" + policy + "} }"
	}
	file := &descriptorpb.FileDescriptorProto{}
	rig.Must(0, prototext.Unmarshal([]byte(`name: "till.proto" package: "unlinked" syntax: "proto3"
		message_type { name: "Order" field { name: "account" number: 1 type: TYPE_STRING } field { name: "note" number: 5 type: TYPE_STRING } }
		message_type { name: "Receipt" field { name: "receipt" number: 1 type: TYPE_STRING } }
		service { name: "Till" method { name: "Pay" input_type: "Order" output_type: "Receipt" `+policy+` } }`), file))
	return rig.Must(protodesc.NewFile(file, nil))
}

func serveDynamic(r *rig.Service, file protoreflect.FileDescriptor) {
	order, receipt := file.Messages().ByName("Order"), file.Messages().ByName("Receipt")
	r.ServePay(nil, func() any { return dynamicpb.NewMessage(order) }, func(text string) any {
		m := dynamicpb.NewMessage(receipt)
		m.Set(receipt.Fields().Get(0), protoreflect.ValueOfString(text))
		return m
	})
}

// legacyMessage is what protoc-gen-go made before reflection.
type legacyMessage struct {
	Text   string            `protobuf:"bytes,1,opt,name=text,proto3"`
	Amount int64             `protobuf:"varint,4,opt,name=amount,proto3"`
	Labels map[string]string `protobuf:"bytes,7,rep,name=labels,proto3" protobuf_key:"bytes,1,opt,name=key,proto3" protobuf_val:"bytes,2,opt,name=value,proto3"`
}

func (m *legacyMessage) Reset()         { *m = legacyMessage{} }
func (m *legacyMessage) String() string { return m.Text }
func (*legacyMessage) ProtoMessage()    {}

type legacyServer interface {
	Pay(context.Context, *legacyMessage) (*legacyMessage, error)
}

func TestEveryKindOfServiceIsReplayedOnANewReplica(t *testing.T) {
	legacy := func(server any) func(*rig.Service) {
		return func(r *rig.Service) {
			r.ServePay(server, func() any { return &legacyMessage{} }, func(text string) any { return &legacyMessage{Text: text} })
		}
	}
	withoutService := protodesc.ToFileDescriptorProto(tillFile(""))
	withoutService.Service = nil
	for name, tc := range map[string]struct {
		method string
		serve  func(*rig.Service)
		want   string // the type that an outer interceptor sees in a replay
	}{
		"generated": {rig.ChargeMethod, func(*rig.Service) {}, "*testpb.Response idempotency.test.Response"},
		"hand-written": {rig.PayMethod, func(r *rig.Service) {
			r.ServePay(nil, func() any { return &testpb.Request{} }, func(text string) any { return &testpb.Response{Receipt: text} })
		}, "*testpb.Response idempotency.test.Response"},
		"dynamic": {rig.PayMethod, func(r *rig.Service) { serveDynamic(r, tillFile("")) }, "*dynamicpb.Message unlinked.Receipt"},
		"dynamic, with no service descriptor": {rig.PayMethod, func(r *rig.Service) {
			serveDynamic(r, rig.Must(protodesc.NewFile(withoutService, nil)))
		}, "*dynamicpb.Message unlinked.Receipt"},
		"legacy":                 {rig.PayMethod, legacy(struct{ legacyServer }{}), "*scenario_test.legacyMessage"},
		"legacy, with no server": {rig.PayMethod, legacy(nil), "*emptypb.Empty google.protobuf.Empty"},
	} {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			tc.serve(r)
			a := r.Replica()
			var seen string
			r.Before = append(r.Before, func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
				resp, err := next(ctx, req)
				seen = fmt.Sprintf("%T", resp)
				if m, ok := resp.(proto.Message); ok {
					seen += " " + string(proto.MessageName(m))
				}
				return resp, err
			})
			b, req := r.Replica(), rig.UsualRequest()
			req.Labels = map[string]string{"only": "one"}

			first := a.Call(tc.method, req, "k").WantFresh(1)
			b.Call(tc.method, req, "k").WantReplay(1).WantSameAs(first)
			rig.WantEqual(t, "the replay's type", seen, tc.want)
			req.Amount++
			b.Call(tc.method, req, "k").WantRefusal(idempotency.ReasonKeyReused)
			r.WantRuns(1)
		})
	}
}

func TestLegacyClientFillsItsKeyField(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		field, req := idempotency.WithKeyField("account"), &legacyMessage{Amount: 100}
		r.Attempts(1)
		r.ServePay(nil, func() any { return &testpb.Request{} }, func(text string) any { return &testpb.Response{Receipt: text} })
		c := r.Replica(field).Client(idempotency.UnaryClientInterceptor(idempotency.WithKeyHeader("unread"),
			idempotency.ForMethod(rig.PayMethod, idempotency.WithKeyField("text"))), rig.StockRetry())
		c.Call(rig.PayMethod, req).WantReplay(1)
		rig.WantEqual(t, "the caller's field", req.Text, "")
	})
}

func TestMessagesThatAreNotProtobuf(t *testing.T) {
	r := rig.NewService(t, memstore.New())
	g := rig.NewGuard(r.Store)
	_, err := rig.CallDirectly(t.Context(), g, "request", "some JSON", r.Handler)
	rig.Result{T: t, Err: err}.WantCode(codes.Internal)
	r.WantRuns(0)

	handler := func(context.Context, any) (any, error) { r.Runs.Add(1); return "some JSON", nil }
	rig.WantEqual[any](t, "the first answer", rig.Must(rig.CallDirectly(t.Context(), g, "response", rig.UsualRequest(), handler)), "some JSON")
	_, err = rig.CallDirectly(t.Context(), g, "response", rig.UsualRequest(), handler)
	rig.WantEqual(t, "the reason", idempotency.Reason(err), idempotency.ReasonResultLost)
	r.WantRuns(1)
}
