package idemotel_test

import (
	"context"
	"errors"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/memstore"
)

func TestResumingIsMeasured(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, broken := newRig(t, memstore.New()), errors.New("broken")
		resume := idempotency.WithResume(func(context.Context, string, *testpb.Request) (*testpb.Response, error) { return nil, broken })
		var err error
		r.guard, err = r.telemetry.NewGuard(memstore.New(), idempotency.SharedScope, idempotency.WithEncryption(make([]byte, 32)),
			idempotency.WithLogger(slog.New(slog.DiscardHandler)), idempotency.ForMethod(charge, resume, idempotency.WithMaxReruns(2)))
		check(t, err)
		r.call(t.Context(), charge, "k", 1, failWith(broken))
		time.Sleep(time.Hour)
		r.scrape(t).expect(t, samples{
			`idempotency_events_total{event="resumed"}`: 2, `idempotency_events_total{event="gave_up"}`: 1,
			"idempotency_unfinished_calls": 1, "idempotency_unfinished_age_seconds": 3600,
		})
		check(t, r.guard.Close(t.Context()))
	})
}
