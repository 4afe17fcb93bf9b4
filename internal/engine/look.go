package engine

import (
	"errors"
	"time"

	"github.com/idempotency/idempotency/internal/envelope"
	"github.com/idempotency/idempotency/store"
)

// look is what is known of a key at one moment. It is large, and so is changed in
// place: gRPC gives each call a new goroutine, whose stack is costly to grow.
type look struct {
	state  keyState
	record store.Record
	sum    Sum    // of the request that the key belongs to, if that is known
	claim  claim  // of a key that is running, lapsed or silent
	answer []byte // of a key that is done
	err    error  // why the key is unreadable or unreachable, or the reconciler cannot tell

	// What a reconciler has said about the claim. found is the record of its answer.
	finding Finding
	found   []byte
	code    uint32
}

// read makes l what the outcome of a store call means, whichever request asks.
func (l *look) read(keys envelope.Keys, id store.ID, rec store.Record, err error) {
	switch *l = (look{}); {
	case errors.Is(err, store.ErrBusy):
		l.state = running
	case errors.Is(err, errOverload):
		l.state, l.err = overloaded, err
	case err != nil:
		l.state, l.err = unreachable, err
	default:
		if l.record = rec; l.decode(keys, id) != nil {
			l.state = unreadable
		}
	}
}

func (l *look) decode(keys envelope.Keys, id store.ID) error {
	switch rec := &l.record; rec.State {
	case store.Absent, store.Released:
		l.state = free
	case store.Done:
		l.state = done
		l.sum, l.answer, l.err = openAnswer(keys, id, rec.Data)
	default:
		l.claim, l.err = decodeClaim(id, rec.Data)
		switch l.sum = l.claim.sum; {
		case rec.Lease > 0:
			l.state = running
		case -rec.Lease < l.claim.lease:
			l.state = lapsed
		default:
			l.state = silent
		}
	}
	return l.err
}

// freeSince returns the latest moment at which a key that seems free is known to
// have been so. firstSent is one, and a release that was checked is another.
func (l *look) freeSince(firstSent time.Time) time.Time {
	if l.record.State == store.Released && len(l.record.Data) == 0 {
		if at := time.Now().Add(l.record.TTL - releasedTTL); at.After(firstSent) {
			return at
		}
	}
	return firstSent
}

// failure returns the error that an unknown key's handler ended with, or nil.
func (l *look) failure(keys envelope.Keys, id store.ID) []byte {
	_, failure, _ := openAnswer(keys, id, l.claim.failure)
	return failure
}
