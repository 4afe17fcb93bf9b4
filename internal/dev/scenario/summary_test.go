package scenario_test

import (
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/store/memstore"
)

func TestSummaryHasTheUnknownTTLThatApplies(t *testing.T) {
	for given, want := range map[time.Duration]string{
		72 * time.Hour: "key optional, ttl 24h0m0s, unknown ttl 72h0m0s",
		time.Hour:      "key optional, ttl 24h0m0s, unknown ttl 24h0m0s",
	} {
		guard, err := idempotency.New(memstore.New(), idempotency.SharedScope, idempotency.WithUnknownTTL(given))
		if err != nil {
			t.Fatal(err)
		}
		if policies, err := guard.Check(nil, "/orders/ship"); err != nil || policies[0].Summary != want {
			t.Errorf("got %+v, %v; want %q", policies, err, want)
		}
		if err := guard.Close(t.Context()); err != nil {
			t.Error(err)
		}
	}
}
