package idempotency

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"strings"
	"time"

	"github.com/google/uuid"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// NotExecuted marks a handler's error as meaning that nothing happened. The
// caller gets err, nothing is stored, and a retry runs the handler. Any other
// error is the call's answer, and is replayed. NotExecuted(nil) is nil.
func NotExecuted(err error) error {
	if err == nil {
		return nil
	}
	return notExecutedError{marked{err}}
}

// OutcomeUnknown marks a handler's error as meaning that something may have
// happened. This call and its retries get [ReasonOutcomeUnknown] until the key
// is settled. It wins over [NotExecuted], and is an error even if err is nil.
func OutcomeUnknown(err error) error {
	if err == nil {
		err = errors.New("the outcome is unknown")
	}
	return outcomeUnknownError{marked{err}}
}

type (
	notExecutedError    struct{ marked }
	outcomeUnknownError struct{ marked }
)

// marked is an error that reaches the client just as the one inside would.
type marked struct{ error }

func (m marked) Unwrap() error              { return m.error }
func (m marked) GRPCStatus() *status.Status { return statusOf(m.error) }

// statusOf maps a non-nil error as a gRPC server does, but never to OK.
func statusOf(err error) *status.Status {
	st, ok := status.FromError(err)
	if !ok {
		return status.FromContextError(err)
	}
	if st.Code() == codes.OK {
		return status.New(codes.Unknown, err.Error())
	}
	return st
}

// Call describes an attempt at a keyed call.
type Call struct {
	// Scope, Method and Key are the record's identity.
	Scope, Method, Key string
	// ID is their hash as 32 hex digits. It is the same on every attempt, which
	// suits a reference that a bank can later be asked about.
	ID string
	// Attempt is 1, and one more than that of the unknown attempt when a key is
	// run again. A released attempt does not count, so its number is used again.
	Attempt int
	// Started is when the attempt claimed the key, by its server's clock, to the
	// millisecond. A reconciler or an operator sees the same value as the
	// handler did, so ID and Started together name the attempt.
	Started time.Time
}

// FromContext returns the call that a handler or a reconciler is working on,
// and false if the call has no key.
func FromContext(ctx context.Context) (Call, bool) {
	ex := executionFrom(ctx)
	if ex == nil {
		return Call{}, false
	}
	c := ex.call
	return Call{
		Scope: c.scope, Method: ex.method, Key: c.key, ID: hex.EncodeToString(c.id[:]),
		Attempt: ex.attempt, Started: time.UnixMilli(ex.started.UnixMilli()),
	}, true
}

// DeriveKey returns a key, in the form of a UUID, for a downstream call that a
// handler makes. It is the same on every run of one record and step, and
// different for any other. For a call that has no key, it is random.
func DeriveKey(ctx context.Context, step string) string {
	ex := executionFrom(ctx)
	if ex == nil {
		return uuid.NewString()
	}
	return uuid.NewHash(sha256.New(), uuid.UUID(ex.call.id), []byte(step), 8).String()
}

// ending is what a handler's return means for its key.
type ending struct {
	decision Decision       // Executed, Released or LeftUnknown
	status   *status.Status // for the caller; nil with a response
	why      string
}

// ambiguous codes do not say whether the handler's own calls took effect.
const ambiguous codeSet = 1<<codes.Unavailable | 1<<codes.DeadlineExceeded | 1<<codes.Canceled |
	1<<codes.Unknown | 1<<codes.Internal

// judge reads a handler's error. cutShort says that its context had ended.
func (c *call) judge(err error, cutShort bool) ending {
	if err == nil {
		return ending{decision: Executed, why: "the handler succeeded"}
	}
	st, downstream := withoutRefusal(statusOf(err)), Reason(err)
	unknown := func(why string) ending {
		text := outcomeUnknown.status.Message() + " (" + strings.ToValidUTF8(st.Message(), "?") + ")"
		return ending{LeftUnknown, refusalFrom(ReasonOutcomeUnknown, status.New(codes.Unknown, text), nil).status, why}
	}
	switch {
	case errors.As(err, new(outcomeUnknownError)):
		return unknown("the handler returned OutcomeUnknown")
	case errors.As(err, new(notExecutedError)):
		return ending{Released, st, "the handler returned NotExecuted"}
	case downstream == ReasonInProgress || downstream == ReasonOutcomeUnknown:
		return unknown("the handler passed up a downstream " + string(downstream))
	case cutShort:
		return unknown("the handler failed after it was cancelled")
	case c.policy.retryable.has(st.Code()):
		return ending{Released, st, "the handler's code is listed as retryable"}
	case c.policy.takesOver() && ambiguous.has(st.Code()):
		// The code stays, so that clients retry it as they otherwise would.
		// gRPC drops the details of a status whose message is not UTF-8.
		valid := st.Proto()
		valid.Message = strings.ToValidUTF8(valid.Message, "?")
		return ending{LeftUnknown, refusalFrom(ReasonOutcomeUnknown, status.FromProto(valid), nil).status, "the handler's code is ambiguous"}
	default:
		return ending{Executed, st, "the handler failed, and its error is the answer"}
	}
}

// withoutRefusal drops the details of a downstream guard's refusal, which speak
// of another key than the caller's.
func withoutRefusal(st *status.Status) *status.Status {
	if reasonOf(st) == "" {
		return st
	}
	return status.New(st.Code(), st.Message())
}
