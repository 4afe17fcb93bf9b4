package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

type handler func(context.Context, *testpb.Request) (*testpb.Response, error)

// bank is a service made of functions.
type bank struct {
	testpb.UnimplementedBankServer
	charge, refund handler
	watch          func(grpc.ServerStream) error
}

func (b bank) Charge(ctx context.Context, req *testpb.Request) (*testpb.Response, error) {
	return b.charge(ctx, req)
}

func (b bank) Refund(ctx context.Context, req *testpb.Request) (*testpb.Response, error) {
	return b.refund(ctx, req)
}

func (b bank) Watch(_ *testpb.Request, out grpc.ServerStreamingServer[testpb.Response]) error {
	return b.watch(out)
}

// answer returns a handler that counts an effect and does nothing else.
func (r *rig) answer(resp *testpb.Response) handler {
	return func(context.Context, *testpb.Request) (*testpb.Response, error) {
		r.effects.Add(1)
		return resp, nil
	}
}

func verify(got, want *testpb.Response) error {
	if got.Receipt != want.Receipt || len(got.Payload) != len(want.Payload) || len(got.Lines) != len(want.Lines) {
		return fmt.Errorf("a call got the wrong response, with receipt %q", got.Receipt)
	}
	return nil
}

// dial starts srv on loopback, and connects to it.
func (r *rig) dial(srv *grpc.Server, opts ...grpc.DialOption) *grpc.ClientConn {
	lis := must(net.Listen("tcp", "127.0.0.1:0"))
	go func() { _ = srv.Serve(lis) }() // a failure shows in the calls
	r.add(srv.Stop)
	conn := must(grpc.NewClient(lis.Addr().String(), append(opts, grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(8<<20)),
		grpc.WithTransportCredentials(insecure.NewCredentials()))...))
	r.add(func() { _ = conn.Close() })
	return conn
}

func (b bank) server(opts ...grpc.ServerOption) *grpc.Server {
	srv := grpc.NewServer(opts...)
	testpb.RegisterBankServer(srv, b)
	return srv
}

func (r *rig) serve(b bank, intercept grpc.UnaryServerInterceptor, opts ...grpc.DialOption) testpb.BankClient {
	return testpb.NewBankClient(r.dial(b.server(grpc.UnaryInterceptor(intercept)), opts...))
}

func (r *rig) interceptor(s side) grpc.UnaryServerInterceptor {
	switch s {
	case library:
		return r.guard().UnaryServerInterceptor()
	case baseline:
		return r.textbook().intercept
	default:
		return nil
	}
}

func withKey(ctx context.Context, key string) context.Context {
	return metadata.AppendToOutgoingContext(ctx, idempotency.KeyHeader, key)
}

func (l load) charge(ctx context.Context, client testpb.BankClient) error {
	resp, err := client.Charge(ctx, l.request)
	if err != nil {
		return err
	}
	return verify(resp, l.response)
}

// through serves h behind intercept, to a client that sends the caller's key.
func (l load) through(r *rig, intercept grpc.UnaryServerInterceptor, h handler) caller {
	client := r.serve(bank{charge: h}, intercept)
	return func(ctx context.Context, key string) error { return l.charge(withKey(ctx, key), client) }
}

// keyedBy is like through, for a client whose interceptors make the keys.
func (l load) keyedBy(r *rig, intercept grpc.UnaryServerInterceptor, h handler, chain ...grpc.UnaryClientInterceptor) caller {
	client := r.serve(bank{charge: h}, intercept, grpc.WithChainUnaryInterceptor(chain...))
	return func(ctx context.Context, _ string) error { return l.charge(ctx, client) }
}

func overGRPC(r *rig, l load, s side) caller {
	return l.through(r, r.interceptor(s), r.answer(l.response))
}

// overStream sends the response's payload in four messages.
func overStream(r *rig, l load, s side) caller {
	var messages []*testpb.Response
	for part := range slices.Chunk(l.response.Payload, len(l.response.Payload)/4+1) {
		messages = append(messages, &testpb.Response{Payload: part})
	}
	feed := bank{watch: func(out grpc.ServerStream) error {
		r.effects.Add(1)
		for _, m := range messages {
			if err := out.SendMsg(m); err != nil {
				return err
			}
		}
		return nil
	}}
	var intercept grpc.StreamServerInterceptor
	if s == library {
		intercept = r.guard(idempotency.ForMethod(testpb.Bank_Watch_FullMethodName)).StreamServerInterceptor()
	} else {
		intercept = r.textbook().interceptStream
	}
	client := testpb.NewBankClient(r.dial(feed.server(grpc.StreamInterceptor(intercept))))
	return func(ctx context.Context, key string) error {
		in, err := client.Watch(withKey(ctx, key), l.request)
		for n := 0; err == nil; n++ {
			var m *testpb.Response
			if m, err = in.Recv(); err == nil {
				err = verify(m, messages[n])
			} else if errors.Is(err, io.EOF) && n == len(messages) {
				return nil
			}
		}
		return err
	}
}

// interceptStream is the textbook design for a stream: it sends each message as it
// comes, and saves them all at the end.
func (t textbook) interceptStream(srv any, ss grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	ctx, req := ss.Context(), new(testpb.Request)
	if err := ss.RecvMsg(req); err != nil {
		return err
	}
	hash, err := hashRequest(req)
	if err != nil {
		return err
	}
	stored, replay, err := t.once(ctx, info.FullMethod+":"+sentKey(ctx), hash, func(value []byte) ([]byte, error) {
		tee := &teeStream{ss, req, value}
		err := handler(srv, tee)
		return tee.sent, err
	})
	for replay && len(stored) > 0 && err == nil {
		wire, n := protowire.ConsumeBytes(stored)
		m := new(testpb.Response)
		if err = proto.Unmarshal(wire, m); err == nil {
			stored, err = stored[n:], ss.SendMsg(m)
		}
	}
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
