package idempotency

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/idempotency/idempotency/internal/core"
	"github.com/idempotency/idempotency/internal/envelope"
	"github.com/idempotency/idempotency/internal/jsonvalue"
	"github.com/idempotency/idempotency/internal/policy"
)

// A function's result is stored as a protobuf message if it is one, and otherwise as JSON.

var messageInterfaces = [...]reflect.Type{reflect.TypeFor[proto.Message](), reflect.TypeFor[protoadapt.MessageV1]()}

// isMessageType reports whether every value of t is a protobuf message. A struct that only
// embeds one has its methods, but would lose its other fields.
func isMessageType(t reflect.Type) bool {
	hasMethods := func(t reflect.Type) bool { return t != nil && slices.ContainsFunc(messageInterfaces[:], t.Implements) }
	if !hasMethods(t) || t.Kind() == reflect.Struct {
		return false
	}
	if t.Kind() == reflect.Pointer && t.Elem().Kind() == reflect.Struct {
		for field := range t.Elem().Fields() {
			if field.Anonymous && (hasMethods(field.Type) || hasMethods(reflect.PointerTo(field.Type))) {
				return false
			}
		}
	}
	return true
}

// checkResultType fails unless a T comes back equal from its stored form.
func checkResultType[T any]() error { return checkStorable[T]("result", jsonvalue.Check) }

// checkStorable gives check a T that is not a protobuf message. role says what the value is for.
func checkStorable[T any](role string, check func(reflect.Type) error) error {
	t := reflect.TypeFor[T]()
	if t == reflect.TypeFor[*dynamicpb.Message]() {
		return errors.New("a dynamic message cannot be read back without its descriptor; use its bytes")
	}
	if isMessageType(t) {
		return nil
	}
	if err := check(t); err != nil {
		return fmt.Errorf("a %s of type %v cannot be stored: %w", role, t, err)
	}
	return nil
}

// messagePrefix starts the description of a result that is a protobuf message, and its
// name follows. Any other description is a [jsonvalue.Shape]. Descriptions are stored.
const messagePrefix = "protobuf "

// describeResultType returns "" if T may be any message.
func describeResultType[T any]() string {
	if t := reflect.TypeFor[T](); !isMessageType(t) {
		return jsonvalue.Shape(t)
	}
	var zero T
	if m, ok := policy.AsMessage(zero); ok {
		return messagePrefix + string(proto.MessageName(m))
	}
	return ""
}

// encodeResult gives equal bytes for equal results.
func encodeResult(v any) (b core.Body) {
	switch isMessage := isMessageType(reflect.TypeOf(v)); {
	case v == nil: // in an interface
		b.Type, b.Bytes = core.JSONType, []byte("null")
	case isMessage:
		m, _ := policy.AsMessage(v)
		b.Type = string(proto.MessageName(m))
		b.Bytes, b.Unstorable = proto.MarshalOptions{Deterministic: true, AllowPartial: true}.Marshal(m)
	default:
		b.Type = core.JSONType
		b.Bytes, b.Unstorable = jsonvalue.Marshal(v)
	}
	return b
}

// encodeGiven encodes what is given to Complete or Succeeded for a function that returns a T.
func encodeGiven[T any](result any) (core.Answer, error) {
	if _, ok := result.(T); !ok || core.IsNil(result) {
		return core.Answer{}, fmt.Errorf("the result must be a %v that is not nil, and is a %T", reflect.TypeFor[T](), result)
	}
	body := encodeResult(result)
	return core.Answer{Body: body}, body.Unstorable
}

// encodeOperatorsResult is encodeGiven where only a description of the type is at hand, or none.
// So the result may be of another Go type that has the same JSON, such as a map.
func encodeOperatorsResult(result any, want string) (core.Answer, error) {
	a, err := encodeGiven[any](result)
	if a.Unstorable != nil && a.Type == core.JSONType {
		a.Bytes, a.Unstorable = jsonvalue.MarshalRequest(result)
		err = a.Unstorable
	}
	switch name, isMessage := strings.CutPrefix(want, messagePrefix); {
	case err != nil || want == "" || isMessage && a.Type == name:
		return a, err
	case isMessage || a.Type != core.JSONType:
		err = fmt.Errorf("it is a %s", a.Type)
	default:
		err = jsonvalue.Fits(want, a.Bytes)
	}
	if err != nil {
		return a, fmt.Errorf("the result does not fit the function's type, %s: %w", want, err)
	}
	return a, nil
}

func decodeResult[T any](b core.Body) (v T, err error) {
	t, name := reflect.TypeFor[T](), protoreflect.FullName(b.Type)
	misfit := func() error { return fmt.Errorf("the result is a %s, which cannot be read as a %v", name, t) }
	switch isMessage := isMessageType(t); {
	case b.Stream:
		return v, core.ErrStream
	case !isMessage && b.Type == core.JSONType:
		err = jsonvalue.Unmarshal(b.Bytes, &v)
		return v, err
	case !isMessage:
		return v, misfit()
	case b.Type == core.JSONType && string(b.Bytes) == "null":
		return v, nil
	}

	m, typed := policy.AsMessage(v)
	if typed {
		m = m.ProtoReflect().Type().New().Interface()
	} else if mt, err := protoregistry.GlobalTypes.FindMessageByName(name); err == nil {
		m = mt.New().Interface()
	} else {
		return v, misfit()
	}
	result, ok := policy.AsGoValue(m).(T)
	if !ok || name != "" && name != proto.MessageName(m) {
		return v, misfit()
	}
	return result, core.Unmarshal(b.Bytes, m)
}

// encodeStream encodes one of p's responses, or a slice of them, as a stream.
func encodeStream(p *policy.Policy, result any) (core.Answer, error) {
	list := reflect.ValueOf(result)
	if list.Kind() != reflect.Slice {
		list = reflect.ValueOf([]any{result})
	}
	stream := core.Body{Stream: true}
	for i := range list.Len() {
		m := list.Index(i).Interface()
		if err := p.CheckResponse(nil, m); err != nil {
			return core.Answer{}, err
		}
		body := encodeResult(m)
		if body.Unstorable != nil {
			return core.Answer{}, body.Unstorable
		}
		stream.Bytes = envelope.AppendText(stream.Bytes, body.Bytes)
	}
	return core.Answer{Body: stream}, nil
}
