package idemotel

import (
	"maps"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/idempotency/idempotency"
)

const (
	// otherMethod stands for the methods that get no label of their own.
	otherMethod = "other"
	// maxUnlinked bounds the labels of hand-written, dynamic and proxied methods.
	maxUnlinked = 100
)

var plausibleMethod = regexp.MustCompile(`^/[\w.]{1,200}/\w{1,100}$`)

// method is what is kept for one value of the method label.
type method struct {
	label  attribute.KeyValue
	record []metric.RecordOption
	calls  eventCounts
}

// methods is a bounded set of labels. Finding a known one takes no lock.
type methods struct {
	byName   atomic.Pointer[map[string]*method]
	mu       sync.Mutex
	unlinked int
}

func (ms *methods) all() map[string]*method {
	if byName := ms.byName.Load(); byName != nil {
		return *byName
	}
	return nil
}

func (ms *methods) of(e *idempotency.Event) *method {
	if m := ms.all()[e.Method]; m != nil {
		return m
	}
	name, linked := e.Method, isLinked(e.Method)
	// An unknown-service handler is a stream, refused as KEY_INVALID under any
	// name that its caller chose. Such names must not use up the labels.
	if !linked && (e.Reason == idempotency.ReasonKeyInvalid || !plausibleMethod.MatchString(name)) {
		name = otherMethod
	}

	ms.mu.Lock()
	defer ms.mu.Unlock()
	known := ms.all()
	if known[name] == nil && !linked && name != otherMethod {
		if ms.unlinked < maxUnlinked {
			ms.unlinked++
		} else {
			name = otherMethod
		}
	}
	if m := known[name]; m != nil {
		return m
	}
	m := &method{label: attribute.String("method", name)}
	m.record = []metric.RecordOption{metric.WithAttributes(m.label)}
	grown := map[string]*method{name: m}
	maps.Copy(grown, known)
	ms.byName.Store(&grown)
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
