package core

import (
	"slices"
	"sync"

	"github.com/idempotency/idempotency/internal/engine"
)

// stops is the steps that keep one run of a handler from going on.
//
// A handler may branch on a step's error only if a rerun would get the same error. Otherwise
// the rerun could take the other branch, and the call would do both. So while a step has no
// answer, the handler can have no further effect through the guard, except to try it again.
type stops struct {
	mu         sync.Mutex
	doubt      *ResultError // of the first step whose outcome is unknown
	unanswered []unansweredStep
	// binding says that the handler's own answer cannot stand while a step is unanswered:
	// something has been refused because of one, or an earlier run may have taken one.
	binding bool
}

type unansweredStep struct {
	name string
	err  *ResultError
}

// check returns the error for the named step, or for any other effect if step is "", unless
// that may go ahead.
func (s *stops) check(step string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.doubt != nil:
		return s.doubt
	case len(s.unanswered) == 0 || slices.ContainsFunc(s.unanswered, named(step)):
		return nil
	default:
		s.binding = true
		return s.unanswered[0].err
	}
}

func named(name string) func(unansweredStep) bool {
	return func(step unansweredStep) bool { return step.name == name }
}

// addDoubt stops the run for good, and returns the error of its first doubt.
func (s *stops) addDoubt(doubt *ResultError) error {
	doubt.status = unknownStatus(engine.CauseError, doubt.status)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.doubt == nil {
		s.doubt = doubt
	}
	return s.doubt
}

// addUnanswered stops the run until the step has an answer.
func (s *stops) addUnanswered(name string, err *ResultError, mayHaveRun bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unanswered = append(slices.DeleteFunc(s.unanswered, named(name)), unansweredStep{name, err})
	s.binding = s.binding || mayHaveRun
}

func (s *stops) answered(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unanswered = slices.DeleteFunc(s.unanswered, named(name))
	s.binding = s.binding && len(s.unanswered) > 0
}

// overruling returns the error that takes the place of the handler's own answer, or nil.
func (s *stops) overruling() *ResultError {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.doubt == nil && s.binding {
		return s.unanswered[0].err
	}
	return s.doubt
}
