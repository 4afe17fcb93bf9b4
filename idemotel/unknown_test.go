package idemotel_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/store/memstore"
)

func unknown(cause idempotency.Cause, needs string) string {
	return fmt.Sprintf("idempotency_unknown_total{cause=%q,needs=%q}", cause, needs)
}

func TestUnknownKeysAreCountedByWhatTheyNeed(t *testing.T) {
	reconciler := func(v idempotency.Verdict, err error) idempotency.Option {
		return idempotency.WithReconcile(func(context.Context, any) (idempotency.Verdict, error) { return v, err })
	}
	operator, retry := unknown(idempotency.CauseError, "operator"), unknown(idempotency.CauseError, "retry")
	for name, tc := range map[string]struct {
		policy idempotency.Option
		want   samples
	}{
		"default":     {idempotency.WithDefaults(), samples{operator: 2}},
		"rerun":       {idempotency.WithRerun(), samples{retry: 1}},
		"reconciled":  {reconciler(idempotency.Succeeded(receipt), nil), samples{retry: 1}},
		"cannot tell": {reconciler(idempotency.Verdict{}, nil), samples{retry: 1, operator: 1}},
		"reconciler fails": {reconciler(idempotency.Verdict{}, errors.New("the bank is down")),
			samples{retry: 1, unknown(idempotency.CauseError, "reconciler"): 1}},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, memstore.New())
			var err error
			r.guard, err = r.telemetry.NewGuard(memstore.New(), idempotency.SharedScope, tc.policy, idempotency.WithLogger(slog.New(slog.DiscardHandler)))
			check(t, err)
			r.call(t.Context(), charge, "k", 1, failWith(status.Error(codes.Unavailable, "connection refused")))
			r.call(t.Context(), charge, "k", 1, succeed)

			got := r.scrape(t).containing("idempotency_unknown_total")
			got.expect(t, samples{unknown(idempotency.CauseCrash, "operator"): 0})
			maps.DeleteFunc(got, func(_ string, n float64) bool { return n == 0 })
			if !maps.Equal(got, tc.want) {
				t.Errorf("got %v, want %v", got, tc.want)
			}
		})
	}
}

func TestCancellationsAreCounted(t *testing.T) {
	r := newRig(t, memstore.New())
	_, err := r.guard.Check(nil, charge)
	check(t, err)
	for key, sent := range map[string]time.Time{"k": time.Now(), "old": time.Now().AddDate(-1, 0, 0)} {
		_, err := r.guard.Cancel(t.Context(), "secret-scope", charge, key, idempotency.WithFirstSent(sent))
		check(t, err)
	}
	r.call(t.Context(), charge, "k", 1, succeed)
	r.scrape(t).expect(t, samples{
		`idempotency_events_total{event="cancelled"}`: 1, `idempotency_events_total{event="key_cancelled"}`: 1,
		unknown(idempotency.CauseForgotten, "operator"): 1,
	})
}
