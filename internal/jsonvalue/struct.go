package jsonvalue

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/dynamicpb"
)

// member is a struct's field as JSON sees it, with embedded structs flattened.
type member struct {
	name, goName string
	index        []int // for reflect.Value.FieldByIndex
	node         *node

	omitEmpty, omitZero bool
	optional            bool // it may be missing when it is read
	// viaPointer says that it is in an embedded pointer, and so is missing if that is nil.
	viaPointer bool
}

// validName matches the names that encoding/json accepts in a tag.
var validName = regexp.MustCompile(`^[\pL\p{Nd}!#$%&()*+\-./:;<=>?@\[\]^_{|}~ ]+$`)

func (b builder) describeStruct(n *node) {
	n.kind, n.message = kindObject, isMessage(n.typ)
	for f := range n.typ.Fields() {
		n.wireOnly = n.wireOnly || n.message && strings.HasPrefix(f.Name, "xxx_hidden_")
	}
	if n.typ == reflect.TypeFor[dynamicpb.Message]() {
		n.wireOnly, n.unreadable = true, fmt.Errorf("a %v does not come back with its descriptor; use a generated message or an Any", n.typ)
	}
	if !n.message {
		n.unwritable = checkExported(n.typ)
	}
	b.addMembers(n, member{}, []reflect.Type{n.typ})
}

// isMessage is false for a struct that only embeds a message.
func isMessage(t reflect.Type) bool {
	if t.Kind() != reflect.Struct || !implements[proto.Message](reflect.PointerTo(t)) {
		return false
	}
	return !slices.ContainsFunc(reflect.VisibleFields(t), func(f reflect.StructField) bool { return f.Anonymous })
}

func checkExported(t reflect.Type) error {
	if t.Size() == 0 || slices.ContainsFunc(reflect.VisibleFields(t), reflect.StructField.IsExported) {
		return nil
	}
	return fmt.Errorf("%v has no exported field, so JSON keeps none of it; export its fields, give it MarshalJSON and UnmarshalJSON, or use another type", t)
}

// addMembers adds the fields of the last struct in chain, which is n's type or is
// embedded in it at parent. It returns how many are not behind a further pointer.
func (b builder) addMembers(n *node, parent member, chain []reflect.Type) (direct int) {
	for f := range chain[len(chain)-1].Fields() {
		tag := f.Tag.Get("json")
		if f.Name == "XXX_unrecognized" { // the unknown fields of a legacy protobuf message
			tag = ",omitempty"
		}
		if isSkipped(f, tag) {
			n.skipsFields = true
			if n.dropped == nil && isData(f) && !slices.ContainsFunc(chain, writesOwnFields) {
				n.dropped = inField("."+strings.TrimPrefix(parent.goName+"."+f.Name, "."), errDropped)
			}
			continue
		}
		options := strings.Split(tag, ",")
		m := member{
			goName: strings.TrimPrefix(parent.goName+"."+f.Name, "."), index: slices.Concat(parent.index, f.Index), viaPointer: parent.viaPointer,
			omitEmpty: slices.Contains(options[1:], "omitempty"), omitZero: slices.Contains(options[1:], "omitzero"),
		}
		m.name = validName.FindString(options[0])
		if m.name == "" && f.Anonymous && pointee(f.Type).Kind() == reflect.Struct {
			direct += b.addEmbedded(n, m, f, chain)
			continue
		}

		m.name, m.node = cmp.Or(m.name, f.Name), b.node(f.Type)
		m.optional = m.omitEmpty || m.omitZero || n.message
		if slices.Contains(options[1:], "string") {
			m.node = quoted(m.node)
		}
		if i := slices.IndexFunc(n.members, func(other member) bool { return other.name == m.name }); i >= 0 {
			n.unwritable = inField("."+m.goName, fmt.Errorf("%s has the JSON name %q too, so one or both are lost; rename one in its tag", n.members[i].goName, m.name))
		}
		if !f.IsExported() && (f.Type.Kind() == reflect.Pointer || reflect.PointerTo(f.Type).NumMethod() > 0) {
			n.unwritable = inField("."+m.goName, fmt.Errorf("the embedded %v is unexported; give the field an exported name", f.Type))
		}
		n.members = append(n.members, m)
		direct++
	}
	return direct
}

