package idempotency

import (
	"reflect"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"
	"google.golang.org/protobuf/types/known/emptypb"
)

// asMessage accepts what gRPC's protobuf codec accepts.
func asMessage(v any) (proto.Message, bool) {
	switch m := v.(type) {
	case proto.Message:
		return m, true
	case protoadapt.MessageV1:
		return protoadapt.MessageV2Of(m), true
	default:
		return nil, false
	}
}

// asGoValue undoes asMessage's wrapping of a legacy message.
func asGoValue(m proto.Message) any { return protoadapt.MessageV1Of(m) }

// storedName is the type name that a record needs for m: none if the method's
// descriptor gives it.
func (p *policy) storedName(m proto.Message) protoreflect.FullName {
	name := proto.MessageName(m)
	if p.output != nil && name == p.output.FullName() {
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

// decodeResponse returns a's response in the Go type that the handler would
// have returned.
func (c *call) decodeResponse(a *answer) (proto.Message, error) {
	server := reflect.TypeOf(c.info.Server)
	t := c.policy.responseType.Load()
	if t == nil || t.server != server || t.stored != a.typeName {
		t = &responseType{server, a.typeName, c.findResponseType(server, a.typeName)}
		c.policy.responseType.Store(t)
	}
	m := t.New().Interface()
	return m, proto.UnmarshalOptions{Merge: true, AllowPartial: true}.Unmarshal(a.payload, m)
}

func (c *call) findResponseType(server reflect.Type, name protoreflect.FullName) protoreflect.MessageType {
	output := c.policy.output
	if name == "" && output != nil {
		name = output.FullName()
	}
	// The server's method comes first, since legacy types are in no registry.
	if mt := returnType(server, c.info.FullMethod); mt != nil && (name == "" || mt.Descriptor().FullName() == name) {
		return mt
	}
	if mt, err := protoregistry.GlobalTypes.FindMessageByName(name); err == nil {
		return mt
	}
	if req, ok := asMessage(c.req); ok && output == nil {
		if file := req.ProtoReflect().Descriptor().ParentFile(); file != nil {
			output = file.Messages().ByName(name.Name())
		}
	}
	if output != nil && output.FullName() == name {
		return dynamicpb.NewMessageType(output)
	}
	// As unknown fields, the same bytes reach the client.
	return (*emptypb.Empty)(nil).ProtoReflect().Type()
}

// returnType is the generated type that the server's method returns, or nil.
func returnType(server reflect.Type, fullMethod string) protoreflect.MessageType {
	if server == nil {
		return nil
	}
	_, name := splitMethod(fullMethod)
	method, ok := server.MethodByName(string(name))
	if !ok || method.Type.NumOut() != 2 {
		return nil
	}
	out := method.Type.Out(0)
	if out.Kind() != reflect.Pointer || out == reflect.TypeFor[*dynamicpb.Message]() {
		return nil
	}
	m, ok := asMessage(reflect.New(out.Elem()).Interface())
	if !ok {
		return nil
	}
	return m.ProtoReflect().Type()
}
