package engine

import (
	"cmp"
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
	// held is the saves that wait for the next step's claim, or the call's answer.
	held heldSaves

	mu    sync.Mutex
	known map[string]bool // the paths so far
	order []string
	// active has the steps that are under way, or have a record that says that they ran. A
	// step counts once for each try of the steps around it.
	active map[string]int
	// closed says that the call has ended as having done nothing, so no step may begin.
	closed bool
	// blocking is the first step that has been found to need an operator.
	blocking string
	saves    []*save // of steps that have returned while they were being saved
}

var nameEscaper = strings.NewReplacer("%", "%25", "/", "%2F")

// StepName names a key inside a call.
type StepName struct {
	Name string
	// HasUndo says that the step has an undo, and Undo that this key is that undo.
	HasUndo, Undo bool
	// A Correction above 0 is the key that stands in for a finished step, or for the last
	// correction, whose result cannot be read. It never runs: it is unknown until an operator
	// gives it a result.
	Correction int
}

// undoSuffix ends the path of an undo. No escaped name has it, nor "%fix".
const undoSuffix = "%undo"

// IsUndo reports whether a path is that of an undo.
func IsUndo(path string) bool { return strings.HasSuffix(path, undoSuffix) }

// isHandlersStep reports whether a path in the index is one that a handler has named.
func isHandlersStep(path string) bool {
	return !IsUndo(path) && !strings.HasSuffix(path, noUndoSuffix) && !strings.Contains(path, "%fix")
}

// UndoneStep returns the path of the step that path undoes, if it is that of an undo.
func UndoneStep(path string) (step string, isUndo bool) { return strings.CutSuffix(path, undoSuffix) }

// Paths returns the path of the key within the step outer, and then any undo's.
func (n StepName) Paths(outer string) []string {
	path := nameEscaper.Replace(n.Name)
	if outer != "" {
		path = outer + "/" + path
	}
	switch {
	case n.Undo:
		return []string{path + undoSuffix}
	case n.Correction > 0:
		return []string{fmt.Sprintf("%s%%fix%d", path, n.Correction)}
	case n.HasUndo:
		return []string{path, path + undoSuffix}
	default:
		return []string{path}
	}
}

// DoStep is [Engine.Do] for a step of the attempt. It fills in req's identity, and
// returns an error if the name cannot be used. req has the attempt's [Attempt.Sum].
// A step that has no answer may be tried again.
func (a *Attempt) DoStep(ctx context.Context, name StepName, req *Request) (res Result, _ error) {
	switch {
	case a.lease == nil:
		return Result{}, errors.New("a reconciler has no steps")
	case strings.TrimSpace(name.Name) == "" || len(name.Name) > MaxStepName:
		return Result{}, fmt.Errorf("its name must have 1 to %d bytes", MaxStepName)
	}
	s, paths := a.stepsOfCall(), name.Paths(a.Step)
	path := paths[0]
	again, err := s.begin(a, paths)
	if err != nil {
		return Result{}, err
	}
	if name.HasUndo {
		s.call.lease.noteUndo()
	}
	req.Identity = a.Identity
	req.Step = path

	ctx, cancel := a.stepContext(ctx, s.call.lease.policy.Grace)
	defer cancel()
	a.awaitFormerNames(ctx, path)
	req.Arrived = time.Now()
	c := newCall(ctx, a.engine, req, StepID(s.call.ID, path))
	defer c.waiter.end()
	listed, place := s.index.list(ctx, paths, again, s.held.take())
	c.place = place
	defer place.hold()
	if req.Policy.SingleTransaction { // It will probably make no claim.
		place.hold()
	}
	c.steps, c.stepHistory = s, func() history {
		h := listed()
		h.unreadable, h.err = name.Correction > 0, cmp.Or(h.err, s.call.lease.checkNotUndoneElsewhere())
		return h
	}
	blocks := req.Policy.Recovery == Refuse // if the step panics, and the handler recovers
	defer func() {
		if blocks {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.blocking = cmp.Or(s.blocking, path)
		}
	}()
	a.engine.admission.hold()
	res = c.lead()
	if res.Reply == ReplyOwn && res.Ending == DidNothing || res.Reason == StoreUnavailable {
		s.endWithoutAnswer(a, path)
	}
	blocks = res.NeedsOperator && !errors.Is(res.Err, ErrStepsExpired)
	if blocks && name.Correction > 0 { // The build that stored the result may be able to read it.
		a.noteStoppedBuild()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	a.openCommits = append(a.openCommits, res.openCommits...)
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
		a.steps.CompareAndSwap(nil, &steps{call: a, index: newStepIndex(a), known: map[string]bool{}, active: map[string]int{}})
	}
	return a.steps.Load()
}

// begin counts a step of the attempt a, which is the call's or an outer step's. again says
// that an earlier try of that outer step has taken it.
func (s *steps) begin(a *Attempt, paths []string) (again bool, _ error) {
	path := paths[0]
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.closed:
		return false, errors.New("its handler has returned, and has said that nothing happened")
	case strings.Count(path, "/") >= MaxStepDepth:
		return false, fmt.Errorf("steps are nested more than %d deep", MaxStepDepth)
	case a.usedPaths[path]:
		return false, errors.New("its name has been used already in this run; in a loop, add the item's id to it")
	case !s.known[path] && len(s.known) >= MaxSteps:
		return false, fmt.Errorf("the call has more than %d steps", MaxSteps)
	}
	if len(s.known) == 0 {
		s.call.lease.noteSteps()
	}
	for _, path := range paths {
		if !s.known[path] {
			s.known[path], s.order = true, append(s.order, path)
		}
	}
	if a.usedPaths == nil {
		a.usedPaths = map[string]bool{}
	}
	a.usedPaths[path] = true
	s.active[path]++
	return s.active[path] > 1, nil
}

func (s *steps) endWithoutAnswer(a *Attempt, path string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(a.usedPaths, path)
	s.active[path]--
	if s.active[path] == 0 {
		delete(s.active, path)
	}
}

// hasSteps reports whether a call that has returned ret has a step that is finished or still
// running, or that it has gone on without. If it has none and its key may be freed, it can
// begin none from now on.
func (a *Attempt) hasSteps(ret Return) bool {
	if ret != MarkedNotExecuted && ret != RetryableError && ret != Interrupted && ret != Overruled {
		return false
	}
	s := a.stepsOfCall()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = len(s.active) == 0 && ret != Overruled
	return !s.closed
}

func (s *steps) blockingStep() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.blocking
}

// reached reports whether this run has come to a step.
func (s *steps) reached(path string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.known[path]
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

// openSaves returns the steps' saves that are not over, for a caller that is about to wait for
// them. So they are held no longer. s may be nil.
func (s *steps) openSaves() []*save {
	if s == nil {
		return nil
	}
	s.held.take().hold()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.saves = slices.DeleteFunc(s.saves, (*save).isOver)
	return slices.Clone(s.saves)
}
