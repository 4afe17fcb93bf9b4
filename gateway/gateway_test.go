package gateway_test

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	pb "github.com/idempotency/idempotency/examples/payments/paymentsv1"
	"github.com/idempotency/idempotency/gateway"
	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/wire"
	"github.com/idempotency/idempotency/store/memstore"
)

func TestEverySpellingOfAKeyReplays(t *testing.T) {
	p := &payments{}
	s := start(t, p, gateway.WithIdempotency())
	first := s.charge(100, key, "k").want(http.StatusOK, "receipt-1").wantHeader(replayed, "")
	for _, headers := range [][]string{
		{key, "k"},
		{key, `"k"`},
		{key, "k", key, `"k"`},
		{"Grpc-Metadata-" + key, "k"},
		{"Grpc-Metadata-" + key, "k", key, "k"},
	} {
		s.charge(100, headers...).want(http.StatusOK, first.body).wantHeader(replayed, "true")
	}
	p.wantRuns(t, 1)
	s.charge(100, key, "another").want(http.StatusOK, "receipt-2")
}

func TestMissingKey(t *testing.T) {
	p := &payments{}
	s := start(t, p, gateway.WithIdempotency())
	s.charge(100).want(http.StatusBadRequest, "KEY_REQUIRED")
	p.wantRuns(t, 0)
	s.do(http.MethodPost, "/v1/orders", "{}").want(http.StatusOK, "order-1") // its key is optional
}

func TestMalformedKeyNeverRuns(t *testing.T) {
	for name, headers := range map[string][]string{
		"empty":               {key, ""},
		"empty quotes":        {key, `""`},
		"too long":            {key, strings.Repeat("k", 256)},
		"not ASCII":           {key, "clé"},
		"not UTF-8":           {key, "k\xff"},
		"tab":                 {key, "a\tb"},
		"prefixed, not ASCII": {"Grpc-Metadata-" + key, "clé"},
		"good and bad":        {key, "k", key, "clé"},
		"two keys":            {key, "a", key, "b"},
		"two headers":         {key, "a", "Grpc-Metadata-" + key, "b"},
	} {
		t.Run(name, func(t *testing.T) {
			p := &payments{}
			// This method's key is optional, so a dropped key would run it.
			start(t, p, gateway.WithIdempotency()).do(http.MethodPost, "/v1/orders", "{}", headers...).
				want(http.StatusBadRequest, "KEY_INVALID")
			p.wantRuns(t, 0)
		})
	}
}

func TestReusedKey(t *testing.T) {
	p := &payments{}
	s := start(t, p, gateway.WithIdempotency())
	s.charge(100, key, "k").want(http.StatusOK, "receipt-1")
	s.charge(200, key, "k").want(http.StatusUnprocessableEntity, "KEY_REUSED").wantHeader(replayed, "")
	p.wantRuns(t, 1)
}

func TestCancelledKey(t *testing.T) {
	p, st := &payments{}, memstore.New()
	guard, err := idempotency.New(st, idempotency.SharedScope)
	check(t, err)
	_, err = guard.Cancel(t.Context(), "shared", pb.Payments_Charge_FullMethodName, "k", idempotency.WithFirstSent(time.Now()))
	check(t, err)
	front(t, backend(t, p, st), gateway.WithIdempotency()).charge(100, key, "k").want(http.StatusGone, "KEY_CANCELLED").wantHeader(replayed, "")
	p.wantRuns(t, 0)
}

func TestInProgress(t *testing.T) {
	chargeTwiceAtOnce(t, gateway.WithIdempotency()).want(http.StatusConflict, "IN_PROGRESS").wantHeader("Retry-After", "1")
}

func TestBreakageKeepsItsOwnStatus(t *testing.T) {
	p := &payments{during: func() error { return status.Error(codes.Unavailable, "the bank hung up") }}
	s := start(t, p, gateway.WithIdempotency())
	first := s.charge(100, key, "k").want(http.StatusServiceUnavailable, "OUTCOME_UNKNOWN")
	s.charge(100, key, "k").want(http.StatusServiceUnavailable, first.body).wantHeader(replayed, "").wantHeader("Retry-After", "")
	p.wantRuns(t, 1)
}

func TestFirstSentDatesTheKey(t *testing.T) {
	const firstSent = "Repeatability-First-Sent"
	p := &payments{}
	s := start(t, p, gateway.WithIdempotency())
	time.Sleep(time.Second) // a date has whole seconds, and must be later than the store
	ago := func(d time.Duration) string { return time.Now().Add(-d).UTC().Format(http.TimeFormat) }
	s.charge(100, key, "old", firstSent, ago(100*time.Hour)).want(http.StatusInternalServerError, "OUTCOME_UNKNOWN")
	s.charge(100, key, "old too", "Idempotency-Age-Ms", "360000000").want(http.StatusInternalServerError, "OUTCOME_UNKNOWN")
	s.charge(100, key, "k", firstSent, "yesterday").want(http.StatusBadRequest, firstSent)
	p.wantRuns(t, 0)
	s.charge(100, key, "k", firstSent, ago(0)).want(http.StatusOK, "receipt-1")
	s.charge(100, key, "k", firstSent, ago(100*time.Hour)).want(http.StatusOK, "receipt-1").wantHeader(replayed, "true")
}

