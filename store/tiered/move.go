package tiered

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/store"
)

// markerOwner owns the records in the old store that say "this key lives in the
// new one". Replicas of different releases must agree on it.
var markerOwner = store.Token([]byte("moved to new one"))

// markerSlack is how much longer than its record a marker is written to last. It
// covers the time between the two writes, and lets most renewals leave the marker as it is.
const markerSlack = time.Minute

// Move returns a store for the time it takes to go from one store to another
// without running any key twice. It takes two rolling deploys:
//
//  1. Replace from with Move(from, to) on every replica.
//  2. Settle the keys whose outcome is unknown, and wait until the longest TTL
//     has passed since that and since the last old replica stopped.
//  3. Replace Move(from, to) with to.
//
// A key that is running, unknown or done in from stays there. Any other is
// claimed in to, after a marker in from has made replicas that know only from
// refuse it as in progress. So new keys need both stores to be up, and markers
// are only as safe as from's other records.
//
// A transaction on to cannot complete a key that lives in from: it gets
// [store.ErrNotOwner]. Only a claim leaves a marker, so a method that has
// idempotency.WithSingleTransaction makes one too until step 3.
func Move(from, to store.Store) store.Store {
	return &move{from: from, to: to}
}

type move struct{ from, to store.Store }

func (m *move) Get(ctx context.Context, id store.ID) (store.Record, error) {
	call, notices := m.collectNotices()
	rec, err := call.get(ctx, id)
	rec.NeedsClaim, rec.Notices = true, *notices
	return rec, err
}

func (m *move) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	call, notices := m.collectNotices()
	rec, err := call.put(ctx, id, old, next)
	rec.Notices = *notices
	return rec, err
}

// collectNotices returns a copy of m for one call, which may take several calls to each store.
func (m *move) collectNotices() (*move, *[]store.Notice) {
	notices := new([]store.Notice)
	return &move{from: noticeCollector{m.from, notices}, to: noticeCollector{m.to, notices}}, notices
}

func (m *move) get(ctx context.Context, id store.ID) (store.Record, error) {
	early, cancel := withHalfDeadline(ctx)
	defer cancel()
	rec, fromErr := m.from.Get(early, id)
	if fromErr == nil && rec.State != store.Absent && !isMarker(rec) {
		return rec, nil
	}
	rec, err := m.to.Get(ctx, id)
	if err != nil || rec.State == store.Absent {
		return store.Record{}, errors.Join(fromErr, err)
	}
	return rec, nil
}

func (m *move) put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	// To the old store, the marker of a renewal or a save looks like a new claim.
	ctx = batch.ForPut(ctx, old, next)
	for {
		rec, err := m.mark(ctx, id, old, next)
		switch {
		case err != nil:
			return m.putUnmarked(ctx, id, old, next, err)
		case isMarker(rec):
			// A key whose record the old store has lost gets a marker too.
			since := rec.VouchedSince
			rec, err = m.to.Put(ctx, id, old, next)
			if err == nil && rec.Is(next) && since.After(rec.VouchedSince) {
				rec.VouchedSince = since
			}
			rec.PutBackSince = time.Time{} // which speaks for only one of the stores
			return rec, err
		case rec.State == store.Done || rec.Version != old:
			return rec, nil
		}
		// A marker here means that the record has just expired and moved.
		rec, err = m.from.Put(ctx, id, old, next)
		if err != nil || !isMarker(rec) {
			return rec, err
		}
	}
}

// mark returns the key's real record in the old store, if there is one.
// Otherwise it returns a marker that will outlive next, and writes it if need be.
func (m *move) mark(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	ctx, cancel := withHalfDeadline(ctx)
	defer cancel()
	ttl := max(next.TTL, next.TTL+markerSlack) // in case the sum overflows
	marker := store.Record{State: store.Held, Lease: ttl, TTL: ttl}
	if next.State == store.Held {
		// With the claim's data, an old replica can tell a retry from a reused key.
		// A stored request must not outlive its claim, as the marker does.
		marker.Data = engine.WithoutRequest(id, next)
	}
	var replace store.Version
	for {
		marker.Version = store.Version{Owner: markerOwner, Rev: rand.Uint64()} // Unique, not secret.
		rec, err := m.from.Put(ctx, id, replace, marker)
		switch {
		case err != nil || rec.Is(marker):
			return rec, err
		case isMarker(rec) && rec.TTL < ttl-markerSlack/2:
			marker.Data = rec.Data
		case rec.State == store.Released && rec.Version == old && next.State == store.Held:
			// Claiming a free key where it is would keep the old store in use
			// for another TTL.
		default:
			return rec, nil
		}
		replace = rec.Version
	}
}

// putUnmarked does what is safe while the old store is failing: it goes on with
// a key that is held or done in the new one, and starts no other.
func (m *move) putUnmarked(ctx context.Context, id store.ID, old store.Version, next store.Record, cause error) (store.Record, error) {
	rec, err := m.to.Get(ctx, id)
	switch {
	case err != nil || rec.State == store.Absent || rec.State == store.Released:
		return store.Record{}, fmt.Errorf("tiered: move: %w: %w", store.ErrNotWritten, errors.Join(cause, err))
	case rec.State == store.Held && rec.Version == old:
		return m.to.Put(ctx, id, old, next)
	}
	return rec, nil
}

// Scan goes through the old store, without its markers, and then the new one.
func (m *move) Scan(ctx context.Context, q store.Query) (store.Page, error) {
	const inFrom, inTo = "from:", "to:"
	if cursor, ok := strings.CutPrefix(q.Cursor, inTo); ok {
		q.Cursor = cursor
		page, err := m.to.Scan(ctx, q)
		if page.Next != "" {
			page.Next = inTo + page.Next
		}
		return page, err
	}
	q.Cursor = strings.TrimPrefix(q.Cursor, inFrom)
	page, err := m.from.Scan(ctx, q)
	if err != nil {
		return store.Page{}, err
	}
	page.Entries = slices.DeleteFunc(slices.Clone(page.Entries), func(e store.Entry) bool { return isMarker(e.Record) })
	if page.Next == "" {
		page.Next = inTo
	} else {
		page.Next = inFrom + page.Next
	}
	return page, nil
}

func isMarker(rec store.Record) bool {
	return rec.State == store.Held && rec.Version.Owner == markerOwner
}

// withHalfDeadline keeps a hung old store from using the time that the new one needs.
func withHalfDeadline(ctx context.Context) (context.Context, context.CancelFunc) {
	if deadline, ok := ctx.Deadline(); ok {
		return context.WithTimeout(ctx, time.Until(deadline)/2)
	}
	return ctx, func() {}
}

// noticeCollector keeps the notices of every result of its store.
type noticeCollector struct {
	store.Store
	notices *[]store.Notice
}

func (c noticeCollector) Get(ctx context.Context, id store.ID) (store.Record, error) {
	return c.collect(c.Store.Get(ctx, id))
}

func (c noticeCollector) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	return c.collect(c.Store.Put(ctx, id, old, next))
}

func (c noticeCollector) collect(rec store.Record, err error) (store.Record, error) {
	*c.notices = append(*c.notices, rec.Notices...)
	return rec, err
}
