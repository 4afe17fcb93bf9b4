// Package policy works out how each method is guarded: it merges the options
// given in Go with those in the method's descriptor, and fits the result to the
// method's message types.
package policy

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/fingerprint"
	"github.com/idempotency/idempotency/internal/wire"
)

// Settings is what options set.
type Settings struct {
	engine.Policy
	Off, Required, RejectDuplicates, NoFingerprint, ObserveOnly bool

	MaxAnswer  int
	Retryable  wire.Codes
	Reconciler *RequestFunc[Verdict]
	KeyFunc    *RequestFunc[string]
	// Resume is set if servers resume the method's calls. It gives a request's stored form.
	Resume *RequestFunc[[]byte]

	keyFieldName string
	ignoredPaths []string
	// What is given for one method must fit its request. What is given for many
	// applies to those that it fits.
	keyFieldMustFit, ignoredMustFit, reconcilerMustFit, keyFuncMustFit bool
}

// Defaults are the settings before any option.
var Defaults = Settings{
	Policy:    engine.Policy{TTL: 24 * time.Hour, UnknownTTL: 30 * 24 * time.Hour, Lease: 10 * time.Second, Wait: 5 * time.Second, Grace: time.Minute, MaxAbandoned: 50},
	MaxAnswer: 4 << 20,
}

// Verdict is what a reconciler returns. Err says that it is malformed.
type Verdict struct {
	Finding  engine.Finding
	Response any
	Status   *status.Status
	Err      error
}

// Policy is the settings of one method, fitted to its message types.
type Policy struct {
	Settings
	// Err says that the settings do not fit the method.
	Err error
	// KeyField is 0 if there is none.
	KeyField protoreflect.FieldNumber
	Ignore   fingerprint.Ignore
	// Output is nil if no descriptor of the method is at hand.
	Output protoreflect.MessageDescriptor
	// Streams says that the descriptor has a stream of responses.
	Streams bool
	// Named says that the method itself has a policy, in Go or in its descriptor.
	Named bool

	method       string
	name         string                   // from WithName; not a setting, so that WithDefaults leaves it
	shared       bool                     // another method has the same records
	request      protoreflect.MessageType // of a stream
	specific     bool                     // the options being applied are for this method alone
	responseType atomic.Pointer[responseType]
	step         atomic.Pointer[Policy]
}

// With returns p with further options, for a call whose request is req.
func (p *Policy) With(opts []Option, req any) *Policy {
	if len(opts) == 0 && p.Reconciler.takesValue(req) && p.Resume.takesValue(req) {
		return p
	}
	q := &Policy{Settings: p.Settings, Output: p.Output, method: p.method, specific: true}
	for _, opt := range opts {
		opt.Set(q)
	}
	if q.name != "" {
		q.Err = errNameMisplaced
	}
	q.name, q.shared = p.name, p.shared
	var input protoreflect.MessageDescriptor
	if m, ok := AsMessage(req); ok {
		input = m.ProtoReflect().Descriptor()
	}
	if !q.Resume.takesValue(req) {
		q.Err = q.Resume.misfit()
	} else if p.Resume != nil {
		q.Err = errors.New("WithResume: a server that resumes the call would lack these options; give them in ForMethod")
	}
	q.Err = cmp.Or(p.Err, q.Err, q.bind(input, req, q.Reconciler.takesValue(req)))
	return q
}

// ForStep returns the policy of a step of p's calls, before its own options. It
// runs at most once, and ends with its handler's context.
func (p *Policy) ForStep() *Policy {
	step := p.step.Load()
	if step == nil {
		step = &Policy{Settings: Defaults}
		step.TTL, step.Lease, step.Wait, step.Grace, step.MaxAnswer = p.TTL, p.Lease, p.Wait, 0, p.MaxAnswer
		step.UnknownTTL, step.Retryable = p.UnknownTTL, p.Retryable
		p.step.Store(step)
	}
	return step
}

