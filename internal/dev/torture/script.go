package main

import (
	"math/rand/v2"
	"strconv"
	"time"
)

const (
	callerHeader = "caller"
	scriptHeader = "script"

	callers = 4
)

// opID names one operation, which is one caller's use of one key, without
// relying on the guard's idea of identity. All callers place each order, with
// equal requests, so only the scope keeps their answers apart.
type opID uint64

func opOf(order int64, caller uint64) opID { return opID(uint64(order)*callers + caller) }

func (id opID) order() int64    { return int64(id / callers) }
func (id opID) hasOwnKey() bool { return id.order()%5 != 0 }
func (id opID) caller() string  { return strconv.Itoa(int(id % callers)) }

// ending is how a handler returns if nothing stops it.
type ending uint8

const (
	succeeds ending = iota
	failsAfterEffect
	notExecuted
	unknownBeforeEffect
	unknownAfterEffect
	unavailableAfterEffect
	panicsAfterEffect
	endings
)

// departure is how a caller leaves before its answer.
type departure uint8

const (
	stays departure = iota
	timesOut
	cancels
)

// leaveAfter is when a caller that does not stay leaves.
const leaveAfter = 40 * time.Millisecond

// script is what the client and the handler do in one attempt. The zero script
// is an uneventful success.
type script struct {
	// The handler dawdles before and after its effect, and with Complete also
	// before it commits.
	before, beforeCommit, after time.Duration

	// hangs makes the handler do nothing until it is cancelled.
	hangs bool

	// parks makes it wait at that moment for a strike.
	parks moment
	// step is the one that follows the script, in a handler that has steps.
	step int

	heedsContext bool
	ending       ending
	departure    departure
}

// The scripts that faults force on attempts.
const (
	// stallsScript outlives its caller, and then succeeds.
	stallsScript = iota + 1
	// hangsScript has a caller who stays.
	hangsScript
	// parksScript parks at the first of the points, and the next numbers at the others.
	parksScript
)

// scriptOf lets both sides work out a script from one number, which travels in
// metadata because the request must not change between attempts.
func scriptOf(number uint64) script {
	switch number {
	case 0:
		return script{}
	case stallsScript:
		return script{before: 2 * lease, departure: timesOut}
	case hangsScript:
		return script{hangs: true, heedsContext: true}
	}
	if i := number - parksScript; i < uint64(len(points)) {
		return script{parks: points[i].moment, step: points[i].step}
	}
	rng := rand.New(rand.NewPCG(number, 0))
	s := script{heedsContext: rng.IntN(2) == 0, step: rng.IntN(len(stepNames))}
	if rng.IntN(2) == 0 {
		s.ending = ending(rng.IntN(int(endings)))
	}
	dawdle := between(rng, 2*leaveAfter, grace)
	if rng.IntN(3) == 0 {
		dawdle = between(rng, lease, 3*lease)
	}
	switch n := rng.IntN(20); {
	case n < 8:
		s.after = dawdle
	case n < 12:
		s.before = dawdle
	case n < 13: // Rare, since it holds a database connection.
		s.beforeCommit = dawdle
	default:
		return s
	}
	s.departure = []departure{stays, timesOut, cancels}[rng.IntN(3)]
	return s
}

func (s script) slow() bool { return s.before+s.beforeCommit+s.after > 0 }

func fork(rng *rand.Rand) *rand.Rand { return rand.New(rand.NewPCG(rng.Uint64(), 0)) }

func between(rng *rand.Rand, least, most time.Duration) time.Duration {
	return least + time.Duration(rng.Int64N(int64(most-least)))
}
