package main

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/idempotency/idempotency"
	pb "github.com/idempotency/idempotency/examples/payments/paymentsv1"
)

const emailTimeout = time.Second

var (
	errDeclined     = errors.New("the card was declined")
	errCannotShip   = errors.New("no carrier takes this item")
	errNoSuchCharge = errors.New("the bank has no such charge")
)

// partners is the other systems that a checkout calls. None shares a transaction
// with the ledger. ref is our name for one effect.
type partners interface {
	// These may be repeated: each has its effect once for a ref. ship may return errCannotShip.
	reserve(ctx context.Context, ref, item string) error
	release(ctx context.Context, ref string) error
	refund(ctx context.Context, ref, chargeID string) error
	ship(ctx context.Context, ref, item string) error

	// charge takes the money each time it is called, or returns errDeclined.
	charge(ctx context.Context, ref string, attempt, cents int64) (chargeID string, _ error)
	// findOrVoid returns errNoSuchCharge if no money was taken. The bank then refuses that
	// attempt, which may still be on its way.
	findOrVoid(ctx context.Context, ref string, attempt int64) (chargeID string, _ error)
	// email can be neither repeated nor looked up.
	email(ctx context.Context, orderID string) error
}

// resumeCheckout finishes a checkout whose client has gone. It has no credentials,
// so the guard says whose call it was.
func (s *service) resumeCheckout(ctx context.Context, caller string, req *pb.CheckoutRequest) (*pb.CheckoutResponse, error) {
	return s.Checkout(withCaller(ctx, caller), req)
}

// Checkout runs again from the top when it is retried or resumed. That is safe because
// every effect is in a step, and a finished step only gives its first result. Each step's
// options say what to do if it was itself cut short, and how to take it back.
func (s *service) Checkout(ctx context.Context, req *pb.CheckoutRequest) (*pb.CheckoutResponse, error) {
	if err := cmp.Or(checkName("item", req.GetItem()), checkAmount(req.GetAmountCents())); err != nil {
		return nil, err
	}

	_, err := idempotency.Step(ctx, "reserve", func(ctx context.Context) (string, error) {
		return reference(ctx), classify(ctx, s.partners.reserve(ctx, reference(ctx), req.GetItem()))
	}, idempotency.WithRerun(), idempotency.WithUndo(s.release, idempotency.WithRerun()))
	if err != nil {
		return nil, err
	}

	chargeID, err := idempotency.Step(ctx, "charge", func(ctx context.Context) (string, error) {
		id, err := s.partners.charge(ctx, reference(ctx), attempt(ctx), req.GetAmountCents())
		return id, classify(ctx, err)
	}, idempotency.WithReconcile(s.askBank), idempotency.WithUndo(s.refund, idempotency.WithRerun()))
	if err != nil {
		return nil, err
	}

	_, err = idempotency.Step(ctx, "ship", func(ctx context.Context) (struct{}, error) {
		return struct{}{}, classify(ctx, s.partners.ship(ctx, reference(ctx), req.GetItem()))
	}, idempotency.WithRerun())
	if err != nil {
		return nil, err // if it is definite, the guard refunds the charge before it answers
	}

	order, err := idempotency.Step(ctx, "record", func(ctx context.Context) (*pb.CheckoutResponse, error) {
		return s.recordOrder(ctx, req, chargeID)
	}, s.ledgerPolicy...) // WithRerun, if the ledger's transaction calls Complete
	if err != nil {
		return nil, err
	}
	return order, s.sendEmail(ctx, order.GetOrderId())
}

// recordOrder writes an event with the entry, and the relay publishes it.
func (s *service) recordOrder(ctx context.Context, req *pb.CheckoutRequest, chargeID string) (*pb.CheckoutResponse, error) {
	resp := &pb.CheckoutResponse{OrderId: newID("order_"), ChargeId: chargeID}
	paid := entry{ID: resp.OrderId, What: "checkout of " + req.GetItem(), AmountCents: req.GetAmountCents()}
	return resp, s.record(ctx, paid, resp, event{ID: resp.OrderId, Subject: "order.paid"})
}

func (s *service) release(ctx context.Context, hold string) error {
	return classify(ctx, s.partners.release(ctx, hold))
}

func (s *service) refund(ctx context.Context, chargeID string) error {
	return classify(ctx, s.partners.refund(ctx, reference(ctx), chargeID))
}

// askBank settles a charge step that may or may not have taken the money.
func (s *service) askBank(ctx context.Context, _ *pb.CheckoutRequest) (idempotency.Verdict, error) {
	chargeID, err := s.partners.findOrVoid(ctx, reference(ctx), attempt(ctx))
	switch {
	case errors.Is(err, errNoSuchCharge):
		return idempotency.NothingHappened(), nil
	case err != nil:
		return idempotency.Verdict{}, err // cannot tell: the next run asks again
	}
	return idempotency.Succeeded(chargeID), nil
}

// sendEmail is an optional step: the email goes at most once, and the order goes on whatever
// becomes of it. Only the guard's own store can make it fail.
func (s *service) sendEmail(ctx context.Context, orderID string) error {
	_, err := idempotency.Step(ctx, "email", func(ctx context.Context) (struct{}, error) {
		ctx, cancel := context.WithTimeout(ctx, emailTimeout) // if it hangs
		defer cancel()
		if err := s.partners.email(ctx, orderID); err != nil { // if it fails
			slog.WarnContext(ctx, "sending an email", "order", orderID, "error", err)
		}
		return struct{}{}, nil
	}, idempotency.WithReconcile(func(context.Context, any) (idempotency.Verdict, error) {
		return idempotency.Succeeded(struct{}{}), nil // if the server dies in it
	}))
	return err
}

// reference is the same on every attempt at one step or undo, and in its reconciler.
func reference(ctx context.Context) string {
	step, _ := idempotency.FromContext(ctx)
	return step.ID
}

// attempt tells a step's attempts apart. A reconciler gets that of the one in doubt.
func attempt(ctx context.Context) int64 {
	step, _ := idempotency.FromContext(ctx)
	return step.Started.UnixMilli()
}

// classify makes a partner's refusal a definite error. Any other leaves the step unknown.
func classify(ctx context.Context, err error) error {
	if errors.Is(err, errDeclined) || errors.Is(err, errCannotShip) {
		return idempotency.Permanent(err)
	}
	return unavailable(ctx, "a partner", err) // logs err, and returns Unavailable; nil stays nil
}
