package idempotency_test

import (
	"context"
	"log"
	"net/http"
	"os"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/store/redisstore"
)

// What a real service brings along.
var (
	authenticate grpc.UnaryServerInterceptor
	callerID     func(context.Context) (string, error)
)

func Example_server() {
	ctx := context.Background()
	rdb := redis.NewClient(&redis.Options{Addr: os.Getenv("REDIS_ADDR")})

	st, err := redisstore.New(ctx, rdb)
	if err != nil {
		log.Fatal(err)
	}
	guard, err := idempotency.New(st, callerID) // callerID(ctx) says who is calling
	if err != nil {
		log.Fatal(err)
	}
	srv := grpc.NewServer(
		grpc.ChainUnaryInterceptor(authenticate, guard.UnaryServerInterceptor()),
		grpc.ChainStreamInterceptor(guard.StreamServerInterceptor()))

	http.HandleFunc("GET /readyz", func(w http.ResponseWriter, r *http.Request) {
		if guard.Ready(r.Context()) != nil { // the store is down, or the guard is closing
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	})

	err = guard.Shutdown(context.Background(), srv) // on SIGTERM, in place of srv.GracefulStop
	if err != nil {
		log.Print(err)
	}
}

func Example_client() {
	addr, creds := os.Getenv("PAYMENTS_ADDR"), credentials.NewTLS(nil)

	conn, err := grpc.NewClient(addr, grpc.WithTransportCredentials(creds),
		grpc.WithChainUnaryInterceptor(idempotency.RetryClientInterceptor()))

	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()
}
