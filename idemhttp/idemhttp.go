// Package idemhttp makes a retried HTTP request run once.
//
// [Middleware] puts an [idempotency.Guard] in front of any [http.Handler]. A request
// that has an Idempotency-Key header runs once, and every retry gets the first
// status, headers and body. A 5xx is not an answer: it leaves the key unknown,
// unless the handler has called [NotExecuted].
//
// The context of a guarded request works with [idempotency.Step],
// [idempotency.FromContext] and [idempotency.Complete], which takes a [Response].
package idemhttp

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/core"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/wire"
)

// Middleware returns a middleware that guards requests that have a key. Put it directly
// around a router, once that has its own middleware, or on a route. With chi, give it to Use
// after the Recoverer. Authentication goes outside it. GET, HEAD and OPTIONS pass through
// untouched.
//
// A key stands for one request: its method, host name, path, query and body. With
// any other it gets 422. JSON may differ in spacing and in the order of members, a
// query or a form in the order of its names, and a path in spare slashes.
//
// A guarded response is held in memory until the handler returns, or it outgrows
// [idempotency.WithMaxAnswerSize]. Until then Flush sends nothing. 1xx responses are
// dropped, and Hijack fails with [http.ErrNotSupported].
//
// To see a panic that their recovery hides, it adds a route for the method IDEMHTTP
// to a gin engine that it wraps, and a last middleware to an echo.
//
// Middleware panics if guard is nil or an option is bad, as [http.ServeMux.Handle]
// does for a bad pattern.
func Middleware(guard *idempotency.Guard, opts ...Option) func(http.Handler) http.Handler {
	c, err := newConfig(guard, opts)
	if err != nil {
		panic(fmt.Errorf("idemhttp: %w", err))
	}
	return func(next http.Handler) http.Handler {
		keyedNext := watchRecovery(next)
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if wire.IsRead(r) {
				next.ServeHTTP(w, r)
				return
			}
			(&exchange{config: c, next: next, keyedNext: keyedNext, w: w}).serve(r)
		})
	}
}

// Option configures [Middleware].
type Option func(*config)

// WithPolicy gives policy options, such as [idempotency.WithRequiredKey], which
// override the guard's. A reconciler takes an *[http.Request]. Under
// [idempotency.WithoutFingerprint], only the query and the body may differ.
func WithPolicy(opts ...idempotency.Option) Option {
	return func(c *config) { c.options = append(c.options, opts...) }
}

// WithKeyFunc takes the key from the request, such as a webhook's event id. fn may
// read the body, and the handler can read it again. The key is any text of up to
// 16 KiB. If fn returns "", the header is read after all. An error refuses the
// request with 400.
//
// fn has the request's path values if the middleware is on the route or directly around
// a ServeMux. If it asks for one anywhere else, the request fails with 500.
func WithKeyFunc(fn func(*http.Request) (string, error)) Option {
	var withContext func(context.Context, *http.Request) (string, error)
	if fn != nil {
		withContext = func(_ context.Context, r *http.Request) (string, error) { return fn(r) }
	}
	return WithPolicy(idempotency.WithKeyFunc(withContext))
}

// WithMaxBodySize sets the size in bytes above which a request gets 413 and does
// not run. It applies to requests that have a key, and under [WithKeyFunc] to all. If
// Content-Length is over the limit, none of the body is read. The default is 4 MiB.
func WithMaxBodySize(n int64) Option {
	return func(c *config) { c.maxBody = n }
}

// WithOperation gives the guarded routes a set of keys of their own, and a name in
// the form "/orders/create". Events, metrics and operators see it as the method, and
// [idempotency.ForMethod] can name it. The default is "/http/request". Changing the
// name makes every key new.
func WithOperation(name string) Option {
	return func(c *config) { c.name = name }
}

// WithErrorHandler has fn write the guard's refusals, in place of the default
// application/problem+json. Idempotent-Reason, Idempotent-Final and Retry-After are set
// by then, where they apply. A handler's own errors never go to fn.
func WithErrorHandler(fn func(http.ResponseWriter, *http.Request, Refusal)) Option {
	return func(c *config) { c.errorHandler = fn }
}

// NotExecuted says that nothing happened in the handler of r. The caller gets
// whatever the handler writes, nothing is stored, and a retry runs the handler.
// If r has no key, it does nothing. That includes a new request that a handler
// has made with its own context, such as one part of a batch.
func NotExecuted(r *http.Request) {
	x := exchangeOf(r.Context())
	// A server sets both of these fields, and http.NewRequest sets neither.
	isNew := func(r *http.Request) bool { return r.RequestURI == "" && r.RemoteAddr == "" }
	if x != nil && (!isNew(r) || isNew(x.r)) {
		x.notExecuted.Store(true)
	}
}

type config struct {
	name         string
	maxBody      int64
	options      []idempotency.Option
	errorHandler func(http.ResponseWriter, *http.Request, Refusal)

	guard  *core.Guard
	policy *policy.Policy
}

var operationName = regexp.MustCompile(`^/[^/*\s]+/[^/*\s]+$`)

func newConfig(guard *idempotency.Guard, opts []Option) (*config, error) {
	c := &config{name: "/http/request", maxBody: 4 << 20, errorHandler: writeProblem}
	for _, opt := range opts {
		if opt == nil {
			return nil, errors.New("an Option is nil")
		}
		opt(c)
	}
	switch {
	case guard == nil:
		return nil, errors.New("the guard is nil")
	case c.errorHandler == nil:
		return nil, errors.New("WithErrorHandler: the function is nil")
	case c.maxBody <= 0:
		return nil, fmt.Errorf("WithMaxBodySize: %d is not positive", c.maxBody)
	case !operationName.MatchString(c.name):
		return nil, fmt.Errorf(`WithOperation: %.300q is not of the form "/orders/create"`, c.name)
	}

	inner, policyOptions := core.Open(guard)
	own, err := policyOptions(c.options)
	if err != nil {
		return nil, err
	}
	// To pass over these options would leave requests without a key.
	if new(policy.Policy).With(own, nil).NamesFields() {
		return nil, errors.New("WithPolicy: WithKeyField and WithIgnoredFields need a protobuf request; use WithKeyFunc or WithoutFingerprint")
	}
	sample := new(http.Request)
	c.guard, c.policy = inner, inner.Policies.Resolve(c.name, sample).With(own, sample)
	inner.Policies.AddRoute(c.policy)
	return c, c.policy.Err
}

var errTwoGuards = status.New(codes.Internal, "idempotency: the request has passed through two guards; install the middleware once on each route")
