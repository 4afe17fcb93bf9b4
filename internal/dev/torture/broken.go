package main

import (
	"context"
	"time"

	"github.com/idempotency/idempotency/store"
)

// ownerless is a store with its owner check removed: a write replaces any
// claim, whichever version it names.
type ownerless struct{ store.Store }

func (s ownerless) Put(ctx context.Context, id store.ID, _ store.Version, next store.Record) (store.Record, error) {
	current, err := s.Get(ctx, id)
	if err != nil {
		return store.Record{}, err
	}
	return s.Store.Put(ctx, id, current.Version, next)
}

// undated is a store that vouches for all time.
type undated struct{ store.Store }

func (s undated) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	rec, err := s.Store.Put(ctx, id, old, next)
	rec.VouchedSince = time.Time{}
	return rec, err
}
