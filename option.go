package idempotency

import (
	"context"
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/idempotency/idempotency/internal/core"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/wire"
)

// Option is a setting of a guard or of a client. A policy option applies to all
// methods, or inside [ForMethod] to some; the others say that they are
// guard-wide. A client heeds [Off], [WithObserveOnly], [WithKeyField], [WithKeyHeader]
// and [WithIgnoredFields], and passes over the rest, so one list can serve both sides.
type Option struct {
	policy policy.Option       // has the name and the error of either kind
	guard  func(*config) error // nil for a policy option

	// These go beside a policy option that is allowed in one place only.
	resumer core.Resumer
	undo    interface{ resultType() reflect.Type }
}

func policyOption(name string, err error, set func(*policy.Policy)) Option {
	return Option{policy: policy.Option{Name: name, Err: err, Set: set}}
}

// policyOptions fails if any of opts is of the other kind.
func policyOptions(opts []Option) ([]policy.Option, error) {
	list := make([]policy.Option, len(opts))
	for i, opt := range opts {
		list[i] = opt.policy
		switch {
		case opt.policy.Name == "":
			return nil, errors.New("an Option is the zero value")
		case opt.resumer != nil:
			return nil, errors.New("WithResume goes inside a ForMethod that names one unary method or one Operation")
		case opt.undo != nil:
			return nil, errors.New("WithUndo is an option of Step")
		case opt.guard != nil:
			return nil, fmt.Errorf("%s cannot be set for one method or service", opt.policy.Name)
		}
	}
	return list, policy.CheckOptions(list)
}

// ForMethod applies policy options to one method, "/pkg.Service/Method", or to
// a service, "/pkg.Service/*". It names an [Operation] in the same way. A method's options override its service's, which
// override the policy in its .proto file, which overrides those for all methods.
//
// Naming a method turns it on, even if it is a health check or a read: one that
// is marked NO_SIDE_EFFECTS, is bound only to HTTP GET, or polls a long-running
// operation. Naming a service leaves off the methods that their schema
// turns off. A server stream is guarded only if its method itself is named.
func ForMethod(name string, opts ...Option) Option {
	return Option{policy: policy.Option{Name: fmt.Sprintf("ForMethod(%q)", name)}, guard: func(c *config) error {
		opts := slices.Clone(opts)
		for i, opt := range opts {
			if opt.resumer != nil && !strings.HasSuffix(name, "*") {
				c.resumers[name], opts[i].resumer = opt.resumer, nil
			}
		}
		list, err := policyOptions(opts)
		c.policies.Named[name] = append(c.policies.Named[name], list...)
		return err
	}}
}

// WithName keeps a method's records under another name, such as the one that it had
// before a rename. Methods that share a name share their keys: a call runs once
// whichever it is sent to, and each replays the answer in its own response type. So
// their messages must agree on field numbers. Adding or removing the option later
// makes the method's keys look new.
//
// It goes inside [ForMethod]. A method takes a name of the form "/pkg.Service/Method".
// A service takes "/pkg.Service/*", and each of its methods keeps its last part.
// Events, metrics, [FromContext] and idemctl use this name, and [Guard.Inspect] takes either.
// [Guard.Settle] takes either method's response. [WithDefaults] does not drop the name.
//
// Each method keeps its own policy. Give both the same key field and ignored fields, or a
// retry may get [ReasonKeyReused].
//
// If both methods are linked in, [New] refuses a field number whose type differs, and a stream
// paired with a unary method. It also refuses one method's name for a whole service, and a
// name whose own records are kept under a third.
func WithName(name string) Option {
	return Option{policy: policy.Name(name)}
}

// Off switches the guard off: no key is made, and a call that has one runs as if
// it had none.
func Off() Option {
	return Option{policy: policy.Off()}
}

// WithObserveOnly runs every call as it would run with no guard, and reports what the guard
// would have done, in events that are marked Observed. It prevents no duplicate, and never waits
// for the store. The handler still sees the key in its headers, but to [Step], [Complete] and
// [FromContext] the call has none. So a step that has [WithUndo] refuses to start, and [WithResume]
// does nothing. [WithDefaults] takes one method out of a wider scope's observing.
//
// Scope and key functions run on the call's goroutine, and their errors and panics are only
// reported. No reconciler is called, and steps are not reported. HTTP bodies are not held back:
// the guard copies what the handler reads, and a request that was not read to its end matches
// any other with its key. [Guard.Ready] still fails while the store is down.
//
// Servers share a note of 32 bytes for each recent key, with no answer, scope or key in it. A
// note never decides a call, so a key that was only observed is new to a server that guards the
// method. "idemctl stats" counts the notes as released records. Observing misses these things:
//
//   - There are at most 262,144 notes, so a busy service forgets keys before their TTL.
//     [Stats.EvictedNotes] counts those.
//   - If the store fails, a call is reported as its key's first. While 1,024 calls wait for the
//     store, further ones are not reported. [Stats.DroppedObservations] counts both, and HTTP
//     requests whose key function needed a part of the body that the handler had not read.
//   - Of two calls that overlap, the one that ends first counts as the first.
//   - Nothing is reported about crashes, overload, answers that are too large, or a
//     [WithMaxReruns] above 0.
//
// A client that has this option sends keys, and [RetryClientInterceptor] does not retry.
// Any other client stops retrying at the method's first reply, but retries if that is lost.
func WithObserveOnly() Option {
	return policyOption("WithObserveOnly", nil, func(p *policy.Policy) { p.ObserveOnly = true })
}

