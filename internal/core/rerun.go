package core

import (
	"errors"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/engine"
)

// These checks keep a rerun from contradicting an earlier run, after a deploy or a loss of records.

const unreachedFormat = "this run did not reach step %q, which an earlier run has taken"

// checkHistory stops the run for an operator if [engine.Attempt.CheckHistory] fails.
func (c *call) checkHistory(a *engine.Attempt) error {
	if err := a.CheckHistory(); err != nil {
		return c.stops.needOperator(err)
	}
	return nil
}

// checkNotRenamed stops a run whose step a is about to run, and may have run under another name.
func (c *call) checkNotRenamed(a *engine.Attempt) error {
	former, err := a.FormerName()
	return c.stopForUnreached(a, former, err, "if a deploy has renamed it, restore its name first, or its effect will happen twice; release the call to let it go on")
}

// checkSuccess stops a run that is about to succeed, if an earlier run has taken a step that it
// has not reached. That step may be a removed one, or have a name that changes from run to run.
func (c *call) checkSuccess(a *engine.Attempt) error {
	if !a.MayHaveOmittedSteps() {
		return nil
	}
	step, err := firstWithEffect(a.UnreachedSteps())
	return c.stopForUnreached(a, step, err, "if it has run again under another name, its effect has happened twice; release the call to let it succeed")
}

// stopForUnreached takes the result of a look for such a step, which is "" if there is none.
func (c *call) stopForUnreached(a *engine.Attempt, step string, err error, advice string) error {
	switch {
	case errors.Is(err, engine.ErrNotSure):
		return c.stops.needOperator(engine.ErrStepsExpired)
	case err != nil:
		return c.stops.refuse(&ResultError{status: status.New(codes.Unavailable, "idempotency: the call's earlier steps could not be checked"), didNothing: true})
	case step != "":
		a.NoteOmission()
		return c.stops.needOperator(fmt.Errorf(unreachedFormat+"; %s", step, advice))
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
	return checkNoEffect(a.UnreachedSteps, unreachedFormat)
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
