package pgstore

import (
	"slices"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/internal/purpose"
	"github.com/idempotency/idempotency/store"
)

// putOp is one write in a batch, and its result.
type putOp struct {
	id   store.ID
	old  store.Version
	next store.Record

	found store.Entry
	// committed says that this batch wrote found, as opposed to reading it.
	committed bool
	err       error
}

// putKind decides which lock a write takes. The order is the put function's.
type putKind int

const (
	// creation writes where there is no live record.
	creation putKind = iota
	// renewal extends a lease, even while a handler's transaction holds an answer.
	renewal
	// change is any other write. It is refused while such a transaction is open.
	change
)

func (op *putOp) kind() putKind {
	switch {
	case op.old == store.Version{}:
		return creation
	case purpose.Of(op.old, op.next) == purpose.Renew && op.next.Lease > 0:
		return renewal
	default:
		return change
	}
}

// endsLease reports whether op writes its owner's claim again with no lease.
func (op *putOp) endsLease() bool {
	return purpose.Of(op.old, op.next) == purpose.Renew && op.next.Lease <= 0
}

func countKind(ops []*putOp, kind putKind) (n int) {
	for _, op := range ops {
		if op.kind() == kind {
			n++
		}
	}
	return n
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
