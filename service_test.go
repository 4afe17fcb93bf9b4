package idempotency_test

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
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/memstore"
)

const payMethod = "/unlinked.Till/Pay"

// servePay makes later replicas serve payMethod from a hand-written description.
func (r *rig) servePay(server any, newRequest func() any, respond func(receipt string) any) {
	handler := func(ctx context.Context, _ any) (any, error) {
		resp, err := r.handle(ctx)
		return respond(resp.GetReceipt()), err
	}
	r.register = func(srv *grpc.Server) {
		srv.RegisterService(&grpc.ServiceDesc{
			ServiceName: "unlinked.Till",
			HandlerType: (*any)(nil),
			Methods: []grpc.MethodDesc{{
				MethodName: "Pay",
				Handler: func(server any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor) (any, error) {
					req := newRequest()
					if err := decode(req); err != nil {
						return nil, err
					}
					return intercept(ctx, req, &grpc.UnaryServerInfo{Server: server, FullMethod: payMethod}, handler)
				},
			}},
		}, server)
	}
}

// tillFile describes payMethod, in no registry. Its messages are, on the wire,
// parts of testpb's. policy is the method's option in text format, if any.
func tillFile(policy string) protoreflect.FileDescriptor {
	if policy != "" {
		policy = "options { [idempotency.v1.policy] {" + policy + "} }"
	}
	file := &descriptorpb.FileDescriptorProto{}
	must(0, prototext.Unmarshal([]byte(`name: "till.proto" package: "unlinked" syntax: "proto3"
		message_type { name: "Order" field { name: "account" number: 1 type: TYPE_STRING } field { name: "note" number: 5 type: TYPE_STRING } }
		message_type { name: "Receipt" field { name: "receipt" number: 1 type: TYPE_STRING } }
		service { name: "Till" method { name: "Pay" input_type: "Order" output_type: "Receipt" `+policy+` } }`), file))
	return must(protodesc.NewFile(file, nil))
}

func (r *rig) serveDynamic(file protoreflect.FileDescriptor) {
	order, receipt := file.Messages().ByName("Order"), file.Messages().ByName("Receipt")
	r.servePay(nil, func() any { return dynamicpb.NewMessage(order) }, func(text string) any {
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
	legacy := func(server any) func(*rig) {
		return func(r *rig) {
			r.servePay(server, func() any { return &legacyMessage{} }, func(text string) any { return &legacyMessage{Text: text} })
		}
	}
	withoutService := protodesc.ToFileDescriptorProto(tillFile(""))
	withoutService.Service = nil
	for name, tc := range map[string]struct {
		method string
		serve  func(*rig)
		want   string // the type that an outer interceptor sees in a replay
	}{
		"generated": {chargeMethod, func(*rig) {}, "*testpb.Response idempotency.test.Response"},
		"hand-written": {payMethod, func(r *rig) {
			r.servePay(nil, func() any { return &testpb.Request{} }, func(text string) any { return &testpb.Response{Receipt: text} })
		}, "*testpb.Response idempotency.test.Response"},
		"dynamic": {payMethod, func(r *rig) { r.serveDynamic(tillFile("")) }, "*dynamicpb.Message unlinked.Receipt"},
		"dynamic, with no service descriptor": {payMethod, func(r *rig) {
			r.serveDynamic(must(protodesc.NewFile(withoutService, nil)))
		}, "*dynamicpb.Message unlinked.Receipt"},
		"legacy":                 {payMethod, legacy(struct{ legacyServer }{}), "*idempotency_test.legacyMessage"},
		"legacy, with no server": {payMethod, legacy(nil), "*emptypb.Empty google.protobuf.Empty"},
	} {
		simulateCase(t, name, func(t *testing.T, r *rig) {
			tc.serve(r)
			a := r.replica()
			var seen string
			r.before = append(r.before, func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
				resp, err := next(ctx, req)
				seen = fmt.Sprintf("%T", resp)
				if m, ok := resp.(proto.Message); ok {
					seen += " " + string(proto.MessageName(m))
				}
				return resp, err
			})
			b, req := r.replica(), usualRequest()
			req.Labels = map[string]string{"only": "one"}

			first := a.call(tc.method, req, "k").wantFresh(1)
			b.call(tc.method, req, "k").wantReplay(1).wantSameAs(first)
			wantEqual(t, "the replay's type", seen, tc.want)
			req.Amount++
			b.call(tc.method, req, "k").wantRefusal(idempotency.ReasonKeyReused)
			r.wantRuns(1)
		})
	}
}

func TestLegacyClientFillsItsKeyField(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		field, req := idempotency.WithKeyField("account"), &legacyMessage{Amount: 100}
		r.attempts(1)
		r.servePay(nil, func() any { return &testpb.Request{} }, func(text string) any { return &testpb.Response{Receipt: text} })
		c := r.replica(field).client(idempotency.UnaryClientInterceptor(idempotency.WithKeyHeader("unread"),
			idempotency.ForMethod(payMethod, idempotency.WithKeyField("text"))), stockRetry())
		c.call(payMethod, req).wantReplay(1)
		wantEqual(t, "the caller's field", req.Text, "")
	})
}

func TestMessagesThatAreNotProtobuf(t *testing.T) {
	r := newRig(t, memstore.New())
	g := bareGuard(r.store)
	_, err := callDirectly(t.Context(), g, "request", "some JSON", r.handleAny)
	result{t: t, err: err}.wantCode(codes.Internal)
	r.wantRuns(0)

	handler := func(context.Context, any) (any, error) { r.runs.Add(1); return "some JSON", nil }
	wantEqual[any](t, "the first answer", must(callDirectly(t.Context(), g, "response", usualRequest(), handler)), "some JSON")
	_, err = callDirectly(t.Context(), g, "response", usualRequest(), handler)
	wantEqual(t, "the reason", idempotency.Reason(err), idempotency.ReasonResultLost)
	r.wantRuns(1)
}
