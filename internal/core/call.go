package core

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/fingerprint"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/wire"
)

// call is a keyed call, an operation or a step, as the engine's [engine.Work].
type call struct {
	engine.Request
	guard     *Guard
	policy    *policy.Policy
	transport Transport
	ctx       context.Context // the caller's
	sum       fingerprint.Sum

	// own is what the handler has produced, once it has run.
	own Answer
	// overruled says that own has a step's error in place of what the handler returned.
	overruled bool
	// stops is what keeps the handler's run from going on.
	stops stops
	undos undos
	// runningSteps counts its own steps whose functions are running.
	runningSteps atomic.Int32
	// resumed says that the call, or the step's call, has no caller. isUndo says that it is an undo.
	resumed, isUndo bool
}

func (g *Guard) newCall(ctx context.Context, in Call) *call {
	c := &call{guard: g, policy: in.Policy, transport: in.Transport, ctx: ctx}
	c.Request = engine.Request{Policy: &in.Policy.Policy, Work: c, Arrived: time.Now(), ResultType: in.ResultType}
	c.Method = in.recordName()
	return c
}

func (in Call) recordName() string { return cmp.Or(in.Policy.RecordName(), in.Method) }

// run takes a call whose identity is known through the engine. The handler's context
// comes from ctx.
func (c *call) run(ctx context.Context) Reply {
	sum, err := c.transport.Fingerprint()
	if err != nil {
		return c.refuse(&refusal{status: wire.StatusOf(err)})
	}
	c.sum, c.Sum = sum, engine.Sum{sum.Sorted, sum.GoOrder}
	if bad := c.keepRequest(ctx); bad != nil {
		return c.refuse(bad)
	}
	c.Arrived = time.Now() // a slow upload is not time spent waiting
	return c.reply(c.guard.Engine.Do(ctx, &c.Request))
}

// adoptSum gives a step or a resumed call the fingerprint that is in its call's record.
func (c *call) adoptSum(stored engine.Sum) {
	c.Sum, c.sum = stored, fingerprint.Sum{Sorted: stored[0], GoOrder: stored[1]}
}

// Matches implements [engine.Work].
func (c *call) Matches(stored engine.Sum) bool {
	return c.sum.Matches(fingerprint.Sum{Sorted: stored[0], GoOrder: stored[1]})
}

// Run implements [engine.Work].
func (c *call) Run(a *engine.Attempt) (engine.Return, engine.Answer) {
	answer, err := c.transport.Run(a)
	c.undos.awaitAll(a, a.UndoCount())
	c.undos.awaitSteps(err)
	if err == nil && c.stops.overruling() == nil && a.UndoCount() == 0 {
		_ = c.checkSuccess(a) // whose error classify finds in c.stops
	}
	ret, st := c.classify(err, a.Number > 1)
	answer.Status = st
	if c.Step == "" {
		ret, answer = c.undo(a, ret, answer)
	}
	if ret == engine.Overruled {
		c.overruled, answer.Header, answer.Trailer = true, nil, nil
	}
	// Only a stream keeps its body beside an error, and only if that error is its answer.
	switch {
	case answer.Status != nil && ret != engine.DefiniteError:
		answer.Body = Body{}
	case answer.Status != nil && !answer.Stream:
		answer.Body = Body{Unstorable: answer.Unstorable}
	}
	c.own = answer
	return ret, c.encoder(answer)
}

// Agrees implements [engine.Work].
func (c *call) Agrees(committed []byte) bool {
	stored, err := DecodeAnswer(committed)
	switch own := c.own; {
	case err != nil || own.Status != nil:
		return false
	case own.Message == nil:
		return own.Unstorable == nil && own.Type == stored.Type && bytes.Equal(own.Bytes, stored.Bytes)
	default:
		m := own.Message.ProtoReflect().New().Interface()
		return Unmarshal(stored.Bytes, m) == nil && proto.Equal(m, own.Message)
	}
}

// MayContinue implements [engine.Work].
func (c *call) MayContinue() error { return c.stops.check("") }

// Reconcile implements [engine.Work].
func (c *call) Reconcile(a *engine.Attempt) (engine.Verdict, error) {
	var v policy.Verdict
	var reconcilerErr error
	err := c.transport.Request(a, func(ctx context.Context, req any) { v, reconcilerErr = c.policy.Reconciler.Call(ctx, req) })
	if err := cmp.Or(err, reconcilerErr); err != nil {
		return engine.Verdict{}, err
	}
	if c.isUndo && v.Status != nil { // An undo that has failed is tried again.
		v = policy.Verdict{Finding: engine.FoundNothing}
	}
	return c.guard.Verdict(v, c.policy, c.Step != "" || c.ResultType != "", c.transport.Encode)
}

// Verdict gives the engine what a reconciler or an operator has found out. It fails if v
// is malformed, or if encode refuses its result. function says that it is about Do or Step.
func (g *Guard) Verdict(v policy.Verdict, p *policy.Policy, function bool, encode func(any) (Answer, error)) (_ engine.Verdict, err error) {
	if v.Finding != engine.FoundAnswer {
		return engine.Verdict{Finding: v.Finding}, v.Err
	}
	answer := Answer{Status: v.Status}
	if v.Status == nil {
		answer, err = encode(v.Response)
	} else if function {
		answer.Trailer = metadata.Pairs(errorIDsTrailer, hashError("", v.Status.Message()))
	}
	return engine.Verdict{Finding: v.Finding, Answer: newEncoder(answer, p.MaxAnswer, g.Encrypted), Code: uint32(v.Status.Code())}, err
}

func (c *call) encoder(a Answer) *encoder {
	return newEncoder(a, c.policy.MaxAnswer, c.guard.Encrypted)
}

