package idemhttp

import (
	"reflect"
	"runtime"
	"strings"

	"github.com/idempotency/idempotency/internal/cow"
)

// A router and a handler write to the same writer, so only the call stack tells which of
// them has written. A function that is not known here counts as the handler's.

// frames is a set of kinds of stack frame.
type frames uint16

const (
	userCode   frames = 1 << iota // any function outside net/http and the routers
	noRoute                       // a router's own 404, 405 or redirect
	ginNoRoute                    // gin's 404 or 405, which follows any handlers that the engine has for it
	ginChain                      // gin's loop over a route's handlers, some of which may have returned
	ginHook                       // the guard's own route, whose loop has no other handler
	panicking                     // a deferred function is running because of a panic
	timeout                       // http.TimeoutHandler, whose 503 may come while the handler is still running
	recovery                      // gin's or echo's, which hides a panic once the response has begun
	rendering                     // a method of gin's or echo's that writes a whole response
	recoverer                     // chi's, whose late 500 a writer such as its logger's swallows
	ginEngine                     // which writes a 200 if nothing else has, even after a panic
	framework                     // any function of gin's or echo's
	wrapping                      // their adapter for a plain http.Handler
	pathValue                     // the inside of Request.PathValue
	echoHook                      // which sees any panic on its way to a recovery further out
	guardRun                      // where the guard calls the handler
)

// followsUserCode reports whether code of the user's may have run by the time of these frames.
func (f frames) followsUserCode() bool { return f&(userCode|ginChain) != 0 }

var (
	ourPrefix  = reflect.TypeFor[frames]().PkgPath() + "."
	frameKinds cow.Map[uintptr, frames]
)

func kindAt(pc uintptr) frames {
	kind, known := frameKinds.Snapshot()[pc]
	if !known {
		frame, _ := runtime.CallersFrames([]uintptr{pc}).Next()
		kind, _ = frameKinds.Add(pc, kindOf(frame.Function, frame.File), 4096)
	}
	return kind
}

// kindOf knows a router by its file, since an inlined closure has its caller's package in its name.
func kindOf(function, file string) frames {
	named := func(part string) bool { return strings.Contains(function, part) }
	in := func(part string) bool { return strings.Contains(file, part) }
	switch {
	case function == ourPrefix+"(*exchange).Run":
		return guardRun
	case strings.HasPrefix(function, ourPrefix+"hookEcho."):
		return echoHook
	case strings.HasPrefix(function, ourPrefix+"hookGin."):
		return ginHook
	case function == "runtime.gopanic":
		return panicking | userCode
	case function == "net/http.(*timeoutHandler).ServeHTTP":
		return timeout
	case function == "net/http.(*Request).patIndex":
		return pathValue
	case function == "net/http.NotFound", function == "net/http.(*redirectHandler).ServeHTTP",
		named("net/http.(*ServeMux).findHandler."), named("methodNotAllowedHandler.") && in("/go-chi/chi"):
		return noRoute
	case in("/go-chi/chi") && in("/middleware/recoverer.go"):
		return recoverer
	case strings.HasPrefix(function, "net/http."), strings.HasPrefix(function, "reflect."), strings.HasPrefix(function, ourPrefix), in("/go-chi/chi"):
		return 0
	case !in("/gin-gonic/gin") && !in("/labstack/echo"):
		return userCode
	case named("gin.redirectRequest"), named("/labstack/echo/v4.(*context).Redirect"),
		named("/labstack/echo/v4.init.func") && in("/echo.go"): // echo's 404 and 405 are package variables
		return framework | noRoute
	case named("gin.serveError"):
		return framework | ginNoRoute
	case named("gin.(*Context).Next"):
		return framework | ginChain
	case named("gin.(*Engine).handleHTTPRequest"):
		return framework | ginEngine
	case in("/recovery.go"), in("/middleware/recover.go"):
		return framework | recovery
	case named(".WrapH"), named(".WrapF"):
		return framework | wrapping
	case named("gin.(*Context).Render"), in("/labstack/echo") && in("/context.go") && !named(".Stream"):
		return framework | rendering
	default:
		return framework
	}
}

// callers yields the kinds of the frames around its caller, innermost first, and at most 72.
// Unwinding is slow, so it starts with a few, which are enough for most handlers.
func callers(yield func(frames) bool) {
	var pcs [64]uintptr
	skip := 2
	for _, batch := range [...]int{8, len(pcs)} {
		for _, pc := range pcs[:runtime.Callers(skip, pcs[:batch])] {
			if !yield(kindAt(pc)) {
				return
			}
		}
		skip += batch
	}
}

// writerFrames returns the frames between its caller, such as the recorder, and the guard.
func writerFrames() (found frames) {
	for kind := range callers {
		if kind == guardRun {
			return found
		}
		if found&userCode == 0 || found&echoHook != 0 {
			kind &^= recovery // It can hide nothing: no handler is running, or the hook is watching.
		}
		if found&userCode != 0 {
			kind &^= ginEngine // A handler is writing, and not the engine.
		}
		if found&ginHook != 0 {
			kind &^= ginChain
		}
		found |= kind
	}
	return found | userCode // the handler has started this goroutine, or is far down the stack
}

// insideFramework reports whether the middleware is running as one of gin's or echo's own.
// Their handlers may leave the response to be written after it has returned.
func insideFramework() bool {
	for kind := range callers {
		if kind&framework != 0 {
			return kind&wrapping == 0
		}
	}
	return false
}
