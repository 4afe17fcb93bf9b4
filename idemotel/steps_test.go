package idemotel_test

import (
	"context"
	"errors"
	"maps"
	"testing"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/store/memstore"
)

// ship takes a step that works, and one that breaks.
func (r *rig) ship(ctx context.Context, opts ...idempotency.Option) {
	op := idempotency.Operation{Scope: "orders", Name: "/orders/ship", Key: "k"}
	_, _ = idempotency.Do(ctx, r.guard, op, func(ctx context.Context) (int, error) {
		_, _ = idempotency.Step(ctx, "secret-reserve", func(context.Context) (int, error) { return 1, nil })
		return idempotency.Step(ctx, "secret-charge", func(context.Context) (int, error) { return 0, errors.New("timeout") }, opts...)
	}, idempotency.WithRerun())
}

func (s samples) expectOnly(t *testing.T, text string, want samples) {
	t.Helper()
	got := s.containing(text)
	maps.DeleteFunc(got, func(_ string, n float64) bool { return n == 0 })
	if !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestStepInDoubtPagesOnce(t *testing.T) {
	r := newRig(t, memstore.New())
	r.ship(t.Context())
	got := r.scrape(t)
	got.expectOnly(t, "idempotency_unknown_total", samples{unknown(idempotency.CauseDoubt, "operator"): 1})
	got.expectOnly(t, "idempotency_events_total", samples{`idempotency_events_total{event="left_unknown"}`: 1})
	got.expectOnly(t, "idempotency_calls_total", samples{`idempotency_calls_total{method="/orders/ship",outcome="left_unknown"}`: 1})
	got.expectOnly(t, "idempotency_steps_total", samples{
		`idempotency_steps_total{method="/orders/ship",outcome="executed"}`:     1,
		`idempotency_steps_total{method="/orders/ship",outcome="left_unknown"}`: 1,
	})
	got.expectOnly(t, "secret", samples{})
}

func TestStepWithAFailingReconcilerIsCountedAndDoesNotPage(t *testing.T) {
	r := newRig(t, memstore.New())
	for range 2 {
		r.ship(t.Context(), idempotency.WithReconcile(func(context.Context, any) (idempotency.Verdict, error) {
			return idempotency.Verdict{}, errors.New("the bank is down")
		}))
	}
	r.scrape(t).expectOnly(t, "idempotency_unknown_total", samples{
		unknown(idempotency.CauseError, "retry"): 2, unknown(idempotency.CauseError, "reconciler"): 1,
	})
}
