package fingerprint_test

import (
	"bytes"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/dynamicpb"
	"pgregory.net/rapid"

	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/internal/fingerprint"
)

// build is one version of a message M.
type build struct {
	md protoreflect.MessageDescriptor
}

// newBuild returns M with `int32 id = 1` and the given fields, each written as
// "[optional|oneof|repeated] type number". The type "message" is M.
func newBuild(fields ...string) build {
	m := &descriptorpb.DescriptorProto{Name: new("M")}
	for _, field := range append([]string{"int32 1"}, fields...) {
		words := strings.Fields(field)
		typ, number := words[len(words)-2], words[len(words)-1]
		text := fmt.Sprintf("name: 'f%s' number: %[1]s type: TYPE_%s", number, strings.ToUpper(typ))
		if typ == "message" {
			text += " type_name: 'M'"
		}
		switch words[0] {
		case "repeated":
			text += " label: LABEL_REPEATED"
		case "optional", "oneof":
			text += fmt.Sprintf(" proto3_optional: %t oneof_index: %d", words[0] == "optional", len(m.OneofDecl))
			m.OneofDecl = append(m.OneofDecl, &descriptorpb.OneofDescriptorProto{Name: new("_f" + number)})
		}
		fd := &descriptorpb.FieldDescriptorProto{}
		must(0, prototext.Unmarshal([]byte(text), fd))
		m.Field = append(m.Field, fd)
	}
	file := &descriptorpb.FileDescriptorProto{Name: new("m.proto"), Syntax: new("proto3"), MessageType: []*descriptorpb.DescriptorProto{m}}
	return build{must(protodesc.NewFile(file, nil)).Messages().Get(0)}
}

func (b build) sum(wire string, ignored ...string) fingerprint.Sum {
	m := dynamicpb.NewMessage(b.md)
	must(0, proto.Unmarshal([]byte(wire), m))
	return sumOf(m, ignored...)
}

func wantRetriesMatch(t *testing.T, a, b build, wire string, ignored ...string) {
	t.Helper()
	x, y := a.sum(wire, ignored...), b.sum(wire, ignored...)
	if forth, back := y.Matches(stored(x)), x.Matches(stored(y)); !forth || !back {
		t.Errorf("% .40x matches on the second build: %t; on the first: %t", wire, forth, back)
	}
}

func inField(num protowire.Number, value string) string {
	return string(protowire.AppendString(protowire.AppendTag(nil, num, protowire.BytesType), value))
}

const (
	seven       = "\x08\x07"
	zeroVarint  = "\x10\x00"
	zeroFixed32 = "\x15\x00\x00\x00\x00"
	zeroFixed64 = "\x11\x00\x00\x00\x00\x00\x00\x00\x00"
	zeroLength  = "\x12\x00"
)

func TestWrittenOutZeroOfEveryTypeMatchesAcrossBuilds(t *testing.T) {
	for zero, types := range map[string][]string{
		zeroVarint:  {"int32", "int64", "uint32", "uint64", "sint32", "sint64", "bool", "optional int32", "oneof int32"},
		zeroFixed32: {"fixed32", "sfixed32", "float"},
		zeroFixed64: {"fixed64", "sfixed64", "double"},
		zeroLength:  {"string", "bytes", "repeated int32", "repeated double", "repeated string", "message"},
	} {
		for _, typ := range types {
			t.Run(typ, func(t *testing.T) {
				old, current := newBuild("message 3", "repeated message 4"), newBuild("message 3", "repeated message 4", typ+" 2")
				for _, wire := range []string{
					zero, seven + zero, zero + seven,
					inField(3, zero), inField(3, inField(3, seven+zero)), zero + inField(3, zero),
					inField(4, zero) + inField(4, seven+zero),
				} {
					wantRetriesMatch(t, old, current, wire)
					wantRetriesMatch(t, old, current, wire, "f1", "f3.f1")
				}
			})
		}
	}
}

func TestZerosThatMeanSomethingDiffer(t *testing.T) {
	old := newBuild("message 3")
	for field, zero := range map[string]string{
		"optional int32":   zeroVarint,
		"optional string":  zeroLength,
		"oneof int32":      zeroVarint,
		"message":          zeroLength,
		"repeated string":  zeroLength,
		"repeated message": zeroLength,
		"repeated int32":   zeroVarint,
		"repeated int64":   "\x12\x01\x00",
		"float":            "\x15\x00\x00\x00\x80", // minus zero
	} {
		current := newBuild("message 3", field+" 2")
		for with, without := range map[string]string{seven + zero: seven, inField(3, zero): inField(3, "")} {
			for _, first := range []build{old, current} {
				if current.sum(with).Matches(stored(first.sum(without))) || current.sum(without).Matches(stored(first.sum(with))) {
					t.Errorf("%s: % x matches % x", field, with, without)
				}
			}
		}
	}
	for _, wire := range []string{zeroVarint + zeroVarint, "\x10\x05" + zeroVarint, "\x10\x05", "\x12\x01\x00", "\x13\x14", "\x08\x08" + zeroVarint} {
		for _, other := range []string{"", zeroVarint} {
			if old.sum(seven + wire).Matches(stored(old.sum(seven + other))) {
				t.Errorf("% x matches % x in a build that lacks the field", wire, other)
			}
		}
	}
}

