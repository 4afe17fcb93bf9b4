package core

import (
	"context"
	"errors"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/fingerprint"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/wire"
)

// Function is the [Transport] of a step. It has no request of its own.
type Function interface {
	Run(ctx context.Context) (Answer, error)
	Encode(result any) (Answer, error)
	Decode(*Answer) error
}

// stepTransport gives a step its call's request.
type stepTransport struct {
	Function
	outer Transport
}

func (s stepTransport) Fingerprint() (fingerprint.Sum, error) { return s.outer.Fingerprint() }

func (s stepTransport) Request(ctx context.Context, use func(context.Context, any)) error {
	return s.outer.Request(ctx, use)
}

// Step runs fn as a step of the attempt a, which ctx comes from. opts are the step's own.
func Step(ctx context.Context, a *engine.Attempt, name string, fn Function, opts []policy.Option) (Reply, error) {
	outer := a.Work.(*call)
	if stop := outer.stopped.Load(); stop != nil {
		return Reply{}, stop
	}
	p, err := outer.stepPolicy(ctx, opts)
	if err != nil {
		return Reply{}, Misuse("Step %q: %v", name, err)
	}
	c := outer.guard.newCall(ctx, Call{Method: outer.Method, Policy: p, Transport: stepTransport{fn, outer.transport}})
	c.Sum = a.Sum()
	c.sum = fingerprint.Sum{Sorted: c.Sum[0], GoOrder: c.Sum[1]}

	returned := false
	defer func() {
		if !returned { // the handler may recover from the panic
			_ = outer.stopInDoubt(name, usualStatuses()[engine.OutcomeUnknown], p.Recovery == engine.Refuse)
		}
	}()
	res, err := a.DoStep(ctx, name, &c.Request)
	returned = true
	if err != nil {
		return Reply{}, Misuse("Step %.300q: %v", name, err)
	}
	reply := c.reply(res)
	if reply.Status == nil {
		return reply, nil
	}

	failed := NewResultError(reply)
	switch reason := wire.ReasonOf(reply.Status); {
	case reply.Own && res.Ending == engine.DidNothing:
		failed.didNothing = true
	case reason == engine.StoreUnavailable:
		// An earlier attempt may have taken the step, so this one must not go on without it.
		failed.didNothing = true
		outer.stopped.CompareAndSwap(nil, failed)
	case reason != "" && reason != engine.Duplicate:
		// No retry can read a lost result either, or change the request.
		return Reply{}, outer.stopInDoubt(name, failed.status, res.NeedsOperator || failed.Final)
	default:
		failed.stepsAnswer = failed.Final
	}
	return Reply{}, failed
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
	case p.TTL != c.policy.TTL || p.Off:
		return nil, errors.New("a step lasts as long as its call, and takes neither WithTTL nor Off")
	default:
		return p, nil
	}
}

// stopInDoubt makes a step's doubt the call's error, unless an earlier step's is.
func (c *call) stopInDoubt(step string, st *status.Status, needsOperator bool) error {
	st = status.Newf(st.Code(), "step %q: %s", step, st.Message())
	doubt := &ResultError{status: unknownStatus(engine.CauseError, st), needsOperator: needsOperator}
	for {
		// A doubt takes the place of a step that the store kept from running.
		earlier := c.stopped.Load()
		if earlier != nil && !earlier.didNothing {
			return earlier
		}
		if c.stopped.CompareAndSwap(earlier, doubt) {
			return doubt
		}
	}
}

// ResultError is an error of Do or Step. It has nothing that a replay would lack.
type ResultError struct {
	status *status.Status
	// Final says that a repeat would get the same again.
	Final bool
	// These are for a step.
	didNothing, needsOperator, stepsAnswer bool
}

// NewResultError returns the error of a reply that has a status.
func NewResultError(r Reply) *ResultError { return &ResultError{status: r.Status, Final: r.Final} }

// Misuse is the error for a call of Do or Step that the program has got wrong.
func Misuse(format string, args ...any) error {
	return &ResultError{status: status.Newf(codes.Internal, "idempotency: "+format, args...)}
}

func (e *ResultError) Error() string { return e.status.Message() }

// GRPCStatus is how package status reads the error.
func (e *ResultError) GRPCStatus() *status.Status { return e.status }