// addEmbedded is addMembers for the embedded struct or pointer f.
func (b builder) addEmbedded(n *node, m member, f reflect.StructField, chain []reflect.Type) (direct int) {
	t, isPointer := pointee(f.Type), f.Type.Kind() == reflect.Pointer
	problem := func(what string) error {
		return inField("."+m.goName, fmt.Errorf("the embedded %v %s; give the field a name", f.Type, what))
	}
	switch {
	case slices.Contains(chain, t):
		n.unwritable = problem("is left out, because it embeds itself")
		return 0
	case isMessage(t):
		n.unwritable = problem("is a protobuf message, and would lose its oneofs and unknown fields")
	case f.IsExported() && t.PkgPath() != "sync" && checkExported(t) != nil:
		n.unwritable = problem("has no exported field")
	}
	m.viaPointer = m.viaPointer || isPointer
	direct = b.addMembers(n, m, append(slices.Clip(chain), t))
	if !isPointer {
		return direct
	}
	if !f.IsExported() || direct == 0 {
		n.unreadable = problem("would come back nil")
	}
	return 0
}

// isSkipped reports whether encoding/json leaves the field out.
func isSkipped(f reflect.StructField, tag string) bool {
	return tag == "-" || !f.IsExported() && (!f.Anonymous || pointee(f.Type).Kind() != reflect.Struct)
}

var errDropped = errors.New("JSON leaves it out, so it would come back zero; export it, with no `json:\"-\"` tag")

// isData is false for padding, markers and locks.
func isData(f reflect.StructField) bool {
	return f.Name != "_" && f.Type.Size() > 0 && f.Type.PkgPath() != "sync"
}

// writesOwnFields reports whether the struct t decides for itself which of its fields are data.
func writesOwnFields(t reflect.Type) bool {
	_, promoted := promotedMarshaler(t)
	return isMessage(t) || t.PkgPath() == "sync" || isMarshaler(reflect.PointerTo(t)) && !promoted
}

func pointee(t reflect.Type) reflect.Type {
	if t.Kind() == reflect.Pointer {
		return t.Elem()
	}
	return t
}

// quoted applies the tag option "string", which affects only a scalar or a pointer to one.
func quoted(n *node) *node {
	switch {
	case n.kind == kindPointer && n.typ.Name() == "" && n.typ.Elem().Kind() != reflect.Pointer:
		return &node{typ: n.typ, kind: kindPointer, elem: quoted(n.elem)}
	case n.kind == kindScalar && n.scalar != nil && n.scalar != bytesType:
		return &node{typ: n.typ, kind: kindQuoted, elem: n}
	default:
		return n
	}
}

// promotedMarshaler returns the embedded field that t gets its marshaler from, if
// any. Reflection does not tell a promoted method from a struct's own, so this
// compares what the two write for their zero values.
func promotedMarshaler(t reflect.Type) (_ reflect.StructField, ok bool) {
	if t.Kind() != reflect.Struct {
		return reflect.StructField{}, false
	}
	for f := range t.Fields() {
		if !f.Anonymous || !isMarshaler(reflect.PointerTo(pointee(f.Type))) {
			continue
		}
		outer, inner := reflect.New(t), reflect.New(pointee(f.Type))
		if f.Type.Kind() == reflect.Pointer {
			if !f.IsExported() {
				return f, true // it cannot be set, so assume the worse case
			}
			outer.Elem().FieldByIndex(f.Index).Set(inner)
		}
		if bytes.Equal(tryMarshal(outer), tryMarshal(inner)) {
			return f, true
		}
	}
	return reflect.StructField{}, false
}

// tryMarshal returns nil if the marshaler fails or panics, as it may on a zero value.
func tryMarshal(ptr reflect.Value) []byte {
	defer func() { _ = recover() }()
	written, _ := json.Marshal(ptr.Interface())
	return written
}

func hasOtherFields(t reflect.Type, than reflect.StructField) bool {
	for f := range t.Fields() {
		if f.Name != than.Name && !isSkipped(f, f.Tag.Get("json")) {
			return true
		}
	}
	return false
}
