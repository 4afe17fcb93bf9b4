package integration

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"connectrpc.com/connect"
	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"

	pb "github.com/idempotency/idempotency/examples/payments/paymentsv1"
	"github.com/idempotency/idempotency/gateway"
	"github.com/idempotency/idempotency/idemconnect"
	"github.com/idempotency/idempotency/internal/wire"
	"github.com/idempotency/idempotency/store/memstore"
)

// rpcProgram is a generated handler of Connect's or gRPC's.
type rpcProgram struct {
	Header, Trailer [][2]string
	OnResult        bool // whether Connect's sets them on its response or error, or else on its CallInfo
	Code            codes.Code
	Detail          bool
	Plain, Panic    bool // whether it fails with a plain error, or panics
	Size            int
}

func newRPCProgram(random *rand.Rand) rpcProgram {
	pairs := func() (pairs [][2]string) {
		for range random.IntN(3) {
			pairs = append(pairs, pick(random, [2]string{"Cost", "2"}, [2]string{"Cost", "1"}, [2]string{"Receipt-Bin", "AP8"}, [2]string{"Retry-After", "7"}))
		}
		return pairs
	}
	p := rpcProgram{Header: pairs(), Trailer: pairs(), OnResult: random.IntN(2) == 0, Detail: random.IntN(2) == 0, Size: pick(random, 0, 40, 6000)}
	p.Code = pick(random, codes.OK, codes.OK, codes.Code(1+random.IntN(16)))
	if p.Code == codes.Unknown || random.IntN(10) == 0 {
		p.Code, p.Plain, p.Panic = codes.Unknown, random.IntN(2) == 0, random.IntN(2) == 0
	}
	return p
}

type payments struct {
	pb.UnimplementedPaymentsServer
	program atomic.Pointer[rpcProgram]
	runs    atomic.Int32
	seen    atomic.Value // by the handler
	outside atomic.Value // by an earlier interceptor
}

func (s *payments) begin(seen ...any) (*rpcProgram, *pb.ChargeResponse) {
	s.runs.Add(1)
	s.seen.Store(fmt.Sprintln(seen...))
	p := s.program.Load()
	return p, &pb.ChargeResponse{ReceiptId: strings.Repeat("x", p.Size)}
}

func add(h http.Header, pairs [][2]string) {
	for _, pair := range pairs {
		h.Add(pair[0], pair[1])
	}
}

func (s *payments) connect(ctx context.Context, req *connect.Request[pb.ChargeRequest]) (*connect.Response[pb.ChargeResponse], error) {
	info, _ := connect.CallInfoForHandlerContext(ctx)
	p, msg := s.begin(req.Msg, req.Header(), req.Spec(), req.Peer().Protocol, req.HTTPMethod(), info.RequestHeader(), info.Spec())
	resp, e := connect.NewResponse(msg), connect.NewError(connect.Code(p.Code), errors.New("no"))
	header, trailer := info.ResponseHeader(), info.ResponseTrailer()
	switch {
	case p.OnResult && p.Code == codes.OK:
		header, trailer = resp.Header(), resp.Trailer()
	case p.OnResult:
		trailer = e.Meta()
	}
	add(header, p.Header)
	add(trailer, p.Trailer)
	if detail, err := connect.NewErrorDetail(&pb.ChargeResponse{ReceiptId: "detail"}); err == nil && p.Detail {
		e.AddDetail(detail)
	}
	switch {
	case p.Panic:
		panic("bug")
	case p.Plain:
		return nil, errors.New("no")
	case p.Code != codes.OK:
		return nil, e
	default:
		return resp, nil
	}
}

func (s *payments) Charge(ctx context.Context, req *pb.ChargeRequest) (*pb.ChargeResponse, error) {
	md, _ := metadata.FromIncomingContext(ctx)
	p, resp := s.begin(req, md)
	for _, pair := range p.Header {
		_ = grpc.SetHeader(ctx, metadata.Pairs(pair[:]...))
	}
	for _, pair := range p.Trailer {
		_ = grpc.SetTrailer(ctx, metadata.Pairs(pair[:]...))
	}
	st := status.New(p.Code, "no")
	if p.Detail {
		st = wire.WithDetail(st, &pb.ChargeResponse{ReceiptId: "detail"})
	}
	if p.Plain {
		return nil, errors.New("no")
	}
	return resp, st.Err()
}

// compare runs generated programs, each with no key, with one, and with that one again.
func (s *payments) compare(t *testing.T, call func(p rpcProgram, key string) response) {
	random := seeded(t)
	for i := range 3 * *programsPerServer {
		p := newRPCProgram(random)
		s.program.Store(&p)
		visitWith := func(key string) visit {
			s.seen.Store("")
			s.outside.Store("")
			got := call(p, key)
			return visit{got, s.seen.Load().(string), s.outside.Load().(string), s.runs.Swap(0)}
		}
		what, broke := fmt.Sprintf("%+v: ", p), wire.Breakage.Has(p.Code)
		want, first, retry := visitWith(""), visitWith(strconv.Itoa(i)), visitWith(strconv.Itoa(i))
		first.reason = ""
		wantSame(t, what+"the first call", first, want)
		wantSame(t, what+"the retry's marks", []any{retry.runs, retry.replayed, retry.reason == "OUTCOME_UNKNOWN"}, []any{int32(0), !broke, broke})
		if !p.Panic { // After a panic, the retry gets the guard's refusal.
			wantSame(t, what+"the retry", retry.answer, first.answer)
		}
	}
}

