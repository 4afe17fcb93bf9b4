package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	pb "github.com/idempotency/idempotency/examples/payments/paymentsv1"
)

const duplicates = 50

var invoiceKey = idempotency.Key("charge", "invoice-17")

// story is a client that has a bad day.
type story struct {
	out     io.Writer
	client  pb.PaymentsClient
	network *network
	caller  string
	db      *storage
	outside *sandbox
	held    []string // the id of everything that the client was told had happened
}

func tellStory(ctx context.Context, out io.Writer, addr string, db *storage, outside *sandbox) error {
	// Keys belong to their caller, so a new name is a clean start, even on a
	// store that remembers the last run.
	s := &story{out: out, network: &network{}, caller: newID("shop_"), db: db, outside: outside}

	conn, err := connect(addr, s.network.dial)
	if err != nil {
		return err
	}
	defer conn.Close()
	s.client = pb.NewPaymentsClient(conn)

	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+s.caller)
	for _, scene := range []func(context.Context) error{s.lostResponse, s.crowd, s.reusedKey, s.order, s.notification, s.abandonedCheckout, s.refundedCheckout} {
		if err := scene(ctx); err != nil {
			return err
		}
		if err := s.checkLedger(ctx); err != nil {
			return err
		}
	}
	s.say("\nThe ledger is right: everything happened once.")
	return nil
}

func connect(addr string, dial func(context.Context, string) (net.Conn, error)) (*grpc.ClientConn, error) {
	return grpc.NewClient(addr,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(dial),
		// This gives each call a key, and retries with the same one.
		grpc.WithChainUnaryInterceptor(idempotency.RetryClientInterceptor()),
	)
}

func (s *story) lostResponse(ctx context.Context) error {
	s.say("\n1. A charge of $42.00, whose response is lost")
	lost := s.network.loseNextReceipt()
	var header metadata.MD
	resp, err := s.client.Charge(ctx, &pb.ChargeRequest{AmountCents: 4200}, grpc.Header(&header))
	if err != nil {
		return err
	}
	select {
	case first := <-lost:
		s.say("   the server sent %s, but the connection broke", first)
		s.say("   the retry got   %s (%s: %s)", resp.GetReceiptId(),
			idempotency.ReplayedHeader, strings.Join(header.Get(idempotency.ReplayedHeader), ","))
		return s.hold(first, resp.GetReceiptId())
	default:
		return errors.New("the response was meant to be lost, but arrived")
	}
}

func (s *story) crowd(ctx context.Context) error {
	s.say("\n2. %d copies of one charge of $19.99, all at once", duplicates)
	ctx = idempotency.ContextWithKey(ctx, invoiceKey)
	receipts := make([]string, duplicates)
	var calls errgroup.Group
	for i := range receipts {
		calls.Go(func() error {
			resp, err := s.client.Charge(ctx, &pb.ChargeRequest{AmountCents: 1999})
			receipts[i] = resp.GetReceiptId()
			return err
		})
	}
	if err := calls.Wait(); err != nil {
		return err
	}
	if err := s.hold(receipts...); err != nil {
		return err
	}
	s.say("   all %d got %s", duplicates, receipts[0])
	return nil
}

func (s *story) reusedKey(ctx context.Context) error {
	s.say("\n3. The same key again, for $99.99")
	_, err := s.client.Charge(idempotency.ContextWithKey(ctx, invoiceKey), &pb.ChargeRequest{AmountCents: 9999})
	if idempotency.Reason(err) != idempotency.ReasonKeyReused {
		return errors.Join(errors.New("a reused key was not refused as such"), err)
	}
	s.say("   refused: %s, %s", status.Code(err), idempotency.Reason(err))
	return nil
}

