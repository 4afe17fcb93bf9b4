package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/idempotency/idempotency/internal/wait"
)

// The limits on one call's steps.
const (
	MaxSteps     = 10_000
	MaxStepDepth = 8
	MaxStepName  = 255
)

// steps is what one attempt at a call knows of that call's steps.
//
// A step is a key of its own, named by its call and its path. The answers of a call's
// steps all expire one TTL after the call first began, so none outlasts the call's own
// record. From then on the call can start no step again.
type steps struct {
	call  *Attempt
	index *stepIndex

	mu    sync.Mutex
	known map[string]bool // the paths so far
	order []string
	// active counts the steps that are under way, or have a record that says that they ran.
	active int
	// closed says that the call has ended as having done nothing, so no step may begin.
	closed bool
	saves  []*save // of steps that have returned while they were being saved
}

var nameEscaper = strings.NewReplacer("%", "%25", "/", "%2F")

// DoStep is [Engine.Do] for a step of the attempt. It fills in req's identity, and
// returns an error if the name cannot be used. req has the attempt's [Attempt.Sum].
//
// A step that has no answer may be tried again. A correction above 0 asks for the key that
// stands in for a finished step, or for the last correction, whose result cannot be read.
// That key never runs: it is unknown until an operator gives it a result.
func (a *Attempt) DoStep(ctx context.Context, name string, correction int, req *Request) (res Result, _ error) {
	switch {
	case a.lease == nil:
		return Result{}, errors.New("a reconciler has no steps")
	case strings.TrimSpace(name) == "" || len(name) > MaxStepName:
		return Result{}, fmt.Errorf("its name must have 1 to %d bytes", MaxStepName)
	}
	s, path := a.stepsOfCall(), nameEscaper.Replace(name)
	if correction > 0 {
		path += fmt.Sprintf("%%fix%d", correction) // which no escaped name has
	}
	if a.Step != "" {
		path = a.Step + "/" + path
	}
	if err := s.begin(a, path); err != nil {
		return Result{}, err
	}
	req.Identity = a.Identity
	req.Step = path

	ctx, cancel := a.stepContext(ctx, s.call.lease.policy.Grace)
	defer cancel()
	c := newCall(ctx, a.engine, req, stepID(s.call.ID, path))
	defer c.waiter.end()
	listed := s.index.list(ctx, path)
	c.steps, c.stepHistory = s, func() history {
		h := listed()
		h.unreadable = correction > 0
		return h
	}
	a.engine.admission.hold()
	res = c.lead()
	if res.Reply == ReplyOwn && res.Ending == DidNothing || res.Reason == StoreUnavailable {
		s.endWithoutAnswer(a, path)
	}
	return res, nil
}

// stepContext returns the context of a step that was given ctx. It has ctx's deadline, and
// ends when the guard cancels the attempt. It outlives a cancellation by the handler's own
// code, and outlives the handler by grace.
func (a *Attempt) stepContext(given context.Context, grace time.Duration) (context.Context, context.CancelFunc) {
	if given.Err() != nil && a.Err() != nil {
		return given, func() {}
	}
	ctx, stopDeadline := withoutCancel(given, 0)
	ctx, cancel := context.WithCancelCause(ctx)
	stopWatching := context.AfterFunc(given, func() {
		select {
		case <-ctx.Done():
		case <-a.Done():
		}
		switch cause := context.Cause(a); {
		case errors.Is(cause, context.DeadlineExceeded): // as ctx's own deadline is about to say
		case !errors.Is(cause, context.Canceled):
			cancel(cause)
		case wait.Sleep(ctx, grace) == nil: // The handler has returned.
			cancel(errGraceOver)
		}
	})
	return ctx, func() { stopWatching(); cancel(nil); stopDeadline() }
}

func (a *Attempt) stepsOfCall() *steps {
	if a.steps.Load() == nil {
		a.steps.CompareAndSwap(nil, &steps{call: a, index: newStepIndex(a), known: map[string]bool{}})
	}
	return a.steps.Load()
}

// begin counts a step of the attempt a, which is the call's or an outer step's.
func (s *steps) begin(a *Attempt, path string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.closed:
		return errors.New("its handler has returned, and has said that nothing happened")
	case strings.Count(path, "/") >= MaxStepDepth:
		return fmt.Errorf("steps are nested more than %d deep", MaxStepDepth)
	case a.usedPaths[path]:
		return errors.New("its name has been used already in this run; in a loop, add the item's id to it")
	case !s.known[path] && len(s.known) >= MaxSteps:
		return fmt.Errorf("the call has more than %d steps", MaxSteps)
	case !s.known[path]:
		s.known[path], s.order = true, append(s.order, path)
	}
	if a.usedPaths == nil {
		a.usedPaths = map[string]bool{}
	}
	a.usedPaths[path] = true
	s.active++
	return nil
}

func (s *steps) endWithoutAnswer(a *Attempt, path string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(a.usedPaths, path)
	s.active--
}

// hasSteps reports whether a call that has returned ret has a step that is finished or still
// running. If it has none and its key may be freed, it can begin none from now on.
func (a *Attempt) hasSteps(ret Return) bool {
	if ret != MarkedNotExecuted && ret != RetryableError && ret != Interrupted {
		return false
	}
	s := a.stepsOfCall()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = s.active == 0
	return !s.closed
}

// paths returns those of the steps so far, in order. s may be nil.
func (s *steps) paths() []string {
	if s == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clip(s.order)
}

// addSave notes a step's save. s may be nil.
func (s *steps) addSave(w *save) {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.saves = append(s.saves, w)
}

// openSaves returns the steps' saves that are not over. s may be nil.
func (s *steps) openSaves() []*save {
	if s == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.saves = slices.DeleteFunc(s.saves, (*save).isOver)
	return slices.Clone(s.saves)
}
