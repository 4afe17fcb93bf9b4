package wire

import (
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// firstSentHeader is from OASIS Repeatable Requests.
const firstSentHeader = "Repeatability-First-Sent"

// ReasonHeader carries a refusal's reason to an HTTP caller, whatever the body is.
const ReasonHeader = "Idempotent-Reason"

// IsRead reports whether r's key, if it has one, is to be ignored.
func IsRead(r *http.Request) bool {
	return r.Method == http.MethodGet || r.Method == http.MethodHead || r.Method == http.MethodOptions
}

// StripHTTP returns a copy of h without what [Strip] takes out.
func StripHTTP(h http.Header, keyHeader string) http.Header {
	h, names := h.Clone(), stripped(keyHeader)
	maps.DeleteFunc(h, func(name string, _ []string) bool {
		same := func(other string) bool { return strings.EqualFold(name, other) }
		return same(firstSentHeader) || slices.ContainsFunc(names[:], same)
	})
	return h
}

// HTTPAge returns how long ago an HTTP caller says that it first sent its key.
func HTTPAge(h http.Header) (time.Duration, error) {
	age, _, err := HTTPHeaders(h).Age()
	return age, err
}

// HTTPRefusal returns the HTTP status of the refusal that st is, and its
// Retry-After if it has one. It reports false for a handler's own error, which
// may have a reason too, and keeps the status of its code.
func HTTPRefusal(st *status.Status) (code int, retryAfter string, ok bool) {
	refusal, ok := Refusals[ReasonOf(st)]
	if !ok || refusal.Code != st.Code() {
		return 0, "", false
	}
	if refusal.Retry != Soon {
		return refusal.HTTP, "", true
	}
	delay := time.Second
	for _, detail := range st.Details() {
		if info, ok := detail.(*errdetails.RetryInfo); ok {
			delay = max(delay, info.GetRetryDelay().AsDuration())
		}
	}
	return refusal.HTTP, strconv.FormatInt(int64((delay+time.Second-1)/time.Second), 10), true
}

// HTTPStatus is the usual status of a gRPC code, as google.rpc.Code gives it.
func HTTPStatus(code codes.Code) int {
	switch code {
	case codes.OK:
		return http.StatusOK
	case codes.Canceled:
		return 499
	case codes.InvalidArgument, codes.FailedPrecondition, codes.OutOfRange:
		return http.StatusBadRequest
	case codes.Unauthenticated:
		return http.StatusUnauthorized
	case codes.PermissionDenied:
		return http.StatusForbidden
	case codes.NotFound:
		return http.StatusNotFound
	case codes.AlreadyExists, codes.Aborted:
		return http.StatusConflict
	case codes.ResourceExhausted:
		return http.StatusTooManyRequests
	case codes.Unimplemented:
		return http.StatusNotImplemented
	case codes.Unavailable:
		return http.StatusServiceUnavailable
	case codes.DeadlineExceeded:
		return http.StatusGatewayTimeout
	default:
		return http.StatusInternalServerError
	}
}

// CodeOfHTTP is the gRPC code that a handler's HTTP status counts as. Every 5xx
// is [Breakage], and so is 499, which says that the handler was cancelled.
func CodeOfHTTP(code int) codes.Code {
	for _, c := range [...]codes.Code{
		codes.InvalidArgument, codes.Unauthenticated, codes.PermissionDenied, codes.NotFound, codes.Aborted,
		codes.ResourceExhausted, codes.Canceled, codes.Unavailable, codes.DeadlineExceeded,
	} {
		if HTTPStatus(c) == code {
			return c
		}
	}
	switch {
	case code < http.StatusBadRequest:
		return codes.OK
	case code < http.StatusInternalServerError:
		return codes.FailedPrecondition
	default:
		return codes.Internal
	}
}
