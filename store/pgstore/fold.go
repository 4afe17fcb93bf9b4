package pgstore

import (
	"context"

	"github.com/idempotency/idempotency/store"
)

// A handler's transaction saves its answer in a table of its own, where the answer
// overrides the claim. To fold is to move a committed answer into its record.

// foldCommitted folds the answer that a handler has committed, and returns it. Folds
// have their own batches, so that claims do not queue behind them. It returns the zero
// Record if it folded nothing, which does not show that there is no answer.
func (s *Store) foldCommitted(ctx context.Context, id store.ID) (store.Record, error) {
	rec, err := s.read(ctx, s.folds, id)
	if err != nil {
		return store.Record{}, notWritten(err)
	}
	return rec, nil
}

func (s *Store) sendFolds(ctx context.Context, ops []*getOp) {
	sendReads(ops, func(args []any, each rowFunc) error {
		// A fold is part of a save, so it has priority.
		if err := s.slow.all.Acquire(ctx, 1); err != nil {
			return err
		}
		defer s.slow.all.Release(1)
		return s.query(ctx, s.sql.fold, args, each)
	})
}
