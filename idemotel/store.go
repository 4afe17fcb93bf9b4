package idemotel

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/idempotency/idempotency/internal/purpose"
	"github.com/idempotency/idempotency/store"
)

type operation int

const (
	opGet operation = iota
	opClaim
	opRenew
	opComplete
	opRelease
	opScan
	operations
)

var putOperations = [...]operation{
	purpose.Claim:    opClaim,
	purpose.Takeover: opClaim,
	purpose.Renew:    opRenew,
	purpose.Answer:   opComplete,
	purpose.Release:  opRelease,
}

type operationCounts [operations]atomic.Int64

var operationLabels = [operations]metric.MeasurementOption{
	opGet:      operationLabel("get"),
	opClaim:    operationLabel("claim"),
	opRenew:    operationLabel("renew"),
	opComplete: operationLabel("complete"),
	opRelease:  operationLabel("release"),
	opScan:     operationLabel("scan"),
}

// operationRecords spares each measurement the allocation of its argument list.
var operationRecords = func() (records [operations][]metric.RecordOption) {
	for op, label := range operationLabels {
		records[op] = []metric.RecordOption{label}
	}
	return records
}()

func operationLabel(name string) metric.MeasurementOption {
	return metric.WithAttributes(attribute.String("operation", name))
}

// timedStore measures the calls to a store.
type timedStore struct {
	next store.Store
	t    *Telemetry
}

func (s *timedStore) Get(ctx context.Context, id store.ID) (store.Record, error) {
	if id == store.LeaveID { // It only says that the guard has closed.
		return s.next.Get(ctx, id)
	}
	start := time.Now()
	rec, err := s.next.Get(ctx, id)
	s.measure(ctx, opGet, start, err)
	return rec, err
}

func (s *timedStore) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	if purpose.IsNote(next.Version) { // No call depends on it, so its failure must raise no alert.
		return s.next.Put(ctx, id, old, next)
	}
	start := time.Now()
	rec, err := s.next.Put(ctx, id, old, next)
	s.measure(ctx, putOperations[purpose.Of(old, next)], start, err)
	return rec, err
}

func (s *timedStore) Scan(ctx context.Context, q store.Query) (store.Page, error) {
	start := time.Now()
	page, err := s.next.Scan(ctx, q)
	s.measure(ctx, opScan, start, err)
	return page, err
}

func (s *timedStore) measure(ctx context.Context, op operation, start time.Time, err error) {
	s.t.storeTime.Record(ctx, time.Since(start).Seconds(), operationRecords[op]...)
	// Neither a locked record nor a caller that hung up is the store's failure.
	if err != nil && !errors.Is(err, store.ErrBusy) && !errors.Is(err, context.Canceled) {
		s.t.storeErrors[op].Add(1)
	}
}

func (t *Telemetry) collectStoreErrors(o metric.Observer) {
	for op, label := range operationLabels {
		o.ObserveInt64(t.storeErrorCount, t.storeErrors[op].Load(), label)
	}
}
