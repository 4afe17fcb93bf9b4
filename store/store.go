// Package store is the contract between the guard and the place that keeps its
// records.
//
// A store is a map of expiring cells with one way to write: compare and swap.
// It holds bytes and decides nothing. Claiming, renewing, completing, releasing
// and taking over are all a [Store.Put], chosen by the guard. Package storetest
// is this contract in executable form.
package store

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"
)

// Store keeps records. Its methods are safe for concurrent use and return no
// later than their context's deadline, however the driver beneath is set.
// Neither side changes a record's Data after handing it to the other.
type Store interface {
	// Get returns the record, or the zero Record if there is none or it has
	// expired. A failure is an error, never an absent record.
	Get(ctx context.Context, id ID) (Record, error)

	// Put writes next, in one atomic step, if the record is absent or is a
	// Held or Released one whose version is old. The zero Version matches no
	// record, and nothing replaces a Done record before it expires.
	//
	// Put returns the record that is there afterwards, which [Record.Is] next
	// if it was written, now or by an earlier copy of the same request. It may
	// leave the TTL of a Done record at zero.
	//
	// After an error, the write may have happened or may still happen, unless
	// the error is [ErrNotWritten]. A store that is full refuses to create Held
	// records. One that has a size limit also refuses a Done record of more than
	// 64 KiB which would leave less than about an eighth of it free, so that one
	// caller's answers cannot get every claim refused. It does everything else.
	Put(ctx context.Context, id ID, old Version, next Record) (Record, error)

	// Scan returns one page of the unexpired records, for a bounded amount of
	// work. A record that is there for a whole scan appears at least once.
	Scan(ctx context.Context, q Query) (Page, error)
}

// Tx is a transaction that a handler has opened on the store's own database.
type Tx interface {
	// Complete makes the record Done with data, for ttl, if and when the
	// transaction commits. It returns [ErrNotOwner] unless the record is Held
	// by owner, and otherwise keeps it so until the transaction ends: meanwhile a Put
	// that does more than renew the lease fails with [ErrBusy].
	//
	// After any error, the transaction cannot commit. The guard relies on that to abort
	// one, by passing the zero ID and Token.
	Complete(ctx context.Context, id ID, owner Token, data []byte, ttl time.Duration) error
}

// CreatingTx is a [Tx] that can also make a record, for calls that have no claim.
type CreatingTx interface {
	Tx
	// Create makes the record Done with data, for ttl, if and when the transaction
	// commits. It returns [ErrNotOwner] unless the record is absent or Released, and
	// waits for any other transaction that has created it. After any error, the
	// transaction cannot commit.
	Create(ctx context.Context, id ID, data []byte, ttl time.Duration) error
}

var (
	// ErrNotWritten marks a failed Put that wrote nothing and never will.
	ErrNotWritten = errors.New("nothing was written")

	// ErrBusy marks a Put that would have had to wait for another writer of
	// the same record. It is an [ErrNotWritten], and may be tried again.
	ErrBusy = fmt.Errorf("the record is locked by another writer: %w", ErrNotWritten)

	// ErrNotOwner is returned by [Tx.Complete] and [CreatingTx.Create].
	ErrNotOwner = errors.New("this attempt does not own the record")
)

// ID names a record. It is a hash, so its bytes are evenly spread.
type ID [16]byte

// A guard reads these two IDs to reach its store through any wrapper. No key has
// them, so a store that has no use for them treats them like any other.
var (
	// ReadyID is read by a guard's Ready. A store that answers reads but has been
	// refusing claims fails that Get.
	ReadyID = ID{}
	// LeaveID is read once a guard has closed. The process will probably end soon, but
	// the store must stay usable, since another guard may share it.
	LeaveID = ID{15: 1}
)

// Token names one attempt at running a handler.
type Token [16]byte

// Version names one write of a Held or Released record, and is never used for
// another. That is what makes a late or repeated Put harmless.
type Version struct {
	Owner Token
	Rev   uint64
}

// State is what kind of record a cell holds.
type State uint8

