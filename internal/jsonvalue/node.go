package jsonvalue

import (
	"encoding"
	"encoding/json"
	"fmt"
	"math/big"
	"reflect"
	"sync"
	"time"
)

// node describes how a type is written. It does not change once it is built.
type node struct {
	typ  reflect.Type
	kind kind // the form that the type has without its own marshaler

	scalar    reflect.Type // for kindScalar: the built-in type that is written
	key, elem *node
	length    int      // of an array
	members   []member // of an object

	marshaler   bool // typ or its pointer has MarshalJSON or MarshalText
	unmarshaler bool // the same for UnmarshalJSON or UnmarshalText
	skipsFields bool // without a marshaler, some of it is not written
	message     bool // a protobuf message, which may be in its wire format
	wireOnly    bool // a protobuf message whose fields are all unexported
	open        bool // an object in a shape that lists only its first members

	// unwritable says why JSON would leave out a part of the value. unreadable says
	// why it would not come back equal, which does not matter for a request.
	unwritable, unreadable error
	// dropped names a field of its own that comes back zero, which only [CheckWhole] refuses.
	dropped error

	check func() error
	shape func() string
}

type kind int

const (
	kindScalar kind = iota
	kindQuoted      // a scalar inside a string, for the tag option "string"
	kindPointer
	kindSlice
	kindArray
	kindMap
	kindObject
	kindInterface
)

var (
	bytesType  = reflect.TypeFor[[]byte]()
	stringType = reflect.TypeFor[string]()
	numberType = reflect.TypeFor[json.Number]()
	rawType    = reflect.TypeFor[json.RawMessage]()
	timeType   = reflect.TypeFor[time.Time]()
)

// scalars has the types that a shape can name. A built-in type's name is that of its reflect.Kind.
var scalars = func() map[string]reflect.Type {
	byName := map[string]reflect.Type{
		"bytes": bytesType, "number": numberType, "time": timeType, "bigint": reflect.TypeFor[big.Int](), "any": rawType,
	}
	for _, v := range []any{
		false, "", float32(0), float64(0), 0, int8(0), int16(0), int32(0), int64(0),
		uint(0), uint8(0), uint16(0), uint32(0), uint64(0), uintptr(0),
	} {
		byName[reflect.TypeOf(v).Name()] = reflect.TypeOf(v)
	}
	return byName
}()

var nodes sync.Map // reflect.Type to *node

func describe(t reflect.Type) *node {
	n, ok := nodes.Load(t)
	if !ok {
		n, _ = nodes.LoadOrStore(t, builder{}.node(t))
	}
	return n.(*node)
}

// builder holds the nodes of one type's parts, so that a recursive type ends.
type builder map[reflect.Type]*node

func (b builder) node(t reflect.Type) *node {
	if n := b[t]; n != nil {
		return n
	}
	ptr := reflect.PointerTo(t)
	n := &node{typ: t, marshaler: isMarshaler(ptr), unmarshaler: implements[json.Unmarshaler](ptr) || implements[encoding.TextUnmarshaler](ptr)}
	n.check = sync.OnceValue(func() error { return n.firstProblem(false, map[*node]bool{}) })
	n.shape = sync.OnceValue(n.boundedShape)
	b[t] = n

	switch t.Kind() {
	case reflect.Pointer:
		n.kind, n.elem = kindPointer, b.node(t.Elem())
		if t.Elem().Kind() == reflect.Pointer {
			n.unreadable = fmt.Errorf("%v is a pointer to a pointer, and JSON has only one null; use a single pointer", t)
		}
	case reflect.Slice:
		n.kind, n.elem = kindSlice, b.node(t.Elem())
		if t.Elem().Kind() == reflect.Uint8 && !n.elem.marshaler {
			n.kind, n.scalar = kindScalar, bytesType
		}
	case reflect.Array:
		n.kind, n.elem, n.length = kindArray, b.node(t.Elem()), t.Len()
	case reflect.Map:
		n.kind, n.key, n.elem = kindMap, b.node(t.Key()), b.node(t.Elem())
		n.unwritable, n.unreadable = keyProblems(t.Key())
	case reflect.Struct:
		b.describeStruct(n)
	case reflect.Interface:
		n.kind = kindInterface
		n.unreadable = fmt.Errorf("%v is an interface, and JSON does not record the type inside it; use a concrete type, or json.RawMessage", t)
	default:
		n.scalar = scalars[t.Kind().String()]
		if t == numberType {
			n.scalar = t
		} else if n.scalar == nil {
			n.unwritable = fmt.Errorf("JSON has no form for a %v; use another type, or tag the field `json:\"-\"`", t)
		}
	}
	if n.marshaler {
		n.skipsFields = n.skipsFields || n.unwritable != nil
		n.unwritable, n.unreadable = b.marshalerProblems(n)
	}
	return n
}

