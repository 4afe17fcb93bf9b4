package idemotel_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	otelprom "go.opentelemetry.io/otel/exporters/prometheus"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemotel"
	"github.com/idempotency/idempotency/store/memstore"
)

// Serve the metrics in Prometheus's format.
func Example() {
	registry := prometheus.NewRegistry()
	exporter, err := otelprom.New(otelprom.WithRegisterer(registry), otelprom.WithoutScopeInfo())
	if err != nil {
		log.Fatal(err)
	}
	metrics := promhttp.HandlerFor(registry, promhttp.HandlerOpts{})

	telemetry, err := idemotel.New(idemotel.WithMeterProvider(sdkmetric.NewMeterProvider(sdkmetric.WithReader(exporter))))
	if err != nil {
		log.Fatal(err)
	}
	guard, err := telemetry.NewGuard(memstore.New(), idempotency.SharedScope)
	if err != nil {
		log.Fatal(err)
	}

	for range 3 {
		placeOrder(context.Background(), guard)
	}
	scrape := httptest.NewRecorder()
	metrics.ServeHTTP(scrape, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	for line := range strings.Lines(scrape.Body.String()) {
		if strings.HasPrefix(line, "idempotency_calls_total") {
			fmt.Print(line)
		}
	}
	// Output:
	// idempotency_calls_total{method="/shop.Orders/Place",outcome="executed"} 1
	// idempotency_calls_total{method="/shop.Orders/Place",outcome="replayed"} 2
}

// The outcome goes on the span in the call's context. In a server, that is the
// span that otelgrpc's stats handler starts.
func Example_span() {
	telemetry, err := idemotel.New()
	if err != nil {
		log.Fatal(err)
	}
	guard, err := telemetry.NewGuard(memstore.New(), idempotency.SharedScope)
	if err != nil {
		log.Fatal(err)
	}

	recorder := tracetest.NewSpanRecorder()
	tracer := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder)).Tracer("shop")
	for range 2 {
		ctx, span := tracer.Start(context.Background(), "shop.Orders/Place")
		placeOrder(ctx, guard)
		span.End()
	}
	for _, span := range recorder.Ended() {
		outcome := span.Attributes()[0]
		fmt.Println(outcome.Key, outcome.Value.AsString())
	}
	// Output:
	// idempotency.outcome executed
	// idempotency.outcome replayed
}

// placeOrder stands in for a gRPC server that receives a call with a key.
func placeOrder(ctx context.Context, guard *idempotency.Guard) {
	ctx = metadata.NewIncomingContext(ctx, metadata.Pairs(idempotency.KeyHeader, "order-1"))
	info := &grpc.UnaryServerInfo{FullMethod: "/shop.Orders/Place"}
	handler := func(context.Context, any) (any, error) { return &emptypb.Empty{}, nil }
	if _, err := guard.UnaryServerInterceptor()(ctx, &emptypb.Empty{}, info, handler); err != nil {
		log.Fatal(err)
	}
}
