package idemhttp

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"sync/atomic"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/core"
	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/fingerprint"
	"github.com/idempotency/idempotency/internal/wire"
)

// exchange is the [core.Transport] of one request.
type exchange struct {
	*config
	next      http.Handler
	keyedNext http.Handler // next, with its recovery watched
	w         http.ResponseWriter
	r         *http.Request // the server's, on which only the route is ever set
	path      string        // r's, which gin changes when it redirects

	body     []byte
	bodyRead bool

	ran, concluded bool
	recorder       recorder
	notExecuted    atomic.Bool

	// What the hooks of watchRecovery have seen.
	panicked, echoEntered, echoNoRoute atomic.Bool
	ginHooked, ginErrors               bool
}

type exchangeKey struct{}

func exchangeOf(ctx context.Context) *exchange {
	x, _ := ctx.Value(exchangeKey{}).(*exchange)
	return x
}

func (x *exchange) serve(r *http.Request) {
	// The outer guard has taken the key, so this one's policy would go unheeded.
	if outer := exchangeOf(r.Context()); outer != nil && outer.ran && outer.r.RequestURI == r.RequestURI {
		if !writerFrames().followsUserCode() {
			outer.notExecuted.Store(true)
		}
		x.refuse(x.w, r, errTwoGuards, false)
		return
	}

	if x.policy.Observes() {
		x.observe(r)
		return
	}

	// A key function or a reconciler needs the path values, which such a request does not have.
	if x.policy.KeyFunc != nil || x.policy.Reconciler != nil {
		if routers := route(x.next, r); routers != nil {
			routers.ServeHTTP(x.w, r)
			return
		}
	}

	x.r, x.path = r, r.URL.Path
	defer x.releaseAfterPanic()
	ctx := context.WithValue(core.WithTLS(r.Context(), r.TLS), exchangeKey{}, x)
	reply, guarded := x.guard.Serve(ctx, core.Call{Method: x.name, Policy: x.policy, Transport: x}, wire.HTTPHeaders(r.Header))
	x.concluded = true
	if guarded {
		if !x.ran { // Outer middleware sees the route of a replay too.
			route(x.next, r)
		}
		x.respond(&reply)
		return
	}
	r = x.request(x.guard.Unguarded(ctx))
	defer x.removeUploads(r)
	defer copyRoute(x.r, r)
	if x.policy.Off {
		r.Header = wire.StripHTTP(r.Header, x.guard.KeyHeader)
	}
	x.next.ServeHTTP(x.w, r)
}

// releaseAfterPanic leaves the response as an outer recovery would find it with no guard.
func (x *exchange) releaseAfterPanic() {
	if x.ran && !x.concluded {
		x.recorder.finish()
		x.recorder.release()
	}
}

// Run implements [core.Transport].
func (x *exchange) Run(ctx context.Context) (core.Answer, error) {
	r := x.request(ctx)
	defer x.removeUploads(r)
	defer copyRoute(x.r, r)
	r.Header = wire.StripHTTP(r.Header, x.guard.KeyHeader) // the handler may forward its headers

	x.ran = true
	rec := &x.recorder
	x.keyedNext.ServeHTTP(rec.open(x.w, x.policy.MaxAnswer), r)
	rec.finish()
	answer := core.Answer{Header: rec.header, Trailer: rec.trailer, Body: core.Body{Type: typeOf(rec.status()), Bytes: rec.body.Bytes()}}
	if rec.sent {
		answer.Unstorable = fmt.Errorf("the response has %d bytes, over the limit of %d", rec.size, rec.limit)
	}
	return answer, x.ending(ctx)
}

// Request implements [core.Transport].
func (x *exchange) Request(ctx context.Context, use func(context.Context, any)) error {
	if err := x.readBody(); err != nil {
		return err
	}
	r := x.request(ctx)
	route(x.next, r)
	return lendRequest(r, func(ctx context.Context, r *http.Request) {
		defer x.removeUploads(r)
		use(ctx, r)
	})
}

