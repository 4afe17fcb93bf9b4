package idempotency

import (
	"context"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/core"
)

const (
	// KeyHeader is the request metadata that carries the key, unless
	// [WithKeyHeader] names another.
	KeyHeader = "idempotency-key"
	// ReplayedHeader is the response header that is "true" on a replay.
	ReplayedHeader = "idempotent-replayed"
)

// sendMetadata gives the caller of ctx, who may have left, a reply's headers and trailers.
func sendMetadata(ctx context.Context, reply *core.Reply) {
	header, trailer := reply.Metadata()
	_ = grpc.SetHeader(ctx, header)
	_ = grpc.SetTrailer(ctx, trailer)
}

// recorder is the stream that a handler sees. It holds headers and trailers
// back until it is known that they belong to the answer, and takes them even
// after the caller has left.
type recorder struct {
	method string
	caller context.Context // which has the real stream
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

// answer returns body with the headers and trailers so far. Setting more makes new maps,
// so these never change.
func (r *recorder) answer(body core.Body) core.Answer {
	r.mu.Lock()
	defer r.mu.Unlock()
	return core.Answer{Header: r.header, Trailer: r.trailer, Body: body}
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
	if r, ok := grpc.ServerTransportStreamFromContext(ctx).(*recorder); ok {
		return callerContext(r.caller)
	}
	return ctx
}
