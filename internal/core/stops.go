package core

import (
	"cmp"
	"slices"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/engine"
)

// stops is the steps that keep one run of a handler from going on.
//
// A handler may branch on a step's error only if a rerun would get the same error. Otherwise
// the rerun could take the other branch, and the call would do both. So while a step has no
// answer, the handler can have no further effect through the guard, except to try it again.
// A step that is refused for that reason has no answer either.
type stops struct {
	mu         sync.Mutex
	doubt      *ResultError     // of the first step whose outcome is unknown
	unanswered []unansweredStep // in the order in which they first failed
	refusal    *ResultError     // that Complete, a downstream call or a step with a bad name has got
}

type unansweredStep struct {
	name string
	err  *ResultError
	// refused says that it has not been tried. It may be the fallback of any step before it.
	refused bool
	// needed says that the handler's own answer cannot stand without this step's: the step
	// was refused, or an earlier run may have taken it.
	needed bool
}

// check returns the error for the named step, or for any other effect if step is "", unless
// that may go ahead.
func (s *stops) check(step string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch i := slices.IndexFunc(s.unanswered, named(step)); {
	case s.doubt != nil:
		return s.doubt
	case len(s.unanswered) == 0, i == 0, i > 0 && !s.unanswered[i].refused:
		return nil
	case step == "":
		s.refusal = s.unanswered[0].err
	case i < 0:
		s.unanswered = append(s.unanswered, unansweredStep{name: step, err: s.unanswered[0].err, refused: true, needed: true})
	}
	return s.unanswered[0].err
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

// needOperator is addDoubt for a cause that no retry will end.
func (s *stops) needOperator(cause error) error {
	return s.addDoubt(&ResultError{status: status.New(codes.Unknown, cause.Error()), needsOperator: true})
}

// addUnanswered stops the run until the step has an answer.
func (s *stops) addUnanswered(name string, err *ResultError, mayHaveRun bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := slices.IndexFunc(s.unanswered, named(name)); i >= 0 {
		s.unanswered[i] = unansweredStep{name: name, err: err, needed: mayHaveRun || s.unanswered[i].needed}
	} else {
		s.unanswered = append(s.unanswered, unansweredStep{name: name, err: err, needed: mayHaveRun})
	}
}

// refuse keeps the handler's answer from standing, and returns err.
func (s *stops) refuse(err *ResultError) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.refusal = cmp.Or(s.refusal, err)
	return err
}

func (s *stops) answered(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unanswered = slices.DeleteFunc(s.unanswered, named(name))
}

// overruling returns the error that takes the place of the handler's own answer, or nil.
func (s *stops) overruling() *ResultError {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.doubt == nil && slices.ContainsFunc(s.unanswered, func(step unansweredStep) bool { return step.needed }) {
		return s.unanswered[0].err
	}
	return cmp.Or(s.doubt, s.refusal)
}
