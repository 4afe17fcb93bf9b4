package idempotency

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/idempotency/idempotency/internal/core"
	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/envelope"
	"github.com/idempotency/idempotency/internal/jsonvalue"
	"github.com/idempotency/idempotency/internal/policy"
)

// WithResume is [WithRerun], with the servers as the retrying client. The guard keeps each
// request until its call has an answer. Once the key has been unknown for a lease, any server
// with this option calls fn, and backs off for up to 5 minutes between tries. A client that
// returns gets the stored answer.
//
// fn does what the handler does, and usually calls it. Its context has no metadata and no
// credentials, so it is given the call's scope. Unauthenticated and PermissionDenied, from it
// or from its steps, mean that nothing happened. It has a lease and a grace period to finish in.
//
// Resuming starts with [New] and ends with [Guard.Close]. It reports [GaveUp], once, at
// [WithMaxReruns], when the call is older than its TTL, or at a step or a rerun that needs an
// operator. When that is settled, it goes on by itself. A rerun that has stopped for another
// build's steps, undos or results is still tried once by each other build, so a rollback finishes
// it, unless the reruns are used up.
//
// WithResume goes inside a [ForMethod] that names one unary method or one [Operation], and
// needs [WithEncryption]. [Do] then takes no options of its own, since a server that resumes
// the call would lack them. The method cannot have [WithSingleTransaction], but its steps can.
// Req is a protobuf message, or a type that could be a result of [Do] and has no field that is
// unexported or tagged `json:"-"`. A request of more than 64 KiB gets InvalidArgument, and does
// not run. A gRPC or Connect call that has no key gets a random one, so that it ends too.
//
// A first run that did nothing frees its key, as it does with no option: no step has taken
// effect, and its caller gets the error. Servers do not resume such a call.
func WithResume[Req, Resp any](fn func(ctx context.Context, scope string, req Req) (Resp, error)) Option {
	encode := policy.NewRequestFunc("WithResume", func(_ context.Context, req Req) ([]byte, error) {
		body := encodeResult(req)
		return append(envelope.AppendText(nil, body.Type), body.Bytes...), body.Unstorable
	}, func(kept []byte) []byte { return kept })
	// A step's result loses its hidden fields on every run alike. A request would lose them only when resumed.
	err := cmp.Or(checkGiven(fn != nil), checkStorable[Req]("request", jsonvalue.CheckWhole), checkResultType[Resp]())
	return Option{policy: policy.Resume(encode, err), resumer: resumeFunc[Req, Resp](fn)}
}

// resumeFunc is a [core.Resumer]. A stored request is its type's name as text, and then its bytes.
type resumeFunc[Req, Resp any] func(context.Context, string, Req) (Resp, error)

func (resumeFunc[Req, Resp]) ResultType() string { return describeResultType[Resp]() }

func (f resumeFunc[Req, Resp]) Transport(scope string, kept []byte) (core.Transport, error) {
	r := envelope.NewReader(kept)
	req, err := decodeResult[Req](core.Body{Type: string(r.Text()), Bytes: r.Rest()})
	if err != nil { // whose text may quote the request
		return nil, fmt.Errorf("the stored request is not a %v", reflect.TypeFor[Req]())
	}
	run := func(ctx context.Context) (Resp, error) { return f(ctx, scope, req) }
	return &operation[Resp]{function[Resp]{fn: run}, core.Protobuf{Req: req}}, nil
}

// resumables returns the methods that a guard resumes, by the name of their records.
func (c *config) resumables(g *core.Guard) (map[string]engine.Resumable, error) {
	methods := map[string]engine.Resumable{}
	for name, resumer := range c.resumers {
		p := c.policies.Resolve(name, nil)
		var err error
		switch {
		case p.Resume == nil || p.Off || p.ObserveOnly:
			continue
		case p.Err != nil:
			return nil, p.Err
		case !g.Encrypted:
			err = errors.New("requests are stored only under WithEncryption")
		case p.Output != nil && resumer.ResultType() != messagePrefix+string(p.Output.FullName()):
			err = fmt.Errorf("the function must return a %s", p.Output.FullName())
		}
		if err != nil {
			return nil, fmt.Errorf("ForMethod(%q): WithResume: %w", name, err)
		}
		methods[p.RecordName()] = g.Resumable(p, resumer)
	}
	return methods, nil
}

// WithUndo is an option of a [Step], and T is that step's result. If the call ends with a
// definite error, the undos of the steps that have succeeded run, newest first, before that
// error becomes the answer. The error is recorded first. A later run of the handler only
// learns the undos: finished steps give their results, and no step runs.
//
// Each undo is a step, named as its step with "%undo" after it. It has an ID of its own, and
// opts are its options, such as [WithRerun] or [WithReconcile]. Only success finishes it: a
// definite error counts as [NotExecuted]. Until then the caller gets Unavailable, and the
// call is resumed, retried or left for an operator, as its policy says. fn's context has the
// values of the one that Step was given, but not its deadline or cancellation. In a resumed
// run it has the same time limit as the handler.
//
// A step with an undo refuses to start in a call that has no key, and inside another step.
func WithUndo[T any](fn func(ctx context.Context, result T) error, opts ...Option) Option {
	list, err := policyOptions(opts)
	return Option{
		policy: policy.Option{Name: "WithUndo", Err: cmp.Or(checkGiven(fn != nil), err), Set: func(*policy.Policy) {}},
		undo:   undoOption[T]{fn, list},
	}
}

type undoOption[T any] struct {
	fn   func(context.Context, T) error
	opts []policy.Option
}

func (undoOption[T]) resultType() reflect.Type { return reflect.TypeFor[T]() }

// stepOptions splits the options of the step f into its policy and its undo, if it has one.
func stepOptions[T any](f *function[T], opts []Option) (_ []policy.Option, undo *core.Undo, _ error) {
	opts = slices.Clone(opts)
	for i, opt := range opts {
		given, fits := opt.undo.(undoOption[T])
		switch {
		case opt.undo == nil:
			continue
		case undo != nil:
			return nil, nil, errors.New("WithUndo: a step has one undo")
		case !fits:
			return nil, nil, fmt.Errorf("WithUndo: the function takes a %v, and the step returns a %v", opt.undo.resultType(), reflect.TypeFor[T]())
		}
		undo = &core.Undo{Options: given.opts, Run: func(ctx context.Context) error { return given.fn(ctx, f.stored()) }}
		opts[i].undo = nil
	}
	list, err := policyOptions(opts)
	return list, undo, err
}