// reply turns the engine's result into what the caller gets, and reports how the call ended.
func (c *call) reply(res engine.Result) Reply {
	switch {
	case res.Reply == engine.ReplyOwn:
		return c.replyOwn(res)
	case res.Reason == engine.OutcomeUnknown:
		return c.refuseUnknown(res)
	case res.Answer != nil:
		return c.replyStored(res)
	case res.Reply == engine.ReplyCommitted && c.own.Status == nil: // but too large to keep
		return c.replyOwn(res)
	default:
		return c.refuse(refusalFor(res.Reason, res.Err))
	}
}

// endings has the event for each way in which a handler can end.
var endings = [...]engine.Event{
	engine.Answered:   {Decision: engine.Executed, Why: "what the handler returned is the answer"},
	engine.DidNothing: {Decision: engine.Released, Why: "the handler returned NotExecuted or a retryable code"},
	engine.Completed:  {Decision: engine.Executed, Why: "the handler committed its answer"},
	engine.Unfinished: {Decision: engine.LeftUnknown, Cause: engine.CauseUnfinished, Why: "the handler has finished steps but no answer; a retry goes on from there"},
	engine.Broke:      {Decision: engine.LeftUnknown, Why: "the handler's code does not say whether it took effect"},
	engine.InDoubt:    {Decision: engine.LeftUnknown, Why: "the handler returned OutcomeUnknown, or passed up a downstream doubt"},
	engine.Cancelled:  {Decision: engine.LeftUnknown, Why: "the handler failed after it was cancelled"},
}

// endingEvent is the event for a call whose own handler has given its result.
func endingEvent(res engine.Result) engine.Event {
	e := endings[res.Ending]
	if res.Ending.Unknown() {
		e.Reason, e.Cause, e.NeedsOperator = engine.OutcomeUnknown, res.Cause, res.NeedsOperator
	}
	return e
}

// replyOwn gives the caller what its own handler returned. An error goes as a status, not
// as the handler's error value. Otherwise an outer interceptor that acted on that value
// would make the first answer differ from its replays.
func (c *call) replyOwn(res engine.Result) Reply {
	r, e := Reply{Answer: c.own, Own: !c.overruled, Final: res.Ending == engine.Answered || res.Ending == engine.Completed, errorIDs: c.own.Trailer[errorIDsTrailer]}, endingEvent(res)
	if res.Ending.Unknown() {
		r.setUnknown(res.Cause, c.own)
	}
	e.Size = res.Size()
	return c.end(r, e)
}

const whyReplayed = "the key already has an answer"

// replyStored gives the caller an answer from a record.
func (c *call) replyStored(res engine.Result) Reply {
	a, err := DecodeAnswer(res.Answer)
	errorIDs := a.Trailer[errorIDsTrailer]
	delete(a.Trailer, errorIDsTrailer)
	if wire.ReasonOf(a.Status) == engine.KeyCancelled { // No handler's error is stored with a reason.
		return c.refuse(refusalFor(engine.KeyCancelled, nil))
	}
	if err == nil {
		err = c.transport.Decode(&a)
	}
	if wire.ReasonIn(err) != "" {
		return c.refuse(&refusal{status: wire.StatusOf(err)})
	}
	if err != nil {
		return c.refuse(refusalFor(engine.ResultLost, err))
	}
	if res.Reply == engine.ReplyCommitted {
		if !c.guard.Encrypted { // The record lacks the credentials, which the first caller still gets.
			a.Header, a.Trailer = withCredentialsOf(a.Header, c.own.Header), withCredentialsOf(a.Trailer, c.own.Trailer)
		}
		e := endings[engine.Completed]
		e.Size = res.Size()
		return c.end(Reply{Answer: a, Final: true}, e)
	}
	if c.policy.RejectDuplicates && a.Status == nil {
		r := refusalFor(engine.Duplicate, nil)
		if a.Message != nil {
			r.status = wire.WithDetail(r.status, protoadapt.MessageV1Of(a.Message))
		}
		return c.refuse(r)
	}
	return c.end(Reply{Answer: a, Replayed: true, Final: true, errorIDs: errorIDs}, engine.Event{Decision: engine.Replayed, Why: whyReplayed, Size: res.Size()})
}

// refuseUnknown gives the error that the key's handler broke with, if that was kept.
func (c *call) refuseUnknown(res engine.Result) Reply {
	r := refusalFor(res.Reason, res.Err)
	if errors.Is(res.Err, engine.ErrNoCommit) || errors.Is(res.Err, engine.ErrRolledBack) {
		r.status = unknownStatus(engine.CauseError, status.New(codes.Internal, "idempotency: "+res.Err.Error()))
	}
	if errors.Is(res.Err, engine.ErrStepsExpired) {
		r.status = wire.WithReason(status.New(codes.Unknown, res.Err.Error()), engine.OutcomeUnknown)
	}
	e := r.event()
	e.Cause, e.NeedsOperator = res.Cause, res.NeedsOperator
	reply := Reply{Answer: Answer{Status: r.status}}
	if a, err := DecodeAnswer(res.Answer); err == nil && a.Status != nil {
		reply.setUnknown(res.Cause, a)
	}
	return c.end(reply, e)
}

func (c *call) refuse(r *refusal) Reply {
	e := r.event()
	advice, known := wire.Refusals[e.Reason]
	return c.end(Reply{Answer: Answer{Status: r.status}, Final: known && advice.Retry == wire.Never, retryAfter: advice.Delay}, e)
}

// end reports the event that ends the call, and returns r.
func (c *call) end(r Reply, e engine.Event) Reply {
	e.Identity, e.Final, e.Code, e.Duration = c.Identity, c.Step == "", uint32(r.Status.Code()), time.Since(c.Arrived)
	c.guard.Report(c.ctx, e)
	return r
}
