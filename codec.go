package idempotency

import (
	"encoding/json"
	"fmt"
	"reflect"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/idempotency/idempotency/internal/core"
	"github.com/idempotency/idempotency/internal/envelope"
	"github.com/idempotency/idempotency/internal/policy"
)

// encodeResult encodes a protobuf message, or anything else as JSON. Equal
// results give equal bytes.
func encodeResult(v any) (b core.Body) {
	if m, ok := policy.AsMessage(v); ok {
		b.Type = string(proto.MessageName(m))
		b.Bytes, b.Unstorable = proto.MarshalOptions{Deterministic: true}.Marshal(m)
	} else {
		b.Type = core.JSONType
		b.Bytes, b.Unstorable = json.Marshal(v)
	}
	return b
}

// encodeGiven encodes what is given to Complete or Succeeded for a function that returns a T.
func encodeGiven[T any](result any) (core.Answer, error) {
	if _, ok := result.(T); !ok || isNil(result) {
		return core.Answer{}, fmt.Errorf("the result must be a %v that is not nil, and is a %T", reflect.TypeFor[T](), result)
	}
	body := encodeResult(result)
	return core.Answer{Body: body}, body.Unstorable
}

func decodeResult[T any](b core.Body) (v T, err error) {
	name := protoreflect.FullName(b.Type)
	m, isMessage := policy.AsMessage(v)
	switch {
	case b.Stream:
		return v, core.ErrStream
	case b.Type == core.JSONType && !isMessage:
		err = json.Unmarshal(b.Bytes, &v)
		return v, err
	case isMessage && !isDynamic(m):
		m = m.ProtoReflect().Type().New().Interface()
	default:
		mt, err := protoregistry.GlobalTypes.FindMessageByName(name)
		if err != nil {
			return v, fmt.Errorf("the result is a %s, which cannot be read as a %v", name, reflect.TypeFor[T]())
		}
		m = mt.New().Interface()
	}
	v, ok := policy.AsGoValue(m).(T)
	if !ok || name != "" && name != proto.MessageName(m) {
		return v, fmt.Errorf("the result is a %s, which cannot be read as a %v", name, reflect.TypeFor[T]())
	}
	return v, core.Unmarshal(b.Bytes, m)
}

func isDynamic(m proto.Message) bool { _, ok := m.(*dynamicpb.Message); return ok }

func isNil(result any) bool {
	v := reflect.ValueOf(result)
	return result == nil || v.Kind() == reflect.Pointer && v.IsNil()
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
