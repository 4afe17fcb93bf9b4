package simulation

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"

	"connectrpc.com/connect"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemconnect"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// Names from docs/clients.md.
const (
	ageHeader    = "idempotency-age-ms"
	finalTrailer = "idempotent-final"
)

// handler is a service, whatever its transport.
type handler func(context.Context) (string, *failure)

// reply is what a caller, or the caller of a step, gets.
type reply struct {
	code codes.Code
	text string // the result, or the error's message
	// final says that the reply is given as the answer.
	final bool
}

func replyOf(result string, err error, marked bool) reply {
	if err == nil {
		return reply{codes.OK, result, true}
	}
	st := status.Convert(err)
	return reply{st.Code(), st.Message(), marked}
}

// transport is one way of calling a guard. None has a network: the handler runs on
// its caller's goroutine, and so does a panic.
type transport struct {
	name, method string
	// call sends header, which is empty for a call with no key.
	call func(ctx context.Context, g *idempotency.Guard, header metadata.MD, h handler) reply
	// response makes what Complete and Succeeded take.
	response         func(result string) any
	dates, completes bool // it can give a key's age; its handler can call Complete
	rewords5xx       bool // it replaces the text of an error that leaves the key listed
	waitsForSave     bool // it never replies while the answer is being saved
}

const (
	chargeMethod = testpb.Bank_Charge_FullMethodName
	watchMethod  = testpb.Bank_Watch_FullMethodName
	jobName      = "/jobs/charge"
)

func message(result string) any { return &testpb.Response{Receipt: result} }
func text(result string) any    { return result }
func body(result string) any    { return idemhttp.Response{Body: []byte(result)} }

var transports = []transport{
	{name: "gRPC", method: chargeMethod, call: callUnary, response: message, dates: true, completes: true},
	{name: "Do", method: jobName, call: callDo, response: text, completes: true, waitsForSave: true},
	{name: "HTTP", method: "/http/request", call: callHTTP, response: body, dates: true, completes: true, rewords5xx: true},
	{name: "Connect", method: chargeMethod, call: callConnect, response: message, dates: true, completes: true},
	{name: "stream", method: watchMethod, call: callStream, response: message, dates: true},
}

// trailers is the server's side of a gRPC call.
type trailers struct {
	method string
	mu     sync.Mutex
	md     metadata.MD
}

func incoming(ctx context.Context, method string, header metadata.MD) (context.Context, *trailers) {
	t := &trailers{method: method}
	return grpc.NewContextWithServerTransportStream(metadata.NewIncomingContext(ctx, header), t), t
}

func (t *trailers) Method() string             { return t.method }
func (*trailers) SetHeader(metadata.MD) error  { return nil }
func (*trailers) SendHeader(metadata.MD) error { return nil }

func (t *trailers) SetTrailer(md metadata.MD) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.md = metadata.Join(t.md, md)
	return nil
}

// serveUnary gives req to the guard's interceptor, as a gRPC server would.
func serveUnary(ctx context.Context, g *idempotency.Guard, header metadata.MD, req *testpb.Request, h handler) (string, metadata.MD, error) {
	ctx, sent := incoming(ctx, chargeMethod, header)
	info := &grpc.UnaryServerInfo{Server: testpb.UnimplementedBankServer{}, FullMethod: chargeMethod}
	resp, err := g.UnaryServerInterceptor()(ctx, req, info, func(ctx context.Context, _ any) (any, error) {
		result, f := h(ctx)
		if f != nil {
			return nil, f.error
		}
		return message(result), nil
	})
	if err != nil {
		return "", sent.md, err
	}
	return resp.(*testpb.Response).GetReceipt(), sent.md, nil
}

func callUnary(ctx context.Context, g *idempotency.Guard, header metadata.MD, h handler) reply {
	result, trailer, err := serveUnary(ctx, g, header, &testpb.Request{}, h)
	return replyOf(result, err, trailer[finalTrailer] != nil)
}

type serverStream struct {
	*trailers
	ctx      context.Context
	received string
}

func (s *serverStream) Context() context.Context  { return s.ctx }
func (s *serverStream) SetTrailer(md metadata.MD) { _ = s.trailers.SetTrailer(md) }
func (*serverStream) RecvMsg(any) error           { return nil } // the request is empty

func (s *serverStream) SendMsg(m any) error {
	s.received += m.(*testpb.Response).GetReceipt()
	return nil
}

