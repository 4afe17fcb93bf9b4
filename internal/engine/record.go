package engine

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/idempotency/idempotency/internal/envelope"
	"github.com/idempotency/idempotency/store"
)

// The record format. Every later release must read it; testdata pins it.
// A number is a varint, and text is its length as a number and then its bytes.
// Package envelope wraps each body in a version, a checksum and, for answers,
// compression and encryption.
//
//	claim       fingerprint attempt started(Unix ms) lease(ms) ttl(ms) scope method key host
//	host        as text: the name, then if there are notes, 0 and the notes
//	notes       any number of: tag, text
//	answer      fingerprint, then package core's bytes, or 0 0 2 if they were not kept
//	fingerprint 0 (none) | 1 digest(16) | 2 digest(16) digest(16)
//
// Fingerprint tags 1 and 2 are the first version of the hash; another version
// takes new tags. Notes are inside the host so that the first release, which has
// none, can still read and settle the key. A note with an unknown tag is skipped.
const (
	sumNone = iota
	sumSingle
	sumDouble
)

// The tags of notes.
const (
	noteSeries           = iota + 1 // token(16) since(Unix ms)
	noteCause                       // a Cause
	noteFailure                     // an answer record
	noteStep                        // a path
	noteForgotten                   // any text
	noteResultType                  // text, which is package core's
	noteRequest                     // an answer record, whose bytes are package core's
	noteResumes                     // a number
	noteBlocked                     // "!", then the path of a step or nothing
	noteReported                    // as noteBlocked
	noteUndoing                     // an answer record
	noteHadSteps                    // any text
	noteUndoCount                   // a number
	noteStepsTTL                    // a number of ms
	noteHistoryFrom                 // a number of Unix ms
	noteHistoryLost                 // any text
	noteAllowedOmissions            // hashes of 8 bytes
	noteMisses                      // a number
	noteOmissions                   // as noteAllowedOmissions
	noteStoppedBuilds               // text, with spaces between them
)

// unchecked is the data of a released record whose writer does not know that
// the key was free before. Any other has none.
const unchecked = "?"

const notKept = "\x00\x00\x02"

// MaxAnswer is the most that any policy lets an answer have, with room for what
// a transport puts around it. A record is read up to this size whatever today's
// policy says, since it may have been written under another.
const MaxAnswer = 257 << 20

// ErrNotKept is why a record that stands in for its answer cannot be replayed.
var ErrNotKept = errors.New("the answer was too large to store, or could not be marshalled")

// Identity names a record.
type Identity struct {
	Scope, Method, Key string
	// Step is the path of a step within that call: names joined by slashes.
	Step string
}

// callID is the hash of the scope, method and key, each as text.
func (i Identity) callID() store.ID { return hashID(i.appendTo(make([]byte, 0, 256))) }

// StepID is the hash of a zero, "step", the call's ID and the path. No call's
// text starts with a zero, since no scope is empty.
func StepID(call store.ID, path string) store.ID {
	return hashID(append(append(append(make([]byte, 0, 128), "\x00step"...), call[:]...), path...))
}

// hashID is the first half of a SHA-256.
func hashID(b []byte) store.ID {
	sum := sha256.Sum256(b)
	return store.ID(sum[:len(store.ID{})])
}

func (i Identity) appendTo(b []byte) []byte {
	return envelope.AppendText(envelope.AppendText(envelope.AppendText(b, i.Scope), i.Method), i.Key)
}

// Sum is a request's fingerprint as it is stored: two digests, which are often
// the same. The zero Sum is none.
type Sum [2][16]byte

func (s *Sum) appendTo(b []byte) []byte {
	switch {
	case *s == Sum{}:
		return append(b, sumNone)
	case s[0] == s[1]:
		return append(append(b, sumSingle), s[0][:]...)
	default:
		return append(append(append(b, sumDouble), s[0][:]...), s[1][:]...)
	}
}

func readSum(r *envelope.Reader) (s Sum) {
	switch tag := r.Number(); tag {
	case sumNone:
	case sumSingle, sumDouble:
		copy(s[0][:], r.Bytes(uint64(len(s[0]))))
		s[1] = s[0]
		if tag == sumDouble {
			copy(s[1][:], r.Bytes(uint64(len(s[1]))))
		}
	default:
		r.Fail(fmt.Errorf("the record's fingerprint is of unknown kind %d", tag))
	}
	return s
}

