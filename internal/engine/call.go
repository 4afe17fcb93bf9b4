package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/idempotency/idempotency/internal/wait"
	"github.com/idempotency/idempotency/store"
)

// call is one request's way through the engine. Only its own goroutine uses it.
type call struct {
	*Request
	engine *Engine
	ctx    context.Context // the caller's
	id     store.ID
	events *reporter
	store  storeClient
	flight flight
	waiter waiter
	seen   snapshot
	// lease is set from just before a claim is sent until the handler or the saver has it.
	lease *lease

	// The last stored fingerprint that the request was compared with. A comparison can be
	// slow, and each poll meets the same one.
	comparedWith Sum
	mismatch     bool

	// resuming is set if a server, and no caller, is running the call.
	resuming *Resumption

	// These are nil unless the call is a step.
	steps       *steps
	stepHistory func() history
	place       *member // of its claim, which may have none
}

// history is what is known of a key's past apart from its record.
type history struct {
	// firstSent is when an earlier attempt may have claimed it, or zero if none has.
	firstSent time.Time
	// first says that none seems to have.
	first bool
	// vouchedSince takes the place of the store's own, if it is later.
	vouchedSince time.Time
	// expires, if not zero, is when the key's answer must go.
	expires time.Time
	// unreadable says that the key stands in for a step whose result cannot be read. It never runs.
	unreadable bool
	err        error // why the key may not be run
}

func newCall(ctx context.Context, e *Engine, req *Request, id store.ID) *call {
	st := e.storeFor(ctx, req.Identity, req.Arrived)
	return &call{
		Request: req, engine: e, ctx: ctx, id: id, events: st.events, store: st,
		waiter: waiter{all: &e.waiters, events: st.events, from: req.Arrived, limit: req.Policy.Wait},
	}
}

// loop asks the rules what to do about the key as it was last seen, and does that,
// until the call has its result.
func (c *call) loop() Result {
	// A key counts as free until the store says otherwise, so the first claim is also the
	// first read. But a retry that arrives before its answer is saved gets that answer.
	c.observe(c.engine.saver.unsavedAnswer(c.id), nil)
	if c.resuming != nil {
		c.seen = c.resuming.seen
	}
	for seen := &c.seen; ; {
		if c.resuming != nil && seen.record.Version != c.resuming.seen.record.Version {
			return Result{} // Somebody else has dealt with it.
		}
		mayRerun := c.Policy.mayRerun(seen.claim.number) && !seen.claim.mayBeCancelled(c.Policy)
		switch next, reason := decide(seen.state, c.Policy.Recovery, mayRerun, seen.finding); next {
		case acquire:
			c.acquire()
		case await:
			if !c.pause() {
				return refused(InProgress, nil)
			}
			c.reread()
		case ask:
			c.askReconciler()
		case saveVerdict:
			c.saveVerdict()
		case run:
			return c.run()
		case replay, refuse:
			return c.result(reason)
		}
	}
}

// leadOrFollow runs the loop, unless a duplicate on this server is doing so and
// its result holds for this call too.
func (c *call) leadOrFollow() (res Result) {
	fs, key := &c.engine.flights, flightKey{c.id, c.Sum[0]}
	for leader := fs.join(key, &c.flight); leader != &c.flight; leader = fs.join(key, &c.flight) {
		res, ended := fs.follow(c.ctx, leader, &c.waiter, c.store.timeout)
		if !ended || res.Reason != "" {
			return res
		}
		if res.record != nil {
			return c.replay(res.record)
		}
		c.First = false // whatever the caller says
	}
	var shared *Result
	defer func() { fs.end(key, &c.flight, shared) }()
	if !c.engine.admission.enter() {
		return refused(StoreUnavailable, errClosed)
	}
	res = c.lead()
	// Do not share a result that came from this caller's deadline or its own failed run.
	outOfTime := res.Reason == InProgress || res.Reason == StoreUnavailable && wait.Err(c.ctx) != nil
	if res.record != nil && !res.unconfirmed || !outOfTime && res.Ending == NotRun {
		shared = &res
	}
	return res
}

// lead runs the loop for a call that admission has counted.
func (c *call) lead() Result {
	defer c.engine.admission.leave()
	defer func() {
		if c.lease != nil && !c.lease.unclaimed { // a panic or a Goexit came before the handler
			c.releaseUnused(errors.New("the call ended before its handler"))
		}
	}()
	res := c.loop()
	if errors.Is(res.Err, context.Canceled) && wait.Err(c.ctx) != nil {
		res.Err = nil // a caller that hangs up is not a failure to log
	}
	return res
}

// observe sets c.seen to what the result of a store call means for this request.
func (c *call) observe(rec store.Record, err error) {
	c.seen = newSnapshot(c.engine.keys, c.id, rec, err)
	if c.seen.sum == (Sum{}) {
		return
	}
	if c.seen.sum != c.comparedWith {
		c.comparedWith, c.mismatch = c.seen.sum, !c.Work.Matches(c.seen.sum)
	}
	if c.mismatch {
		c.seen = snapshot{state: reused}
	}
}

// reread reads the key again, and keeps a reconciler's finding if nothing has changed.
func (c *call) reread() {
	state, version, finding := c.seen.state, c.seen.record.Version, c.seen.finding
	c.observe(c.store.get(c.ctx, c.id))
	if c.seen.state == state && c.seen.record.Version == version {
		c.seen.finding = finding
	}
}

func (c *call) replay(record []byte) Result {
	c.observe(store.Record{State: store.Done, Data: record}, nil)
	_, reason := decide(c.seen.state, c.Policy.Recovery, false, notAsked)
	return c.result(reason)
}

