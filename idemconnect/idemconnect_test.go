package idemconnect_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"

	"connectrpc.com/connect"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemconnect"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/internal/wire"
	"github.com/idempotency/idempotency/store/memstore"
)

const charge = testpb.Bank_Charge_FullMethodName

type (
	request  = connect.Request[testpb.Request]
	response = connect.Response[testpb.Response]
	handler  = func(context.Context, *request) (*response, error)
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func newGuard(opts ...idempotency.Option) *idempotency.Guard {
	return must(idempotency.New(memstore.New(), idempotency.SharedScope, append(opts, idempotency.WithLogger(slog.New(slog.DiscardHandler)))...))
}

// site is a server, and what it has seen.
type site struct {
	*httptest.Server
	mu         sync.Mutex
	runs       int
	keys, ages []string
	lose       int // how many of the next responses are lost
}

func serve(t *testing.T, h handler, interceptors ...connect.Interceptor) *site {
	s := &site{}
	inner := connect.NewUnaryHandler(charge, func(ctx context.Context, req *request) (*response, error) {
		s.runs++
		return h(ctx, req)
	}, connect.WithInterceptors(interceptors...))
	s.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.keys, s.ages = append(s.keys, r.Header.Get("Idempotency-Key")), append(s.ages, r.Header.Get("Idempotency-Age-Ms"))
		if s.lose--; s.lose >= 0 {
			inner.ServeHTTP(httptest.NewRecorder(), r)
			panic(http.ErrAbortHandler)
		}
		inner.ServeHTTP(w, r)
	}))
	t.Cleanup(s.Close)
	return s
}

func (s *site) client(opts ...connect.ClientOption) *connect.Client[testpb.Request, testpb.Response] {
	return connect.NewClient[testpb.Request, testpb.Response](s.Client(), s.URL+charge, opts...)
}

func (s *site) loseNext(n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lose = n
}

// want checks the handler's runs, and how many calls came and with how many keys.
func (s *site) want(t *testing.T, runs, calls, keys int) {
	t.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.runs != runs || len(s.keys) != calls || len(slices.Compact(slices.Clone(s.keys))) != keys {
		t.Errorf("got %d runs for the keys %q, want %d runs, %d calls and %d keys", s.runs, s.keys, runs, calls, keys)
	}
}

func pay(context.Context, *request) (*response, error) {
	return connect.NewResponse(&testpb.Response{Receipt: "paid"}), nil
}

func newRequest(note, key string) *request {
	req := connect.NewRequest(&testpb.Request{Note: note})
	if key != "" {
		req.Header().Set(idempotency.KeyHeader, key)
	}
	return req
}

const binary = "\xff\x00"

// rich and richBank answer alike, with all that an answer can have.
func rich(ctx context.Context, req *request) (*response, error) {
	info, _ := connect.CallInfoForHandlerContext(ctx)
	info.ResponseHeader()["H"] = []string{"b", "a"}
	info.ResponseTrailer().Set("T-Bin", connect.EncodeBinaryHeader([]byte(binary)))
	if req.Msg.Note == "decline" {
		e := connect.NewError(connect.CodeNotFound, errors.New("no é"))
		e.AddDetail(must(connect.NewErrorDetail(&testpb.Response{Receipt: "why"})))
		e.Meta().Set("M", "1")
		return nil, fmt.Errorf("wrapped: %w", e)
	}
	resp := connect.NewResponse(&testpb.Response{Receipt: "paid" + req.Header().Get(idempotency.KeyHeader)})
	resp.Trailer().Set("M", "1")
	resp.Header().Set("Content-Length", "99") // as in a response that came from a client
	return resp, nil
}

type richBank struct {
	testpb.UnimplementedBankServer
	runs int
}

func (b *richBank) Charge(ctx context.Context, req *testpb.Request) (*testpb.Response, error) {
	b.runs++
	_ = grpc.SetHeader(ctx, metadata.Pairs("h", "b", "h", "a"))
	_ = grpc.SetTrailer(ctx, metadata.Pairs("t-bin", binary, "m", "1"))
	if req.Note == "decline" {
		return nil, must(status.New(codes.NotFound, "no é").WithDetails(&testpb.Response{Receipt: "why"})).Err()
	}
	return &testpb.Response{Receipt: "paid"}, nil
}

