package simulation

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/idempotency/idempotency/store"
)

var errAborted = errors.New("the transaction is aborted")

// database is a store in memory that answers at once. It has PostgreSQL's
// transactions, and can lose its latest writes as Redis can.
type database struct {
	mu     sync.Mutex
	writes map[store.ID][]write // oldest first
	locks  map[store.ID]*tx
	losses []time.Time
	// answered is when each record was first Done. A loss leaves it.
	answered map[store.ID]time.Time
}

type write struct {
	store.Record
	at time.Time
}

func newDatabase() *database {
	return &database{writes: map[store.ID][]write{}, locks: map[store.ID]*tx{}, answered: map[store.ID]time.Time{}}
}

// read needs db.mu.
func (db *database) read(id store.ID) store.Record {
	writes := db.writes[id]
	if len(writes) == 0 {
		return store.Record{}
	}
	last := writes[len(writes)-1]
	rec, age := last.Record, time.Since(last.at)
	if rec.TTL -= age; rec.TTL <= 0 {
		return store.Record{}
	}
	if rec.State == store.Held {
		rec.Lease -= age
	}
	return rec
}

// write needs db.mu.
func (db *database) write(id store.ID, rec store.Record) {
	kept := store.Record{State: rec.State, Version: rec.Version, Lease: rec.Lease, TTL: rec.TTL, Data: rec.Data}
	db.writes[id] = append(db.writes[id], write{kept, time.Now()})
	if rec.State == store.Done && db.answered[id].IsZero() {
		db.answered[id] = time.Now()
	}
}

func (db *database) Get(ctx context.Context, id store.ID) (store.Record, error) {
	db.mu.Lock()
	defer db.mu.Unlock()
	if err := ctx.Err(); err != nil {
		return store.Record{}, err
	}
	return db.read(id), nil
}

func (db *database) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	db.mu.Lock()
	defer db.mu.Unlock()
	found := db.read(id)
	sameOwner := found.State == store.Held && next.State == store.Held && next.Version.Owner == found.Version.Owner
	switch {
	case ctx.Err() != nil:
		return store.Record{}, errors.Join(store.ErrNotWritten, ctx.Err())
	case found.State == store.Done, found.State != store.Absent && found.Version != old:
		return found, nil
	case db.locks[id] != nil && (!sameOwner || next.Lease <= 0):
		return store.Record{}, store.ErrBusy
	}
	db.write(id, next)
	acquired := old == store.Version{} || next.State == store.Held && next.Version.Owner != old.Owner
	if acquired && len(db.losses) > 0 {
		next.VouchedSince = db.losses[len(db.losses)-1]
	}
	return next, nil
}

func (db *database) Scan(_ context.Context, q store.Query) (page store.Page, _ error) {
	db.mu.Lock()
	defer db.mu.Unlock()
	for id := range db.writes {
		if rec := db.read(id); rec.State == store.Held || rec.State != store.Absent && !q.HeldOnly {
			page.Entries = append(page.Entries, store.Entry{ID: id, Record: rec, Size: len(rec.Data)})
		}
	}
	return page, nil
}

// lose takes the database back to how it was some time ago.
func (db *database) lose(last time.Duration) {
	db.mu.Lock()
	defer db.mu.Unlock()
	for id, writes := range db.writes {
		db.writes[id] = slices.DeleteFunc(writes, func(w write) bool { return time.Since(w.at) < last })
	}
	db.losses = append(db.losses, time.Now())
}

func (db *database) lostDuring(p period) bool {
	db.mu.Lock()
	defer db.mu.Unlock()
	return slices.ContainsFunc(db.losses, p.has)
}

// answeredAt is zero for a record that has never been Done.
func (db *database) answeredAt(id store.ID) time.Time {
	db.mu.Lock()
	defer db.mu.Unlock()
	return db.answered[id]
}

// tx is a [store.CreatingTx]. Complete and Create lock the record until the
// transaction ends. If they fail, it cannot commit.
type tx struct {
	db    *database
	ended chan struct{}
	// failsComplete makes the first Complete or Create fail.
	failsComplete bool
	// survivesFailure is a deliberate flaw: it can commit after they have failed.
	survivesFailure bool

	// These need db.mu.
	answers map[store.ID]store.Record
	aborted bool
	over    bool
}

func (db *database) begin() *tx {
	return &tx{db: db, ended: make(chan struct{}), answers: map[store.ID]store.Record{}}
}

func (tx *tx) Complete(ctx context.Context, id store.ID, owner store.Token, data []byte, ttl time.Duration) error {
	return tx.save(ctx, id, data, ttl, func(rec store.Record) bool { return rec.State == store.Held && rec.Version.Owner == owner })
}

func (tx *tx) Create(ctx context.Context, id store.ID, data []byte, ttl time.Duration) error {
	return tx.save(ctx, id, data, ttl, func(rec store.Record) bool { return rec.State == store.Absent || rec.State == store.Released })
}

func (tx *tx) save(ctx context.Context, id store.ID, data []byte, ttl time.Duration, replaces func(store.Record) bool) (err error) {
	db := tx.db
	db.mu.Lock()
	defer db.mu.Unlock()
	for other := db.locks[id]; other != nil && other != tx && ctx.Err() == nil; other = db.locks[id] {
		db.mu.Unlock()
		select {
		case <-other.ended:
		case <-ctx.Done():
		}
		db.mu.Lock()
	}
	switch {
	case tx.aborted, tx.over, tx.failsComplete:
		err = errAborted
	case ctx.Err() != nil:
		err = ctx.Err()
	case db.locks[id] == tx, !replaces(db.read(id)):
		err = store.ErrNotOwner
	default:
		db.locks[id], tx.answers[id] = tx, store.Record{State: store.Done, TTL: ttl, Data: data}
	}
	tx.aborted = err != nil && !tx.survivesFailure
	return err
}

// end commits or rolls back, and reports whether this call has committed.
func (tx *tx) end(commit bool) bool {
	tx.db.mu.Lock()
	defer tx.db.mu.Unlock()
	if tx.over {
		return false
	}
	tx.over, commit = true, commit && !tx.aborted
	for id, answer := range tx.answers {
		delete(tx.db.locks, id)
		if commit {
			tx.db.write(id, answer)
		}
	}
	close(tx.ended)
	return commit
}
