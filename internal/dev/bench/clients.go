package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/internal/wire"
)

// clients has as its baseline an interceptor that only adds a UUID.
func (b *bench) clients() {
	var sent grpc.UnaryInvoker = func(_ context.Context, _ string, _, _ any, _ *grpc.ClientConn, opts ...grpc.CallOption) error {
		for _, opt := range opts {
			if trailer, ok := opt.(grpc.TrailerCallOption); ok {
				*trailer.TrailerAddr = wire.Final(codes.OK)
			}
		}
		return nil
	}
	retrying := retry.UnaryClientInterceptor(retry.WithMax(5))
	addUUIDAndRetry := func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, _ ...grpc.CallOption) error {
		return retrying(withUUID(ctx), method, req, reply, cc, invoker)
	}
	compare := func(name string, interceptors map[side]grpc.UnaryClientInterceptor) {
		b.row(name, "ns", func(s side) float64 {
			intercept := interceptors[s]
			return b.nanosPerCall(func() {
				check(intercept(background, testpb.Bank_Charge_FullMethodName, usualRequest, nil, nil, sent))
			})
		})
		for _, callers := range []int{1, usualCallers} {
			b.row(fmt.Sprintf("%s through gRPC, %d calling", name, callers), "calls/s", func(s side) float64 {
				return b.clientRate(interceptors[s], callers)
			})
		}
	}
	compare("UnaryClientInterceptor", map[side]grpc.UnaryClientInterceptor{
		baseline: addUUID,
		library:  idempotency.UnaryClientInterceptor(),
	})
	compare("RetryClientInterceptor", map[side]grpc.UnaryClientInterceptor{
		baseline: addUUIDAndRetry,
		library:  idempotency.RetryClientInterceptor(),
	})
}

// clientRate is that of real calls to a server which does nothing but pass for a guard.
func (b *bench) clientRate(intercept grpc.UnaryClientInterceptor, callers int) float64 {
	r, s := new(rig), &service{response: usualResponse}
	defer r.close()
	client := r.serve(s, grpc.UnaryInterceptor(func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		if len(metadata.ValueFromIncomingContext(ctx, idempotency.KeyHeader)) != 1 {
			return nil, errors.New("the call does not have one key")
		}
		if err := grpc.SetTrailer(ctx, wire.Final(codes.OK)); err != nil {
			return nil, err
		}
		return handler(ctx, req)
	}), grpc.WithUnaryInterceptor(intercept))
	call := func(ctx context.Context, _, _ int) error {
		_, err := client.Charge(ctx, usualRequest)
		return err
	}
	warmUp, res := drive(callers, during(b.span/4), call), drive(callers, during(b.span), call)
	expect("runs of the handler", int(s.runs.Load()), warmUp.calls+res.calls)
	return res.rate()
}
