package integration

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stripe/stripe-go/v85"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
)

func TestAWebhookIsRedeliveredAndShipsOnce(t *testing.T) {
	var shipments, requests, notices atomic.Int32
	guarded := idemhttp.Middleware(newGuard(t, memstore.New()))(counted(&shipments, http.StatusCreated))
	carrier := serve(t, protocols[0], http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if requests.Add(1) > 1 {
			guarded.ServeHTTP(w, r)
			return
		}
		guarded.ServeHTTP(httptest.NewRecorder(), r) // It ships, and its answer is lost.
		w.WriteHeader(http.StatusBadGateway)
	}))
	s := serve(t, protocols[0], webhookMiddleware(newGuard(t, memstore.New()))(&webhook{carrier.Client(), carrier.URL,
		func(context.Context, string) error {
			if notices.Add(1) == 1 {
				return errors.New("the database is down")
			}
			return nil
		}}))

	for delivery, want := range []int{500, 500, 200, 200} {
		s.send("POST /", "", fmt.Sprintf(`{"id": "evt_1", "delivery": %d, "order": "17"}`, delivery)).want(t, want, "")
	}
	wantEqual(t, "shipments, requests and notices", [3]int32{shipments.Load(), requests.Load(), notices.Load()}, [3]int32{1, 2, 2})

	for _, id := range []string{"731234567890123457", "731234567890123458", "731234567890123457"} {
		s.send("POST /", "", `{"id": `+id+`}`).want(t, 200, "")
	}
	s.send("POST /", "", `{"id": null}`).want(t, 400, "KEY_REQUIRED")
	wantEqual(t, "shipments", shipments.Load(), 3)
}

// outage is a store whose next writes fail.
type outage struct {
	store.Store
	left atomic.Int32
}

func (o *outage) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	if next.State == store.Held && o.left.Add(-1) >= 0 {
		return store.Record{}, store.ErrNotWritten
	}
	return o.Store.Put(ctx, id, old, next)
}

// api counts its requests and its runs. The body of a request says how its handler ends.
type api struct {
	site
	store          *outage
	requests, runs atomic.Int32
	age            atomic.Value // of the last request
}

// serveAPI's first request for "slow" loses its connection, and runs until a second has been refused.
func serveAPI(t *testing.T, opts ...idemhttp.Option) *api {
	a, begun, refused := &api{store: &outage{Store: memstore.New()}}, make(chan struct{}), make(chan struct{})
	guarded := idemhttp.Middleware(newGuard(t, a.store, idempotency.WithWait(0)), opts...)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		run := a.runs.Add(1)
		switch r.FormValue("description") {
		case "slow":
			close(begun)
			<-refused
		case "panic":
			panic("bug")
		case "large":
			_, _ = io.WriteString(w, strings.Repeat(" ", 5<<20))
		}
		fmt.Fprintf(w, `{"id": "cus_%d"}`, run)
	}))
	var first sync.WaitGroup
	a.site = serve(t, protocols[0], http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		a.age.Store(r.Header.Get("Idempotency-Age-Ms"))
		body, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(strings.NewReader(string(body)))
		r.Header.Set("Content-Type", "application/x-www-form-urlencoded")
		w.Header().Set("Connection", "close") // so that net/http makes no retry of its own
		switch n, slow := a.requests.Add(1), strings.Contains(string(body), "slow"); {
		case slow && n == 1:
			first.Go(func() { guarded.ServeHTTP(httptest.NewRecorder(), r.WithContext(t.Context())) })
			<-begun
			panic(http.ErrAbortHandler)
		case slow && n == 2:
			guarded.ServeHTTP(w, r)
			close(refused)
			first.Wait()
		default:
			guarded.ServeHTTP(w, r)
		}
	}))
	return a
}

func (a *api) wantCounts(requests, runs int32) {
	a.t.Helper()
	wantEqual(a.t, "requests and runs", [2]int32{a.requests.Swap(0), a.runs.Load()}, [2]int32{requests, runs})
}

func TestStripeReadsRefusalsAndRetriesOnlyThoseThatItShould(t *testing.T) {
	a := serveAPI(t, idemhttp.WithErrorHandler(stripeErrors))
	backend := stripe.GetBackendWithConfig(stripe.APIBackend, &stripe.BackendConfig{
		URL: &a.URL, HTTPClient: a.Client(), EnableTelemetry: new(false), MaxNetworkRetries: new(int64(2)),
		LeveledLogger: &stripe.LeveledLogger{Level: stripe.LevelNull},
	})
	backend.(*stripe.BackendImplementation).SetNetworkRetriesSleep(false)
	create := func(key, description string) string {
		params, customer := &stripe.CustomerParams{Description: &description}, new(stripe.Customer)
		params.SetIdempotencyKey(key)
		err := backend.Call(http.MethodPost, "/v1/customers", "unused", params, customer)
		if refusal, ok := errors.AsType[*stripe.Error](err); ok {
			return fmt.Sprint(refusal.HTTPStatusCode, " ", refusal.Type, " ", refusal.Code)
		}
		check(t, err)
		return customer.ID
	}

	wantEqual(t, "a call in progress", create("a", "slow"), "cus_1")
	a.wantCounts(3, 1)
	wantEqual(t, "a reused key", create("a", "other"), "422 idempotency_error KEY_REUSED")
	a.wantCounts(1, 1)
	a.store.left.Store(1)
	wantEqual(t, "an outage", create("b", "plain"), "cus_2")
	a.wantCounts(2, 2)
	wantEqual(t, "a panic", create("c", "panic"), "500 idempotency_error OUTCOME_UNKNOWN")
	a.wantCounts(2, 3)
}

func TestARetryingClientRetriesA409AndNothingFinal(t *testing.T) {
	a := serveAPI(t)
	client := newRetryingClient()
	client.HTTPClient, client.Logger = a.Client(), nil
	client.Backoff = func(time.Duration, time.Duration, int, *http.Response) time.Duration { return 0 }
	post := func(description string) string {
		resp, err := postWithRetries(t.Context(), client, a.URL, []byte("description="+description))
		check(t, err)
		defer resp.Body.Close()
		return fmt.Sprint(resp.StatusCode, " ", resp.Header.Get("Idempotent-Replayed"), resp.Header.Get("Idempotent-Reason"))
	}

	wantEqual(t, "a call in progress", post("slow"), "200 true")
	wantEqual(t, "the retry has an age", a.age.Load() != "", true)
	a.wantCounts(3, 1)

	// The first response is lost, and is too large to be given again.
	retryRefusals := client.CheckRetry
	client.CheckRetry = func(ctx context.Context, resp *http.Response, err error) (bool, error) {
		if a.requests.Load() == 1 {
			_, err = io.Copy(io.Discard, resp.Body)
			return true, err
		}
		return retryRefusals(ctx, resp, err)
	}
	wantEqual(t, "a lost result", post("large"), "500 RESULT_LOST")
	a.wantCounts(2, 2)
}
