package engine

import (
	"time"

	"github.com/idempotency/idempotency/store"
)

// run runs the handler under the call's claim, and saves how it ended.
func (c *call) run() Result {
	e := c.engine
	if c.seen.record.State == store.Held {
		c.events.send(Event{Decision: TakenOver, Why: "the earlier attempt's outcome is unknown, and the policy runs it again"})
	}
	c.waiter.end()
	e.flights.markRunning(&c.flight)

	l, a := c.lease, c.newAttempt()
	c.lease = nil
	lastTry := c.Policy.Recovery == Refuse || c.Policy.Recovery == Rerun && !c.Policy.mayFollow(a.Number)
	defer func() {
		if !l.ending() { // a panic or a Goexit
			if a.end(); !l.unclaimed {
				_, _ = e.saver.save(c.storeCtx, &c.events, l, l.abandoned(CausePanic, nil))
			}
			c.events.send(Event{Decision: LeftUnknown, Cause: CausePanic, NeedsOperator: lastTry && !l.unclaimed,
				Panicked: true, Why: "the handler panicked"})
		}
	}()
	c.steps.awaitSaves()
	ret, answer := c.Work.Run(a)
	ret = weigh(ret, a.downstream.Load().doubt())
	if s := a.steps.Load(); s != nil && c.steps == nil && ret == Response {
		e.usualSteps.note(c.Method, s)
	}

	// A release would give the handler's downstream calls new keys.
	ending := judge(ret, a.end(), c.Policy.Recovery == Rerun && a.downstream.Load() == nil)
	if l.unclaimed {
		return c.concludeUnclaimed(l, ret, ending, answer)
	}
	res := c.conclude(l, ending, answer)
	if res.Ending = ending; res.Tell == TellOwn && ending.Unknown() {
		res.Cause, res.NeedsOperator = causes[ending], lastTry || ret == Stuck
	}
	return res
}

func (c *call) newAttempt() *Attempt {
	a := &Attempt{Claim: c.lease.claim.public(c.id), Work: c.Work, lease: c.lease, engine: c.engine, events: c.events, caller: c.ctx}
	a.steps.Store(c.steps)
	a.start()
	return a
}

// conclude makes the final write, and asks the rules what the caller gets.
func (c *call) conclude(l *lease, ending Ending, answer Answer) Result {
	e := c.engine
	if res, ok := c.replyWhileSaving(l, ending, answer); ok {
		return res
	}
	next, rec, err := e.saver.saveEnding(c.storeCtx, &c.events, l, ending, answer)
	found := l.outcome(next, rec, err)
	if last := l.lastCommit(false); err != nil && last != nil {
		if commit := c.replay(last); commit.Answer == nil || !c.Work.Agrees(commit.Answer) {
			found = unsure
		}
	}
	told, reason := tell(ending, found)
	for c.waiter.exclude(time.Since(l.claim.started)); reason == InProgress && c.pause(); told, reason = tell(ending, found) {
		rec, err = e.saver.try(c.storeCtx, l, next)
		if found = l.outcome(next, rec, err); err != nil {
			found = otherUnknown
		}
	}
	if ending == Answered && (found == otherAnswer || found == otherRunning || found == otherUnknown) {
		c.events.send(Event{Decision: SaveFailed, Why: whyDisplaced, Err: err})
	}
	return c.told(told, reason, next, rec, nil)
}

// replyWhileSaving returns the result at once, if the rules allow that.
func (c *call) replyWhileSaving(l *lease, ending Ending, answer Answer) (Result, bool) {
	e := c.engine
	if ending != Answered {
		return Result{}, false
	}
	res, committed := c.agreedCommit(l, ending)
	if !replyFirst(standing{
		takeover: c.Policy.Recovery != Refuse, committed: committed, impatient: c.Policy.Wait == 0,
		mustWait: e.saveFirst || l.replicated, leaseDoubt: l.inDoubt(), crowded: e.behind.crowded(answer.Size()),
	}) {
		return Result{}, false
	}
	// An answer that has been sent must not have to queue for its save.
	leave, entered := e.saver.gate.tryEnter(c.Scope, answer.Size())
	if !entered {
		return Result{}, false
	}
	defer func() {
		if !l.ending() { // its encoding panicked
			leave()
		}
	}()
	if !committed {
		res = Result{Tell: TellOwn, record: e.saver.seal(&c.events, l, answer)}
	}
	e.behind.save(lateSave{c.storeCtx, c.events, l, res.record, leave, c.steps.saving()}, committed)
	return res, true
}

// agreedCommit returns the answer that the handler's transaction took, if the
// handler then returned the same, which is its word that it has committed.
func (c *call) agreedCommit(l *lease, ending Ending) (Result, bool) {
	last := l.lastCommit(true)
	if last == nil || ending != Answered {
		return Result{}, false
	}
	res := c.replay(last)
	res.Tell, res.Ending = TellCommitted, Answered
	return res, res.Answer != nil && c.Work.Agrees(res.Answer)
}

// told is the result for what the rules have said, after a write of next found rec.
func (c *call) told(told Tell, reason Reason, next, rec store.Record, cause error) Result {
	switch {
	case told == TellReason:
		return refused(reason, cause)
	case told == TellOwn && next.State == store.Done && cause == nil:
		return Result{Tell: TellOwn, record: next.Data}
	case told == TellOwn:
		return Result{Tell: TellOwn}
	}
	res := c.replay(rec.Data)
	if told == TellCommitted {
		res.Tell = TellCommitted
	}
	return res
}
