package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/redisstore"
)

// streamLength is the number of messages in each stream.
const streamLength = 4

// streams measures first calls of a server stream, through gRPC and on Redis.
func (b *bench) streams() {
	guarded := func(r *rig) grpc.StreamServerInterceptor {
		guard := must(idempotency.New(must(redisstore.New(background, r.client(b.redis().Addr))), idempotency.SharedScope,
			idempotency.ForMethod(testpb.Bank_Watch_FullMethodName)))
		r.keep(guard)
		return guard.StreamServerInterceptor()
	}
	for _, size := range []int{200, 16 << 10} {
		for _, callers := range []int{1, usualCallers} {
			for _, rival := range []struct {
				name string
				make func(*rig) grpc.StreamServerInterceptor
			}{
				{"bare gRPC", func(*rig) grpc.StreamServerInterceptor { return nil }},
				{"textbook", func(r *rig) grpc.StreamServerInterceptor {
					return redisTextbook(r.client(b.redis().Addr)).interceptStream
				}},
			} {
				name := fmt.Sprintf("%d messages of %d bytes, %d at once, beside %s", streamLength, size, callers, rival.name)
				b.row(name, "calls/s", func(s side) float64 {
					r := b.onRedis(s)
					defer r.close()
					if s == library {
						return b.streamRate(r, guarded(r), callers, size)
					}
					return b.streamRate(r, rival.make(r), callers, size)
				})
			}
		}
	}
}

// feed is a service whose stream has different messages, so that it does not compress.
type feed struct {
	service
	messages []*testpb.Response
}

func newFeed(size int) *feed {
	s := &feed{service: service{response: binaryResponse(size)}}
	n := len(s.response.Payload)
	for payload := range slices.Chunk(noise(streamLength*n), n) {
		s.messages = append(s.messages, &testpb.Response{Payload: payload})
	}
	return s
}

func (s *feed) Watch(_ *testpb.Request, out grpc.ServerStreamingServer[testpb.Response]) error {
	s.runs.Add(1)
	for _, m := range s.messages {
		if err := out.Send(m); err != nil {
			return err
		}
	}
	return nil
}

func (b *bench) streamRate(r *rig, intercept grpc.StreamServerInterceptor, callers, size int) float64 {
	s := newFeed(size)
	client, made := r.serve(s, grpc.StreamInterceptor(intercept)), make([]int, callers)
	call := func(ctx context.Context, who, _ int) error {
		made[who]++
		in, err := client.Watch(metadata.AppendToOutgoingContext(ctx, idempotency.KeyHeader, keyOf(made[who]*callers+who)), usualRequest)
		for n := 0; err == nil; n++ {
			var m *testpb.Response
			if m, err = in.Recv(); err == nil {
				err = s.verify(m)
			} else if errors.Is(err, io.EOF) && n == streamLength {
				return nil
			}
		}
		return err
	}
	warmUp := r.drive(callers, during(b.span/4), call)
	res := r.drive(callers, during(b.span), call)
	expect("runs of the handler", int(s.runs.Load()), warmUp.calls+res.calls)
	return float64(res.calls) / res.elapsed.Seconds()
}

// interceptStream is the textbook design for a stream: it sends each message as it
// comes, and saves them all at the end, as the payload of one response.
func (t textbook) interceptStream(srv any, ss grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	s := &teeStream{ServerStream: ss, req: new(testpb.Request)}
	if err := ss.RecvMsg(s.req); err != nil {
		return err
	}
	_, err := t.intercept(ss.Context(), s.req, &grpc.UnaryServerInfo{FullMethod: info.FullMethod}, func(context.Context, any) (any, error) {
		err := handler(srv, s)
		return &testpb.Response{Payload: s.sent}, err
	})
	return err
}

// teeStream keeps what is sent, and has read its request already.
type teeStream struct {
	grpc.ServerStream
	req  *testpb.Request
	sent []byte
}

func (s *teeStream) RecvMsg(m any) error { proto.Merge(m.(proto.Message), s.req); return nil }

func (s *teeStream) SendMsg(m any) (err error) {
	s.sent = protowire.AppendVarint(s.sent, uint64(proto.Size(m.(proto.Message))))
	if s.sent, err = (proto.MarshalOptions{UseCachedSize: true}).MarshalAppend(s.sent, m.(proto.Message)); err != nil {
		return err
	}
	return s.ServerStream.SendMsg(m)
}
