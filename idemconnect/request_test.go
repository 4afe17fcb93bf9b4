package idemconnect_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"reflect"
	"testing"

	"connectrpc.com/connect"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemconnect"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// lateReader is a transport that fails at once and, as HTTP/2's may, goes on reading the headers.
type lateReader struct{ given, copies []http.Header }

func (l *lateReader) Do(r *http.Request) (*http.Response, error) {
	l.given, l.copies = append(l.given, r.Header), append(l.copies, r.Header.Clone())
	return nil, errors.New("timed out as it was sent")
}

// wrapped is what an interceptor that adds to a request may pass on.
type wrapped struct{ connect.AnyRequest }

func TestHeadersNeverChangeOnceTheTransportHasThem(t *testing.T) {
	wrap := connect.UnaryInterceptorFunc(func(next connect.UnaryFunc) connect.UnaryFunc {
		return func(ctx context.Context, req connect.AnyRequest) (connect.AnyResponse, error) {
			return next(ctx, wrapped{req})
		}
	})
	retrying := idemconnect.NewRetryInterceptor(retry.WithMax(2), retry.WithBackoff(retry.BackoffLinear(0)))
	for _, chain := range [][]connect.Interceptor{{retrying}, {wrap, retrying}, {idemconnect.NewClientInterceptor(), retrying}} {
		transport, req := &lateReader{}, newRequest("", "")
		client := connect.NewClient[testpb.Request, testpb.Response](transport, "http://127.0.0.1"+charge, connect.WithInterceptors(chain...))
		_, _ = client.CallUnary(t.Context(), req)
		_, err := client.CallUnary(t.Context(), req)
		key, _ := idempotency.KeyFromError(err)
		if len(transport.given) != 4 || !reflect.DeepEqual(transport.given, transport.copies) {
			t.Fatalf("the transport was given\n%v, which became\n%v", transport.copies, transport.given)
		}
		for _, h := range transport.given {
			if !reflect.DeepEqual(map[string][]string(h)[idempotency.KeyHeader], []string{key}) {
				t.Errorf("an attempt has the headers %v, want the key %q", h, key)
			}
		}
	}
}

func TestHandlerHasItsOwnHeadersAndTheOuterMetadata(t *testing.T) {
	var outer http.Header
	inner := connect.NewUnaryHandler(charge, func(ctx context.Context, req *request) (*response, error) {
		md, _ := metadata.FromIncomingContext(ctx)
		info, _ := connect.CallInfoForHandlerContext(ctx)
		return connect.NewResponse(&testpb.Response{Receipt: fmt.Sprint(map[string][]string(md), grpc.ServerTransportStreamFromContext(ctx),
			req.Header()["Idempotency-Key"], info.RequestHeader()["Idempotency-Key"], outer["Idempotency-Key"], req.Spec().Procedure)}), nil
	}, connect.WithInterceptors(idemconnect.NewInterceptor(newGuard())))
	s := &site{Server: httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		outer = r.Header
		inner.ServeHTTP(w, r.WithContext(metadata.NewIncomingContext(r.Context(), metadata.Pairs("tenant", "t1"))))
	}))}
	defer s.Close()
	for _, key := range []string{"", "k"} {
		got := must(s.client().CallUnary(t.Context(), newRequest("", key))).Msg.Receipt
		if want := "map[tenant:[t1]] <nil> [] [] [" + key + "]" + charge; got != want {
			t.Errorf("the handler saw %s, want %s", got, want)
		}
	}
}
