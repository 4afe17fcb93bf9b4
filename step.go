package idempotency

import (
	"cmp"
	"context"
	"errors"
	"reflect"
	"time"

	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/idempotency/idempotency/internal/core"
	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/fingerprint"
	"github.com/idempotency/idempotency/internal/wire"
)

// Operation names something that [Do] is to run once.
type Operation struct {
	// Scope says whose the key is, such as a queue or a tenant. Name says what is
	// done; in the form "/orders/ship", [ForMethod] can name it. Key is any text
	// that is the same on every delivery, such as a message's id. Each has 1 byte
	// to 16 KiB, and counts byte for byte: spaces and letter case matter, even in a UUID.
	Scope, Name, Key string
	// Request, if not nil, is fingerprinted, so that the key is refused with another
	// request, and is given to a reconciler. It is a protobuf message, or any value that
	// JSON can carry whole. Do refuses any other, and names the field. It is only compared,
	// so unlike a result it may hold interfaces, and types that have no unmarshaler.
	//
	// Fields that are unexported or tagged `json:"-"` do not count. Nor does its Go type, so
	// Charge{Cents: 5} matches Refund{Cents: 5} under one Name and Key. Tag a new field omitempty
	// or omitzero, or a redelivery across the deploy gets [ReasonKeyReused].
	//
	// Under [WithResume] it is stored too, and must be of a type that loses nothing.
	Request any
	// FirstSent, if not zero, is when the operation could first have been run, such as when
	// its message was published. If the store has no record, and may have lost or expired one
	// since then, the key is unknown instead of new.
	FirstSent time.Time
}

// Do runs fn once for op, and gives every repeat of op the same result or error.
// fn ends as a handler does: see [NotExecuted] and [Permanent]. Its context
// outlasts ctx by the grace period. opts are policy options, which override the
// guard's for op.Name.
//
// Do returns once its result is saved, so the process may exit at once. If the store is
// failing, it waits for up to one lease or until ctx ends, and then returns the result while
// the guard goes on trying. If fn has given [Complete] a transaction that is still open, only
// its commit saves the result.
//
// T is a protobuf message, or a type that comes back equal from JSON. Do refuses any other
// before fn runs, such as an interface, or a struct that has only unexported fields. The first
// run's result is read back from its stored form too, so unexported fields are always gone.
// Likewise an error keeps only its message, code and details, and what [errors.Is] needs to
// find a sentinel of the same type and message in it.
//
// A queue's consumer acknowledges its message if [IsFinal], and otherwise has it
// delivered again later.
func Do[T any](ctx context.Context, g *Guard, op Operation, fn func(context.Context) (T, error), opts ...Option) (T, error) {
	f := &operation[T]{function: function[T]{fn: fn}}
	list, err := policyOptions(opts)
	p := g.core.Policies.For(op.Name, nil).With(list, op.Request)
	if p.Resume != nil && g.resumers[op.Name].ResultType() != f.ResultType() {
		err = errors.New("WithResume: its function has another type of result")
	}
	if err := cmp.Or(err, p.Err, checkResultType[T]()); err != nil {
		return f.result, core.Misuse("Do %q: %v", op.Name, err)
	}
	if p.Off {
		return f.runKeyless(ctx)
	}
	f.request = core.Protobuf{Policy: p, Req: op.Request}
	in := core.Call{Method: op.Name, Policy: p, Transport: f, ResultType: f.ResultType()}
	if p.ObserveOnly {
		f.fn = core.ObserveFunc(g.core, in, op.Scope, op.Key, fn)
		return f.runKeyless(ctx)
	}
	reply := g.core.Do(ctx, in, op.Scope, op.Key, op.FirstSent)
	if reply.Status != nil {
		var zero T
		return zero, core.NewResultError(reply)
	}
	return f.resultOf(reply)
}

