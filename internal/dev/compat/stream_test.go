package compat_test

import (
	"context"
	"net"
	"testing"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/redisstore"
)

// The first release guards no stream, so it meets a stream's record only under the
// name of a unary method. Refund is the one that it may rerun.
func TestFirstReleaseDoesNotRunAStreamsKeyAgain(t *testing.T) {
	const export = "/later.Bank/Export"
	old := buildRelease(t, firstRelease)
	addr := servertest.Redis(t).Addr
	rdb := redis.NewClient(&redis.Options{Addr: addr})
	defer rdb.Close()
	st, err := redisstore.New(t.Context(), rdb, redisstore.WithPrefix("p"))
	check(t, err)
	guard, err := idempotency.New(st, idempotency.SharedScope, idempotency.WithSaveBeforeReply(),
		idempotency.ForMethod(export, idempotency.WithName(testpb.Bank_Refund_FullMethodName)))
	check(t, err)

	desc := grpc.StreamDesc{StreamName: "Export", ServerStreams: true, Handler: func(_ any, out grpc.ServerStream) error {
		return out.SendMsg(&testpb.Response{Receipt: "row"})
	}}
	srv := grpc.NewServer(grpc.StreamInterceptor(guard.StreamServerInterceptor()))
	srv.RegisterService(&grpc.ServiceDesc{ServiceName: "later.Bank", HandlerType: (*any)(nil), Streams: []grpc.StreamDesc{desc}}, exporter{})
	lis, err := new(net.ListenConfig).Listen(context.Background(), "tcp", "127.0.0.1:0")
	check(t, err)
	go func() { _ = srv.Serve(lis) }()
	defer srv.Stop()
	conn, err := grpc.NewClient(lis.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	check(t, err)
	defer conn.Close()
	req := &testpb.Request{Amount: 1}
	// To a client, a stream of one message is a unary call.
	check(t, conn.Invoke(idempotency.ContextWithKey(t.Context(), "k"), export, req, new(testpb.Response)))

	f := newFleet(t, "-store", "redisstore", "-redis", addr, "-prefix", "p")
	got := f.start(old).send(call{via: unary, rerun: true, key: "k", ending: "response", req: req})
	if got.reason != idempotency.ReasonResultLost || len(f.effects()) > 0 {
		t.Errorf("got %v with the effects %v, want RESULT_LOST and none", got, f.effects())
	}
}

// exporter tells the guard the type of Export's request.
type exporter struct{}

func (exporter) Export(*testpb.Request, grpc.ServerStream) error { return nil }
