package idemhttp

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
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
// [idempotency.Succeeded].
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

func withHTTPStatus(c codes.Code, code int, message string, body []byte) error {
	return status.ErrorProto(&spb.Status{Code: int32(c), Message: message, Details: []*anypb.Any{{TypeUrl: typeOf(code), Value: body}}})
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

// maxQuoted bounds what is kept of the body of a handler that broke.
const maxQuoted = 1 << 10

// failure is a handler's response as an error.
func (x *exchange) failure(code int, body []byte) error {
	c := cmp.Or(wire.CodeOfHTTP(code), codes.Aborted) // a success, after NotExecuted
	message := fmt.Sprintf("%s %.300s answered %d", x.r.Method, x.r.URL.EscapedPath(), code)
	if !wire.Breakage.Has(c) {
		return withHTTPStatus(c, code, message, body)
	}
	if len(body) > 0 && x.recorder.live.Get("Content-Encoding") == "" {
		message += ": " + strings.TrimSpace(string(body[:min(len(body), maxQuoted)]))
	}
	return withHTTPStatus(c, code, strings.ToValidUTF8(message, "?"), nil)
}

// The guard's own headers, as net/http spells them.
var (
	replayedHeader = http.CanonicalHeaderKey(wire.ReplayedHeader)
	finalHeader    = http.CanonicalHeaderKey(wire.FinalTrailer)
)

// isGuards also keeps what a downstream guard has said out of a proxied response.
func isGuards(name string) bool {
	return strings.EqualFold(name, replayedHeader) || strings.EqualFold(name, finalHeader) || name == wire.PushbackTrailer
}

// respond sends the guard's reply.
func (x *exchange) respond(reply *core.Reply) {
	h := x.w.Header()
	apply(h, reply.Header, reply.Trailer)
	code, body, fromHandler := httpStatusIn(reply.Status)
	switch {
	case reply.Status == nil:
		code, _ = codeOf(reply.Type)
		body = reply.Bytes
	case wire.ReasonOf(reply.Status) != "":
		code, body = problem(h, reply.Status)
	case reply.Own && !reply.Final: // nothing happened
		code, body = x.recorder.code, x.recorder.body.Bytes()
	case !fromHandler || !reply.Final:
		code, body = problem(h, reply.Status)
	}
	if reply.Replayed {
		h[replayedHeader] = []string{"true"}
	}
	if reply.Final {
		h[finalHeader] = []string{strconv.Itoa(code)}
	}
	x.w.WriteHeader(code)
	_, _ = x.w.Write(body) // the caller may have left
}

// problem sets the headers of an error in the form of RFC 9457, and returns the rest.
func problem(h http.Header, st *status.Status) (code int, body []byte) {
	code, _, ok := httpStatusIn(st)
	if refusal, retryAfter, refused := wire.HTTPRefusal(st); !ok && refused {
		code = refusal
		if retryAfter != "" {
			h.Set("Retry-After", retryAfter)
		}
	} else if !ok {
		code = wire.HTTPStatus(st.Code())
	}
	h.Set("Content-Type", "application/problem+json")
	h.Set("X-Content-Type-Options", "nosniff")
	body, _ = json.Marshal(struct { // which cannot fail
		Title  string        `json:"title,omitempty"`
		Status int           `json:"status"`
		Detail string        `json:"detail"`
		Reason engine.Reason `json:"reason,omitempty"`
	}{http.StatusText(code), code, st.Message(), wire.ReasonOf(st)})
	return code, append(body, '\n')
}

func writeProblem(w http.ResponseWriter, st *status.Status) {
	code, body := problem(w.Header(), st)
	w.WriteHeader(code)
	_, _ = w.Write(body) // the caller may have left
}
