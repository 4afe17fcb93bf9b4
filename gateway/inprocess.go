package gateway

import (
	"context"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

var errInProcess = status.Error(codes.Internal, "idempotency: this route was registered with Register...HandlerServer, "+
	"which skips the guard, so it was not run; register it with Register...Handler and a connection to the gRPC server")

// abortIfInProcess stops a route of Register…HandlerServer before it calls the
// service. It takes an annotator's context, and must run under catchInProcess.
//
// Only a panic can do that. Such a route is recognised by the stream that it
// puts in the context, after every middleware has run. The one hook that then
// sees the context is an annotator, which cannot return an error, and the route
// calls the service even if the context has ended.
func abortIfInProcess(ctx context.Context) {
	if _, ok := grpc.ServerTransportStreamFromContext(ctx).(*runtime.ServerTransportStream); ok {
		panic(errInProcess)
	}
}

// catchInProcess runs route, and returns an error if abortIfInProcess stopped it.
func catchInProcess(route func()) (err error) {
	defer func() {
		switch p := recover(); p {
		case nil:
		case any(errInProcess):
			err = errInProcess
		default:
			panic(p)
		}
	}()
	route()
	return nil
}
