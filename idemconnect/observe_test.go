package idemconnect_test

import (
	"context"
	"errors"
	"net/http/httptest"
	"testing"

	"connectrpc.com/connect"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemconnect"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

func TestAnObservedErrorIsNotRetried(t *testing.T) {
	for _, opts := range [][]connect.ClientOption{nil, {connect.WithGRPC()}, {connect.WithGRPCWeb()}} {
		s := serve(t, func(context.Context, *request) (*response, error) {
			return nil, connect.NewError(connect.CodeUnavailable, errors.New("no bank"))
		}, idemconnect.NewInterceptor(newGuard(idempotency.WithObserveOnly())))
		_, err := s.client(append(opts, connect.WithInterceptors(idemconnect.NewRetryInterceptor(noBackoff)))...).CallUnary(t.Context(), newRequest("", ""))
		s.want(t, 1, 1, 1)
		if connect.CodeOf(err) != connect.CodeUnavailable {
			t.Errorf("got %v", err)
		}
	}
}

func TestAnObservedStreamMayHaveAKey(t *testing.T) {
	const watch = testpb.Bank_Watch_FullMethodName
	events := make(chan idempotency.Event, 1)
	guard := newGuard(idempotency.WithObserveOnly(), idempotency.WithObserver(func(_ context.Context, e idempotency.Event) { events <- e }))
	srv := httptest.NewServer(connect.NewServerStreamHandler(watch, func(_ context.Context, _ *request, s *connect.ServerStream[testpb.Response]) error {
		return s.Send(&testpb.Response{})
	}, connect.WithInterceptors(idemconnect.NewInterceptor(guard))))
	defer srv.Close()
	stream := must(connect.NewClient[testpb.Request, testpb.Response](srv.Client(), srv.URL+watch).CallServerStream(t.Context(), newRequest("", "k")))
	defer stream.Close()
	if !stream.Receive() {
		t.Fatalf("got %v", stream.Err())
	}
	if e := <-events; !e.Observed || e.Reason != idempotency.ReasonKeyInvalid {
		t.Errorf("got the event %+v", e)
	}
}
