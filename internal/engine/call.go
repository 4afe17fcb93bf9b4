package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/idempotency/idempotency/internal/wait"
	"github.com/idempotency/idempotency/store"
)

// call is one request's way through the engine. Only its own goroutine uses it.
type call struct {
	*Request
	engine   *Engine
	ctx      context.Context // the caller's
	storeCtx context.Context // the same, listening to the store
	id       store.ID
	events   reporter
	flight   flight
	waiter   waiter
	seen     look
	// lease is set from just before a claim is sent until the saver has it.
	lease *lease

	// These are nil unless the call is a step.
	steps   *steps
	history func() history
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
	err     error // the key may not be run
}

// spareCalls keeps calls off both the heap and the stack.
var spareCalls = sync.Pool{New: func() any { return new(call) }}

func newCall(ctx context.Context, e *Engine, req *Request, id store.ID) *call {
	c := spareCalls.Get().(*call)
	c.Request, c.engine, c.ctx, c.storeCtx, c.id = req, e, ctx, ctx, id
	c.events = reporter{ctx, e.report, req.Identity, req.Arrived}
	c.waiter = waiter{all: &e.waiters, events: &c.events, from: req.Arrived, limit: req.Policy.Wait}
	return c
}

// end is the last use of c. Only followers may have kept a pointer into it.
func (c *call) end() {
	if c.waiter.end(); c.flight.result == nil {
		*c = call{}
		spareCalls.Put(c)
	}
}

