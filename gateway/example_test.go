package gateway_test

import (
	"context"
	"fmt"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/idempotency/idempotency"
	pb "github.com/idempotency/idempotency/examples/payments/paymentsv1"
	"github.com/idempotency/idempotency/gateway"
	"github.com/idempotency/idempotency/store/memstore"
)

func ExampleWithIdempotency() {
	// The gRPC server has the guard.
	guard, err := idempotency.New(memstore.New(), idempotency.SharedScope)
	if err != nil {
		log.Fatal(err)
	}
	srv := grpc.NewServer(grpc.UnaryInterceptor(guard.UnaryServerInterceptor()))
	pb.RegisterPaymentsServer(srv, &payments{})
	lis, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	go func() { _ = srv.Serve(lis) }()
	defer srv.Stop()

	// The gateway needs one option.
	conn, err := grpc.NewClient(lis.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()
	mux := runtime.NewServeMux(gateway.WithIdempotency())
	if err := pb.RegisterPaymentsHandler(context.Background(), mux, conn); err != nil {
		log.Fatal(err)
	}

	for _, body := range []string{`{"amount_cents": 100}`, `{"amount_cents": 100}`, `{"amount_cents": 999}`} {
		req := httptest.NewRequest(http.MethodPost, "/v1/charges", strings.NewReader(body))
		req.Header.Set("Idempotency-Key", `"order-17"`)
		resp := httptest.NewRecorder()
		mux.ServeHTTP(resp, req)
		fmt.Printf("%d replayed=%q\n", resp.Code, resp.Header().Get("Idempotent-Replayed"))
	}
	// Output:
	// 200 replayed=""
	// 200 replayed="true"
	// 422 replayed=""
}
