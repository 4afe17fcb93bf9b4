package core

import (
	"errors"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/wire"
)

type (
	notExecutedError    struct{ wire.Wrapped }
	outcomeUnknownError struct{ wire.Wrapped }
)

// NotExecuted marks err as meaning that nothing happened.
func NotExecuted(err error) error { return notExecutedError{wire.Wrapped{Err: err}} }

// OutcomeUnknown marks err as meaning that something may have happened.
func OutcomeUnknown(err error) error { return outcomeUnknownError{wire.Wrapped{Err: err}} }

// classify says how a handler of any transport has ended, and with what status. It is the
// only place that looks at a handler's error. rerun says that an earlier attempt is in doubt.
func (c *call) classify(err error, rerun bool) (engine.Return, *status.Status) {
	ret, st := classifyError(err, c.policy.Retryable, rerun)
	lacksCredentials := c.resumed && (st.Code() == codes.Unauthenticated || st.Code() == codes.PermissionDenied) && !isStepsAnswer(err, st)
	if ret == engine.DefiniteError && (c.isUndo || lacksCredentials) {
		ret = engine.RetryableError // It had no effect, and must not be the last word.
	}
	stop := c.stops.overruling()
	if stop == nil || stop.didNothing && ret != engine.Response && ret != engine.DefiniteError {
		return ret, st
	}
	return stop.callsReturn(), wire.WithoutReason(stop.status)
}

// callsReturn is how a call ends if a step that has failed with e stops it.
func (e *ResultError) callsReturn() engine.Return {
	switch {
	case e.didNothing:
		return engine.Overruled
	case e.needsOperator:
		return engine.NeedsOperator
	default: // A retry can settle the step. Its code stays, so that clients make one.
		return engine.Breakage
	}
}

func classifyError(err error, retryable wire.Codes, rerun bool) (engine.Return, *status.Status) {
	if err == nil {
		return engine.Response, nil
	}
	st := wire.WithoutReason(wire.StatusOf(err))
	step, fromStep := errors.AsType[*ResultError](err)
	switch downstream := wire.ReasonIn(err); {
	case errors.As(err, new(outcomeUnknownError)):
		return engine.MarkedUnknown, st
	case errors.As(err, new(notExecutedError)):
		return engine.MarkedNotExecuted, st
	case fromStep && step.didNothing && !retryable.Has(st.Code()):
		return engine.Interrupted, st
	case downstream.Doubtful(),
		// The earlier attempt has used the downstream key, so it may have taken effect.
		rerun && (downstream == engine.KeyReused || downstream == engine.Duplicate):
		return engine.DownstreamDoubt, st
	case isStepsAnswer(err, st):
		return engine.DefiniteError, st
	case retryable.Has(st.Code()):
		return engine.RetryableError, st
	case wire.Breakage.Has(st.Code()):
		return engine.Breakage, st
	default:
		return engine.DefiniteError, st
	}
}

// isStepsAnswer reports whether err, whose status is st, is one that a step gives on every run.
func isStepsAnswer(err error, st *status.Status) bool {
	step, ok := errors.AsType[*ResultError](err)
	return ok && step.stepsAnswer && step.status.Code() == st.Code()
}
