package pgstore

import (
	"context"
	"encoding/binary"
	"sync/atomic"

	"github.com/idempotency/idempotency/store"
)

// completions remembers roughly which records handlers have lately completed in
// their transactions. It is only a hint: an id may push out another, and its
// transaction may have been rolled back.
type completions [4096]atomic.Uint64

func (c *completions) place(id store.ID) (*atomic.Uint64, uint64) {
	return &c[int(binary.LittleEndian.Uint16(id[:]))%len(c)], binary.LittleEndian.Uint64(id[8:])
}

func (c *completions) add(id store.ID) {
	place, mark := c.place(id)
	place.Store(mark)
}

func (c *completions) take(id store.ID) bool {
	place, mark := c.place(id)
	return place.CompareAndSwap(mark, 0)
}

// foldCommitted moves the answer that a handler has committed into its record, and
// returns that. Claims do not queue behind this, or behind a flush of its WAL. It
// returns the zero Record if it finds no such answer, which proves nothing.
func (s *Store) foldCommitted(ctx context.Context, id store.ID) (store.Record, error) {
	if !s.direct || !s.completed.take(id) {
		return store.Record{}, nil
	}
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
