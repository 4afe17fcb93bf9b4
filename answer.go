package idempotency

import (
	"context"
	"errors"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/protoadapt"
)

var errNotKept = errors.New("the answer was too large to store, or could not be marshalled")

// encode makes the record of a handler's answer: st, or if that is nil, resp.
// Where the answer cannot be stored, the record says that it is lost.
func (ex *execution) encode(resp any, st *status.Status) []byte {
	data, err := ex.tryEncode(resp, st)
	if err != nil {
		return ex.call.lostAnswer(err)
	}
	return data
}

// lostAnswer reports cause, and returns the record that takes the answer's place.
func (c *call) lostAnswer(cause error) []byte {
	c.report(Event{Decision: SaveFailed, Why: "the answer cannot be stored, so retries get RESULT_LOST", Err: cause})
	data, _ := encodeAnswer(c.g.keys, c.id, &answer{sum: c.sum, lost: true}, c.policy.maxAnswer) // tiny, so it cannot fail
	return data
}

func (ex *execution) tryEncode(resp any, st *status.Status) ([]byte, error) {
	c := ex.call
	a := answer{sum: c.sum}
	a.header, a.trailer = ex.recorded()
	if st != nil {
		a.status = st.Proto()
	} else if m, ok := asMessage(resp); ok {
		a.response, a.typeName = m, c.policy.storedName(m)
	} else if resp != nil {
		return nil, fmt.Errorf("the response is a %T, not a protobuf message", resp)
	}
	return encodeAnswer(c.g.keys, c.id, &a, c.policy.maxAnswer)
}

// send gives the caller what its own handler returned. record is its stored
// form, if it is an answer.
func (ex *execution) send(resp any, end ending, record []byte) (any, error) {
	c := ex.call
	header, trailer := ex.recorded()
	e := Event{Decision: end.decision, Final: true, Code: end.status.Code(), Why: end.why}
	switch end.decision {
	case Executed:
		c.flight.answer, e.Size = record, len(record)
	case LeftUnknown:
		header, trailer, e.Reason = nil, nil, ReasonOutcomeUnknown
	}
	sendMetadata(c.ctx, header, trailer)
	c.report(e)
	if end.status == nil {
		return resp, nil
	}
	if end.decision == Executed {
		sendMetadata(c.ctx, nil, noRetryTrailer)
	}
	// Not the handler's own error value: an outer interceptor that acted on it
	// would make the first answer differ from its replays.
	return nil, end.status.Err()
}

// replay answers a duplicate from a record.
func (c *call) replay(record []byte) (any, error) {
	c.flight.answer = record
	a, err := decodeAnswer(c.g.keys, c.id, record, c.policy.maxAnswer)
	switch {
	case err != nil:
		return c.refuse(resultLost, err)
	case !c.sum.Matches(a.sum):
		return c.refuse(keyReused, nil)
	case a.lost:
		return c.refuse(resultLost, errNotKept)
	}

	e := Event{Decision: Replayed, Final: true, Why: "the key already has an answer", Size: len(record)}
	var resp any
	if a.status != nil {
		e.Code, err = codes.Code(a.status.Code), status.ErrorProto(a.status)
		defer sendMetadata(c.ctx, nil, noRetryTrailer)
	} else {
		m, err := c.decodeResponse(&a)
		if err != nil {
			return c.refuse(resultLost, err)
		}
		if c.policy.rejectDuplicates {
			return c.refuse(duplicate.with(protoadapt.MessageV1Of(m)), nil)
		}
		resp = asGoValue(m)
	}
	sendMetadata(c.ctx, a.header, a.trailer)
	sendMetadata(c.ctx, replayedHeader, nil)
	c.report(e)
	return resp, err
}

// refuse ends the call with r. cause is for the server's eyes only.
func (c *call) refuse(r *refusal, cause error) (any, error) {
	sendMetadata(c.ctx, nil, r.trailer)
	e := Event{Decision: Refused, Final: true, Reason: r.reason, Code: r.status.Code(), Why: r.status.Message(), Err: cause}
	if r.reason == "" {
		e.Why = "the call could not be identified" // the message may be a user's, and quote the request
	}
	c.report(e)
	return nil, r.status.Err()
}

// refuseShared also refuses the duplicates that follow this call, unless the
// cause may be that this caller ran out of time.
func (c *call) refuseShared(r *refusal, cause error) (any, error) {
	if cause == nil || !hasEnded(c.ctx) {
		c.flight.refusal, c.flight.cause = r, cause
	} else if errors.Is(cause, context.Canceled) {
		cause = nil // a caller that hangs up is nobody's failure
	}
	return c.refuse(r, cause)
}
