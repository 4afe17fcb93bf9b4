package engine

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/idempotency/idempotency/store"
)

// An attempt that takes a call over must not contradict the earlier ones. This file has
// what it can find out about them. A first attempt reads nothing.

// ErrHistoryLost is why a call may not go on.
var ErrHistoryLost = errors.New("the store may have lost how far the call got, such as a fallback or an undo; " +
	"find out, and then give the call its answer, or release it to let it go on")

// CheckHistory fails if the store may have lost some of what earlier attempts did, and nobody
// may have put that back. A step that ran now could then follow its own fallback, or an undo.
// A call that is being undone is safe, since it never goes forward. a is a call's or a step's.
func (a *Attempt) CheckHistory() error {
	call := a.lease
	if a.Step != "" && call != nil {
		call = a.stepsOfCall().call.lease
	}
	if call == nil || !call.takeover {
		return nil
	}
	call.mu.Lock()
	defer call.mu.Unlock()
	c := &call.claim
	// With a series, the index tells that the steps have expired.
	expired := !call.series.known() && time.Since(c.historyFrom) >= c.stepsTTL()
	intact := c.historyFrom.Add(time.Millisecond).After(a.lease.intactSince) // The stored time is rounded down.
	if c.undoing != nil || intact && !expired {
		return nil
	}
	c.historyLost = true
	return ErrHistoryLost
}

// intactSince returns the moment since which the store lacks nothing, by the result of a claim.
func intactSince(granted store.Record) time.Time {
	if since := granted.PutBackSince; !since.IsZero() && since.Before(granted.VouchedSince) {
		return since
	}
	return granted.VouchedSince
}

// HadSteps reports whether this attempt has begun a step, or an earlier one is known to have.
func (a *Attempt) HadSteps() bool {
	a.lease.mu.Lock()
	defer a.lease.mu.Unlock()
	return a.lease.claim.hadSteps
}

// hasCommitted reports whether a transaction has taken the attempt's answer, which was checked then.
func (a *Attempt) hasCommitted() bool {
	a.lease.mu.Lock()
	defer a.lease.mu.Unlock()
	return a.lease.taken != nil
}

// OmittedSteps is [Attempt.UnreachedSteps] for a call that is about to succeed, less those that an
// operator has let it omit. A run that has taken no step cannot have repeated one under another name.
func (a *Attempt) OmittedSteps() ([]Entry, error) {
	if !a.lease.takeover || a.Step != "" || a.steps.Load() == nil || a.hasCommitted() {
		return nil, nil
	}
	steps, err := a.UnreachedSteps()
	mayOmit := a.mayOmit()
	return slices.DeleteFunc(steps, func(step Entry) bool { return mayOmit(step.Step) }), err
}

// An omission stands for one build going on without one step. A release allows only those that
// the call had stopped for, since the operator has judged no other step and no other code.
const omissionSize = 8

func (e *Engine) omission(path string) []byte {
	id := hashID([]byte(e.Build + "/" + path))
	return id[:omissionSize]
}

// mayOmit returns a test of whether an operator has let this build of the call a go on without a step.
func (a *Attempt) mayOmit() func(path string) bool {
	allowed := map[string]bool{}
	for omission := range slices.Chunk(a.lease.claim.allowedOmissions, omissionSize) {
		allowed[string(omission)] = true
	}
	return func(path string) bool { return allowed[string(a.engine.omission(path))] }
}

// NoteOmissions records the unreached steps that the call has stopped for, so that a release allows
// them. foreign says that another build took them, and so may be able to finish the call.
func (a *Attempt) NoteOmissions(paths []string, foreign bool) {
	if foreign {
		a.noteStoppedBuild()
	}
	call := a.stepsOfCall().call.lease
	call.mu.Lock()
	defer call.mu.Unlock()
	if call.claim.omissions != nil { // The operator is shown only the first stop.
		return
	}
	for _, path := range paths {
		call.claim.omissions = append(call.claim.omissions, a.engine.omission(path)...)
	}
}

// noteStoppedBuild records that the call has stopped for something that another build may have.
func (a *Attempt) noteStoppedBuild() {
	call := a.stepsOfCall().call.lease
	call.mu.Lock()
	defer call.mu.Unlock()
	call.claim.stoppedBuilds = slices.Compact(slices.Sorted(slices.Values(append([]string{a.engine.Build}, call.stoppedBefore...))))
}

