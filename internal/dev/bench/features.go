package main

import (
	"context"
	"io"
	"log/slog"

	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"google.golang.org/grpc"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemotel"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/redisstore"
)

// features has as its baseline the library itself, with the feature off.
func (b *bench) features() {
	compare := func(name string, with func(*rig, store.Store) grpc.UnaryServerInterceptor) {
		b.rates(name, func(s side) *rig {
			r := b.onRedis(library)
			if s == library {
				r.replica = func() grpc.UnaryServerInterceptor {
					return with(r, must(redisstore.New(unused, r.client(b.redis().Addr))))
				}
			}
			return r
		}, load{callers: usualCallers})
	}
	compare("Metrics", func(r *rig, st store.Store) grpc.UnaryServerInterceptor {
		provider := sdkmetric.NewMeterProvider(sdkmetric.WithReader(sdkmetric.NewManualReader()))
		telemetry := must(idemotel.New(idemotel.WithMeterProvider(provider)))
		return r.keep(must(telemetry.NewGuard(st, idempotency.SharedScope)))
	})
	compare("Audit log as JSON", func(r *rig, st store.Store) grpc.UnaryServerInterceptor {
		return r.guard(st, idempotency.WithAuditLog(slog.New(slog.NewJSONHandler(io.Discard, nil))))
	})
	compare("Encryption", func(r *rig, st store.Store) grpc.UnaryServerInterceptor {
		return r.guard(st, idempotency.WithEncryption(noise(32)))
	})
	b.observing()
}

// observing has as its baseline a gRPC server with no guard.
func (b *bench) observing() {
	on := func(s side) *rig {
		r := b.onRedis(library)
		r.replica = func() grpc.UnaryServerInterceptor {
			if s == baseline {
				return func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
					return next(ctx, req)
				}
			}
			return r.guard(must(redisstore.New(unused, r.client(b.redis().Addr))), idempotency.WithObserveOnly())
		}
		return r
	}
	b.row("Observing, one caller", "µs", func(s side) float64 {
		return median(b.round(on(s), load{callers: 1}).latency)
	})
	b.rate("Observing, 64 callers", on, load{callers: usualCallers})
}
