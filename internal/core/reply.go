package core

import (
	"strconv"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/wire"
)

// Reply is what a transport sends to its caller. A refusal is an Answer with only a Status.
type Reply struct {
	Answer
	// Own says that the answer comes from this call's own [Transport.Run]. Any other
	// body has been through [Transport.Decode].
	Own bool
	// Replayed says that it is another attempt's, and Final that a retry would get the same.
	Replayed, Final bool
	// These are what a handler had set when it broke, if Status is its own error. [Reply.Metadata]
	// leaves them out, as it does for any refusal.
	FailureHeader, FailureTrailer metadata.MD

	retryAfter  time.Duration
	notExecuted bool
	errorIDs    []string // of a function's error
}

// Err returns the status as an error, or nil.
func (r *Reply) Err() error {
	if r.notExecuted {
		return NotExecuted(r.Status.Err())
	}
	return r.Status.Err()
}

var replayedHeader = metadata.Pairs(wire.ReplayedHeader, "true")

// Metadata returns the answer's headers and trailers with the guard's own added, as gRPC
// and Connect send them. They must not be changed. A refusal has no headers, which would
// turn gRPC's built-in retry off.
func (r *Reply) Metadata() (header, trailer metadata.MD) {
	header, trailer = r.Header, r.Trailer
	if r.Replayed {
		header = join(header, replayedHeader)
	}
	if r.Final {
		trailer = join(trailer, wire.Final(r.Status.Code()))
	}
	if r.retryAfter > 0 {
		trailer = join(trailer, metadata.Pairs(wire.PushbackTrailer, strconv.FormatInt(r.retryAfter.Milliseconds(), 10)))
	}
	return header, trailer
}

func join(a, b metadata.MD) metadata.MD {
	if len(a) == 0 {
		return b
	}
	return metadata.Join(a, b)
}

// refusal is an error of the guard's own.
type refusal struct {
	status *status.Status // which has a reason if the key or its record is the cause
	cause  error          // for the server's eyes only
}

// usualStatuses spares an outage the cost of building the same status for each call.
var usualStatuses = sync.OnceValue(func() map[engine.Reason]*status.Status {
	statuses := map[engine.Reason]*status.Status{}
	for reason := range wire.Refusals {
		statuses[reason] = wire.Status(reason, "")
	}
	return statuses
})

func refusalFor(reason engine.Reason, cause error) *refusal {
	return &refusal{usualStatuses()[reason], cause}
}

// badKey says what is wrong with a call's key, ahead of the reason's usual text.
func badKey(reason engine.Reason, problem string) *refusal {
	return &refusal{status: wire.Status(reason, problem)}
}

// unusableKey is for a key that no change of spelling would mend.
func unusableKey(text string) *refusal { return &refusal{status: wire.Unusable(text)} }

func failure(code codes.Code, text string, cause error) *refusal {
	return &refusal{status.New(code, "idempotency: "+text), cause}
}

// failureOf is for the error of a user's function. That is sent only if it is a status,
// and so was written for the caller.
func failureOf(err error, code codes.Code, text string) *refusal {
	st, ok := status.FromError(err)
	if fromConnect := wire.ConnectStatus(err); fromConnect != nil {
		st, ok = fromConnect, true
	}
	if ok && st.Code() != codes.OK {
		return &refusal{status: wire.WithoutReason(st)}
	}
	return failure(code, text, err)
}

func (r *refusal) event() engine.Event {
	e := engine.Event{Decision: engine.Refused, Reason: wire.ReasonOf(r.status), Why: r.status.Message(), Err: r.cause}
	if e.Reason == "" {
		e.Why = "the call could not be identified" // the message may be a user's, and quote the request
	}
	return e
}

// setUnknown makes r what a caller gets from a handler that ended with a, and left its key unknown.
func (r *Reply) setUnknown(cause engine.Cause, a Answer) {
	r.Answer, r.errorIDs = Answer{Status: unknownStatus(cause, a.Status)}, a.Trailer[errorIDsTrailer]
	if cause == engine.CauseError {
		r.FailureHeader, r.FailureTrailer = a.Header, a.Trailer
	}
}

// unknownStatus is what a caller gets for a handler's error that left its key unknown.
func unknownStatus(cause engine.Cause, st *status.Status) *status.Status {
	// gRPC drops the details of a status whose message is not UTF-8.
	p := st.Proto()
	p.Message = strings.ToValidUTF8(p.Message, "?")
	// Breakage keeps its code, so that clients retry it as they otherwise would.
	if cause != engine.CauseError {
		usual := usualStatuses()[engine.OutcomeUnknown]
		p = status.New(usual.Code(), usual.Message()+" ("+p.Message+")").Proto()
	}
	return wire.WithReason(status.FromProto(p), engine.OutcomeUnknown)
}
