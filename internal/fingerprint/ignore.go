package fingerprint

import (
	"fmt"
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"
)

// Ignore is a tree of fields to leave out. A field that maps to nil is left
// out whole; any other maps to what is left out of its messages.
type Ignore map[protoreflect.FieldNumber]Ignore

// Add adds the field of md at a dotted path. The path may pass through
// messages and lists of messages. After an error the tree is unchanged.
func (ig Ignore) Add(md protoreflect.MessageDescriptor, path string) error {
	var numbers []protoreflect.FieldNumber
	for name := range strings.SplitSeq(path, ".") {
		if md == nil {
			return fmt.Errorf("%q: %q is inside a field that is a map, an Any or no message", path, name)
		}
		fd := Field(md, name)
		if fd == nil {
			return fmt.Errorf("%q: %s has no field %q", path, md.FullName(), name)
		}
		numbers = append(numbers, fd.Number())
		md = fd.Message()
		if fd.IsMap() || md != nil && md.FullName() == "google.protobuf.Any" {
			md = nil
		}
	}

	last := len(numbers) - 1
	for _, num := range numbers[:last] {
		inner, named := ig[num]
		if named && inner == nil {
			return nil
		}
		if !named {
			inner = Ignore{}
			ig[num] = inner
		}
		ig = inner
	}
	ig[numbers[last]] = nil
	return nil
}

// Field finds a field by its name in the schema or in JSON, or returns nil.
func Field(md protoreflect.MessageDescriptor, name string) protoreflect.FieldDescriptor {
	name = strings.TrimSpace(name)
	if fd := md.Fields().ByName(protoreflect.Name(name)); fd != nil {
		return fd
	}
	return md.Fields().ByJSONName(name)
}
