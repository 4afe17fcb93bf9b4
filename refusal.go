package idempotency

import (
	"github.com/idempotency/idempotency/internal/wire"
)

// RefusalReason says why the guard refused a call. On the wire it is the reason
// of a google.rpc.ErrorInfo whose domain is "idempotency".
type RefusalReason string

const (
	// ReasonKeyRequired (InvalidArgument): the method needs a key.
	ReasonKeyRequired RefusalReason = "KEY_REQUIRED"
	// ReasonKeyInvalid (InvalidArgument): the key is malformed, or was sent to
	// a stream that is not guarded.
	ReasonKeyInvalid RefusalReason = "KEY_INVALID"
	// ReasonKeyReused (InvalidArgument): the key belongs to another request.
	ReasonKeyReused RefusalReason = "KEY_REUSED"
	// ReasonKeyCancelled (FailedPrecondition): the key was cancelled before it took
	// effect. See [Guard.Cancel]. A new key is safe.
	ReasonKeyCancelled RefusalReason = "KEY_CANCELLED"
	// ReasonInProgress (Unavailable): an earlier attempt is still running.
	// Retry with the same key.
	ReasonInProgress RefusalReason = "IN_PROGRESS"
	// ReasonStoreUnavailable (Unavailable): this attempt did not run; an
	// earlier one may have. Retry with the same key.
	ReasonStoreUnavailable RefusalReason = "STORE_UNAVAILABLE"
	// ReasonOverloaded (Unavailable): this attempt did not run, because too many
	// handlers have outlived their callers. Retry with the same key.
	ReasonOverloaded RefusalReason = "OVERLOADED"
	// ReasonOutcomeUnknown (Unknown): the effect may or may not have happened.
	// Retry later with the same key, never with a new one. If the handler
	// broke with a code such as Unavailable, the error keeps that code.
	ReasonOutcomeUnknown RefusalReason = "OUTCOME_UNKNOWN"
	// ReasonDuplicate (AlreadyExists): the call has already succeeded, and its
	// method has [WithRejectDuplicates]. The response is a status detail.
	ReasonDuplicate RefusalReason = "DUPLICATE"
	// ReasonResultLost (DataLoss): the call ran, but its answer was over the
	// size limit or cannot be read.
	ReasonResultLost RefusalReason = "RESULT_LOST"
)

// Reason returns why a guard refused the call that failed with err, or "" for
// any other error. It reads the errors of grpc-go and of Connect.
func Reason(err error) RefusalReason { return RefusalReason(wire.ReasonIn(err)) }
