package idemotel

import (
	"maps"
	"math"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/cow"
)

const (
	// otherMethod stands for the methods that get no label of their own.
	otherMethod = "other"
	// maxUnlinked bounds the labels of hand-written, dynamic and proxied methods.
	maxUnlinked = 100
	// maxMethodLen bounds the length of their names.
	maxMethodLen = 300
)

var plausibleMethod = regexp.MustCompile(`^/[\w.]+/\w+$`)

// method is what is kept for one value of the method label.
type method struct {
	label        attribute.KeyValue
	record       []metric.RecordOption
	calls, steps eventCounts
	keyless      atomic.Int64
	observed     observedCounts
}

func newMethod(name string) *method {
	label := attribute.String("method", name)
	return &method{label: label, record: []metric.RecordOption{metric.WithAttributes(label)}, calls: newEventCounts(), steps: newEventCounts()}
}

// methods is a bounded set of labels. Finding a known one takes no lock.
type methods struct {
	// linked has the methods of this program's .proto files, and otherMethod.
	linked   cow.Map[string, *method]
	unlinked cow.Map[string, *method]
}

func (ms *methods) all() []*method {
	return slices.AppendSeq(slices.Collect(maps.Values(ms.linked.Snapshot())), maps.Values(ms.unlinked.Snapshot()))
}

func (ms *methods) of(e *idempotency.Event) *method {
	if m := ms.linked.Snapshot()[e.Method]; m != nil {
		return m
	}
	if m := ms.unlinked.Snapshot()[e.Method]; m != nil {
		return m
	}
	name := otherMethod
	switch {
	case isLinked(e.Method):
		name = e.Method
	case e.Reason == idempotency.ReasonKeyInvalid:
		// With grpc.UnknownServiceHandler, a caller can make up any method name, and the
		// call is refused as KEY_INVALID. Such names must not use up the labels.
	case len(ms.unlinked.Snapshot()) < maxUnlinked && len(e.Method) <= maxMethodLen && plausibleMethod.MatchString(e.Method):
		if m, ok := ms.unlinked.Add(e.Method, newMethod(e.Method), maxUnlinked); ok {
			return m
		}
	}
	if m := ms.linked.Snapshot()[name]; m != nil {
		return m
	}
	m, _ := ms.linked.Add(name, newMethod(name), math.MaxInt)
	return m
}

// isLinked reports whether the method is in a .proto file of this program.
func isLinked(fullMethod string) bool {
	rest, rooted := strings.CutPrefix(fullMethod, "/")
	service, name, _ := strings.Cut(rest, "/")
	d, _ := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(service))
	sd, ok := d.(protoreflect.ServiceDescriptor)
	return rooted && ok && sd.Methods().ByName(protoreflect.Name(name)) != nil
}
