package tiered_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
	"github.com/idempotency/idempotency/store/tiered"
)

// steps notes whether each call to a store or a cache had priority.
type steps []bool

type notedStore struct {
	store.Store
	steps *steps
	down  bool
}

func (s *notedStore) Get(ctx context.Context, id store.ID) (store.Record, error) {
	*s.steps = append(*s.steps, batch.HasPriority(ctx))
	return s.Store.Get(ctx, id)
}

func (s *notedStore) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	*s.steps = append(*s.steps, batch.HasPriority(ctx))
	if s.down {
		return store.Record{}, errors.New("down")
	}
	rec, err := s.Store.Put(ctx, id, old, next)
	rec.TTL = max(rec.TTL, next.TTL) // so that an answer is cached
	return rec, err
}

func (s *steps) Get(ctx context.Context, _ store.ID) ([]byte, error) {
	*s = append(*s, batch.HasPriority(ctx))
	return nil, nil
}

func (s *steps) Set(ctx context.Context, _ store.ID, _ []byte, _ time.Duration) error {
	*s = append(*s, batch.HasPriority(ctx))
	return nil
}

func TestEveryStepOfARenewalOrSaveHasPriority(t *testing.T) {
	var seen steps
	from := &notedStore{Store: memstore.New(), steps: &seen}
	to := &notedStore{Store: memstore.New(), steps: &seen}
	var old store.Version
	put := func(st store.Store, next store.Record, want ...bool) {
		t.Helper()
		seen = nil
		_, err := st.Put(t.Context(), store.ID{1}, old, next)
		check(t, err)
		if cached, ok := st.(*tiered.Store); ok {
			cached.Flush()
		}
		old = next.Version
		if !slices.Equal(seen, want) {
			t.Errorf("the steps had priority %v, want %v", seen, want)
		}
	}
	held := func(rev uint64) store.Record {
		return store.Record{State: store.Held, Version: store.Version{Owner: store.Token{1}, Rev: rev}, Lease: time.Minute, TTL: time.Hour}
	}

	moving := tiered.Move(from, to)
	put(moving, held(1), false, false) // the marker and the claim
	put(moving, held(2), true, true)
	from.down = true
	put(moving, held(3), true, true, true) // with a read in place of the marker
	put(tiered.New(&seen, to), store.Record{State: store.Done, TTL: time.Hour, Data: []byte("answer")}, true, true)
}
