package fingerprint

import (
	"bytes"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

const (
	anyPrefix = "type.googleapis.com/"

	anyURLField     = 1
	anyPayloadField = 2
	urlTag          = anyURLField<<3 | byte(protowire.BytesType)
)

// splitAny returns an Any's two values, and its unknown fields.
func (w *walker) splitAny(b []byte) (url, payload, others []byte) {
	for at := 0; at < len(b) && w.err == nil; {
		f, size := w.next(b[at:])
		switch {
		case f.num == anyURLField && f.typ == protowire.BytesType:
			url = f.value
		case f.num == anyPayloadField && f.typ == protowire.BytesType:
			payload = f.value
		default:
			others = append(others, b[at:at+size]...)
		}
		at += size
	}
	return url, payload, others
}

// repack is [walker.message] for an Any.
func (w *walker) repack(b []byte, depth int) ([]byte, bool) {
	url, packed, others := w.splitAny(b)
	held := w.held(url)
	payload := w.payload(packed, held, depth+anyDepth)
	// The size shows that each of the two fields is there once, in its shortest form.
	if held.usualURL && len(packed) > 0 && b[0] == urlTag && bytes.Equal(payload, packed) &&
		len(b) == 2+protowire.SizeBytes(len(url))+protowire.SizeBytes(len(packed)) {
		return b, false
	}

	if room := len(b) + len(anyPrefix); cap(w.scratch) < room {
		w.scratch = make([]byte, 0, room)
	}
	out := w.scratch[:0]
	if len(url) > 0 {
		out = protowire.AppendTag(out, anyURLField, protowire.BytesType)
		out = protowire.AppendVarint(out, uint64(len(anyPrefix)+len(held.name)))
		out = append(append(out, anyPrefix...), held.name...)
	}
	if len(payload) > 0 {
		out = protowire.AppendBytes(protowire.AppendTag(out, anyPayloadField, protowire.BytesType), payload)
	}
	out = append(out, others...)
	if bytes.Equal(out, b) {
		return b, false
	}
	w.scratch = nil
	return out, true
}

// heldType is what an Any's URL names. typ and layout are nil if this build lacks the type.
type heldType struct {
	url, name []byte
	usualURL  bool
	typ       protoreflect.MessageType
	layout    *layout
}

// held returns the type that url names. It remembers the last one, since the
// Anys of a list usually hold the same type.
func (w *walker) held(url []byte) heldType {
	if !bytes.Equal(url, w.lastHeld.url) {
		h := heldType{url: url, name: url[bytes.LastIndexByte(url, '/')+1:]}
		h.usualURL = string(url[:len(url)-len(h.name)]) == anyPrefix
		if mt, err := protoregistry.GlobalTypes.FindMessageByName(protoreflect.FullName(h.name)); err == nil {
			h.typ = mt
			h.layout, _ = layoutOf(mt.Descriptor())
		}
		w.lastHeld = h
	}
	return w.lastHeld
}

// payload returns the canonical form of an Any's payload. A malformed payload is
// returned unchanged and is no error, because the handler may never unpack it.
func (w *walker) payload(b []byte, held heldType, depth int) []byte {
	b, ok := w.normalize(b, held, depth)
	if !ok {
		return b
	}
	canonical, _ := w.message(b, held.layout, nil, depth)
	if held.layout == nil && w.err != nil && depth <= maxDepth {
		w.err = nil
		return b
	}
	return canonical
}

// normalize returns a payload as this build would marshal it, or unchanged if
// the build lacks its type. It returns b and false if b does not parse.
func (w *walker) normalize(b []byte, held heldType, depth int) ([]byte, bool) {
	if w.err != nil {
		return b, false
	}
	if held.layout == nil || held.layout.isNormal(b, depth) {
		return b, true
	}
	m := held.typ.New()
	if (proto.UnmarshalOptions{AllowPartial: true}).Unmarshal(b, m.Interface()) != nil {
		return b, false
	}
	b, w.err = marshal(m)
	return b, w.err == nil
}
