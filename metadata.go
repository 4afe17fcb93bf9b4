package idempotency

import (
	"context"
	"maps"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/client"
	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/wire"
)

const (
	// KeyHeader is the request metadata that carries the key, unless
	// [WithKeyHeader] names another.
	KeyHeader = "idempotency-key"
	// ReplayedHeader is the response header that is "true" on a replay.
	ReplayedHeader = "idempotent-replayed"
)

var replayedHeader = metadata.Pairs(ReplayedHeader, "true")

// selectMetadata returns the part of md that does, or does not, carry credentials.
func selectMetadata(md metadata.MD, credentials bool) metadata.MD {
	md = maps.Clone(md)
	maps.DeleteFunc(md, func(name string, _ []string) bool { return wire.IsCredential(name) != credentials })
	return md
}

// sentKeys returns the keys in a call's metadata. Under another name the usual
// one still counts, so that a client that was not told stays protected.
func (c *config) sentKeys(ctx context.Context) []string {
	values := metadata.ValueFromIncomingContext(ctx, c.keyHeader)
	if len(values) == 0 && c.keyHeader != KeyHeader {
		return metadata.ValueFromIncomingContext(ctx, KeyHeader)
	}
	return values
}

// withoutKey makes it safe for a handler to forward its metadata.
func withoutKey(ctx context.Context, keyHeader string) context.Context {
	return withoutOutgoingKey(wire.StripIncoming(ctx, keyHeader), keyHeader)
}

// withoutOutgoingKey allows for an outer interceptor that has done the forwarding already.
func withoutOutgoingKey(ctx context.Context, keyHeader string) context.Context {
	if md, ok := metadata.FromOutgoingContext(ctx); ok {
		ctx = client.WithoutKey(metadata.NewOutgoingContext(ctx, wire.Strip(md, keyHeader)))
	}
	return ctx
}

// keylessStream is a stream whose context has no key.
type keylessStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s keylessStream) Context() context.Context { return s.ctx }

// sendMetadata sets headers and trailers for a caller, who may have left.
func sendMetadata(stream grpc.ServerTransportStream, header, trailer metadata.MD) {
	if stream == nil {
		return
	}
	if len(header) > 0 {
		_ = stream.SetHeader(header)
	}
	if len(trailer) > 0 {
		_ = stream.SetTrailer(trailer)
	}
}

// recorder is the stream that a handler sees. It holds headers and trailers
// back until it is known that they belong to the answer, and takes them even
// after the caller has left.
type recorder struct {
	method string
	// sendHeader is set for a server stream, whose headers cannot be held back.
	sendHeader func(metadata.MD) error

	mu              sync.Mutex
	header, trailer metadata.MD
	headerSent      bool
}

func (r *recorder) Method() string { return r.method }

func (r *recorder) SetHeader(md metadata.MD) error { return r.addHeader(md, false) }

func (r *recorder) SendHeader(md metadata.MD) error { return r.addHeader(md, true) }

func (r *recorder) addHeader(md metadata.MD, last bool) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.headerSent {
		return status.Error(codes.Internal, "idempotency: headers cannot be set after SendHeader")
	}
	r.header, r.headerSent = metadata.Join(r.header, md), last
	if last && r.sendHeader != nil {
		_ = r.sendHeader(r.header) // the caller may have left
	}
	return nil
}

// closeHeader takes no more headers, and reports whether they are yet to be sent.
func (r *recorder) closeHeader() (header metadata.MD, due bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	due, r.headerSent = !r.headerSent, true
	return r.header, due
}

func (r *recorder) headerIsSent() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.headerSent
}

func (r *recorder) SetTrailer(md metadata.MD) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.trailer = metadata.Join(r.trailer, md)
	return nil
}

// recorded returns maps that are never changed afterwards. r may be nil.
func (r *recorder) recorded() (header, trailer metadata.MD) {
	if r == nil {
		return nil, nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.header, r.trailer
}

// SetSendCompressor is [grpc.SetSendCompressor] for handlers behind the guard,
// where gRPC's own cannot find the stream. The choice is not stored: a replay
// is compressed as gRPC does by default.
func SetSendCompressor(ctx context.Context, name string) error {
	return grpc.SetSendCompressor(callerContext(ctx), name)
}

// ClientSupportedCompressors is [grpc.ClientSupportedCompressors] for handlers
// behind the guard.
func ClientSupportedCompressors(ctx context.Context) ([]string, error) {
	return grpc.ClientSupportedCompressors(callerContext(ctx))
}

func callerContext(ctx context.Context) context.Context {
	for a := engine.AttemptFrom(ctx); a != nil; a = engine.AttemptFrom(ctx) {
		ctx = a.Work.(*call).ctx
	}
	return ctx
}
