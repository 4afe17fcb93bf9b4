package main

import (
	"context"
	"crypto/rand"
	"log/slog"
	"strings"
	"time"
	"unicode"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency"
	pb "github.com/idempotency/idempotency/examples/payments/paymentsv1"
)

const (
	receiptPrefix = "receipt_"
	maxNameLen    = 200
)

// service has no code for duplicates. Its policies are in payments.proto and
// in startServer.
type service struct {
	pb.UnimplementedPaymentsServer
	ledger       ledger
	ledgerPolicy []idempotency.Option // what the ledger makes safe
	partners     partners
	delay        time.Duration
}

func (s *service) Charge(ctx context.Context, req *pb.ChargeRequest) (*pb.ChargeResponse, error) {
	if err := checkAmount(req.GetAmountCents()); err != nil {
		return nil, err
	}
	select {
	case <-time.After(s.delay):
	case <-ctx.Done():
		// A shutdown, say. Nothing has happened yet, and clients retry Unavailable.
		return nil, idempotency.NotExecuted(status.Error(codes.Unavailable, "the charge was not started; retry with the same key"))
	}
	resp := &pb.ChargeResponse{ReceiptId: newID(receiptPrefix), AmountCents: req.GetAmountCents()}
	if err := s.record(ctx, entry{ID: resp.ReceiptId, What: "charge", AmountCents: resp.AmountCents}, resp); err != nil {
		return nil, err
	}
	return resp, nil
}

func (s *service) CreateOrder(ctx context.Context, req *pb.CreateOrderRequest) (*pb.CreateOrderResponse, error) {
	if err := checkName("item", req.GetItem()); err != nil {
		return nil, err
	}
	resp := &pb.CreateOrderResponse{OrderId: newID("order_")}
	if err := s.record(ctx, entry{ID: resp.OrderId, What: "order of " + req.GetItem()}, resp); err != nil {
		return nil, err
	}
	return resp, nil
}

func (s *service) SendNotification(ctx context.Context, req *pb.SendNotificationRequest) (*pb.SendNotificationResponse, error) {
	if err := checkName("user", req.GetUser()); err != nil {
		return nil, err
	}
	if err := checkName("template", req.GetTemplate()); err != nil {
		return nil, err
	}
	if _, err := time.Parse(time.DateOnly, req.GetDay()); err != nil {
		return nil, invalid("day must be a date such as 2027-01-02")
	}
	resp := &pb.SendNotificationResponse{NotificationId: newID("notification_")}
	if err := s.record(ctx, entry{ID: resp.NotificationId, What: req.GetTemplate() + " to " + req.GetUser()}, resp); err != nil {
		return nil, err
	}
	return resp, nil
}

// notificationKey has the window in it, so each day is an operation of its own.
// The day is the request's and not the clock's, or a retry that crossed midnight
// would send a second notification. If a field is empty, the guard refuses the call.
func notificationKey(_ context.Context, req *pb.SendNotificationRequest) (string, error) {
	return idempotency.Key(req.GetUser(), req.GetTemplate(), req.GetDay()), nil
}

func (s *service) record(ctx context.Context, e entry, answer proto.Message, events ...event) error {
	var err error
	e.Caller, err = callerName(ctx)
	if err != nil {
		return idempotency.NotExecuted(err)
	}
	return unavailable(ctx, "the ledger", s.ledger.add(ctx, e, answer, events...))
}

// unavailable logs another system's error, if there is one, and returns what the
// caller should see. That is not NotExecuted: a write whose reply was lost has
// happened. Unavailable leaves the key or the step unknown, for its policy to settle.
func unavailable(ctx context.Context, system string, err error) error {
	if err == nil {
		return nil
	}
	slog.ErrorContext(ctx, "calling "+system, "error", err)
	return status.Error(codes.Unavailable, system+" is unavailable; retry with the same key")
}

// invalid frees the key, so that the corrected request can use it. An unmarked
// InvalidArgument would be stored as the key's answer.
func invalid(format string, args ...any) error {
	return idempotency.NotExecuted(status.Errorf(codes.InvalidArgument, format, args...))
}

func checkAmount(cents int64) error {
	if cents <= 0 {
		return invalid("amount_cents must be above zero")
	}
	return nil
}

func checkName(field, value string) error {
	if value == "" || len(value) > maxNameLen || strings.ContainsFunc(value, unicode.IsControl) {
		return invalid("%s must be 1 to %d bytes of text, with no control characters", field, maxNameLen)
	}
	return nil
}

func newID(prefix string) string { return prefix + strings.ToLower(rand.Text()[:16]) }
