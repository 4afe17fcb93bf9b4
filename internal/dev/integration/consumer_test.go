package integration

import (
	"context"
	"log/slog"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/idempotency/idempotency"
)

// consumer is the code of docs/queues.md.
type consumer struct {
	guard      *idempotency.Guard
	ship       func(ctx context.Context, order []byte) (trackingID string, _ error)
	retryDelay time.Duration
}

func (c *consumer) handle(ctx context.Context, msg jetstream.Msg) error {
	op := idempotency.Operation{
		Scope:   "orders",
		Name:    "/orders/ship",
		Key:     msg.Headers().Get("Order-Id"),
		Request: msg.Data(),
	}
	meta, err := msg.Metadata()
	if err != nil {
		return err
	}
	if meta.NumDelivered > 1 { // an earlier delivery may have run, and been forgotten
		op.FirstSent = meta.Timestamp
	}
	_, err = idempotency.Do(ctx, c.guard, op, func(ctx context.Context) (string, error) {
		return c.ship(ctx, msg.Data())
	})
	switch {
	case err == nil:
		return msg.Ack()
	case idempotency.IsFinal(err): // another delivery would fail in the same way
		slog.ErrorContext(ctx, "order not shipped", "order", op.Key, "error", err)
		return msg.Term()
	default:
		return msg.NakWithDelay(c.retryDelay)
	}
}
