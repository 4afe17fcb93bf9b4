package core

import (
	"errors"
	"fmt"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/engine"
)

// These checks keep a rerun from contradicting an earlier run, after a deploy or a loss of records.

const unreachedFormat = "this run did not reach %s, which an earlier run has taken"

// checkHistory stops the run for an operator if [engine.Attempt.CheckHistory] fails.
func (c *call) checkHistory(a *engine.Attempt) error {
	if err := a.CheckHistory(); err != nil {
		return c.stops.needOperator(err)
	}
	return nil
}

const (
	adviceOnRename = "do not release the call if a deploy has renamed or moved one, or its effect will happen twice; in that case let the build that took it finish the call, as by a rollback; otherwise release the call to let it go on"
	adviceOnRepeat = "if one has run again under another name, its effect has happened twice; release the call to let it succeed"
)

// checkNotRenamed stops a run whose step a is about to run, and may have run under another name.
func (c *call) checkNotRenamed(a *engine.Attempt, name string) error {
	paths, err := a.FormerNames()
	if len(paths) > 0 {
		if err := c.stops.check(name); err != nil { // which is why other goroutines have not caught up
			return err
		}
	}
	return c.stopForUnreached(a, paths, err, true)
}

// checkSuccess stops a call or a step that is about to succeed without a step that an earlier run has taken.
func (c *call) checkSuccess(a *engine.Attempt) error {
	if paths, err := a.DroppedSteps(); len(paths) > 0 || err != nil {
		return c.stopForUnreached(a, paths, err, true)
	}
	paths, err := withEffect(a.OmittedSteps())
	return c.stopForUnreached(a, paths, err, false)
}

// stopForUnreached takes the result of a look for such steps. foreign says that another build took them.
func (c *call) stopForUnreached(a *engine.Attempt, paths []string, err error, foreign bool) error {
	switch {
	case errors.Is(err, engine.ErrNotSure):
		return c.stops.needOperator(engine.ErrStepsExpired)
	case err != nil:
		return c.stops.refuse(&ResultError{status: status.New(codes.Unavailable, "idempotency: the call's earlier steps could not be checked"), didNothing: true})
	case len(paths) == 0:
		return nil
	}
	a.NoteOmissions(paths, foreign)
	advice := adviceOnRepeat
	if foreign {
		advice = adviceOnRename
	}
	return c.stops.needOperator(fmt.Errorf(unreachedFormat+"; %s", nameSteps(paths), advice))
}

// maxNamed keeps an error that names steps within the limits of a gRPC trailer.
const maxNamed = 5

func nameSteps(paths []string) string {
	var names []string
	for _, path := range paths[:min(len(paths), maxNamed)] {
		names = append(names, fmt.Sprintf("step %.300q", path))
	}
	if more := len(paths) - maxNamed; more > 0 {
		names = append(names, fmt.Sprintf("%d more", more))
	}
	return strings.Join(names, " and ")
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
	return checkNoEffect(a.StepsWithoutTheirUndos, "%s had an undo in an earlier run, and has none in this one")
}

// checkNoEffect fails if one of the steps may have had an effect. format has a verb for their names.
func checkNoEffect(steps func() ([]engine.Entry, error), format string) (engine.Return, error) {
	paths, err := withEffect(steps())
	switch {
	case errors.Is(err, engine.ErrNotSure):
		return engine.NeedsOperator, errors.New("its steps have expired")
	case err != nil:
		return engine.Overruled, errors.New("its earlier steps could not be read")
	case len(paths) > 0:
		return engine.Breakage, fmt.Errorf(format, nameSteps(paths))
	default:
		return 0, nil
	}
}

// withEffect returns the paths of the steps that have not failed. It passes err on.
func withEffect(steps []engine.Entry, err error) (paths []string, _ error) {
	for _, step := range steps {
		stored, _ := DecodeAnswer(step.Answer)
		if failed := step.State == engine.StateDone && stored.Status != nil; !failed {
			paths = append(paths, step.Step)
		}
	}
	return paths, err
}