// describe leaves out the detail that has the guard's reason.
func describe(st *status.Status) (text string) {
	for _, detail := range st.Proto().GetDetails() {
		if !strings.HasSuffix(detail.GetTypeUrl(), "ErrorInfo") {
			text += fmt.Sprintf("%s %x, ", detail.GetTypeUrl(), detail.GetValue())
		}
	}
	return fmt.Sprint(text, st.Code(), " ", st.Message())
}

func TestAFirstConnectCallCannotTellThatItIsGuarded(t *testing.T) {
	const method = "/shop.Shop/Charge"
	for name, options := range map[string][]connect.ClientOption{
		"connect": nil, "connect in JSON": {connect.WithProtoJSON()}, "grpc": {connect.WithGRPC()}, "grpcweb": {connect.WithGRPCWeb()},
	} {
		for _, protocol := range protocols {
			t.Run(name+"/"+protocol, func(t *testing.T) {
				s := new(payments)
				watch := connect.UnaryInterceptorFunc(func(next connect.UnaryFunc) connect.UnaryFunc {
					return func(ctx context.Context, req connect.AnyRequest) (connect.AnyResponse, error) {
						resp, err := next(ctx, req)
						if err == nil {
							s.outside.Store(fmt.Sprint(resp.Any()))
						} else {
							s.outside.Store(describe(wire.StatusOf(err)))
						}
						return resp, err
					}
				})
				at := serve(t, protocol, usual{otel: true}.traced(connect.NewUnaryHandler(method, s.connect,
					connect.WithRecover(func(context.Context, connect.Spec, http.Header, any) error { return errors.New("recovered") }),
					connect.WithInterceptors(watch, idemconnect.NewInterceptor(newGuard(t, memstore.New()))))))
				client := connect.NewClient[pb.ChargeRequest, pb.ChargeResponse](at.Client(), at.URL+method, options...)

				s.compare(t, func(_ rpcProgram, key string) (got response) {
					req := connect.NewRequest(new(pb.ChargeRequest))
					if key != "" {
						req.Header().Set("Idempotency-Key", key)
					}
					var header, trailer http.Header
					resp, err := client.CallUnary(t.Context(), req)
					if e, failed := errors.AsType[*connect.Error](err); failed {
						header, got.Body, got.reason = e.Meta(), describe(wire.StatusOf(err)), string(wire.ReasonIn(err))
					} else {
						header, trailer, got.Body = resp.Header(), resp.Trailer(), resp.Msg.GetReceiptId()
					}
					got.Header, got.Trailer, got.replayed = withoutGuards(header), withoutGuards(trailer), header.Get("Idempotent-Replayed") == "true"
					got.Header.Del("Content-Length") // which the reason adds to, as it does to the next
					got.Header.Del("Grpc-Status-Details-Bin")
					return got
				})
			})
		}
	}
}

func (s *payments) gateway(t *testing.T, opts ...grpc.ServerOption) http.Handler {
	server := grpc.NewServer(opts...)
	pb.RegisterPaymentsServer(server, s)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	conn, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy(), grpc.WithAuthority("shop"))
	check(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	mux := runtime.NewServeMux(gateway.WithIdempotency())
	check(t, pb.RegisterPaymentsHandler(t.Context(), mux, conn))
	return usual{recovery: true, otel: true}.around(mux)
}

func TestAFirstGatewayCallCannotTellThatItIsGuarded(t *testing.T) {
	for _, protocol := range protocols {
		t.Run(protocol, func(t *testing.T) {
			s := new(payments)
			// The method needs a key, so a call without one goes to a server that has no guard.
			unguarded := serve(t, protocol, s.gateway(t))
			guarded := serve(t, protocol, s.gateway(t, grpc.UnaryInterceptor(newGuard(t, memstore.New()).UnaryServerInterceptor())))

			s.compare(t, func(p rpcProgram, key string) response {
				at := guarded
				if key == "" {
					at = unguarded
				}
				accepted := "trailers"
				if p.Detail { // which grpc-gateway garbles in a trailer, with or without a guard
					accepted = ""
				}
				got := at.send("POST /v1/charges", key, "{}", "TE", accepted, "X-Forwarded-Host", "shop")
				if got.Status != http.StatusOK {
					st := new(spb.Status)
					check(t, protojson.Unmarshal([]byte(got.Body), st))
					got.Body = describe(status.FromProto(st))
				}
				got.Header.Del("Content-Length")
				got.Header.Del("Grpc-Metadata-Content-Type") // a trailer, if gRPC has sent no headers
				got.Trailer.Del("Grpc-Trailer-Content-Type")
				if wire.Breakage.Has(p.Code) { // Over gRPC, the guard drops the metadata of a handler that broke.
					got.Header, got.Trailer = nil, nil
				}
				return got
			})
		})
	}
}
