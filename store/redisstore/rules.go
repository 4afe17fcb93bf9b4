package redisstore

import (
	"slices"
	"strings"
	"time"

	"github.com/idempotency/idempotency/store"
)

// This file has the decisions of the protocol in doc.go that a store makes by
// itself, as pure functions. Those that stores share are in epoch.lua.

const (
	heartbeatInterval = 250 * time.Millisecond
	heartbeatTimeout  = time.Second
	// joinWait is how long the other stores get to learn that one has joined or left.
	joinWait = heartbeatInterval + heartbeatInterval/4
	// pause is how long a new epoch waits for stores that nobody has named. go-redis
	// can take a second to dial again.
	pause = 1500 * time.Millisecond
	// standInHeadStart takes the place of a stand-in's first pause. A call's age is rounded up, so
	// without it the first calls would seem to be older than the store, and be unknown.
	standInHeadStart = 110 * time.Millisecond
	// silence is how long a store may go unheard and still be waited for. epoch.lua has it too.
	silence = 10 * time.Second
	// maxClockStep is how far Redis's clock may jump forward without that being a loss.
	maxClockStep = time.Second
	// maxRefusal is how long new keys may be refused before the store is not ready.
	maxRefusal = 2 * time.Second
)

// standing is a store's place in an epoch.
type standing string

const (
	restoring standing = "restoring" // what a store says while it is putting back
	awaited   standing = "awaited"   // what the marker answers to that
	ready     standing = "ready"
	left      standing = "left"
)

// reading is Redis's clock, read between two moments on this process's.
type reading struct {
	redis, sent, received time.Time
}

// jumpedSince reports whether Redis's clock has certainly run ahead since before.
func (r reading) jumpedSince(before reading) bool {
	return !before.sent.IsZero() && r.redis.After(before.latestAt(r.received))
}

// latestAt is the most that Redis's clock can show at t, unless it jumps.
func (r reading) latestAt(t time.Time) time.Time { return r.redis.Add(t.Sub(r.sent) + maxClockStep) }

// state is what one store knows of one master.
type state struct {
	last    heartbeatReply // the latest that has an epoch
	reading reading        // the latest
	jumped  bool           // the clock has jumped since last
	// marked says that the marker has this store's stamp for last's epoch.
	marked bool
	// announced is when the other stores will have seen this one join or leave.
	announced time.Time
	// earlier is the last reply from before the epoch, until the store has reported it.
	earlier heartbeatReply
	// seen is when earlier came, counted from the epoch's beginning. Each reply gives an
	// upper bound, and the least is kept, so one slow heartbeat does not move the loss's date.
	seen time.Duration
	// roster is that of the last open epoch, and rosterSince is when this store first saw it.
	roster      string
	rosterSince time.Time
}

// after returns the state that follows r. announceFor is joinWait, except in tests.
func (s state) after(r heartbeatReply, announceFor time.Duration) state {
	if r.epoch == "" { // The heartbeat came too late by Redis's clock, and did nothing.
		s.jumped = s.jumped || r.jumpedSince(s.reading)
		s.reading = r.reading
		return s
	}
	next := state{last: r, reading: r.reading, announced: s.announced, earlier: s.earlier, roster: s.roster, rosterSince: s.rosterSince}
	if r.epoch != s.last.epoch {
		next.earlier = s.last
		next.earlier.roster += " " + s.earlier.roster
		next.seen = r.lostAgo - r.sent.Sub(s.last.received)
	} else {
		next.seen = min(s.seen, r.lostAgo-r.sent.Sub(s.earlier.received))
		next.marked = r.standing != left
		if r.rev == s.last.rev {
			next.last.roster = s.last.roster
		}
		if r.standing != awaited {
			next.earlier = heartbeatReply{}
		}
	}
	if r.open && next.last.roster != s.roster {
		next.roster, next.rosterSince = next.last.roster, r.received
	}
	wasMember := s.last.isMember() && r.received.Sub(s.last.sent) < silence
	if r.isMember() != wasMember && (strings.Contains(next.last.roster, " ") || !r.isMember() && next.last.roster != "") {
		next.announced = r.received.Add(announceFor)
	}
	return next
}

// keptSince returns the time, counted as seen is, since which no store has left and this
// one has kept all of its writes. dropped is the latest write that it has had no room for.
func (s state) keptSince(dropped time.Time) time.Duration {
	hasLeft := func(name string) bool { return !strings.Contains(s.earlier.roster, name) } // while an epoch was closed
	if s.earlier.epoch == "" || s.roster == "" || slices.ContainsFunc(strings.Fields(s.roster), hasLeft) {
		return 0
	}
	return s.seen + max(s.rosterSince.Sub(s.earlier.received), dropped.Sub(s.earlier.received))
}

// grants reports whether a claim counts, if its epoch check passes. A store that
// puts nothing back does not wait for others.
func (s state) grants(putsBack bool) bool {
	return s.marked && !s.jumped && (!putsBack || s.last.open && !s.last.sent.Before(s.announced))
}

// nextHeartbeat returns how long to wait after the last reply.
func (s state) nextHeartbeat() time.Duration {
	delay := heartbeatInterval
	switch {
	case s.jumped, !s.marked && s.last.isMember():
		return 0
	case s.last.sent.Before(s.announced):
		delay = min(delay, s.announced.Sub(s.last.received))
	}
	if s.last.pauseLeft > 0 {
		delay = min(delay, s.last.pauseLeft+time.Millisecond)
	}
	return delay
}

// intactBefore returns a time before which the master has all of this store's
// writes, or 0. r is the first reply of a new epoch. Its stamp proves that only if it
// was written after the store's last put-back had ended, at restoredAt.
func (s state) intactBefore(r heartbeatReply, restoredAt time.Duration) time.Duration {
	if s.jumped || restoredAt == 0 || r.stamp < restoredAt {
		return 0
	}
	return r.stamp
}

// contest is a record from the write log, and the one that Redis has in its place.
// That one may come from an old copy, from a write made too early after the loss,
// from another store's put-back, or from somebody who took the key over before it.
type contest struct {
	mine, found store.Record
	// standalone says that mine is an answer that had no claim, or another owner's
	// claim that this store gave back.
	standalone bool
	// intact says that Redis has not lost mine, so found has fairly taken its place.
	intact bool
	// granted says that found is a claim which was not made too early.
	granted bool
}

// shouldOverwrite reports whether mine replaces found. Whatever the order in which
// stores put back, an answer ends up on top, or else the latest granted claim.
func (c contest) shouldOverwrite() bool {
	mine, found := c.mine, c.found
	switch {
	case found.State == store.Done:
		// Only an answer that needs no claim can have been written too early.
		return mine.State == store.Done && c.standalone && len(found.Data) > 0 && !found.Is(mine)
	case found.State == store.Absent, mine.State == store.Done:
		return true
	case found.Version == mine.Version:
		return !c.granted
	case found.Version.Owner == mine.Version.Owner && (!c.standalone || found.State == store.Released):
		return found.State == store.Held // The owner's store has its latest write.
	case mine.Lease > 0:
		return true // Nobody can have taken over a claim that is running.
	case c.granted:
		return found.Lease < mine.Lease
	default:
		return !c.intact
	}
}

// shouldExtend reports whether found is an answer that a jump of Redis's clock
// would make expire early.
func (c contest) shouldExtend() bool {
	return c.mine.State == store.Done && c.found.State == store.Done && c.found.TTL > 0 && c.found.TTL < c.mine.TTL-maxClockStep
}
