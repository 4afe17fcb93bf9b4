package core

import (
	"context"
	"errors"
	"reflect"
	"runtime"
	"strings"

	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/fingerprint"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/wire"
)

// Function is the part of a [Transport] that a step has of its own.
type Function interface {
	Run(ctx context.Context) (Answer, error)
	Encode(result any) (Answer, error)
	Decode(*Answer) error
	// ResultType is as in [Call].
	ResultType() string
}

// step is the [Transport] of a step, which has its call's request.
type step struct {
	Function
	outer *call
	name  engine.StepName
	// cancelled is set if the handler had cancelled the step's context before the step began,
	// or the call is being undone. The step then gives an earlier run's result if there is one, and does not run.
	cancelled error
	// ruledOut says that the cancellation came from another step's answer, which every run meets.
	ruledOut bool
	// needed says that the handler's answer cannot stand without this step's. An earlier
	// attempt at the step is in doubt, or the step lacks one of its own that it needs.
	needed bool
}

func (s *step) Fingerprint() (fingerprint.Sum, error) { return s.outer.sum, nil }

func (s *step) Request(ctx context.Context, use func(context.Context, any)) error {
	return s.outer.transport.Request(ctx, use)
}

func (s *step) Run(ctx context.Context) (Answer, error) {
	a := engine.AttemptFrom(ctx)
	s.needed = a.Number > 1
	if s.ruledOut && !s.needed {
		// As this step's answer, so that no rerun takes the step after this run has gone on without it.
		return FailedAnswer(s.cancelled), &ResultError{status: wire.StatusOf(s.cancelled), stepsAnswer: true}
	}
	if s.cancelled != nil {
		return FailedAnswer(s.cancelled), NotExecuted(s.cancelled)
	}
	if err := s.outer.checkHistory(a); err != nil {
		return FailedAnswer(err), NotExecuted(err)
	}
	if err := s.outer.checkNotRenamed(a, s.name.Name); err != nil {
		return FailedAnswer(err), NotExecuted(err)
	}
	s.outer.runningSteps.Add(1)
	defer s.outer.runningSteps.Add(-1)
	return s.Function.Run(ctx)
}

// isInsideOwnStep reports whether this goroutine is in the function of one of c's steps. Only
// the stack can tell that from a handler that has a step running beside it. It is never wrongly
// true, but misses a goroutine that the step has started.
func (c *call) isInsideOwnStep() bool {
	if c.runningSteps.Load() == 0 {
		return false
	}
	around := 0 // the steps that c is, or is inside
	if c.Step != "" {
		around = 1 + strings.Count(c.Step, "/")
	}
	nameOf := func(fn any) string { return runtime.FuncForPC(reflect.ValueOf(fn).Pointer()).Name() }
	stepFrame, callFrame := nameOf((*step).Run), nameOf((*call).run)
	pcs := make([]uintptr, 1024)
	frames := runtime.CallersFrames(pcs[:runtime.Callers(0, pcs)])
	for frame, more := frames.Next(); more && frame.Function != callFrame; frame, more = frames.Next() {
		if frame.Function == stepFrame {
			around--
		}
	}
	return around < 0
}

// Step runs fn as a step of the attempt a, which ctx comes from. opts are the step's own,
// and undo may be nil.
func Step(ctx context.Context, a *engine.Attempt, name string, fn Function, opts []policy.Option, undo *Undo) (Reply, error) {
	outer := a.Work.(*call)
	s := &step{Function: fn, outer: outer, name: engine.StepName{Name: name, HasUndo: undo != nil}}
	if errors.Is(ctx.Err(), context.Canceled) && a.Err() == nil {
		cause := context.Cause(ctx)
		s.cancelled, s.ruledOut = ctx.Err(), isStepsAnswer(cause, wire.StatusOf(cause))
	}
	if failure, err := a.Undoing(); failure != nil || err != nil {
		s.cancelled, s.ruledOut = errBeingUndone, false
	}
	// This comes second, so that a step which errgroup has cancelled finds the stop that caused that.
	if err := outer.stops.check(name); err != nil {
		return Reply{}, err
	}
	p, err := outer.stepPolicy(ctx, opts)
	if err == nil && undo != nil {
		err = undo.prepare(ctx, a, name)
	}
	if err != nil {
		return Reply{}, Misuse("Step %q: %v", name, err)
	}
	// Even a step that has finished may have been undone since.
	if undo != nil {
		if err := outer.checkHistory(a); err != nil {
			return Reply{}, err
		}
	}
	if !outer.undos.beginStep(undo != nil, a.UndoCount()) {
		return Reply{}, &ResultError{status: wire.StatusOf(errBeingUndone), didNothing: true}
	}
	var finished *Undo
	defer func() { outer.undos.endStep(finished) }()
	reply, err := s.run(ctx, a, p)
	if err == nil {
		finished = undo
	}
	return reply, err
}

