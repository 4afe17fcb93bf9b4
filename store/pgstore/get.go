package pgstore

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/store"
)

type getOp struct {
	id    store.ID
	found store.Entry
	err   error
}

// Get implements [store.Store].
func (s *Store) Get(ctx context.Context, id store.ID) (store.Record, error) {
	rec, err := s.read(ctx, s.gets, id)
	if err != nil {
		return store.Record{}, fmt.Errorf("pgstore: get: %w", err)
	}
	return rec, nil
}

func (s *Store) read(ctx context.Context, batcher *batch.Batcher[getOp], id store.ID) (store.Record, error) {
	op := &getOp{id: id}
	if err := batcher.Do(ctx, op, 0, nil); err != nil {
		return store.Record{}, err
	}
	if op.err != nil {
		return store.Record{}, op.err
	}
	return s.withData(ctx, op.found)
}

func (s *Store) sendGets(ctx context.Context, ops []*getOp) {
	sendReads(ops, func(args []any, each rowFunc) error {
		if s.direct {
			return s.query(ctx, s.sql.getIfAny, args, each)
		}
		return s.transact(ctx, s.sql.get, args, each)
	})
}

// sendReads runs a statement that has the arguments and rows of the get function.
// An id with no row is absent.
func sendReads(ops []*getOp, run func(args []any, each rowFunc) error) {
	found := make(map[store.ID]store.Entry, len(ops))
	ids := make([]pgtype.UUID, 0, len(ops))
	for _, op := range ops {
		if _, repeated := found[op.id]; !repeated {
			found[op.id] = store.Entry{}
			ids = append(ids, asUUID(op.id))
		}
	}
	err := run([]any{ids, batch.Large}, collectInto(found))
	for _, op := range ops {
		op.found, op.err = found[op.id], err
	}
}

// withData returns e's record, or reads it again if a batch had no room for its data.
func (s *Store) withData(ctx context.Context, e store.Entry) (store.Record, error) {
	if len(e.Data) == e.Size {
		return e.Record, nil
	}
	return s.readAlone(ctx, s.sql.get, e.ID)
}

// readAlone reads a record of any size, outside the batches, with a statement that
// has the arguments and rows of the get function.
func (s *Store) readAlone(ctx context.Context, sql string, id store.ID) (store.Record, error) {
	found := make(map[store.ID]store.Entry, 1)
	err := s.transactSlow(ctx, sql, []any{[]pgtype.UUID{asUUID(id)}, nil}, collectInto(found))
	return found[id].Record, err
}

// collectInto stores rows of the get function in found.
func collectInto(found map[store.ID]store.Entry) rowFunc {
	return func(rows pgx.Rows) error {
		e, err := scanEntry(rows)
		found[e.ID] = e
		return err
	}
}

// scanEntry reads a row of the schema's get function.
func scanEntry(rows pgx.Rows) (store.Entry, error) {
	var (
		id, owner  pgtype.UUID
		state      int16
		rev, size  pgtype.Int8
		lease, ttl pgtype.Interval
		data       []byte
	)
	if err := rows.Scan(&id, &state, &owner, &rev, &lease, &ttl, &size, &data); err != nil {
		return store.Entry{}, err
	}
	e := store.Entry{ID: id.Bytes, Size: int(size.Int64), Record: store.Record{TTL: duration(ttl), Data: data}}
	version := store.Version{Owner: owner.Bytes, Rev: uint64(rev.Int64)} // The same 64 bits that were stored.
	switch {
	case !ttl.Valid: // There is no live record.
	case state == int16(store.Held):
		e.State, e.Version, e.Lease = store.Held, version, duration(lease)
	case state == int16(store.Released):
		e.State, e.Version = store.Released, version
	case state == int16(store.Done):
		e.State = store.Done
	default: // A damaged row must not look like a new key.
		e.State, e.Data, e.Size = store.Done, nil, 0
	}
	return e, nil
}

// duration converts a difference of timestamps, whose days are all 24 hours.
func duration(i pgtype.Interval) time.Duration {
	return time.Duration(i.Days)*24*time.Hour + time.Duration(i.Microseconds)*time.Microsecond
}

func asUUID(b [16]byte) pgtype.UUID {
	return pgtype.UUID{Bytes: b, Valid: true}
}
