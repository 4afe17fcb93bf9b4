package engine

import (
	"context"
	"encoding/binary"
	"errors"
	"math"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/wait"
	"github.com/idempotency/idempotency/store"
)

// maxObservations bounds the observed calls that wait for the store, and so their memory.
const maxObservations = 1024

// Observation is a call that has run without the guard.
type Observation struct {
	// Identity has no Key if the call would have been refused before it reached the store.
	Identity
	Sum            Sum
	Policy         *Policy
	Arrived, Ended time.Time
	// Return and Code are the handler's, unless it has Panicked. Cancelled says that its
	// context had ended.
	Return              Return
	Code                uint32
	Panicked, Cancelled bool
}

// observations is the observed calls whose notes are being written.
type observations struct {
	pending, dropped, evicted atomic.Int64
	// Each lane has a channel that is closed when its latest call has been reported. A cell's
	// calls share a lane, so this server compares a key's calls in the order in which they ended.
	lanes [256]atomic.Pointer[chan struct{}]
}

// DropObservation counts an observed call that cannot be compared with others.
func (e *Engine) DropObservation() { e.observations.dropped.Add(1) }

// Observe returns at once. Within the store's timeout, another goroutine gives report what
// the caller would have got, and for a replay the code of the answer. If the store fails, the
// call counts as the key's first. If too many calls are waiting, report is not called.
func (e *Engine) Observe(ctx context.Context, o Observation, report func(_ Result, replayedCode uint32)) {
	all := &e.observations
	if all.pending.Add(1) > maxObservations || !e.admission.enter() {
		all.pending.Add(-1)
		e.DropObservation()
		return
	}
	id, reported := o.callID(), make(chan struct{})
	previous := all.lanes[int(cellOf(id))%len(all.lanes)].Swap(&reported)
	go func() {
		defer e.admission.leave()
		defer all.pending.Add(-1)
		defer close(reported)
		if previous != nil {
			<-*previous
		}
		if o.Key == "" {
			report(Result{}, 0)
			return
		}
		earlier, err := e.noteObservation(ctx, id, &o)
		if err != nil {
			e.DropObservation()
		}
		res := o.resultAfter(earlier)
		if res.Reply == ReplyOwn && earlier.ending.Unknown() {
			e.report(ctx, Event{Identity: o.Identity, Decision: TakenOver, Observed: true, Why: whyTakenOver})
		}
		report(res, uint32(earlier.code))
	}()
}

// noteObservation returns the key's earlier note, and replaces it if the handler would have run.
func (e *Engine) noteObservation(ctx context.Context, id store.ID, o *Observation) (note, error) {
	// The time in the lane counts, so that a hung store holds no call for longer than this.
	limited, cancel := context.WithDeadline(e.admission.handlers, o.Ended.Add(e.storeTimeout))
	defer cancel()
	next := note{
		tag: [6]byte(id[2:]), ending: o.ending(), code: uint8(min(o.Code, math.MaxUint8)), digest: o.digest(), nonce: rand.Uint32(),
		ended: o.Ended.UnixNano(), expires: o.Ended.Add(o.Policy.TTL).UnixMilli(),
	}
	st := e.storeFor(ctx, o.Identity, o.Arrived)
	for {
		earlier, err := e.putNote(limited, st, cellOf(id), next, o.Policy.TTL, func(earlier note) bool {
			// A handler that did nothing leaves the key as it was.
			return o.resultAfter(earlier).Reply == ReplyOwn && next.ending != DidNothing
		})
		if !errors.Is(err, store.ErrBusy) || wait.Sleep(limited, time.Millisecond) != nil {
			return earlier, err
		}
	}
}

func (o *Observation) digest() uint32 { return binary.BigEndian.Uint32(o.Sum[0][:]) }

func (o *Observation) ending() Ending {
	ending := Broke
	if !o.Panicked {
		ending = endingFor(o.Return, runFacts{cancelled: o.Cancelled, repeatable: o.Policy.Recovery == Rerun})
	}
	if o.Policy.SingleTransaction {
		ending, _, _ = replyForUnclaimed(ending, written, false)
	}
	return ending
}

// stateAfter is the state in which the call would have found its key, at the end of its wait.
func (o *Observation) stateAfter(earlier note) keyState {
	switch {
	case earlier.ending == NotRun, earlier.ending == DidNothing:
		return free
	case earlier.digest != o.digest() && earlier.digest != 0 && o.digest() != 0:
		return reused
	case time.Unix(0, earlier.ended).Sub(o.Arrived) > o.Policy.Wait:
		return running
	case earlier.ending.Unknown():
		return silent
	default:
		return done
	}
}

// resultAfter asks the rules what the call would have got, given its key's earlier note.
func (o *Observation) resultAfter(earlier note) Result {
	p := o.Policy
	switch next, reason := decide(o.stateAfter(earlier), p.Recovery, p.mayRerun(1), notAsked); {
	case next == acquire:
		res := Result{Reply: ReplyOwn, Ending: o.ending()}
		if res.Ending.Unknown() {
			res.Cause, res.NeedsOperator = causes[res.Ending], p.Recovery == Refuse || !p.mayRerun(1)
			if o.Panicked {
				res.Cause = CausePanic
			}
		}
		return res
	case next == replay:
		return Result{Reply: ReplyStored}
	case next == await:
		return refused(InProgress, nil)
	case reason == KeyReused:
		return refused(reason, nil)
	default: // A reconciler is not asked, since it may have effects of its own.
		return Result{Reason: OutcomeUnknown, NeedsOperator: next == refuse}
	}
}
