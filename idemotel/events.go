package idemotel

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/wire"
)

// kinds are what events are counted by: a refusal's reason, or else the decision.
var kinds = func() []string {
	names := []string{
		string(idempotency.Waited),
		string(idempotency.TakenOver),
		string(idempotency.Resumed),
		string(idempotency.ResumeFailed),
		string(idempotency.GaveUp),
		string(idempotency.Settled),
		string(idempotency.Cancelled),
		string(idempotency.SaveFailed),
		string(idempotency.SavedLate),
		string(idempotency.CacheBypassed),
		string(idempotency.RecordsLost),
	}
	for _, decision := range endings {
		names = append(names, string(decision))
	}
	for reason := range wire.Refusals {
		names = append(names, string(reason))
	}
	return names
}()

// endings are the decisions that end a call or a step.
var endings = []idempotency.Decision{
	idempotency.Executed, idempotency.Replayed, idempotency.Released, idempotency.LeftUnknown, idempotency.Refused,
}

// eventCounts has a count for each of kinds.
type eventCounts []atomic.Int64

func newEventCounts() eventCounts { return make(eventCounts, len(kinds)) }

// kind is one of kinds, with its attributes made in advance.
type kind struct {
	index   int
	outcome attribute.KeyValue
	event   metric.ObserveOption
	span    []attribute.KeyValue
}

var kindByName = func() map[string]*kind {
	byName := map[string]*kind{}
	for i, name := range kinds {
		label := strings.ToLower(name)
		byName[name] = &kind{
			index:   i,
			outcome: attribute.String("outcome", label),
			event:   metric.WithAttributes(attribute.String("event", label)),
			span:    []attribute.KeyValue{attribute.String("idempotency.outcome", label)},
		}
	}
	return byName
}()

func (t *Telemetry) observe(ctx context.Context, e idempotency.Event) {
	name := string(e.Decision)
	if e.Decision == idempotency.Refused && e.Reason != "" {
		name = string(e.Reason)
	}
	k := kindByName[name]
	if k == nil {
		return // a metric must not fail a call
	}
	if e.Observed {
		t.methods.of(&e).observed.add(k, &e)
		return
	}
	if e.Step != "" && slices.Contains(endings, e.Decision) {
		t.methods.of(&e).steps[k.index].Add(1)
		// An unknown step is counted through its call's own event, except when the
		// step's reconciler is failing: the call's event does not show that.
		if e.Decision == idempotency.Refused && !e.NeedsOperator {
			t.unknown.add(&e)
		}
		return
	}
	t.events[k.index].Add(1)

	if e.Decision == idempotency.Waited {
		t.waitTime.Record(ctx, e.Duration.Seconds(), t.methods.of(&e).record...)
	}
	if e.Final || e.Decision == idempotency.LeftUnknown { // Cancel can leave a key unknown outside any call.
		t.unknown.add(&e)
	}
	if !e.Final {
		return
	}
	m := t.methods.of(&e)
	m.calls[k.index].Add(1)
	if e.Decision == idempotency.Executed {
		t.recordSize.Record(ctx, int64(e.Size), m.record...)
	}
	trace.SpanFromContext(ctx).SetAttributes(k.span...)
}

func (t *Telemetry) observeKeyless(_ context.Context, method string) {
	t.methods.of(&idempotency.Event{Method: method}).keyless.Add(1)
}

func (t *Telemetry) collectEvents(o metric.Observer) {
	for _, k := range kindByName {
		o.ObserveInt64(t.eventCount, t.events[k.index].Load(), k.event)
	}
	for _, m := range t.methods.all() {
		o.ObserveInt64(t.keylessCount, m.keyless.Load(), metric.WithAttributes(m.label))
		t.collectObserved(o, m)
		for _, k := range kindByName {
			if n := m.calls[k.index].Load(); n > 0 {
				o.ObserveInt64(t.callCount, n, metric.WithAttributes(m.label, k.outcome))
			}
			if n := m.steps[k.index].Load(); n > 0 {
				o.ObserveInt64(t.stepCount, n, metric.WithAttributes(m.label, k.outcome))
			}
		}
	}
}
