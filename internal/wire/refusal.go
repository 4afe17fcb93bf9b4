package wire

import (
	"net/http"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/protoadapt"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/idempotency/idempotency/internal/engine"
)

// Retry is the advice that comes with a reason.
type Retry uint8

const (
	// Never means that the same call would be refused again.
	Never Retry = iota
	// Soon means that the same key should be sent again after a short wait.
	Soon
	// Later means that the same key may get its answer once somebody settles it.
	Later
)

// Refusal is how a reason looks to a caller.
type Refusal struct {
	Code  codes.Code
	HTTP  int
	Retry Retry
	// Delay is how long the server asks the caller to wait, if it does.
	Delay time.Duration
	Text  string
}

// Refusals has every reason.
var Refusals = map[engine.Reason]Refusal{
	engine.KeyRequired: {codes.InvalidArgument, http.StatusBadRequest, Never, 0,
		"send a unique value, and the same one on every retry"},
	engine.KeyInvalid: {codes.InvalidArgument, http.StatusBadRequest, Never, 0,
		"send one key of 1 to 255 printable ASCII characters, such as a UUID"},
	engine.KeyReused: {codes.InvalidArgument, http.StatusUnprocessableEntity, Never, 0,
		"this key was used for a different request; send the first request unchanged, or use a new key for a new operation"},
	engine.KeyCancelled: {codes.FailedPrecondition, http.StatusGone, Never, 0,
		"this key was cancelled before it took effect; use a new key for a new operation"},
	engine.InProgress: {codes.Unavailable, http.StatusConflict, Soon, 500 * time.Millisecond,
		"an earlier attempt is still running; retry with the same key"},
	engine.StoreUnavailable: {codes.Unavailable, http.StatusServiceUnavailable, Soon, 0,
		"the key could not be checked, so this attempt did not run; an earlier one may have; retry with the same key"},
	engine.Overloaded: {codes.Unavailable, http.StatusServiceUnavailable, Soon, 0,
		"the server has too much unfinished work, so this attempt did not run; retry with the same key"},
	engine.OutcomeUnknown: {codes.Unknown, http.StatusInternalServerError, Later, 0,
		"the call may or may not have taken effect; retry later with the same key, never with a new one"},
	engine.Duplicate: {codes.AlreadyExists, http.StatusConflict, Never, 0,
		"this call has already succeeded; do not retry; its response is in the status details"},
	engine.ResultLost: {codes.DataLoss, http.StatusInternalServerError, Never, 0,
		"this call has already run, but its answer cannot be given again; look its outcome up, and do not retry with a new key"},
}

const errorDomain = "idempotency"

// Status returns the refusal for a reason. problem, if not empty, says what is
// wrong with this call, ahead of the reason's usual text.
func Status(reason engine.Reason, problem string) *status.Status {
	r := Refusals[reason]
	if problem != "" {
		problem += "; "
	}
	st := WithReason(status.New(r.Code, "idempotency: "+problem+r.Text), reason)
	if r.Delay > 0 {
		st = WithDetail(st, &errdetails.RetryInfo{RetryDelay: durationpb.New(r.Delay)})
	}
	return st
}

// Unusable is the refusal of a key that no change of spelling would mend.
func Unusable(problem string) *status.Status {
	return WithReason(status.New(Refusals[engine.KeyInvalid].Code, "idempotency: "+problem), engine.KeyInvalid)
}

// WithReason returns a copy of st that carries reason.
func WithReason(st *status.Status, reason engine.Reason) *status.Status {
	return WithDetail(st, &errdetails.ErrorInfo{Domain: errorDomain, Reason: string(reason)})
}

// WithDetail returns st with one more detail, if that can be marshalled.
func WithDetail(st *status.Status, detail protoadapt.MessageV1) *status.Status {
	if more, err := st.WithDetails(detail); err == nil {
		return more
	}
	return st
}

// ReasonOf returns the reason that st carries, or "".
func ReasonOf(st *status.Status) engine.Reason {
	for _, detail := range st.Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok && info.GetDomain() == errorDomain {
			return engine.Reason(info.GetReason())
		}
	}
	return ""
}

// WithoutReason drops the details of a downstream guard's refusal, which speak
// of another key than the caller's.
func WithoutReason(st *status.Status) *status.Status {
	if ReasonOf(st) == "" {
		return st
	}
	return status.New(st.Code(), st.Message())
}
