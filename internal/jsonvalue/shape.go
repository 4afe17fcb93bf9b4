package jsonvalue

import (
	"encoding/json"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

const (
	maxShapeLen   = 512
	maxShapeDepth = 8
)

// Shape describes the JSON of type t in at most 512 bytes, for people and for [Fits].
// Shapes are stored, so every later release must read this format:
//
//	bool string int int8 … uint64 float32 float64   as in Go
//	bytes number time bigint     []byte, json.Number, time.Time, big.Int
//	any                          not described: any JSON
//	*S  []S  [3]S  map[K]S       as in Go; all but the array may be null
//	quoted S                     S inside a string
//	{"a":S,"b"?:S}               an object, in which b may be missing
//	{"a":S,...}                  an object with more members than are listed
//	message{"a"?:S}              a protobuf message: this object, or base64
//
// To fit the limit, the deepest parts become any, and then the last members are left out.
func Shape(t reflect.Type) string { return describe(t).shape() }

func (n *node) boundedShape() string {
	for depth := maxShapeDepth; depth > 0; depth-- {
		if shape := n.appendShape(nil, depth, nil); len(shape) <= maxShapeLen {
			return string(shape)
		}
	}
	return "any"
}

// appendShape describes depth levels of objects. parents are the nodes around n.
// It may stop early once b is over the limit.
func (n *node) appendShape(b []byte, depth int, parents []*node) []byte {
	if len(b) > maxShapeLen || slices.Contains(parents, n) {
		return append(b, "any"...)
	}
	if name := n.shapeName(); name != "" {
		return append(b, name...)
	}
	parents = append(parents, n)
	switch n.kind {
	case kindQuoted:
		if !n.elem.marshaler {
			b = append(b, "quoted "...)
		}
	case kindPointer:
		b = append(b, '*')
	case kindSlice:
		b = append(b, "[]"...)
	case kindArray:
		b = fmt.Appendf(b, "[%d]", n.length)
	case kindMap:
		key := n.key.typ.Kind()
		if isTextKey(n.key.typ) {
			key = reflect.String
		}
		b = fmt.Appendf(b, "map[%v]", key)
	default:
		return n.appendObjectShape(b, depth, parents)
	}
	return n.elem.appendShape(b, depth, parents)
}

// shapeName returns "" for a type that has parts to describe.
func (n *node) shapeName() string {
	for name, t := range scalars {
		if n.marshaler && t == n.typ || !n.marshaler && t == n.scalar {
			return name
		}
	}
	switch {
	case n.marshaler && !implements[json.Marshaler](reflect.PointerTo(n.typ)):
		return "string"
	case n.marshaler, n.kind == kindInterface, n.unwritable != nil:
		return "any"
	case n.wireOnly:
		return "bytes"
	default:
		return ""
	}
}

func (n *node) appendObjectShape(b []byte, depth int, parents []*node) []byte {
	if depth == 0 {
		return append(b, "any"...)
	}
	if n.message {
		b = append(b, "message"...)
	}
	b = append(b, '{')
	// Members are left out only as a last resort, when this is the only level.
	mayCut := depth == 1 && !slices.ContainsFunc(parents[:len(parents)-1], func(p *node) bool { return p.kind == kindObject })
	for i, m := range n.members {
		if i > 0 {
			b = append(b, ',')
		}
		start := len(b)
		b = strconv.AppendQuote(b, m.name)
		if m.optional || m.viaPointer {
			b = append(b, '?')
		}
		b = m.node.appendShape(append(b, ':'), depth-1, parents)
		if mayCut && len(b)+len(",...}") > maxShapeLen {
			return append(b[:start], "...}"...)
		}
	}
	return append(b, '}')
}

// parseShape returns a node whose Go type is made up, and only holds what is decoded.
func parseShape(shape string) (*node, error) {
	p := shapeParser{rest: shape}
	n := p.node()
	if p.failed || p.rest != "" {
		return nil, fmt.Errorf("this release cannot read the shape %q", shape)
	}
	return n, nil
}

// shapeParser goes on after an error, but consumes nothing more.
type shapeParser struct {
	rest   string
	failed bool
}

var shapeWord = regexp.MustCompile(`^\w*`)

func (p *shapeParser) accept(prefix string) (found bool) {
	p.rest, found = strings.CutPrefix(p.rest, prefix)
	return found
}

func (p *shapeParser) require(ok bool) {
	if !ok {
		p.rest, p.failed = "", true
	}
}

func (p *shapeParser) word() string {
	word := shapeWord.FindString(p.rest)
	p.rest = p.rest[len(word):]
	return word
}

func (p *shapeParser) node() *node {
	switch {
	case p.accept("quoted "):
		elem := p.node()
		return &node{typ: elem.typ, kind: kindQuoted, elem: elem}
	case p.accept("*"):
		elem := p.node()
		return &node{typ: reflect.PointerTo(elem.typ), kind: kindPointer, elem: elem}
	case p.accept("[]"):
		elem := p.node()
		return &node{typ: reflect.SliceOf(elem.typ), kind: kindSlice, elem: elem}
	case p.accept("["):
		length, err := strconv.Atoi(p.word())
		p.require(err == nil && p.accept("]"))
		elem := p.node()
		// It is held in a slice, so that the data and not the shape decides how much is allocated.
		return &node{typ: reflect.SliceOf(elem.typ), kind: kindArray, elem: elem, length: length}
	case p.accept("map["):
		key := p.scalar()
		unwritable, unreadable := keyProblems(key.typ)
		p.require(unwritable == nil && unreadable == nil && p.accept("]"))
		if p.failed {
			return key
		}
		elem := p.node()
		return &node{typ: reflect.MapOf(key.typ, elem.typ), kind: kindMap, key: key, elem: elem}
	case p.accept("message{"):
		n := p.object()
		n.message = true
		return n
	case p.accept("{"):
		return p.object()
	default:
		return p.scalar()
	}
}

func (p *shapeParser) scalar() *node {
	t, ok := scalars[p.word()]
	p.require(ok)
	if !ok {
		t = rawType
	}
	return describe(t)
}

// object starts after the opening brace.
func (p *shapeParser) object() *node {
	n := &node{kind: kindObject}
	var fields []reflect.StructField
	for i := 0; !p.failed && !p.accept("}"); i++ {
		p.require(i == 0 || p.accept(","))
		if p.accept("...}") {
			n.open = true
			break
		}
		literal, _ := strconv.QuotedPrefix(p.rest)
		name, err := strconv.Unquote(literal)
		p.require(err == nil && p.accept(literal))
		optional := p.accept("?")
		p.require(p.accept(":"))
		m := member{name: name, index: []int{i}, optional: optional, node: p.node()}
		n.members = append(n.members, m)
		fields = append(fields, reflect.StructField{Name: fmt.Sprint("F", i), Type: m.node.typ})
	}
	n.typ = reflect.StructOf(fields)
	return n
}
