package gateway_test

import (
	"context"
	"net/http"
	"reflect"
	"testing"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency"
	pb "github.com/idempotency/idempotency/examples/payments/paymentsv1"
	"github.com/idempotency/idempotency/gateway"
	"github.com/idempotency/idempotency/store/memstore"
)

// everyVerb binds CreateOrder, whose key is optional, as generated code would.
func everyVerb(t *testing.T, conn *grpc.ClientConn, opts ...runtime.ServeMuxOption) site {
	mux := runtime.NewServeMux(opts...)
	for _, verb := range []string{http.MethodGet, http.MethodHead, http.MethodPost} {
		check(t, mux.HandlePath(verb, "/order", func(w http.ResponseWriter, r *http.Request, _ map[string]string) {
			ctx, err := runtime.AnnotateContext(r.Context(), mux, r, pb.Payments_CreateOrder_FullMethodName)
			if err == nil {
				_, err = pb.NewPaymentsClient(conn).CreateOrder(ctx, &pb.CreateOrderRequest{})
			}
			if err != nil {
				runtime.HTTPError(r.Context(), mux, &runtime.JSONPb{}, w, r, err)
			}
		}))
	}
	return serve(t, mux)
}

func TestReadsIgnoreTheKey(t *testing.T) {
	matcher := func(from string) runtime.ServeMuxOption {
		return runtime.WithIncomingHeaderMatcher(func(name string) (string, bool) { return key, name == from })
	}
	annotator := runtime.WithMetadata(func(_ context.Context, r *http.Request) metadata.MD {
		return metadata.MD{"idempotency-key": r.Header.Values(key)}
	})
	for name, tc := range map[string]struct {
		header string
		users  []runtime.ServeMuxOption
	}{
		"standard":                  {key, nil},
		"prefixed":                  {"Grpc-Metadata-" + key, nil},
		"legacy matching":           {"Grpc-Metadata-" + key, []runtime.ServeMuxOption{runtime.WithLegacyHeaderMatching()}},
		"matcher":                   {key, []runtime.ServeMuxOption{matcher(key)}},
		"matcher of another header": {"X-Request-Id", []runtime.ServeMuxOption{matcher("X-Request-Id")}},
		"annotator":                 {key, []runtime.ServeMuxOption{annotator}},
	} {
		t.Run(name, func(t *testing.T) {
			inEveryOrder(t, tc.users, func(t *testing.T, opts []runtime.ServeMuxOption) {
				p := &payments{}
				wantOnlyPostKeyed(t, p, everyVerb(t, backend(t, p, memstore.New()), opts...), tc.header)
			})
		})
	}
	t.Run("WithKeyHeader", func(t *testing.T) {
		const name = "X-Request-Key"
		p := &payments{}
		conn := backend(t, p, memstore.New(), idempotency.WithKeyHeader(name))
		wantOnlyPostKeyed(t, p, everyVerb(t, conn, gateway.WithIdempotency(gateway.WithKeyHeader(name))), name)
	})
}

func wantOnlyPostKeyed(t *testing.T, p *payments, s site, header string) {
	t.Helper()
	s.do(http.MethodPost, "/order", "", header, "k").want(http.StatusOK, "")
	s.do(http.MethodPost, "/order", "", header, "k").want(http.StatusConflict, "DUPLICATE")
	p.wantRuns(t, 1)
	for _, verb := range []string{http.MethodGet, http.MethodHead} {
		for _, value := range []string{"k", "new", "new", "", "clé"} {
			s.do(verb, "/order", "", header, value).want(http.StatusOK, "")
		}
	}
	p.wantRuns(t, 11)
}

func TestOuterMiddlewareKeepsItsHeaders(t *testing.T) {
	p := &payments{}
	mux := everyVerb(t, backend(t, p, memstore.New()), gateway.WithIdempotency()).Config.Handler
	s := serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		before := r.Header.Clone()
		mux.ServeHTTP(w, r)
		if !reflect.DeepEqual(r.Header, before) {
			t.Errorf("%s: the headers %v became %v", r.Method, before, r.Header)
		}
	}))
	for _, header := range []string{key, "Grpc-Metadata-" + key} {
		s.do(http.MethodGet, "/order", "", header, `"`+header+`"`).want(http.StatusOK, "")
		s.do(http.MethodPost, "/order", "", header, `"`+header+`"`).want(http.StatusOK, "")
	}
	p.wantRuns(t, 4)
}
