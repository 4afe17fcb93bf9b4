package idemhttp

import (
	"context"
	"net/http"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/cow"
)

// route does to r what next will, if that is a ServeMux: it sets the pattern and the path
// values. If next will answer with its own redirect, 404 or 405, route returns that handler.
func route(next http.Handler, r *http.Request) (routers http.Handler) {
	for {
		mux, ok := next.(*http.ServeMux)
		if !ok {
			return nil
		}
		var pattern string
		next, pattern = mux.Handler(r)
		r.Pattern = pattern
		if pattern == "" || !setPathValues(pattern, r) {
			return next
		}
	}
}

// matchers has a ServeMux for each pattern, since only serving a request sets its path values.
var matchers cow.Map[string, *http.ServeMux]

// setPathValues reports false if r would be redirected instead.
func setPathValues(pattern string, r *http.Request) bool {
	mux := matchers.Snapshot()[pattern]
	if mux == nil {
		mux = http.NewServeMux()
		mux.HandleFunc(pattern, func(http.ResponseWriter, *http.Request) {})
		matchers.Add(pattern, mux, 4096)
	}
	var w statusWriter
	mux.ServeHTTP(&w, r)
	return w == 0
}

// statusWriter keeps only a response's status.
type statusWriter int

func (*statusWriter) Header() http.Header         { return http.Header{} }
func (*statusWriter) Write(b []byte) (int, error) { return len(b), nil }
func (w *statusWriter) WriteHeader(code int)      { *w = statusWriter(code) }

// copyRoute shows outer middleware what a router has set on a copy of its request.
func copyRoute(to, from *http.Request) {
	if to.Pattern == from.Pattern {
		return
	}
	to.Pattern = from.Pattern
	for segment := range strings.SplitSeq(from.Pattern, "/") {
		if name, ok := strings.CutPrefix(segment, "{"); ok {
			name = strings.TrimRight(name, ".}")
			to.SetPathValue(name, from.PathValue(name))
		}
	}
}

var errNoPathValues = status.Error(codes.Internal, "idempotency: a key function or a reconciler has read a path value, "+
	"but the request has not been routed to its end; put the middleware on the route, or read r.URL.Path")

// lendRequest gives r to a key function or a reconciler. If a router may still be ahead,
// r's path values would read as empty, and a function that asks for one fails instead.
func lendRequest(r *http.Request, use func(context.Context, *http.Request)) (err error) {
	if r.Pattern != "" && !strings.HasSuffix(r.Pattern, "/") && !strings.HasSuffix(r.Pattern, "*") {
		use(r.Context(), r)
		return nil
	}
	ctx := &unroutedContext{Context: r.Context()}
	r = r.WithContext(ctx)
	if pattern := patternOf(r); pattern.IsValid() {
		pattern.Set(unreadablePattern())
	}
	defer func() {
		if panicIsFromPathValue() && recover() != nil || ctx.askedForRoute.Load() {
			err = errNoPathValues
		}
	}()
	use(ctx, r)
	return nil
}

// unroutedContext notices chi.URLParam, which looks in the context.
type unroutedContext struct {
	context.Context
	askedForRoute atomic.Bool
}

func (c *unroutedContext) Value(key any) any {
	if name, ok := key.(interface{ String() string }); ok && name.String() == "chi context value RouteContext" {
		c.askedForRoute.Store(true)
	}
	return c.Context.Value(key)
}

// patternOf returns the private field that PathValue reads, or the zero Value if this
// release of Go has none.
func patternOf(r *http.Request) reflect.Value {
	field := reflect.ValueOf(r).Elem().FieldByName("pat")
	if field.Kind() != reflect.Pointer {
		return reflect.Value{}
	}
	return reflect.NewAt(field.Type(), field.Addr().UnsafePointer()).Elem()
}

// unreadablePattern makes PathValue panic, since net/http has no other way to notice a call
// of it. The pattern's list of segments has a length of 1 and a nil pointer.
var unreadablePattern = sync.OnceValue(func() reflect.Value {
	pattern := reflect.New(patternOf(new(http.Request)).Type().Elem())
	if segments := pattern.Elem().FieldByName("segments"); segments.Kind() == reflect.Slice {
		*(*[3]uintptr)(segments.Addr().UnsafePointer()) = [3]uintptr{0, 1, 1}
	}
	return pattern
})

// panicIsFromPathValue is for a deferred function. Any other panic goes on with its own stack.
func panicIsFromPathValue() bool {
	var pcs [8]uintptr
	return slices.ContainsFunc(pcs[:runtime.Callers(3, pcs[:])], func(pc uintptr) bool { return kindAt(pc) == pathValue })
}
