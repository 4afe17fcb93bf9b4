// Package idemotel reports what a guard does as OpenTelemetry metrics, and puts
// each keyed call's outcome on its span as "idempotency.outcome".
//
//	telemetry, err := idemotel.New(idemotel.WithRedis(rdb))
//	guard, err := telemetry.NewGuard(st, callerID, options...)
//
// It uses only the OpenTelemetry API; the program chooses the SDK and the
// exporter. No key or scope is ever an attribute. docs/metrics.md lists the
// metrics, and docs/alerts.yml has Prometheus rules for them.
//
// A step in doubt leaves its call unknown, so idempotency.unknown counts it once, as
// the call: with the cause "doubt" if it needs an operator, and otherwise "error". An
// observed call is in no other series of keyed calls, and its store calls are not
// timed. Nor is [idempotency.Complete], which is the handler's own write. A locked
// record, or a caller that has left, is not counted as an error of the store's.
package idemotel

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/redis/go-redis/v9"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/tiered"
)

const scopeName = "github.com/idempotency/idempotency/idemotel"

// Option configures [New].
type Option func(*config) error

type config struct {
	provider metric.MeterProvider
	redis    *redisProbe
}

// WithMeterProvider sets where metrics go. The default is the global provider.
func WithMeterProvider(provider metric.MeterProvider) Option {
	return func(c *config) error {
		if provider == nil {
			return errors.New("WithMeterProvider: the provider is nil")
		}
		c.provider = provider
		return nil
	}
}

// WithRedis adds the memory, keys, expiries and evictions of rdb's server, or of
// each master of its Cluster. Every collection sends INFO and waits for up to a
// second. If that fails, idempotency.redis.up is 0 and the collection goes on.
func WithRedis(rdb redis.UniversalClient) Option {
	return func(c *config) error {
		if rdb == nil {
			return errors.New("WithRedis: the client is nil")
		}
		c.redis = &redisProbe{rdb: rdb}
		return nil
	}
}

// Telemetry measures the guards that it makes, and reports their sum. It is safe
// for concurrent use.
type Telemetry struct {
	*instruments
	registration metric.Registration
	redis        *redisProbe // nil unless asked for

	// Counts are kept here and read at collection. That is cheaper for a call
	// than a synchronous counter, and lets a series start at zero.
	methods     methods
	events      eventCounts
	unknown     unknownCounts
	storeErrors operationCounts

	mu     sync.Mutex
	guards []*idempotency.Guard
	caches []*tiered.Store
}

// New registers the metrics. It contacts nothing.
func New(opts ...Option) (*Telemetry, error) {
	cfg := config{provider: otel.GetMeterProvider()}
	for _, opt := range opts {
		if err := opt(&cfg); err != nil {
			return nil, fmt.Errorf("idemotel: %w", err)
		}
	}
	meter := cfg.provider.Meter(scopeName)
	in, err := newInstruments(meter)
	if err != nil {
		return nil, fmt.Errorf("idemotel: create the instruments: %w", err)
	}
	t := &Telemetry{instruments: in, redis: cfg.redis, events: newEventCounts(), unknown: newUnknownCounts()}
	t.registration, err = meter.RegisterCallback(t.collect, in.observables...)
	if err != nil {
		return nil, fmt.Errorf("idemotel: register the callback: %w", err)
	}
	return t, nil
}

// NewGuard is [idempotency.New] for a measured guard: it observes the guard's
// events, times its store calls, and reads its [idempotency.Stats] and, if st is
// a [tiered.Store], the cache's breaker.
func (t *Telemetry) NewGuard(st store.Store, scope func(context.Context) (string, error), opts ...idempotency.Option) (*idempotency.Guard, error) {
	if st == nil {
		return nil, errors.New("idemotel: the store is nil")
	}
	opts = append(slices.Clip(opts), idempotency.WithObserver(t.observe), idempotency.WithKeylessObserver(t.observeKeyless))
	guard, err := idempotency.New(&timedStore{st, t}, scope, opts...)
	if err != nil {
		return nil, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.guards = append(t.guards, guard)
	if cache, ok := st.(*tiered.Store); ok {
		t.caches = append(t.caches, cache)
	}
	return guard, nil
}

// Close unregisters the counters and gauges, and leaves the guards working. It is
// needed only if the meter provider outlives the guards. A provider that pushes
// should be flushed first.
func (t *Telemetry) Close() error {
	return t.registration.Unregister()
}

func (t *Telemetry) collect(ctx context.Context, o metric.Observer) error {
	t.collectGuards(o)
	t.collectEvents(o)
	t.collectUnknown(o)
	t.collectStoreErrors(o)
	if t.redis != nil {
		t.collectRedis(ctx, o)
	}
	return nil
}

func (t *Telemetry) collectGuards(o metric.Observer) {
	t.mu.Lock()
	defer t.mu.Unlock()
	var sum idempotency.Stats
	for _, guard := range t.guards {
		s := guard.Stats()
		sum.Running += s.Running
		sum.Waiting += s.Waiting
		sum.PendingSaves += s.PendingSaves
		sum.DroppedObservations += s.DroppedObservations
		sum.EvictedNotes += s.EvictedNotes
		sum.Unfinished += s.Unfinished
		sum.OldestUnfinished = max(sum.OldestUnfinished, s.OldestUnfinished)
	}
	o.ObserveInt64(t.observedDropped, sum.DroppedObservations)
	o.ObserveInt64(t.observedEvicted, sum.EvictedNotes)
	o.ObserveInt64(t.running, int64(sum.Running))
	o.ObserveInt64(t.waiting, int64(sum.Waiting))
	o.ObserveInt64(t.pendingSaves, int64(sum.PendingSaves))
	o.ObserveInt64(t.unfinished, int64(sum.Unfinished))
	o.ObserveInt64(t.oldestUnfinished, int64(sum.OldestUnfinished.Seconds()))

	if len(t.caches) > 0 {
		worst := tiered.BreakerClosed
		for _, cache := range t.caches {
			worst = max(worst, cache.Breaker())
		}
		o.ObserveInt64(t.breaker, int64(worst))
	}
}
