package idempotency

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
)

// Option is a setting of a guard or of a client. A policy option applies to all
// methods, or inside [ForMethod] to some; the others say that they are
// guard-wide. A client heeds [Off], [WithKeyField] and [WithKeyHeader] and
// passes over the rest, so one list can serve both sides.
type Option struct {
	name   string
	err    error
	policy func(*policy)
	guard  func(*config) error
}

func policyOption(name string, err error, set func(*policy)) Option {
	return Option{name: name, err: err, policy: set}
}

const (
	maxDuration    = 10 * 365 * 24 * time.Hour
	maxAnswerLimit = 256 << 20
)

func checkDuration(d, least time.Duration) error {
	if d < least || d > maxDuration {
		return fmt.Errorf("%v is not between %v and ten years", d, least)
	}
	return nil
}

func checkGiven(given bool) error {
	if !given {
		return errors.New("the argument is nil")
	}
	return nil
}

// ForMethod applies policy options to one method, "/pkg.Service/Method", or to
// a service, "/pkg.Service/*". A method's options override its service's, which
// override the policy in its .proto file, which overrides those for all methods.
//
// Naming a method turns it on, even if it is a health check or is marked
// NO_SIDE_EFFECTS. Naming a service leaves off the methods that their schema
// turns off.
func ForMethod(name string, opts ...Option) Option {
	return Option{name: fmt.Sprintf("ForMethod(%q)", name), guard: func(c *config) error {
		if err := checkPolicyOptions(opts); err != nil {
			return err
		}
		c.named[name] = append(c.named[name], opts...)
		return nil
	}}
}

// Off switches the guard off: no key is made, and one that arrives is not read.
func Off() Option {
	return policyOption("Off", nil, func(p *policy) { p.off = true })
}

// WithDefaults drops the options that came before it or from a wider scope.
// It is the way for a method to opt out of, say, a server-wide [WithRequiredKey].
func WithDefaults() Option {
	return policyOption("WithDefaults", nil, func(p *policy) { p.settings = defaults })
}

// WithRequiredKey refuses a call that has no key. By default such a call goes
// straight to the handler.
func WithRequiredKey() Option {
	return policyOption("WithRequiredKey", nil, func(p *policy) { p.required = true })
}

// WithTTL sets how long an answer is kept, from completion. After that, the
// key is new again. The default is 24 hours.
func WithTTL(d time.Duration) Option {
	return policyOption("WithTTL", checkDuration(d, time.Millisecond), func(p *policy) { p.ttl = d })
}

// WithLease sets how long a silent owner counts as alive. The guard renews the
// lease while the handler runs, so it does not limit the handler's time. The
// default is 10 seconds.
func WithLease(d time.Duration) Option {
	return policyOption("WithLease", checkDuration(d, time.Millisecond), func(p *policy) { p.lease = d })
}

// WithWait sets how long a duplicate waits for the running call's answer; it
// stops just before its own deadline. Zero refuses it at once. The default is
// 5 seconds.
func WithWait(d time.Duration) Option {
	return policyOption("WithWait", checkDuration(d, 0), func(p *policy) { p.wait = d })
}

// WithGrace sets how long a handler outlives its caller's cancellation or
// deadline. Keep it above the slowest handler: one that fails after the grace
// leaves its key unknown. The default is 1 minute.
func WithGrace(d time.Duration) Option {
	return policyOption("WithGrace", checkDuration(d, 0), func(p *policy) { p.grace = d })
}

// WithRetryableCodes lists the handler's error codes that always mean that
// nothing happened, as if they were [NotExecuted]. By default there are none.
func WithRetryableCodes(retryable ...codes.Code) Option {
	var err error
	var set codeSet
	for _, code := range retryable {
		if code == codes.OK || code > codes.Unauthenticated {
			err = fmt.Errorf("%v is not an error code", code)
		}
		set |= 1 << code
	}
	return policyOption("WithRetryableCodes", err, func(p *policy) { p.retryable = set })
}

// WithRerun runs the handler again when a retry finds the outcome unknown. It
// is for handlers that are safe to repeat, such as those that use [Complete].
// It replaces a wider scope's [WithReconcile].
func WithRerun() Option {
	return policyOption("WithRerun", nil, func(p *policy) { p.rerun, p.reconcile = true, nil })
}