// bind fits the settings to as much of the request's type as is known.
func (p *Policy) bind(input protoreflect.MessageDescriptor, req any, reconcilerFits bool) error {
	if !reconcilerFits {
		if p.reconcilerMustFit {
			return p.Reconciler.misfit()
		}
		p.Reconciler, p.Recovery = nil, engine.Refuse
	}
	switch {
	case p.Resume == nil:
	case p.Streams:
		return errResumeStream
	case p.SingleTransaction:
		return errors.New("WithResume and WithSingleTransaction exclude each other; give the latter to a step")
	case !p.Resume.takes(input, req):
		return p.Resume.misfit()
	}
	if !p.KeyFunc.takes(input, req) {
		// A function that fits no linked method is a mistake, and would leave calls without a
		// key. It may be meant for a service that is not linked, so this waits for a request.
		if p.keyFuncMustFit || req != nil && !p.KeyFunc.surelyTakesAny(linkedMethods()) {
			return p.KeyFunc.misfit()
		}
		p.KeyFunc = nil
	}
	if input == nil {
		return nil
	}
	p.Ignore = fingerprint.Ignore{}
	for _, path := range p.ignoredPaths {
		if err := p.Ignore.Add(input, path); err != nil && p.ignoredMustFit {
			return fmt.Errorf("ignored field %w", err)
		}
	}
	if p.keyFieldName == "" {
		return nil
	}
	if fd := stringField(input, p.keyFieldName); fd != nil {
		// The field may spell one key in several ways, or leave it to metadata.
		p.KeyField, p.Ignore[fd.Number()] = fd.Number(), nil
	} else if p.keyFieldMustFit {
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

// Observes reports whether calls are observed, and so run without the guard.
func (s *Settings) Observes() bool { return s.ObserveOnly && !s.Off }

// NamesFields reports whether the settings name any field of a protobuf request.
func (s *Settings) NamesFields() bool { return s.keyFieldName != "" || len(s.ignoredPaths) > 0 }

// KeyInField returns the text of req's key field, if it has one.
func (p *Policy) KeyInField(req any) string {
	if p.KeyField == 0 {
		return ""
	}
	m, ok := AsMessage(req)
	if !ok {
		return ""
	}
	msg := m.ProtoReflect()
	if fd := msg.Descriptor().Fields().ByNumber(p.KeyField); fd != nil && msg.Has(fd) {
		return msg.Get(fd).String()
	}
	return ""
}

// WithKeyInField returns a shallow copy of req with its key field set.
func (p *Policy) WithKeyInField(req any, key string) any {
	m, ok := AsMessage(req)
	if !ok {
		return req
	}
	from := m.ProtoReflect()
	to := from.New()
	for fd, v := range from.Range {
		to.Set(fd, v)
	}
	to.SetUnknown(from.GetUnknown())
	to.Set(to.Descriptor().Fields().ByNumber(p.KeyField), protoreflect.ValueOfString(key))
	return AsGoValue(to.Interface())
}

// CheckResponse returns an error unless resp can be the method's response. server
// is the service's implementation, or nil.
func (p *Policy) CheckResponse(server, resp any) error {
	m, ok := AsMessage(resp)
	if !ok || !m.ProtoReflect().IsValid() {
		return fmt.Errorf("the response is nil or no protobuf message: %T", resp)
	}
	want := p.Output
	if want == nil {
		if mt := returnType(reflect.TypeOf(server), p.method); mt != nil {
			want = mt.Descriptor()
		}
	}
	if got := proto.MessageName(m); want != nil && got != want.FullName() {
		return fmt.Errorf("%s returns a %s, not a %s", p.method, want.FullName(), got)
	}
	return nil
}

// StoredName is the type name that a record needs for m: none if the method's
// descriptor gives it.
func (p *Policy) StoredName(m proto.Message) protoreflect.FullName {
	name := proto.MessageName(m)
	if p.Output != nil && name == p.Output.FullName() {
		return ""
	}
	return name
}

// responseType is the message type last used to replay a method's response.
type responseType struct {
	server reflect.Type
	stored protoreflect.FullName
	protoreflect.MessageType
}

// NewResponse returns an empty message of the Go type in which the handler
// would have returned a response with the stored name.
func (p *Policy) NewResponse(server, req any, stored protoreflect.FullName) proto.Message {
	t, serverType := p.responseType.Load(), reflect.TypeOf(server)
	if t == nil || t.server != serverType || t.stored != stored {
		t = &responseType{serverType, stored, p.findResponseType(serverType, req, stored)}
		p.responseType.Store(t)
	}
	return t.New().Interface()
}

func (p *Policy) findResponseType(server reflect.Type, req any, name protoreflect.FullName) protoreflect.MessageType {
	output := p.Output
	if p.shared && (output != nil || returnType(server, p.method) != nil) {
		name = "" // which may be the other method's type
	}
	if name == "" && output != nil {
		name = output.FullName()
	}
	// The server's method comes first, since legacy types are in no registry.
	if mt := returnType(server, p.method); mt != nil && (name == "" || mt.Descriptor().FullName() == name) {
		return mt
	}
	if mt, err := protoregistry.GlobalTypes.FindMessageByName(name); err == nil {
		return mt
	}
	if file := fileOf(req); file != nil && output == nil {
		output = file.Messages().ByName(name.Name())
	}
	if output != nil && output.FullName() == name {
		return dynamicpb.NewMessageType(output)
	}
	// As unknown fields, the same bytes reach the client.
	return (*emptypb.Empty)(nil).ProtoReflect().Type()
}

// checkKeyField catches a misspelt key field in options for many methods, which
// would leave their calls without a key.
func (p *Policy) checkKeyField(methods []protoreflect.MethodDescriptor) error {
	fits := func(md protoreflect.MethodDescriptor) bool { return stringField(md.Input(), p.keyFieldName) != nil }
	if p.keyFieldName != "" && !slices.ContainsFunc(methods, fits) {
		return fmt.Errorf("WithKeyField: no request has a string field %q; "+
			"name a service with ForMethod if its descriptor is not linked in", p.keyFieldName)
	}
	return nil
}
