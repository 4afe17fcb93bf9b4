package fingerprint

import (
	"reflect"
	"sync/atomic"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/idempotency/idempotency/internal/cow"
)

// layout is what a walk needs of a message's descriptor, in a form that is
// quicker to read. A nil layout is that of a type which this build lacks.
type layout struct {
	md    protoreflect.MessageDescriptor
	isAny bool
	// standard says that the type is registered, and that protobuf's own code
	// encodes it.
	standard bool

	low  [64]*fieldLayout // by number
	high map[protowire.Number]*fieldLayout

	zeros []zero // from [meaninglessZeros]
}

// fieldLayout is what a walk needs of a field's descriptor.
type fieldLayout struct {
	kind protoreflect.Kind
	typ  protowire.Type // of one value

	isMap, list, packed, presence, oneof bool

	fd      protoreflect.FieldDescriptor
	message protoreflect.MessageDescriptor // nil unless it holds messages or a map
	inner   atomic.Pointer[layout]
}

// maxLayouts bounds the memory of a program that makes descriptors as it goes.
const maxLayouts = 4096

var layouts cow.Map[protoreflect.MessageDescriptor, *layout]

// layoutOf also reports whether the layout is in the cache.
func layoutOf(md protoreflect.MessageDescriptor) (_ *layout, kept bool) {
	if l := layouts.Snapshot()[md]; l != nil {
		return l, true
	}
	l := &layout{md: md, isAny: md.FullName() == "google.protobuf.Any", standard: isStandard(md), high: map[protowire.Number]*fieldLayout{}}
	l.zeros = meaninglessZeros(md)
	for i := range md.Fields().Len() {
		if fd := md.Fields().Get(i); int(fd.Number()) < len(l.low) {
			l.low[fd.Number()] = newFieldLayout(fd)
		} else {
			l.high[fd.Number()] = newFieldLayout(fd)
		}
	}
	return layouts.Add(md, l, maxLayouts)
}

func isStandard(md protoreflect.MessageDescriptor) bool {
	mt, err := protoregistry.GlobalTypes.FindMessageByName(md.FullName())
	if err != nil || mt.Descriptor() != md {
		return false
	}
	typ := reflect.TypeOf(mt.New())
	return typ == reflect.TypeOf(new(anypb.Any).ProtoReflect()) || typ == reflect.TypeFor[*dynamicpb.Message]()
}

func newFieldLayout(fd protoreflect.FieldDescriptor) *fieldLayout {
	oneof := fd.ContainingOneof()
	return &fieldLayout{
		kind: fd.Kind(), typ: wireType(fd.Kind()), fd: fd, message: fd.Message(),
		isMap: fd.IsMap(), list: fd.IsList(), packed: fd.IsPacked(), presence: fd.HasPresence(), oneof: oneof != nil && !oneof.IsSynthetic(),
	}
}

func wireType(kind protoreflect.Kind) protowire.Type {
	switch kind {
	case protoreflect.StringKind, protoreflect.BytesKind, protoreflect.MessageKind:
		return protowire.BytesType
	case protoreflect.GroupKind:
		return protowire.StartGroupType
	case protoreflect.Fixed32Kind, protoreflect.Sfixed32Kind, protoreflect.FloatKind:
		return protowire.Fixed32Type
	case protoreflect.Fixed64Kind, protoreflect.Sfixed64Kind, protoreflect.DoubleKind:
		return protowire.Fixed64Type
	default:
		return protowire.VarintType
	}
}

// declared returns the field with that number, unless it is unknown or an extension.
func (l *layout) declared(num protowire.Number) *fieldLayout {
	if uint(num) < uint(len(l.low)) {
		return l.low[num]
	}
	return l.high[num]
}

// field returns the field or extension, or nil if this build lacks it.
func (l *layout) field(num protowire.Number) *fieldLayout {
	if l == nil {
		return nil
	}
	if s := l.declared(num); s != nil || !l.md.ExtensionRanges().Has(num) {
		return s
	}
	xt, err := protoregistry.GlobalTypes.FindExtensionByNumber(l.md.FullName(), num)
	if err != nil {
		return nil
	}
	return newFieldLayout(xt.TypeDescriptor())
}

// omittedIfEmptied reports whether the field's message is left out when it holds
// only ignored fields. An item of a list or a oneof's choice counts even then.
func (s *fieldLayout) omittedIfEmptied() bool { return !s.list && s.fd.ContainingOneof() == nil }

// layout is that of the field's messages, or of its map's entries.
func (s *fieldLayout) layout() *layout {
	l := s.inner.Load()
	if l == nil {
		var kept bool
		l, kept = layoutOf(s.message)
		if kept {
			s.inner.Store(l)
		}
	}
	return l
}