// result is the stored answer, or if there is a reason, a refusal.
func (c *call) result(reason Reason) Result {
	seen := &c.seen
	if reason == "" {
		return Result{Reply: ReplyStored, Answer: seen.answer, record: seen.record.Data}
	}
	res := refused(reason, seen.err)
	if reason == OutcomeUnknown {
		// A reconciler that has failed may succeed on the next retry.
		reconcilerFailed := seen.finding == CannotTell && seen.err != nil
		res.Cause, res.NeedsOperator = cmp.Or(seen.claim.cause, CauseForgotten), !reconcilerFailed
		if res.Cause == CauseError && c.Policy.Recovery != Reconcile {
			res.Answer = seen.failure(c.engine.keys, c.id)
		}
	}
	return res
}

// pause sleeps until the next poll, and reports false if the wait is over.
func (c *call) pause() bool {
	c.engine.flights.markRunning(&c.flight)
	return c.waiter.pause(c.ctx)
}

// acquire tries to put a claim of this call's in place of the record that it saw.
func (c *call) acquire() {
	if err := c.checkCapacity(); err != nil {
		// No claim may be made, but the key may have changed and need none.
		before := c.seen.record.Version
		c.reread()
		if c.seen.state == free || c.seen.record.State == store.Held && c.seen.record.Version == before {
			c.observe(store.Record{}, err)
		}
		return
	}
	if c.Policy.SingleTransaction && c.seen.state == free && c.skipClaim() {
		return
	}

	ctx, cancel := c.waiter.limitFirstRead(c.ctx)
	defer cancel()
	c.lease = c.newLease()
	found, mayHold, err := c.lease.acquire(ctx, c.place)
	c.place.hold()
	if !mayHold {
		c.lease = nil
		c.observe(found, err)
		return
	}
	c.confirm(err)
}

// confirm decides whether a claim that was sent, and ended with err, lets the handler run.
func (c *call) confirm(err error) {
	l, h := c.lease, c.history()
	if err := cmp.Or(err, h.err, c.ctx.Err()); err != nil {
		c.releaseUnused(err)
		c.seen = cannotRun(err)
		return
	}
	l.expires = h.expires
	if next := c.inPlaceOfRun(h); next.State != store.Absent {
		c.lease = nil
		w := &save{lease: l, next: next}
		c.engine.saver.save(w, true)
		c.observe(w.found, w.err)
		return
	}
	c.seen.state = owned
}

// inPlaceOfRun returns the record for a key that was found free, if that does not show it
// to be new. Otherwise it returns the zero Record.
func (c *call) inPlaceOfRun(h history) store.Record {
	l, since := c.lease, c.seen.freeSince(h.firstSent)
	switch {
	case c.seen.state != free:
	case h.unreadable:
		return l.unknown(CauseUnreadable, nil)
	case h.firstSent.IsZero():
	case mayBeForgotten(since, l.vouchedSince, c.Policy.TTL) || since.Before(h.vouchedSince):
		return l.forgotten(since)
	}
	return store.Record{}
}

func (c *call) history() history {
	if c.stepHistory != nil {
		return c.stepHistory()
	}
	return history{firstSent: c.FirstSent, first: c.First}
}

// checkCapacity returns why the call may not claim its key, or nil. A step is not
// subject to admission, which has let its call in.
func (c *call) checkCapacity() error {
	if err := c.engine.admission.checkCapacity(c.Identity, c.Policy); err != nil && c.steps == nil {
		return err
	}
	return c.engine.saver.checkCapacity(c.Scope)
}

// releaseUnused undoes a claim whose handler is not going to run, because of cause. The
// claim may have been written, or may yet be.
func (c *call) releaseUnused(cause error) {
	l := c.lease
	c.lease, l.unused = nil, true
	c.engine.saver.save(&save{lease: l, next: l.restored(), err: cause}, false)
}

// askReconciler asks about an unknown attempt. It writes nothing.
func (c *call) askReconciler() {
	seen := &c.seen
	c.waiter.end()
	c.engine.flights.markRunning(&c.flight)
	ctx, cancel := context.WithCancel(c.ctx)
	defer cancel()
	returned := false
	defer func() {
		if !returned {
			c.events.send(Event{Decision: Refused, Cause: seen.claim.cause, Panicked: true, Why: "the reconciler panicked"})
		}
	}()
	v, err := c.Work.Reconcile(&Attempt{Context: ctx, Claim: seen.claim.public(c.id), Work: c.Work})
	returned = true
	if err == nil && v.Finding == FoundAnswer && c.steps == nil {
		v, err = c.checkNothingToUndo(v)
	}
	if err == nil && v.Finding == FoundAnswer {
		seen.found, err = sealAnswer(c.engine.keys, c.id, seen.claim.sum, v.Answer)
	}
	seen.finding, seen.code = max(v.Finding, CannotTell), v.Code
	if err != nil {
		seen.finding, seen.err = CannotTell, fmt.Errorf("the reconciler failed: %w", err)
	}
}

// saveVerdict saves the answer that the reconciler has found.
func (c *call) saveVerdict() {
	next := store.Record{State: store.Done, TTL: answerTTL(c.Policy, c.history().expires), Data: c.seen.found}
	rec, err := c.engine.saver.saveVerdict(c.ctx, c.store, c.id, &c.seen, next)
	if err == nil && rec.Is(next) {
		c.events.send(Event{Decision: Settled, Code: c.seen.code, Why: "the reconciler found the answer", Size: len(next.Data)})
	}
	c.observe(rec, err)
}
