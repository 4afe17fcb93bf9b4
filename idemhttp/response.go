package idemhttp

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"

	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/idempotency/idempotency/internal/core"
	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/wire"
)

// Response is the answer to an HTTP request, for [idempotency.Complete] and
// [idempotency.Succeeded]. [idempotency.Guard.Inspect] shows a stored body under a type name
// that has its status, such as "http.Status201".
type Response struct {
	// Status is from 200 to 499. Zero means 200.
	Status int `json:"http_status"`
	// Header overrides, name by name, the headers that the handler has set so far.
	Header http.Header `json:"http_header,omitempty"`
	Body   []byte      `json:"http_body,omitempty"`
}

func (r Response) body() (core.Body, error) {
	code := cmp.Or(r.Status, http.StatusOK)
	if code < http.StatusOK || code >= http.StatusInternalServerError {
		return core.Body{}, fmt.Errorf("the status of an answer is from 200 to 499, and this one is %d", code)
	}
	return core.Body{Type: typeOf(code), Bytes: r.Body}, nil
}

// operatorsResponse reads the JSON that a key was settled with.
func operatorsResponse(text []byte) (resp Response, _ error) {
	var members map[string]json.RawMessage
	if json.Unmarshal(text, &members) != nil || members["http_status"] == nil {
		return Response{Header: http.Header{"Content-Type": {core.JSONType}}, Body: text}, nil
	}
	err := json.Unmarshal(text, &resp)
	return resp, err
}

// A response is stored as its body, under a type name that has its status, such as
// "http.Status201". One of 400 or more is an error to the guard, and has these as
// its first detail. Every later release must read both.
const typePrefix = "http.Status"

func typeOf(code int) string { return typePrefix + strconv.Itoa(code) }

func codeOf(typeName string) (code int, ok bool) {
	digits, ok := strings.CutPrefix(typeName, typePrefix)
	code, err := strconv.Atoi(digits)
	return code, ok && err == nil && code >= http.StatusOK && code <= 999
}

// failureBodyType is the second detail of a 5xx whose body was kept.
const failureBodyType = "http.Body"

func withHTTPStatus(c codes.Code, code int, message string, body []byte, more ...*anypb.Any) error {
	details := append([]*anypb.Any{{TypeUrl: typeOf(code), Value: body}}, more...)
	return status.ErrorProto(&spb.Status{Code: int32(c), Message: message, Details: details})
}

// httpStatusIn undoes withHTTPStatus.
func httpStatusIn(st *status.Status) (code int, body []byte, ok bool) {
	details := st.Proto().GetDetails()
	if len(details) == 0 {
		return 0, nil, false
	}
	code, ok = codeOf(details[0].GetTypeUrl())
	return code, details[0].GetValue(), ok
}

// failureBodyIn returns the body of a handler's 5xx, if st has it.
func failureBodyIn(st *status.Status) (body []byte, ok bool) {
	details := st.Proto().GetDetails()
	if len(details) < 2 || details[1].GetTypeUrl() != failureBodyType {
		return nil, false
	}
	return details[1].GetValue(), true
}

// The guard's own headers, as net/http spells them.
var (
	replayedHeader = http.CanonicalHeaderKey(wire.ReplayedHeader)
	finalHeader    = http.CanonicalHeaderKey(wire.FinalTrailer)
)

// isGuards also keeps what a downstream guard has said out of a proxied response.
func isGuards(name string) bool {
	return strings.EqualFold(name, replayedHeader) || strings.EqualFold(name, finalHeader) ||
		strings.EqualFold(name, wire.ReasonHeader) || name == wire.PushbackTrailer
}

// isAsWritten reports whether reply stands for what this request's handler has written. The
// guard may have overruled that, or have kept an earlier run's error in its place.
func (x *exchange) isAsWritten(reply *core.Reply) bool {
	rec := &x.recorder
	code, body, fromHandler := httpStatusIn(reply.Status)
	switch {
	case rec.isBreakage():
		return !reply.Final && (reply.Own || wire.ReasonOf(reply.Status) == engine.OutcomeUnknown)
	case reply.Status == nil || !reply.Own:
		return reply.Own
	case reply.Final:
		return code == rec.code && bytes.Equal(body, rec.body.Bytes()) && maps.EqualFunc(reply.Header, rec.header, slices.Equal)
	default:
		return fromHandler
	}
}

// respond sends the guard's reply.
func (x *exchange) respond(reply *core.Reply) {
	rec := &x.recorder
	asWritten := x.isAsWritten(reply)
	if rec.sent {
		if !asWritten {
			panic(http.ErrAbortHandler) // so that the caller cannot take what it has for the answer
		}
		rec.release()
		return
	}

	h, reason := x.w.Header(), wire.ReasonOf(reply.Status)
	if reason != "" {
		h.Set(wire.ReasonHeader, string(reason))
	}
	if asWritten {
		if reply.Final {
			h[finalHeader] = []string{strconv.Itoa(rec.status())}
		}
		rec.release()
		return
	}
	if reply.Replayed {
		h[replayedHeader] = []string{"true"}
	}
	code, body, fromHandler := httpStatusIn(reply.Status)
	header, trailer := reply.Header, reply.Trailer
	switch failureBody, broke := failureBodyIn(reply.Status); {
	case reply.Status == nil:
		code, _ = codeOf(reply.Type)
		body = reply.Bytes
	case broke:
		header, trailer, body = reply.FailureHeader, reply.FailureTrailer, failureBody
	case reason != "" || !fromHandler || !reply.Final:
		x.refuse(x.w, x.r, reply.Status, reply.Final)
		return
	}
	if reply.Final {
		h[finalHeader] = []string{strconv.Itoa(code)}
	}
	write(x.w, code, header, trailer, body)
}
