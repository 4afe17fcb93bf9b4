package engine

import (
	"math"
	"time"
)

// The rules of a key's life, in the order in which a call meets them:
//
//	before the handler   decide
//	after a claim        mayBeForgotten
//	after the handler    applyDownstreamDoubt, endingFor
//	before the save      replyFirst
//	after the save       replyFor, replyForUnclaimed

// Reason says why a call gets no answer. The values travel on the wire.
type Reason string

// The reasons. Package wire gives each its codes and its advice on retrying.
const (
	KeyRequired      Reason = "KEY_REQUIRED"
	KeyInvalid       Reason = "KEY_INVALID"
	KeyReused        Reason = "KEY_REUSED"
	KeyCancelled     Reason = "KEY_CANCELLED"
	InProgress       Reason = "IN_PROGRESS"
	StoreUnavailable Reason = "STORE_UNAVAILABLE"
	Overloaded       Reason = "OVERLOADED"
	OutcomeUnknown   Reason = "OUTCOME_UNKNOWN"
	Duplicate        Reason = "DUPLICATE"
	ResultLost       Reason = "RESULT_LOST"
)

// Doubtful reports whether the reason says that the call may have taken effect,
// and gives no answer.
func (r Reason) Doubtful() bool { return r == InProgress || r == OutcomeUnknown || r == ResultLost }

// keyState is what a call has just learnt about its key.
type keyState uint8

const (
	free        keyState = iota // there is no record, or a released one
	owned                       // this call has claimed it
	running                     // another attempt's lease is alive, or a transaction has the record locked
	done                        // it has an answer
	reused                      // it belongs to a different request
	unreadable                  // its record is damaged, or its answer was not kept
	unreachable                 // the store failed, or this server can take no new claim
	overloaded                  // the key needs a claim, and too many handlers have outlived their callers
	expired                     // it is a step that needs a claim, and its call is too old for its steps to be known
	unfinished                  // it has finished steps and no answer, and its handler has done nothing else
	lapsed                      // that lease has run out, but its owner may only be slow
	silent                      // a further lease has passed with no word from the owner
)

// Recovery is what a retry does about an unknown key: one that is lapsed or silent.
type Recovery uint8

const (
	// Refuse leaves the key for an operator.
	Refuse Recovery = iota
	// Rerun runs the handler again.
	Rerun
	// Reconcile asks what happened.
	Reconcile
)

// Finding is the kind of a [Verdict]. It holds only for the claim and the state
// that were asked about.
type Finding uint8

const (
	notAsked Finding = iota
	// CannotTell leaves the key unknown.
	CannotTell
	// FoundNothing means that the attempt had no effect.
	FoundNothing
	// FoundAnswer means that the attempt's answer is known.
	FoundAnswer
)

// action is a call's next step.
type action uint8

const (
	acquire     action = iota // put a claim in place of the record
	run                       // run the handler, and save how it ended
	await                     // wait a little, and look again
	ask                       // ask the reconciler
	saveVerdict               // save the reconciler's answer
	replay                    // give the stored answer
	refuse                    // give a reason
)

// decide says what a call does next. mayRerun says that the key has not used up
// its reruns. The reason goes with refuse.
func decide(state keyState, recovery Recovery, mayRerun bool, finding Finding) (action, Reason) {
	switch state {
	case free, unfinished:
		return acquire, ""
	case owned:
		return run, ""
	case running:
		return await, ""
	case done:
		return replay, ""
	case reused:
		return refuse, KeyReused
	case unreadable:
		return refuse, ResultLost
	case unreachable:
		return refuse, StoreUnavailable
	case overloaded:
		return refuse, Overloaded
	case expired:
		return refuse, OutcomeUnknown
	}

	// The key is unknown.
	switch {
	case recovery == Rerun && mayRerun:
		return acquire, ""
	case recovery != Reconcile, finding == CannotTell, finding == FoundNothing && !mayRerun:
		return refuse, OutcomeUnknown
	case finding == notAsked:
		return ask, ""
	case finding == FoundAnswer:
		return saveVerdict, ""
	case state == silent:
		return acquire, ""
	default:
		// A slow owner may be about to make "nothing happened" false.
		return await, ""
	}
}

