package idemotel_test

import (
	"context"
	"errors"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
)

type downStore struct{ store.Store }

func (downStore) Put(context.Context, store.ID, store.Version, store.Record) (store.Record, error) {
	return store.Record{}, errors.New("the store is down")
}

// observeSome returns a scrape after a success, a declined card and a failure, each sent twice.
func observeSome(t *testing.T, st store.Store) samples {
	r := newRig(t, st)
	var err error
	r.guard, err = r.telemetry.NewGuard(st, idempotency.SharedScope, idempotency.WithObserveOnly())
	check(t, err)
	for range 2 {
		r.call(t.Context(), charge, "a", 1, succeed)
		r.call(t.Context(), charge, "b", 1, failWith(errors.New("declined")))
		r.call(t.Context(), charge, "c", 1, failWith(status.Error(codes.Unavailable, "no bank")))
	}
	r.call(t.Context(), charge, "a", 2, succeed)
	check(t, r.guard.Close(t.Context()))
	return r.scrape(t)
}

func TestObservedCallsHaveSeriesOfTheirOwn(t *testing.T) {
	calls := func(labels, outcome string) string {
		return `idempotency_observed_calls_total{` + labels + `,method="` + charge + `",outcome="` + outcome + `"}`
	}
	observeSome(t, memstore.New()).expectOnly(t, "idempotency_", samples{
		calls(`code="OK"`, "executed"):                                   1,
		calls(`code="OK"`, "replayed"):                                   1,
		calls(`cause="error",code="Unknown"`, "left_unknown"):            1,
		calls(`cause="error",code="Unavailable"`, "left_unknown"):        1,
		calls(`code="Unknown"`, "outcome_unknown"):                       2,
		calls(`code="InvalidArgument"`, "key_reused"):                    1,
		`idempotency_observed_duplicates_total{method="` + charge + `"}`: 3,
	})
	observeSome(t, downStore{memstore.New()}).expectOnly(t, "idempotency_", samples{
		calls(`code="OK"`, "executed"):                            3,
		calls(`cause="error",code="Unknown"`, "left_unknown"):     2,
		calls(`cause="error",code="Unavailable"`, "left_unknown"): 2,
		"idempotency_observed_dropped_total":                      7,
	})
}
