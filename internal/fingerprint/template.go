package fingerprint

import (
	"cmp"
	"encoding/binary"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// maxPaths bounds the paths into a recursive type.
const maxPaths = 256

// template is a request in canonical form, parsed once so that it is cheap to
// encode many times with different zeros.
type template struct {
	root  []chunk
	paths []*path // the request's own is first
	// fixed is the path of the messages whose zeros are left as they are. It is not in paths.
	fixed *path

	walker  walker
	buf     []byte
	maxSize int // no zeros are added to an encoding that has reached it
}

// path stands for all the messages of one type at one field path, such as the
// items of a list. An encoding treats them alike.
type path struct {
	layout   *layout
	children map[pathKey]*path

	messages int
	present  map[protowire.Number]int // in how many of the messages
	unknown  []protowire.Number       // fields that this build lacks, each time that one is a zero

	chosen []zero // for the current encoding, in order of number
}

// pathKey has the type's name because the Anys at one path may hold different types.
type pathKey struct {
	num  protowire.Number
	name protoreflect.FullName
}

// chunk is a part of a message: either one nested message, or all the fields of one number.
type chunk struct {
	num protowire.Number
	raw []byte // with its tags; nil for a nested message

	// These describe a nested message.
	path        *path
	chunks      []chunk
	group       bool
	omitIfEmpty bool
}

func newTemplate(m protoreflect.Message, ignore Ignore) (*template, error) {
	wire, err := marshal(m)
	if err != nil {
		return nil, err
	}
	t := &template{fixed: newPath(nil), buf: make([]byte, 0, len(wire)+len(wire)/8+64), maxSize: searchBytes + 2*len(wire)}
	l, _ := layoutOf(m.Descriptor())
	// Ignored fields are left for parse to remove. The walker would also remove a
	// message that held nothing else, and a zero may have to go in there.
	canonical, _ := t.walker.message(wire, l, nil, 0)
	t.paths = []*path{newPath(l)}
	t.root = t.parse(canonical, l, ignore, t.paths[0])
	return t, t.walker.err
}

func newPath(l *layout) *path {
	return &path{layout: l, children: map[pathKey]*path{}, present: map[protowire.Number]int{}}
}

// child returns the path of the messages of type l in a field of parent's.
func (t *template) child(parent *path, num protowire.Number, l *layout) *path {
	key := pathKey{num, l.md.FullName()}
	if p := parent.children[key]; p != nil {
		return p
	}
	if len(t.paths) == maxPaths {
		return t.fixed
	}
	p := newPath(l)
	parent.children[key] = p
	t.paths = append(t.paths, p)
	return p
}

// parse splits a canonical message into chunks, and counts its fields in p.
func (t *template) parse(b []byte, l *layout, ignore Ignore, p *path) (chunks []chunk) {
	if l.isAny {
		return t.parseAny(b, p)
	}
	p.messages++
	for num, run := range t.walker.runs(b) {
		inner, named := ignore[num]
		if named && inner == nil {
			continue
		}
		p.present[num]++
		s := l.field(num)
		if s == nil && isLoneZero(run) {
			p.unknown = append(p.unknown, num)
		}
		if s == nil || s.message == nil || s.isMap && s.fd.MapValue().Message() == nil {
			chunks = append(chunks, chunk{num: num, raw: run})
			continue
		}
		child := t.child(p, num, s.layout())
		for len(run) > 0 {
			f, size := t.walker.next(run)
			c := chunk{num: num, raw: run[:size]}
			if f.typ == s.typ {
				c = chunk{
					num: num, path: child, chunks: t.parse(f.value, s.layout(), inner, child),
					group: f.typ == protowire.StartGroupType, omitIfEmpty: named && s.omittedIfEmptied(),
				}
			}
			chunks, run = append(chunks, c), run[size:]
		}
	}
	return chunks
}

// parseAny leaves a payload whole unless this build can parse it. Without its
// type, nothing says that a zero has no meaning.
func (t *template) parseAny(b []byte, p *path) []chunk {
	url, payload, others := t.walker.splitAny(b)
	held := t.walker.held(url)
	if _, ok := t.walker.normalize(payload, held, 0); !ok || held.layout == nil {
		return []chunk{{raw: b}}
	}
	child := t.child(p, anyPayloadField, held.layout)
	return []chunk{
		{raw: b[:1+protowire.SizeBytes(len(url))]}, // a canonical Any starts with its URL
		{num: anyPayloadField, path: child, chunks: t.parse(payload, held.layout, nil, child), omitIfEmpty: true},
		{raw: others},
	}
}

// encode returns the request with these zeros added or dropped. The result is
// valid until the next call.
func (t *template) encode(zeros []zero) []byte {
	for _, z := range zeros {
		at, _ := slices.BinarySearchFunc(z.path.chosen, z, func(a, b zero) int { return cmp.Compare(a.num, b.num) })
		z.path.chosen = slices.Insert(z.path.chosen, at, z)
	}
	t.buf = t.appendFields(t.buf[:0], t.root, t.paths[0].chosen)
	for _, z := range zeros {
		z.path.chosen = z.path.chosen[:0]
	}
	return t.buf
}

// appendFields merges a message's chunks with its zeros. Both are in order of number.
func (t *template) appendFields(b []byte, chunks []chunk, zeros []zero) []byte {
	if len(b) >= t.maxSize {
		zeros = nil
	}
	for i := range chunks {
		c := &chunks[i]
		for len(zeros) > 0 && zeros[0].num < c.num {
			b, zeros = append(b, zeros[0].encoded...), zeros[1:]
		}
		drop := false
		if len(zeros) > 0 && zeros[0].num == c.num {
			drop, zeros = zeros[0].encoded == nil && isLoneZero(c.raw), zeros[1:]
		}
		if c.path != nil {
			b = t.appendMessage(b, c)
		} else if !drop {
			b = append(b, c.raw...)
		}
	}
	for i := range zeros {
		b = append(b, zeros[i].encoded...)
	}
	return b
}

// appendMessage appends a nested message with its tag.
func (t *template) appendMessage(b []byte, c *chunk) []byte {
	typ := protowire.BytesType
	if c.group {
		typ = protowire.StartGroupType
	}
	tagAt := len(b)
	b = binary.AppendUvarint(b, protowire.EncodeTag(c.num, typ))
	if !c.group {
		b = append(b, 0) // room for the length, which usually fits one byte
	}
	bodyAt := len(b)
	b = t.appendFields(b, c.chunks, c.path.chosen)
	size := len(b) - bodyAt
	switch {
	case size == 0 && c.omitIfEmpty:
		return b[:tagAt]
	case c.group:
		return protowire.AppendTag(b, c.num, protowire.EndGroupType)
	case size < 0x80:
		b[bodyAt-1] = byte(size)
		return b
	default:
		var length [binary.MaxVarintLen64]byte
		return slices.Replace(b, bodyAt-1, bodyAt, binary.AppendUvarint(length[:0], uint64(size))...)
	}
}
