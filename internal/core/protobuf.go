package core

import (
	"context"
	"errors"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/idempotency/idempotency/internal/fingerprint"
	"github.com/idempotency/idempotency/internal/policy"
)

// Protobuf is the part of a [Transport] that is the same for every method whose request
// and response are protobuf messages.
type Protobuf struct {
	Policy *policy.Policy
	Req    any
	// Server is the service's implementation, if known. Its methods name the Go types of
	// legacy messages, which are in no registry.
	Server any
}

// Fingerprint implements [Transport].
func (p *Protobuf) Fingerprint() (fingerprint.Sum, error) {
	m, ok := policy.AsMessage(p.Req)
	if !ok {
		return fingerprint.Sum{}, status.Errorf(codes.Internal, "idempotency: only methods with protobuf messages can be guarded, and the request is a %T", p.Req)
	}
	if p.Policy.NoFingerprint {
		return fingerprint.Sum{}, nil
	}
	sum, err := fingerprint.Of(m, p.Policy.Ignore)
	if err != nil {
		return fingerprint.Sum{}, FingerprintError(err)
	}
	return sum, nil
}

// FingerprintError is what the caller gets for a request that cannot be hashed.
func FingerprintError(cause error) error {
	return status.Errorf(codes.InvalidArgument, "idempotency: the request cannot be fingerprinted: %v", cause)
}

// Request implements [Transport].
func (p *Protobuf) Request(ctx context.Context, use func(context.Context, any)) error {
	use(ctx, p.Req)
	return nil
}

func (p *Protobuf) message() any { return p.Req }

// sameRequest reports whether inner has the very message that outer has, or is a stream that
// has yet to read it.
func sameRequest(outer, inner Transport) bool {
	type protobuf interface{ message() any }
	a, _ := outer.(protobuf)
	b, _ := inner.(protobuf)
	return a != nil && b != nil && (b.message() == nil || a.message() == b.message())
}

// Body returns the body for a handler's response, which may be nil.
func (p *Protobuf) Body(resp any) Body {
	m, ok := policy.AsMessage(resp)
	switch {
	case resp == nil:
		return Body{}
	case !ok:
		return Body{Unstorable: fmt.Errorf("the response is a %T, not a protobuf message", resp)}
	default:
		return Body{Type: string(p.Policy.StoredName(m)), Message: m}
	}
}

// Encode implements [Transport], except that it has no headers or trailers to add.
func (p *Protobuf) Encode(result any) (Answer, error) {
	if err := p.Policy.CheckResponse(p.Server, result); err != nil {
		return Answer{}, err
	}
	return Answer{Body: p.Body(result)}, nil
}

// Decode implements [Transport].
func (p *Protobuf) Decode(a *Answer) error {
	if a.Stream {
		return ErrStream
	}
	if a.Status != nil {
		return nil
	}
	a.Message = p.Policy.NewResponse(p.Server, p.Req, protoreflect.FullName(a.Type))
	return Unmarshal(a.Bytes, a.Message)
}

// ErrStream is the error of a [Transport.Decode] that needs a single response.
var ErrStream = errors.New("the answer is a stream")

// Unmarshal reads a stored message into an empty one.
func Unmarshal(b []byte, m proto.Message) error {
	return proto.UnmarshalOptions{Merge: true, AllowPartial: true}.Unmarshal(b, m)
}
