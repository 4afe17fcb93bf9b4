package idempotency

import (
	"encoding/binary"
	"fmt"
	"maps"
	"slices"
	"time"

	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/idempotency/idempotency/internal/envelope"
	"github.com/idempotency/idempotency/internal/fingerprint"
	"github.com/idempotency/idempotency/store"
)

// The record format. Every later release must read it; testdata pins it.
// A number is a varint, and text is its length as a number and then its bytes.
// Package envelope wraps each body in a version, a checksum and, for answers,
// compression and encryption.
//
//	claim       fingerprint attempt started(Unix ms) lease(ms) ttl(ms) scope method key host
//	answer      fingerprint header trailer outcome
//	fingerprint 0 (none) | 1 digest(16) | 2 digest(16) digest(16)
//	header      count, then for each name in order: name, count, values
//	outcome     0 type-name response... | 1 code message count (type-URL value)... | 2 (lost)
//
// Fingerprint tags 1 and 2 are the first version of the hash; another version
// takes new tags. The type name is empty where the method's descriptor gives it.
const (
	sumNone = iota
	sumSingle
	sumDouble
)

const (
	outcomeResponse = iota
	outcomeStatus
	outcomeLost
)

// claimInfo is what a record holds until it has an answer.
type claimInfo struct {
	sum                      fingerprint.Sum
	attempt                  int
	started                  time.Time
	lease, ttl               time.Duration
	scope, method, key, host string
}

// answer is how a call ended: with a status, with a response, or lost.
type answer struct {
	sum             fingerprint.Sum
	header, trailer metadata.MD
	lost            bool
	status          *spb.Status
	typeName        protoreflect.FullName
	response        proto.Message // to be encoded; nil is an empty one
	payload         []byte        // the response, as decoded
}

func encodeClaim(id store.ID, c *claimInfo) []byte {
	b := envelope.New(envelope.Claim, 72+len(c.scope)+len(c.method)+len(c.key)+len(c.host))
	b = appendSum(b, c.sum)
	for _, n := range [...]int64{int64(c.attempt), c.started.UnixMilli(), c.lease.Milliseconds(), c.ttl.Milliseconds()} {
		b = binary.AppendUvarint(b, uint64(n))
	}
	for _, text := range [...]string{c.scope, c.method, c.key, c.host} {
		b = protowire.AppendString(b, text)
	}
	return envelope.Finish(id, b)
}

func decodeClaim(id store.ID, data []byte) (claimInfo, error) {
	body, err := envelope.Keys{}.Open(id, data, envelope.Claim, 0)
	if err != nil {
		return claimInfo{}, err
	}
	r := reader{rest: body}
	c := claimInfo{
		sum:     r.sum(),
		attempt: int(r.number()),
		started: time.UnixMilli(int64(r.number())),
		lease:   time.Duration(r.number()) * time.Millisecond,
		ttl:     time.Duration(r.number()) * time.Millisecond,
		scope:   string(r.text()),
		method:  string(r.text()),
		key:     string(r.text()),
		host:    string(r.text()),
	}
	return c, r.end()
}

// metadataAllowance is the room for headers and trailers beside a response
// that is just within the size limit.
const metadataAllowance = 64 << 10

// encodeAnswer fails if the answer is over limit or cannot be marshalled.
func encodeAnswer(keys envelope.Keys, id store.ID, a *answer, limit int) ([]byte, error) {
	size := proto.Size(a.response)
	if size > limit {
		return nil, fmt.Errorf("the response has %d bytes, over the limit of %d", size, limit)
	}
	b := envelope.New(envelope.Answer, 40+len(a.typeName)+size)
	b = appendMetadata(appendMetadata(appendSum(b, a.sum), a.header), a.trailer)
	switch {
	case a.lost:
		b = append(b, outcomeLost)
	case a.status != nil:
		b = binary.AppendUvarint(append(b, outcomeStatus), uint64(uint32(a.status.Code)))
		b = binary.AppendUvarint(protowire.AppendString(b, a.status.Message), uint64(len(a.status.Details)))
		for _, d := range a.status.Details {
			b = protowire.AppendBytes(protowire.AppendString(b, d.GetTypeUrl()), d.GetValue())
		}
	default:
		b = protowire.AppendString(append(b, outcomeResponse), string(a.typeName))
		var err error
		if b, err = (proto.MarshalOptions{UseCachedSize: true}).MarshalAppend(b, a.response); err != nil {
			return nil, fmt.Errorf("marshal the response: %w", err)
		}
	}
	if len(b) > limit+metadataAllowance {
		return nil, fmt.Errorf("the answer has %d bytes, over the limit of %d", len(b), limit)
	}
	return keys.Seal(id, b), nil
}

