package scenario_test

import (
	"bytes"
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
)

// These are the shortest forms of faults that internal/dev/simulation can find, but only rarely.

func TestOverruledHandlerSendsNothingOfItsOwnAndStaysListed(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a := r.Replica(idempotency.WithRerun())
		handler := idemhttp.Middleware(a.Guard)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_, _ = e.Step(r.Context(), "charge", rig.ErrNotTried)
			_, _ = e.Step(r.Context(), "ship", nil)
			w.Header().Set("Location", "/orders/1")
			w.WriteHeader(http.StatusCreated)
		}))
		req, w := httptest.NewRequest(http.MethodPost, "/orders", nil), httptest.NewRecorder()
		req.Header.Set(idempotency.KeyHeader, "k")
		req.Header.Set("X-User", "alice")
		handler.ServeHTTP(w, req)
		rig.WantEqual(t, "the response", []any{w.Code, w.Header().Get("Location")}, []any{http.StatusServiceUnavailable, ""})
		e.Want(t, "charge")
		wantListed(t, a, "k  unfinished")
	})
}

func TestRefusedStepStopsItsRunUntilItHasAnAnswer(t *testing.T) {
	// As when another branch asks for "ship" between two tries of "charge".
	refuseShip := func(r *rig.Service, e *rig.Effects) rig.HeldCall {
		call := r.Replica(idempotency.WithRerun()).Begin("k")
		_, _ = e.Step(call.Ctx, "charge", rig.ErrNotTried)
		for range 2 {
			_, _ = e.Step(call.Ctx, "ship", nil)
			_, _ = e.Step(call.Ctx, "charge", rig.ErrNotTried)
		}
		rig.Must(e.Step(call.Ctx, "charge", nil))
		return call
	}
	tries := []string{"charge", "charge", "charge", "charge"}
	rig.SimulateCase(t, "so there is no fallback, and no success without it", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		call := refuseShip(r, &e)
		_, _ = e.Step(call.Ctx, "ship by air", nil)
		call.Finish(nil).WantCode(codes.Unavailable)
		e.Want(t, tries...)
	})
	rig.SimulateCase(t, "and may be tried again", func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		call := refuseShip(r, &e)
		rig.Must(e.Step(call.Ctx, "ship", nil))
		call.Finish(nil).WantFresh(1)
		e.Want(t, append(tries, "ship")...)
	})
}

func TestStepsExpireFromTheFirstAttemptEvenIfItWasReleased(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a := r.Replica(idempotency.WithRerun())
		call := a.Begin("k")
		_, err := e.Step(call.Ctx, "charge", rig.ErrNotTried)
		call.Finish(err)
		a.Inspect("k", idempotency.StateAbsent)

		time.Sleep(rig.DefaultTTL * 2 / 3)
		call = a.Begin("k")
		rig.Must(e.Step(call.Ctx, "charge", nil))
		call.Finish(rig.ErrStoreCut)

		time.Sleep(rig.DefaultTTL * 2 / 3)
		r.Script(e.Steps("charge"))
		a.Charge("k").WantRefusal(idempotency.ReasonOutcomeUnknown)
		e.Want(t, "charge", "charge")
	})
}

func TestForgottenCallThatIsOlderThanItsTTLRunsNoStep(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a := r.Replica(idempotency.WithRerun())
		checkout := func(primary error) rig.Action {
			return func(ctx context.Context, _ *testpb.Response) error {
				_, err := e.Step(ctx, "primary", primary, idempotency.WithRerun())
				if err != nil {
					_, err = e.Step(ctx, "backup", nil)
				}
				return err
			}
		}
		r.Script(checkout(rig.ErrDeclined), checkout(nil), checkout(nil))
		a.Charge("k").WantFresh(1)
		time.Sleep(rig.DefaultTTL + time.Hour)
		for range 2 {
			a.ChargeIn(aged(t.Context(), "90000000")).WantRefusal(idempotency.ReasonOutcomeUnknown)
		}
		e.Want(t, "primary", "backup")
	})
}

func TestStepsInsideOneThatIsTriedAgainMayHaveBeenLost(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		st := useForgetfulStore(r)
		call := r.Replica().Begin("k")
		pay := func(ctx context.Context) (string, error) {
			if _, err := e.Step(ctx, "charge", nil); err != nil {
				return "", err
			}
			return "", rig.ErrNotTried
		}
		_, _ = idempotency.Step(call.Ctx, "pay", pay)
		time.Sleep(time.Second)
		st.forget()
		_, err := idempotency.Step(call.Ctx, "pay", pay)
		call.Finish(err).WantRefusal(idempotency.ReasonOutcomeUnknown)
		e.Want(t, "charge")
	})
}

func TestSuccessAfterCompleteIsNotSentUnchecked(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a := r.Replica()
		r.Script(func(ctx context.Context, resp *testpb.Response) error {
			defer a.Store.Cut() // The database goes down, and the handler ignores its commit's error.
			return idempotency.Complete(ctx, &rig.FakeTx{Store: r.Store}, resp)
		})
		a.Charge("k").WantRefusal(idempotency.ReasonOutcomeUnknown)
	})
}

func TestNoStepBeginsBeforeTheEarlierOnesAreSaved(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a := r.Replica(idempotency.WithRerun())
		call := a.Begin("k")
		_, _ = idempotency.Step(call.Ctx, "primary", func(context.Context) (string, error) {
			a.Store.Inject(func(ctx context.Context, next store.Record, send rig.Send) (store.Record, error) {
				if bytes.Contains(next.Data, []byte("no funds")) {
					return rig.DropRequest(ctx, next, send)
				}
				return send(ctx)
			})
			return "", idempotency.Permanent(errors.New("no funds"))
		}, idempotency.WithRerun())

		// After a crash now, a rerun would try the primary again.
		_, err := e.Step(call.Ctx, "backup", nil)
		rig.WantEqual(t, "the reason", idempotency.Reason(err), idempotency.ReasonStoreUnavailable)
		e.Want(t)

		time.AfterFunc(time.Second, a.Store.Restore)
		rig.Must(e.Step(call.Ctx, "backup", nil))
		call.Finish(nil).WantFresh(1)
	})
}

func TestStepThatCouldNotFinishOverrulesItsHandler(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		a := r.Replica(idempotency.WithRerun())
		call := a.Begin("k")
		_, _ = idempotency.Step(call.Ctx, "pay", func(ctx context.Context) (string, error) {
			rig.Must(e.Step(ctx, "debit", nil))
			synctest.Wait()
			a.Store.Cut()
			defer a.Store.Restore()
			return e.Step(ctx, "credit", nil)
		}, idempotency.WithRerun())
		call.Finish(nil).WantCode(codes.Unavailable)
		e.Want(t, "debit")
	})
}
