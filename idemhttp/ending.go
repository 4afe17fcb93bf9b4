package idemhttp

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/url"
	"path"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/idempotency/idempotency/internal/core"
	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/wire"
)

// Why what a handler has written may not be its answer.
const (
	writtenLate = "the handler had written nothing when the middleware returned, and gin or echo may write its error " +
		"after that; put the middleware around the router"
	hiddenPanic   = "the handler panicked or failed after its response had begun"
	possiblePanic = "the recovery of gin or echo may have hidden a panic, and nothing shows that the response is whole; " +
		"put the middleware directly around the router, or set Content-Length"
	shortBody = "the handler's body is shorter than its Content-Length"
)

// ending returns how the handler ended, as the guard's core reads it. ctx is the handler's.
func (x *exchange) ending(ctx context.Context) error {
	rec := &x.recorder
	switch {
	case x.notExecuted.Load(), x.isRouters():
		return core.NotExecuted(x.failure())
	case rec.isBreakage() && (x.panicked.Load() || rec.writer&(panicking|timeout) != 0):
		return x.notRetryable(x.failure())
	case rec.isBreakage():
		return x.failure()
	case ctx.Err() != nil && (rec.code == 0 || rec.flushed):
		// A handler often just returns when its context ends. What it has written by then is no answer.
		return ctx.Err()
	}
	if doubt := x.doubt(); doubt != "" {
		return x.notRetryable(withHTTPStatus(codes.Internal, http.StatusInternalServerError, "idempotency: "+doubt, nil))
	}
	if rec.code >= http.StatusBadRequest {
		return x.failure()
	}
	return nil
}

// notRetryable is for an error that may not be the handler's, whose code therefore cannot
// mean that nothing happened.
func (x *exchange) notRetryable(err error) error {
	if x.policy.Retryable.Has(status.Code(err)) {
		return core.OutcomeUnknown(err)
	}
	return err
}

// isRouters reports whether the response is certainly a router's own, so that no handler has run.
func (x *exchange) isRouters() bool {
	rec := &x.recorder
	fromRouter := rec.writer&noRoute != 0 && !rec.writer.followsUserCode()
	switch rec.code {
	case http.StatusNotFound, http.StatusMethodNotAllowed:
		return fromRouter || x.echoNoRoute.Load()
	case http.StatusTemporaryRedirect, http.StatusPermanentRedirect:
		// It asks for the same request again, with other slashes in its path.
		to, err := x.parseTarget(rec.live.Get("Location"))
		return fromRouter && err == nil && to.Host == "" && to.RawQuery == x.r.URL.RawQuery && to.Path != x.path && path.Clean(to.Path) == path.Clean(x.path)
	default:
		return false
	}
}

// parseTarget drops the prefix that a proxy has taken off the path, which gin puts back in a redirect.
func (x *exchange) parseTarget(target string) (*url.URL, error) {
	return url.Parse(strings.TrimPrefix(target, x.r.Header.Get("X-Forwarded-Prefix")))
}

var errRedirectLoop = wire.Status(engine.KeyReused, "this key's answer is a redirect to this very URL, written by or behind code "+
	"that may have taken effect; for a router's redirect to be followed, put the middleware directly around the router or on the route").Err()

// redirectsToItself reports whether a is a redirect that asks for this request again. That
// happens because a path has one fingerprint whatever its slashes, and a replay would loop.
func (x *exchange) redirectsToItself(code int, a *core.Answer) bool {
	location := a.Header["Location"]
	if code != http.StatusTemporaryRedirect && code != http.StatusPermanentRedirect || len(location) == 0 {
		return false
	}
	to, err := x.parseTarget(location[0])
	if err != nil {
		return false
	}
	here := x.r.URL
	if whole, err := url.ParseRequestURI(x.r.RequestURI); err == nil { // as it was before any http.StripPrefix
		here = whole
	}
	sameHost := to.Host == "" || hostName(to.Host) == hostName(x.r.Host)
	to = here.ResolveReference(to)
	return sameHost && to.Path == here.Path && normalQuery(to.RawQuery) == normalQuery(here.RawQuery)
}

// doubt says why the response may not be all that the handler meant to send, or returns "".
func (x *exchange) doubt() string {
	rec := &x.recorder
	switch {
	case rec.code == 0 && insideFramework():
		return writtenLate
	case x.panicked.Load(), rec.lateFailure, rec.writer&panicking != 0:
		return hiddenPanic
	case rec.isShort():
		return shortBody
	case !bodyAllowed(rec.code), rec.code >= http.StatusMultipleChoices:
		return ""
	case rec.writer&recoverer != 0 && rec.hasCutJSON():
		return hiddenPanic
	}

	var doubt string
	switch {
	case x.ginErrors:
		doubt = hiddenPanic
	case x.ginHooked:
	case rec.writer&(recovery|rendering) == recovery, rec.writer&(ginEngine|rendering) == ginEngine && rec.size == 0 && rec.code == http.StatusOK:
		doubt = possiblePanic
	}
	if doubt == "" || rec.length != "" || rec.hasWholeJSON() {
		return ""
	}
	return doubt
}

// An unknown key keeps an error of up to 32 KiB, which must have room for the headers too.
const (
	maxFailureBody = 24 << 10
	maxQuoted      = 1 << 10 // in the error's message
)

// failure is the handler's response as an error.
func (x *exchange) failure() error {
	rec := &x.recorder
	code, body := rec.status(), rec.body.Bytes()
	c := cmp.Or(wire.CodeOfHTTP(code), codes.Aborted) // a success, after NotExecuted
	message := fmt.Sprintf("%s %.300s answered %d", x.r.Method, x.r.URL.EscapedPath(), code)
	if !rec.isBreakage() {
		return withHTTPStatus(c, code, message, body)
	}
	if len(body) > 0 && rec.live.Get("Content-Encoding") == "" {
		message += ": " + strings.ToValidUTF8(strings.TrimSpace(string(body[:min(len(body), maxQuoted)])), "?")
	}
	if rec.sent || rec.isShort() || len(body) > maxFailureBody {
		return withHTTPStatus(c, code, message, nil)
	}
	return withHTTPStatus(c, code, message, nil, &anypb.Any{TypeUrl: failureBodyType, Value: body})
}
