package core

import (
	"errors"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/engine"
)

// These checks keep a rerun from contradicting an earlier run, after a deploy or a loss of records.

// checkHistory stops the run for an operator if [engine.Attempt.CheckHistory] fails.
func (c *call) checkHistory(a *engine.Attempt) error {
	if err := a.CheckHistory(); err != nil {
		return c.stops.needOperator(err)
	}
	return nil
}

// checkSuccess stops a run that is about to succeed, if an earlier run has taken a step that
// it has not reached. A deploy may have renamed that step, so that its effect has happened twice.
//
// This cannot come before the second effect. Until the handler returns, the run looks just like
// one that takes the same steps in another order, as a loop over a map does.
func (c *call) checkSuccess(a *engine.Attempt) error {
	if !a.MayHaveOmittedSteps() {
		return nil
	}
	step, err := firstWithEffect(a.UnreachedSteps())
	switch {
	case errors.Is(err, engine.ErrNotSure):
		return c.stops.needOperator(engine.ErrStepsExpired)
	case err != nil:
		return c.stops.refuse(&ResultError{status: status.New(codes.Unavailable, "idempotency: the call's earlier steps could not be read"), didNothing: true})
	case step != "":
		a.NoteOmission()
		return c.stops.needOperator(fmt.Errorf("this run did not reach step %q, which an earlier run has taken; "+
			"if a deploy has renamed it, its effect has happened twice; release the call to let it succeed", step))
	default:
		return nil
	}
}

// checkAllReached fails if an earlier run got further than this one, or may have. A definite
// error would then tell the caller that a new key is safe, although a step's effect is in place.
func checkAllReached(a *engine.Attempt) (engine.Return, error) {
	if a.HadSteps() {
		if err := a.CheckHistory(); err != nil {
			return engine.NeedsOperator, err
		}
	}
	return checkNoEffect(a.UnreachedSteps, "this run did not reach step %q, which an earlier run has taken")
}

// checkAllUndosGiven fails if a deploy has removed the undo of a step that has succeeded.
func checkAllUndosGiven(a *engine.Attempt) (engine.Return, error) {
	return checkNoEffect(a.StepsWithoutTheirUndos, "step %q had an undo in an earlier run, and has none in this one")
}

// checkNoEffect fails if one of the steps may have had an effect. format has a verb for its path.
func checkNoEffect(steps func() ([]engine.Entry, error), format string) (engine.Return, error) {
	step, err := firstWithEffect(steps())
	switch {
	case errors.Is(err, engine.ErrNotSure):
		return engine.NeedsOperator, errors.New("its steps have expired")
	case err != nil:
		return engine.Overruled, errors.New("its earlier steps could not be read")
	case step != "":
		return engine.Breakage, fmt.Errorf(format, step)
	default:
		return 0, nil
	}
}

// firstWithEffect returns the path of the first step that has not failed, or "". It passes err on.
func firstWithEffect(steps []engine.Entry, err error) (string, error) {
	for _, step := range steps {
		stored, _ := DecodeAnswer(step.Answer)
		if failed := step.State == engine.StateDone && stored.Status != nil; !failed {
			return step.Step, err
		}
	}
	return "", err
}
