package engine

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/idempotency/idempotency/store"
)

// An answer that a handler gives to Complete is saved by its transaction or not at all.
// The engine keeps a copy only to recognise it, and never writes that itself.

// ErrForgotten is why a rerun may not commit.
var ErrForgotten = errors.New("the store may have forgotten an earlier attempt, and that may have committed already")

// ErrRolledBack is the error of a handler that succeeded although its answer was not committed.
var ErrRolledBack = errors.New("the handler succeeded, but the transaction that it gave to Complete did not commit")

// BeginCommit notes that the handler has called Complete. From then on a success counts only
// if a transaction commits an answer. It fails if the attempt may not commit one.
func (a *Attempt) BeginCommit() error {
	l := a.lease
	if l == nil {
		return errors.New("a reconciler gives its answer as a Verdict")
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.completed, l.taken = true, nil
	switch {
	case l.claim.undoing != nil:
		return errors.New("the call has failed, and is being undone")
	case l.claim.forgotten:
		return ErrForgotten
	default:
		return nil
	}
}

// Commit saves an answer in the handler's own transaction, after [Attempt.BeginCommit].
// If it fails, tx cannot commit.
func (a *Attempt) Commit(ctx context.Context, tx store.Tx, answer Answer) error {
	l := a.lease
	err := l.commit(ctx, tx, a.engine.saver.seal(l, answer))
	if err != nil || !l.unclaimed || a.Step == "" {
		return err
	}
	if err := a.stepsOfCall().call.lease.checkNotUndoneElsewhere(); err != nil {
		Abort(ctx, tx)
		l.mu.Lock()
		defer l.mu.Unlock()
		l.taken = nil
		return err
	}
	return nil
}

// Abort leaves tx unable to commit, by asking it for what must fail.
func Abort(ctx context.Context, tx store.Tx) {
	_ = tx.Complete(ctx, store.ID{}, store.Token{}, nil, time.Millisecond)
}

// isCommit needs l.mu.
func (l *lease) isCommit(rec store.Record) bool {
	return rec.State == store.Done && slices.ContainsFunc(l.commits, func(data []byte) bool { return bytes.Equal(data, rec.Data) })
}

// commit saves data in the handler's transaction.
func (l *lease) commit(ctx context.Context, tx store.Tx, data []byte) (err error) {
	l.mu.Lock()
	l.commits = append(l.commits, data) // first, since even a write that seems to fail may be committed
	l.mu.Unlock()
	ttl := answerTTL(l.policy, l.expires)
	if !l.unclaimed {
		err = tx.Complete(ctx, l.id, l.owner, data, ttl)
	} else if creator, ok := tx.(store.CreatingTx); ok {
		err = creator.Create(ctx, l.id, data, ttl)
	} else {
		Abort(ctx, tx)
		err = fmt.Errorf("WithSingleTransaction needs a store.CreatingTx, which %T is not", tx)
	}
	if err == nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.taken = data
	}
	return err
}

// takenCommit returns the record of the last call of Complete, or nil if that failed.
func (l *lease) takenCommit() []byte {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.taken
}

func (l *lease) hasCompleted() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.completed
}

// agreedCommit returns the answer that the handler's transaction took, if the handler
// then returned the same. That is its word that the transaction has committed, or will.
func (c *call) agreedCommit(l *lease) (Result, bool) {
	taken := l.takenCommit()
	if taken == nil {
		return Result{}, false
	}
	res := c.replay(taken)
	res.Reply, res.Ending, res.unconfirmed = ReplyCommitted, Completed, true
	return res, res.Answer != nil && c.Work.Agrees(res.Answer)
}

// stepCommits returns the checks of the transactions that the attempt's steps have given to
// Complete, and that have not been seen to commit.
func (a *Attempt) stepCommits() []*save {
	s := a.steps.Load()
	if s == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(a.openCommits), func(w *save) bool { return w.lease.isConfirmed() })
}

func (l *lease) isConfirmed() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.confirmed
}

// allCommitted reports whether the transactions of some steps have committed. The error is a
// [store.ErrBusy] while one is open.
func (s *saver) allCommitted(ctx context.Context, checks []*save) (bool, error) {
	var tries errgroup.Group
	tries.SetLimit(64)
	for _, w := range checks {
		// A step with a claim has been checking by itself, and is over only when it knows.
		if !w.lease.isConfirmed() && (w.lease.unclaimed || !w.isOver()) {
			tries.Go(func() error {
				_, err := s.try(ctx, &save{lease: w.lease, next: w.next, afterCommit: true})
				return err
			})
		}
	}
	err := tries.Wait()
	return !slices.ContainsFunc(checks, func(w *save) bool { return !w.lease.isConfirmed() }), err
}
