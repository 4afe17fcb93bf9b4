package scenario_test

import (
	"cmp"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
)

// These golden tests are not beside the others, since the root package's tests
// may not import what idemhttp needs.

// goldenHTTP is testdata/http.json.
type goldenHTTP struct {
	// Each of Requests is one request in its equivalent spellings, and the record
	// of an empty 204 for it. The record has the request's fingerprint.
	Requests map[string]struct {
		Spellings []goldenRequest
		Record    string
		// Written is the record with a second digest, for a request that is not in its normal form.
		Written string
	}
	// Responses has the records of goldenHandlers, for usualHTTPRequest.
	Responses map[string]string
}

type goldenRequest struct{ Method, Host, URL, Type, Encoding, Body string }

var usualHTTPRequest = goldenRequest{Method: "POST", URL: "/orders", Type: "application/json", Body: `{"cents":100}`}

func readGoldenHTTP(t *testing.T) (g goldenHTTP) {
	rig.WantEqual(t, "reading http.json", json.Unmarshal(rig.Must(os.ReadFile("../../../testdata/http.json")), &g), nil)
	return g
}

// sendHTTP sends a request through a new guard on r's store, behind a middleware
// that sets headers of its own. It returns once the guard has saved the answer.
func sendHTTP(r *rig.Service, key string, req goldenRequest, handler http.HandlerFunc) *httptest.ResponseRecorder {
	guard := rig.NewGuard(r.Store)
	in, w := httptest.NewRequest(req.Method, req.URL, strings.NewReader(req.Body)), httptest.NewRecorder()
	for name, value := range map[string]string{"Idempotency-Key": key, "Content-Type": req.Type, "Content-Encoding": req.Encoding} {
		if value != "" {
			in.Header.Set(name, value)
		}
	}
	in.Host = req.Host
	w.Header().Set("Vary", "Origin")
	w.Header().Set("Server", "outer")
	idemhttp.Middleware(guard)(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		r.Runs.Add(1)
		handler(w, req)
	})).ServeHTTP(w, in)
	rig.WantEqual(r.T, "Close", guard.Close(r.T.Context()), nil)
	return w
}

func httpID(key string) store.ID { return rig.IDOf("/http/request", key) }

func httpRecord(r *rig.Service, key string) string {
	return hex.EncodeToString(rig.Must(r.Store.Get(r.T.Context(), httpID(key))).Data)
}

func noContent(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusNoContent) }

func TestGoldenHTTPFingerprints(t *testing.T) {
	requests := readGoldenHTTP(t).Requests
	rig.WantEqual(t, "there are entries", len(requests) > 0, true)
	for key, g := range requests {
		for i, req := range g.Spellings {
			rig.SimulateCase(t, fmt.Sprint(key, " ", i, " is written"), func(t *testing.T, r *rig.Service) {
				sendHTTP(r, key, req, noContent)
				rig.WantEqual(t, "the record", httpRecord(r, key), cmp.Or(g.Written, g.Record))
			})
			rig.SimulateCase(t, fmt.Sprint(key, " ", i, " is read"), func(t *testing.T, r *rig.Service) {
				r.PlantAt(httpID(key), store.Done, rig.Must(hex.DecodeString(g.Record)))
				rig.WantEqual(t, "the replay", sendHTTP(r, key, req, noContent).Code, http.StatusNoContent)
				rig.WantEqual(t, "another request", sendHTTP(r, key, usualHTTPRequest, noContent).Code, http.StatusUnprocessableEntity)
				r.WantRuns(0)
			})
		}
	}
}

// goldenHandlers make the answers in http.json. Their names are their keys.
var goldenHandlers = map[string]http.HandlerFunc{
	"empty": func(http.ResponseWriter, *http.Request) {},
	"created": func(w http.ResponseWriter, _ *http.Request) {
		h := w.Header()
		h.Set("Content-Type", "application/json")
		h["Link"] = []string{"</b>", "</a>"}
		h.Add("Vary", "Accept")
		h.Del("Server")
		h.Set("Trailer", "Cost")
		w.WriteHeader(http.StatusCreated)
		_, _ = io.WriteString(w, `{"order":7}`)
		h.Set("Cost", "2")
	},
	"redirect": func(w http.ResponseWriter, req *http.Request) {
		http.Redirect(w, req, "/orders/7", http.StatusSeeOther)
	},
	"declined": func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "declined", http.StatusPaymentRequired) },
}

// wholeResponse is all that a caller sees, but for the mark of a replay.
func wholeResponse(w *httptest.ResponseRecorder) []any {
	resp := w.Result()
	defer resp.Body.Close()
	resp.Header.Del("Idempotent-Replayed")
	return []any{resp.StatusCode, resp.Header, w.Body.String(), resp.Trailer}
}

func TestGoldenHTTPResponses(t *testing.T) {
	records := readGoldenHTTP(t).Responses
	for key, handler := range goldenHandlers {
		rig.SimulateCase(t, key, func(t *testing.T, today *rig.Service) {
			first := sendHTTP(today, key, usualHTTPRequest, handler)
			rig.WantEqual(t, "the record", httpRecord(today, key), records[key])

			past := rig.NewService(t, memstore.New())
			past.PlantAt(httpID(key), store.Done, rig.Must(hex.DecodeString(records[key])))
			replay := sendHTTP(past, key, usualHTTPRequest, noContent)
			rig.WantEqual(t, "the mark", replay.Header().Get("Idempotent-Replayed"), "true")
			rig.WantEqual(t, "the replay", wholeResponse(replay), wholeResponse(first))
			past.WantRuns(0)
		})
	}
}

// The entry "broken" is the claim of a handler that answered 502 with "no bank".
func TestGoldenHTTPClaimIsRead(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		r.PlantAt(httpID("broken"), store.Held, rig.Must(hex.DecodeString(readGoldenHTTP(t).Responses["broken"])))
		retry := sendHTTP(r, "broken", usualHTTPRequest, noContent)
		rig.WantEqual(t, "the status", retry.Code, http.StatusBadGateway)
		rig.WantText(t, retry.Body, "no bank", "OUTCOME_UNKNOWN")
		r.WantRuns(0)

		e := rig.Must(r.Replica().Guard.Inspect(t.Context(), "shared", "/http/request", "broken"))
		rig.WantEqual(t, "the claim", []any{e.State, e.Cause, e.Host}, []any{idempotency.StateUnknown, idempotency.CauseError, "host-1"})
	})
}
