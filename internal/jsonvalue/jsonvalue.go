// Package jsonvalue stores Go values as JSON so that they come back equal.
//
// The format is that of encoding/json, which also reads and writes every scalar.
// This package adds three things: it refuses the types that JSON would alter, it
// fails on data that does not fit its type, and it has a form for each value that
// encoding/json would alter or reject:
//
//	a string that is not UTF-8        {"$bytes":"base64"}
//	NaN and the infinities            "NaN", "+Inf", "-Inf"
//	a pointer to a nil slice or map   {"$null":[]}
//	an empty json.Number              null
//	an empty, non-nil slice or map    written in spite of omitempty
//	a protobuf message with a oneof,  its wire format, as a base64 string
//	an extension or unknown fields
//
// These forms are stored, so every later release must read them.
//
// "Equal" is reflect.DeepEqual, with these exceptions:
//
//   - Unexported fields, and fields tagged `json:"-"`, come back zero.
//   - NaN equals NaN, and protobuf messages are equal as by proto.Equal.
//   - A time.Time keeps its instant and its offset, but not its zone's name or its
//     monotonic reading. If the offset is not whole minutes, it comes back in UTC.
//   - A json.RawMessage loses the white space around it, and is nil if it was null or empty.
//   - Any other type with its own marshaler comes back as its unmarshaler makes it.
package jsonvalue

import (
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
)

// Check returns an error, which names the field, unless values of type t come back equal.
func Check(t reflect.Type) error { return describe(t).check() }

// CheckWhole is [Check], but also refuses a type with a field that is unexported or tagged `json:"-"`.
func CheckWhole(t reflect.Type) error { return describe(t).firstProblem(true, map[*node]bool{}) }

// Marshal returns v as JSON. Equal values give equal bytes. It fails if [Check]
// refuses v's type, and for the few values that have no form: a cycle, a map key
// that would not come back equal, and one that its own methods cannot write or read.
func Marshal(v any) ([]byte, error) {
	if v == nil {
		return nil, errors.New("the value is nil, and has no type")
	}
	if err := Check(reflect.TypeOf(v)); err != nil {
		return nil, err
	}
	return encoder{}.appendAny(nil, reflect.ValueOf(v))
}

// MarshalRequest returns JSON that is only to be compared, never read back. So it
// also takes interfaces, and types that have a marshaler but no unmarshaler. It
// fails, naming the field, if JSON would leave out a part of v.
//
// Values that differ give different JSON, with the exceptions of "equal" and these,
// which stored fingerprints depend on: the type inside an interface does not count,
// a pointer to nil is nil, an empty slice or map is nil under omitempty, and an
// empty json.Number is 0.
func MarshalRequest(v any) ([]byte, error) {
	return encoder{request: true}.appendAny(nil, reflect.ValueOf(v))
}

// Unmarshal sets the value that into points to. It fails, naming the field, unless
// data fits the type exactly. After an error, the value is unchanged.
func Unmarshal(data []byte, into any) error {
	ptr := reflect.ValueOf(into)
	if ptr.Kind() != reflect.Pointer || ptr.IsNil() {
		return fmt.Errorf("cannot read JSON into %T: it must be a pointer that is not nil", into)
	}
	n := describe(ptr.Type().Elem())
	if err := n.check(); err != nil {
		return err
	}
	v, err := n.decodeDocument(data)
	if err == nil {
		ptr.Elem().Set(v)
	}
	return err
}

// Fits returns the error that [Unmarshal] would for the type that has this [Shape].
// It accepts anything in the parts that the shape leaves open.
func Fits(shape string, data []byte) error {
	n, err := parseShape(shape)
	if err != nil {
		return err
	}
	_, err = n.decodeDocument(data)
	return err
}

func (n *node) decodeDocument(data []byte) (reflect.Value, error) {
	var trimmed json.RawMessage
	if err := json.Unmarshal(data, &trimmed); err != nil {
		return reflect.Value{}, fmt.Errorf("it is not JSON: %w", err)
	}
	v := reflect.New(n.typ).Elem()
	return v, n.decode(trimmed, v)
}

// fieldError is an error at some place inside a value or a type.
type fieldError struct {
	path []string // each step is ".Name" or "[3]"
	err  error
}

// maxPathShown keeps the error for a cycle short.
const maxPathShown = 16

// inField adds one step to the start of err's path.
func inField(step string, err error) error {
	inner, ok := err.(*fieldError) //nolint:errorlint // One that a user's marshaler has wrapped keeps its own path.
	if !ok {
		return &fieldError{[]string{step}, err}
	}
	return &fieldError{slices.Concat([]string{step}, inner.path[:min(len(inner.path), maxPathShown)]), inner.err}
}

func (e *fieldError) Error() string {
	return "field " + strings.TrimPrefix(strings.Join(e.path, ""), ".") + ": " + e.err.Error()
}

func (e *fieldError) Unwrap() error { return e.err }
