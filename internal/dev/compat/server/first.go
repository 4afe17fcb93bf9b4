//go:build firstrelease

package main

import (
	"net/http"

	"google.golang.org/grpc"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

func methodOptions() []idempotency.Option { return nil }

// newServers serves unary calls, which is all that the first release guards.
func newServers(guard *idempotency.Guard, b *bank, _ string) (*grpc.Server, http.Handler) {
	srv := grpc.NewServer(grpc.UnaryInterceptor(guard.UnaryServerInterceptor()))
	testpb.RegisterBankServer(srv, b)
	return srv, http.NotFoundHandler()
}
