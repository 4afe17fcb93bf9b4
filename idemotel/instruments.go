package idemotel

import (
	"errors"

	"go.opentelemetry.io/otel/metric"
)

// instruments are all the metrics. docs/metrics.md describes them.
type instruments struct {
	waitTime, storeTime metric.Float64Histogram
	recordSize          metric.Int64Histogram

	callCount, stepCount, eventCount, unknownCount, storeErrorCount metric.Int64Observable
	keylessCount, running, waiting, pendingSaves, breaker           metric.Int64Observable

	observedCalls, observedDuplicates, observedDropped, observedEvicted metric.Int64Observable
	unfinished, oldestUnfinished                                        metric.Int64Observable

	redisUp, redisMemory, redisLimit, redisKeys, redisExpired, redisEvicted metric.Int64Observable

	observables []metric.Observable
}

func newInstruments(m metric.Meter) (*instruments, error) {
	in := &instruments{}
	var errs []error
	keep := func(o metric.Int64Observable, err error) metric.Int64Observable {
		in.observables, errs = append(in.observables, o), append(errs, err)
		return o
	}
	counter := func(name, unit, help string) metric.Int64Observable {
		return keep(m.Int64ObservableCounter(name, metric.WithUnit(unit), metric.WithDescription(help)))
	}
	level := func(name, unit, help string) metric.Int64Observable {
		return keep(m.Int64ObservableUpDownCounter(name, metric.WithUnit(unit), metric.WithDescription(help)))
	}
	gauge := func(name, unit, help string) metric.Int64Observable {
		return keep(m.Int64ObservableGauge(name, metric.WithUnit(unit), metric.WithDescription(help)))
	}
	seconds := func(name, help string, bounds ...float64) metric.Float64Histogram {
		h, err := m.Float64Histogram(name, metric.WithUnit("s"), metric.WithDescription(help),
			metric.WithExplicitBucketBoundaries(bounds...))
		errs = append(errs, err)
		return h
	}

	in.callCount = counter("idempotency.calls", "{call}", "Keyed calls, by method and outcome.")
	in.stepCount = counter("idempotency.steps", "{step}", "Steps of keyed calls, by method and outcome.")
	in.keylessCount = counter("idempotency.keyless.calls", "{call}", "Calls that ran with no key, by method.")
	in.eventCount = counter("idempotency.events", "{event}", "Outcomes and other decisions of all methods, counted from zero.")
	in.unknownCount = counter("idempotency.unknown", "{call}", "Calls that left a key unknown or found it so, by cause and by what the key needs.")
	in.waitTime = seconds("idempotency.wait.duration", "Time that a duplicate waited for another attempt.",
		.001, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30)
	in.running = level("idempotency.handlers.running", "{handler}", "Handlers that hold a key.")
	in.waiting = level("idempotency.duplicates.waiting", "{call}", "Duplicates that wait for an answer.")
	in.pendingSaves = level("idempotency.saves.pending", "{write}", "Answers and releases that the store has not yet taken.")
	in.unfinished = gauge("idempotency.unfinished.calls", "{call}", "Calls that servers are resuming, or have given up on.")
	in.oldestUnfinished = gauge("idempotency.unfinished.age", "s", "Time since the oldest unfinished call began.")

	in.observedCalls = counter("idempotency.observed.calls", "{call}", "Calls that were only observed, by method, code and what would have happened.")
	in.observedDuplicates = counter("idempotency.observed.duplicates", "{call}", "Observed calls that repeated one which had, or may have had, an effect.")
	in.observedDropped = counter("idempotency.observed.dropped", "{call}", "Observed calls that were not compared with others.")
	in.observedEvicted = counter("idempotency.observed.evicted", "{key}", "Observed keys that were forgotten before their TTL.")

	in.storeTime = seconds("idempotency.store.duration", "Time of a store call, by operation.",
		.0001, .00025, .0005, .001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5)
	in.storeErrorCount = counter("idempotency.store.errors", "{error}", "Store calls that failed, by operation.")
	in.breaker = gauge("idempotency.cache.breaker.state", "{state}", "The cache's breaker: 0 closed, 1 half-open, 2 open.")

	in.redisUp = gauge("idempotency.redis.up", "{state}", "1 if every Redis master answered INFO in time, else 0.")
	in.redisMemory = gauge("idempotency.redis.memory.used", "By", "Redis's used_memory.")
	in.redisLimit = gauge("idempotency.redis.memory.limit", "By", "Redis's maxmemory, or 0 for no limit.")
	in.redisKeys = gauge("idempotency.redis.keys", "{key}", "Keys in Redis, of any database and prefix.")
	in.redisExpired = counter("idempotency.redis.keys.expired", "{key}", "Keys that Redis has expired.")
	in.redisEvicted = counter("idempotency.redis.keys.evicted", "{key}", "Keys that Redis has evicted for want of memory.")

	var err error
	in.recordSize, err = m.Int64Histogram("idempotency.record.size", metric.WithUnit("By"),
		metric.WithDescription("Size of a handler's answer as it is stored."),
		metric.WithExplicitBucketBoundaries(64, 256, 1<<10, 4<<10, 16<<10, 64<<10, 256<<10, 1<<20, 4<<20))
	return in, errors.Join(append(errs, err)...)
}
