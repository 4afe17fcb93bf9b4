package idempotency

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency/internal/core"
	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/relay"
	"github.com/idempotency/idempotency/internal/wire"
)

// StreamServerInterceptor returns the interceptor for streams. It guards a
// server-streaming method that has a policy of its own, from [ForMethod] or its
// .proto file. The handler runs once, and its Send does not fail when the caller
// leaves. A retry gets every message from the first, and then the same status.
// [WithMaxAnswerSize] limits the messages' total. [Complete] works only inside a [Step].
//
// Any other stream that carries a key is refused with [ReasonKeyInvalid], so that
// it does not look guarded. Reflection, health checks and other methods that are
// off are let through.
func (g *Guard) StreamServerInterceptor() grpc.StreamServerInterceptor {
	return func(srv any, ss grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		p := g.core.Policies.ForStream(info.FullMethod, srv)
		if p.Observes() {
			s := &guardedStream{grpcCall: newGRPCCall(ss.Context(), p, info.FullMethod, srv, nil)}
			return g.core.ObserveStream(core.Call{Method: info.FullMethod, Policy: p, Transport: s}, &s.Protobuf, srv, ss, info, handler)
		}
		if p.Named && !p.Off && info.IsServerStream && !info.IsClientStream {
			return g.guardStream(p, srv, ss, info.FullMethod, handler)
		}
		ctx := ss.Context()
		if reply, refused := g.core.RefuseStream(ctx, info.FullMethod, p, wire.Metadata(ctx)); refused {
			sendMetadata(ctx, &reply)
			return reply.Err()
		}
		return handler(srv, unguardedStream{ss, g.core.Unguarded(ctx)})
	}
}

// minPatience keeps a short grace period from cutting off a caller that is reading.
const minPatience = 10 * time.Second

func (g *Guard) guardStream(p *policy.Policy, srv any, ss grpc.ServerStream, method string, handler grpc.StreamHandler) error {
	ctx := ss.Context()
	headers := wire.Metadata(ctx)
	// The handler would read the request itself, but its key and fingerprint come first.
	var req any
	if p.Err == nil && (p.KeyField != 0 || p.KeyFunc != nil || len(g.core.SentKeys(headers)) > 0) {
		req = p.NewRequest()
		if err := ss.RecvMsg(req); err != nil {
			return err
		}
		ss = &receivedStream{ServerStream: ss, req: req}
	}

	s := &guardedStream{ServerStream: ss, grpcCall: newGRPCCall(ctx, p, method, srv, req), handler: handler}
	s.recorder.sendHeader = ss.SendHeader
	s.relay = relay.Relay{Deliver: s.deliver, Limit: p.MaxAnswer, Patience: max(p.Grace, minPatience)}
	defer s.relay.Drain() //nolint:errcheck // After a panic too, nothing may be sent once this has returned.
	reply, guarded := g.core.Serve(ctx, core.Call{Method: method, Policy: p, Transport: s}, headers)
	if !guarded {
		return handler(srv, unguardedStream{ss, g.core.Unguarded(ctx)})
	}
	return s.respond(&reply)
}

type unguardedStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s unguardedStream) Context() context.Context { return s.ctx }

// receivedStream is a stream whose one request has been read already.
type receivedStream struct {
	grpc.ServerStream
	req any // nil once the handler has it
}

func (s *receivedStream) RecvMsg(into any) error {
	from, unread := policy.AsMessage(s.req)
	to, ok := policy.AsMessage(into)
	s.req = nil
	if !unread {
		return io.EOF
	}
	if !ok {
		return status.Errorf(codes.Internal, "idempotency: the request cannot be read into a %T", into)
	}
	proto.Reset(to)
	if to.ProtoReflect().Descriptor() == from.ProtoReflect().Descriptor() {
		proto.Merge(to, from)
		return nil
	}
	b, err := proto.Marshal(from)
	if err != nil {
		return err
	}
	return proto.Unmarshal(b, to)
}

// guardedStream is the [core.Transport] of a server stream, and the stream that its
// handler sees. The one that it embeds is the caller's.
type guardedStream struct {
	grpc.ServerStream
	grpcCall
	handler grpc.StreamHandler
	relay   relay.Relay

	ctx    context.Context // the handler's, once it runs
	first  atomic.Pointer[proto.Message]
	failed atomic.Pointer[error] // a message could not be taken

	stored [][]byte // the messages of a replay
}

