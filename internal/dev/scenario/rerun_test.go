package scenario_test

import (
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/internal/dev/rig"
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
