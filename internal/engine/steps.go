package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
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
	used  map[string]bool // by this attempt
	order []string
	saves []*save // of steps that have returned while they were being saved
}

var nameEscaper = strings.NewReplacer("%", "%25", "/", "%2F")

// DoStep is [Engine.Do] for a step of the attempt. It fills in req's identity, and
// returns an error if the name cannot be used. req has the attempt's [Attempt.Sum].
func (a *Attempt) DoStep(ctx context.Context, name string, req *Request) (Result, error) {
	if a.lease == nil {
		return Result{}, errors.New("a reconciler has no steps")
	}
	s, path := a.stepsOfCall(), nameEscaper.Replace(name)
	if a.Step != "" {
		path = a.Step + "/" + path
	}
	if err := s.use(name, path); err != nil {
		return Result{}, err
	}
	req.Identity = a.Identity
	req.Step = path

	c := newCall(ctx, a.engine, req, stepID(s.call.ID, path))
	defer c.waiter.end()
	c.steps, c.stepHistory = s, s.index.list(ctx, path)
	a.engine.admission.hold()
	return c.lead(), nil
}

func (a *Attempt) stepsOfCall() *steps {
	if a.steps.Load() == nil {
		a.steps.CompareAndSwap(nil, &steps{call: a, index: newStepIndex(a), used: map[string]bool{}})
	}
	return a.steps.Load()
}

func (s *steps) use(name, path string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case strings.TrimSpace(name) == "" || len(name) > MaxStepName:
		return fmt.Errorf("its name must have 1 to %d bytes", MaxStepName)
	case strings.Count(path, "/") >= MaxStepDepth:
		return fmt.Errorf("steps are nested more than %d deep", MaxStepDepth)
	case s.used[path]:
		return errors.New("its name has been used already in this run; in a loop, add the item's id to it")
	case len(s.used) >= MaxSteps:
		return fmt.Errorf("the call has more than %d steps", MaxSteps)
	}
	s.used[path], s.order = true, append(s.order, path)
	return nil
}

// paths returns those of the steps so far, in order.
func (s *steps) paths() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clip(s.order)
}

// addSave notes the save of a step that has not waited for it. s may be nil.
func (s *steps) addSave(w *save) {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.saves = append(s.saves, w)
}

// awaitSaves waits for the first try at each earlier step's save, so that a crash inside
// the next step leaves no doubt about those. A save stays on the list until it has had
// that try, since concurrent steps must all wait for it. s may be nil.
func (s *steps) awaitSaves() {
	if s == nil {
		return
	}
	s.mu.Lock()
	s.saves = slices.DeleteFunc(s.saves, (*save).hasBeenTried)
	saves := slices.Clone(s.saves)
	s.mu.Unlock()
	for _, w := range saves {
		<-w.tried
	}
}