func TestBuildsThatDifferInSeveralFields(t *testing.T) {
	// wide has many fields that the request leaves out.
	wide := func(last int, more ...string) build {
		for n := 10; n <= last; n++ {
			more = append(more, fmt.Sprint("int32 ", n))
		}
		return newBuild(more...)
	}
	zeros := func(numbers ...protowire.Number) (wire string) {
		for _, num := range numbers {
			wire += string(protowire.AppendTag(nil, num, protowire.VarintType)) + "\x00"
		}
		return wire
	}
	for name, tc := range map[string]struct {
		a, b build
		wire string
	}{
		"one is optional":    {newBuild(), newBuild("int32 2", "optional int32 3"), zeros(2, 3)},
		"neither has all":    {newBuild("int32 2"), newBuild("int32 3"), zeros(2, 3, 4)},
		"a low number":       {wide(90), wide(90, "int32 2"), zeros(2, 20, 90)},
		"twelve new fields":  {wide(50), wide(62), zeros(49, 50, 51, 52, 53, 54, 55, 56, 57, 58, 59, 60, 61, 62)},
		"some of the new":    {wide(50), wide(59), zeros(51, 54, 58)},
		"zero in some items": {wide(50, "repeated message 4"), wide(51, "repeated message 4"), inField(4, zeros(51)) + inField(4, "\x98\x03\x05")},
		"a large request":    {wide(50, "bytes 4"), wide(51, "bytes 4"), inField(4, strings.Repeat("a", 2<<20)) + zeros(51)},
	} {
		t.Run(name, func(t *testing.T) { wantRetriesMatch(t, tc.a, tc.b, seven+tc.wire) })
	}
}

func TestZeroInsideAFieldThatOneBuildLacks(t *testing.T) {
	wire := inField(3, seven+zeroVarint)
	old, current := newBuild().sum(wire), newBuild("int32 2", "message 3").sum(wire)
	if !current.Matches(stored(old)) {
		t.Error("the build that has the field does not match")
	}
	if old.Matches(stored(current)) {
		t.Error("the build that lacks the field looked inside it, where there may be no message")
	}
}

func TestZeroInsideAMapOrAnAny(t *testing.T) {
	old := olderRequest([]string{"amount"}, true)
	inMap := inField(8, "\x08\x01"+inField(2, "\x20\x00"))
	wantRetriesMatch(t, build{old}, build{requestType}, inMap)

	// The other build's version of the type in the Any has a field 99.
	inAny := func(name protoreflect.FullName, payload string) fingerprint.Sum {
		return build{requestType}.sum(inField(11, inField(1, "/"+string(name))+inField(2, payload)))
	}
	const known, zero = "\x20\x07", "\x98\x06\x00"
	if linked := requestType.FullName(); !inAny(linked, known+zero).Matches(stored(inAny(linked, known))) {
		t.Error("a zero in an Any of a known type counts")
	}
	if inAny("not.Linked", known+zero).Matches(stored(inAny("not.Linked", known))) {
		t.Error("a zero in an Any of an unknown type does not count")
	}
}

func TestChangedRequestMatchesOnlyAsItWas(t *testing.T) {
	req := &testpb.Request{Amount: 1}
	sum := sumOf(req)
	req.Amount = 2
	if sum.Matches(stored(build{olderRequest([]string{"note"}, true)}.sum("\x20\x02\x2a\x00"))) {
		t.Error("the fingerprint took on a later change to its request")
	}
}

func TestSearchIsBounded(t *testing.T) {
	req := &testpb.Request{Items: slices.Repeat([]*testpb.Request{{Nested: &testpb.Request{}}}, 100), Payload: bytes.Repeat([]byte("a"), 1<<20)}
	sum, other := sumOf(req), sumOf(&testpb.Request{})
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	if sum.Matches(other) {
		t.Error("different requests match")
	}
	runtime.ReadMemStats(&after)
	if copies := (after.TotalAlloc - before.TotalAlloc) >> 20; copies > 64 {
		t.Errorf("the search copied the request %d times", copies)
	}
}

func TestZerosInSeveralMessagesOfALargeRequest(t *testing.T) {
	// Seven paths, so the search has more combinations than it tries.
	fields := []string{"bytes 2", "repeated message 3", "message 4", "message 5", "message 6", "message 7", "message 8", "int32 9", "int32 10"}
	old, current := newBuild(fields...), newBuild(append(fields, "int32 11")...)
	const zero = "\x58\x00"
	for first := range 7 {
		for second := range first {
			body := slices.Repeat([]string{seven}, 7)
			body[first], body[second] = seven+zero, seven+zero
			wire := body[0] + inField(2, strings.Repeat("a", 2000)) + strings.Repeat(inField(3, body[1]), 10)
			for i, b := range body[2:] {
				wire += inField(protowire.Number(4+i), b)
			}
			wantRetriesMatch(t, old, current, wire)
		}
	}
}

// The search encodes a request by itself, so it must agree with Of on every shape.
func TestZeroMatchesInAnyRequest(t *testing.T) {
	paths := rapid.SliceOf(rapid.SampledFrom([]string{"labels", "items.note", "parent.note", "nested.amount", "nested.items.sent_at.seconds", "sent_at.seconds"}))
	rapid.Check(t, func(t *rapid.T) {
		req, ignored := anyRequest.Draw(t, "request"), paths.Draw(t, "ignored")
		withZero := proto.CloneOf(req)
		withZero.ProtoReflect().SetUnknown([]byte("\x98\x06\x00"))
		if !sumOf(withZero, ignored...).Matches(stored(sumOf(req, ignored...))) {
			t.Fatalf("a zero in an unknown field counts in %v", req)
		}
	})
}
