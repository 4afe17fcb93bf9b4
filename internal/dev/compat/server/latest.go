//go:build !firstrelease

package main

import (
	"context"
	"errors"
	"net/http"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

func methodOptions() []idempotency.Option {
	return []idempotency.Option{
		idempotency.ForMethod(testpb.Bank_Watch_FullMethodName),
		idempotency.ForMethod(testpb.Shop_Checkout_FullMethodName, idempotency.WithRerun()),
	}
}

// newServers serves every kind of call. payments is the address that Checkout calls.
func newServers(guard *idempotency.Guard, b *bank, payments string) (*grpc.Server, http.Handler) {
	conn := must(grpc.NewClient(payments, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithUnaryInterceptor(idempotency.UnaryClientInterceptor())))
	s := &shop{bank: b, guard: guard, payments: testpb.NewBankClient(conn)}

	srv := grpc.NewServer(grpc.UnaryInterceptor(guard.UnaryServerInterceptor()), grpc.StreamInterceptor(guard.StreamServerInterceptor()))
	testpb.RegisterBankServer(srv, s)
	testpb.RegisterShopServer(srv, s)

	routes := http.NewServeMux()
	routes.Handle("POST /charge", idemhttp.Middleware(guard)(http.HandlerFunc(b.chargeHTTP)))
	routes.Handle("POST /refund", idemhttp.Middleware(guard, idemhttp.WithOperation("/bank/refund"),
		idemhttp.WithPolicy(idempotency.WithRerun()))(http.HandlerFunc(b.chargeHTTP)))
	return srv, routes
}

// shop adds to bank what the first release lacks.
type shop struct {
	*bank
	testpb.UnimplementedShopServer
	guard    *idempotency.Guard
	payments testpb.BankClient
}

// Watch is Charge, and sends two messages before it ends.
func (s *shop) Watch(req *testpb.Request, out grpc.ServerStreamingServer[testpb.Response]) error {
	_, err := s.charge(out.Context(), req, func(resp *testpb.Response) error {
		header, trailer := receiptMetadata(resp)
		out.SetTrailer(trailer)
		return errors.Join(out.SetHeader(header), out.Send(&testpb.Response{Lines: []string{resp.Receipt}}), out.Send(resp))
	})
	return err
}

// Balance is not guarded. It runs a charge in Do, under the key in the metadata
// "operation". The metadata "format" says if the request and the result are JSON.
func (s *shop) Balance(ctx context.Context, req *testpb.Request) (*testpb.Response, error) {
	op := idempotency.Operation{Scope: "queue", Name: "/jobs/charge", Key: incoming(ctx, "operation"), Request: req}
	var opts []idempotency.Option
	if incoming(ctx, "rerun") == "true" {
		opts = append(opts, idempotency.WithRerun())
	}
	charge := func(ctx context.Context) (*testpb.Response, error) {
		return s.charge(ctx, req, func(*testpb.Response) error { return nil })
	}
	if incoming(ctx, "format") != "json" {
		return idempotency.Do(ctx, s.guard, op, charge, opts...)
	}

	type receipt struct {
		Text    string
		Attempt int64
		Payload []byte
	}
	op.Request = map[string]any{"account": req.Account, "labels": req.Labels, "payload": req.Payload, "rate": 0.5}
	r, err := idempotency.Do(ctx, s.guard, op, func(ctx context.Context) (receipt, error) {
		resp, err := charge(ctx)
		return receipt{resp.GetReceipt(), resp.GetAmount(), resp.GetPayload()}, err
	}, opts...)
	return &testpb.Response{Receipt: r.Text, Amount: r.Attempt, Payload: r.Payload}, err
}
