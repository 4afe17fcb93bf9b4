package gateway_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/idempotency/idempotency"
	pb "github.com/idempotency/idempotency/examples/payments/paymentsv1"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
)

// payments counts its runs. A charge calls during, if set, and fails as it does.
type payments struct {
	pb.UnimplementedPaymentsServer
	runs   atomic.Int32
	during func() error
}

func (p *payments) Charge(_ context.Context, req *pb.ChargeRequest) (*pb.ChargeResponse, error) {
	run := p.runs.Add(1)
	if p.during != nil {
		if err := p.during(); err != nil {
			return nil, err
		}
	}
	return &pb.ChargeResponse{ReceiptId: fmt.Sprint("receipt-", run), AmountCents: req.GetAmountCents()}, nil
}

func (p *payments) CreateOrder(context.Context, *pb.CreateOrderRequest) (*pb.CreateOrderResponse, error) {
	return &pb.CreateOrderResponse{OrderId: fmt.Sprint("order-", p.runs.Add(1))}, nil
}

func (p *payments) wantRuns(t *testing.T, want int32) {
	t.Helper()
	if got := p.runs.Load(); got != want {
		t.Errorf("the handler ran %d times, want %d", got, want)
	}
}

type downStore struct{ store.Store }

func (downStore) Put(context.Context, store.ID, store.Version, store.Record) (store.Record, error) {
	return store.Record{}, errors.New("down")
}

// backend serves p behind a guard, whose duplicates do not wait.
func backend(t *testing.T, p *payments, st store.Store, opts ...idempotency.Option) *grpc.ClientConn {
	t.Helper()
	guard, err := idempotency.New(st, idempotency.SharedScope, append(opts,
		idempotency.WithLogger(slog.New(slog.DiscardHandler)),
		idempotency.ForMethod(pb.Payments_Charge_FullMethodName, idempotency.WithWait(0)))...)
	check(t, err)
	srv := grpc.NewServer(grpc.UnaryInterceptor(guard.UnaryServerInterceptor()))
	pb.RegisterPaymentsServer(srv, p)
	lis, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	go func() { _ = srv.Serve(lis) }()
	conn, err := grpc.NewClient(lis.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	check(t, err)
	t.Cleanup(func() {
		_ = conn.Close()
		srv.Stop()
		_ = guard.Close(t.Context()) // the context has ended, which gives up on a store that is down
	})
	return conn
}

type site struct {
	t *testing.T
	*httptest.Server
}

func serve(t *testing.T, h http.Handler) site {
	s := httptest.NewServer(h)
	t.Cleanup(s.Close)
	return site{t, s}
}

func front(t *testing.T, conn *grpc.ClientConn, opts ...runtime.ServeMuxOption) site {
	t.Helper()
	mux := runtime.NewServeMux(opts...)
	check(t, pb.RegisterPaymentsHandler(t.Context(), mux, conn))
	return serve(t, mux)
}

func start(t *testing.T, p *payments, opts ...runtime.ServeMuxOption) site {
	t.Helper()
	return front(t, backend(t, p, memstore.New()), opts...)
}

type reply struct {
	t      *testing.T
	status int
	header http.Header
	body   string
}

// do sends headers given as name, value, name, value.
func (s site) do(method, path, body string, headers ...string) reply {
	s.t.Helper()
	req, err := http.NewRequestWithContext(s.t.Context(), method, s.URL+path, strings.NewReader(body))
	check(s.t, err)
	for i := 0; i < len(headers); i += 2 {
		req.Header.Add(headers[i], headers[i+1])
	}
	resp, err := s.Client().Do(req)
	check(s.t, err)
	defer resp.Body.Close()
	b, err := io.ReadAll(resp.Body)
	check(s.t, err)
	return reply{s.t, resp.StatusCode, resp.Header, string(b)}
}

func (s site) charge(cents int, headers ...string) reply {
	s.t.Helper()
	return s.do(http.MethodPost, "/v1/charges", fmt.Sprintf(`{"amount_cents": %d}`, cents), headers...)
}

// chargeTwiceAtOnce returns the reply to a duplicate sent while the first call
// is in its handler.
func chargeTwiceAtOnce(t *testing.T, opts ...runtime.ServeMuxOption) reply {
	t.Helper()
	entered, release := make(chan struct{}), make(chan struct{})
	p := &payments{during: func() error { entered <- struct{}{}; <-release; return nil }}
	s := start(t, p, opts...)
	var first sync.WaitGroup
	first.Go(func() { s.charge(100, key, "k").want(http.StatusOK, "receipt-1") })
	<-entered
	duplicate := s.charge(100, key, "k")
	close(release)
	first.Wait()
	s.charge(100, key, "k").want(http.StatusOK, "receipt-1").wantHeader(replayed, "true")
	p.wantRuns(t, 1)
	return duplicate
}

func (r reply) want(status int, inBody string) reply {
	r.t.Helper()
	if r.status != status || !strings.Contains(r.body, inBody) {
		r.t.Errorf("got %d %s, want %d with %q", r.status, r.body, status, inBody)
	}
	return r
}

// wantHeader compares all of a header's values, so "" means that it is absent.
func (r reply) wantHeader(name, want string) reply {
	r.t.Helper()
	if got := strings.Join(r.header.Values(name), ","); got != want {
		r.t.Errorf("%s is %q, want %q", name, got, want)
	}
	return r
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

const (
	key      = "Idempotency-Key"
	replayed = "Idempotent-Replayed"
)
