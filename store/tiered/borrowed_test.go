package tiered_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
	"github.com/idempotency/idempotency/store/tiered"
)

// reusingStore returns the same slices from every call.
type reusingStore struct {
	store.Store
	notices []store.Notice
	entries []store.Entry
}

func (s reusingStore) Get(context.Context, store.ID) (store.Record, error) {
	return store.Record{Notices: s.notices}, nil
}

func (s reusingStore) Scan(context.Context, store.Query) (store.Page, error) {
	return store.Page{Entries: s.entries}, nil
}

type failingCache struct{ tiered.Cache }

func (failingCache) Get(context.Context, store.ID) ([]byte, error) { return nil, errors.New("down") }

func TestPrimarysNoticesAreLeftAlone(t *testing.T) {
	spare := make([]store.Notice, 1)
	rec, err := tiered.New(failingCache{}, reusingStore{notices: spare[:0]}).Get(t.Context(), store.ID{})
	check(t, err)
	if len(rec.Notices) != 1 || spare[0].Err != nil {
		t.Errorf("got the notices %v, and the primary's slice holds %v", rec.Notices, spare)
	}
}

func TestOldStoresPageIsLeftAlone(t *testing.T) {
	from := memstore.New()
	claim := store.Record{State: store.Held, Version: store.Version{Rev: 1}, Lease: time.Hour, TTL: time.Hour}
	_, err := tiered.Move(from, memstore.New()).Put(t.Context(), store.ID{1}, store.Version{}, claim)
	check(t, err)
	marker, err := from.Get(t.Context(), store.ID{1})
	check(t, err)

	entries := []store.Entry{{ID: store.ID{1}, Record: marker}, {ID: store.ID{2}, Record: claim}}
	before := slices.Clone(entries)
	page, err := tiered.Move(reusingStore{entries: entries}, memstore.New()).Scan(t.Context(), store.Query{Limit: 10})
	check(t, err)
	if len(page.Entries) != 1 || entries[0].ID != before[0].ID || entries[1].ID != before[1].ID {
		t.Errorf("got %v, and the old store's page became %v", page.Entries, entries)
	}
}
