package idemhttp

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"sync"

	"github.com/felixge/httpsnoop"

	"github.com/idempotency/idempotency/internal/core"
	"github.com/idempotency/idempotency/internal/fingerprint"
	"github.com/idempotency/idempotency/internal/wire"
)

// observe runs a request under [idempotency.WithObserveOnly]. Neither body is held back. So
// the request is identified after the handler, from as much of it as the handler has read.
func (x *exchange) observe(r *http.Request) {
	x.r = r
	ctx, headers := core.WithTLS(r.Context(), r.TLS), wire.HTTPHeaders(r.Header)
	seen := &observedExchange{exchange: x}
	// A caller that has left must still be identified. This context outlives the call, so it lacks x.
	o := x.guard.Observe(context.WithoutCancel(ctx), core.Call{Method: x.name, Policy: x.policy, Transport: seen})
	o.Run(context.WithValue(ctx, exchangeKey{}, x), func(ctx context.Context) error {
		r := r.WithContext(ctx)
		defer x.removeUploads(r)
		defer copyRoute(x.r, r)
		if x.policy.KeyFunc == nil && len(x.guard.SentKeys(headers)) == 0 {
			o.Identify(headers)
			x.next.ServeHTTP(x.w, r)
			return nil
		}
		// The handler gets the server's own headers, and may change them.
		seen.r = x.r.Clone(x.r.Context())
		defer o.Identify(wire.HTTPHeaders(seen.r.Header))
		seen.body.start(r, x.maxBody)
		x.keyedNext.ServeHTTP(x.recorder.watch(x.w), r)
		return x.ending(ctx)
	})
}

// watch returns w, with hooks that note its status and size in rec and hold nothing back.
func (rec *recorder) watch(w http.ResponseWriter) http.ResponseWriter {
	rec.live = w.Header()
	wrote := func(n int64) {
		rec.start()
		rec.size += n
	}
	flushed := func() {
		rec.start()
		rec.flushed = true
	}
	return httpsnoop.Wrap(w, httpsnoop.Hooks{
		WriteHeader: func(next httpsnoop.WriteHeaderFunc) httpsnoop.WriteHeaderFunc {
			return func(code int) {
				next(code)
				if rec.code == 0 || code >= http.StatusInternalServerError && code <= 599 {
					rec.WriteHeader(code)
				}
			}
		},
		Write: func(next httpsnoop.WriteFunc) httpsnoop.WriteFunc {
			return func(b []byte) (int, error) { wrote(int64(len(b))); return next(b) }
		},
		ReadFrom: func(next httpsnoop.ReadFromFunc) httpsnoop.ReadFromFunc {
			return func(src io.Reader) (int64, error) { n, err := next(src); wrote(n); return n, err }
		},
		Flush: func(next httpsnoop.FlushFunc) httpsnoop.FlushFunc {
			return func() { flushed(); next() }
		},
		FlushError: func(next httpsnoop.FlushErrorFunc) httpsnoop.FlushErrorFunc {
			return func() error { flushed(); return next() }
		},
	})
}

// observedExchange is the [core.Transport] of an observed request, once its handler has ended.
type observedExchange struct {
	*exchange
	r    *http.Request // as it arrived
	body bodyCopy
}

// asRead returns an exchange for the request as it arrived, with the body that the handler has read.
func (x *observedExchange) asRead() (_ *exchange, whole bool, _ error) {
	body, whole, size := x.body.end()
	if size > x.maxBody {
		return nil, false, errBodyTooLarge(x.maxBody)
	}
	return &exchange{config: x.config, next: x.next, r: x.r, body: body, bodyRead: true}, whole, nil
}

// Fingerprint implements [core.Transport]. A request that was not read to its end has none.
func (x *observedExchange) Fingerprint() (fingerprint.Sum, error) {
	read, whole, err := x.asRead()
	if !whole {
		return fingerprint.Sum{}, err
	}
	return read.Fingerprint()
}

// Request implements [core.Transport]. It fails if use needs more of the body than was read.
func (x *observedExchange) Request(ctx context.Context, use func(context.Context, any)) error {
	read, whole, err := x.asRead()
	if err != nil {
		return err
	}
	var rest unseenBody
	err = read.Request(ctx, func(ctx context.Context, req any) {
		if r := req.(*http.Request); !whole {
			r.Body, r.GetBody = io.NopCloser(io.MultiReader(r.Body, &rest)), nil
		}
		use(ctx, req)
	})
	if rest.reached {
		return core.ErrUnseen
	}
	return err
}

// unseenBody stands for the part of a body that the handler has not read.
type unseenBody struct{ reached bool }

func (b *unseenBody) Read([]byte) (int, error) {
	b.reached = true
	return 0, core.ErrUnseen
}

// bodyCopy is a request's body that keeps what the handler reads, unless that is over a limit.
type bodyCopy struct {
	io.ReadCloser
	length, limit int64 // length is -1 if the caller has not said

	mu           sync.Mutex // since a proxy's transport may go on reading after the handler
	kept         bytes.Buffer
	size         int64
	whole, ended bool
}

// start puts b in place of r's body.
func (b *bodyCopy) start(r *http.Request, limit int64) {
	b.length, b.limit, b.whole = r.ContentLength, limit, r.Body == nil || r.Body == http.NoBody
	if !b.whole && b.length <= limit {
		b.ReadCloser, r.Body = r.Body, b
	}
}

func (b *bodyCopy) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ended {
		return n, err
	}
	b.size += int64(n)
	b.whole = b.size == b.length || b.length < 0 && errors.Is(err, io.EOF)
	if b.size > b.limit {
		b.kept, b.ended = bytes.Buffer{}, true
	} else {
		b.kept.Write(p[:n])
	}
	return n, err
}

// end stops the copying. size is the least that the body is known to have.
func (b *bodyCopy) end() (body []byte, whole bool, size int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.ended = true
	return b.kept.Bytes(), b.whole, max(b.size, b.length)
}