func TestHandlerErrorsReplayWithTheirOwnStatus(t *testing.T) {
	for code, want := range map[codes.Code]int{
		codes.InvalidArgument: http.StatusBadRequest,
		codes.Aborted:         http.StatusConflict,
	} {
		p := &payments{during: func() error { return status.Error(code, "declined") }}
		s := start(t, p, gateway.WithIdempotency())
		first := s.charge(100, key, "k").want(want, "declined").wantHeader(replayed, "")
		s.charge(100, key, "k").want(want, first.body).wantHeader(replayed, "true").wantHeader("Retry-After", "")
		p.wantRuns(t, 1)
	}
}

func TestStoreUnavailable(t *testing.T) {
	p := &payments{}
	front(t, backend(t, p, downStore{memstore.New()}), gateway.WithIdempotency()).charge(100, key, "k").
		want(http.StatusServiceUnavailable, "STORE_UNAVAILABLE").wantHeader("Retry-After", "1")
	p.wantRuns(t, 0)
}

// overloaded answers as a guard does that has too much unfinished work.
type overloaded struct{ pb.PaymentsClient }

func (overloaded) Charge(context.Context, *pb.ChargeRequest, ...grpc.CallOption) (*pb.ChargeResponse, error) {
	return nil, wire.Status(engine.Overloaded, "").Err()
}

func TestOverloaded(t *testing.T) {
	mux := runtime.NewServeMux(gateway.WithIdempotency())
	check(t, pb.RegisterPaymentsHandlerClient(t.Context(), mux, overloaded{}))
	serve(t, mux).charge(100, key, "k").want(http.StatusServiceUnavailable, "OVERLOADED").wantHeader("Retry-After", "1")
}

func TestUnknownOutcomeKeepsTheStatusOfTheHandlersCode(t *testing.T) {
	p := &payments{during: func() error { return status.Error(codes.Unavailable, "no word from the bank") }}
	front(t, backend(t, p, memstore.New(), idempotency.WithRerun()), gateway.WithIdempotency()).charge(100, key, "k").
		want(http.StatusServiceUnavailable, "OUTCOME_UNKNOWN").wantHeader("Retry-After", "")
	p.wantRuns(t, 1)
}

func TestOutcomeUnknown(t *testing.T) {
	p := &payments{during: func() error { return idempotency.OutcomeUnknown(errors.New("no word from the bank")) }}
	s := start(t, p, gateway.WithIdempotency())
	for range 2 {
		s.charge(100, key, "k").want(http.StatusInternalServerError, "OUTCOME_UNKNOWN")
	}
	p.wantRuns(t, 1)
}

func TestResultLost(t *testing.T) {
	p := &payments{}
	s := front(t, backend(t, p, memstore.New(), idempotency.WithMaxAnswerSize(1)), gateway.WithIdempotency())
	s.charge(100, key, "k").want(http.StatusOK, "receipt-1")
	s.charge(100, key, "k").want(http.StatusInternalServerError, "RESULT_LOST")
	p.wantRuns(t, 1)
}

func TestRejectedDuplicate(t *testing.T) {
	p := &payments{}
	s := start(t, p, gateway.WithIdempotency())
	s.do(http.MethodPost, "/v1/orders", "{}", key, "k").want(http.StatusOK, "order-1")
	s.do(http.MethodPost, "/v1/orders", "{}", key, "k").
		want(http.StatusConflict, "DUPLICATE").want(http.StatusConflict, "order-1").wantHeader("Retry-After", "")
	p.wantRuns(t, 1)
}

func TestWithKeyHeader(t *testing.T) {
	const name = "X-Request-Key"
	p := &payments{}
	s := front(t, backend(t, p, memstore.New(), idempotency.WithKeyHeader(name)),
		gateway.WithIdempotency(gateway.WithKeyHeader(name)))
	for _, header := range []string{name, "Grpc-Metadata-" + name, key} {
		s.charge(100, header, "k").want(http.StatusOK, "receipt-1")
		s.charge(100, header, "clé").want(http.StatusBadRequest, "KEY_INVALID")
	}
	p.wantRuns(t, 1)
}

func TestBadKeyHeader(t *testing.T) {
	for _, name := range []string{"", "two words", "grpc-key", "key-bin"} {
		p := &payments{}
		start(t, p, gateway.WithIdempotency(gateway.WithKeyHeader(name))).charge(100, key, "k").
			want(http.StatusInternalServerError, "WithKeyHeader")
		p.wantRuns(t, 0)
	}
}

func TestHandlerServerIsRefused(t *testing.T) {
	p := &payments{}
	mux := runtime.NewServeMux(gateway.WithIdempotency())
	check(t, pb.RegisterPaymentsHandlerServer(t.Context(), mux, p))
	// The example has no GET route, so this one starts as generated code does.
	check(t, mux.HandlePath(http.MethodGet, "/read", func(w http.ResponseWriter, r *http.Request, _ map[string]string) {
		ctx := grpc.NewContextWithServerTransportStream(r.Context(), &runtime.ServerTransportStream{})
		if _, err := runtime.AnnotateIncomingContext(ctx, mux, r, "/test.Service/Read"); err != nil {
			t.Error(err)
		}
		w.WriteHeader(http.StatusNoContent)
	}))
	s := serve(t, mux)
	s.charge(100, key, "k").want(http.StatusInternalServerError, "HandlerServer")
	s.charge(100).want(http.StatusInternalServerError, "HandlerServer")
	p.wantRuns(t, 0)
	s.do(http.MethodGet, "/read", "", key, "k").want(http.StatusNoContent, "")
	s.do(http.MethodGet, "/read", "").want(http.StatusNoContent, "")
}
