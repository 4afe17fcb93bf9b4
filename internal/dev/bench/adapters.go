package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"runtime"

	"connectrpc.com/connect"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemconnect"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/redisstore"
)

// design is what a server has in front of its handler: one of these, or nothing.
type design struct {
	guard    *idempotency.Guard
	textbook *textbook
}

// transport starts a server on loopback, and returns a caller that sends req to it.
type transport func(s *service, r *rig, d design, req *testpb.Request) caller

// adapters has first calls through each transport, on Redis. Its baseline is the
// bare transport, and then the textbook design on the same transport.
func (b *bench) adapters() {
	for _, t := range []struct {
		name  string
		start transport
	}{{"gRPC", grpcTransport}, {"Connect", connectTransport}, {"net/http", httpTransport}} {
		for _, size := range []struct {
			name string
			req  *testpb.Request
			resp *testpb.Response
		}{{"small", usualRequest, usualResponse}, {"64 KiB", flatRequest(64 << 10), binaryResponse(64 << 10)}} {
			round := func(s side, bare bool, callers int) (rate, allocs float64) {
				return b.adapterRound(callers, size.resp, func(svc *service, r *rig) caller { return t.start(svc, r, b.design(r, s, bare), size.req) })
			}
			name := t.name + ", " + size.name
			for _, callers := range []int{1, usualCallers} {
				for _, against := range []string{"bare", "textbook"} {
					b.row(fmt.Sprintf("%s, %d calling, against %s", name, callers, against), "calls/s", func(s side) float64 {
						rate, _ := round(s, against == "bare", callers)
						return rate
					})
				}
			}
			b.row(name+", allocations in client and server, against bare", "allocs", func(s side) float64 {
				_, allocs := round(s, true, 1)
				return allocs
			})
		}
	}
}

func (b *bench) design(r *rig, s side, bare bool) design {
	switch rdb := r.client(b.redis().Addr); {
	case s == library:
		g := must(idempotency.New(must(redisstore.New(background, rdb)), idempotency.SharedScope))
		r.keep(g)
		return design{guard: g}
	case bare:
		return design{}
	default:
		return design{textbook: new(redisTextbook(rdb))}
	}
}

func (b *bench) adapterRound(callers int, resp *testpb.Response, start func(*service, *rig) caller) (rate, allocs float64) {
	r, s := b.onRedis(baseline), &service{response: resp} // for its empty Redis
	defer r.close()
	call, made := start(s, r), make([]int, callers)
	fresh := func(ctx context.Context, who, _ int) error {
		made[who]++
		return call(ctx, made[who]*callers+who)
	}
	r.drive(callers, during(b.span/4), fresh)
	s.runs.Store(0)

	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	res := r.drive(callers, during(b.span), fresh)
	runtime.ReadMemStats(&after)
	expect("runs of the handler", int(s.runs.Load()), res.calls)
	return float64(res.calls) / res.elapsed.Seconds(), float64(after.Mallocs-before.Mallocs) / float64(res.calls)
}

func grpcTransport(s *service, r *rig, d design, req *testpb.Request) caller {
	var intercept grpc.UnaryServerInterceptor
	if d.guard != nil {
		intercept = d.guard.UnaryServerInterceptor()
	} else if d.textbook != nil {
		intercept = d.textbook.intercept
	}
	return s.overGRPC(r, intercept, req)
}

// listen serves h over HTTP/1.1, with a connection for each caller.
func listen(r *rig, h http.Handler) *httptest.Server {
	srv := httptest.NewServer(h)
	r.add(srv.Close)
	client := srv.Client().Transport.(*http.Transport)
	client.MaxIdleConnsPerHost, client.DisableCompression = usualCallers, true
	return srv
}

