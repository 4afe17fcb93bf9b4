package policy

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"

	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/idempotency/idempotency/internal/cow"
)

// HealthService starts the names of the health service's methods.
const HealthService = "/grpc.health.v1.Health/"

// ReflectionServices starts the names of the reflection services' methods.
const ReflectionServices = "/grpc.reflection."

// maxCached bounds the cache in a proxy, whose callers choose the names.
const maxCached = 4096

// Set is all of a guard's or a client's policy options. It is safe for
// concurrent use once its fields are filled in.
type Set struct {
	// All is for every method.
	All []Option
	// Named is by "/pkg.Service/Method" or "/pkg.Service/*".
	Named map[string][]Option

	cache, streams cow.Map[string, *Policy]
	known          known
}

// For is [Set.Resolve], remembered.
func (s *Set) For(method string, req any) *Policy {
	p := s.cache.Snapshot()[method]
	if p == nil {
		p, _ = s.cache.Add(method, s.Resolve(method, req), maxCached)
	}
	return p
}

// Resolve works out a method's policy. req, if not nil, is one of its requests.
// From weakest to strongest: all methods, the descriptor, the service, the method.
func (s *Set) Resolve(method string, req any) *Policy {
	md := findMethod(method, req)
	declared, err := declaredOptions(md)
	service, _ := cutMethod(method)
	forService, serviceNamed := s.Named[service+"*"]
	forMethod, methodNamed := s.Named[method]

	p := &Policy{Settings: Defaults, Named: methodNamed || declared != nil || err != nil, method: method}
	apply := func(opts []Option, named, specific bool) {
		p.Off, p.specific = p.Off && !named, specific
		for _, opt := range opts {
			opt.Set(p)
		}
	}
	apply(s.All, false, false)
	apply(declared, declared != nil, true)
	offBySchema := declared != nil && p.Off || declared == nil && isRead(method, md)
	apply(forService, serviceNamed, false)
	p.Off = p.Off || offBySchema || service == HealthService && !serviceNamed
	apply(forMethod, methodNamed, true)
	p.name = s.RecordName(method)
	p.shared = len(s.sharing(p.name)) > 1

	var input protoreflect.MessageDescriptor
	if md != nil {
		input, p.Output, p.Streams = md.Input(), md.Output(), md.IsStreamingServer()
	} else if m, ok := AsMessage(req); ok {
		input = m.ProtoReflect().Descriptor()
	}
	if err == nil && !p.Off {
		err = p.bind(input, req, p.Reconciler.takes(input, req))
	}
	if err != nil {
		p.Off, p.Err = false, fmt.Errorf("%s: %w", method, err)
	}
	return p
}

var methodName = regexp.MustCompile(`^/[^/*\s]+/([^/*\s]+|\*)$`)

// Check checks the options, and each name against the services that are linked
// into the program. Any other service may be hand-written or dynamic.
func (s *Set) Check() error {
	if err := CheckOptions(s.All); err != nil {
		return err
	}
	if merge(s.All).name != "" {
		return errNameMisplaced
	}
	if err := merge(s.All).checkKeyField(linkedMethods()); err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(s.Named)) {
		if err := s.checkName(name); err != nil {
			return fmt.Errorf("ForMethod(%q): %w", name, err)
		}
	}
	return nil
}

// CheckDescriptors finds a bad policy option in any service that is linked in.
func (s *Set) CheckDescriptors() error {
	var errs []error
	for _, md := range linkedMethods() {
		if opts, err := declaredOptions(md); opts != nil || err != nil {
			errs = append(errs, s.Resolve(fullMethodName(md), nil).Err)
		}
	}
	return errors.Join(errs...)
}

func (s *Set) checkName(name string) error {
	if !methodName.MatchString(name) {
		return errors.New(`the name is not of the form "/pkg.Service/Method" or "/pkg.Service/*"`)
	}
	if err := CheckOptions(s.Named[name]); err != nil {
		return err
	}
	if err := s.checkRename(name); err != nil {
		return err
	}
	service, method := splitMethod(name)
	switch sd := findService(service); {
	case sd == nil:
		return nil
	case method == "*":
		return s.checkService(merge(s.Named[name]), methodsOf(sd))
	case sd.Methods().ByName(method) == nil:
		return fmt.Errorf("%s has no method %s", service, method)
	default:
		p := s.Resolve(name, nil)
		if !p.Off && p.Err == nil && sd.Methods().ByName(method).IsStreamingClient() {
			return errClientStream
		}
		if p.Streams && merge(s.Named[name]).SingleTransaction {
			return errors.New("WithSingleTransaction: a stream's answer cannot be committed in a transaction")
		}
		return p.Err
	}
}

// checkService fails if something given for a whole service fits none of its methods.
func (s *Set) checkService(given *Policy, methods []protoreflect.MethodDescriptor) error {
	switch {
	case !given.KeyFunc.takesAny(methods):
		return given.KeyFunc.misfit()
	case !given.Reconciler.takesAny(methods):
		return given.Reconciler.misfit()
	}
	errs := []error{given.checkKeyField(methods)}
	for _, md := range methods {
		if !md.IsStreamingClient() && !md.IsStreamingServer() {
			errs = append(errs, s.Resolve(fullMethodName(md), nil).Err)
		}
	}
	return errors.Join(errs...)
}

func merge(opts []Option) *Policy {
	var p Policy
	for _, opt := range opts {
		opt.Set(&p)
	}
	return &p
}
