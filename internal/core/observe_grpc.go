package core

import (
	"cmp"
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency/internal/wire"
)

// ObserveUnary runs a unary gRPC call under an [Observation].
func (g *Guard) ObserveUnary(ctx context.Context, in Call, req any, handler grpc.UnaryHandler) (resp any, err error) {
	o, headers := g.Observe(ctx, in), wire.Metadata(ctx)
	o.Identify(headers)
	o.Run(ctx, func(ctx context.Context) error {
		resp, err = handler(ctx, req)
		return err
	})
	if o.MarksError(err, headers) {
		_ = grpc.SetTrailer(ctx, metadata.Pairs(wire.ObservedTrailer, "true")) // the caller may have left
	}
	return resp, err
}

// ObserveStream runs a gRPC stream of any kind under an [Observation]. request is the part of
// the transport that gets the request, once the handler has read that.
func (g *Guard) ObserveStream(in Call, request *Protobuf, srv any, ss grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) (err error) {
	ctx, p := ss.Context(), in.Policy
	s := &observedStream{ServerStream: ss}
	if !p.Named || !info.IsServerStream || info.IsClientStream {
		s.ctx = g.ObserveUnguardedStream(ctx, info.FullMethod, p, wire.Metadata(ctx))
		return handler(srv, s)
	}
	o := g.Observe(ctx, in)
	s.received = func(req any) {
		request.Req = req
		o.Identify(wire.Metadata(ctx))
	}
	o.Run(ctx, func(ctx context.Context) error {
		s.ctx = ctx
		err = handler(srv, s)
		return cmp.Or(err, ctx.Err()) // A stream that was cut short is no answer.
	})
	return err
}

// observedStream shows the guard a stream's request before the handler can change it.
type observedStream struct {
	grpc.ServerStream
	ctx      context.Context
	received func(req any) // nil once it has been called, or if the guard needs no request
}

func (s *observedStream) Context() context.Context { return s.ctx }

func (s *observedStream) RecvMsg(into any) error {
	err := s.ServerStream.RecvMsg(into)
	if err == nil && s.received != nil {
		s.received(into)
		s.received = nil
	}
	return err
}