// mayBeForgotten reports whether a record that was written after since could be
// absent now: because the store may have lost it, or because it has expired. A
// claim that finds a key free in that case proves nothing, and the key is unknown.
func mayBeForgotten(since, vouchedSince time.Time, ttl time.Duration) bool {
	return since.Before(vouchedSince) || time.Since(since) > ttl
}

// Return is the kind of thing that a handler returned.
type Return uint8

const (
	// Response is a success.
	Response Return = iota
	// DefiniteError is a failure that says what happened, such as a declined card.
	DefiniteError
	// RetryableError is one that the policy lists as meaning that nothing happened.
	RetryableError
	// Breakage is a failure that may have come before or after the effect.
	Breakage
	// DownstreamDoubt is another guard's word that a call of the handler's may
	// have taken effect.
	DownstreamDoubt
	// NeedsOperator is a doubt about a step or a downstream call that no retry will end.
	NeedsOperator
	// Interrupted is the error of a step that did nothing. The handler may have
	// done something before it.
	Interrupted
	// Overruled is an answer that cannot stand, because a step has none. The handler went
	// on without that step, and may have done something.
	Overruled
	// MarkedNotExecuted is the handler's word that nothing happened.
	MarkedNotExecuted
	// MarkedUnknown is the handler's word that something may have.
	MarkedUnknown
)

// Doubt is the most that is unsure about the calls that a handler has made.
type Doubt uint8

const (
	// NoDoubt means that each got its answer, or certainly did not run.
	NoDoubt Doubt = iota
	// Unanswered means that one broke, and may have taken effect.
	Unanswered
	// Declared means that another guard has said that one may have.
	Declared
	refusedCall // one was not sent, because an earlier attempt may have made it
)

// applyDownstreamDoubt overrules a handler that has passed over a doubt about one of its
// calls. A handler that says that nothing happened is believed if the call only broke,
// since that may have been a read.
func applyDownstreamDoubt(ret Return, doubt Doubt) Return {
	switch {
	case ret == Response, ret == NeedsOperator, doubt == NoDoubt:
		return ret
	case doubt == refusedCall && ret != MarkedNotExecuted:
		return NeedsOperator
	case ret == DefiniteError, doubt == Declared && (ret == RetryableError || ret == MarkedNotExecuted):
		return DownstreamDoubt
	default:
		return ret
	}
}

// Ending is what a handler's return means for its key.
type Ending uint8

const (
	// NotRun means that the call's own handler did not run.
	NotRun Ending = iota
	// Answered makes the key done.
	Answered
	// Completed is a response that rests on a transaction which was given to Complete, by the
	// handler or by one of its steps. If that does not commit, the key is unknown.
	Completed
	// DidNothing puts the key back as it was before the claim.
	DidNothing
	// Unfinished is DidNothing after a step that did something. The key stays listed, and
	// any retry may run it.
	Unfinished
	// Broke leaves the key unknown, and the caller gets the handler's own error.
	Broke
	// InDoubt leaves the key unknown, because the handler or a call of its said so.
	InDoubt
	// Cancelled leaves the key unknown, because the handler failed after its
	// context had ended, and an error that it blames on that proves nothing.
	Cancelled
)

// Unknown reports whether the ending leaves the key unknown.
func (e Ending) Unknown() bool { return e >= Broke }

// runFacts is what the engine has seen of a handler's run, apart from what it returned.
type runFacts struct {
	cancelled  bool // its context had ended
	repeatable bool // all that it has done outside its steps is safe to do again
	completed  bool // it has called Complete, or a step of its has and may not have committed
	hasSteps   bool // it found the key free, and has a step that is finished, still running or passed over
}

// endingFor says what a return means.
func endingFor(ret Return, run runFacts) Ending {
	didNothing, interrupted := DidNothing, ret == Interrupted || ret == Overruled
	if run.hasSteps {
		didNothing = Unfinished
	}
	switch {
	case ret == Response && run.completed:
		return Completed
	case ret == Response:
		return Answered
	case ret == MarkedNotExecuted, interrupted && run.repeatable:
		return didNothing
	case ret == MarkedUnknown, ret == DownstreamDoubt, ret == NeedsOperator:
		return InDoubt
	case run.cancelled:
		return Cancelled
	case ret == RetryableError:
		return didNothing
	case ret == Breakage, interrupted:
		return Broke
	default:
		return Answered
	}
}

