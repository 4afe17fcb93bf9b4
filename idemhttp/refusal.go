package idemhttp

import (
	"encoding/json"
	"net/http"
	"strconv"

	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/wire"
)

// Refusal is an error that the guard sends in place of a handler's response.
type Refusal struct {
	// Status is its usual HTTP status.
	Status int
	// Reason is empty if neither the key nor its record is the cause, as for a body that
	// is too large, or an error that a reconciler or an operator has given as the answer.
	Reason idempotency.RefusalReason
	// Detail says what is wrong, and is meant for the caller.
	Detail string
	// Final says that a retry would get the same again.
	Final bool
}

// refuse sends an error that is not a handler's response.
func (c *config) refuse(w http.ResponseWriter, r *http.Request, st *status.Status, final bool) {
	code, _, ok := httpStatusIn(st)
	if usual, retryAfter, refused := wire.HTTPRefusal(st); !ok && refused {
		code = usual
		if retryAfter != "" {
			w.Header().Set("Retry-After", retryAfter)
		}
	} else if !ok {
		code = wire.HTTPStatus(st.Code())
	}
	if final {
		w.Header().Set(finalHeader, strconv.Itoa(code))
	}
	c.errorHandler(w, r, Refusal{Status: code, Reason: idempotency.RefusalReason(wire.ReasonOf(st)), Detail: st.Message(), Final: final})
}

// writeProblem writes a refusal in the form of RFC 9457.
func writeProblem(w http.ResponseWriter, _ *http.Request, refusal Refusal) {
	w.Header().Set("Content-Type", "application/problem+json")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(refusal.Status)
	_ = json.NewEncoder(w).Encode(struct { // the caller may have left
		Title  string                    `json:"title,omitempty"`
		Status int                       `json:"status"`
		Detail string                    `json:"detail"`
		Reason idempotency.RefusalReason `json:"reason,omitempty"`
	}{http.StatusText(refusal.Status), refusal.Status, refusal.Detail, refusal.Reason})
}
