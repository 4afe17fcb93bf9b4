package gateway

import (
	"context"
	"net/http"
	"slices"
	"strings"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
)

var errUnguarded = status.Error(codes.Internal, "idempotency: this route was registered with Register...HandlerServer, "+
	"which skips the guard, so it was not run; register it with Register...Handler and a connection to the gRPC server")

// screen refuses the requests that the guard would never get to judge.
func (c config) screen(mux *runtime.ServeMux, next runtime.HandlerFunc) runtime.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request, params map[string]string) {
		refuse := func(err error) {
			_, marshaler := runtime.MarshalerForRequest(mux, r)
			runtime.HTTPError(r.Context(), mux, marshaler, w, r, err)
		}
		defer func() {
			switch p := recover(); p {
			case nil:
			case any(errUnguarded):
				refuse(errUnguarded)
			default:
				panic(p)
			}
		}()

		switch {
		case c.err != nil:
			refuse(c.err)
		case slices.ContainsFunc(c.keys(r), unprintable):
			refuse(unprintableKey())
		default:
			next(w, r, params)
		}
	}
}

// forwardKey is a metadata annotator. Unlike a header matcher, that adds to the
// user's own instead of replacing it.
func (c config) forwardKey(ctx context.Context, r *http.Request) metadata.MD {
	keys := c.keys(r)

	// Only Register…HandlerServer installs this stream. A call with no key is
	// stopped too, because its method may require one.
	_, inProcess := grpc.ServerTransportStreamFromContext(ctx).(*runtime.ServerTransportStream)
	if inProcess && (len(keys) > 0 || r.Method != http.MethodGet && r.Method != http.MethodHead) {
		// This is the one hook between that stream and the handler, and it cannot
		// return an error. screen recovers.
		panic(errUnguarded)
	}

	if len(keys) == 0 {
		return nil
	}
	return metadata.MD{c.keyHeader: keys}
}

// keys returns every value that the caller may have meant as its key. The guard
// parses them, and refuses two that differ.
func (c config) keys(r *http.Request) []string {
	var keys []string
	for _, name := range slices.Compact([]string{idempotency.KeyHeader, c.keyHeader}) {
		keys = append(keys, r.Header.Values(name)...)
		keys = append(keys, r.Header.Values(runtime.MetadataHeaderPrefix+name)...)
	}
	return keys
}

func unprintable(key string) bool {
	return strings.ContainsFunc(key, func(r rune) bool { return r < ' ' || r > '~' })
}

// unprintableKey is the guard's refusal, for a key that gRPC cannot take to it.
func unprintableKey() error {
	st, err := status.New(codes.InvalidArgument,
		"idempotency: the key is not printable ASCII; send one key of 1 to 255 printable ASCII characters, such as a UUID").
		WithDetails(&errdetails.ErrorInfo{Domain: "idempotency", Reason: string(idempotency.ReasonKeyInvalid)})
	if err != nil {
		return err
	}
	return st.Err()
}