// loop looks, asks the rules and acts, until the call has its result.
func (c *call) loop() Result {
	// A key counts as free until the store says otherwise, so the first claim is
	// also the first look. A retry that outruns a save must not find it unknown.
	c.read(c.engine.saver.pendingAnswer(c.id), nil)
	for seen := &c.seen; ; {
		switch next, reason := decide(seen.state, c.Policy.Recovery, c.Policy.mayFollow(seen.claim.number), seen.finding); next {
		case acquire:
			c.acquire()
		case await:
			if !c.pause() {
				return refused(InProgress, nil)
			}
			c.lookAgain()
		case ask:
			c.ask()
		case adopt:
			c.adopt()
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
		if c.follow(leader, &res) {
			return res
		}
	}
	var shared *Result
	defer func() { fs.end(key, &c.flight, shared) }()
	if !c.engine.admission.enter() {
		return refused(StoreUnavailable, errClosed)
	}
	res = c.lead()
	// What comes of this caller's own hurry, or its own run, is not its followers' lot.
	hurried := res.Reason == InProgress || res.Reason == StoreUnavailable && wait.Err(c.ctx) != nil
	if res.record != nil || !hurried && res.Ending == NotRun {
		shared = &res
	}
	return res
}

// follow waits for a duplicate, and reports whether that has given res.
func (c *call) follow(leader *flight, res *Result) bool {
	var ended bool
	switch *res, ended = c.engine.flights.follow(c.ctx, leader, &c.waiter, c.engine.store.limit); {
	case !ended, res.Reason != "":
	case res.record != nil:
		*res = c.replay(res.record)
	default:
		return false
	}
	return true
}

// lead runs the loop for a call that admission has counted.
func (c *call) lead() Result {
	defer c.engine.admission.leave()
	defer func() {
		if c.lease != nil && !c.lease.unclaimed { // a panic or a Goexit came before the handler
			c.giveBack()
		}
	}()
	res := c.loop()
	if errors.Is(res.Err, context.Canceled) && wait.Err(c.ctx) != nil {
		res.Err = nil // a caller that hangs up is nobody's failure
	}
	return res
}

// read takes in what the outcome of a store call means for this request.
func (c *call) read(rec store.Record, err error) {
	c.events.sendNotices(rec.Notices)
	if c.seen.read(c.engine.keys, c.id, rec, err); !c.Work.Matches(c.seen.sum) {
		c.seen = look{state: reused}
	}
}

// lookAgain reads the key, and keeps a finding if nothing has changed.
func (c *call) lookAgain() {
	state, version, finding := c.seen.state, c.seen.record.Version, c.seen.finding
	if c.read(c.engine.store.get(c.storeCtx, c.id)); c.seen.state == state && c.seen.record.Version == version {
		c.seen.finding = finding
	}
}

func (c *call) replay(record []byte) Result {
	c.read(store.Record{State: store.Done, Data: record}, nil)
	_, reason := decide(c.seen.state, c.Policy.Recovery, false, notAsked)
	return c.result(reason)
}

// result is the stored answer, or if there is a reason, a refusal.
func (c *call) result(reason Reason) Result {
	seen := &c.seen
	if reason == "" {
		return Result{Tell: TellStored, Answer: seen.answer, record: seen.record.Data}
	}
	res := refused(reason, seen.err)
	if reason == OutcomeUnknown {
		// A reconciler that failed may yet tell.
		res.Cause, res.NeedsOperator = cmp.Or(seen.claim.cause, CauseForgotten), seen.finding != CannotTell || seen.err == nil
		if res.Cause == CauseError && c.Policy.Recovery != Reconcile {
			res.Answer = seen.failure(c.engine.keys, c.id)
		}
	}
	return res
}

// pause sleeps until the next look, and reports false if the wait is over.
func (c *call) pause() bool {
	c.engine.flights.markRunning(&c.flight)
	return c.waiter.pause(c.ctx)
}

// acquire tries to put a claim of this call's in place of the record that it saw.
func (c *call) acquire() {
	if err := c.room(); err != nil {
		// No claim may be made, but the key may have moved on and need none.
		before, now := c.seen.record.Version, &c.seen.record
		if c.lookAgain(); c.seen.state == free || now.State == store.Held && now.Version == before {
			c.read(store.Record{}, err)
		}
		return
	}
	if c.Policy.SingleTransaction && c.seen.state == free && c.skipClaim() {
		return
	}

	ctx, cancel := c.waiter.firstLook(c.storeCtx)
	defer cancel()
	c.lease = c.newLease()
	var found store.Record
	mayHold, err := c.lease.acquire(ctx, &found)
	if mayHold {
		c.events.sendNotices(found.Notices)
		c.confirm(err)
		return
	}
	c.lease.discard()
	c.lease = nil
	c.read(found, err)
}

// confirm decides whether a claim that was sent, and ended with err, lets the handler run.
func (c *call) confirm(err error) {
	l, h := c.lease, c.past()
	if err = cmp.Or(err, h.err, c.ctx.Err()); err != nil {
		c.giveBack()
		if c.seen = (look{state: unreachable, err: err}); errors.Is(err, errStepsExpired) {
			c.seen.state = expired
		}
		return
	}
	if l.expires = h.expires; c.seen.state == free && !h.firstSent.IsZero() {
		since := c.seen.freeSince(h.firstSent)
		if forgettable(since, l.vouchedSince, c.Policy.TTL) || since.Before(h.vouchedSince) {
			c.lease = nil
			c.read(c.engine.saver.save(c.storeCtx, &c.events, l, l.forgotten(since)))
			return
		}
	}
	c.seen.state = owned
}

func (c *call) newLease() *lease {
	seen := &c.seen
	own := claim{
		Identity: c.Identity, sum: c.Sum, number: seen.claim.number + 1, started: time.Now(),
		lease: c.Policy.Lease, ttl: c.Policy.TTL, host: c.engine.host,
	}
	if seen.state != free {
		own.sum = seen.sum // which its steps have, and another build may spell otherwise
	}
	return newLease(c.engine.store, c.engine.admission, c.id, c.Policy, seen, &own, seen.freeSince(cmp.Or(c.FirstSent, own.started)))
}

func (c *call) past() history {
	if c.history != nil {
		return c.history()
	}
	return history{firstSent: c.FirstSent, first: c.First}
}

// room returns why the call may not claim its key, or nil. A step belongs to a
// call that has been let in.
func (c *call) room() error {
	if err := c.engine.admission.room(c.Identity, c.Policy); err != nil && c.steps == nil {
		return err
	}
	return c.engine.saver.room(c.Scope)
}

// giveBack undoes a claim whose handler has not run. The claim may have been
// written, or may yet be.
func (c *call) giveBack() {
	l, next := c.lease, c.lease.undone()
	if c.lease = nil; next.State == store.Released {
		next.Data = []byte(unchecked)
	}
	c.engine.saver.saveLater(&c.events, l, next)
}

// ask asks the reconciler about an unknown attempt. It writes nothing.
func (c *call) ask() {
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
	if err == nil && v.Finding == FoundAnswer {
		seen.found, err = sealAnswer(c.engine.keys, c.id, seen.claim.sum, v.Answer)
	}
	seen.finding, seen.code = max(v.Finding, CannotTell), v.Code
	if err != nil {
		seen.finding, seen.err = CannotTell, fmt.Errorf("the reconciler failed: %w", err)
	}
}

// adopt saves a reconciler's answer in place of the very claim that it asked about.
func (c *call) adopt() {
	seen := &c.seen
	next := store.Record{State: store.Done, TTL: answerTTL(c.Policy, c.past().expires), Data: seen.found}
	rec, err := c.engine.store.put(c.storeCtx, c.id, seen.record.Version, next)
	if err == nil && rec.Is(next) {
		c.events.send(Event{Decision: Settled, Code: seen.code, Why: "the reconciler found the answer", Size: len(next.Data)})
	}
	c.read(rec, err)
}
