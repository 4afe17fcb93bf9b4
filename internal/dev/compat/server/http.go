//go:build !firstrelease

package main

import (
	"fmt"
	"io"
	"net/http"
	"strconv"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/store"
)

// chargeHTTP ends as the header Ending says. Its body is a receipt, and then the request's body.
func (b *bank) chargeHTTP(w http.ResponseWriter, r *http.Request) {
	ctx, ending := r.Context(), r.Header.Get("Ending")
	if ending == "release" {
		idemhttp.NotExecuted(r)
		http.Error(w, "not now", http.StatusTooManyRequests)
		return
	}
	resp := b.takeEffect(ctx, must(io.ReadAll(r.Body)))
	body := fmt.Append(nil, resp.Receipt, " ", string(resp.Payload))
	w.Header().Set("Content-Type", "text/x-receipt")
	w.Header().Set("Receipt", resp.Receipt)
	w.Header().Set("Attempt", strconv.FormatInt(resp.Amount, 10))

	code := http.StatusCreated
	switch ending {
	case "response":
		w.Header().Set("Trailer", "Receipt-Copy")
		defer w.Header().Set("Receipt-Copy", resp.Receipt)
	case "complete":
		answer := idemhttp.Response{Status: code, Body: body}
		err := b.inTx(ctx, func(tx store.Tx) error { return idempotency.Complete(ctx, tx, answer) })
		// Only the committed answer can turn this into a success.
		code, body = http.StatusInternalServerError, fmt.Append(nil, err)
	case "unknown":
		code = http.StatusInternalServerError
	default:
		code = must(strconv.Atoi(ending))
	}
	w.WriteHeader(code)
	_, _ = w.Write(body)
}
