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
	urlTag    = 1<<3 | byte(protowire.BytesType)
)

// repack is [walker.message] for an Any.
func (w *walker) repack(b []byte, p *place, depth int) ([]byte, bool) {
	var url, payload, others []byte
	for at := 0; at < len(b) && w.err == nil; {
		f, size := w.next(b[at:])
		switch {
		case f.num == 1 && f.typ == protowire.BytesType:
			url = f.value
		case f.num == 2 && f.typ == protowire.BytesType:
			payload = f.value
		default:
			others = append(others, b[at:at+size]...)
		}
		at += size
	}
	held := w.held(url)
	packed := payload
	payload = w.payload(packed, held, p, depth+anyDepth)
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
		out = protowire.AppendTag(out, 1, protowire.BytesType)
		out = protowire.AppendVarint(out, uint64(len(anyPrefix)+len(held.name)))
		out = append(append(out, anyPrefix...), held.name...)
	}
	if len(payload) > 0 {
		out = protowire.AppendBytes(protowire.AppendTag(out, 2, protowire.BytesType), payload)
	}
	if out = append(out, others...); bytes.Equal(out, b) {
		return b, false
	}
	w.scratch = nil
	return out, true
}

// heldType is what an Any's URL names. The last two are nil if this build lacks it.
type heldType struct {
	url, name []byte
	usualURL  bool
	typ       protoreflect.MessageType
	layout    *layout
}

// held remembers the last type, since the Anys of a list mostly have one.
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

// payload returns bytes that are no message at all as they are: the handler
// may not care what an Any holds.
func (w *walker) payload(b []byte, held heldType, p *place, depth int) []byte {
	if w.err != nil {
		return b
	}
	l := held.layout
	if l != nil && !l.isNormal(b, depth) {
		m := held.typ.New()
		if (proto.UnmarshalOptions{AllowPartial: true}).Unmarshal(b, m.Interface()) != nil {
			return b
		}
		if b, w.err = marshal(nil, m); w.err != nil {
			return nil
		}
	}
	canonical, _ := w.message(b, l, nil, p.enter(2, l), depth)
	if l == nil && w.err != nil && depth <= maxDepth {
		w.err = nil
		return b
	}
	return canonical
}
