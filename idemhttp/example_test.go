package idemhttp_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/store/memstore"
)

func ExampleMiddleware() {
	guard, err := idempotency.New(memstore.New(), idempotency.SharedScope)
	if err != nil {
		log.Fatal(err)
	}
	charges := 0
	mux := http.NewServeMux()
	mux.HandleFunc("POST /charges", func(w http.ResponseWriter, _ *http.Request) {
		charges++
		w.WriteHeader(http.StatusCreated)
		fmt.Fprint(w, "charge ", charges)
	})
	handler := idemhttp.Middleware(guard)(mux)

	for range 2 {
		w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/charges", strings.NewReader(`{"cents": 4200}`))
		r.Header.Set("Idempotency-Key", "invoice-17")
		handler.ServeHTTP(w, r)
		fmt.Printf("%d %s, replayed: %q\n", w.Code, w.Body, w.Header().Get("Idempotent-Replayed"))
	}
	// Output:
	// 201 charge 1, replayed: ""
	// 201 charge 1, replayed: "true"
}

// A webhook has no Idempotency-Key, but its event has an id. WithRerun lets a redelivery
// run after a 500, so the handler's effects belong in steps.
func ExampleWithKeyFunc() {
	guard, err := idempotency.New(memstore.New(), idempotency.SharedScope)
	if err != nil {
		log.Fatal(err)
	}
	once := idemhttp.Middleware(guard,
		idemhttp.WithOperation("/webhooks/bank"),
		idemhttp.WithKeyFunc(func(r *http.Request) (string, error) {
			var event struct{ ID any }
			decoder := json.NewDecoder(r.Body)
			decoder.UseNumber() // so that a long number keeps its digits
			if err := decoder.Decode(&event); err != nil || event.ID == nil {
				return "", err
			}
			return fmt.Sprint(event.ID), nil
		}),
		idemhttp.WithPolicy(idempotency.WithRequiredKey(), idempotency.WithoutFingerprint(),
			idempotency.WithRerun(), idempotency.WithTTL(96*time.Hour)),
	)
	handler := once(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, err := idempotency.Step(r.Context(), "print", func(ctx context.Context) (int, error) {
			call, _ := idempotency.FromContext(ctx)
			return fmt.Println("handling", call.Key)
		})
		if err != nil {
			w.WriteHeader(http.StatusInternalServerError)
		}
	}))

	for _, body := range []string{`{"id": "evt_1", "delivery": 1}`, `{"id": "evt_1", "delivery": 2}`, `{"id": 2, "delivery": 1}`} {
		handler.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/hook", strings.NewReader(body)))
	}
	// Output:
	// handling evt_1
	// handling 2
}