// run takes the step through the engine, and notes what its ending means for the run of its call.
func (s *step) run(ctx context.Context, a *engine.Attempt, p *policy.Policy) (Reply, error) {
	name, stops := s.name.Name, &s.outer.stops
	if s.name.Undo {
		name = s.name.Paths("")[0]
	}
	inDoubt := func(failed *ResultError, needsOperator bool) error {
		st := status.Newf(failed.status.Code(), "step %q: %s", name, failed.status.Message())
		return stops.addDoubt(&ResultError{status: st, ids: failed.ids, needsOperator: needsOperator})
	}

	returned := false
	defer func() {
		if !returned { // the handler may recover from the panic
			_ = inDoubt(&ResultError{status: usualStatuses()[engine.OutcomeUnknown]}, p.Recovery == engine.Refuse)
		}
	}()
	res, reply, err := s.do(ctx, a, p)
	returned = true
	if err != nil {
		// With no key the step would have run, so the handler must not succeed without it.
		return Reply{}, stops.refuse(Misuse("Step %.300q: %v", name, err))
	}

	failed := NewResultError(reply)
	switch reason := wire.ReasonOf(reply.Status); {
	case reply.Status == nil:
		stops.answered(name)
		return reply, nil
	case res.Reply == engine.ReplyOwn && res.Ending == engine.DidNothing:
		failed.didNothing = true
		if !errors.Is(s.cancelled, errBeingUndone) || s.needed { // Such a call has no branch left to take.
			stops.addUnanswered(name, failed, s.needed)
		}
	case reason == engine.StoreUnavailable:
		failed.didNothing = true
		stops.addUnanswered(name, failed, true)
	case reason != "" && reason != engine.Duplicate:
		// No retry can read a lost result either, or change the request.
		return Reply{}, inDoubt(failed, res.NeedsOperator || failed.Final)
	default:
		failed.stepsAnswer = failed.Final
		stops.answered(name)
	}
	return Reply{}, failed
}

// do takes the step through the engine. If it has finished, but its result was too large or
// does not fit its type, an operator can give it another.
func (s *step) do(ctx context.Context, a *engine.Attempt, p *policy.Policy) (engine.Result, Reply, error) {
	for name := s.name; ; name.Correction++ {
		c := s.outer.guard.newCall(ctx, Call{Method: s.outer.Method, Policy: p, Transport: s, ResultType: s.ResultType()})
		c.adoptSum(a.Sum())
		c.resumed, c.isUndo = s.outer.resumed, name.Undo
		res, err := a.DoStep(ctx, name, &c.Request)
		if err != nil {
			return res, Reply{}, err
		}
		s.needed = s.needed || c.stops.overruling() != nil
		reply := c.reply(res)
		if unreadable := res.Answer != nil || errors.Is(res.Err, engine.ErrNotKept); !unreadable || wire.ReasonOf(reply.Status) != engine.ResultLost {
			return res, reply, nil
		}
		p = s.outer.policy.ForStep() // under which only an operator settles a key
	}
}

func (c *call) stepPolicy(ctx context.Context, opts []policy.Option) (p *policy.Policy, err error) {
	if c.policy.SingleTransaction {
		return nil, errors.New("WithSingleTransaction says that there is no effect outside the transaction; give that option to the step instead")
	}
	p = c.policy.ForStep()
	if len(opts) > 0 {
		err = c.transport.Request(ctx, func(_ context.Context, req any) { p = p.With(opts, req) })
	}
	switch {
	case err != nil || p.Err != nil:
		return nil, errors.Join(err, p.Err)
	case p.TTL != c.policy.TTL || p.Off || p.ObserveOnly:
		return nil, errors.New("a step lasts as long as its call, and takes neither WithTTL nor Off nor WithObserveOnly")
	default:
		return p, nil
	}
}
