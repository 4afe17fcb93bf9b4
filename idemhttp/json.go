package idemhttp

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"slices"
	"sync"
	"unicode/utf8"
)

// appendJSON appends text without its spacing, and with each object's members in
// order. It reports false if text does not have the structure of JSON.
//
// Strings and numbers stay as they are spelt, and are not checked. Decoding them
// would make different requests alike, since that rounds numbers, mends bad UTF-8 and
// drops the first of two members with one name.
func appendJSON(b, text []byte) (_ []byte, ok bool) {
	s := sorters.Get().(*sorter)
	s.text, s.out, s.members, s.names = text, b, s.members[:0], s.names[:0]
	ok = s.value(0) && s.next() == 0 && len(s.text) == 0
	b, s.text, s.out = s.out, nil, nil
	if len(text) <= maxPooled {
		sorters.Put(s)
	}
	return b, ok
}

var sorters = sync.Pool{New: func() any { return new(sorter) }}

// sorter copies JSON from text to out. Its methods report false for what is not JSON.
type sorter struct {
	text, out []byte
	// These are stacks, for the objects that are open.
	members []member
	names   []byte

	scratch []byte
}

// member is where a member's folded name is in names, and its text in out.
type member struct{ name, text span }

type span struct{ start, end int }

func (s span) in(b []byte) []byte { return b[s.start:s.end] }

// next skips spacing, and returns the byte that follows, or 0 at the end.
func (s *sorter) next() byte {
	for ; len(s.text) > 0; s.text = s.text[1:] {
		if c := s.text[0]; c != ' ' && c != '\n' && c != '\t' && c != '\r' {
			return c
		}
	}
	return 0
}

// skip passes over c, if that comes next.
func (s *sorter) skip(c byte) bool {
	found := s.next() == c
	if found {
		s.text = s.text[1:]
	}
	return found
}

// take copies n bytes and a comma, and reports whether there were any.
func (s *sorter) take(n int) bool {
	s.out, s.text = append(append(s.out, s.text[:n]...), ','), s.text[n:]
	return n > 0
}

// maxDepth is that of encoding/json.
const maxDepth = 10000

func (s *sorter) value(depth int) bool {
	switch {
	case depth > maxDepth:
		return false
	case s.skip('{'):
		return s.object(depth + 1)
	case s.skip('['):
		s.out = append(s.out, '[')
		for first := true; !s.skip(']'); first = false {
			if !first && !s.skip(',') || !s.value(depth+1) {
				return false
			}
		}
		s.out = append(s.out, ']')
		return true
	case s.next() == '"':
		return s.take(stringLen(s.text))
	default:
		return s.take(literalLen(s.text))
	}
}

// stringLen returns the length of the string that text starts with, or 0 if it has no end.
func stringLen(text []byte) int {
	for n := 1; ; {
		quote := bytes.IndexByte(text[n:], '"')
		if quote < 0 {
			return 0
		}
		backslashes := quote - len(bytes.TrimRight(text[n:n+quote], `\`))
		n += quote + 1
		if backslashes%2 == 0 {
			return n
		}
	}
}

// literalLen returns the length of the number or the word that text starts with.
func literalLen(text []byte) int {
	for n, c := range text {
		if (c < '0' || c > '9') && (c < 'a' || c > 'z') && c != 'E' && c != '-' && c != '+' && c != '.' {
			return n
		}
	}
	return len(text)
}

// maxInline is the longest object that is not replaced by its hash. Each level of
// a deep one would otherwise copy all those inside it.
const maxInline = 256

func (s *sorter) object(depth int) bool {
	start, firstMember, firstName := len(s.out), len(s.members), len(s.names)
	for first := true; !s.skip('}'); first = false {
		m := member{span{start: len(s.names)}, span{start: len(s.out)}}
		if !first && !s.skip(',') || s.next() != '"' || !s.take(stringLen(s.text)) {
			return false
		}
		s.names = appendFolded(s.names, s.out[m.text.start:len(s.out)-1])
		m.name.end = len(s.names)
		if !s.skip(':') || !s.value(depth) {
			return false
		}
		m.text.end = len(s.out)
		s.members = append(s.members, m)
	}

	// Members that a decoder could take for one another keep their order, since the last wins.
	members := s.members[firstMember:]
	slices.SortFunc(members, func(a, b member) int {
		if order := bytes.Compare(a.name.in(s.names), b.name.in(s.names)); order != 0 {
			return order
		}
		return a.text.start - b.text.start
	})
	s.scratch = s.scratch[:0]
	for _, m := range members {
		s.scratch = append(s.scratch, m.text.in(s.out)...)
	}
	if len(s.scratch) > maxInline {
		sum := sha256.Sum256(s.scratch)
		s.out = append(append(s.out[:start], '#'), sum[:]...)
	} else {
		s.out = append(append(append(s.out[:start], '{'), s.scratch...), '}')
	}
	s.members, s.names = s.members[:firstMember], s.names[:firstName]
	return true
}

// appendFolded appends a quoted name as the most lenient decoder sees it: without
// escapes, letter case, hyphens or underscores.
func appendFolded(b, quoted []byte) []byte {
	name := quoted[1 : len(quoted)-1]
	if slices.ContainsFunc(name, func(c byte) bool { return c == '\\' || c >= utf8.RuneSelf }) {
		var decoded string
		_ = json.Unmarshal(quoted, &decoded) // bad names are then all alike
		name = bytes.ToLower(bytes.ToUpper([]byte(decoded)))
	}
	for _, c := range name {
		if 'A' <= c && c <= 'Z' {
			c += 'a' - 'A'
		}
		if c != '_' && c != '-' {
			b = append(b, c)
		}
	}
	return b
}
