package gateway

import (
	"context"
	"net/http"
	goruntime "runtime"
	"strings"
	"sync"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/protobuf/proto"
)

// prependResponseOption puts opt ahead of the user's, any of which may send the
// headers by choosing a status such as 201.
func prependResponseOption(mux *runtime.ServeMux, opt func(context.Context, http.ResponseWriter, proto.Message) error) {
	runtime.WithForwardResponseOption(opt)(mux)
	opts := mux.GetForwardResponseOptions()
	copy(opts[1:], opts)
	opts[0] = opt
}

// afterOptions returns a function for a middleware to call whenever it is put
// on a route. That runs f once, when the mux has had all its options and before
// it serves: earlier, a later option could undo f, and later, f would race with
// requests.
func afterOptions(f func()) func() {
	var once sync.Once
	return func() {
		if !optionIsAddingRoute() {
			once.Do(f)
		}
	}
}

// optionIsAddingRoute reports whether the caller was reached from an option
// such as runtime.WithHealthzEndpoint. NewServeMux puts the middleware on those
// routes again when it has finished. Only the stack tells the two moments
// apart. The error handler must not be wrapped at the first one: the wrapper would
// keep a copy of the unfinished mux, on which the default handler panics.
func optionIsAddingRoute() bool {
	var pcs [32]uintptr
	frames := goruntime.CallersFrames(pcs[:goruntime.Callers(0, pcs[:])])
	adding := false
	for {
		frame, more := frames.Next()
		if strings.HasSuffix(frame.Function, "/runtime.NewServeMux") {
			return adding
		}
		if !more {
			return false
		}
		adding = adding || strings.HasSuffix(frame.Function, "/runtime.(*ServeMux).Handle")
	}
}
