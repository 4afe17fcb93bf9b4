package idempotency

import (
	"cmp"
	"context"
	"errors"

	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/idempotency/idempotency/internal/core"
	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/fingerprint"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/wire"
)

// Operation names something that [Do] is to run once.
type Operation struct {
	// Scope says whose the key is, such as a queue or a tenant. Name says what is
	// done; in the form "/orders/ship", [ForMethod] can name it. Key is any text
	// that is the same on every delivery, such as a message's id. Each has 1 byte
	// to 16 KiB.
	Scope, Name, Key string
	// Request, if not nil, is fingerprinted, so that the key is refused with another
	// request, and is given to a reconciler. It is a protobuf message, or anything
	// that JSON can carry.
	Request any
}

// Do runs fn once for op, and gives every repeat of op the same result or error.
// fn ends as a handler does: see [NotExecuted] and [Permanent]. Its context
// outlasts ctx by the grace period. opts are policy options, which override the
// guard's for op.Name.
//
// T is a protobuf message, or anything that JSON can carry. The first run's result
// is read back from its stored form too, so what JSON leaves out is always gone.
// Likewise an error keeps only its message, code and details.
//
// A queue's consumer acknowledges its message if [IsFinal], and otherwise has it
// delivered again later.
func Do[T any](ctx context.Context, g *Guard, op Operation, fn func(context.Context) (T, error), opts ...Option) (T, error) {
	f := &operation[T]{function: function[T]{fn: fn}}
	list, err := policyOptions(opts)
	p := g.core.Policies.For(op.Name, nil).With(list, op.Request)
	if err := cmp.Or(err, p.Err); err != nil {
		return f.result, core.Misuse("Do %q: %v", op.Name, err)
	}
	if p.Off {
		return fn(core.Keyless(ctx))
	}
	f.request = core.Protobuf{Policy: p, Req: op.Request}
	reply := g.core.Do(ctx, core.Call{Method: op.Name, Policy: p, Transport: f}, op.Scope, op.Key)
	if reply.Status != nil {
		var zero T
		return zero, core.NewResultError(reply)
	}
	return f.resultOf(reply)
}

// Step runs fn at most once for the call that ctx belongs to, whatever that call's
// policy is. When the call is run again, a step that has finished gives its first
// result or error without running. Results and errors are as for [Do]. With no key
// or no guard, Step simply calls fn.
//
// Inside fn, [FromContext], [Complete], [NotExecuted] and [DeriveKey] belong to
// the step. A step whose outcome is unknown stops its call with
// [ReasonOutcomeUnknown], whatever the handler then returns, until the step is
// settled: by an operator, or by [WithRerun] or [WithReconcile] among opts. One
// that gets [ReasonStoreUnavailable] stops this run of its call, since an earlier
// run may have taken it.
//
// Steps may run concurrently, and nest 8 deep. A call may have 10,000, each with a
// name of its own of up to 255 bytes. They are kept for the call's TTL, counted
// from its first attempt; after that the call is left for an operator.
func Step[T any](ctx context.Context, name string, fn func(context.Context) (T, error), opts ...Option) (result T, _ error) {
	a := core.Attempt(ctx)
	if a == nil {
		return fn(core.Keyless(ctx))
	}
	list, err := policyOptions(opts)
	if err != nil {
		return result, core.Misuse("Step %q: %v", name, err)
	}
	f := &function[T]{fn: fn}
	reply, err := core.Step(ctx, a, name, f, list)
	if err != nil {
		return result, err
	}
	return f.resultOf(reply)
}

// IsFinal reports whether a repeat of the [Do] or [Step] that returned err would
// get the same again. That is so of success, of an error that is the operation's
// answer, and of a key that can never be used. After any other error, try again
// later. It reports false for an error from anywhere else, such as a gRPC client.
func IsFinal(err error) bool {
	failed, ok := errors.AsType[*core.ResultError](err)
	return err == nil || ok && failed.Final
}

// function is the [core.Function] of a call of Step, and part of the transport of Do.
type function[T any] struct {
	fn     func(context.Context) (T, error)
	result T // as fn returned it, or as it was decoded
}

func (f *function[T]) Run(ctx context.Context) (_ core.Answer, err error) {
	f.result, err = f.fn(ctx)
	if err != nil {
		return core.Answer{}, err
	}
	return core.Answer{Body: encodeResult(f.result)}, nil
}

func (*function[T]) Encode(result any) (core.Answer, error) { return encodeGiven[T](result) }

func (f *function[T]) Decode(a *core.Answer) (err error) {
	if a.Status == nil {
		f.result, err = decodeResult[T](a.Body)
	}
	return err
}

// resultOf returns the result of a reply that has no status. The first run's is read
// back from its stored form, so that it is what a repeat gets.
func (f *function[T]) resultOf(reply core.Reply) (zero T, _ error) {
	if !reply.Own || reply.Unstorable != nil { // A result that could not be kept goes to nobody else.
		return f.result, nil
	}
	if err := f.Decode(&reply.Answer); err != nil {
		return zero, core.NewResultError(core.Reply{Answer: core.Answer{Status: wire.Status(engine.ResultLost, err.Error())}, Final: true})
	}
	return f.result, nil
}

// operation is the [core.Transport] of a call of Do.
type operation[T any] struct {
	function[T]
	request core.Protobuf
}

func (o *operation[T]) Request(ctx context.Context, use func(context.Context, any)) error {
	return o.request.Request(ctx, use)
}

func (o *operation[T]) Fingerprint() (fingerprint.Sum, error) {
	request := o.request
	if request.Req == nil {
		return fingerprint.Sum{}, nil
	}
	if _, ok := policy.AsMessage(request.Req); !ok {
		canonical, err := fingerprint.JSON(request.Req)
		if err != nil {
			return fingerprint.Sum{}, core.FingerprintError(err)
		}
		request.Req = wrapperspb.Bytes(canonical)
	}
	return request.Fingerprint()
}
