package idempotency

import (
	"errors"
	"strconv"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/protoadapt"
	"google.golang.org/protobuf/types/known/durationpb"
)

// RefusalReason says why the guard refused a call. On the wire it is the reason
// of a google.rpc.ErrorInfo whose domain is "idempotency".
type RefusalReason string

const (
	// ReasonKeyRequired (InvalidArgument): the method needs a key.
	ReasonKeyRequired RefusalReason = "KEY_REQUIRED"
	// ReasonKeyInvalid (InvalidArgument): the key is malformed, or was sent to
	// a streaming method.
	ReasonKeyInvalid RefusalReason = "KEY_INVALID"
	// ReasonKeyReused (InvalidArgument): the key belongs to another request.
	ReasonKeyReused RefusalReason = "KEY_REUSED"
	// ReasonInProgress (Unavailable): an earlier attempt is still running.
	// Retry with the same key.
	ReasonInProgress RefusalReason = "IN_PROGRESS"
	// ReasonStoreUnavailable (Unavailable): this attempt did not run; an
	// earlier one may have. Retry with the same key.
	ReasonStoreUnavailable RefusalReason = "STORE_UNAVAILABLE"
	// ReasonOutcomeUnknown (Unknown): the effect may or may not have happened.
	// Retry later with the same key, never with a new one. Where a retry can
	// settle it, the attempt that failed keeps its handler's own code.
	ReasonOutcomeUnknown RefusalReason = "OUTCOME_UNKNOWN"
	// ReasonDuplicate (AlreadyExists): the call has already succeeded, and its
	// method has [WithRejectDuplicates]. The response is a status detail.
	ReasonDuplicate RefusalReason = "DUPLICATE"
	// ReasonResultLost (DataLoss): the call ran, but its answer was over the
	// size limit or cannot be read.
	ReasonResultLost RefusalReason = "RESULT_LOST"
)

const (
	errorDomain = "idempotency"
	retryDelay  = 500 * time.Millisecond
)

// Reason returns why a guard refused the call that failed with err, or "" for
// any other error.
func Reason(err error) RefusalReason {
	var carrier interface{ GRPCStatus() *status.Status }
	if !errors.As(err, &carrier) {
		return ""
	}
	return reasonOf(carrier.GRPCStatus())
}

func reasonOf(st *status.Status) RefusalReason {
	for _, detail := range st.Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok && info.GetDomain() == errorDomain {
			return RefusalReason(info.GetReason())
		}
	}
	return ""
}

// refusal is a ready-made answer of the guard's own. It has no headers, which
// would turn gRPC's built-in retry off.
type refusal struct {
	reason  RefusalReason
	status  *status.Status
	trailer metadata.MD
}

var (
	keyReused = newRefusal(ReasonKeyReused, codes.InvalidArgument, noRetryTrailer,
		"this key was used for a different request; send the first request unchanged, or use a new key for a new operation")
	inProgress = newRefusal(ReasonInProgress, codes.Unavailable,
		metadata.Pairs(pushbackTrailer, strconv.FormatInt(retryDelay.Milliseconds(), 10)),
		"an earlier attempt is still running; retry with the same key").
		with(&errdetails.RetryInfo{RetryDelay: durationpb.New(retryDelay)})
	storeUnavailable = newRefusal(ReasonStoreUnavailable, codes.Unavailable, nil,
		"the key could not be checked, so this attempt did not run; an earlier one may have; retry with the same key")
	outcomeUnknown = newRefusal(ReasonOutcomeUnknown, codes.Unknown, nil,
		"the call may or may not have taken effect; retry later with the same key, never with a new one")
	duplicate = newRefusal(ReasonDuplicate, codes.AlreadyExists, noRetryTrailer,
		"this call has already succeeded; do not retry; its response is in the status details")
	resultLost = newRefusal(ReasonResultLost, codes.DataLoss, noRetryTrailer,
		"this call has already run, but its answer cannot be given again; look its outcome up, and do not retry with a new key")
	keyOnStream = newRefusal(ReasonKeyInvalid, codes.InvalidArgument, noRetryTrailer,
		"a key cannot protect a streaming method; call it without one")
)

func keyRequired(header string) *refusal {
	return newRefusal(ReasonKeyRequired, codes.InvalidArgument, noRetryTrailer,
		"this method needs a key; send a unique value in "+header+", and the same one on every retry")
}

func keyInvalid(cause error) *refusal {
	return newRefusal(ReasonKeyInvalid, codes.InvalidArgument, noRetryTrailer,
		cause.Error()+"; send one key of 1 to 255 printable ASCII characters, such as a UUID")
}

func newRefusal(reason RefusalReason, code codes.Code, trailer metadata.MD, message string) *refusal {
	return refusalFrom(reason, status.New(code, "idempotency: "+message), trailer)
}

func refusalFrom(reason RefusalReason, st *status.Status, trailer metadata.MD) *refusal {
	r := &refusal{reason: reason, status: st, trailer: trailer}
	return r.with(&errdetails.ErrorInfo{Domain: errorDomain, Reason: string(reason)})
}

// with returns a copy that has one more detail, if that can be marshalled.
func (r *refusal) with(detail protoadapt.MessageV1) *refusal {
	st, err := r.status.WithDetails(detail)
	if err != nil {
		return r
	}
	return &refusal{reason: r.reason, status: st, trailer: r.trailer}
}
