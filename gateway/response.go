package gateway

import (
	"context"
	"net/http"
	"slices"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency/internal/wire"
)

func markResponse(ctx context.Context, w http.ResponseWriter, _ proto.Message) error {
	markReplay(ctx, w.Header())
	return nil
}

func markReplay(ctx context.Context, h http.Header) {
	md, _ := runtime.ServerMetadataFromContext(ctx)
	if slices.Contains(md.HeaderMD[wire.ReplayedHeader], "true") {
		h.Set(wire.ReplayedHeader, "true")
	}
}

// translateErrors wraps the error handler that mux has now. A mux does not give
// its handler out, so a copy of the mux keeps it.
func translateErrors(mux *runtime.ServeMux) {
	inner := *mux
	runtime.WithErrorHandler(func(ctx context.Context, _ *runtime.ServeMux, m runtime.Marshaler, w http.ResponseWriter, r *http.Request, err error) {
		// The body has the reason. As a trailer, it would be raw bytes that break an HTTP/1.1 response.
		if md, ok := runtime.ServerMetadataFromContext(ctx); ok && wire.ReasonIn(err) != "" {
			md.TrailerMD.Delete("grpc-status-details-bin")
		}
		// Wrapping err in a runtime.HTTPStatusError would set the status too, but
		// would hide the gRPC status from a handler that calls status.Convert.
		ew := &errorWriter{ResponseWriter: w, ctx: ctx, err: err}
		runtime.HTTPError(ctx, &inner, m, ew, r, err)
	})(mux)
}

// errorWriter amends the status and headers that an error handler writes.
type errorWriter struct {
	http.ResponseWriter
	ctx     context.Context
	err     error
	started bool
}

func (w *errorWriter) WriteHeader(code int) {
	w.started = true
	markReplay(w.ctx, w.Header())

	st := status.Convert(w.err)
	if reason := wire.ReasonOf(st); reason != "" {
		w.Header().Set(wire.ReasonHeader, string(reason))
	}
	if refusal, retryAfter, ok := wire.HTTPRefusal(st); ok {
		if retryAfter != "" && w.Header().Get("Retry-After") == "" {
			w.Header().Set("Retry-After", retryAfter)
		}
		if code == runtime.HTTPStatusFromCode(st.Code()) {
			code = refusal
		}
	}
	w.ResponseWriter.WriteHeader(code)
}

func (w *errorWriter) Write(b []byte) (int, error) {
	if !w.started {
		w.WriteHeader(http.StatusOK)
	}
	return w.ResponseWriter.Write(b)
}

// Unwrap is for [http.ResponseController].
func (w *errorWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
