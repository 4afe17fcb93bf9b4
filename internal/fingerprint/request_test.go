package fingerprint_test

import (
	"flag"
	"slices"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/dynamicpb"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/timestamppb"
	"pgregory.net/rapid"

	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/internal/fingerprint"
)

// The properties are seeded; -rapid.seed and -rapid.checks explore further.
func TestMain(m *testing.M) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "300", "rapid.nofailfile": "true"} {
		must(0, flag.Set(name, value))
	}
	m.Run()
}

var requestType = (&testpb.Request{}).ProtoReflect().Descriptor()

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func sumOf(m proto.Message, ignored ...string) fingerprint.Sum {
	ignore := fingerprint.Ignore{}
	for _, path := range ignored {
		must(0, ignore.Add(m.ProtoReflect().Descriptor(), path))
	}
	return must(fingerprint.Of(m, ignore))
}

// stored is what a record keeps of s.
func stored(s fingerprint.Sum) fingerprint.Sum {
	return fingerprint.Sum{Sorted: s.Sorted, GoOrder: s.GoOrder}
}

// shape limits the requests that are drawn.
type shape struct {
	depth          int
	noMaps, noOnes bool // no maps or Any; no oneofs
	// hidden fields hold requests of the shape inHidden.
	hidden   []string
	inHidden *shape
}

// draw uses few values, so that two requests are often nearly equal.
func (s shape) draw(t *rapid.T) *testpb.Request {
	text, number := rapid.SampledFrom([]string{"", "a", "b", "\n\x01a"}), rapid.Int32Range(-1, 2)
	has := func(field string) bool { return rapid.IntRange(0, 2).Draw(t, "has "+field) == 2 }
	child := func(field string) *rapid.Generator[*testpb.Request] {
		inner := s
		if slices.Contains(s.hidden, field) {
			inner = *s.inHidden
		}
		inner.depth = s.depth - 1
		return rapid.Custom(inner.draw)
	}
	req := &testpb.Request{
		Account: text.Draw(t, "account"), Amount: int64(number.Draw(t, "amount")), Note: text.Draw(t, "note"),
		Payload: []byte(text.Draw(t, "payload")), Numbers: rapid.SliceOfN(number, 0, 2).Draw(t, "numbers"),
	}
	if has("rate") {
		req.Rate = new(float64(number.Draw(t, "rate")))
	}
	if has("sent_at") {
		req.SentAt = &timestamppb.Timestamp{Seconds: int64(number.Draw(t, "sent_at"))}
	}
	if !s.noOnes && has("card") {
		req.Source = &testpb.Request_Card{Card: text.Draw(t, "card")}
	}
	if !s.noMaps {
		req.Labels = rapid.MapOf(text, text).Draw(t, "labels")
	}
	if s.depth == 0 {
		return req
	}
	req.Items = rapid.SliceOfN(child("items"), 0, 2).Draw(t, "items")
	if has("nested") {
		req.Nested = child("nested").Draw(t, "nested")
	}
	if !s.noOnes && has("parent") {
		req.Source = &testpb.Request_Parent{Parent: child("parent").Draw(t, "parent")}
	}
	if !s.noMaps && has("parts") {
		req.Parts = rapid.MapOfN(number, child("parts"), 0, 2).Draw(t, "parts")
	}
	if !s.noMaps && has("extra") {
		req.Extra = &anypb.Any{}
		must(0, anypb.MarshalFrom(req.Extra, child("extra").Draw(t, "extra"), proto.MarshalOptions{Deterministic: true}))
	}
	return req
}

// respell encodes m as another language's client might: fields and map entries
// in any order, lists of numbers unpacked, and each Any under another prefix.
func respell(t *rapid.T, m protoreflect.Message) []byte {
	if packed, ok := m.Interface().(*anypb.Any); ok {
		return must(proto.Marshal(&anypb.Any{
			TypeUrl: rapid.SampledFrom([]string{"/", "types.example/v1/"}).Draw(t, "prefix") + string(packed.MessageName()),
			Value:   respell(t, must(packed.UnmarshalNew()).ProtoReflect()),
		}))
	}
	var pieces [][]byte
	for i := range m.Descriptor().Fields().Len() {
		if fd := m.Descriptor().Fields().Get(i); m.Has(fd) {
			pieces = append(pieces, respellField(t, m, fd)...)
		}
	}
	return slices.Concat(rapid.Permutation(pieces).Draw(t, "order")...)
}

// respellField returns pieces that may be written in any order.
func respellField(t *rapid.T, m protoreflect.Message, fd protoreflect.FieldDescriptor) (pieces [][]byte) {
	nested := func(b []byte, v protoreflect.Value) []byte {
		return protowire.AppendBytes(protowire.AppendTag(b, fd.Number(), protowire.BytesType), respell(t, v.Message()))
	}
	v := m.Get(fd)
	switch {
	case fd.IsMap():
		for key, value := range v.Map().Range {
			one := m.New()
			one.Mutable(fd).Map().Set(key, value)
			pieces = append(pieces, must(proto.MarshalOptions{Deterministic: true}.Marshal(one.Interface())))
		}
		slices.SortFunc(pieces, slices.Compare) // for the seed's sake
		return pieces
	case fd.IsList():
		var b []byte
		for i := range v.List().Len() {
			item := v.List().Get(i)
			if fd.Message() != nil {
				b = nested(b, item)
			} else {
				b = protowire.AppendVarint(protowire.AppendTag(b, fd.Number(), protowire.VarintType), uint64(item.Int()))
			}
		}
		return [][]byte{b}
	case fd.Message() != nil:
		return [][]byte{nested(nil, v)}
	default:
		one := m.New()
		one.Set(fd, v)
		return [][]byte{must(proto.Marshal(one.Interface()))}
	}
}

// olderRequest is Request as it was before it had the given fields. Unless
// everywhere is set, the requests inside it are of today's type.
func olderRequest(lacks []string, everywhere bool) protoreflect.MessageDescriptor {
	file := protodesc.ToFileDescriptorProto(requestType.ParentFile())
	file.Dependency = append(file.Dependency, file.GetName())
	file.Name, file.Package, file.Service = new("older.proto"), new("older"), nil
	file.MessageType = file.MessageType[:1]
	old := file.MessageType[0]
	old.Field = slices.DeleteFunc(old.Field, func(fd *descriptorpb.FieldDescriptorProto) bool {
		return slices.Contains(lacks, fd.GetName())
	})
	for _, fd := range old.Field {
		switch fd.GetName() {
		case "labels":
			fd.TypeName = new("LabelsEntry")
		case "parts":
			fd.TypeName = new("PartsEntry")
		case "parent", "items", "nested":
			if everywhere {
				fd.TypeName = new(".older.Request")
			}
		}
	}
	return must(protodesc.NewFile(file, protoregistry.GlobalFiles)).Messages().Get(0)
}

// received is what a server with the given type makes of m.
func received(md protoreflect.MessageDescriptor, m proto.Message) proto.Message {
	got := dynamicpb.NewMessage(md)
	must(0, proto.Unmarshal(must(proto.Marshal(m)), got))
	return got
}
