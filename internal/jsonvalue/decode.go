package jsonvalue

import (
	"bytes"
	"encoding"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"
)

// decode sets dst, which is zero and has an address. data is valid JSON with no
// white space around it.
func (n *node) decode(data []byte, dst reflect.Value) error {
	isNull := string(data) == null
	switch {
	case n.marshaler:
		return n.decodeByUnmarshaler(data, dst)
	case isNull && n.isNullable():
		return nil
	case isNull, n.kind == kindInterface, n.wireOnly && data[0] != '"':
		return n.mismatch(data)
	case n.message && data[0] == '"':
		return n.decodeWireFormat(data, dst)
	}
	switch n.kind {
	case kindQuoted:
		return n.decodeQuoted(data, dst)
	case kindPointer:
		if string(data) == pointerToNull {
			data = []byte(null)
		}
		dst.Set(reflect.New(n.elem.typ))
		return n.elem.decode(data, dst.Elem())
	case kindSlice, kindArray:
		return n.decodeList(data, dst)
	case kindMap:
		return n.decodeMap(data, dst)
	case kindObject:
		return n.decodeObject(data, dst)
	default:
		return n.decodeScalar(data, dst)
	}
}

func (n *node) isNullable() bool {
	return n.kind == kindPointer || n.kind == kindSlice || n.kind == kindMap || n.kind == kindInterface ||
		n.scalar == bytesType || n.scalar == numberType
}

// mismatch names the kind of JSON value, but does not quote it: errors reach logs,
// and a result may be secret.
func (n *node) mismatch(data []byte) error {
	got, ok := map[byte]string{'n': null, 't': "a bool", 'f': "a bool", '"': "a string", '[': "an array", '{': "an object"}[data[0]]
	if !ok {
		got = "a number"
	}
	return fmt.Errorf("got %s that does not fit %s", got, n.appendShape(nil, 1, nil))
}

func (n *node) decodeByUnmarshaler(data []byte, dst reflect.Value) error {
	isNull := string(data) == null
	if isNull && n.typ == rawType {
		return nil
	}
	if err := json.Unmarshal(data, dst.Addr().Interface()); err != nil {
		return fmt.Errorf("%v cannot read it: %w", n.typ, err)
	}
	// By convention an unmarshaler ignores null, which would then read as zero.
	if isNull && string(tryMarshal(dst.Addr())) != null {
		return n.mismatch(data)
	}
	return nil
}

func (n *node) decodeWireFormat(data []byte, dst reflect.Value) error {
	var wire []byte
	if json.Unmarshal(data, &wire) != nil {
		return n.mismatch(data)
	}
	m, ok := dst.Addr().Interface().(proto.Message)
	if !ok {
		return nil // a shape does not have the message's type
	}
	return proto.UnmarshalOptions{AllowPartial: true}.Unmarshal(wire, m)
}

func (n *node) decodeQuoted(data []byte, dst reflect.Value) error {
	if n.elem.marshaler {
		return n.elem.decode(data, dst)
	}
	var text string
	var inner json.RawMessage
	if json.Unmarshal(data, &text) != nil || json.Unmarshal([]byte(text), &inner) != nil {
		return n.mismatch(data)
	}
	return n.elem.decode(inner, dst)
}

func (n *node) decodeScalar(data []byte, dst reflect.Value) error {
	v := reflect.New(n.scalar)
	var raw rawString
	switch {
	case dst.CanFloat() && slices.Contains([]string{`"NaN"`, `"+Inf"`, `"-Inf"`}, string(data)):
		f, _ := strconv.ParseFloat(strings.Trim(string(data), `"`), 64) // it knows all three
		dst.SetFloat(f)
	case n.scalar == stringType && data[0] == '{' && json.Unmarshal(data, &raw) == nil && raw.Bytes != nil:
		dst.SetString(string(raw.Bytes))
	case json.Unmarshal(data, v.Interface()) != nil:
		return n.mismatch(data)
	case n.scalar == bytesType:
		dst.SetBytes(v.Elem().Bytes())
	default:
		dst.Set(v.Elem().Convert(n.typ))
	}
	return nil
}