// Step runs fn at most once for the call that ctx belongs to, whatever that call's
// policy is. When the call is run again, a step that has finished gives its first
// result or error without running. Results and errors are as for [Do]. With no key
// or no guard, Step calls fn, and gives its result or error in the same form.
//
// Inside fn, [FromContext], [Complete], [NotExecuted] and [DeriveKey] belong to
// the step. Its context has ctx's deadline and ends when the guard cancels the call, but
// outlives a cancellation by the handler's own code, such as errgroup's. If ctx has been
// cancelled already, fn does not run, and the step has no answer. But if the cause was another
// step's definite error, Canceled becomes this step's answer.
//
// A step that has no answer stops the run: later steps, Complete and keyed downstream calls
// fail with its error, since a rerun could otherwise take another branch and do both. After
// [NotExecuted], a retryable code or [ReasonStoreUnavailable], the handler may try the same
// step again, and goes on once that, and then each step that was refused meanwhile, has an
// answer. To fall back on another step, return a definite error. A step whose outcome is
// unknown gives its call [ReasonOutcomeUnknown], whatever the handler returns, until it is
// settled: by an operator, or by [WithRerun] or [WithReconcile] among opts.
//
// A rerun also stops for an operator where it could contradict an earlier run. That is so after
// a loss of records, unless all of them have been put back. It is so before a step runs, if the
// rerun has not reached one that another build of the program took: a deploy may have renamed it.
// It is also so if the rerun would succeed without such a step, or any outermost one of an earlier run.
// Within one build, steps may come in any order, so a name that changes between runs is a new step.
//
// A step with [WithRerun] or [WithReconcile] waits until its result is saved. A step with no
// option does not, so a crash just after it can leave it unknown. The next step waits up to a
// lease for that save, and otherwise gets [ReasonStoreUnavailable]. So a crash inside one step
// leaves no doubt about those before it.
//
// Steps may run concurrently, and nest 8 deep. A call may have 10,000, each with a
// name of its own of up to 255 bytes. They are kept for the call's TTL, counted
// from its first attempt; after that the call is left for an operator.
func Step[T any](ctx context.Context, name string, fn func(context.Context) (T, error), opts ...Option) (zero T, _ error) {
	a, f := core.Attempt(ctx), &function[T]{fn: fn}
	list, undo, err := stepOptions(f, opts)
	if a == nil && undo != nil {
		err = errors.New("WithUndo: the call has no key, so nothing could run the undo; give its method WithRequiredKey or WithResume, and not WithObserveOnly")
	}
	if err := cmp.Or(err, checkResultType[T]()); err != nil {
		return zero, core.Misuse("Step %q: %v", name, err)
	}
	if a == nil {
		return f.runKeyless(ctx)
	}
	reply, err := core.Step(ctx, a, name, f, list, undo)
	if err != nil {
		return zero, err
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

// nilMessageHeader is stored with a nil message, whose bytes are those of an empty one.
const nilMessageHeader = "idempotent-nil"

// function is the [core.Function] of a call of Step, and part of the transport of Do.
type function[T any] struct {
	fn     func(context.Context) (T, error)
	result T           // as fn returned it, or as it was decoded
	answer core.Answer // the same, encoded
}

func (f *function[T]) Run(ctx context.Context) (_ core.Answer, err error) {
	f.result, err = f.fn(ctx)
	if err != nil {
		return core.FailedAnswer(err), err
	}
	a := core.Answer{Body: encodeResult(f.result)}
	if a.Type != core.JSONType && core.IsNil(f.result) {
		a.Header = metadata.Pairs(nilMessageHeader, "true")
	}
	f.answer = a
	return a, nil
}

// runKeyless gives what a first run with a key would.
func (f *function[T]) runKeyless(ctx context.Context) (zero T, _ error) {
	answer, err := f.Run(core.Keyless(ctx))
	if err != nil {
		return zero, core.KeylessError(err)
	}
	return f.resultOf(core.Reply{Answer: answer, Own: true})
}

func (*function[T]) ResultType() string { return describeResultType[T]() }

func (*function[T]) Encode(result any) (core.Answer, error) { return encodeGiven[T](result) }

func (f *function[T]) Decode(a *core.Answer) (err error) {
	if a.Status != nil {
		return nil
	}
	f.answer = *a
	f.result, err = decodeResult[T](a.Body)
	if err == nil && a.Header[nilMessageHeader] != nil {
		f.result, _ = reflect.Zero(reflect.TypeOf(f.result)).Interface().(T)
	}
	return err
}

// stored returns the result as it was stored, whatever the handler has done to its own copy.
func (f *function[T]) stored() T {
	var fresh function[T]
	if f.answer.Unstorable != nil || fresh.Decode(&f.answer) != nil {
		return f.result
	}
	return fresh.result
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
	if !isMessageType(reflect.TypeOf(request.Req)) {
		canonical, err := fingerprint.JSON(request.Req)
		if err != nil {
			return fingerprint.Sum{}, core.FingerprintError(err)
		}
		request.Req = wrapperspb.Bytes(canonical)
	}
	return request.Fingerprint()
}