func connectTransport(s *service, r *rig, d design, req *testpb.Request) caller {
	const method = testpb.Bank_Charge_FullMethodName
	var interceptors []connect.Interceptor
	if d.guard != nil {
		interceptors = append(interceptors, idemconnect.NewInterceptor(d.guard))
	} else if d.textbook != nil {
		interceptors = append(interceptors, connect.UnaryInterceptorFunc(d.textbook.wrapConnect))
	}
	srv := listen(r, connect.NewUnaryHandlerSimple(method, s.Charge, connect.WithInterceptors(interceptors...)))
	client := connect.NewClient[testpb.Request, testpb.Response](srv.Client(), srv.URL+method, connect.WithAcceptCompression("gzip", nil, nil))
	return func(ctx context.Context, n int) error {
		call := connect.NewRequest(req)
		call.Header().Set("Idempotency-Key", keyOf(n))
		resp, err := client.CallUnary(ctx, call)
		if err != nil {
			return err
		}
		return s.verify(resp.Msg)
	}
}

func (t textbook) wrapConnect(next connect.UnaryFunc) connect.UnaryFunc {
	return func(ctx context.Context, req connect.AnyRequest) (connect.AnyResponse, error) {
		ctx = metadata.NewIncomingContext(ctx, metadata.MD(req.Header()))
		msg, err := t.intercept(ctx, req.Any(), &grpc.UnaryServerInfo{FullMethod: req.Spec().Procedure}, func(ctx context.Context, _ any) (any, error) {
			resp, err := next(ctx, req)
			if err != nil {
				return nil, err
			}
			return resp.Any(), nil
		})
		if err != nil {
			return nil, err
		}
		return connect.NewResponse(msg.(*testpb.Response)), nil
	}
}

// httpTransport sends the messages as JSON, which its handler reads but does not decode.
func httpTransport(s *service, r *rig, d design, req *testpb.Request) caller {
	request, response := must(protojson.Marshal(req)), must(protojson.Marshal(s.response))
	var h http.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		s.runs.Add(1)
		_, _ = io.Copy(io.Discard, r.Body)
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write(response) // a failure shows in the call
	})
	if d.guard != nil {
		h = idemhttp.Middleware(d.guard)(h)
	} else if d.textbook != nil {
		h = d.textbook.wrapHTTP(h)
	}
	srv := listen(r, h)
	return func(ctx context.Context, n int) error {
		call := must(http.NewRequestWithContext(ctx, http.MethodPost, srv.URL+"/charges", bytes.NewReader(request)))
		call.Header = http.Header{"Content-Type": {"application/json"}, "Idempotency-Key": {keyOf(n)}}
		resp, err := srv.Client().Do(call)
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		if size, err := io.Copy(io.Discard, resp.Body); err != nil || int(size) != len(response) {
			return fmt.Errorf("a call got %s, with %d bytes and the error %v", resp.Status, size, err) //nolint:errorlint // It may be nil.
		}
		return nil
	}
}

// copying keeps a copy of a response's body.
type copying struct {
	http.ResponseWriter
	copied []byte
}

func (c *copying) Write(b []byte) (int, error) {
	c.copied = append(c.copied, b...)
	return len(b), nil
}

// wrapHTTP hashes the body as it is, and stores only the response's body.
func (t textbook) wrapHTTP(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		key, hash := r.URL.Path+":"+r.Header.Get("Idempotency-Key"), sha256.Sum256(body)
		pending := append(append(hash[:], 'P'), rand.Text()...)
		var value []byte
		if err == nil {
			value, err = t.claim(r.Context(), key, pending)
		}
		if err == nil && value == nil {
			recorder := &copying{w, append(hash[:], 'D')}
			r.Body = io.NopCloser(bytes.NewReader(body))
			next.ServeHTTP(recorder, r)
			value, err = recorder.copied, t.complete(r.Context(), key, pending, recorder.copied)
		}
		if response, ok := bytes.CutPrefix(value, append(hash[:], 'D')); ok && err == nil {
			_, _ = w.Write(response) // a failure shows in the call
		} else {
			w.WriteHeader(http.StatusConflict)
		}
	})
}