const (
	// Absent means that there is no record. It is never written.
	Absent State = iota
	// Held is a claim: running while its lease lasts, unknown afterwards.
	Held
	// Released is a free key. The record stays so that a claim which arrives
	// after its own release finds the cell taken.
	Released
	// Done is an answer. A store reports a record that it cannot parse as Done
	// with no Data, so that damage never makes a key look new.
	Done
)

// Record is the content of a cell. Its durations count from the moment of the
// read or write, on the store's clock, to the millisecond.
type Record struct {
	State State
	// Version is zero in a Done record.
	Version Version
	// Lease is the time until a Held record's owner no longer counts as alive,
	// negative once that has passed. It is at most TTL, and zero in other states.
	Lease time.Duration
	// TTL is the time until the record expires: at least a millisecond in a Put.
	TTL  time.Duration
	Data []byte
	// Indexed is set in each Put of a record that [Query.Indexed] is to find. A store whose
	// HeldOnly scans do not visit other records can ignore it. A result need not have it.
	Indexed bool
	// Hold is set in a Put that other writes are about to join. A store whose writes share round
	// trips calls it when this one is ready to leave. It does not block, and returns nil or else a
	// channel that closes within a few milliseconds. The store need not send the write before
	// then. A store may ignore Hold, and one that wraps another passes it on.
	Hold func() <-chan struct{} `json:"-"`

	// VouchedSince is how far back a store that can lose records vouches for
	// them: nothing written at or after this moment has been lost. It is on this
	// process's clock, with a monotonic reading. The zero time means always.
	//
	// It is set only in the result of a Put that wrote its record and so acquired
	// the key: one whose old version is zero, or that puts a claim in place of
	// another owner's record. It is ignored in the record given to Put. A store
	// that wraps another passes it on.
	VouchedSince time.Time
	// PutBackSince may be set with VouchedSince, to an earlier moment since which every lost
	// record has been put back. The guard then lets a call that began later go on with its steps.
	PutBackSince time.Time
	// Replicated is set, in the same results, by a store that acknowledges a write
	// only once replicas have it, on the user's request. The guard then waits for
	// the key's answer to be saved before it sends it.
	Replicated bool
	// NeedsClaim is set in the result of every Get by a store that is safe only if
	// each key is claimed through Put. The guard then never uses [CreatingTx.Create].
	NeedsClaim bool
	// Notices is what the store has to tell the guard's observers. Get and Put may set
	// it beside an error too. A store that wraps another passes it on.
	Notices []Notice
}

// Notice is something that has happened in a store, and is neither a result nor an error.
type Notice struct {
	Kind NoticeKind
	// Err has the details.
	Err error
}

// NoticeKind says what a [Notice] is about.
type NoticeKind uint8

const (
	// CacheBypassed means that this call went on without the store's cache.
	CacheBypassed NoticeKind = iota + 1
	// RecordsLost means that the store has lost records, or may have. It is given once
	// for each loss, with a call that the loss need not concern.
	RecordsLost
)

// Is reports whether r is the outcome of writing w.
func (r Record) Is(w Record) bool {
	return r.State == w.State && r.Version == w.Version && (r.State != Done || bytes.Equal(r.Data, w.Data))
}

// Query asks for a page of records.
type Query struct {
	// Cursor is empty for the first page, and then the last page's Next.
	Cursor string
	// Limit is roughly how many records a page may hold. It must be positive.
	Limit int
	// HeldOnly leaves out records in other states.
	HeldOnly bool
	// Indexed, with HeldOnly, lets the store leave out the records that were not written with
	// [Record.Indexed]. Such a scan should cost the same however many Done records there are.
	// After a loss, it may miss a record until that is next written.
	Indexed bool
}

// Page is part of a scan. It may be empty even though more pages follow.
type Page struct {
	Entries []Entry
	// Next is the next page's cursor, or empty after the last page.
	Next string
}

// Entry is a record found by a scan. Only a Held record comes with its Data.
type Entry struct {
	ID ID
	Record
	// Size is the length of the record's data, in any state.
	Size int
}
