package conformance_test

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"io"
	"log"
	"math/big"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemconnect"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/internal/wire"
)

// handler is a service, whatever its transport.
type handler func(ctx context.Context, note string) (receipt string, _ error)

// request is a call, whatever its transport.
type request struct {
	key, note string
	header    map[string]string
	as        string // the name in the client's certificate; "alice" if empty
}

func (r request) headers() http.Header {
	h := http.Header{}
	for name, value := range r.header {
		h.Set(name, value)
	}
	if r.key != "" {
		h.Set(idempotency.KeyHeader, r.key)
	}
	return h
}

// outcome is what a caller sees.
type outcome struct {
	text            string // the receipt, or the error's message
	code            codes.Code
	reason          idempotency.RefusalReason
	replayed, final bool
}

func outcomeOf(receipt string, err error, md ...map[string][]string) outcome {
	o := outcome{text: receipt, reason: idempotency.Reason(err)}
	if err != nil {
		o.text, o.code = wire.StatusOf(err).Message(), wire.StatusOf(err).Code()
	}
	for _, md := range md {
		o.replayed = o.replayed || metadata.MD(md)[wire.ReplayedHeader] != nil || http.Header(md).Get(wire.ReplayedHeader) != ""
		o.final = o.final || metadata.MD(md)[wire.FinalTrailer] != nil || http.Header(md).Get(wire.FinalTrailer) != ""
	}
	return o
}

type caller func(context.Context, request) outcome

// transport is one way of calling a guard.
type transport struct {
	name, method string
	serve        func(*testing.T, *idempotency.Guard, handler) caller
	// fail makes an error, and result what Complete and Succeeded take.
	fail   func(codes.Code, string) error
	result func(receipt string) any
}

const charge = testpb.Bank_Charge_FullMethodName

func message(receipt string) any { return &testpb.Response{Receipt: receipt} }

func connectError(code codes.Code, text string) error {
	return connect.NewError(connect.Code(code), errors.New(text))
}

var transports = []transport{
	{"grpc", charge, serveGRPC(false), status.Error, message},
	{"stream", testpb.Bank_Watch_FullMethodName, serveGRPC(true), status.Error, message},
	{"connect", charge, serveConnect(), connectError, message},
	{"connect-grpc", charge, serveConnect(connect.WithGRPC()), connectError, message},
	{"connect-grpcweb", charge, serveConnect(connect.WithGRPCWeb()), connectError, message},
	{"http", "/http/request", serveHTTP, status.Error, func(receipt string) any { return idemhttp.Response{Body: []byte(receipt)} }},
	{"do", "/jobs/charge", serveDo, status.Error, func(receipt string) any { return receipt }},
}

// certificates are self-signed, and each is trusted.
var certificates, trusted = func() (map[string]tls.Certificate, *x509.CertPool) {
	all, pool := map[string]tls.Certificate{}, x509.NewCertPool()
	for _, name := range []string{"server", "alice", "bob"} {
		public, private, _ := ed25519.GenerateKey(nil)
		template := &x509.Certificate{
			SerialNumber: big.NewInt(1), NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
			URIs: []*url.URL{{Scheme: "spiffe", Host: name}},
		}
		template.Subject.CommonName = name
		der := must(x509.CreateCertificate(rand.Reader, template, template, public, private))
		pool.AddCert(must(x509.ParseCertificate(der)))
		all[name] = tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private}
	}
	return all, pool
}()

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func tlsOf(name string) *tls.Config {
	return &tls.Config{
		Certificates: []tls.Certificate{certificates[name]}, RootCAs: trusted, ClientCAs: trusted, ClientAuth: tls.VerifyClientCertIfGiven,
	}
}

// clients makes one for each value of request.as.
func clients[C any](dial func(*tls.Config) C) map[string]C {
	return map[string]C{"": dial(tlsOf("alice")), "bob": dial(tlsOf("bob")), "nobody": dial(&tls.Config{RootCAs: trusted})}
}

type bank struct {
	testpb.UnimplementedBankServer
	h handler
}

func (b bank) Charge(ctx context.Context, req *testpb.Request) (*testpb.Response, error) {
	receipt, err := b.h(ctx, req.Note)
	if err != nil {
		return nil, err
	}
	return &testpb.Response{Receipt: receipt}, nil
}

func (b bank) Watch(req *testpb.Request, stream testpb.Bank_WatchServer) error {
	resp, err := b.Charge(stream.Context(), req)
	if err != nil {
		return err
	}
	return stream.Send(resp)
}