// request returns a copy of the request. If the body has been read, the copy has its own.
func (x *exchange) request(ctx context.Context) *http.Request {
	r := x.r.WithContext(ctx)
	if x.bodyRead {
		r.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(x.body)), nil }
		r.Body, _ = r.GetBody()
	}
	return r
}

// removeUploads does for a copy of the request what the server does for its own.
func (x *exchange) removeUploads(r *http.Request) {
	if r.MultipartForm != nil && r.MultipartForm != x.r.MultipartForm {
		_ = r.MultipartForm.RemoveAll()
	}
}

// maxReserved is the most memory that a request gets on the word of its Content-Length.
const maxReserved = 1 << 20

func errBodyTooLarge(limit int64) error {
	return withHTTPStatus(codes.InvalidArgument, http.StatusRequestEntityTooLarge,
		fmt.Sprintf("idempotency: the request's body is over the limit of %d bytes, so it did not run", limit), nil)
}

// readBody's error is a gRPC status.
func (x *exchange) readBody() error {
	r := x.r
	if x.bodyRead || r.Body == nil {
		return nil
	}
	if r.ContentLength > x.maxBody {
		return errBodyTooLarge(x.maxBody)
	}
	buf := bytes.NewBuffer(make([]byte, 0, min(max(r.ContentLength, 0), maxReserved)+bytes.MinRead))
	if _, err := buf.ReadFrom(http.MaxBytesReader(x.w, r.Body, x.maxBody)); err != nil {
		if over, ok := errors.AsType[*http.MaxBytesError](err); ok {
			return errBodyTooLarge(over.Limit)
		}
		return status.Errorf(codes.InvalidArgument, "idempotency: the request's body could not be read, so it did not run: %v", err)
	}
	// Different forms would otherwise have one fingerprint.
	if buf.Len() == 0 && (r.ContentLength > 0 || len(r.PostForm) > 0 || r.MultipartForm != nil) {
		return status.Error(codes.Internal, "idempotency: something has read the request's body before the middleware, and has not put it back")
	}
	x.body, x.bodyRead = buf.Bytes(), true
	return nil
}

// Fingerprint implements [core.Transport].
func (x *exchange) Fingerprint() (fingerprint.Sum, error) {
	// The body is read even if it is not compared, so that the handler has all of
	// it when its caller leaves.
	if err := x.readBody(); err != nil {
		return fingerprint.Sum{}, err
	}
	return sumOf(x.r, x.body, x.policy.NoFingerprint), nil
}

// Encode implements [core.Transport].
func (x *exchange) Encode(result any) (core.Answer, error) {
	resp, ok := result.(Response)
	if pointer, isPointer := result.(*Response); isPointer && pointer != nil {
		resp, ok = *pointer, true
	}
	if !ok {
		return core.Answer{}, fmt.Errorf("the result must be an idemhttp.Response that is not nil, and is a %T", result)
	}
	body, err := resp.body()
	return core.Answer{Header: overridden(x.recorder.headerSoFar(), resp.Header), Body: body}, err
}

// Decode implements [core.Transport]. An operator's answer is JSON: that of a [Response],
// or else the body itself.
func (x *exchange) Decode(a *core.Answer) error {
	if a.Stream {
		return core.ErrStream
	}
	code, isResponse := codeOf(a.Type)
	if x.redirectsToItself(code, a) {
		return errRedirectLoop
	}
	if isResponse || a.Status != nil {
		return nil
	}
	if a.Type != core.JSONType {
		return wire.Status(engine.ResultLost, "the answer is not an HTTP response").Err()
	}
	resp, err := operatorsResponse(a.Bytes)
	if err == nil {
		a.Body, err = resp.body()
	}
	if err != nil {
		return wire.Status(engine.ResultLost, err.Error()).Err()
	}
	a.Header = overridden(a.Header, resp.Header)
	return nil
}

func overridden(recorded metadata.MD, by http.Header) metadata.MD {
	md := metadata.Join(recorded)
	maps.Copy(md, by.Clone())
	return md
}