// WithReconcile asks fn what happened when a retry finds the outcome unknown.
// Req is the method's request type, or an interface that it satisfies, and
// [FromContext] describes the attempt in doubt. An error means that fn cannot
// tell. fn may be called more than once for a key, and from several servers.
// It replaces a wider scope's [WithRerun].
func WithReconcile[Req any](fn func(ctx context.Context, req Req) (Verdict, error)) Option {
	return policyOption("WithReconcile", checkGiven(fn != nil), func(p *policy) {
		p.rerun, p.reconcile = false, newRequestFunc("WithReconcile", fn)
	})
}

// WithRejectDuplicates answers a repeat of a success with AlreadyExists and
// [ReasonDuplicate], with the first response as a status detail. Errors are
// still replayed.
func WithRejectDuplicates() Option {
	return policyOption("WithRejectDuplicates", nil, func(p *policy) { p.rejectDuplicates = true })
}

// WithKeyFunc takes the key from the request instead of from metadata. Req is
// the method's request type, or an interface that it satisfies. The key is any
// text of up to 16 KiB; [Key] joins parts safely. If fn returns "", metadata is
// read after all. An error refuses the call.
func WithKeyFunc[Req any](fn func(ctx context.Context, req Req) (string, error)) Option {
	return policyOption("WithKeyFunc", checkGiven(fn != nil), func(p *policy) {
		p.keyFieldName, p.keyFunc = "", newRequestFunc("WithKeyFunc", fn)
	})
}

// WithKeyField reads the key from a top-level string field of the request, such
// as AIP-155's "request_id", as well as from metadata; if they disagree, the
// call is refused. A client fills an empty field in a copy of the request.
// Given for many methods, it applies to those that have the field.
func WithKeyField(name string) Option {
	var err error
	if strings.TrimSpace(name) == "" {
		err = errors.New("the name is empty")
	}
	return policyOption("WithKeyField", err, func(p *policy) {
		p.keyFieldName, p.keyFunc, p.keyFieldMustExist = name, nil, p.specific
	})
}

// WithIgnoredFields leaves fields that may differ between retries out of the
// fingerprint. A path such as "meta.sent_at" may pass through messages and
// lists. It replaces a wider scope's list. Given for many methods, each path
// applies to those that have it.
func WithIgnoredFields(paths ...string) Option {
	var err error
	if slices.ContainsFunc(paths, func(path string) bool { return strings.TrimSpace(path) == "" }) {
		err = errors.New("a path is empty")
	}
	return policyOption("WithIgnoredFields", err, func(p *policy) {
		p.ignoredPaths, p.ignoredMustExist = paths, p.specific
	})
}

// WithoutFingerprint lets the key alone identify the operation: a different
// request with the same key gets the first answer, not [ReasonKeyReused].
func WithoutFingerprint() Option {
	return policyOption("WithoutFingerprint", nil, func(p *policy) { p.noFingerprint = true })
}

// WithMaxAnswerSize sets the size in bytes above which an answer is not stored.
// The first caller still gets it, and a retry gets [ReasonResultLost]. The
// default is 4 MiB and the most is 256 MiB.
func WithMaxAnswerSize(n int) Option {
	var err error
	if n <= 0 || n > maxAnswerLimit {
		err = fmt.Errorf("%d is not between 1 byte and 256 MiB", n)
	}
	return policyOption("WithMaxAnswerSize", err, func(p *policy) { p.maxAnswer = n })
}

// requestFunc is a user's function of one request type.
type requestFunc[T any] struct {
	option  string
	accepts func(req any) bool
	call    func(ctx context.Context, req any) (T, error)
}

func newRequestFunc[Req, T any](option string, fn func(context.Context, Req) (T, error)) *requestFunc[T] {
	return &requestFunc[T]{
		option:  option,
		accepts: func(req any) bool { _, ok := req.(Req); return ok },
		call:    func(ctx context.Context, req any) (T, error) { return fn(ctx, req.(Req)) },
	}
}

// check passes if there is no function.
func (f *requestFunc[T]) check(req any) error {
	if f != nil && !f.accepts(req) {
		return fmt.Errorf("%s: the function does not take the method's request, a %T", f.option, req)
	}
	return nil
}
