package engine

import (
	"context"
	"time"

	"github.com/idempotency/idempotency/store"
)

// maxFailure bounds the error that a claim keeps, since listing reads all claims.
const maxFailure = 32 << 10

// run runs the handler under the call's claim, and saves how it ended.
func (c *call) run() Result {
	if c.seen.record.State == store.Held {
		c.events.send(Event{Decision: TakenOver, Why: "the earlier attempt's outcome is unknown, and the policy runs it again"})
	}
	c.waiter.end()
	c.engine.flights.markRunning(&c.flight)

	l := c.lease
	c.lease = nil
	a := c.newAttempt(l)
	lastAttempt := c.Policy.Recovery == Refuse || c.Policy.Recovery == Rerun && !c.Policy.mayRerun(a.Number)
	concluded := false
	defer func() {
		if !concluded && !l.saveBegun() {
			c.concludePanic(a, lastAttempt)
		}
	}()
	c.steps.awaitSaves()
	ret, answer := c.Work.Run(a)
	cancelled := a.end()
	ret = applyDownstreamDoubt(ret, a.downstream.Load().doubt())
	if s := a.steps.Load(); s != nil && c.steps == nil && ret == Response {
		c.engine.stepPredictor.learn(c.Method, s.paths())
	}
	// A release would give the handler's downstream calls new keys.
	repeatable := c.Policy.Recovery == Rerun && a.downstream.Load() == nil
	ending := endingFor(ret, cancelled, repeatable)

	var res Result
	if l.unclaimed {
		res = c.concludeUnclaimed(l, ret, ending, answer)
	} else {
		res = c.conclude(l, ending, answer)
		res.NeedsOperator = res.Cause != "" && (lastAttempt || ret == NeedsOperator)
	}
	concluded = true
	return res
}

// conclude saves how the handler ended, and asks the rules what its caller gets.
func (c *call) conclude(l *lease, ending Ending, answer Answer) Result {
	e, w := c.engine, c.finalWrite(l, ending, answer)
	commit, committed := c.agreedCommit(l, ending)
	if committed {
		w.answer, w.next = nil, l.answered(commit.record)
	}
	wait := ending != Answered || !replyFirst(replyConditions{
		takeover: c.Policy.Recovery != Refuse, committed: committed, noWaiting: c.Policy.Wait == 0,
		mustWait: e.saveFirst || l.replicated, leaseDoubt: l.inDoubt(),
	})
	waited := e.saver.save(w, wait)
	if !waited {
		c.steps.addSave(w)
		if committed {
			return commit
		}
		return Result{Reply: ReplyOwn, Ending: ending, record: w.next.Data}
	}

	found, err := w.found, w.err
	outcome := l.outcome(w.next, found, err)
	if last := l.lastCommit(); err != nil && last != nil && !c.agrees(last) {
		outcome = unsure
	}
	reply, reason := replyFor(ending, outcome)
	c.waiter.exclude(time.Since(l.claim.started))
	// The attempt that has taken the key over may yet give it back.
	for reason == InProgress && c.pause() {
		found, err = e.saver.try(context.WithoutCancel(c.ctx), &save{lease: l, next: w.next})
		outcome = l.outcome(w.next, found, err)
		if err != nil {
			outcome = otherUnknown
		}
		reply, reason = replyFor(ending, outcome)
	}
	if ending == Answered && (outcome == otherAnswer || outcome == otherRunning || outcome == otherUnknown) {
		c.events.send(Event{Decision: SaveFailed, Why: whyDisplaced, Err: err})
	}
	return c.resultAfterRun(ending, reply, reason, w.next, found)
}

// finalWrite returns the save that an ending calls for.
func (c *call) finalWrite(l *lease, ending Ending, answer Answer) *save {
	switch ending {
	case Answered:
		return &save{lease: l, answer: answer}
	case DidNothing:
		return &save{lease: l, next: l.restored()}
	}
	var failure []byte
	if answer.Size() <= maxFailure {
		failure, _ = sealAnswer(c.engine.keys, l.id, Sum{}, answer) // the key is unknown without it too
	}
	return &save{lease: l, next: l.unknown(causes[ending], failure)}
}

// concludePanic runs while a panic or a Goexit is on its way out of the handler.
func (c *call) concludePanic(a *Attempt, lastAttempt bool) {
	a.end()
	l := a.lease
	if !l.unclaimed {
		c.engine.saver.save(&save{lease: l, next: l.unknown(CausePanic, nil)}, true)
	}
	c.events.send(Event{Decision: LeftUnknown, Cause: CausePanic, NeedsOperator: lastAttempt && !l.unclaimed,
		Panicked: true, Why: "the handler panicked"})
}

// agreedCommit returns the answer that the handler's transaction took, if the handler
// then returned the same.
func (c *call) agreedCommit(l *lease, ending Ending) (Result, bool) {
	taken := l.takenCommit()
	if taken == nil || ending != Answered {
		return Result{}, false
	}
	res := c.replay(taken)
	res.Reply, res.Ending = ReplyCommitted, Answered
	return res, res.Answer != nil && c.Work.Agrees(res.Answer)
}

func (c *call) agrees(commit []byte) bool {
	answer := c.replay(commit).Answer
	return answer != nil && c.Work.Agrees(answer)
}

// resultAfterRun builds the reply that the rules have chosen. The final write was of
// next, and left found in the store.
func (c *call) resultAfterRun(ending Ending, reply Reply, reason Reason, next, found store.Record) (res Result) {
	switch reply {
	case ReplyRefusal:
		res = refused(reason, nil)
	case ReplyOwn:
		res = Result{Reply: ReplyOwn, Cause: causes[ending]}
		if next.State == store.Done {
			res.record = next.Data
		}
	case ReplyStored:
		res = c.replay(found.Data)
	case ReplyCommitted:
		res = c.replay(found.Data)
		res.Reply = ReplyCommitted
	}
	res.Ending = ending
	return res
}
