package fingerprint

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"sync"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/dynamicpb"
	"google.golang.org/protobuf/types/known/apipb"
	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// everyKind registers a type with a single and a repeated field of every kind but groups.
func everyKind(syntax string) protoreflect.MessageType {
	msg := &descriptorpb.DescriptorProto{Name: new("Every")}
	for kind := descriptorpb.FieldDescriptorProto_TYPE_DOUBLE; kind <= descriptorpb.FieldDescriptorProto_TYPE_SINT64; kind++ {
		for _, label := range []descriptorpb.FieldDescriptorProto_Label{
			descriptorpb.FieldDescriptorProto_LABEL_OPTIONAL, descriptorpb.FieldDescriptorProto_LABEL_REPEATED,
		} {
			num := int32(kind)*4 + int32(label)
			fd := &descriptorpb.FieldDescriptorProto{Name: new(fmt.Sprint("f", num)), Number: &num, Type: new(kind), Label: &label}
			switch protoreflect.Kind(kind) {
			case protoreflect.GroupKind:
				continue
			case protoreflect.MessageKind:
				fd.TypeName = new("Every")
			case protoreflect.EnumKind:
				fd.TypeName = new(".google.protobuf.NullValue")
			}
			msg.Field = append(msg.Field, fd)
		}
	}
	file, err := protodesc.NewFile(&descriptorpb.FileDescriptorProto{
		Name: new(syntax + ".proto"), Package: &syntax, Syntax: &syntax,
		Dependency: []string{"google/protobuf/struct.proto"}, MessageType: []*descriptorpb.DescriptorProto{msg},
	}, protoregistry.GlobalFiles)
	if err != nil {
		panic(err)
	}
	mt := dynamicpb.NewMessageType(file.Messages().Get(0))
	if err := protoregistry.GlobalTypes.RegisterMessage(mt); err != nil {
		panic(err)
	}
	return mt
}

var payloadTypes = sync.OnceValue(func() []protoreflect.MessageType {
	types := []protoreflect.MessageType{everyKind("proto2"), everyKind("proto3")}
	for _, m := range []proto.Message{
		&testpb.Request{}, &structpb.Value{}, &apipb.Api{}, &descriptorpb.FieldDescriptorProto{}, &descriptorpb.UninterpretedOption{},
		&wrapperspb.FloatValue{}, &wrapperspb.DoubleValue{}, &wrapperspb.UInt32Value{}, &wrapperspb.BoolValue{},
	} {
		types = append(types, m.ProtoReflect().Type())
	}
	return types
})

// scribble writes a few fields of md, now and then in a way that Go would not.
func scribble(r *rand.Rand, md protoreflect.MessageDescriptor, depth int) (b []byte) {
	seldom := func() bool { return r.IntN(12) == 0 }
	varint := func(b []byte, v uint64) []byte {
		b = protowire.AppendVarint(b, v)
		if r.IntN(40) == 0 {
			b[len(b)-1] |= 0x80
			b = append(b, 0)
		}
		return b
	}
	numbers := []uint64{0, 1, 1, 2, 300, 1 << 31, 1 << 32, 1 << 63, 0x7f800001, 0x7ff0000000000001, math.MaxUint64}
	value := func(b []byte, fd protoreflect.FieldDescriptor, typ protowire.Type) []byte {
		v := numbers[r.IntN(len(numbers))]
		switch typ {
		case protowire.VarintType:
			return varint(b, v)
		case protowire.Fixed32Type:
			return protowire.AppendFixed32(b, uint32(v))
		case protowire.Fixed64Type:
			return protowire.AppendFixed64(b, v)
		}
		content := []byte([]string{"", "a", "é", "\xff"}[r.IntN(4)])
		if fd.Message() != nil && depth > 0 {
			content = scribble(r, fd.Message(), depth-1)
		}
		return append(varint(b, uint64(len(content))), content...)
	}
	for range r.IntN(4) {
		fd := md.Fields().Get(r.IntN(md.Fields().Len()))
		num, typ := fd.Number(), wireType(fd.Kind())
		if seldom() {
			num++
		}
		if fd.IsPacked() == seldom() {
			b = value(varint(b, protowire.EncodeTag(num, typ)), fd, typ)
			continue
		}
		var packed []byte
		for range r.IntN(3) {
			packed = value(packed, fd, typ)
		}
		b = append(varint(varint(b, protowire.EncodeTag(num, protowire.BytesType)), uint64(len(packed))), packed...)
	}
	if len(b) > 0 && seldom() {
		b = b[:len(b)-1]
	}
	return b
}

// checkNormal fails if b is called normal and protobuf would write it otherwise.
func checkNormal(t *testing.T, mt protoreflect.MessageType, b []byte) bool {
	if l, _ := layoutOf(mt.Descriptor()); !l.isNormal(b, 0) {
		return false
	}
	m := mt.New()
	if err := (proto.UnmarshalOptions{AllowPartial: true}).Unmarshal(b, m.Interface()); err != nil {
		t.Fatalf("%s %x: %v", mt.Descriptor().FullName(), b, err)
	}
	if again, err := marshal(m); err != nil || !bytes.Equal(again, b) {
		t.Fatalf("%s %x is written as %x, %v", mt.Descriptor().FullName(), b, again, err)
	}
	return true
}

func TestNormalPayloadIsWhatProtobufWouldWrite(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	for _, mt := range payloadTypes() {
		const tries = 30_000
		normal := 0
		for range tries {
			if b := scribble(r, mt.Descriptor(), 2); len(b) > 0 && checkNormal(t, mt, b) {
				normal++
			}
		}
		if normal < tries/50 {
			t.Errorf("%s: only %d payloads were normal", mt.Descriptor().FullName(), normal)
		}
	}
}

func FuzzNormalPayload(f *testing.F) {
	r := rand.New(rand.NewPCG(1, 1))
	for _, mt := range payloadTypes() {
		f.Add(scribble(r, mt.Descriptor(), 2))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		for _, mt := range payloadTypes() {
			checkNormal(t, mt, b)
		}
	})
}