// claim is what a record holds until it has an answer.
type claim struct {
	Identity
	sum        Sum
	number     int
	started    time.Time
	lease, ttl time.Duration
	host       string

	// series is kept where a later attempt may need it.
	series series
	// A key that its owner left unknown has a cause, and may have the handler's error.
	cause   Cause
	failure []byte
	// forgotten says that an attempt which the store has forgotten may have taken effect.
	forgotten bool
	// blocked is set if only an operator can help: to "!" and the step to settle, if there is one.
	blocked string
	// An attempt may have stopped to ask an operator, whose release says yes: whether it may go
	// on although the call's history may be lost, or whether it may make these omissions.
	historyLost bool
	omissions   []byte
	// stoppedBuilds is set if it has stopped for a step, an undo or a result type that another build
	// may have. It has the attempt's own build, and those of the attempts just before it that did the same.
	stoppedBuilds []string
	// resultType is [Request.ResultType].
	resultType string

	// The rest passes from each attempt to the next.
	carried
}

// carried is what every attempt at a call keeps, whatever its own policy.
type carried struct {
	// shortestTTL is that of an earlier attempt, if a deploy has raised it since.
	shortestTTL time.Duration
	// hadSteps says that a step has begun. A claim whose owner has crashed may lack it.
	hadSteps bool
	request  []byte // of a call that servers resume
	resumes  int    // how often they have
	// reported is the value of blocked when a server said that it had given up.
	reported string
	// undoing is the definite error that the call has ended with. Its steps are being undone.
	undoing   []byte
	undoCount int // how many of them have an undo, whether or not that has run
	// historyFrom is when the call began, or when an operator last vouched for it. A loss of
	// older records does not stop it. It is zero until the first takeover.
	historyFrom time.Time
	// allowedOmissions are those that releases have said yes to.
	allowedOmissions []byte
	// misses counts the runs that have failed without reaching an earlier run's step or undo.
	misses int
}

// series is an attempt that found its key free, and the reruns that follow it.
type series struct {
	token store.Token
	since time.Time // nothing of the series is older
}

func (s series) known() bool { return s.token != store.Token{} }

// Cause is why a key is unknown. The values are stored, and are the public ones.
type Cause string

// The causes.
const (
	CauseCrash      Cause = "crash"
	CauseError      Cause = "error"
	CauseDoubt      Cause = "doubt"
	CauseCancelled  Cause = "cancelled"
	CausePanic      Cause = "panic"
	CauseForgotten  Cause = "forgotten"
	CauseRolledBack Cause = "rolled_back"
	CauseUnfinished Cause = "unfinished"
	CauseUnreadable Cause = "unreadable"
)

var causes = [...]Cause{Unfinished: CauseUnfinished, Broke: CauseError, InDoubt: CauseDoubt, Cancelled: CauseCancelled}

// Claim is what a handler, a reconciler and an operator know an attempt by.
type Claim struct {
	Identity
	ID store.ID
	// Number is 1, and one more than that of the unknown attempt after a takeover.
	Number  int
	Started time.Time
}

func (c *claim) public(id store.ID) Claim {
	return Claim{c.Identity, id, c.number, time.UnixMilli(c.started.UnixMilli())}
}

// stepsMayHaveExpired reports whether the call may have taken steps that are no longer known.
func (c *claim) stepsMayHaveExpired() bool {
	return c.Step == "" && (c.hadSteps || c.cause == CauseCrash) && time.Since(c.began()) >= c.stepsTTL()
}

// stepsTTL is how long after the call began all its steps are sure to be kept.
func (c *claim) stepsTTL() time.Duration { return min(c.ttl, cmp.Or(c.shortestTTL, c.ttl)) }

// began is when the call's first attempt did, as far as the claim tells.
func (c *claim) began() time.Time {
	if c.series.known() {
		return c.series.since
	}
	return c.started
}

func (c *claim) encode(id store.ID) []byte {
	b := c.sum.appendTo(envelope.New(envelope.Claim, 72+len(c.Scope)+len(c.Method)+len(c.Key)+len(c.host)))
	for _, n := range [...]int64{int64(c.number), c.started.UnixMilli(), c.lease.Milliseconds(), c.ttl.Milliseconds()} {
		b = binary.AppendUvarint(b, uint64(n))
	}
	var notes []byte
	note := func(tag byte, text []byte) {
		if len(text) > 0 {
			notes = envelope.AppendText(append(notes, tag), text)
		}
	}
	if s := c.series; s.known() {
		note(noteSeries, binary.AppendUvarint(s.token[:], uint64(s.since.UnixMilli())))
	}
	note(noteStep, []byte(c.Step))
	note(noteCause, []byte(c.cause))
	note(noteFailure, c.failure)
	if c.forgotten && c.cause != CauseForgotten {
		note(noteForgotten, []byte{1})
	}
	note(noteResultType, []byte(c.resultType))
	note(noteRequest, c.request)
	if c.resumes > 0 {
		note(noteResumes, binary.AppendUvarint(nil, uint64(c.resumes)))
	}
	note(noteBlocked, []byte(c.blocked))
	note(noteReported, []byte(c.reported))
	note(noteUndoing, c.undoing)
	if c.stepsTTL() < c.ttl {
		note(noteStepsTTL, binary.AppendUvarint(nil, uint64(c.shortestTTL.Milliseconds())))
	}
	if c.undoCount > 0 {
		note(noteUndoCount, binary.AppendUvarint(nil, uint64(c.undoCount)))
	}
	if c.hadSteps {
		note(noteHadSteps, []byte{1})
	}
	if !c.historyFrom.IsZero() {
		note(noteHistoryFrom, binary.AppendUvarint(nil, uint64(c.historyFrom.UnixMilli())))
	}
	if c.historyLost {
		note(noteHistoryLost, []byte{1})
	}
	if c.misses > 0 {
		note(noteMisses, binary.AppendUvarint(nil, uint64(c.misses)))
	}
	note(noteOmissions, c.omissions)
	note(noteAllowedOmissions, c.allowedOmissions)
	note(noteStoppedBuilds, []byte(strings.Join(c.stoppedBuilds, " ")))
	host := c.host
	if notes != nil {
		host += "\x00" + string(notes)
	}
	return envelope.Finish(id, envelope.AppendText(c.appendTo(b), host))
}

