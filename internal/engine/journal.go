package engine

import (
	"context"
	"encoding/binary"
	"time"

	"github.com/idempotency/idempotency/internal/envelope"
	"github.com/idempotency/idempotency/store"
)

// journal is a list in the store that the attempts at one key add to. Entry n is
// a Done record, whose ID is the hash of a zero, "journal", the
// list's name and n as a varint. An entry is written only by somebody who has
// seen all before it, so the first one that is absent ends the list.
//
// A journal is not safe for concurrent use.
type journal struct {
	store  storeClient
	keys   envelope.Keys
	name   []byte
	length int // entries seen so far
}

// visitor is given each entry once, in order. One that cannot be opened is nil.
type visitor func(id store.ID, entry []byte) error

func (j *journal) nextID() store.ID {
	return hashID(binary.AppendUvarint(append([]byte("\x00journal"), j.name...), uint64(j.length)))
}

// read visits the entries that have not been seen.
func (j *journal) read(ctx context.Context, visit visitor) error {
	for {
		rec, err := j.store.get(ctx, j.nextID())
		if err != nil || rec.State == store.Absent {
			return err
		}
		if err := j.visit(rec, visit); err != nil {
			return err
		}
	}
}

// append adds an entry, or else visits the one that it finds in its place.
func (j *journal) append(ctx context.Context, entry []byte, ttl time.Duration, place *member, visit visitor) (written bool, vouchedSince time.Time, _ error) {
	id := j.nextID()
	data, _ := sealAnswer(j.keys, id, Sum{}, rawAnswer(entry)) // which cannot fail
	next := store.Record{State: store.Done, TTL: max(ttl, time.Millisecond), Data: data}
	rec, err := j.store.put(ctx, id, store.Version{}, place.write(next))
	switch {
	case err != nil:
		return false, time.Time{}, err
	case !rec.Is(next):
		return false, time.Time{}, j.visit(rec, visit)
	}
	j.length++
	return true, rec.VouchedSince, nil
}

func (j *journal) visit(rec store.Record, visit visitor) error {
	id := j.nextID()
	_, entry, _ := openAnswer(j.keys, id, rec.Data)
	err := visit(id, entry)
	if err == nil {
		j.length++
	}
	return err
}

// rawAnswer is an [Answer] that is bytes already.
type rawAnswer []byte

func (a rawAnswer) Size() int                         { return len(a) }
func (a rawAnswer) AppendTo(b []byte) ([]byte, error) { return append(b, a...), nil }