func (n *node) decodeList(data []byte, dst reflect.Value) error {
	var items []json.RawMessage
	if json.Unmarshal(data, &items) != nil {
		return n.mismatch(data)
	}
	if n.kind == kindArray && len(items) != n.length {
		return fmt.Errorf("got %d items, want %d", len(items), n.length)
	}
	if dst.Kind() == reflect.Slice {
		dst.Set(reflect.MakeSlice(n.typ, len(items), len(items)))
	}
	for i, item := range items {
		if err := n.elem.decode(item, dst.Index(i)); err != nil {
			return inField(fmt.Sprintf("[%d]", i), err)
		}
	}
	return nil
}

func (n *node) decodeMap(data []byte, dst reflect.Value) error {
	var values map[string]json.RawMessage
	if json.Unmarshal(data, &values) != nil {
		return n.mismatch(data)
	}
	dst.Set(reflect.MakeMapWithSize(n.typ, len(values)))
	for _, name := range slices.Sorted(maps.Keys(values)) {
		value := reflect.New(n.elem.typ).Elem()
		key, err := decodeKey(name, n.key.typ)
		if err == nil {
			err = n.elem.decode(values[name], value)
		}
		if err != nil {
			return inField(fmt.Sprintf("[%q]", name), err)
		}
		dst.SetMapIndex(key, value)
	}
	return nil
}

func decodeKey(name string, t reflect.Type) (reflect.Value, error) {
	key := reflect.New(t).Elem()
	switch {
	case isTextKey(t):
		return key, key.Addr().Interface().(encoding.TextUnmarshaler).UnmarshalText([]byte(name))
	case t.Kind() == reflect.String:
		key.SetString(name)
		return key, nil
	case key.CanInt():
		i, err := strconv.ParseInt(name, 10, t.Bits())
		key.SetInt(i)
		return key, err
	default:
		u, err := strconv.ParseUint(name, 10, t.Bits())
		key.SetUint(u)
		return key, err
	}
}

func (n *node) decodeObject(data []byte, dst reflect.Value) error {
	var values map[string]json.RawMessage
	if json.Unmarshal(data, &values) != nil {
		return n.mismatch(data)
	}
	found := make([]bool, len(n.members))
	for _, name := range slices.Sorted(maps.Keys(values)) {
		i := n.memberIndex(name)
		switch {
		case i < 0 && n.open:
			continue
		case i < 0, found[i]:
			return inField("."+name, errors.New("the type has no such member"))
		}
		found[i] = true
		if err := n.members[i].node.decode(values[name], allocateField(dst, n.members[i].index)); err != nil {
			return inField("."+name, err)
		}
	}
	for i, m := range n.members {
		_, nilEmbedded := dst.FieldByIndexErr(m.index)
		if !found[i] && !m.optional && nilEmbedded == nil {
			return inField("."+m.name, errors.New("it is missing"))
		}
	}
	if n.unmarshaler && n.skipsFields && !n.message {
		n.deriveSkippedFields(data, dst)
	}
	return nil
}

// memberIndex prefers an exact match, and otherwise ignores case, as encoding/json does.
func (n *node) memberIndex(name string) int {
	if i := slices.IndexFunc(n.members, func(m member) bool { return m.name == name }); i >= 0 {
		return i
	}
	return slices.IndexFunc(n.members, func(m member) bool { return strings.EqualFold(m.name, name) })
}

// allocateField is FieldByIndex that allocates the embedded pointers on its way.
func allocateField(v reflect.Value, index []int) reflect.Value {
	for _, i := range index {
		if v.Kind() == reflect.Pointer && v.IsNil() {
			v.Set(reflect.New(v.Type().Elem()))
		}
		v = reflect.Indirect(v).Field(i)
	}
	return v
}

// deriveSkippedFields is for a struct with an unmarshaler but no marshaler. The
// unmarshaler may compute unexported fields, but may also alter the others. So its
// result replaces dst only if the two are written alike.
func (n *node) deriveSkippedFields(data []byte, dst reflect.Value) {
	derived := reflect.New(n.typ)
	if json.Unmarshal(data, derived.Interface()) != nil {
		return
	}
	want, _ := encoder{}.append(nil, n, dst)
	if got, err := (encoder{}).append(nil, n, derived.Elem()); err == nil && bytes.Equal(got, want) {
		dst.Set(derived.Elem())
	}
}