// replyConditions is what decides whether a caller waits for its answer to be saved.
type replyConditions struct {
	takeover   bool // another attempt may take the key over
	noWaiting  bool // duplicates do not wait
	mustWait   bool // the guard, the call or the store asks for it
	leaseDoubt bool // the claim may not last until the save lands
}

// replyFirst reports whether the caller may get its answer while that is being
// saved. The claim keeps everybody else from running the handler meanwhile, so
// the caller waits only where the difference would show.
func replyFirst(s replyConditions) bool {
	return !s.mustWait && !s.takeover && !s.noWaiting && !s.leaseDoubt
}

// saveOutcome is what a final write found.
type saveOutcome uint8

const (
	written      saveOutcome = iota // the write took effect
	committed                       // the handler's own transaction had saved an answer
	otherAnswer                     // somebody else had saved an answer
	otherRunning                    // another attempt is running the key
	otherUnknown                    // another attempt took the key, and its fate is not known
	unsaved                         // the store failed, or the handler's transaction is still open; the write is being retried
	unsure                          // the same, and what the handler returned is not what it may have committed
)

// Reply is what a caller gets.
type Reply uint8

const (
	// ReplyRefusal is a refusal.
	ReplyRefusal Reply = iota
	// ReplyOwn is what the call's own handler returned.
	ReplyOwn
	// ReplyCommitted is the answer that the call's own handler committed.
	ReplyCommitted
	// ReplyStored is the answer of another attempt.
	ReplyStored
)

// replyFor says what the caller of a handler that has run gets. The reason goes
// with ReplyRefusal. InProgress is given only after the wait, during which the
// write is tried again, since the other attempt may give the key back.
func replyFor(ending Ending, found saveOutcome) (Reply, Reason) {
	switch {
	case found == committed:
		return ReplyCommitted, ""
	case found == otherAnswer:
		return ReplyStored, ""
	case ending.Unknown():
		return ReplyOwn, ""
	case found == unsure:
		return ReplyRefusal, OutcomeUnknown
	case ending == DidNothing, ending == Unfinished:
		return ReplyOwn, ""
	case found == otherRunning:
		return ReplyRefusal, InProgress
	case found == otherUnknown, ending == Completed && found == written: // The latter has rolled back.
		return ReplyRefusal, OutcomeUnknown
	default:
		return ReplyOwn, ""
	}
}

// replyForUnclaimed is replyFor for a handler that failed with no claim, and also says
// what its ending comes to. Here written means that the key is as the handler left
// it. completed says that its transaction had taken an answer, and so may commit.
func replyForUnclaimed(ending Ending, found saveOutcome, completed bool) (Ending, Reply, Reason) {
	switch {
	case found == committed:
		return Answered, ReplyCommitted, ""
	case found == otherAnswer:
		return DidNothing, ReplyStored, ""
	case found == written && ending == Answered:
		return Answered, ReplyOwn, ""
	case ending == InDoubt:
		return InDoubt, ReplyOwn, ""
	case completed && (ending != DidNothing || found != written):
		return Broke, ReplyOwn, ""
	case found == written:
		return DidNothing, ReplyOwn, ""
	case found == otherRunning:
		return DidNothing, ReplyRefusal, InProgress
	case found == otherUnknown:
		return DidNothing, ReplyRefusal, OutcomeUnknown
	default:
		return DidNothing, ReplyRefusal, StoreUnavailable
	}
}

// maxResumeDelay is the longest wait between two tries at resuming a call.
const maxResumeDelay = 5 * time.Minute

// resumeDelay is how long a call must have been unknown before its next try. That is a lease,
// and after each try a random time more, from a range that doubles. jitter is from 0 to 1.
// Since tries are spread over the whole range, some call of a backlog is always about to find
// that its dependency has returned.
func resumeDelay(lease time.Duration, resumes int, jitter float64) time.Duration {
	longest := min(float64(lease)*math.Exp2(float64(resumes)), float64(max(maxResumeDelay, lease)))
	return lease + time.Duration((longest-float64(lease))*jitter)
}