// maxMisses is how many runs may fail without reaching an earlier run's step or undo. A handler
// that fails early can heal by itself, but one whose code has changed cannot.
const maxMisses = 4

// NoteMiss records such a run, and reports whether the call now needs an operator or another build.
func (a *Attempt) NoteMiss() (needsOperator bool) {
	a.lease.mu.Lock()
	a.lease.claim.misses++
	needsOperator = a.lease.claim.misses >= maxMisses
	a.lease.mu.Unlock()
	if needsOperator {
		a.noteStoppedBuild()
	}
	return needsOperator
}

// UnreachedSteps returns the outermost steps that earlier attempts have begun and this one has
// not. The error is an [ErrNotSure] if they can no longer be known.
func (a *Attempt) UnreachedSteps() ([]Entry, error) {
	steps, err := a.earlierSteps(func(_ *steps, _ []string, path string) (string, bool) {
		return path, isHandlersStep(path) && !a.usedPaths[path] && !strings.Contains(path, "/")
	})
	for i := 0; err == nil && i < len(steps); i++ {
		steps[i], err = a.lookForOpenTransaction(steps[i])
	}
	return slices.DeleteFunc(steps, func(step Entry) bool { return step.State == StateAbsent }), err
}

// noUndoSuffix ends a path in the index that names no key. It says that the step has no undo,
// although the index predicted one.
const noUndoSuffix = "%noundo"

// StepsWithoutTheirUndos returns the finished steps for which an earlier attempt has listed an
// undo, and this one has given none. The error is as for [Attempt.UnreachedSteps].
func (a *Attempt) StepsWithoutTheirUndos() ([]Entry, error) {
	steps, err := a.earlierSteps(func(s *steps, listed []string, path string) (string, bool) {
		step, isUndo := UndoneStep(path)
		return step, isUndo && !s.known[path] && !slices.Contains(listed, step+noUndoSuffix)
	})
	return slices.DeleteFunc(steps, func(step Entry) bool { return step.State != StateDone }), err
}

// stepPicker chooses a step for a path in the index, or none. It is called with s.mu held.
type stepPicker func(s *steps, listed []string, path string) (step string, ok bool)

// earlierSteps looks at the steps that pick chooses.
func (a *Attempt) earlierSteps(pick stepPicker) ([]Entry, error) {
	l := a.lease
	if !l.takeover {
		return nil, nil
	}
	if a.HadSteps() && l.series.known() && time.Since(l.series.since) >= l.claim.stepsTTL() {
		return nil, fmt.Errorf("%w: %w", ErrNotSure, ErrStepsExpired)
	}
	return readAfterRun(a, func() ([]Entry, error) {
		listed, err := a.engine.readIndex(a, l.store, l.id)
		if errors.Is(err, errIndexUnreadable) {
			err = backoff.Permanent(err)
		}
		if err != nil {
			return nil, err
		}
		return a.engine.getSteps(a, l.store, a.Identity, l.id, a.stepsOfCall().choose(listed, pick))
	})
}

// readAfterRun tries a read for two leases. The work of a has run, so to give up at the store's
// first failure would lose its answer.
func readAfterRun[T any](a *Attempt, read func() (T, error)) (T, error) {
	return backoff.Retry(a, read, backoff.WithBackOff(retryPace()), backoff.WithMaxElapsedTime(2*a.lease.policy.Lease))
}

func (s *steps) choose(listed []string, pick stepPicker) (picked []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, path := range listed {
		if step, ok := pick(s, listed, path); ok {
			picked = append(picked, step)
		}
	}
	return picked
}

// lookForOpenTransaction looks again at a step that seems absent, and fails if a transaction
// has it locked. A step under [Policy.SingleTransaction] has no claim, so only a write finds that.
func (a *Attempt) lookForOpenTransaction(step Entry) (Entry, error) {
	if step.State != StateAbsent {
		return step, nil
	}
	st, free := a.engine.storeFor(a, step.Identity, time.Now()), releasedUnchecked(a.lease.owner)
	rec, err := st.put(a, step.ID, step.seen.record.Version, free)
	return a.engine.describe(step.Identity, step.ID, rec), err
}
