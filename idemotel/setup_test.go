package idemotel_test

import (
	"context"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	otelprom "go.opentelemetry.io/otel/exporters/prometheus"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemotel"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
)

const charge = testpb.Bank_Charge_FullMethodName

// rig is a measured guard and a Prometheus endpoint.
type rig struct {
	telemetry *idemotel.Telemetry
	guard     *idempotency.Guard
	metrics   http.Handler
}

func newRig(t testing.TB, st store.Store, opts ...idemotel.Option) *rig {
	t.Helper()
	registry := prometheus.NewRegistry()
	exporter, err := otelprom.New(otelprom.WithRegisterer(registry), otelprom.WithoutScopeInfo(), otelprom.WithoutTargetInfo())
	check(t, err)
	r := &rig{metrics: promhttp.HandlerFor(registry, promhttp.HandlerOpts{})}
	r.telemetry, err = idemotel.New(append(opts, idemotel.WithMeterProvider(sdkmetric.NewMeterProvider(sdkmetric.WithReader(exporter))))...)
	check(t, err)
	scope := func(context.Context) (string, error) { return "secret-scope", nil }
	r.guard, err = r.telemetry.NewGuard(st, scope, idempotency.WithLogger(slog.New(slog.DiscardHandler)), idempotency.WithSaveBeforeReply())
	check(t, err)
	return r
}

var receipt = &testpb.Response{Receipt: "r1"}

func succeed(context.Context, any) (any, error) { return receipt, nil }

func failWith(err error) grpc.UnaryHandler {
	return func(context.Context, any) (any, error) { return nil, err }
}

// call leaves its outcome to be read from the metrics.
func (r *rig) call(ctx context.Context, method, key string, amount int64, handler grpc.UnaryHandler) {
	ctx = metadata.NewIncomingContext(ctx, metadata.Pairs(idempotency.KeyHeader, key))
	_, _ = r.guard.UnaryServerInterceptor()(ctx, &testpb.Request{Amount: amount}, &grpc.UnaryServerInfo{FullMethod: method}, handler)
}

// samples are a scrape's values, by the series as it is written there.
type samples map[string]float64

func (r *rig) scrape(t testing.TB) samples {
	t.Helper()
	w := httptest.NewRecorder()
	r.metrics.ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	if w.Code != http.StatusOK {
		t.Fatalf("scrape: %d %s", w.Code, w.Body)
	}
	s := samples{}
	for line := range strings.Lines(w.Body.String()) {
		if !strings.HasPrefix(line, "#") {
			series, text, _ := strings.Cut(strings.TrimSpace(line), " ")
			value, err := strconv.ParseFloat(text, 64)
			check(t, err)
			s[series] = value
		}
	}
	return s
}

func (s samples) expect(t testing.TB, want samples) {
	t.Helper()
	for series, value := range want {
		if got, ok := s[series]; !ok || got != value {
			t.Errorf("%s = %v (present: %t), want %v", series, got, ok, value)
		}
	}
}

// containing returns the samples whose series has text in it.
func (s samples) containing(text string) samples {
	found := samples{}
	for series, value := range s {
		if strings.Contains(series, text) {
			found[series] = value
		}
	}
	return found
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
