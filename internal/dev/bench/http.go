package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"

	"connectrpc.com/connect"
	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/gateway"
	"github.com/idempotency/idempotency/idemconnect"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

const (
	chargeMethod = testpb.Bank_Charge_FullMethodName
	keyHeader    = "Idempotency-Key"
)

// listen serves h over HTTP/1.1, with a connection for each caller.
func (l load) listen(r *rig, h http.Handler) *httptest.Server {
	srv := httptest.NewServer(h)
	r.add(srv.Close)
	client := srv.Client().Transport.(*http.Transport)
	client.MaxIdleConnsPerHost, client.DisableCompression = l.callers, true
	return srv
}

func overConnect(r *rig, l load, s side) caller {
	var intercept connect.Interceptor
	if s == library {
		intercept = idemconnect.NewInterceptor(r.guard())
	} else {
		intercept = connect.UnaryInterceptorFunc(r.textbook().wrapConnect)
	}
	srv := l.listen(r, connect.NewUnaryHandlerSimple(chargeMethod, r.answer(l.response), connect.WithInterceptors(intercept)))
	client := connect.NewClient[testpb.Request, testpb.Response](srv.Client(), srv.URL+chargeMethod, connect.WithAcceptCompression("gzip", nil, nil))
	return func(ctx context.Context, key string) error {
		call := connect.NewRequest(l.request)
		call.Header().Set(keyHeader, key)
		resp, err := client.CallUnary(ctx, call)
		if err != nil {
			return err
		}
		return verify(resp.Msg, l.response)
	}
}

func (t textbook) wrapConnect(next connect.UnaryFunc) connect.UnaryFunc {
	return func(ctx context.Context, req connect.AnyRequest) (connect.AnyResponse, error) {
		key := req.Spec().Procedure + ":" + req.Header().Get(keyHeader)
		msg, err := t.unary(ctx, key, req.Any().(*testpb.Request), func() (*testpb.Response, error) {
			resp, err := next(ctx, req)
			if err != nil {
				return nil, err
			}
			return resp.Any().(*testpb.Response), nil
		})
		return connect.NewResponse(msg), err
	}
}

// overHTTP sends the messages as JSON, which its handler reads but does not decode.
func overHTTP(r *rig, l load, s side) caller {
	response := must(protojson.Marshal(l.response))
	h := http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		r.effects.Add(1)
		_, _ = io.Copy(io.Discard, req.Body)
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write(response) // a failure shows in the call
	})
	if s == library {
		return l.post(r, idemhttp.Middleware(r.guard())(h), len(response))
	}
	return l.post(r, r.textbook().wrapHTTP(h), len(response))
}

// post serves h to a client that expects a response of the given size.
func (l load) post(r *rig, h http.Handler, want int) caller {
	srv, request := l.listen(r, h), must(protojson.Marshal(l.request))
	return func(ctx context.Context, key string) error {
		call := must(http.NewRequestWithContext(ctx, http.MethodPost, srv.URL+"/charges", bytes.NewReader(request)))
		call.Header = http.Header{"Content-Type": {"application/json"}, keyHeader: {key}}
		resp, err := srv.Client().Do(call)
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		size, err := io.Copy(io.Discard, resp.Body)
		if err == nil && (resp.StatusCode != http.StatusOK || int(size) != want) {
			return fmt.Errorf("a call got %s, with %d bytes", resp.Status, size)
		}
		return err
	}
}

// holding keeps a response's body in place of sending it.
type holding struct {
	http.ResponseWriter
	held []byte
}

func (h *holding) Write(b []byte) (int, error) {
	h.held = append(h.held, b...)
	return len(b), nil
}

// wrapHTTP hashes the body as it is, and stores only the response's body.
func (t textbook) wrapHTTP(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		if err != nil {
			w.WriteHeader(http.StatusBadRequest)
			return
		}
		answer, _, err := t.once(r.Context(), r.URL.Path+":"+r.Header.Get(keyHeader), sha256.Sum256(body), func(value []byte) ([]byte, error) {
			recorder := &holding{w, value}
			r.Body = io.NopCloser(bytes.NewReader(body))
			next.ServeHTTP(recorder, r)
			return recorder.held, nil
		})
		if err != nil {
			w.WriteHeader(http.StatusConflict)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write(answer) // a failure shows in the call
	})
}

// overGateway puts grpc-gateway in front of the gRPC server. The baseline's only forwards the key.
func overGateway(r *rig, l load, s side) caller {
	option := gateway.WithIdempotency()
	if s == baseline {
		option = runtime.WithIncomingHeaderMatcher(func(name string) (string, bool) { return idempotency.KeyHeader, name == keyHeader })
	}
	mux, client := runtime.NewServeMux(option), r.serve(bank{charge: r.answer(l.response)}, r.interceptor(s))
	_, codec := runtime.MarshalerForRequest(mux, new(http.Request))
	check(mux.HandlePath(http.MethodPost, "/charges", func(w http.ResponseWriter, call *http.Request, _ map[string]string) {
		var md runtime.ServerMetadata
		var req testpb.Request
		var resp *testpb.Response
		ctx, err := runtime.AnnotateContext(call.Context(), mux, call, chargeMethod)
		if err == nil {
			err = codec.NewDecoder(call.Body).Decode(&req)
		}
		if err == nil {
			resp, err = client.Charge(ctx, &req, grpc.Header(&md.HeaderMD), grpc.Trailer(&md.TrailerMD))
		}
		if err != nil {
			w.WriteHeader(http.StatusBadGateway)
			return
		}
		runtime.ForwardResponseMessage(runtime.NewServerMetadataContext(ctx, md), mux, codec, w, call, resp, mux.GetForwardResponseOptions()...)
	}))
	return l.post(r, mux, len(must(codec.Marshal(l.response))))
}
