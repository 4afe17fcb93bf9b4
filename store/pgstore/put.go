package pgstore

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/internal/purpose"
	"github.com/idempotency/idempotency/store"
)

// Put implements [store.Store]. It fails with [store.ErrBusy] rather than wait
// for a transaction in which a handler has completed or created the record. A Done record
// comes back with its TTL.
func (s *Store) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	if next.State < store.Held || next.State > store.Done {
		return store.Record{}, fmt.Errorf("pgstore: put: %w: state %d cannot be stored", store.ErrNotWritten, next.State)
	}
	ctx = batch.ForPut(ctx, old, next)
	if next.State == store.Done {
		if rec, err := s.foldCommitted(ctx, id); err != nil {
			return store.Record{}, fmt.Errorf("pgstore: put: %w", err)
		} else if rec.TTL > 0 {
			return rec, nil
		}
	}
	op := &putOp{id: id, old: old, next: next}
	rec, err := s.try(ctx, op)
	if err == nil && rec.State == store.Absent && op.kind() != creation {
		// A record seldom vanishes, so only a creation pays for trying to insert.
		rec, err = s.try(ctx, &putOp{id: id, next: next})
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

type putOp struct {
	id   store.ID
	old  store.Version
	next store.Record

	found store.Entry
	err   error
}

// putKind decides which lock a write takes. The order is the put function's.
type putKind int

const (
	creation putKind = iota
	renewal
	change
)

func (op *putOp) kind() putKind {
	switch {
	case op.old == store.Version{}:
		return creation
	case purpose.Of(op.old, op.next) == purpose.Renew:
		return renewal
	default:
		return change
	}
}

// try sends op once and returns the record that is there afterwards.
func (s *Store) try(ctx context.Context, op *putOp) (rec store.Record, err error) {
	if err := s.send(ctx, op); err != nil {
		return store.Record{}, err
	}
	if op.found.Size == skipped {
		rec, err = s.read(ctx, s.gets, op.id)
	} else {
		rec, err = s.whole(ctx, op.found)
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
	if err := s.puts.Do(ctx, op, size); err != nil {
		return err
	}
	return op.err
}

// sendPuts tries the first operation on each id. Later ones share its result,
// as if they had come just after it.
func (s *Store) sendPuts(ctx context.Context, ops []*putOp) {
	found := make(map[store.ID]store.Entry, len(ops))
	distinct := make([]*putOp, 0, len(ops))
	for _, op := range ops {
		if _, repeated := found[op.id]; !repeated {
			// This stands unless the put function returns a row for the id.
			found[op.id] = op.written()
			distinct = append(distinct, op)
		}
	}
	slices.SortFunc(distinct, func(a, b *putOp) int {
		return cmp.Or(cmp.Compare(a.kind(), b.kind()), bytes.Compare(a.id[:], b.id[:]))
	})
	failures := map[store.ID]error{}
	for len(distinct) > 0 {
		// Creations come first, so what has priority leaves with the last of them.
		from := max(countKind(distinct, creation)-maxLocks, 0)
		left, err := s.create(ctx, distinct[from:], found)
		if err == nil {
			left, err = s.putAll(ctx, left, found)
		}
		for _, op := range left {
			failures[op.id] = err
		}
		distinct = distinct[:from]
	}
	for _, op := range ops {
		op.found, op.err = found[op.id], failures[op.id]
	}
}

func countKind(ops []*putOp, kind putKind) (n int) {
	for _, op := range ops {
		if op.kind() == kind {
			n++
		}
	}
	return n
}

// putAll gives sorted operations to the put function, without those whose ids handlers
// have locked. It puts each result in found, and returns the operations that have failed.
func (s *Store) putAll(ctx context.Context, ops []*putOp, found map[store.ID]store.Entry) (failed []*putOp, _ error) {
	for before := 0; len(ops) != before && len(ops) > 0; {
		sql := s.sql.put
		if ops[0].kind() == creation {
			sql = s.sql.putNew
		}
		if err := s.transact(ctx, sql, putArgs(ops), into(found)); err != nil {
			return ops, err
		}
		before = len(ops)
		ops = slices.DeleteFunc(ops, func(op *putOp) bool { return found[op.id].Size == skipped })
	}
	return nil, nil
}

// putArgs turns sorted operations into the arguments of the put function.
func putArgs(ops []*putOp) []any {
	lastNew := countKind(ops, creation)
	lastRenewal := lastNew + countKind(ops, renewal)
	return slices.Concat([]any{
		lastNew, lastRenewal, column(ops, (*putOp).uuid),
		column(ops, func(op *putOp) pgtype.UUID { return asUUID(op.old.Owner) }),
		column(ops, func(op *putOp) int64 { return int64(op.old.Rev) }),
	}, recordColumns(ops), []any{batch.Large})
}

func recordColumns(ops []*putOp) []any {
	return []any{
		column(ops, (*putOp).state), column(ops, (*putOp).owner), column(ops, (*putOp).rev),
		column(ops, (*putOp).lease), column(ops, (*putOp).ttl), column(ops, (*putOp).data),
	}
}

func (op *putOp) uuid() pgtype.UUID { return asUUID(op.id) }

func (op *putOp) state() int16 { return int16(op.next.State) }

func (op *putOp) owner() pgtype.UUID {
	return pgtype.UUID{Bytes: op.next.Version.Owner, Valid: op.next.State != store.Done}
}

func (op *putOp) rev() pgtype.Int8 {
	return pgtype.Int8{Int64: int64(op.next.Version.Rev), Valid: op.next.State != store.Done}
}

func (op *putOp) lease() pgtype.Interval {
	return pgtype.Interval{Microseconds: op.next.Lease.Microseconds(), Valid: op.next.State == store.Held}
}

func (op *putOp) ttl() pgtype.Interval {
	return pgtype.Interval{Microseconds: op.next.TTL.Microseconds(), Valid: true}
}

func (op *putOp) data() []byte {
	if op.next.Data == nil {
		return []byte{} // nil would be NULL
	}
	return op.next.Data
}

// written is what op finds if its record is written.
func (op *putOp) written() store.Entry {
	return store.Entry{ID: op.id, Record: op.next, Size: len(op.next.Data)}
}

func column[T any](ops []*putOp, field func(*putOp) T) pgtype.FlatArray[T] {
	values := make(pgtype.FlatArray[T], len(ops))
	for i, op := range ops {
		values[i] = field(op)
	}
	return values
}