func describe(receipt string, err error, h, t, m, replayed []string) string {
	if err != nil {
		st := wire.StatusOf(err)
		receipt = fmt.Sprint(st.Code(), " ", st.Message())
		for _, detail := range st.Details() {
			receipt += " " + detail.(*testpb.Response).Receipt
		}
	}
	return fmt.Sprintf("%s %q %q %q %v", receipt, h, t, m, replayed)
}

func TestAnswersReplayExactlyThroughAnyProtocol(t *testing.T) {
	guard, bank := newGuard(), &richBank{}
	s := serve(t, rich, idemconnect.NewInterceptor(guard))
	lis, srv := must(net.Listen("tcp", "127.0.0.1:0")), grpc.NewServer(grpc.UnaryInterceptor(guard.UnaryServerInterceptor()))
	testpb.RegisterBankServer(srv, bank)
	go func() { _ = srv.Serve(lis) }()
	defer srv.Stop()
	conn := must(grpc.NewClient(lis.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials())))
	defer conn.Close()

	through := func(opts ...connect.ClientOption) func(note, key string) string {
		return func(note, key string) string {
			var header, trailer http.Header
			var receipt string
			resp, err := s.client(opts...).CallUnary(t.Context(), newRequest(note, key))
			if e, ok := errors.AsType[*connect.Error](err); ok {
				header, trailer = e.Meta(), e.Meta()
			} else {
				receipt, header, trailer = resp.Msg.Receipt, resp.Header(), resp.Trailer()
			}
			decoded := string(must(connect.DecodeBinaryHeader(trailer.Get("T-Bin"))))
			return describe(receipt, err, header["H"], []string{decoded}, trailer["M"], header["Idempotent-Replayed"])
		}
	}
	ways := map[string]func(note, key string) string{
		"connect": through(), "json": through(connect.WithProtoJSON()), "grpc": through(connect.WithGRPC()), "web": through(connect.WithGRPCWeb()),
		"grpc-go": func(note, key string) string {
			var header, trailer metadata.MD
			resp, err := testpb.NewBankClient(conn).Charge(idempotency.ContextWithKey(t.Context(), key),
				&testpb.Request{Note: note}, grpc.Header(&header), grpc.Trailer(&trailer))
			return describe(resp.GetReceipt(), err, header["h"], trailer["t-bin"], trailer["m"], header[idempotency.ReplayedHeader])
		},
	}
	for note, want := range map[string]string{"": "paid", "decline": "NotFound no é why"} {
		want += ` ["b" "a"] ["\xff\x00"] ["1"] `
		for name, first := range ways {
			if got := first(note, name+note); got != want+"[]" {
				t.Errorf("%s got %s, want %s[]", name, got, want)
			}
			for other, retry := range ways {
				if got := retry(note, name+note); got != want+"[true]" {
					t.Errorf("%s after %s got %s, want %s[true]", other, name, got, want)
				}
			}
		}
	}
	if s.want(t, 8, 48, 10); bank.runs != 2 {
		t.Errorf("grpc-go's handler ran %d times", bank.runs)
	}
}