// WithDefaults drops the options that came before it or from a wider scope.
// It is the way for a method to opt out of, say, a server-wide [WithRequiredKey].
func WithDefaults() Option {
	return policyOption("WithDefaults", nil, func(p *policy.Policy) { p.Settings = policy.Defaults })
}

// WithRequiredKey refuses a call that has no key. By default such a call goes
// straight to the handler.
func WithRequiredKey() Option {
	return policyOption("WithRequiredKey", nil, func(p *policy.Policy) { p.Required = true })
}

// WithTTL sets how long an answer is kept, from completion. After that, the
// key is new again, and a retry that does not give its age runs the handler. So
// keep it above the slowest retry. A call's steps are kept for as long, from its
// first attempt. The default is 24 hours.
func WithTTL(d time.Duration) Option {
	return Option{policy: policy.TTL("WithTTL", d)}
}

// WithUnknownTTL sets how long a key that has no answer is kept, and listed, after its
// owner has stopped. After that, the key is new again. It is never shorter than the TTL.
// The default is 30 days. That is the time that operators have to settle a key, and
// for which it takes up room in the store.
//
// It is also how long a key stays cancelled. See [Guard.Cancel].
func WithUnknownTTL(d time.Duration) Option {
	return policyOption("WithUnknownTTL", policy.CheckDuration(d, time.Millisecond), func(p *policy.Policy) { p.UnknownTTL = d })
}

// WithLease sets how long a silent owner counts as alive. The guard renews the
// lease while the handler runs, so it does not limit the handler's time. The
// default is 10 seconds.
func WithLease(d time.Duration) Option {
	return Option{policy: policy.Lease("WithLease", d)}
}

// WithWait sets how long a duplicate waits for the running call's answer; it
// stops just before its own deadline. Zero refuses it at once. The default is
// 5 seconds.
func WithWait(d time.Duration) Option {
	return Option{policy: policy.Wait("WithWait", d)}
}

// WithGrace sets how long a handler outlives its caller's cancellation or
// deadline. Keep it above the slowest handler: one that fails after the grace
// leaves its key unknown. The default is 1 minute.
func WithGrace(d time.Duration) Option {
	return Option{policy: policy.Grace("WithGrace", d)}
}

// WithMaxAbandoned sets how many handlers of one method and scope may go on after
// their callers have left. Beyond that the scope's new keys get
// [ReasonOverloaded], and beyond twice that in all scopes, everybody's do. A scope counts
// towards that total for no more than n. This lets a server recover from a stall. The default
// is 50; raise it where callers routinely leave and come back for their answer.
func WithMaxAbandoned(n int) Option {
	var err error
	if n < 1 || n > math.MaxInt32 {
		err = fmt.Errorf("%d is not between 1 and %d", n, math.MaxInt32)
	}
	return policyOption("WithMaxAbandoned", err, func(p *policy.Policy) { p.MaxAbandoned = n })
}

// WithRetryableCodes lists the handler's error codes that always mean that
// nothing happened, as if they were [NotExecuted]. By default there are none.
// A step has those of its call, unless it is given its own.
func WithRetryableCodes(retryable ...codes.Code) Option {
	var err error
	var set wire.Codes
	for _, code := range retryable {
		if code == codes.OK || code > codes.Unauthenticated {
			err = fmt.Errorf("%v is not an error code", code)
		}
		set |= 1 << code
	}
	return policyOption("WithRetryableCodes", err, func(p *policy.Policy) { p.Retryable = set })
}

// WithRerun runs the handler again when a retry finds the outcome unknown. It
// is for handlers that are safe to repeat, such as those whose effects are in steps, or commit
// with [Complete]. It replaces a wider scope's [WithReconcile].
func WithRerun() Option {
	return Option{policy: policy.Rerun()}
}

