package main

import (
	"context"
	"fmt"
	"log"
	"log/slog"
	"net"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/redis/go-redis/v9"
	otelprom "go.opentelemetry.io/otel/exporters/prometheus"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"google.golang.org/grpc"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemotel"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/pgstore"
	"github.com/idempotency/idempotency/store/redisstore"
)

// envStore holds a store's URL, and turns the test binary into a server.
const envStore = "IDEMCTL_TEST_SERVE"

// bank's effect is a line on stdout: the reference that a real bank would keep.
type bank struct{ testpb.UnimplementedBankServer }

func (bank) Charge(ctx context.Context, req *testpb.Request) (*testpb.Response, error) {
	call, _ := idempotency.FromContext(ctx)
	fmt.Println(call.ID)
	if req.GetNote() == "hang" {
		select {}
	}
	return &testpb.Response{Receipt: "from the handler"}, nil
}

// serveBank serves gRPC on file descriptor 3 and metrics on 4, and logs to stderr.
func serveBank(url string) error {
	st, err := openBankStore(context.Background(), url)
	if err != nil {
		return err
	}
	exporter, err := otelprom.New(otelprom.WithoutScopeInfo())
	if err != nil {
		return err
	}
	telemetry, err := idemotel.New(idemotel.WithMeterProvider(sdkmetric.NewMeterProvider(sdkmetric.WithReader(exporter))))
	if err != nil {
		return err
	}
	guard, err := telemetry.NewGuard(st, idempotency.SharedScope, idempotency.WithLease(2*time.Second),
		idempotency.WithEncryption(newKey), idempotency.WithLogger(slog.New(slog.NewTextHandler(os.Stderr, nil))))
	if err != nil {
		return err
	}
	calls, err := net.FileListener(os.NewFile(3, "grpc"))
	if err != nil {
		return err
	}
	scrapes, err := net.FileListener(os.NewFile(4, "metrics"))
	if err != nil {
		return err
	}
	go func() { log.Fatal(http.Serve(scrapes, promhttp.Handler())) }()
	server := grpc.NewServer(grpc.UnaryInterceptor(guard.UnaryServerInterceptor()))
	testpb.RegisterBankServer(server, bank{})
	return server.Serve(calls)
}

func openBankStore(ctx context.Context, url string) (store.Store, error) {
	if addr, ok := strings.CutPrefix(url, "redis://"); ok {
		return redisstore.New(ctx, redis.NewClient(&redis.Options{Addr: addr}))
	}
	pool, err := pgxpool.New(ctx, url)
	if err != nil {
		return nil, err
	}
	return pgstore.New(ctx, pool)
}