// decodeAnswer's result shares memory with data.
func decodeAnswer(keys envelope.Keys, id store.ID, data []byte, limit int) (answer, error) {
	body, err := keys.Open(id, data, envelope.Answer, limit+metadataAllowance)
	if err != nil {
		return answer{}, err
	}
	r := reader{rest: body}
	a := answer{sum: r.sum(), header: r.metadata(), trailer: r.metadata()}
	switch r.number() {
	case outcomeResponse:
		a.typeName = protoreflect.FullName(r.text())
		a.payload = r.take(uint64(len(r.rest)))
	case outcomeStatus:
		a.status = &spb.Status{Code: int32(r.number()), Message: string(r.text())}
		for n := r.number(); n > 0 && r.err == nil; n-- {
			a.status.Details = append(a.status.Details, &anypb.Any{TypeUrl: string(r.text()), Value: r.text()})
		}
		if a.status.Code == 0 {
			r.fail(envelope.ErrDamaged)
		}
	case outcomeLost:
		a.lost = true
	default:
		r.fail(envelope.ErrDamaged)
	}
	return a, r.end()
}

func appendSum(b []byte, s fingerprint.Sum) []byte {
	switch {
	case s == fingerprint.Sum{}:
		return append(b, sumNone)
	case s.Sorted == s.GoOrder:
		return append(append(b, sumSingle), s.Sorted[:]...)
	default:
		return append(append(append(b, sumDouble), s.Sorted[:]...), s.GoOrder[:]...)
	}
}

func appendMetadata(b []byte, md metadata.MD) []byte {
	b = binary.AppendUvarint(b, uint64(len(md)))
	if len(md) == 0 {
		return b
	}
	for _, name := range slices.Sorted(maps.Keys(md)) {
		b = binary.AppendUvarint(protowire.AppendString(b, name), uint64(len(md[name])))
		for _, value := range md[name] {
			b = protowire.AppendString(b, value)
		}
	}
	return b
}

// reader takes a body apart. After its first error it returns zero values.
// Nothing is allocated on the word of a length or a count.
type reader struct {
	rest []byte
	err  error
}

func (r *reader) fail(err error) {
	if r.err == nil {
		r.rest, r.err = nil, err
	}
}

func (r *reader) end() error {
	if len(r.rest) > 0 {
		r.fail(envelope.ErrDamaged)
	}
	return r.err
}

func (r *reader) number() uint64 {
	v, n := binary.Uvarint(r.rest)
	if n <= 0 {
		r.fail(envelope.ErrDamaged)
		return 0
	}
	r.rest = r.rest[n:]
	return v
}

func (r *reader) take(n uint64) []byte {
	if n > uint64(len(r.rest)) {
		r.fail(envelope.ErrDamaged)
		return nil
	}
	b := r.rest[:n:n]
	r.rest = r.rest[n:]
	return b
}

func (r *reader) text() []byte { return r.take(r.number()) }

func (r *reader) sum() (s fingerprint.Sum) {
	switch tag := r.number(); tag {
	case sumNone:
	case sumSingle, sumDouble:
		copy(s.Sorted[:], r.take(uint64(len(s.Sorted))))
		if s.GoOrder = s.Sorted; tag == sumDouble {
			copy(s.GoOrder[:], r.take(uint64(len(s.GoOrder))))
		}
	default:
		r.fail(fmt.Errorf("the record's fingerprint is of unknown kind %d", tag))
	}
	return s
}

func (r *reader) metadata() metadata.MD {
	names := r.number()
	if names == 0 {
		return nil
	}
	md := metadata.MD{}
	for ; names > 0 && r.err == nil; names-- {
		name := string(r.text())
		for n := r.number(); n > 0 && r.err == nil; n-- {
			md[name] = append(md[name], string(r.text()))
		}
	}
	return md
}
