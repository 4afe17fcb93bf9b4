package engine

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/idempotency/idempotency/store"
)

// A call that ends with a definite error undoes its steps before that error is its answer.
// The error goes into the claim first. Every later attempt finds it there, and runs the
// handler only to learn the undos, so the call never goes forward again. The claim also says
// how many undos there are to learn. Each undo is a step, which the index lists before the
// step that it undoes can run.

// Undoing returns the error that the call is being undone for, or nil if it is not.
func (a *Attempt) Undoing() ([]byte, error) {
	l := a.lease
	if l == nil || !l.isUndoing() {
		return nil, nil
	}
	_, answer, err := openAnswer(a.engine.keys, l.id, l.claim.undoing)
	return answer, err
}

// UndoCount returns how many steps the call has to undo in all, or 0 if it is not being undone.
func (a *Attempt) UndoCount() int {
	l := a.lease
	if l == nil {
		return 0
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.claim.undoCount
}

func (l *lease) isUndoing() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.claim.undoing != nil
}

func (l *lease) noteUndo() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.hasUndos = true
}

// checkNotUndoneElsewhere fails if another attempt may be undoing the call. It comes after a
// step's claim or lock: if the call's lease is still alive, then whoever takes it over finds that.
// The handler's cancellation is not enough, since a process that was frozen learns of it late.
func (l *lease) checkNotUndoneElsewhere() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	mayBeTakenOver := l.policy.Recovery != Refuse && l.answer == nil && l.taken == nil
	if l.hasUndos && mayBeTakenOver && (l.state != holding || time.Since(l.renewed) >= l.policy.Lease) {
		return errLapsed
	}
	return nil
}

// DefiniteErrorStands reports whether a definite error would now be the attempt's answer.
func (a *Attempt) DefiniteErrorStands() bool {
	ret := applyDownstreamDoubt(DefiniteError, a.downstream.Load().doubt())
	return endingFor(ret, runFacts{cancelled: a.cancelled()}) == Answered
}

// BeginUndo puts the call's error and the number of its undos in its claim. Nothing may be
// undone unless it succeeds.
func (a *Attempt) BeginUndo(failure Answer, count int) error {
	l := a.lease
	// From now on no step runs again, so a later attempt can get its result only from the store.
	waiting, stopWaiting := context.WithTimeout(a, l.policy.Lease)
	defer stopWaiting()
	for _, w := range a.steps.Load().openSaves() {
		w.await(waiting)
		if !w.isOver() {
			return errEarlierStepUnsaved
		}
	}
	if committed, err := a.engine.saver.allCommitted(waiting, a.stepCommits()); !committed {
		return cmp.Or(err, ErrRolledBack) // There may be nothing to undo.
	}
	sealed, err := sealAnswer(a.engine.keys, l.id, Sum{}, failure)
	if err != nil {
		return err
	}
	l.mu.Lock()
	l.claim.undoing, l.claim.undoCount = sealed, count
	l.data = l.claim.encode(l.id)
	l.mu.Unlock()

	writes := []store.Record{l.held(l.policy.Lease)}
	if l.hasCompleted() { // A transaction that may yet commit lets a renewal through, but not this.
		writes = append([]store.Record{l.unknown(CauseRolledBack, nil)}, writes...)
	}
	ctx, cancel := l.store.withTimeout(a)
	defer cancel()
	for _, next := range writes {
		found, err := l.writeWhenUnlocked(ctx, next)
		if err != nil {
			return err
		}
		if found.State != store.Held || found.Version.Owner != l.owner {
			return errors.New("the key has an answer, or has passed to another attempt")
		}
	}
	return nil
}

// stepsToUndo returns the steps that have begun, and whose undos have not finished.
func (e *Engine) stepsToUndo(ctx context.Context, st storeClient, key Identity, id store.ID) (open []Entry, _ error) {
	listed, err := e.readIndex(ctx, st, id)
	if err != nil {
		return nil, err
	}
	var pairs []string
	for _, path := range listed {
		if step, ok := UndoneStep(path); ok {
			pairs = append(pairs, step, path)
		}
	}
	entries, err := e.getSteps(ctx, st, key, id, pairs)
	for i := 0; i < len(entries); i += 2 {
		if step, undo := entries[i], entries[i+1]; step.State != StateAbsent && undo.State != StateDone {
			open = append(open, step)
		}
	}
	return open, err
}

// checkNothingToUndo turns a reconciler's answer into "cannot tell" if it would end the call
// without its undos, which only the handler can run.
func (c *call) checkNothingToUndo(v Verdict) (Verdict, error) {
	if v.Code == 0 && c.seen.claim.undoing == nil {
		return v, nil
	}
	open, err := c.engine.stepsToUndo(c.ctx, c.store, c.Identity, c.id)
	if len(open) > 0 || v.Code == 0 {
		v = Verdict{Finding: CannotTell}
	}
	return v, err
}
