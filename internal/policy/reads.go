package policy

import (
	"iter"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/descriptorpb"
)

// longRunningReads poll an operation, so a replay would never show it ending.
var longRunningReads = []string{
	"/google.longrunning.Operations/GetOperation",
	"/google.longrunning.Operations/ListOperations",
	"/google.longrunning.Operations/WaitOperation",
}

// isRead reports whether a method only reads. md may be nil.
func isRead(method string, md protoreflect.MethodDescriptor) bool {
	if slices.Contains(longRunningReads, method) || md == nil {
		return slices.Contains(longRunningReads, method)
	}
	opts, _ := md.Options().(*descriptorpb.MethodOptions)
	encoded, _ := proto.Marshal(md.Options())
	gets, others := httpBindings(encoded, httpOption)
	return opts.GetIdempotencyLevel() == descriptorpb.MethodOptions_NO_SIDE_EFFECTS || gets > 0 && others == 0
}

// The numbers of the option google.api.http, and of the fields of its HttpRule.
// It is read from bytes, because linking its Go package would clash with the copy
// that many programs generate for themselves.
const (
	httpOption         = 72295728
	ruleGet            = 2
	rulePut            = 3
	rulePatch          = 6
	ruleCustom         = 8
	additionalBindings = 11
)

// httpBindings counts the bindings of the rules that are in a message's field.
func httpBindings(message []byte, field protowire.Number) (gets, others int) {
	for number, rule := range bytesFields(message) {
		if number != field {
			continue
		}
		for number := range bytesFields(rule) {
			if number == ruleGet {
				gets++
			} else if number >= rulePut && number <= rulePatch || number == ruleCustom {
				others++
			}
		}
		moreGets, moreOthers := httpBindings(rule, additionalBindings)
		gets, others = gets+moreGets, others+moreOthers
	}
	return gets, others
}

// bytesFields yields the fields of an encoded message that hold text or messages.
func bytesFields(b []byte) iter.Seq2[protowire.Number, []byte] {
	return func(yield func(protowire.Number, []byte) bool) {
		for number, typ, n := protowire.ConsumeField(b); n > 0; number, typ, n = protowire.ConsumeField(b) {
			value, _ := protowire.ConsumeBytes(b[protowire.SizeTag(number):n])
			b = b[n:]
			if typ == protowire.BytesType && !yield(number, value) {
				return
			}
		}
	}
}
