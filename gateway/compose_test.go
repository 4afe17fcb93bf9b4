package gateway_test

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/gateway"
	"github.com/idempotency/idempotency/store/memstore"
)

// inEveryOrder runs test with the option at each position among the user's.
func inEveryOrder(t *testing.T, users []runtime.ServeMuxOption, test func(*testing.T, []runtime.ServeMuxOption)) {
	for i := range len(users) + 1 {
		t.Run(fmt.Sprint("position ", i), func(t *testing.T) {
			test(t, slices.Insert(slices.Clone(users), i, gateway.WithIdempotency()))
		})
	}
}

func errorHandler(write func(http.ResponseWriter, *status.Status)) runtime.ServeMuxOption {
	return runtime.WithErrorHandler(func(_ context.Context, _ *runtime.ServeMux, _ runtime.Marshaler, w http.ResponseWriter, _ *http.Request, err error) {
		write(w, status.Convert(err))
		_, _ = fmt.Fprintf(w, "custom %s %s", status.Code(err), idempotency.Reason(err))
	})
}

func declined() error { return status.Error(codes.PermissionDenied, "declined") }

var usualStatus = errorHandler(func(w http.ResponseWriter, st *status.Status) {
	w.WriteHeader(runtime.HTTPStatusFromCode(st.Code()))
})

func TestErrorHandlerWritesTheBody(t *testing.T) {
	inEveryOrder(t, []runtime.ServeMuxOption{usualStatus}, func(t *testing.T, opts []runtime.ServeMuxOption) {
		p := &payments{during: declined}
		s := start(t, p, opts...)
		s.charge(100, key, "k").want(http.StatusForbidden, "custom PermissionDenied")
		s.charge(100, key, "k").want(http.StatusForbidden, "custom PermissionDenied").wantHeader(replayed, "true")
		s.charge(200, key, "k").want(http.StatusUnprocessableEntity, "custom InvalidArgument KEY_REUSED")
		s.charge(100, key, "clé").want(http.StatusBadRequest, "custom InvalidArgument KEY_INVALID")
		s.do(http.MethodPost, "/nowhere", "").want(http.StatusNotFound, "custom NotFound")
		p.wantRuns(t, 1)
		chargeTwiceAtOnce(t, opts...).want(http.StatusConflict, "custom Unavailable IN_PROGRESS").wantHeader("Retry-After", "1")
	})
}

func TestErrorHandlerKeepsItsOwnChoices(t *testing.T) {
	own := errorHandler(func(w http.ResponseWriter, _ *status.Status) {
		w.Header().Set("Retry-After", "7")
		w.WriteHeader(http.StatusTooManyRequests)
	})
	inEveryOrder(t, []runtime.ServeMuxOption{own}, func(t *testing.T, opts []runtime.ServeMuxOption) {
		chargeTwiceAtOnce(t, opts...).want(http.StatusTooManyRequests, "IN_PROGRESS").wantHeader("Retry-After", "7")
	})
}

func TestErrorHandlerThatWritesNoStatus(t *testing.T) {
	s := start(t, &payments{during: declined}, gateway.WithIdempotency(), errorHandler(func(http.ResponseWriter, *status.Status) {}))
	s.charge(100, key, "k").want(http.StatusOK, "custom").wantHeader(replayed, "")
	s.charge(100, key, "k").want(http.StatusOK, "custom").wantHeader(replayed, "true")
}

func TestOptionThatAddsARoute(t *testing.T) {
	conn := backend(t, &payments{during: declined}, memstore.New())
	health := runtime.WithHealthzEndpoint(grpc_health_v1.NewHealthClient(conn))
	for body, users := range map[string][]runtime.ServeMuxOption{"custom": {health, usualStatus}, "message": {health}} {
		inEveryOrder(t, users, func(t *testing.T, opts []runtime.ServeMuxOption) {
			s := front(t, conn, opts...)
			s.charge(100, key, "k").want(http.StatusForbidden, body)
			s.charge(100, key, "k").want(http.StatusForbidden, body).wantHeader(replayed, "true")
			s.charge(200, key, "k").want(http.StatusUnprocessableEntity, body)
		})
	}
}

func TestMatchersThatPassEverything(t *testing.T) {
	users := []runtime.ServeMuxOption{
		runtime.WithIncomingHeaderMatcher(func(name string) (string, bool) {
			return name, name == key || strings.HasPrefix(name, "X-")
		}),
		runtime.WithOutgoingHeaderMatcher(func(name string) (string, bool) { return name, name != "content-type" }),
		runtime.WithMetadata(func(_ context.Context, r *http.Request) metadata.MD {
			return metadata.Pairs(key, r.Header.Get(key))
		}),
	}
	inEveryOrder(t, users, func(t *testing.T, opts []runtime.ServeMuxOption) {
		for want, during := range map[int]func() error{http.StatusOK: nil, http.StatusForbidden: declined} {
			p := &payments{during: during}
			s := start(t, p, opts...)
			first := s.charge(100, key, "k").want(want, "").wantHeader(replayed, "")
			s.charge(100, key, "k").want(want, first.body).wantHeader(replayed, "true")
			p.wantRuns(t, 1)
		}
	})
}

func TestMatchersThatPassOnlyTheirOwnHeader(t *testing.T) {
	users := []runtime.ServeMuxOption{
		runtime.WithIncomingHeaderMatcher(func(name string) (string, bool) { return name, name == "X-Tenant" }),
		runtime.WithOutgoingHeaderMatcher(func(string) (string, bool) { return "", false }),
	}
	inEveryOrder(t, users, func(t *testing.T, opts []runtime.ServeMuxOption) {
		tenant := make(chan []string, 2)
		conn := backend(t, &payments{}, memstore.New(), idempotency.WithObserver(func(ctx context.Context, _ idempotency.Event) {
			tenant <- metadata.ValueFromIncomingContext(ctx, "x-tenant")
		}))
		s := front(t, conn, opts...)
		s.charge(100, key, "k", "X-Tenant", "shop").want(http.StatusOK, "receipt-1")
		if got := <-tenant; !slices.Equal(got, []string{"shop"}) {
			t.Errorf("the server got x-tenant %q", got)
		}
		s.charge(100, key, "k").want(http.StatusOK, "receipt-1").
			wantHeader(replayed, "true").wantHeader("Grpc-Metadata-"+replayed, "")
	})
}

func TestResponseOptionThatSendsTheStatus(t *testing.T) {
	created := runtime.WithForwardResponseOption(func(_ context.Context, w http.ResponseWriter, _ proto.Message) error {
		w.WriteHeader(http.StatusCreated)
		return nil
	})
	inEveryOrder(t, []runtime.ServeMuxOption{created}, func(t *testing.T, opts []runtime.ServeMuxOption) {
		s := start(t, &payments{}, opts...)
		s.charge(100, key, "k").want(http.StatusCreated, "receipt-1").wantHeader(replayed, "")
		s.charge(100, key, "k").want(http.StatusCreated, "receipt-1").wantHeader(replayed, "true")
	})
}

func TestOtherPanicsPassThrough(t *testing.T) {
	mux := runtime.NewServeMux(gateway.WithIdempotency())
	check(t, mux.HandlePath(http.MethodGet, "/panic", func(http.ResponseWriter, *http.Request, map[string]string) {
		panic([]string{"not comparable"})
	}))
	serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		defer func() { _, _ = fmt.Fprint(w, recover()) }()
		mux.ServeHTTP(w, r)
	})).do(http.MethodGet, "/panic", "").want(http.StatusOK, "[not comparable]")
}
