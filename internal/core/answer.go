package core

import (
	"encoding/binary"
	"fmt"
	"maps"
	"slices"

	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/idempotency/idempotency/internal/envelope"
	"github.com/idempotency/idempotency/internal/wire"
)

// The bytes of an answer, which the engine keeps in a record. Every later release
// must read them; testdata pins them. A number is a varint, and text is its
// length as a number and then its bytes.
//
//	answer  header trailer [stream] outcome
//	header  count, then for each name in order: name, count, values
//	stream  3 messages, as one text that holds each as text
//	outcome 0 type-name response... | 1 code message count (type-URL value)...
//
// Outcome 2 is the engine's, for an answer that was not kept. The type name is
// empty where the method's descriptor gives it, and is [JSONType] for a result
// that is not a protobuf message. A stream that succeeded has an empty response.
const (
	outcomeResponse = iota
	outcomeStatus
	outcomeStream = 3
)

// JSONType is the type name of a body that is JSON.
const JSONType = "application/json"

// metadataAllowance is the room for headers and trailers beside a response
// that is just within the size limit.
const metadataAllowance = 64 << 10

// Answer is how a call ended: with a status, or else with a body. A stream may have both.
type Answer struct {
	Header, Trailer metadata.MD // not changed once they are in an Answer
	Status          *status.Status
	Body
}

// Body is a response, a function's result or a stream's messages.
type Body struct {
	Type  string
	Bytes []byte
	// Message may stand in for Bytes. It is marshalled straight into the record.
	Message proto.Message
	// Stream says that Bytes has any number of messages, each as text.
	Stream bool
	// Unstorable says why the body cannot be stored. The first caller still gets it.
	Unstorable error
}

// encoder is an [engine.Answer].
type encoder struct {
	header, trailer metadata.MD
	status          *spb.Status
	body            Body
	size            int
	err             error // why it cannot be stored
}

// newEncoder prepares to store a. It leaves credentials out unless the record is encrypted.
func newEncoder(a Answer, limit int, encrypted bool) *encoder {
	e := &encoder{header: a.Header, trailer: a.Trailer, status: a.Status.Proto(), body: a.Body, err: a.Unstorable}
	if !encrypted {
		e.header, e.trailer = withoutCredentials(e.header), withoutCredentials(e.trailer)
	}
	bodySize := len(a.Bytes) + proto.Size(a.Message)
	e.size = 16 + len(a.Type) + bodySize + proto.Size(e.status) + metadataSize(e.header) + metadataSize(e.trailer)
	switch {
	case e.err != nil:
		e.size = 0
	case bodySize > limit:
		e.size, e.err = 0, fmt.Errorf("the response has %d bytes, over the limit of %d", bodySize, limit)
	case e.size > limit+metadataAllowance:
		e.size, e.err = 0, fmt.Errorf("the answer has %d bytes, over the limit of %d", e.size, limit)
	}
	return e
}

// Size implements [engine.Answer].
func (e *encoder) Size() int { return e.size }

// AppendTo implements [engine.Answer].
func (e *encoder) AppendTo(b []byte) ([]byte, error) {
	if e.err != nil {
		return nil, e.err
	}
	b = appendMetadata(appendMetadata(b, e.header), e.trailer)
	response := e.body
	if e.body.Stream {
		b, response = envelope.AppendText(append(b, outcomeStream), e.body.Bytes), Body{}
	}
	if e.status != nil {
		b = binary.AppendUvarint(append(b, outcomeStatus), uint64(uint32(e.status.Code)))
		b = binary.AppendUvarint(envelope.AppendText(b, e.status.Message), uint64(len(e.status.Details)))
		for _, d := range e.status.Details {
			b = envelope.AppendText(envelope.AppendText(b, d.GetTypeUrl()), d.GetValue())
		}
		return b, nil
	}
	b = append(envelope.AppendText(append(b, outcomeResponse), response.Type), response.Bytes...)
	b, err := proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(b, response.Message)
	if err != nil {
		return nil, fmt.Errorf("marshal the response: %w", err)
	}
	return b, nil
}

// DecodeAnswer reads the bytes of an answer. The result shares memory with b.
func DecodeAnswer(b []byte) (Answer, error) {
	r := envelope.NewReader(b)
	a := Answer{Header: readMetadata(&r), Trailer: readMetadata(&r)}
	outcome := r.Number()
	if outcome == outcomeStream {
		a.Body, outcome = Body{Stream: true, Bytes: r.Text()}, r.Number()
	}
	switch outcome {
	case outcomeResponse:
		response := Body{Type: string(r.Text()), Bytes: r.Rest()}
		if !a.Stream {
			a.Body = response
		}
	case outcomeStatus:
		st := &spb.Status{Code: int32(r.Number()), Message: string(r.Text())}
		for n := r.Number(); n > 0 && r.OK(); n-- {
			st.Details = append(st.Details, &anypb.Any{TypeUrl: string(r.Text()), Value: r.Text()})
		}
		if st.Code == 0 {
			r.Fail(envelope.ErrDamaged)
		}
		a.Status = status.FromProto(st)
	default:
		r.Fail(envelope.ErrDamaged)
	}
	return a, r.End()
}

func metadataSize(md metadata.MD) (size int) {
	for name, values := range md {
		size += len(name) + 2
		for _, value := range values {
			size += len(value) + 2
		}
	}
	return size
}

func appendMetadata(b []byte, md metadata.MD) []byte {
	b = binary.AppendUvarint(b, uint64(len(md)))
	if len(md) == 0 {
		return b
	}
	for _, name := range slices.Sorted(maps.Keys(md)) {
		b = binary.AppendUvarint(envelope.AppendText(b, name), uint64(len(md[name])))
		for _, value := range md[name] {
			b = envelope.AppendText(b, value)
		}
	}
	return b
}

func readMetadata(r *envelope.Reader) metadata.MD {
	names := r.Number()
	if names == 0 {
		return nil
	}
	md := metadata.MD{}
	for ; names > 0 && r.OK(); names-- {
		name := string(r.Text())
		for n := r.Number(); n > 0 && r.OK(); n-- {
			md[name] = append(md[name], string(r.Text()))
		}
	}
	return md
}

func withoutCredentials(md metadata.MD) metadata.MD {
	for name := range md {
		if wire.IsCredential(name) {
			md = maps.Clone(md)
			maps.DeleteFunc(md, func(name string, _ []string) bool { return wire.IsCredential(name) })
			break
		}
	}
	return md
}

// withCredentialsOf returns md with the credentials that are in from.
func withCredentialsOf(md, from metadata.MD) metadata.MD {
	for name, values := range from {
		if wire.IsCredential(name) {
			md = metadata.Join(md, metadata.MD{name: values})
		}
	}
	return md
}