func callStream(ctx context.Context, g *idempotency.Guard, header metadata.MD, h handler) reply {
	s := &serverStream{}
	s.ctx, s.trailers = incoming(ctx, watchMethod, header)
	info := &grpc.StreamServerInfo{FullMethod: watchMethod, IsServerStream: true}
	err := g.StreamServerInterceptor()(testpb.UnimplementedBankServer{}, s, info, func(_ any, stream grpc.ServerStream) error {
		result, f := h(stream.Context())
		if f != nil {
			return f.error
		}
		return stream.SendMsg(message(result))
	})
	return replyOf(s.received, err, s.md[finalTrailer] != nil)
}

func callDo(ctx context.Context, g *idempotency.Guard, header metadata.MD, h handler) reply {
	op := idempotency.Operation{Scope: scope, Name: jobName, Key: key, Request: "order"}
	var opts []idempotency.Option
	if len(header) == 0 {
		opts = append(opts, idempotency.Off())
	}
	result, err := idempotency.Do(ctx, g, op, func(ctx context.Context) (string, error) {
		result, f := h(ctx)
		return result, f.cause()
	}, opts...)
	return replyOf(result, err, idempotency.IsFinal(err))
}

// inProcess is an HTTP client's transport, which adds header and calls a handler.
type inProcess struct {
	http.Handler
	header metadata.MD
}

func (p inProcess) Do(r *http.Request) (*http.Response, error) { return p.serve(r).Result(), nil }

func (p inProcess) serve(r *http.Request) *httptest.ResponseRecorder {
	for name, values := range p.header {
		r.Header.Set(name, values[0])
	}
	w := httptest.NewRecorder()
	p.ServeHTTP(w, r)
	return w
}

// statusMessage keeps an error's chain, and reads as the message of its status.
type statusMessage struct{ error }

func (e statusMessage) Error() string { return status.Convert(e.error).Message() }
func (e statusMessage) Unwrap() error { return e.error }

func callConnect(ctx context.Context, g *idempotency.Guard, header metadata.MD, h handler) reply {
	served := connect.NewUnaryHandlerSimple(chargeMethod, func(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
		result, f := h(ctx)
		if f != nil {
			return nil, connect.NewError(connect.Code(status.Code(f.error)), statusMessage{f.error})
		}
		return &testpb.Response{Receipt: result}, nil
	}, connect.WithInterceptors(idemconnect.NewInterceptor(g)), connect.WithCompressMinBytes(1<<20))
	client := connect.NewClient[testpb.Request, testpb.Response](inProcess{served, header}, "http://shop.test"+chargeMethod)
	resp, err := client.CallUnary(ctx, connect.NewRequest(&testpb.Request{}))
	if e, ok := errors.AsType[*connect.Error](err); ok {
		return reply{codes.Code(e.Code()), e.Message(), e.Meta().Get(finalTrailer) != ""}
	}
	return replyOf(resp.Msg.GetReceipt(), nil, true)
}

// httpStatuses has the codes that an HTTP handler does not write as 503.
var httpStatuses = map[codes.Code]int{
	codes.OK:                 http.StatusOK,
	codes.FailedPrecondition: http.StatusBadRequest,
	codes.ResourceExhausted:  http.StatusTooManyRequests,
}

func callHTTP(ctx context.Context, g *idempotency.Guard, header metadata.MD, h handler) reply {
	served := idemhttp.Middleware(g)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		result, f := h(r.Context())
		if f != nil && f.kind == nothingHappened && status.Code(f.error) == codes.Unavailable {
			idemhttp.NotExecuted(r)
		}
		own := replyOf(result, f.cause(), false)
		code, ok := httpStatuses[own.code]
		if !ok || f != nil && f.kind == broken {
			code = http.StatusServiceUnavailable
		}
		w.WriteHeader(code)
		_, _ = io.WriteString(w, own.text)
	}))
	resp := inProcess{served, header}.serve(httptest.NewRequestWithContext(ctx, http.MethodPost, "/charges", strings.NewReader("order")))
	r := reply{code: codes.Unavailable, text: resp.Body.String()}
	for code, httpStatus := range httpStatuses {
		if httpStatus == resp.Code {
			r.code = code
		}
	}
	r.final = r.code == codes.OK || resp.Header().Get(finalTrailer) != ""
	return r
}
