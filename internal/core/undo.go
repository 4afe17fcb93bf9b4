package core

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/wire"
)

var errBeingUndone = status.Error(codes.FailedPrecondition, "idempotency: the step did not run, because its call has failed and is being undone")

// Undo is what takes a step's effect back.
type Undo struct {
	Run     func(context.Context) error
	Options []policy.Option

	step   engine.StepName
	policy *policy.Policy
	values context.Context // those that the step was given
}

// prepare checks the undo before its step can have an effect.
func (u *Undo) prepare(ctx context.Context, a *engine.Attempt, name string) (err error) {
	if a.Step != "" {
		// A rerun does not enter a step that has finished, and so would never learn of this undo.
		return errors.New("WithUndo: a step inside another cannot have an undo; give it to the outermost one")
	}
	u.step, u.values = engine.StepName{Name: name}, context.WithoutCancel(ctx)
	u.policy, err = a.Work.(*call).stepPolicy(ctx, u.Options)
	return err
}

// undoFunction is the [Function] of an undo. It has no result, and takes any that it is given.
type undoFunction func(context.Context) error

var undone = Answer{Body: Body{Type: JSONType, Bytes: []byte("{}")}}

func (f undoFunction) Run(ctx context.Context) (Answer, error) { return undone, f(ctx) }
func (undoFunction) Encode(any) (Answer, error)                { return undone, nil }
func (undoFunction) Decode(*Answer) error                      { return nil }
func (undoFunction) ResultType() string                        { return "" }

// undos is the undos that one run of a handler has learnt of.
type undos struct {
	mu      sync.Mutex
	used    bool // a step with an undo has begun
	closed  bool // no further step may
	running sync.WaitGroup
	list    []*Undo // of steps that have succeeded, oldest first

	// While awaitAll waits, learnt is to be called once list has toLearn undos.
	toLearn int
	learnt  context.CancelFunc
}

// beginStep reports whether a step may begin. toLearn is [engine.Attempt.UndoCount]. A run that
// has learnt them all takes no further step, since a crash would leave even its claim in doubt.
func (u *undos) beginStep(hasUndo bool, toLearn int) bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.closed || toLearn > 0 && len(u.list) >= toLearn {
		return false
	}
	u.used = u.used || hasUndo
	u.running.Add(1)
	return true
}

// endStep takes the undo of a step that has succeeded, or nil.
func (u *undos) endStep(undo *Undo) {
	defer u.running.Done()
	u.mu.Lock()
	defer u.mu.Unlock()
	if undo != nil {
		u.list = append(u.list, undo)
	}
	if u.learnt != nil && len(u.list) >= u.toLearn {
		u.learnt()
	}
}

// awaitAll gives a run that only learns the undos a second to learn the rest. A replayed error
// comes at once, so its handler may return ahead of goroutines that had got further before.
func (u *undos) awaitAll(ctx context.Context, toLearn int) {
	u.mu.Lock()
	if len(u.list) >= toLearn {
		u.mu.Unlock()
		return
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	u.toLearn, u.learnt = toLearn, cancel
	u.mu.Unlock()
	<-ctx.Done()
}

// awaitSteps is called when the handler has returned err. If that may call for undoing, it
// waits for the steps that the handler has left running, and lets no more begin.
func (u *undos) awaitSteps(err error) {
	u.mu.Lock()
	closed := u.used && err != nil
	u.closed = closed
	u.mu.Unlock()
	if closed {
		u.running.Wait()
	}
}

func (u *undos) newestFirst() []*Undo {
	u.mu.Lock()
	defer u.mu.Unlock()
	list := slices.Clone(u.list)
	slices.Reverse(list)
	return list
}

// maxUndoError bounds the error that a claim keeps while its call is being undone.
const maxUndoError = 32 << 10

// undo runs the undos of a call that has ended with a definite error, in this run or in an
// earlier one. It returns that error once they have all succeeded, and until then an error
// that is no answer. Any other ending is returned as it is.
func (c *call) undo(a *engine.Attempt, ret engine.Return, answer Answer) (engine.Return, Answer) {
	list := c.undos.newestFirst()
	recorded, err := a.Undoing()
	switch {
	case err != nil:
		return c.notUndone(a, engine.Overruled, err)
	case recorded != nil && c.stops.overruling() != nil:
		return c.notUndone(a, engine.Overruled, nil)
	case len(list) < a.UndoCount():
		return c.notUndone(a, engine.Breakage, errors.New("this run did not reach every step that has an undo"))
	case recorded != nil:
		if ret, err := checkAllUndosGiven(a); err != nil {
			return c.notUndone(a, ret, err)
		}
		answer, err = DecodeAnswer(recorded)
		if err != nil {
			return c.notUndone(a, engine.NeedsOperator, err)
		}
	case ret != engine.DefiniteError || !a.DefiniteErrorStands():
		return ret, answer
	default:
		if ret, err := checkAllReached(a); err != nil {
			return c.notUndone(a, ret, err)
		}
		if ret, err := checkAllUndosGiven(a); err != nil {
			return c.notUndone(a, ret, err)
		}
		if len(list) == 0 {
			return ret, answer
		}
		if size := c.encoder(answer).Size(); size == 0 || size > maxUndoError {
			text := answer.Status.Message()
			answer = Answer{Status: status.New(answer.Status.Code(), strings.ToValidUTF8(text[:min(len(text), 1<<10)], "?"))}
		}
		if err := a.BeginUndo(c.encoder(answer), len(list)); err != nil {
			return c.notUndone(a, engine.Overruled, errors.New("its error could not be recorded"))
		}
	}

	for _, u := range list {
		if err := c.runUndo(a, u); err != nil {
			return c.notUndone(a, engine.Overruled, fmt.Errorf("the undo of step %q: %w", u.step.Name, err))
		}
	}
	return engine.DefiniteError, answer
}

// runUndo runs u with its step's values, such as a user that the handler has put in the
// context. It lasts as long as the attempt, since the step's context may have ended.
func (c *call) runUndo(a *engine.Attempt, u *Undo) error {
	var lifetime context.Context = a
	if c.resumed {
		limited, cancel := limitResumed(a, c.policy)
		defer cancel()
		lifetime = limited
	}
	s := &step{Function: undoFunction(u.Run), outer: c, name: engine.StepName{Name: u.step.Name, Undo: true}}
	_, err := s.run(undoContext{lifetime, u.values}, a, u.policy)
	return err
}

// undoContext ends with one context, and has the values of another.
type undoContext struct {
	context.Context
	values context.Context
}

func (c undoContext) Value(key any) any { return c.values.Value(key) }

// notUndone is the ending of a call that has failed, and is not yet wholly undone. A step
// that is in doubt decides what kind of ending that is.
func (c *call) notUndone(a *engine.Attempt, ret engine.Return, cause error) (engine.Return, Answer) {
	if stop := c.stops.overruling(); stop != nil {
		ret, cause = stop.callsReturn(), cmp.Or(cause, error(stop))
	} else if ret == engine.Breakage && a.NoteMiss() {
		ret = engine.NeedsOperator
	}
	advice := "retry with the same key"
	if ret == engine.NeedsOperator {
		advice = "it waits for an operator"
	}
	text := "idempotency: the call has failed, but its steps are not yet undone; " + advice + ": " + wire.StatusOf(cause).Message()
	return ret, Answer{Status: status.New(codes.Unavailable, text)}
}
