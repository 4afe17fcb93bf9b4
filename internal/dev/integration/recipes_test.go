package integration

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/google/uuid"
	"github.com/hashicorp/go-retryablehttp"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
)

// This file has the code of docs/http.md.

func webhookMiddleware(guard *idempotency.Guard) func(http.Handler) http.Handler {
	return idemhttp.Middleware(guard,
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
}

type webhook struct {
	client  *http.Client
	shipURL string
	notify  func(ctx context.Context, shipment string) error
}

func (h *webhook) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var event struct{ Order string }
	if err := json.NewDecoder(r.Body).Decode(&event); err != nil {
		http.Error(w, "bad event", http.StatusBadRequest)
		return
	}
	shipment, err := idempotency.Step(r.Context(), "ship", func(ctx context.Context) (string, error) {
		return h.ship(ctx, event.Order)
	}, idempotency.WithRerun()) // safe, since the carrier gets the same key each time
	if err == nil {
		err = h.notify(r.Context(), shipment) // outside a step, so it must be safe to repeat
	}
	if err != nil {
		http.Error(w, "deliver it again", http.StatusInternalServerError)
	}
}

func (h *webhook) ship(ctx context.Context, order string) (string, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, h.shipURL, strings.NewReader(order))
	if err != nil {
		return "", idempotency.NotExecuted(err)
	}
	req.Header.Set("Idempotency-Key", idempotency.DeriveKey(ctx, "carrier"))
	resp, err := h.client.Do(req)
	if err != nil {
		return "", err // it may have shipped
	}
	defer resp.Body.Close()
	shipment, err := io.ReadAll(resp.Body)
	switch {
	case resp.StatusCode == http.StatusBadRequest:
		return "", idempotency.Permanent(fmt.Errorf("the carrier refused: %s", shipment))
	case resp.StatusCode != http.StatusCreated:
		return "", fmt.Errorf("the carrier answered %s", resp.Status)
	}
	return string(shipment), err
}

func stripeErrors(w http.ResponseWriter, _ *http.Request, refusal idemhttp.Refusal) {
	status, kind, code := refusal.Status, "idempotency_error", string(refusal.Reason)
	if w.Header().Get("Retry-After") != "" { // stripe-go retries no other error that it can read
		status, code = http.StatusTooManyRequests, "lock_timeout"
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(map[string]map[string]string{"error": {"type": kind, "code": code, "message": refusal.Detail}})
}

type firstSent struct{}

func postWithRetries(ctx context.Context, client *retryablehttp.Client, url string, body []byte) (*http.Response, error) {
	ctx = context.WithValue(ctx, firstSent{}, time.Now())
	req, err := retryablehttp.NewRequestWithContext(ctx, http.MethodPost, url, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	req.Header.Set("Idempotency-Key", uuid.NewString()) // once, outside the retries
	return client.Do(req)
}

func newRetryingClient() *retryablehttp.Client {
	client := retryablehttp.NewClient()
	client.PrepareRetry = func(req *http.Request) error {
		age := time.Since(req.Context().Value(firstSent{}).(time.Time))
		req.Header.Set("Idempotency-Age-Ms", strconv.FormatInt(age.Milliseconds()+1, 10))
		return nil
	}
	client.CheckRetry = func(ctx context.Context, resp *http.Response, err error) (bool, error) {
		switch {
		case err == nil && resp.Header.Get("Idempotent-Final") == strconv.Itoa(resp.StatusCode):
			return false, nil
		case err == nil && resp.Header.Get("Idempotent-Reason") == "IN_PROGRESS":
			return true, nil
		default:
			return retryablehttp.DefaultRetryPolicy(ctx, resp, err)
		}
	}
	return client
}
