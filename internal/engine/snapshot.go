package engine

import (
	"errors"
	"time"

	"github.com/idempotency/idempotency/internal/envelope"
	"github.com/idempotency/idempotency/store"
)

// snapshot is what is known of a key at one moment.
type snapshot struct {
	state  keyState
	record store.Record
	sum    Sum    // of the request that the key belongs to, if that is known
	claim  claim  // of a key that is running, unfinished, lapsed or silent
	answer []byte // of a key that is done
	err    error  // why the key is unreadable or unreachable, or the reconciler cannot tell

	// What a reconciler has said about the claim. found is the record of its answer.
	finding Finding
	found   []byte
	code    uint32
}

// newSnapshot returns what the result of a store call means, whichever request asks.
func newSnapshot(keys envelope.Keys, id store.ID, rec store.Record, err error) (s snapshot) {
	switch {
	case errors.Is(err, store.ErrBusy):
		s.state = running
	case errors.Is(err, errOverload):
		s.state, s.err = overloaded, err
	case err != nil:
		s.state, s.err = unreachable, err
	default:
		s.record = rec
		s.decode(keys, id)
		if s.err != nil {
			s.state = unreadable
		}
	}
	return s
}

// cannotRun stands for a key that has no answer, and that err keeps from running.
func cannotRun(err error) snapshot {
	if errors.Is(err, ErrStepsExpired) {
		return snapshot{state: expired, err: err}
	}
	return snapshot{state: unreachable, err: err}
}

func (s *snapshot) decode(keys envelope.Keys, id store.ID) {
	switch rec := &s.record; rec.State {
	case store.Absent, store.Released:
		s.state = free
	case store.Done:
		s.state = done
		s.sum, s.answer, s.err = openAnswer(keys, id, rec.Data)
	default:
		s.claim, s.err = decodeClaim(id, rec.Data)
		s.sum = s.claim.sum
		switch {
		case rec.Lease > 0:
			s.state = running
		case s.claim.cause == CauseUnfinished:
			s.state = unfinished
		case -rec.Lease < s.claim.lease:
			s.state = lapsed
		default:
			s.state = silent
		}
	}
}

// freeSince returns the latest moment at which a key that seems free is known to
// have been so. firstSent is one, and a release that was checked is another.
func (s *snapshot) freeSince(firstSent time.Time) time.Time {
	if s.record.State == store.Released && len(s.record.Data) == 0 {
		if at := time.Now().Add(s.record.TTL - releasedTTL); at.After(firstSent) {
			return at
		}
	}
	return firstSent
}

// failure returns the error that an unknown key's handler ended with, or nil.
func (s *snapshot) failure(keys envelope.Keys, id store.ID) []byte {
	_, failure, _ := openAnswer(keys, id, s.claim.failure)
	return failure
}