func decodeClaim(id store.ID, data []byte) (claim, error) {
	body, err := envelope.Keys{}.Open(id, data, envelope.Claim, 0)
	if err != nil {
		return claim{}, err
	}
	r := envelope.NewReader(body)
	c := claim{
		sum:      readSum(&r),
		number:   int(r.Number()),
		started:  time.UnixMilli(int64(r.Number())),
		lease:    time.Duration(r.Number()) * time.Millisecond,
		ttl:      time.Duration(r.Number()) * time.Millisecond,
		Identity: Identity{Scope: string(r.Text()), Method: string(r.Text()), Key: string(r.Text())},
		cause:    CauseCrash, // an owner that ends in any other way says so
	}
	host, rest, _ := bytes.Cut(r.Text(), []byte{0})
	c.host = string(host)
	notes := envelope.NewReader(rest)
	for notes.More() {
		tag, text := notes.Number(), envelope.NewReader(notes.Text())
		switch tag {
		case noteSeries:
			copy(c.series.token[:], text.Bytes(uint64(len(c.series.token))))
			c.series.since = time.UnixMilli(int64(text.Number()))
		case noteStep:
			c.Step = string(text.Rest())
		case noteCause:
			c.cause = Cause(text.Rest())
			c.forgotten = c.forgotten || c.cause == CauseForgotten
		case noteHadSteps:
			c.hadSteps = true
		case noteStepsTTL:
			c.shortestTTL = time.Duration(text.Number()) * time.Millisecond
		case noteHistoryFrom:
			c.historyFrom = time.UnixMilli(int64(text.Number()))
		case noteHistoryLost:
			c.historyLost = true
		case noteMisses:
			c.misses = int(text.Number())
		case noteOmissions:
			c.omissions = text.Rest()
		case noteAllowedOmissions:
			c.allowedOmissions = text.Rest()
		case noteStoppedBuilds:
			c.stoppedBuilds = strings.Fields(string(text.Rest()))
		case noteRequest:
			c.request = text.Rest()
		case noteResumes:
			c.resumes = int(text.Number())
		case noteBlocked:
			c.blocked = string(text.Rest())
		case noteReported:
			c.reported = string(text.Rest())
		case noteUndoing:
			c.undoing = text.Rest()
		case noteUndoCount:
			c.undoCount = int(text.Number())
		case noteForgotten:
			c.forgotten = true
		case noteResultType:
			c.resultType = string(text.Rest())
		case noteFailure:
			c.failure = text.Rest()
		}
	}
	if err := cmp.Or(r.End(), notes.End()); err != nil {
		return claim{}, err
	}
	return c, nil
}

// sealAnswer returns the data of a Done record.
func sealAnswer(keys envelope.Keys, id store.ID, sum Sum, a Answer) ([]byte, error) {
	b, err := a.AppendTo(sum.appendTo(envelope.New(envelope.Answer, 33+a.Size())))
	if err != nil {
		return nil, err
	}
	return keys.Seal(id, b), nil
}

// sealNotKept returns the data that takes the place of an answer.
func sealNotKept(keys envelope.Keys, id store.ID, sum Sum) []byte {
	return keys.Seal(id, append(sum.appendTo(envelope.New(envelope.Answer, 40)), notKept...))
}

// openAnswer returns package core's bytes, which may share memory with data. With
// [ErrNotKept] it still returns the fingerprint.
func openAnswer(keys envelope.Keys, id store.ID, data []byte) (Sum, []byte, error) {
	body, err := keys.Open(id, data, envelope.Answer, MaxAnswer)
	if err != nil {
		return Sum{}, nil, err
	}
	r := envelope.NewReader(body)
	sum, answer := readSum(&r), r.Rest()
	switch err := r.End(); {
	case err != nil:
		return Sum{}, nil, err
	case string(answer) == notKept:
		return sum, nil, ErrNotKept
	default:
		return sum, answer, nil
	}
}
