package policy

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/idempotency/idempotency/internal/engine"
)

// Option is one setting of a policy. Err says that its argument is bad.
type Option struct {
	Name string
	Err  error
	Set  func(*Policy)
}

// CheckOptions finds a bad option in a list, or two that exclude each other.
func CheckOptions(opts []Option) error {
	for _, opt := range opts {
		if opt.Err != nil {
			return fmt.Errorf("%s: %w", opt.Name, opt.Err)
		}
	}
	has := func(name string) bool {
		return slices.ContainsFunc(opts, func(opt Option) bool { return opt.Name == name })
	}
	for _, pair := range [][2]string{{"WithRerun", "WithReconcile"}, {"WithResume", "WithReconcile"}, {"WithKeyFunc", "WithKeyField"}} {
		if has(pair[0]) && has(pair[1]) {
			return fmt.Errorf("%s and %s exclude each other", pair[0], pair[1])
		}
	}
	return nil
}

// CheckDuration fails unless d is between least and ten years.
func CheckDuration(d, least time.Duration) error {
	if d < least || d > 10*365*24*time.Hour {
		return fmt.Errorf("%v is not between %v and ten years", d, least)
	}
	return nil
}

// The options that a descriptor can give too, or that depend on how many
// methods they are given for. Each is documented where it is exported to users.

// TTL sets [engine.Policy.TTL].
func TTL(name string, d time.Duration) Option {
	return Option{name, CheckDuration(d, time.Millisecond), func(p *Policy) { p.TTL = d }}
}

// Lease sets [engine.Policy.Lease].
func Lease(name string, d time.Duration) Option {
	return Option{name, CheckDuration(d, time.Millisecond), func(p *Policy) { p.Lease = d }}
}

// Wait sets [engine.Policy.Wait].
func Wait(name string, d time.Duration) Option {
	return Option{name, CheckDuration(d, 0), func(p *Policy) { p.Wait = d }}
}

// Grace sets [engine.Policy.Grace].
func Grace(name string, d time.Duration) Option {
	return Option{name, CheckDuration(d, 0), func(p *Policy) { p.Grace = d }}
}

// Off switches the guard off.
func Off() Option { return Option{"Off", nil, func(p *Policy) { p.Off = true }} }

// Rerun replaces a wider scope's reconciler.
func Rerun() Option {
	return Option{"WithRerun", nil, func(p *Policy) { p.Recovery, p.Reconciler = engine.Rerun, nil }}
}

// Reconcile replaces a wider scope's rerun.
func Reconcile(f *RequestFunc[Verdict]) Option {
	return Option{f.option, f.err, func(p *Policy) {
		p.Recovery, p.Reconciler, p.reconcilerMustFit, p.Resume = engine.Reconcile, f, p.specific, nil
	}}
}

// Resume is [Rerun], with the servers as the retrying client. f encodes a request.
func Resume(f *RequestFunc[[]byte], err error) Option {
	return Option{f.option, err, func(p *Policy) { p.Recovery, p.Reconciler, p.Resume = engine.Rerun, nil, f }}
}

// KeyFunc replaces a wider scope's key field.
func KeyFunc(f *RequestFunc[string]) Option {
	return Option{f.option, f.err, func(p *Policy) { p.keyFieldName, p.KeyFunc, p.keyFuncMustFit = "", f, p.specific }}
}

// KeyField replaces a wider scope's key function.
func KeyField(name, field string) Option {
	var err error
	if strings.TrimSpace(field) == "" {
		err = errors.New("the name is empty")
	}
	return Option{name, err, func(p *Policy) { p.keyFieldName, p.KeyFunc, p.keyFieldMustFit = field, nil, p.specific }}
}

// IgnoredFields replaces a wider scope's list.
func IgnoredFields(name string, paths []string) Option {
	var err error
	if slices.ContainsFunc(paths, func(path string) bool { return strings.TrimSpace(path) == "" }) {
		err = errors.New("a path is empty")
	}
	return Option{name, err, func(p *Policy) { p.ignoredPaths, p.ignoredMustFit = paths, p.specific }}
}

// RequestFunc is a user's function of one request type.
type RequestFunc[T any] struct {
	// Call must be given a request that the function takes.
	Call func(ctx context.Context, req any) (T, error)

	option  string
	err     error
	request reflect.Type
	accepts func(req any) bool
}

// NewRequestFunc wraps the function that was given to the named option. convert
// turns its result into the one that is kept.
func NewRequestFunc[Req, R, T any](option string, fn func(context.Context, Req) (R, error), convert func(R) T) *RequestFunc[T] {
	f := &RequestFunc[T]{
		option:  option,
		request: reflect.TypeFor[Req](),
		accepts: func(req any) bool { _, ok := req.(Req); return ok },
		Call: func(ctx context.Context, req any) (T, error) {
			typed, _ := req.(Req) // zero for an operation that has no request
			result, err := fn(ctx, typed)
			return convert(result), err
		},
	}
	if fn == nil {
		f.err = errors.New("the argument is nil")
	}
	return f
}

// takes reports whether f, if there is one, can be given req. With no req, it
// tries the two Go types that a server might give input in; if those are not
// known either, it reports true.
func (f *RequestFunc[T]) takes(input protoreflect.MessageDescriptor, req any) bool {
	if f == nil || req != nil || input == nil {
		return f == nil || req == nil || f.accepts(req)
	}
	fits, known := f.fit(input)
	return fits || !known
}

// fit reports whether f takes input as a dynamic or a generated message, and
// whether a generated one is linked in.
func (f *RequestFunc[T]) fit(input protoreflect.MessageDescriptor) (fits, known bool) {
	mt, err := protoregistry.GlobalTypes.FindMessageByName(input.FullName())
	return f.accepts(dynamicpb.NewMessage(input)) || err == nil && f.accepts(AsGoValue(mt.New().Interface())), err == nil
}

// surelyTakesAny is takesAny, but a request whose Go type is not linked in does not count.
func (f *RequestFunc[T]) surelyTakesAny(methods []protoreflect.MethodDescriptor) bool {
	return slices.ContainsFunc(methods, func(md protoreflect.MethodDescriptor) bool {
		fits, _ := f.fit(md.Input())
		return fits
	})
}

// takesValue is for a request that may be nil, which only a function of an
// interface takes.
func (f *RequestFunc[T]) takesValue(req any) bool {
	return f == nil || f.accepts(req) || req == nil && f.request.Kind() == reflect.Interface
}

func (f *RequestFunc[T]) takesAny(methods []protoreflect.MethodDescriptor) bool {
	return f == nil || slices.ContainsFunc(methods, func(md protoreflect.MethodDescriptor) bool { return f.takes(md.Input(), nil) })
}

func (f *RequestFunc[T]) misfit() error {
	return fmt.Errorf("%s: the function takes a %v, which is not the method's request", f.option, f.request)
}
