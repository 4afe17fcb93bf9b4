package idempotency

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"

	"google.golang.org/protobuf/reflect/protoreflect"
)

var methodName = regexp.MustCompile(`^/[^/*\s]+/([^/*\s]+|\*)$`)

// checkNames checks each name given to ForMethod against the services that are
// linked into the program. Any other service may be hand-written or dynamic.
func (c *config) checkNames() error {
	if err := checkKeyField(c.all, linkedMethods()); err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(c.named)) {
		if err := c.checkName(name); err != nil {
			return fmt.Errorf("ForMethod(%q): %w", name, err)
		}
	}
	return nil
}

func (c *config) checkName(name string) error {
	if !methodName.MatchString(name) {
		return errors.New(`the name is not of the form "/pkg.Service/Method" or "/pkg.Service/*"`)
	}
	if err := checkPolicyOptions(c.named[name]); err != nil {
		return err
	}
	service, method := splitMethod(name)
	sd := findService(service)
	switch {
	case sd == nil:
		return nil
	case method == "*":
		errs := []error{checkKeyField(c.named[name], methodsOf(sd))}
		for _, md := range methodsOf(sd) {
			if !isStreaming(md) {
				errs = append(errs, c.checkMethod(md))
			}
		}
		return errors.Join(errs...)
	case sd.Methods().ByName(method) == nil:
		return fmt.Errorf("%s has no method %s", service, method)
	default:
		return c.checkMethod(sd.Methods().ByName(method))
	}
}

func (c *config) checkMethod(md protoreflect.MethodDescriptor) error {
	p := c.resolve(fullMethodName(md), nil)
	switch {
	case p.off || p.err != nil:
		return p.err
	case isStreaming(md):
		return errStreaming
	default:
		return errors.Join(checkRequestFunc(p.keyFunc, md), checkRequestFunc(p.reconcile, md))
	}
}

// checkKeyField catches a misspelt key field in options for many methods, which
// would leave their calls without a key.
func checkKeyField(opts []Option, methods []protoreflect.MethodDescriptor) error {
	var p policy
	for _, opt := range opts {
		opt.policy(&p)
	}
	fits := func(md protoreflect.MethodDescriptor) bool { return stringField(md.Input(), p.keyFieldName) != nil }
	if p.keyFieldName != "" && !slices.ContainsFunc(methods, fits) {
		return fmt.Errorf("WithKeyField: no request has a string field %q; "+
			"name a service with ForMethod if its descriptor is not linked in", p.keyFieldName)
	}
	return nil
}
