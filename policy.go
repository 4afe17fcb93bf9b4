package idempotency

import (
	"errors"
	"fmt"
	"maps"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/idempotency/idempotency/internal/fingerprint"
)

// settings is what policy options set.
type settings struct {
	off, required, rerun, rejectDuplicates, noFingerprint bool

	ttl, lease, wait, grace time.Duration
	maxAnswer               int
	retryable               codeSet
	reconcile               *requestFunc[Verdict]
	keyFunc                 *requestFunc[string]

	keyFieldName string
	ignoredPaths []string
	// Fields that are named for one method must be in its request.
	keyFieldMustExist, ignoredMustExist bool
}

var defaults = settings{
	ttl:       24 * time.Hour,
	lease:     10 * time.Second,
	wait:      5 * time.Second,
	grace:     time.Minute,
	maxAnswer: 4 << 20,
}

// policy is the settings of one method, bound to its message types.
type policy struct {
	settings
	specific bool  // the options being applied are for this method alone
	err      error // the settings do not fit the method

	keyField     protoreflect.FieldNumber // 0 if there is none
	ignore       fingerprint.Ignore
	output       protoreflect.MessageDescriptor // nil if no descriptor of the method is at hand
	responseType atomic.Pointer[responseType]
}

// takesOver reports whether a retry may take an unknown key from its owner.
func (p *policy) takesOver() bool { return p.rerun || p.reconcile != nil }

type codeSet uint32

func (s codeSet) has(code codes.Code) bool { return s&(1<<code) != 0 }

const healthService = "/grpc.health.v1.Health/"

// resolve works out a method's policy. req, if not nil, is one of its requests.
func (c *config) resolve(method string, req any) *policy {
	md := findMethod(method, req)
	declared, schemaErr := schemaOptions(md)
	service := method[:strings.LastIndexByte(method, '/')+1]
	forService, serviceNamed := c.named[service+"*"]
	forMethod, methodNamed := c.named[method]

	p := &policy{settings: defaults}
	apply := func(opts []Option, named, specific bool) {
		p.off, p.specific = p.off && !named, specific
		for _, opt := range opts {
			opt.policy(p)
		}
	}
	apply(c.all, false, false)
	apply(declared, declared != nil, true)
	offBySchema := declared != nil && p.off || declared == nil && hasNoSideEffects(md)
	apply(forService, serviceNamed, false)
	p.off = p.off || offBySchema || service == healthService && !serviceNamed
	apply(forMethod, methodNamed, true)

	var input protoreflect.MessageDescriptor
	if md != nil {
		input, p.output = md.Input(), md.Output()
	} else if m, ok := asMessage(req); ok {
		input = m.ProtoReflect().Descriptor()
	}
	err := schemaErr
	if err == nil && !p.off {
		err = p.bind(input, req)
	}
	if err != nil {
		p.off, p.err = false, fmt.Errorf("%s: %w", method, err)
	}
	return p
}

// bind fits the settings to as much of the request's type as is known.
func (p *policy) bind(input protoreflect.MessageDescriptor, req any) error {
	if req != nil {
		if err := errors.Join(p.keyFunc.check(req), p.reconcile.check(req)); err != nil {
			return err
		}
	}
	if input == nil {
		return nil
	}
	p.ignore = fingerprint.Ignore{}
	for _, path := range p.ignoredPaths {
		if err := p.ignore.Add(input, path); err != nil && p.ignoredMustExist {
			return fmt.Errorf("ignored field %w", err)
		}
	}
	if p.keyFieldName == "" {
		return nil
	}
	if fd := stringField(input, p.keyFieldName); fd != nil {
		// The field may spell one key in several ways, or leave it to metadata.
		p.keyField, p.ignore[fd.Number()] = fd.Number(), nil
	} else if p.keyFieldMustExist {
		return fmt.Errorf("key field: %s has no string field %q", input.FullName(), p.keyFieldName)
	}
	return nil
}

func stringField(md protoreflect.MessageDescriptor, name string) protoreflect.FieldDescriptor {
	if fd := fingerprint.Field(md, name); fd != nil && fd.Kind() == protoreflect.StringKind && !fd.IsList() {
		return fd
	}
	return nil
}

// maxCachedPolicies bounds the cache in a proxy, whose callers choose the names.
const maxCachedPolicies = 4096

// policies remembers each method's policy. Reading it takes no lock.
type policies struct {
	mu    sync.Mutex
	known atomic.Pointer[map[string]*policy]
}

func (ps *policies) lookup(c *config, method string, req any) *policy {
	if known := ps.known.Load(); known != nil {
		if p := (*known)[method]; p != nil {
			return p
		}
	}
	p := c.resolve(method, req)
	ps.mu.Lock()
	defer ps.mu.Unlock()
	grown := map[string]*policy{method: p}
	if known := ps.known.Load(); known != nil {
		if len(*known) >= maxCachedPolicies {
			return p
		}
		maps.Copy(grown, *known)
	}
	ps.known.Store(&grown)
	return p
}
