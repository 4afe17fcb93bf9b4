package idemotel_test

import (
	"context"
	"net"
	"testing"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"go.opentelemetry.io/contrib/instrumentation/google.golang.org/grpc/otelgrpc"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/memstore"
)

// tracedBank fails a charge whose handler has no span.
type tracedBank struct{ testpb.UnimplementedBankServer }

func (tracedBank) Charge(ctx context.Context, req *testpb.Request) (*testpb.Response, error) {
	if !trace.SpanFromContext(ctx).IsRecording() {
		return nil, status.Error(codes.FailedPrecondition, "the handler has no span")
	}
	if req.Account == "panic" {
		panic("in the handler")
	}
	return receipt, nil
}

func TestOtelgrpcGivesEachCallOneSpan(t *testing.T) {
	spans := tracetest.NewSpanRecorder()
	provider := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))
	asInternal := recovery.WithRecoveryHandler(func(any) error { return status.Error(codes.Internal, "recovered") })
	srv := grpc.NewServer(grpc.StatsHandler(otelgrpc.NewServerHandler(otelgrpc.WithTracerProvider(provider))),
		grpc.ChainUnaryInterceptor(recovery.UnaryServerInterceptor(asInternal), newRig(t, memstore.New()).guard.UnaryServerInterceptor()))
	testpb.RegisterBankServer(srv, tracedBank{})
	lis, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	go func() { _ = srv.Serve(lis) }()
	conn, err := grpc.NewClient(lis.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	check(t, err)
	defer conn.Close()

	calls := []struct {
		key  string
		want codes.Code
	}{{"k", codes.OK}, {"k", codes.OK}, {"panic", codes.Internal}, {"panic", codes.Unknown}}
	for _, call := range calls {
		ctx := metadata.AppendToOutgoingContext(t.Context(), idempotency.KeyHeader, call.key)
		if _, err := testpb.NewBankClient(conn).Charge(ctx, &testpb.Request{Account: call.key}); status.Code(err) != call.want {
			t.Errorf("key %q: got %v, want %v", call.key, err, call.want)
		}
	}
	srv.GracefulStop() // A span ends after its response is sent.
	if got := len(spans.Ended()); got != len(calls) {
		t.Errorf("%d calls made %d spans", len(calls), got)
	}
}
