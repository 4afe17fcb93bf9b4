package pgstore

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/store"
)

// Put implements [store.Store]. It fails with [store.ErrBusy] rather than wait
// for a transaction in which a handler has completed or created the record. Only a
// renewal, which keeps the owner and has a positive lease, is written while that
// transaction is open. A Done record comes back with its TTL.
//
// Under synchronous replication, Put returns next only once the standbys have it.
func (s *Store) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	if next.State < store.Held || next.State > store.Done {
		return store.Record{}, fmt.Errorf("pgstore: put: %w: state %d cannot be stored", store.ErrNotWritten, next.State)
	}
	ctx = batch.ForPut(ctx, old, next)
	op := &putOp{id: id, old: old, next: next}
	// The guard ends its lease to learn whether a handler's transaction has committed.
	if s.direct && op.endsLease() {
		rec, err := s.foldCommitted(ctx, id)
		if err != nil {
			return store.Record{}, fmt.Errorf("pgstore: put: %w", err)
		}
		if rec.TTL > 0 {
			return rec, nil
		}
	}
	rec, err := s.putOnce(ctx, op)
	if err == nil && rec.State == store.Absent && op.kind() != creation {
		// The old record has expired, and only a creation can write where there is none.
		rec, err = s.putOnce(ctx, &putOp{id: id, next: next})
	}
	replaceable := rec.State == store.Absent || op.kind() != creation && rec.Version == old
	if err == nil && replaceable && !rec.Is(next) {
		// The row was locked, or changed between the attempt and the read.
		err = store.ErrBusy
	}
	if err != nil {
		return store.Record{}, fmt.Errorf("pgstore: put: %w", err)
	}
	return rec, nil
}

// putOnce sends op once and returns the record that is there afterwards.
func (s *Store) putOnce(ctx context.Context, op *putOp) (rec store.Record, err error) {
	if err := s.send(ctx, op); err != nil {
		return store.Record{}, err
	}
	if op.found.Size == lockedSize {
		rec, err = s.read(ctx, s.gets, op.id)
	} else {
		rec, err = s.withData(ctx, op.found)
	}
	if err == nil && !op.committed && rec.Is(op.next) {
		// An earlier copy of this write failed. If its commit was cancelled, the record
		// is visible though no standby may have it, and so it does not count yet.
		rec, err = s.readAlone(ctx, s.sql.getAndLock, op.id)
	}
	if err != nil {
		return store.Record{}, notWritten(err)
	}
	return rec, nil
}

func (s *Store) send(ctx context.Context, op *putOp) error {
	size := len(op.next.Data)
	if size > batch.Large {
		if err := s.slow.acquire(ctx); err != nil {
			return notWritten(err)
		}
		defer s.slow.release(ctx)
	}
	if err := s.puts.Do(ctx, op, size, op.next.Hold); err != nil {
		return err
	}
	return op.err
}

// sendPuts tries the first operation on each id. Later ones share its result,
// as if they had come just after it.
func (s *Store) sendPuts(ctx context.Context, ops []*putOp) {
	first := make(map[store.ID]*putOp, len(ops))
	distinct := make([]*putOp, 0, len(ops))
	for _, op := range ops {
		if first[op.id] == nil {
			first[op.id] = op
			distinct = append(distinct, op)
		}
	}
	slices.SortFunc(distinct, func(a, b *putOp) int {
		return cmp.Or(cmp.Compare(a.kind(), b.kind()), bytes.Compare(a.id[:], b.id[:]))
	})
	found := map[store.ID]store.Entry{} // for the ids that were not written
	failures := map[store.ID]error{}
	for len(distinct) > 0 {
		// Send from the end, where renewals and changes are, with up to maxLocks creations.
		from := max(countKind(distinct, creation)-maxLocks, 0)
		left, err := s.insert(ctx, distinct[from:], found)
		if err == nil {
			left, err = s.putAll(ctx, left, found)
		}
		for _, op := range left {
			failures[op.id] = err
		}
		distinct = distinct[:from]
	}
	for _, op := range ops {
		entry, refused := found[op.id]
		if !refused {
			entry = first[op.id].written()
		}
		op.found, op.committed, op.err = entry, !refused, failures[op.id]
	}
}

// insert is the quick way to do first claims and replays, if ops are all creations. They
// have distinct ids, in order, so that two batches cannot deadlock. It puts the
// records that it finds in found, and returns the operations that are left for the put function.
func (s *Store) insert(ctx context.Context, ops []*putOp, found map[store.ID]store.Entry) (left []*putOp, _ error) {
	if !s.direct || ops[len(ops)-1].kind() != creation || len(ops[0].next.Data) > batch.Large {
		return ops, nil
	}
	maxSize := min(batch.Large, 16*batch.Large/len(ops)) // The reply is bounded as the get function's is.
	args := slices.Concat([]any{column(ops, (*putOp).uuid)}, recordColumns(ops), []any{maxSize})
	finished := make(map[store.ID]bool, len(ops))
	err := s.query(ctx, s.sql.insert, args, func(rows pgx.Rows) error {
		var id pgtype.UUID
		var ttl pgtype.Interval
		var data []byte
		if err := rows.Scan(&id, &ttl, &data); err != nil {
			return err
		}
		switch {
		case !ttl.Valid: // The record was inserted.
			finished[id.Bytes] = true
		case !finished[id.Bytes] && duration(ttl) > 0:
			finished[id.Bytes] = true
			answer := store.Record{State: store.Done, TTL: duration(ttl), Data: data}
			found[id.Bytes] = store.Entry{ID: id.Bytes, Size: len(data), Record: answer}
		}
		return nil
	})
	if err != nil {
		return ops, err
	}
	return slices.DeleteFunc(ops, func(op *putOp) bool { return finished[op.id] }), nil
}

// putAll gives sorted operations to the put function. If handlers have locked some of the
// ids, it tries again without those. It puts the records that it finds in found, and
// returns the operations that have failed.
func (s *Store) putAll(ctx context.Context, ops []*putOp, found map[store.ID]store.Entry) (failed []*putOp, _ error) {
	for before := 0; len(ops) != before && len(ops) > 0; {
		if err := s.transact(ctx, s.sql.put, putArgs(ops), collectInto(found)); err != nil {
			return ops, err
		}
		before = len(ops)
		ops = slices.DeleteFunc(ops, func(op *putOp) bool { return found[op.id].Size == lockedSize })
	}
	return nil, nil
}