func (s *story) order(ctx context.Context) error {
	s.say("\n4. An order, placed twice with one request_id")
	req := &pb.CreateOrderRequest{Item: "teapot", RequestId: "basket-5"}
	first, err := s.client.CreateOrder(ctx, req)
	if err != nil {
		return err
	}
	s.say("   created         %s", first.GetOrderId())

	_, err = s.client.CreateOrder(ctx, req)
	for _, detail := range status.Convert(err).Details() {
		if existing, ok := detail.(*pb.CreateOrderResponse); ok {
			s.say("   already created %s (%s, %s)", existing.GetOrderId(), status.Code(err), idempotency.Reason(err))
			return s.hold(first.GetOrderId(), existing.GetOrderId())
		}
	}
	return errors.Join(errors.New("the second order was not told of the first"), err)
}

func (s *story) notification(ctx context.Context) error {
	s.say("\n5. A notification, asked for twice; user, template and day are its key")
	req := &pb.SendNotificationRequest{User: "user-7", Template: "order-shipped", Day: time.Now().Format(time.DateOnly)}
	var ids []string
	for _, which := range []string{"first call ", "second call"} {
		resp, err := s.client.SendNotification(ctx, req)
		if err != nil {
			return err
		}
		s.say("   %s got %s", which, resp.GetNotificationId())
		ids = append(ids, resp.GetNotificationId())
	}
	return s.hold(ids...)
}

func (s *story) abandonedCheckout(ctx context.Context) error {
	s.say("\n6. A checkout, whose server crashes just after the charge, and whose client never returns")
	var atCrash tally
	doomed, err := startDoomed(s.db, s.outside, afterCharge, func() { atCrash = s.outside.tally(s.caller) })
	if err != nil {
		return err
	}
	defer doomed.close()
	if err := doomed.checkout(ctx, &pb.CheckoutRequest{Item: "kettle", AmountCents: 3500}); err != nil {
		return err
	}
	s.say("   at the crash: %v", atCrash)

	orderID, err := s.outside.awaitEmail(ctx, s.caller)
	if err != nil {
		return err
	}
	s.say("   another server asked the bank, found the charge, and shipped %s", orderID)
	if err := s.outside.awaitEvent(ctx, orderID); err != nil {
		return err
	}
	return errors.Join(s.hold(orderID), s.checkEffects(tally{holds: 1, charges: 1, parcels: 1, emails: 1}))
}

func (s *story) refundedCheckout(ctx context.Context) error {
	s.say("\n7. Another checkout, which is charged and then cannot ship")
	_, err := s.client.Checkout(ctx, &pb.CheckoutRequest{Item: tooBigToShip, AmountCents: 250_000})
	st := status.Convert(err)
	if st.Message() != errCannotShip.Error() {
		return errors.Join(errors.New("the order was meant to be refused by the carrier"), err)
	}
	s.say("   refunded, its stock released, and then refused: %s, %s", st.Code(), st.Message())
	return s.checkEffects(tally{holds: 1, charges: 2, refunds: 1, parcels: 1, emails: 1})
}

func (s *story) checkEffects(want tally) error {
	got := s.outside.tally(s.caller)
	if got != want {
		return fmt.Errorf("the checkout is wrong: it left %v, and should have left %v", got, want)
	}
	s.say("   now:          %v", got)
	return nil
}

// hold keeps the id that every copy of one operation was given.
func (s *story) hold(ids ...string) error {
	ids = slices.Compact(ids)
	if len(ids) != 1 {
		return fmt.Errorf("copies of one call got different answers: %v", ids)
	}
	s.held = append(s.held, ids[0])
	return nil
}

// checkLedger fails unless the ledger has just what the client was told.
func (s *story) checkLedger(ctx context.Context) error {
	entries, err := s.db.ledger.entries(ctx, s.caller)
	if err != nil {
		return fmt.Errorf("reading the ledger: %w", err)
	}
	if !slices.EqualFunc(entries, s.held, func(e entry, id string) bool { return e.ID == id }) {
		return fmt.Errorf("the ledger is wrong: it has %v, and the client was told of %v", entries, s.held)
	}
	s.say("   ledger entries: %d", len(entries))
	return nil
}

func (s *story) say(format string, args ...any) { fmt.Fprintf(s.out, format+"\n", args...) }