func TestOuterHeadersAreFreshAndCredentialsAreNotStored(t *testing.T) {
	calls := 0
	outer := connect.UnaryInterceptorFunc(func(next connect.UnaryFunc) connect.UnaryFunc {
		return func(ctx context.Context, req connect.AnyRequest) (connect.AnyResponse, error) {
			calls++
			info, _ := connect.CallInfoForHandlerContext(ctx)
			info.ResponseHeader().Set("Request-Id", fmt.Sprint(calls))
			resp, err := next(ctx, req)
			resp.Header().Set("Seen", req.Header().Get(idempotency.KeyHeader)+resp.Any().(*testpb.Response).Receipt)
			return resp, err
		}
	})
	s := serve(t, func(ctx context.Context, req *request) (*response, error) {
		info, _ := connect.CallInfoForHandlerContext(ctx)
		info.ResponseHeader().Set("Set-Cookie", "s=1")
		return pay(ctx, req)
	}, outer, idemconnect.NewInterceptor(newGuard()))
	for _, want := range []string{"[1] [s=1] [kpaid]", "[2] [] [kpaid]"} {
		h := must(s.client().CallUnary(t.Context(), newRequest("", "k"))).Header()
		if got := fmt.Sprint(h["Request-Id"], h["Set-Cookie"], h["Seen"]); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestAStreamRefusesAKey(t *testing.T) {
	const watch = testpb.Bank_Watch_FullMethodName
	srv := httptest.NewServer(connect.NewServerStreamHandler(watch, func(_ context.Context, _ *request, s *connect.ServerStream[testpb.Response]) error {
		return s.Send(&testpb.Response{})
	}, connect.WithInterceptors(idemconnect.NewInterceptor(newGuard(idempotency.ForMethod(watch))))))
	defer srv.Close()
	client := connect.NewClient[testpb.Request, testpb.Response](srv.Client(), srv.URL+watch, connect.WithInterceptors(idemconnect.NewClientInterceptor()))
	for ctx, want := range map[context.Context]idempotency.RefusalReason{t.Context(): "", idempotency.ContextWithKey(t.Context(), "k"): idempotency.ReasonKeyInvalid} {
		stream := must(client.CallServerStream(ctx, newRequest("", "")))
		if got := stream.Receive(); got != (want == "") || idempotency.Reason(stream.Err()) != want {
			t.Errorf("got a message: %v, and %v; want the reason %q", got, stream.Err(), want)
		}
		_ = stream.Close()
	}
}

var noBackoff = retry.WithBackoff(retry.BackoffLinear(0))

func TestRetriesKeepTheKey(t *testing.T) {
	s := serve(t, pay, idemconnect.NewInterceptor(newGuard()))
	client := s.client(connect.WithInterceptors(idemconnect.NewRetryInterceptor(noBackoff)))
	s.loseNext(2)
	req := newRequest("", "")
	if resp := must(client.CallUnary(t.Context(), req)); resp.Header().Get(idempotency.ReplayedHeader) != "true" {
		t.Errorf("got the headers %v", resp.Header())
	}
	if s.want(t, 1, 3, 1); s.ages[0] != "0" || s.ages[1] == "0" || s.ages[2] == "" {
		t.Errorf("got the ages %q", s.ages)
	}
	must(client.CallUnary(t.Context(), req)) // after a success, a new operation
	s.want(t, 2, 4, 2)
}

func TestAnAnswerIsNotRetried(t *testing.T) {
	for _, opts := range [][]connect.ClientOption{nil, {connect.WithGRPC()}, {connect.WithGRPCWeb()}} {
		s := serve(t, func(context.Context, *request) (*response, error) {
			return nil, connect.NewError(connect.CodeResourceExhausted, errors.New("no funds"))
		}, idemconnect.NewInterceptor(newGuard()))
		_, err := s.client(append(opts, connect.WithInterceptors(idemconnect.NewRetryInterceptor(noBackoff)))...).CallUnary(t.Context(), newRequest("", ""))
		if s.want(t, 1, 1, 1); connect.CodeOf(err) != connect.CodeResourceExhausted || !connect.IsWireError(err) {
			t.Errorf("got %v", err)
		}
	}
}

func TestAFailedCallCanBeResumed(t *testing.T) {
	s := serve(t, pay, idemconnect.NewInterceptor(newGuard()))
	client := s.client(connect.WithInterceptors(idemconnect.NewClientInterceptor()))
	s.loseNext(1)
	req := newRequest("", "")
	_, err := client.CallUnary(t.Context(), req)
	key, ok := idempotency.KeyFromError(err)
	if s.want(t, 1, 1, 1); !ok || key != s.keys[0] || connect.CodeOf(err) != connect.CodeUnavailable {
		t.Fatalf("%v has the key %q, and %q was sent", err, key, s.keys)
	}
	must(client.CallUnary(t.Context(), req))
	ctx := idempotency.ContextWithKey(t.Context(), key)
	must(client.CallUnary(ctx, newRequest("", "")))
	_, err = client.CallUnary(ctx, newRequest("another", ""))
	if s.want(t, 1, 4, 1); idempotency.Reason(err) != idempotency.ReasonKeyReused || slices.Contains(s.ages[1:], "0") || slices.Contains(s.ages, "") {
		t.Errorf("got %v, with the ages %q", err, s.ages)
	}

	_, err = client.CallUnary(ctx, newRequest("", "a second key"))
	if s.want(t, 1, 4, 1); idempotency.Reason(err) != idempotency.ReasonKeyInvalid || connect.CodeOf(err) != connect.CodeInvalidArgument {
		t.Errorf("got %v", err)
	}
}

func TestAnUnguardedServerGetsACallOnce(t *testing.T) {
	s := serve(t, pay)
	client := s.client(connect.WithInterceptors(idemconnect.NewRetryInterceptor(noBackoff)))
	must(client.CallUnary(t.Context(), newRequest("", "")))
	s.loseNext(1) // on a used connection, where net/http would resend a POST that has a key
	if _, err := client.CallUnary(t.Context(), newRequest("", "")); err == nil {
		t.Error("the lost call succeeded")
	}
	s.want(t, 2, 2, 2)
}

func TestClientOptions(t *testing.T) {
	opts := []idempotency.Option{idempotency.WithKeyHeader("X-Key"), idempotency.WithKeyField("request_id")}
	s := serve(t, func(ctx context.Context, req *request) (*response, error) {
		call, _ := idempotency.FromContext(ctx)
		return connect.NewResponse(&testpb.Response{Lines: []string{call.Key, req.Msg.RequestId, req.Header().Get("For-Grpc")}}), nil
	}, idemconnect.NewInterceptor(newGuard(opts...)))
	client := s.client(connect.WithInterceptors(idemconnect.NewClientInterceptor(opts...), idemconnect.NewRetryInterceptor(noBackoff)))
	s.loseNext(1)
	req := newRequest("", "")
	got := must(client.CallUnary(metadata.AppendToOutgoingContext(t.Context(), "for-grpc", "secret"), req)).Msg.Lines
	if s.want(t, 1, 2, 1); got[0] == "" || got[1] != got[0] || got[2] != "" || req.Msg.RequestId != "" {
		t.Errorf("the handler saw %q, and the caller's request has %q", got, req.Msg.RequestId)
	}
}

func TestARerunRepeatsNoDownstreamCall(t *testing.T) {
	bank := serve(t, pay, idemconnect.NewInterceptor(newGuard()))
	toBank := bank.client(connect.WithInterceptors(idemconnect.NewClientInterceptor()))
	shop := serve(t, func(ctx context.Context, req *request) (*response, error) {
		return toBank.CallUnary(ctx, req) // with the caller's own request, as a proxy does
	}, idemconnect.NewInterceptor(newGuard(idempotency.WithRerun())))
	bank.loseNext(1)
	if _, err := shop.client().CallUnary(t.Context(), newRequest("", "k")); idempotency.Reason(err) != idempotency.ReasonOutcomeUnknown {
		t.Errorf("got %v", err)
	}
	resp := must(shop.client().CallUnary(t.Context(), newRequest("", "k")))
	shop.want(t, 2, 2, 1)
	if bank.want(t, 1, 2, 1); bank.keys[0] == "k" || resp.Header().Get(idempotency.ReplayedHeader) != "" {
		t.Errorf("the bank got the key %q, and the caller the headers %v", bank.keys[0], resp.Header())
	}
}

func TestReasonIsFoundInAWrappedError(t *testing.T) {
	s := serve(t, pay, idemconnect.NewInterceptor(newGuard(idempotency.WithRequiredKey())))
	_, err := s.client().CallUnary(t.Context(), newRequest("", ""))
	for _, err := range []error{err, fmt.Errorf("pay: %w", err), connect.NewError(connect.CodeInternal, err), errors.Join(context.Canceled, err)} {
		if got := idempotency.Reason(err); got != idempotency.ReasonKeyRequired {
			t.Errorf("%v has the reason %q", err, got)
		}
	}
}

func TestAnInterceptorOnTheWrongSideFails(t *testing.T) {
	s := serve(t, pay, idemconnect.NewClientInterceptor())
	for want, client := range map[string]*connect.Client[testpb.Request, testpb.Response]{
		"does not guard a handler": s.client(), "is for handlers": s.client(connect.WithInterceptors(idemconnect.NewInterceptor(newGuard()))),
	} {
		if _, err := client.CallUnary(t.Context(), newRequest("", "")); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	s.want(t, 0, 1, 1)
}
