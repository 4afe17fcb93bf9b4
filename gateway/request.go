package gateway

import (
	"context"
	"net/http"
	"slices"
	"strings"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/wire"
)

// checkRequest removes the key from a read. It refuses a request whose key or age
// would not reach the guard, and one whose route skips the guard.
func (c config) checkRequest(mux *runtime.ServeMux, next runtime.HandlerFunc) runtime.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request, params map[string]string) {
		if wire.IsRead(r) {
			r = c.withoutKey(r)
		}
		_, badAge := wire.HTTPAge(r.Header)
		var err error
		switch {
		case c.err != nil:
			err = c.err
		case slices.ContainsFunc(c.keys(r), unprintable):
			// gRPC cannot take such a key to the guard.
			err = wire.Status(engine.KeyInvalid, "the key is not printable ASCII").Err()
		case badAge != nil && len(c.keys(r)) > 0:
			err = wire.Unusable(badAge.Error()).Err()
		default:
			err = catchInProcess(func() { next(w, r, params) })
		}
		if err != nil {
			_, marshaler := runtime.MarshalerForRequest(mux, r)
			runtime.HTTPError(r.Context(), mux, marshaler, w, r, err)
		}
	}
}

// forwardKey is a metadata annotator. Unlike a header matcher, that adds to the
// user's own instead of replacing it.
func (c config) forwardKey(ctx context.Context, r *http.Request) metadata.MD {
	if wire.IsRead(r) {
		// A name that an annotator gives, even with no values, displaces what a
		// header matcher has put under it.
		return metadata.MD{wire.KeyHeader: nil, c.keyHeader: nil}
	}
	// A call with no key is stopped too, because its method may require one.
	abortIfInProcess(ctx)
	keys := c.keys(r)
	if len(keys) == 0 {
		return nil
	}
	md := metadata.MD{c.keyHeader: keys}
	if age, _ := wire.HTTPAge(r.Header); age > 0 { // checkRequest has refused a bad one
		md.Set(wire.AgeHeader, wire.FormatAge(age))
	}
	return md
}

// headers returns the names under which a caller may send its key.
func (c config) headers() []string {
	names := []string{wire.KeyHeader, runtime.MetadataHeaderPrefix + wire.KeyHeader}
	if c.keyHeader != wire.KeyHeader {
		names = append(names, c.keyHeader, runtime.MetadataHeaderPrefix+c.keyHeader)
	}
	return names
}

// keys returns every value that the caller may have meant as its key. The guard
// parses them, and refuses two that differ.
func (c config) keys(r *http.Request) []string {
	var keys []string
	for _, name := range c.headers() {
		keys = append(keys, r.Header.Values(name)...)
	}
	return keys
}

// withoutKey leaves r as it is, since its owner may still read it.
func (c config) withoutKey(r *http.Request) *http.Request {
	if len(c.keys(r)) == 0 {
		return r
	}
	r = r.Clone(r.Context())
	for _, name := range c.headers() {
		r.Header.Del(name)
	}
	return r
}

func unprintable(key string) bool {
	return strings.ContainsFunc(key, func(r rune) bool { return r < ' ' || r > '~' })
}
