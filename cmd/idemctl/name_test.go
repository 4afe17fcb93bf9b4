package main

import (
	"context"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

func TestRecordsUnderAnOldName(t *testing.T) {
	const old = "/old.Bank/Pay"
	s, set, rename := onRedis(t), descriptorSet(t), idempotency.ForMethod(charge, idempotency.WithName(old))
	s.abandon(agora("k"), rename)
	contains(t, s.run(exitOK, "unknown").stdout, old)
	resolve := []string{"resolve", "agora", old, "k", "-d", set, "--response", `{"receipt": "found"}`, "--yes"}
	contains(t, s.run(exitUsage, resolve...).stderr, "--response-of")
	s.run(exitOK, append(resolve, "--response-of", charge)...)
	contains(t, s.retry(agora("k"), rename), "found")
	contains(t, s.run(exitOK, "show", "agora", old, "k", "-d", set, "--response-of", charge).stdout, `response {"receipt":"found"}`)
}

func TestShowAStream(t *testing.T) {
	const watch = testpb.Bank_Watch_FullMethodName
	s := onRedis(t)
	guard, err := idempotency.New(s.store, idempotency.SharedScope, idempotency.WithSaveBeforeReply(),
		idempotency.ForMethod(watch, idempotency.WithKeyField("request_id")))
	check(t, err)
	check(t, guard.StreamServerInterceptor()(nil, fakeStream{t: t}, &grpc.StreamServerInfo{FullMethod: watch, IsServerStream: true},
		func(_ any, out grpc.ServerStream) error {
			check(t, out.SendMsg(&testpb.Response{Receipt: "a"}))
			return out.SendMsg(&testpb.Response{Receipt: "b"})
		}))
	contains(t, s.run(exitOK, "show", "shared", watch, "k", "-d", descriptorSet(t)).stdout, `response {"receipt":"a"} response {"receipt":"b"} code OK`)
}

// fakeStream is a caller whose request has the key "k".
type fakeStream struct {
	grpc.ServerStream
	t *testing.T
}

func (s fakeStream) Context() context.Context  { return s.t.Context() }
func (fakeStream) SetHeader(metadata.MD) error { return nil }
func (fakeStream) SendMsg(any) error           { return nil }
func (fakeStream) RecvMsg(m any) error         { m.(*testpb.Request).RequestId = "k"; return nil }
