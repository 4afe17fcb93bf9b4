package fingerprint

import (
	"encoding/binary"
	"math"
	"unicode/utf8"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// isNormal reports whether parsing b and marshalling it again would certainly give
// b back, which spares most Anys that work. It is false for anything unusual:
// maps, groups, extensions, unknown fields, and a oneof that is not last.
func (l *layout) isNormal(b []byte, depth int) bool {
	if !l.standard || depth > maxDepth {
		return false
	}
	var last protowire.Number
	for len(b) > 0 {
		tag, n := shortestVarint(b)
		num, typ := protowire.DecodeTag(tag)
		s := l.declared(num)
		if n == 0 || s == nil || s.isMap {
			return false
		}
		want, consume := s.typ, (*fieldLayout).normalValue
		if s.packed {
			want, consume = protowire.BytesType, (*fieldLayout).normalPacked
		}
		size := consume(s, b[n:], depth)
		if typ != want || size == 0 {
			return false
		}
		b = b[n+size:]
		if s.oneof {
			return len(b) == 0
		}
		if num < last || num == last && (!s.list || s.packed) {
			return false
		}
		last = num
	}
	return true
}

// normalValue returns the size of the value that b starts with, or 0 if it might
// be written otherwise, or not at all.
func (s *fieldLayout) normalValue(b []byte, depth int) int {
	var v uint64 // a number, or a length
	var n int
	ok := true
	switch {
	case s.typ == protowire.VarintType:
		v, n = shortestVarint(b)
		ok = fits(s.kind, v)
	case s.typ == protowire.Fixed32Type && len(b) >= 4:
		v, n = uint64(binary.LittleEndian.Uint32(b)), 4
		// A conversion may change the bits of a NaN.
		ok = s.kind != protoreflect.FloatKind || !math.IsNaN(float64(math.Float32frombits(uint32(v))))
	case s.typ == protowire.Fixed64Type && len(b) >= 8:
		v, n = binary.LittleEndian.Uint64(b), 8
	case s.typ == protowire.BytesType:
		var value []byte
		value, n = shortestBytes(b)
		v = uint64(len(value))
		if s.kind == protoreflect.StringKind {
			ok = utf8.Valid(value)
		} else if s.message != nil {
			ok = s.layout().isNormal(value, depth+1)
		}
	}
	if !ok || v == 0 && !s.presence && !s.list {
		return 0
	}
	return n
}

// normalPacked is normalValue for a packed list.
func (s *fieldLayout) normalPacked(b []byte, depth int) int {
	values, n := shortestBytes(b)
	for {
		size := s.normalValue(values, depth)
		if size == 0 {
			return 0
		}
		values = values[size:]
		if len(values) == 0 {
			return n
		}
	}
}

// fits reports whether a field of that kind keeps all the bits of a varint.
func fits(kind protoreflect.Kind, v uint64) bool {
	switch kind {
	case protoreflect.BoolKind:
		return v <= 1
	case protoreflect.Int32Kind, protoreflect.EnumKind:
		return int64(v) == int64(int32(v))
	case protoreflect.Uint32Kind, protoreflect.Sint32Kind:
		return v <= math.MaxUint32
	default:
		return true
	}
}

// shortestVarint returns a size of 0 unless b starts with a varint that has no padding.
func shortestVarint(b []byte) (v uint64, size int) {
	if len(b) > 0 && b[0] < 0x80 {
		return uint64(b[0]), 1
	}
	v, size = protowire.ConsumeVarint(b)
	if size != protowire.SizeVarint(v) {
		return 0, 0
	}
	return v, size
}

// shortestBytes returns a size of 0 unless b starts with a length that has no
// padding, followed by that many bytes.
func shortestBytes(b []byte) (value []byte, size int) {
	length, n := shortestVarint(b)
	if n == 0 || length > uint64(len(b)-n) {
		return nil, 0
	}
	return b[n : n+int(length)], n + int(length)
}