func implements[I any](t reflect.Type) bool { return t.Implements(reflect.TypeFor[I]()) }

func isMarshaler(t reflect.Type) bool {
	return implements[json.Marshaler](t) || implements[encoding.TextMarshaler](t)
}

// isTextKey reports whether map keys of type t are written by MarshalText.
func isTextKey(t reflect.Type) bool {
	return t.Kind() != reflect.String && implements[encoding.TextMarshaler](t)
}

func keyProblems(t reflect.Type) (unwritable, unreadable error) {
	zero := reflect.Zero(t)
	switch {
	case !isTextKey(t) && t.Kind() != reflect.String && !zero.CanInt() && !zero.CanUint():
		return fmt.Errorf("JSON has no form for a map key of type %v; use strings or integers as keys", t), nil
	case isTextKey(t) && (t == timeType || !implements[encoding.TextUnmarshaler](reflect.PointerTo(t))):
		return nil, fmt.Errorf("a map key of type %v does not come back equal; use strings or integers as keys", t)
	default:
		return nil, nil
	}
}

func (b builder) marshalerProblems(n *node) (unwritable, unreadable error) {
	embedded, promoted := promotedMarshaler(n.typ)
	switch {
	case promoted && hasOtherFields(n.typ, embedded):
		return fmt.Errorf("%v gets its marshaler from the embedded %v, which leaves out the other fields; give the embedded field a name", n.typ, embedded.Type), nil
	case promoted && embedded.Type.Kind() == reflect.Pointer:
		return b.node(embedded.Type.Elem()).unwritable, fmt.Errorf("%v cannot be read through its embedded %v, which is nil at first; give the embedded field a name", n.typ, embedded.Type)
	case !n.unmarshaler:
		return nil, fmt.Errorf("%v has a marshaler but no unmarshaler; add UnmarshalJSON or UnmarshalText", n.typ)
	case promoted:
		return b.node(embedded.Type).unwritable, b.node(embedded.Type).unreadable
	case n.typ == reflect.TypeFor[big.Float]():
		return nil, fmt.Errorf("%v loses its precision in JSON; use big.Rat or big.Int", n.typ)
	default:
		return nil, nil
	}
}

// firstProblem returns the first reason why a part of n would not come back equal. whole says
// that a dropped field counts.
func (n *node) firstProblem(whole bool, seen map[*node]bool) error {
	if seen[n] {
		return nil
	}
	seen[n] = true
	switch {
	case n.unwritable != nil:
		return n.unwritable
	case n.unreadable != nil:
		return n.unreadable
	case whole && n.dropped != nil:
		return n.dropped
	case n.marshaler, n.message:
		return nil
	case n.elem != nil && n.kind != kindScalar:
		return n.elem.firstProblem(whole, seen)
	}
	for _, m := range n.members {
		if err := m.node.firstProblem(whole, seen); err != nil {
			return inField("."+m.goName, err)
		}
	}
	return nil
}
