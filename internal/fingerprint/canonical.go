package fingerprint

import (
	"bytes"
	"cmp"
	"fmt"
	"iter"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
)

// A change deep inside a message is copied once for each level above it, so
// the depth limit is what keeps the cost linear. It is the one that protobuf's
// C++ and Java parsers have.
const (
	maxDepth = 100
	anyDepth = 8 // levels that an Any counts for, since it is unpacked and packed again
)

// ErrTooDeep is the error for a message that is nested beyond the limit.
var ErrTooDeep = fmt.Errorf("messages are nested more than %d deep, where an Any counts for %d", maxDepth, anyDepth)

// maxReserved bounds the buffer that each level of nesting allocates in advance.
const maxReserved = 4 << 10

// walker rewrites wire bytes in canonical form: fields in order of number, map
// entries in order of their bytes, each Any packed afresh under the usual URL
// prefix, and ignored fields gone. Its methods return their input, and false,
// when that is canonical already.
type walker struct {
	keepNested   bool // leave the fields of nested messages in their order
	sortedNested bool // some nested message was out of order
	err          error

	lastHeld heldType // the type in the last Any
	scratch  []byte
}

// field is one tag and its value. It is small enough to stay in registers.
type field struct {
	num   protowire.Number
	typ   protowire.Type
	value []byte // without tag, length or end of group; nil for numbers
}

// next returns the first field and its whole size, which is 0 if it is malformed.
func (w *walker) next(b []byte) (_ field, size int) {
	// Most fields have a tag of one byte, and a length or a value of one.
	if len(b) >= 2 && b[0]|b[1] < 0x80 && b[0]>>3 != 0 {
		num, typ, end := protowire.Number(b[0]>>3), protowire.Type(b[0]&7), 2+int(b[1])
		switch {
		case typ == protowire.VarintType:
			return field{num: num, typ: typ}, 2
		case typ == protowire.BytesType && end <= len(b):
			return field{num: num, typ: typ, value: b[2:end]}, end
		}
	}
	num, typ, tagSize := protowire.ConsumeTag(b)
	f, n := field{num: num, typ: typ}, tagSize
	if n > 0 {
		switch typ {
		case protowire.BytesType:
			f.value, n = protowire.ConsumeBytes(b[tagSize:])
		case protowire.StartGroupType:
			f.value, n = protowire.ConsumeGroup(num, b[tagSize:])
		default:
			n = protowire.ConsumeFieldValue(num, typ, b[tagSize:])
		}
	}
	if n < 0 {
		w.err = protowire.ParseError(n)
		return field{}, 0
	}
	return f, tagSize + n
}

func (f field) appendWith(b, value []byte) []byte {
	b = protowire.AppendTag(b, f.num, f.typ)
	if f.typ == protowire.StartGroupType {
		return protowire.AppendGroup(b, f.num, value)
	}
	return protowire.AppendBytes(b, value)
}

// message takes a nil l for a message whose type is not known.
func (w *walker) message(b []byte, l *layout, ignore Ignore, depth int) ([]byte, bool) {
	if depth > maxDepth {
		w.err = ErrTooDeep
		return b, false
	}
	if l != nil && l.isAny {
		return w.repack(b, depth)
	}

	var out []byte
	copied := 0 // out is the canonical form of b[:copied]
	replace := func(from, to int) {
		if out == nil {
			out = make([]byte, 0, min(len(b), maxReserved))
		}
		out, copied = append(out, b[copied:from]...), to
	}
	var last protowire.Number
	var s *fieldLayout
	inOrder := true
	for at := 0; at < len(b) && w.err == nil; {
		f, size := w.next(b[at:])
		if f.num != last {
			inOrder = inOrder && f.num > last
			last, s = f.num, nil
			if f.value != nil {
				s = l.field(f.num)
			}
		}
		end := at + size
		var inner Ignore
		var named bool
		if len(ignore) > 0 {
			inner, named = ignore[f.num]
		}
		switch {
		case named && inner == nil:
			replace(at, end)
		case s == nil || s.message == nil || f.value == nil:
		case f.typ != s.typ:
			// The number is known, but with this wire type it is an unknown field.
		case s.isMap:
			var entries [][]byte
			entries, end = w.entries(b, at, s, depth)
			replace(at, end)
			for _, entry := range entries {
				out = f.appendWith(out, entry)
			}
		default:
			value, changed := w.message(f.value, s.layout(), inner, depth+1)
			if named && len(value) == 0 && s.omittedIfEmptied() {
				replace(at, end) // it was there only to hold ignored fields
			} else if changed {
				replace(at, end)
				out = f.appendWith(out, value)
			}
		}
		at = end
	}

	changed := copied > 0
	if changed {
		b = append(out, b[copied:]...)
	}
	if !inOrder && w.err == nil && (depth == 0 || !w.keepNested) {
		w.sortedNested = w.sortedNested || depth > 0
		b, changed = w.sortFields(b), true
	}
	return b, changed
}

// entries returns the sorted entries of the map that starts at b[at], and
// where it ends.
func (w *walker) entries(b []byte, at int, s *fieldLayout, depth int) ([][]byte, int) {
	var entries [][]byte
	num, nested := s.fd.Number(), s.fd.MapValue().Message() != nil
	for at < len(b) && w.err == nil {
		f, size := w.next(b[at:])
		if f.num != num || f.typ != protowire.BytesType {
			break
		}
		if nested {
			f.value, _ = w.message(f.value, s.layout(), nil, depth+1)
		}
		entries = append(entries, f.value)
		at += size
	}
	slices.SortFunc(entries, bytes.Compare)
	return entries, at
}

// runs yields the bytes of each stretch of fields that have one number.
func (w *walker) runs(b []byte) iter.Seq2[protowire.Number, []byte] {
	return func(yield func(protowire.Number, []byte) bool) {
		var num protowire.Number
		from := 0
		for at := 0; w.err == nil && from < len(b); {
			var f field // of number 0 at the end
			var size int
			if at < len(b) {
				f, size = w.next(b[at:])
			}
			if f.num != num && at > from {
				if !yield(num, b[from:at]) {
					return
				}
				from = at
			}
			num, at = f.num, at+size
		}
	}
}

// sortFields keeps the order among fields of one number.
func (w *walker) sortFields(b []byte) []byte {
	type run struct {
		num      protowire.Number
		from, to int32
	}
	runs, at := make([]run, 0, 16), int32(0)
	for num, fields := range w.runs(b) {
		runs = append(runs, run{num, at, at + int32(len(fields))})
		at += int32(len(fields))
	}
	slices.SortFunc(runs, func(x, y run) int { return cmp.Or(cmp.Compare(x.num, y.num), cmp.Compare(x.from, y.from)) })
	out := make([]byte, 0, len(b))
	for _, r := range runs {
		out = append(out, b[r.from:r.to]...)
	}
	return out
}
