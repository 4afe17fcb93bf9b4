package idemhttp

import (
	"context"
	"net/http"
	"net/url"
	"reflect"
	"runtime"
	"strings"
	"sync"
	"weak"
)

// The recovery middleware of gin and of echo hides a panic from a guard outside it, unless it
// can still write a 500. So a guard that wraps one of these routers adds a hook to it. That
// takes reflection, since this package imports neither.

// hooked has a weak pointer to each router that has its hook.
var hooked sync.Map

// watchRecovery returns the handler through which keyed requests go to next.
func watchRecovery(next http.Handler) http.Handler {
	router := reflect.ValueOf(next)
	if router.Kind() != reflect.Pointer || router.IsNil() {
		return next
	}
	lacksHook := func() bool {
		_, has := hooked.LoadOrStore(weak.Make((*byte)(router.UnsafePointer())), nil)
		return !has
	}
	switch t := router.Type().Elem(); {
	case t.PkgPath() == "github.com/gin-gonic/gin":
		if lacksHook() {
			hookGin(router)
		}
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			entry := &http.Request{Method: ginHookMethod, URL: &url.URL{Path: ginHookPath}}
			next.ServeHTTP(w, entry.WithContext(context.WithValue(r.Context(), ginRequestKey{}, r)))
		})
	case strings.HasPrefix(t.PkgPath(), "github.com/labstack/echo") && t.Name() == "Echo" && lacksHook():
		hookEcho(router)
	}
	return next
}

const ginHookMethod, ginHookPath = "IDEMHTTP", "/idemhttp"

type ginRequestKey struct{}

// hookGin adds a route with no middleware, which routes the real request. That is the only way
// to hold its gin.Context, in whose Errors the recovery puts a panic.
func hookGin(engine reflect.Value) {
	group := engine.MethodByName("Group").Call([]reflect.Value{reflect.ValueOf("")})[0]
	group.Elem().FieldByName("Handlers").SetZero()
	handle, route := group.MethodByName("Handle"), engine.MethodByName("HandleContext")
	hook := reflect.MakeFunc(handle.Type().In(2).Elem(), func(args []reflect.Value) []reflect.Value {
		c := args[0].Elem()
		request := c.FieldByName("Request")
		r, ok := request.Interface().(*http.Request).Context().Value(ginRequestKey{}).(*http.Request)
		if !ok { // a caller has asked for this route
			c.FieldByName("Writer").Interface().(http.ResponseWriter).WriteHeader(http.StatusNotFound)
			return nil
		}
		request.Set(reflect.ValueOf(r))
		route.Call(args)
		x := exchangeOf(r.Context())
		x.ginHooked, x.ginErrors = true, c.FieldByName("Errors").Len() > 0
		if x.recorder.writer&ginNoRoute != 0 && !hasFallback(engine.Elem()) {
			x.recorder.writer |= noRoute
		}
		return nil
	})
	handle.Call([]reflect.Value{reflect.ValueOf(ginHookMethod), reflect.ValueOf(ginHookPath), hook})
}

// hasFallback reports whether a request with no route may run code that is not gin's own.
// That code has returned when gin writes its 404, so the stack does not show it.
func hasFallback(engine reflect.Value) bool {
	for _, name := range [...]string{"allNoRoute", "allNoMethod"} {
		chain := engine.FieldByName(name)
		if chain.Kind() != reflect.Slice {
			return true
		}
		for _, handler := range chain.Seq2() {
			if kindAt(handler.Pointer()+1)&(framework|wrapping) != framework {
				return true
			}
		}
	}
	return false
}

// hookEcho adds a last middleware, which a panic passes on its way to the recovery. It also
// sees whether the request has a route, which the stack does not show in echo.
func hookEcho(e reflect.Value) {
	use := e.MethodByName("Use")
	middleware := use.Type().In(0).Elem()
	use.Call([]reflect.Value{reflect.MakeFunc(middleware, func(next []reflect.Value) []reflect.Value {
		handler := next[0]
		return []reflect.Value{reflect.MakeFunc(handler.Type(), func(c []reflect.Value) (err []reflect.Value) {
			x := exchangeOf(c[0].Interface().(interface{ Request() *http.Request }).Request().Context())
			if x == nil {
				return handler.Call(c)
			}
			defer func() {
				if err == nil {
					x.panicked.Store(true)
				}
			}()
			// A handler that has taken effect may pass its request to a router, even this one.
			first := !x.echoEntered.Swap(true) && reflect.ValueOf(x.next).Equal(e)
			x.echoNoRoute.Store(first && kindAt(handler.Pointer()+1)&noRoute != 0 && !writerFrames().followsUserCode() && hasDefaultErrors(e))
			return handler.Call(c)
		})}
	})})
}

// hasDefaultErrors reports whether echo itself will write its 404.
func hasDefaultErrors(e reflect.Value) bool {
	return strings.Contains(runtime.FuncForPC(e.Elem().FieldByName("HTTPErrorHandler").Pointer()).Name(), ".(*Echo).DefaultHTTPErrorHandler")
}
