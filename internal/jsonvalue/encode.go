package jsonvalue

import (
	"bytes"
	"encoding"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"reflect"
	"slices"
	"strconv"
	"time"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

const (
	null          = "null"
	pointerToNull = `{"$null":[]}`

	// maxDepth is the deepest nesting that encoding/json reads.
	maxDepth = 10_000
)

// rawString is the form of a string that is not UTF-8.
type rawString struct {
	Bytes []byte `json:"$bytes"`
}

// encoder walks a value's containers itself, because encoding/json has no hook for
// a value that it would alter. For any other value it writes the same bytes.
type encoder struct {
	request bool // for [MarshalRequest]
	depth   int
}

// appendAny takes the zero Value for a nil interface.
func (e encoder) appendAny(b []byte, v reflect.Value) ([]byte, error) {
	if !v.IsValid() {
		return append(b, null...), nil
	}
	return e.append(b, describe(v.Type()), v)
}

func (e encoder) append(b []byte, n *node, v reflect.Value) ([]byte, error) {
	e.depth++
	switch {
	case e.depth == maxDepth:
		return nil, errors.New("the value contains itself, or is nested too deeply")
	case n.unwritable != nil:
		return nil, n.unwritable
	}
	if m := e.marshalerOf(n, v); m != nil {
		return e.appendMarshaler(b, n, m)
	}
	if n.message {
		if m := pointerTo(v).(proto.Message); n.wireOnly || e.needsWireFormat(m.ProtoReflect()) {
			wire, err := proto.MarshalOptions{Deterministic: true, AllowPartial: true}.MarshalAppend([]byte{}, m)
			if err != nil {
				return nil, err
			}
			return appendJSON(b, wire)
		}
	}
	if (n.kind == kindPointer || n.kind == kindSlice || n.kind == kindMap) && v.IsNil() {
		return append(b, null...), nil
	}
	switch n.kind {
	case kindScalar:
		return e.appendScalar(b, n, v)
	case kindQuoted:
		text, err := e.append(nil, n.elem, v)
		if err != nil || e.marshalerOf(n.elem, v) != nil { // a marshaler ignores the option
			return append(b, text...), err
		}
		return appendJSON(b, string(text))
	case kindPointer:
		return e.appendPointer(b, n, v)
	case kindSlice, kindArray:
		return e.appendList(b, n, v)
	case kindMap:
		return e.appendMap(b, n, v)
	case kindObject:
		return e.appendObject(b, n, v)
	default:
		return e.appendAny(b, v.Elem())
	}
}

func appendJSON(b []byte, v any) ([]byte, error) {
	text, err := json.Marshal(v)
	return append(b, text...), err
}

// pointerTo returns a pointer to v, or to a copy if v has no address.
func pointerTo(v reflect.Value) any {
	if v.CanAddr() {
		return v.Addr().Interface()
	}
	ptr := reflect.New(v.Type())
	ptr.Elem().Set(v)
	return ptr.Interface()
}

// marshalerOf returns the value whose marshaler writes v, or nil.
//
// encoding/json ignores a marshaler with a pointer receiver on a value that has no
// address. Stored fingerprints depend on that, so a request does the same, unless
// that would leave fields out.
func (e encoder) marshalerOf(n *node, v reflect.Value) any {
	switch {
	case !n.marshaler:
		return nil
	case !e.request || v.CanAddr():
		return pointerTo(v)
	case isMarshaler(n.typ):
		return v.Interface()
	case n.skipsFields:
		return pointerTo(v)
	default:
		return nil
	}
}

func (e encoder) appendMarshaler(b []byte, n *node, m any) ([]byte, error) {
	if t, ok := m.(*time.Time); ok && !e.request {
		if _, offset := t.Zone(); offset%60 != 0 {
			m = t.UTC() // RFC 3339 would drop the offset's seconds, and so move the instant
		}
	}
	text, err := json.Marshal(m)
	if raw, ok := m.(*json.RawMessage); ok && !e.request {
		if len(*raw) == 0 {
			return append(b, null...), nil
		}
		text = bytes.TrimSpace(*raw) // Marshal has checked it, but also reformats it
	}
	switch {
	case err != nil:
		return nil, err
	case e.request && !utf8.Valid(text), writesInvalidText(m):
		return nil, fmt.Errorf("the marshaler of %v wrote text that is not UTF-8", n.typ)
	case !e.request:
		err = n.decode(text, reflect.New(n.typ).Elem())
	}
	return append(b, text...), err
}

// writesInvalidText reports whether encoding/json would replace bytes of m's MarshalText.
func writesInvalidText(m any) bool {
	_, writesJSON := m.(json.Marshaler)
	if writesJSON {
		return false
	}
	text, _ := m.(encoding.TextMarshaler).MarshalText()
	return !utf8.Valid(text)
}

// needsWireFormat reports whether m has something that its exported fields do not
// carry. A oneof can be written from them, but not read back.
func (e encoder) needsWireFormat(m protoreflect.Message) bool {
	for fd := range m.Range {
		if oneof := fd.ContainingOneof(); fd.IsExtension() || !e.request && oneof != nil && !oneof.IsSynthetic() {
			return true
		}
	}
	return len(m.GetUnknown()) > 0
}

func (e encoder) appendScalar(b []byte, n *node, v reflect.Value) ([]byte, error) {
	switch {
	case n.scalar == bytesType:
		return appendJSON(b, v.Bytes())
	case n.scalar == stringType && !utf8.ValidString(v.String()):
		return appendJSON(b, rawString{[]byte(v.String())})
	case n.scalar == numberType && v.Len() == 0 && !e.request:
		return append(b, null...), nil
	case v.CanFloat() && !isFinite(v.Float()) && !e.request:
		return appendJSON(b, fmt.Sprint(v.Float()))
	default:
		return appendJSON(b, v.Convert(n.scalar).Interface())
	}
}

func isFinite(f float64) bool { return !math.IsNaN(f) && !math.IsInf(f, 0) }

func (e encoder) appendPointer(b []byte, n *node, v reflect.Value) ([]byte, error) {
	start := len(b)
	b, err := e.append(b, n.elem, v.Elem())
	switch {
	case err != nil || e.request:
		return b, err
	case string(b[start:]) == pointerToNull:
		return nil, fmt.Errorf("%s is reserved for a pointer to nil", pointerToNull)
	case string(b[start:]) == null:
		return append(b[:start], pointerToNull...), nil
	default:
		return b, nil
	}
}

func (e encoder) appendList(b []byte, n *node, v reflect.Value) (_ []byte, err error) {
	b = append(b, '[')
	for i := range v.Len() {
		if i > 0 {
			b = append(b, ',')
		}
		b, err = e.append(b, n.elem, v.Index(i))
		if err != nil {
			return nil, inField(fmt.Sprintf("[%d]", i), err)
		}
	}
	return append(b, ']'), nil
}

// appendMember appends to an object that has been opened.
func (e encoder) appendMember(b []byte, name string, n *node, v reflect.Value) ([]byte, error) {
	if b[len(b)-1] != '{' {
		b = append(b, ',')
	}
	b, _ = appendJSON(b, name) // a string never fails
	return e.append(append(b, ':'), n, v)
}

func (e encoder) appendMap(b []byte, n *node, v reflect.Value) (_ []byte, err error) {
	values := make(map[string]reflect.Value, v.Len())
	for key, value := range v.Seq2() {
		name, err := e.keyName(key)
		if err != nil {
			return nil, err
		}
		if values[name].IsValid() {
			return nil, fmt.Errorf("two map keys are both written as %q", name)
		}
		values[name] = value
	}
	b = append(b, '{')
	for _, name := range slices.Sorted(maps.Keys(values)) {
		b, err = e.appendMember(b, name, n.elem, values[name])
		if err != nil {
			return nil, inField(fmt.Sprintf("[%q]", name), err)
		}
	}
	return append(b, '}'), nil
}

func (e encoder) keyName(key reflect.Value) (name string, _ error) {
	switch {
	case isTextKey(key.Type()):
		if (key.Kind() == reflect.Pointer || key.Kind() == reflect.Interface) && key.IsNil() {
			return "", nil
		}
		text, err := key.Interface().(encoding.TextMarshaler).MarshalText()
		if err != nil {
			return "", err
		}
		name = string(text)
		if !e.request {
			if back, err := decodeKey(name, key.Type()); err != nil || !back.Equal(key) {
				return "", fmt.Errorf("the map key %q does not come back equal", name)
			}
		}
	case key.CanInt():
		name = strconv.FormatInt(key.Int(), 10)
	case key.CanUint():
		name = strconv.FormatUint(key.Uint(), 10)
	default:
		name = key.String()
	}
	if !utf8.ValidString(name) {
		return "", fmt.Errorf("the map key %q is not UTF-8", name)
	}
	return name, nil
}

func (e encoder) appendObject(b []byte, n *node, v reflect.Value) ([]byte, error) {
	b = append(b, '{')
	for _, m := range n.members {
		field, err := v.FieldByIndexErr(m.index) // fails at a nil embedded pointer
		if err != nil || e.omits(m, field) {
			continue
		}
		b, err = e.appendMember(b, m.name, m.node, field)
		if err != nil {
			return nil, inField("."+m.goName, err)
		}
	}
	return append(b, '}'), nil
}

// omits reports whether encoding/json would omit the field, and nothing is lost by that.
func (e encoder) omits(m member, v reflect.Value) bool {
	switch {
	case m.viaPointer && !e.request:
		return false // its presence shows that the embedded pointer is not nil
	case m.omitEmpty && isEmpty(v):
		return v.IsZero() || e.request || m.node.marshaler
	case m.omitZero && claimsZero(v):
		// IsZero may be true of values that differ, such as 0 EUR and 0 USD.
		return v.IsZero() || e.request && m.node.marshaler && isWrittenAsZero(v)
	default:
		return false
	}
}

func isWrittenAsZero(v reflect.Value) bool {
	return bytes.Equal(tryMarshal(reflect.ValueOf(pointerTo(v))), tryMarshal(reflect.New(v.Type())))
}

// isEmpty is the test of omitempty.
func isEmpty(v reflect.Value) bool {
	switch v.Kind() {
	case reflect.Array, reflect.Map, reflect.Slice:
		return v.Len() == 0
	case reflect.Struct, reflect.Chan, reflect.Func:
		return false
	default:
		return v.IsZero()
	}
}

// claimsZero is the test of omitzero, which asks the value's IsZero if it has one.
func claimsZero(v reflect.Value) bool {
	type zeroer interface{ IsZero() bool }
	switch {
	case v.Kind() == reflect.Pointer && !v.IsNil() && implements[zeroer](v.Type()):
		return v.Interface().(zeroer).IsZero()
	case implements[zeroer](reflect.PointerTo(v.Type())):
		return pointerTo(v).(zeroer).IsZero()
	default:
		return v.IsZero()
	}
}
