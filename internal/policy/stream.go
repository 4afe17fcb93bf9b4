package policy

import (
	"errors"
	"fmt"
	"reflect"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"
)

var errClientStream = errors.New("the method is client-streaming, and only unary and server-streaming methods can be guarded")

var errResumeStream = errors.New("WithResume: a stream cannot be resumed")

// ForStream is [Set.For] for a server stream, whose request has not been read
// yet. server is the service's implementation, or nil on a client.
func (s *Set) ForStream(method string, server any) *Policy {
	if p := s.streams.Snapshot()[method]; p != nil {
		return p
	}
	var req any
	mt := requestType(reflect.TypeOf(server), method)
	if mt != nil {
		req = AsGoValue(mt.New().Interface())
	}
	p := s.Resolve(method, req)
	p.SingleTransaction = false // which a wider scope gave for its unary methods
	if p.Resume != nil {
		p.Err = fmt.Errorf("%s: %w", method, errResumeStream)
	}
	p.request = mt
	if mt == nil && p.Err == nil {
		p.Err = fmt.Errorf("%s: the type of the stream's request is unknown; link in its service's descriptor", method)
	}
	p, _ = s.streams.Add(method, p, maxCached)
	return p
}

// NewRequest returns an empty request. p is from [Set.ForStream], and has no Err.
func (p *Policy) NewRequest() any { return AsGoValue(p.request.New().Interface()) }

// requestType is the type in which a server stream's handler takes its request, or nil.
func requestType(server reflect.Type, fullMethod string) protoreflect.MessageType {
	// The server's method comes first, since legacy types are in no registry.
	if method := methodType(server, fullMethod); method != nil && method.NumIn() == 3 {
		if mt := generatedType(method.In(1)); mt != nil {
			return mt
		}
	}
	md := findMethod(fullMethod, nil)
	if md == nil {
		return nil
	}
	if mt, err := protoregistry.GlobalTypes.FindMessageByName(md.Input().FullName()); err == nil {
		return mt
	}
	return dynamicpb.NewMessageType(md.Input())
}
