package fingerprint

import (
	"crypto/sha256"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// Digest is the first half of a SHA-256.
type Digest [16]byte

// Sum is a fingerprint. The zero Sum means "no fingerprint", and matches any Sum.
//
// A build that lacks a nested message's type has to hash its bytes as they
// came. Most encoders write fields in order of number, but Go's writes oneofs
// last, so a build that has the type offers a digest for either order.
type Sum struct {
	// Sorted has every known message's fields in order of number.
	Sorted Digest
	// GoOrder has those of nested messages in the order that Go writes them.
	GoOrder Digest

	// The arguments of [Of]. To keep a Sum after its call, copy only the digests,
	// so that the request can be freed.
	request proto.Message
	ignore  *Ignore // a pointer, to keep Sum comparable; nil if empty
}

// Matches reports whether the two messages mean the same to this build.
//
// If the digests differ and s came from [Of], it reads that request again, to
// allow for zeros that another build saw differently. The request must not change
// during the call. If it has changed since [Of], only the digests are compared.
func (s Sum) Matches(stored Sum) bool {
	return s.Sorted == stored.Sorted || s.Sorted == stored.GoOrder || s.GoOrder == stored.Sorted || s.GoOrder == stored.GoOrder ||
		s == Sum{} || stored == Sum{} || s.differsOnlyInZeros(stored)
}

// Of returns the fingerprint of m without the ignored fields. It returns
// [ErrTooDeep] for a message that is nested beyond the limit.
func Of(m proto.Message, ignore Ignore) (Sum, error) {
	msg := m.ProtoReflect()
	wire, err := marshal(msg)
	if err != nil {
		return Sum{}, err
	}

	var w walker
	l, _ := layoutOf(msg.Descriptor())
	sorted := w.digest(wire, l, ignore)
	sum := Sum{Sorted: sorted, GoOrder: sorted, request: m}
	if len(ignore) > 0 {
		sum.ignore = new(ignore)
	}
	if w.sortedNested && w.err == nil {
		w.keepNested = true
		sum.GoOrder = w.digest(wire, l, ignore)
	}
	return sum, w.err
}

func (w *walker) digest(wire []byte, l *layout, ignore Ignore) Digest {
	canonical, _ := w.message(wire, l, ignore, 0)
	return hash(canonical)
}

func hash(canonical []byte) Digest {
	full := sha256.Sum256(canonical)
	return Digest(full[:len(Digest{})])
}

func marshal(m protoreflect.Message) ([]byte, error) {
	// Generated messages always write their fields in the same order, and are
	// much faster when they need not sort maps. Dynamic ones must be told.
	return proto.MarshalOptions{AllowPartial: true, Deterministic: m.ProtoMethods() == nil}.Marshal(m.Interface())
}