// WithSingleTransaction declares that every effect of the handler is in the
// transaction that it gives to [Complete]. The guard then writes no claim:
// Complete inserts the record, and fails if a duplicate has. That duplicate's
// answer is then this caller's too. A crash leaves nothing behind, so it never
// leaves the key unknown.
//
// Duplicates on different servers may run the handler at once, and all but one roll
// back. A handler that succeeds without Complete fails its call with Internal, and
// leaves its key unknown, unless the store cannot take that write. The store's
// transactions must be [store.CreatingTx], as pgstore's are.
//
// From Complete until it ends, a pgstore transaction holds an advisory lock on a 64-bit
// hash of the key, so it holds up only its own duplicates. Servers with and without the
// option can share a table. Under package tiered, an answer reaches the cache with its
// first replay.
func WithSingleTransaction() Option {
	return policyOption("WithSingleTransaction", nil, func(p *policy.Policy) { p.SingleTransaction = true })
}

// WithMaxReruns sets how often an unknown key may be run again, under [WithRerun]
// or [WithReconcile]. A call that still breaks is then left for an operator. An
// attempt that ends with [NotExecuted] does not count. By default there is no limit.
func WithMaxReruns(n int) Option {
	var err error
	if n < 0 || n > math.MaxInt32-1 {
		err = fmt.Errorf("%d is not between 0 and %d", n, math.MaxInt32-1)
	}
	return policyOption("WithMaxReruns", err, func(p *policy.Policy) { p.MaxAttempts = n + 1 })
}

// WithReconcile asks fn what happened when a retry finds the outcome unknown.
// Req is the method's request type, or an interface that it satisfies; a [Step]
// has its call's request, and an [Operation] that has none takes any.
// [FromContext] describes the attempt in doubt. An error means that fn cannot
// tell. fn may be called more than once for a key, and from several servers.
// It replaces a wider scope's [WithRerun]. Given for many methods, it applies to
// those whose request it takes; the others' unknown keys wait for an operator.
func WithReconcile[Req any](fn func(ctx context.Context, req Req) (Verdict, error)) Option {
	return Option{policy: policy.Reconcile(policy.NewRequestFunc("WithReconcile", fn, func(v Verdict) policy.Verdict { return v.v }))}
}

// WithRejectDuplicates answers a repeat of a success with AlreadyExists and
// [ReasonDuplicate], with the first response as a status detail. Errors are
// still replayed. Details travel in trailers, which many clients and proxies cap at
// 8 KiB, so this suits small responses. The repeat of a stream gets no messages.
func WithRejectDuplicates() Option {
	return policyOption("WithRejectDuplicates", nil, func(p *policy.Policy) { p.RejectDuplicates = true })
}

// WithKeyFunc takes the key from the request instead of from metadata. Req is
// the method's request type, or an interface that it satisfies. The key is any
// text of up to 16 KiB; [Key] joins parts safely. If fn returns "", metadata is
// read after all. An error refuses the call. Given for many methods, it applies
// to those whose request it takes.
func WithKeyFunc[Req any](fn func(ctx context.Context, req Req) (string, error)) Option {
	return Option{policy: policy.KeyFunc(policy.NewRequestFunc("WithKeyFunc", fn, func(key string) string { return key }))}
}

// WithKeyField reads the key from a top-level string field of the request, such
// as AIP-155's "request_id", as well as from metadata; if they disagree, the
// call is refused. A client fills an empty field in a copy of the request.
// Given for many methods, it applies to those that have the field.
//
// A Go client must know of the field too, from this option or the .proto file. Otherwise
// it sends a random key beside the field's, and is refused. Changing the field can give a
// retry that spans the deploy [ReasonKeyReused].
func WithKeyField(name string) Option {
	return Option{policy: policy.KeyField("WithKeyField", name)}
}

// WithIgnoredFields leaves fields that may differ between retries out of the
// fingerprint. A path such as "meta.sent_at" may pass through messages and
// lists. It replaces a wider scope's list. Given for many methods, each path
// applies to those that have it. Changing the list can give a retry that spans
// the deploy [ReasonKeyReused].
//
// On a client, it names the fields that may differ when a rerun repeats a handler's call.
func WithIgnoredFields(paths ...string) Option {
	return Option{policy: policy.IgnoredFields("WithIgnoredFields", paths)}
}

// WithoutFingerprint lets the key alone identify the operation: a different
// request with the same key gets the first answer, not [ReasonKeyReused].
func WithoutFingerprint() Option {
	return policyOption("WithoutFingerprint", nil, func(p *policy.Policy) { p.NoFingerprint = true })
}

// WithMaxAnswerSize sets the size in bytes above which an answer is not stored.
// The first caller still gets it, and a retry gets [ReasonResultLost]. The
// default is 4 MiB and the most is 256 MiB. Answers that are stored already are
// replayed whatever their size.
func WithMaxAnswerSize(n int) Option {
	var err error
	if n <= 0 || n > 256<<20 {
		err = fmt.Errorf("%d is not between 1 byte and 256 MiB", n)
	}
	return policyOption("WithMaxAnswerSize", err, func(p *policy.Policy) { p.MaxAnswer = n })
}
