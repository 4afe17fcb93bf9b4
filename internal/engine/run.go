package engine

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/idempotency/idempotency/store"
)

// maxFailure bounds the error that a claim keeps, since listing reads all claims.
const maxFailure = 32 << 10

const whyTakenOver = "the earlier attempt's outcome is unknown, and the policy runs it again"

var errEarlierStepUnsaved = errors.New("the store has not taken the answer of an earlier step")

// run runs the handler under the call's claim, and saves how it ended.
func (c *call) run() Result {
	if c.resuming != nil {
		c.events.send(Event{Decision: Resumed, Why: "the call has no answer, and no caller has come back for it"})
	} else if c.lease.claim.number > 1 {
		c.events.send(Event{Decision: TakenOver, Why: whyTakenOver})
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
		c.engine.resumer.remember(l)
	}()
	if !c.awaitEarlierSteps() {
		concluded = true
		a.end()
		if !l.unclaimed {
			c.lease = l
			c.releaseUnused(errEarlierStepUnsaved)
		}
		return refused(StoreUnavailable, errEarlierStepUnsaved)
	}
	ret, answer := c.Work.Run(a)
	cancelled := a.end()
	ret = applyDownstreamDoubt(ret, a.downstream.Load().doubt())
	if c.steps == nil && ret == Response {
		c.engine.stepPredictor.learn(c.Method, a.steps.Load().paths())
	}
	stepCommits := a.stepCommits()
	ending := endingFor(ret, runFacts{
		cancelled: cancelled, completed: l.hasCompleted() || len(stepCommits) > 0,
		// A release would give the handler's downstream calls new keys.
		repeatable: c.Policy.Recovery == Rerun && a.downstream.Load() == nil,
		// A step is listed with its call, and a key that was not free is listed already. But
		// to put that back as it was would lose the error that is being undone.
		hasSteps: l.claim.undoing != nil || c.steps == nil && !l.takeover && a.hasSteps(ret),
	})
	if ret == NeedsOperator && l.claim.request != nil {
		l.claim.blocked = "!" + a.stepsOfCall().blockingStep()
	}

	var res Result
	if l.unclaimed {
		res = c.concludeUnclaimed(l, ret, ending, answer)
	} else {
		res = c.conclude(a, ending, answer)
		res.NeedsOperator = res.Cause != "" && ending != Unfinished && (lastAttempt || ret == NeedsOperator)
	}
	if ret == Response {
		res.openCommits = append(res.openCommits, stepCommits...)
	}
	concluded = true
	return res
}

// conclude saves how the handler ended, and asks the rules what its caller gets.
func (c *call) conclude(a *Attempt, ending Ending, answer Answer) Result {
	e, l, w := c.engine, a.lease, c.finalWrite(a, ending, answer)
	wait := ending != Answered || !replyFirst(replyConditions{
		takeover: c.Policy.Recovery != Refuse, noWaiting: c.Policy.Wait == 0,
		mustWait: e.saveFirst || c.WaitForSave || l.replicated, leaseDoubt: l.inDoubt(),
	})
	w.steps = a.steps.Load()
	w.busy = !wait && w.steps == nil && e.flights.count() > 1
	waited := e.saver.save(w, wait)
	c.steps.addSave(w)
	if !waited {
		return Result{Reply: ReplyOwn, Ending: ending, record: w.next.Data}
	}
	if c.WaitForSave {
		c.awaitSaves(append(a.steps.Load().openSaves(), w))
	}

	found, err := w.found, w.err
	outcome := l.outcome(w.next, found, err)
	if ending == Completed && !w.afterCommit { // The steps' transactions have committed.
		ending = Answered
	}
	// Only a lock shows that a transaction is still open. Whatever else has failed this write
	// may have failed the commit too.
	if ending == Completed && outcome == unsaved && errors.Is(err, store.ErrBusy) {
		if w.stepCommits != nil {
			return Result{Reply: ReplyOwn, Ending: Completed}
		}
		if res, ok := c.agreedCommit(l); ok {
			res.openCommits = []*save{w}
			return res
		}
	}
	if err != nil && (l.hasCompleted() || ending == Completed) {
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
	res := c.resultAfterRun(ending, reply, reason, w.next, found)
	if ending == Completed && outcome == written {
		res.Err, res.Cause = ErrRolledBack, CauseRolledBack
	}
	return res
}

// finalWrite returns the save that an ending calls for.
func (c *call) finalWrite(a *Attempt, ending Ending, answer Answer) *save {
	l := a.lease
	switch ending {
	case Answered:
		return &save{lease: l, answer: answer}
	case Completed:
		w := &save{lease: l, next: l.unknown(CauseRolledBack, nil), afterCommit: true}
		if !l.hasCompleted() { // Not nil, even if they have all just been confirmed.
			w.stepCommits, w.onCommit = append([]*save{}, a.stepCommits()...), l.answered(c.engine.saver.seal(l, answer))
		}
		return w
	case DidNothing:
		return &save{lease: l, next: l.restored()}
	case Unfinished:
		return &save{lease: l, next: l.unfinished(a.steps.Load().index.beganAt())}
	}
	var failure []byte
	if answer.Size() <= maxFailure {
		failure, _ = sealAnswer(c.engine.keys, l.id, Sum{}, answer) // the key is unknown without it too
	}
	return &save{lease: l, next: l.unknown(causes[ending], failure)}
}

// awaitSaves waits for no longer than a lease, after which the key is unknown to others anyway.
func (c *call) awaitSaves(saves []*save) {
	ctx, cancel := context.WithTimeout(c.ctx, c.Policy.Lease)
	defer cancel()
	for _, w := range saves {
		w.await(ctx)
	}
}

// awaitEarlierSteps reports whether the store has the answers of the steps before this one.
// Without them, a crash would leave those in doubt, and a rerun could take another branch.
// A large answer gets only its first try, since the store may never take it.
func (c *call) awaitEarlierSteps() bool {
	saves := c.steps.openSaves()
	for _, w := range saves {
		<-w.tried
	}
	needless := func(w *save) bool { return w.isOver() || w.next.State != store.Done || w.isLarge() }
	saves = slices.DeleteFunc(saves, needless)
	if len(saves) > 0 {
		c.awaitSaves(saves)
	}
	return len(slices.DeleteFunc(saves, needless)) == 0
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
