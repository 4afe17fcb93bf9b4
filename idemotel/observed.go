package idemotel

import (
	"math"
	"sync/atomic"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"google.golang.org/grpc/codes"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/cow"
)

// observedCounts is one method's calls under WithObserveOnly. They are in series of their
// own, which no alert reads.
type observedCounts struct {
	calls      cow.Map[observedKind, *atomic.Int64]
	duplicates atomic.Int64
}

type observedKind struct {
	*kind
	code  codes.Code
	cause idempotency.Cause
}

func (counts *observedCounts) add(k *kind, e *idempotency.Event) {
	if isDuplicate(e) {
		counts.duplicates.Add(1)
	}
	if !e.Final {
		return
	}
	key := observedKind{k, e.Code, e.Cause}
	if key.code > codes.Unauthenticated { // A handler may return any number.
		key.code = codes.Unknown
	}
	n := counts.calls.Snapshot()[key]
	if n == nil {
		n, _ = counts.calls.Add(key, new(atomic.Int64), math.MaxInt)
	}
	n.Add(1)
}

// isDuplicate is true for one event of each call that repeats an earlier call's key and request.
func isDuplicate(e *idempotency.Event) bool {
	if e.Decision == idempotency.Refused {
		return e.Reason == idempotency.ReasonDuplicate || e.Reason == idempotency.ReasonInProgress || e.Reason == idempotency.ReasonOutcomeUnknown
	}
	return e.Decision == idempotency.Replayed || e.Decision == idempotency.TakenOver
}

func (t *Telemetry) collectObserved(o metric.Observer, m *method) {
	calls := m.observed.calls.Snapshot()
	if len(calls) > 0 {
		o.ObserveInt64(t.observedDuplicates, m.observed.duplicates.Load(), metric.WithAttributes(m.label))
	}
	for k, n := range calls {
		labels := []attribute.KeyValue{m.label, k.outcome, attribute.String("code", k.code.String())}
		if k.cause != "" {
			labels = append(labels, attribute.String("cause", string(k.cause)))
		}
		o.ObserveInt64(t.observedCalls, n.Load(), metric.WithAttributes(labels...))
	}
}
