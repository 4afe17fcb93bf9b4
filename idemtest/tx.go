package idemtest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/idempotency/idempotency/store"
)

// Tx is what a fake database gives to [idempotency.Complete] under [Call] or
// [Verify], on any store. The zero Tx is an open transaction. The fake calls
// Commit, and keeps its own changes if that succeeds. To roll back, drop the Tx.
//
// A Tx is not safe for concurrent use.
type Tx struct {
	commit func() error
	failed error
}

var _ store.CreatingTx = (*Tx)(nil)

type (
	storeKey struct{}
	// committing marks a Tx's write, which a process must not take for its guard's.
	committing struct{}
)

func withStore(ctx context.Context, st store.Store) context.Context {
	return context.WithValue(ctx, storeKey{}, st)
}

// Complete implements [store.Tx]. It takes no lock, so Commit checks the owner again.
func (tx *Tx) Complete(ctx context.Context, id store.ID, owner store.Token, data []byte, ttl time.Duration) error {
	return tx.prepare(ctx, id, data, ttl, func(rec store.Record) bool { return rec.State == store.Held && rec.Version.Owner == owner })
}

// Create implements [store.CreatingTx]. Commit checks again that the key is free.
func (tx *Tx) Create(ctx context.Context, id store.ID, data []byte, ttl time.Duration) error {
	return tx.prepare(ctx, id, data, ttl, func(rec store.Record) bool { return rec.State == store.Absent || rec.State == store.Released })
}

func (tx *Tx) prepare(ctx context.Context, id store.ID, data []byte, ttl time.Duration, replaces func(store.Record) bool) (err error) {
	defer func() { tx.failed = cmp.Or(tx.failed, err) }()
	st, ok := ctx.Value(storeKey{}).(store.Store)
	if !ok {
		return errors.New("idemtest: a Tx works only in a handler that Call or Verify runs")
	}
	found, err := st.Get(ctx, id)
	if err != nil {
		return fmt.Errorf("idemtest: complete: %w", err)
	}
	if !replaces(found) {
		return fmt.Errorf("idemtest: complete: %w", store.ErrNotOwner)
	}
	tx.commit = func() (err error) {
		answer := store.Record{State: store.Done, TTL: ttl, Data: data}
		for replaces(found) { // a renewal may have changed the version
			found, err = st.Put(context.WithValue(ctx, committing{}, true), id, found.Version, answer)
			if err != nil {
				return err
			}
		}
		if !found.Is(answer) {
			return store.ErrNotOwner
		}
		return nil
	}
	return nil
}

// Commit saves the answer that was given to Complete, if there was one. It fails if
// Complete has.
func (tx *Tx) Commit() error {
	if tx.failed != nil {
		return fmt.Errorf("idemtest: commit: the transaction was aborted: %w", tx.failed)
	}
	if tx.commit == nil {
		return nil
	}
	if err := tx.commit(); err != nil {
		return fmt.Errorf("idemtest: commit: %w", err)
	}
	return nil
}