func (s *guardedStream) Context() context.Context        { return s.ctx }
func (s *guardedStream) SetHeader(md metadata.MD) error  { return s.recorder.SetHeader(md) }
func (s *guardedStream) SendHeader(md metadata.MD) error { return s.recorder.SendHeader(md) }
func (s *guardedStream) SetTrailer(md metadata.MD)       { _ = s.recorder.SetTrailer(md) }

func (s *guardedStream) SendMsg(v any) error {
	if err := s.add(v); err != nil {
		err = status.Errorf(codes.Internal, "idempotency: the message cannot be sent: %v", err)
		s.failed.CompareAndSwap(nil, &err)
		return err
	}
	return nil
}

func (s *guardedStream) add(v any) error {
	m, ok := policy.AsMessage(v)
	if !ok {
		return fmt.Errorf("it is a %T, not a protobuf message", v)
	}
	if first := s.first.Load(); first == nil {
		s.first.Store(new(m.ProtoReflect().New().Interface()))
		if header, due := s.recorder.closeHeader(); due {
			_ = s.ServerStream.SetHeader(header) // the caller may have left
		}
	} else if got, want := proto.MessageName(m), proto.MessageName(*first); got != want {
		return fmt.Errorf("it is a %s, and the first was a %s", got, want)
	}
	return s.relay.Add(s.ctx, m)
}

// deliver sends the first caller a copy of a message, which the handler may have reused.
func (s *guardedStream) deliver(b []byte) error {
	m := (*s.first.Load()).ProtoReflect().New().Interface()
	if err := proto.Unmarshal(b, m); err != nil {
		return err
	}
	return s.ServerStream.SendMsg(policy.AsGoValue(m))
}

func (s *guardedStream) Run(ctx context.Context) (core.Answer, error) {
	s.ctx = grpc.NewContextWithServerTransportStream(ctx, &s.recorder)
	err := s.handler(s.Server, s)
	log, size := s.relay.Seal()
	if failed := s.failed.Load(); err == nil && failed != nil {
		err = *failed
	}
	body := core.Body{Stream: true, Bytes: log}
	if size > s.relay.Limit {
		body.Unstorable = fmt.Errorf("the stream has %d bytes, over the limit of %d", size, s.relay.Limit)
	}
	// Handlers often return nil when their context ends. What they have sent by then
	// must not be replayed as if it were everything.
	return s.recorder.answer(body), cmp.Or(err, ctx.Err())
}

// Encode takes a reconciler's result. Once the handler runs, only Complete calls it.
func (s *guardedStream) Encode(result any) (core.Answer, error) {
	if s.ctx != nil {
		return core.Answer{}, errors.New("a stream's answer is its messages, which cannot be committed; call Complete inside a Step")
	}
	return encodeStream(s.Policy, result)
}

// Decode fails unless every message can be read, so that a caller gets all or none.
func (s *guardedStream) Decode(a *core.Answer) (err error) {
	switch {
	case s.recorder.headerIsSent():
		err = wire.Status(engine.InProgress, "what this attempt sent is not the answer").Err()
	case a.Status != nil && !a.Stream:
	case a.Stream:
		s.stored, err = relay.Split(a.Bytes)
	case a.Type == core.JSONType:
		err = errors.New("the answer is JSON, not a stream")
	default: // from an operator who had no descriptor that says it is a stream
		s.stored = [][]byte{a.Bytes}
	}
	for i := 0; i < len(s.stored) && err == nil; i++ {
		_, err = s.message(s.stored[i])
	}
	return err
}

func (s *guardedStream) message(b []byte) (any, error) {
	m := s.Policy.NewResponse(s.Server, s.Req, "")
	return policy.AsGoValue(m), core.Unmarshal(b, m)
}

// respond ends the caller's stream. The key has been dealt with by now, so a
// caller that does not read holds up nobody else.
func (s *guardedStream) respond(reply *core.Reply) error {
	lost := s.relay.Drain()
	sendMetadata(s.recorder.caller, reply)
	switch {
	case wire.ReasonOf(reply.Status) != "", !reply.Final:
		return reply.Err()
	case errors.Is(lost, relay.ErrStalled):
		return wire.Status(engine.ResultLost, lost.Error()).Err()
	case lost != nil:
		return lost
	}
	for _, b := range s.stored {
		m, _ := s.message(b) // as Decode did
		if err := s.ServerStream.SendMsg(m); err != nil {
			return err
		}
	}
	return reply.Err()
}