func serveGRPC(streaming bool) func(*testing.T, *idempotency.Guard, handler) caller {
	return func(t *testing.T, g *idempotency.Guard, h handler) caller {
		lis := must(net.Listen("tcp", "127.0.0.1:0"))
		srv := grpc.NewServer(grpc.Creds(credentials.NewTLS(tlsOf("server"))),
			grpc.ChainUnaryInterceptor(recovery.UnaryServerInterceptor(), g.UnaryServerInterceptor()),
			grpc.ChainStreamInterceptor(recovery.StreamServerInterceptor(), g.StreamServerInterceptor()))
		testpb.RegisterBankServer(srv, bank{h: h})
		go func() { _ = srv.Serve(lis) }()
		t.Cleanup(srv.Stop)
		banks := clients(func(c *tls.Config) testpb.BankClient {
			conn := must(grpc.NewClient(lis.Addr().String(), grpc.WithTransportCredentials(credentials.NewTLS(c))))
			t.Cleanup(func() { _ = conn.Close() })
			return testpb.NewBankClient(conn)
		})
		return func(ctx context.Context, r request) outcome {
			for name, values := range r.headers() {
				ctx = metadata.AppendToOutgoingContext(ctx, name, values[0])
			}
			var header, trailer metadata.MD
			if !streaming {
				resp, err := banks[r.as].Charge(ctx, &testpb.Request{Note: r.note}, grpc.Header(&header), grpc.Trailer(&trailer))
				return outcomeOf(resp.GetReceipt(), err, header, trailer)
			}
			stream, err := banks[r.as].Watch(ctx, &testpb.Request{Note: r.note}, grpc.Header(&header), grpc.Trailer(&trailer))
			var receipts string
			for err == nil {
				var resp *testpb.Response
				resp, err = stream.Recv()
				receipts += resp.GetReceipt()
			}
			if errors.Is(err, io.EOF) {
				err = nil
			}
			return outcomeOf(receipts, err, header, trailer)
		}
	}
}

// listen starts an HTTP/2 server, which recovers from panics as any does.
func listen(t *testing.T, h http.Handler) (string, map[string]*http.Client) {
	srv := httptest.NewUnstartedServer(h)
	srv.EnableHTTP2, srv.TLS, srv.Config.ErrorLog = true, tlsOf("server"), log.New(io.Discard, "", 0)
	srv.StartTLS()
	t.Cleanup(func() { srv.CloseClientConnections(); srv.Close() })
	return srv.URL, clients(func(c *tls.Config) *http.Client {
		return &http.Client{Transport: &http.Transport{TLSClientConfig: c, ForceAttemptHTTP2: true}}
	})
}

func serveConnect(opts ...connect.ClientOption) func(*testing.T, *idempotency.Guard, handler) caller {
	return func(t *testing.T, g *idempotency.Guard, h handler) caller {
		base, clients := listen(t, idemconnect.WithTLSState(
			connect.NewUnaryHandlerSimple(charge, bank{h: h}.Charge, connect.WithInterceptors(idemconnect.NewInterceptor(g)))))
		return func(ctx context.Context, r request) outcome {
			req := connect.NewRequest(&testpb.Request{Note: r.note})
			for name, values := range r.headers() {
				req.Header()[name] = values
			}
			resp, err := connect.NewClient[testpb.Request, testpb.Response](clients[r.as], base+charge, opts...).CallUnary(ctx, req)
			if e, ok := errors.AsType[*connect.Error](err); ok {
				return outcomeOf("", err, e.Meta())
			}
			return outcomeOf(resp.Msg.Receipt, nil, resp.Header(), resp.Trailer())
		}
	}
}

// undone is NotExecuted, in a form that an HTTP handler can tell.
type undone struct{ wire.Wrapped }

func notExecuted(err error) error { return undone{wire.Wrapped{Err: idempotency.NotExecuted(err)}} }

func serveHTTP(t *testing.T, g *idempotency.Guard, h handler) caller {
	base, clients := listen(t, idemhttp.Middleware(g)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		text, err := h(r.Context(), string(must(io.ReadAll(r.Body))))
		if errors.As(err, new(undone)) {
			idemhttp.NotExecuted(r)
		}
		if err != nil {
			text = wire.StatusOf(err).Message()
			w.WriteHeader(wire.HTTPStatus(wire.StatusOf(err).Code()))
		}
		_, _ = io.WriteString(w, text)
	})))
	return func(ctx context.Context, r request) outcome {
		req := must(http.NewRequestWithContext(ctx, http.MethodPost, base+"/charges", strings.NewReader(r.note)))
		req.Header = r.headers()
		resp, err := clients[r.as].Do(req)
		if err != nil {
			return outcomeOf("", err)
		}
		defer resp.Body.Close()
		body := must(io.ReadAll(resp.Body))
		o := outcomeOf(string(body), nil, resp.Header)
		o.reason = idempotency.RefusalReason(resp.Header.Get("Idempotent-Reason"))
		if o.code = wire.CodeOfHTTP(resp.StatusCode); resp.Header.Get("Content-Type") == "application/problem+json" {
			var problem struct{ Detail, Reason string }
			if err := json.Unmarshal(body, &problem); err != nil {
				t.Error(err)
			}
			if o.text = problem.Detail; problem.Reason != string(o.reason) {
				t.Errorf("the body has the reason %q, and the header %q", problem.Reason, o.reason)
			}
		}
		return o
	}
}

// serveDo cannot tell a replay, so the suite does not ask it to.
func serveDo(_ *testing.T, g *idempotency.Guard, h handler) caller {
	return func(ctx context.Context, r request) (o outcome) {
		defer func() {
			if recover() != nil {
				o = outcome{code: codes.Internal}
			}
		}()
		op := idempotency.Operation{Scope: "shared", Name: "/jobs/charge", Key: r.key, Request: r.note}
		receipt, err := idempotency.Do(ctx, g, op, func(ctx context.Context) (string, error) { return h(ctx, r.note) })
		o = outcomeOf(receipt, err)
		o.final = idempotency.IsFinal(err)
		return o
	}
}
