// Package purpose says what a Put is for, which its arguments determine.
package purpose

import "github.com/idempotency/idempotency/store"

// Purpose is the step in a key's life that a write takes.
type Purpose uint8

const (
	// Claim takes a key that its writer has not seen a record for.
	Claim Purpose = iota
	// Takeover puts one owner's claim in place of another's claim or release.
	Takeover
	// Renew writes a claim again for the same owner: with a new lease, or with
	// none, which leaves the key unknown.
	Renew
	// Answer makes the key done.
	Answer
	// Release frees the key.
	Release
)

// Of returns the purpose of writing next in place of old.
func Of(old store.Version, next store.Record) Purpose {
	switch {
	case next.State == store.Done:
		return Answer
	case next.State == store.Released:
		return Release
	case old == store.Version{}:
		return Claim
	case next.Version.Owner == old.Owner:
		return Renew
	default:
		return Takeover
	}
}

// NoteOwner owns the Released records in which guards that only observe keep their notes.
var NoteOwner = store.Token([]byte("notes of observe"))

// IsNote reports whether a record of that version holds such notes, and so belongs to no key.
func IsNote(v store.Version) bool { return v.Owner == NoteOwner }

// Acquires reports whether the write asks for a key, as opposed to going on
// with one that its writer holds.
func (p Purpose) Acquires() bool { return p == Claim || p == Takeover }
