package idemotel

import (
	"sync/atomic"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/idempotency/idempotency"
)

// What an unknown key needs before it can be settled.
const (
	needsOperator   = "operator"   // no retry is going to settle it
	needsRetry      = "retry"      // which reruns or reconciles it
	needsReconciler = "reconciler" // which has just failed, and must work again
)

type unknownKind struct {
	cause idempotency.Cause
	needs string
}

// unknownCounts counts the calls that left a key unknown or found it so. It has
// every kind from the start, so that an alert sees the first such call.
type unknownCounts map[unknownKind]*atomic.Int64

func newUnknownCounts() unknownCounts {
	counts := unknownCounts{}
	for _, cause := range [...]idempotency.Cause{
		idempotency.CauseCrash, idempotency.CauseError, idempotency.CauseDoubt,
		idempotency.CauseCancelled, idempotency.CausePanic, idempotency.CauseForgotten,
		idempotency.CauseRolledBack, idempotency.CauseUnfinished, idempotency.CauseUnreadable, otherCause,
	} {
		for _, needs := range [...]string{needsOperator, needsRetry, needsReconciler} {
			counts[unknownKind{cause, needs}] = new(atomic.Int64)
		}
	}
	return counts
}

// otherCause labels a cause that a later release stored and this one does not know.
const otherCause = "other"

func (counts unknownCounts) add(e *idempotency.Event) {
	if e.Cause == "" {
		return
	}
	kind := unknownKind{e.Cause, needsRetry}
	if e.NeedsOperator {
		kind.needs = needsOperator
	} else if e.Decision == idempotency.Refused {
		kind.needs = needsReconciler // any other refusal of an unknown key needs an operator
	}
	if counts[kind] == nil {
		kind.cause = otherCause
	}
	counts[kind].Add(1)
}

func (t *Telemetry) collectUnknown(o metric.Observer) {
	for kind, n := range t.unknown {
		o.ObserveInt64(t.unknownCount, n.Load(),
			metric.WithAttributes(attribute.String("cause", string(kind.cause)), attribute.String("needs", kind.needs)))
	}
}
