package main

import (
	"context"
	"errors"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	pb "github.com/idempotency/idempotency/examples/payments/paymentsv1"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
)

const monday, tuesday = "2027-01-04", "2027-01-05"

var dollar = &pb.ChargeRequest{AmountCents: 100}

func TestInvalidRequestsLeaveTheKeyFree(t *testing.T) {
	srv, l := startTapped(t, config{}, nil)
	client, ctx := dial(t, srv.addr), as(t, "shop")
	wantInvalid := func(field string) func(any, error) {
		return func(_ any, err error) {
			t.Helper()
			if status.Code(err) != codes.InvalidArgument || !strings.Contains(err.Error(), field+" must") {
				t.Errorf("got %v, want a complaint about %s", err, field)
			}
		}
	}
	wantInvalid("amount_cents")(client.Charge(ctx, &pb.ChargeRequest{}))
	wantInvalid("amount_cents")(client.Charge(ctx, &pb.ChargeRequest{AmountCents: -1}))
	wantInvalid("item")(client.CreateOrder(ctx, &pb.CreateOrderRequest{}))
	wantInvalid("item")(client.CreateOrder(ctx, &pb.CreateOrderRequest{Item: "tea\x00pot"}))
	wantInvalid("item")(client.CreateOrder(ctx, &pb.CreateOrderRequest{Item: strings.Repeat("a", maxNameLen+1)}))
	wantInvalid("item")(client.Checkout(ctx, &pb.CheckoutRequest{AmountCents: 100}))
	wantInvalid("amount_cents")(client.Checkout(ctx, &pb.CheckoutRequest{Item: "kettle"}))
	wantInvalid("user")(client.SendNotification(ctx, &pb.SendNotificationRequest{User: "\n", Template: "welcome", Day: monday}))
	wantInvalid("template")(client.SendNotification(ctx, &pb.SendNotificationRequest{User: "user-7", Template: "\n", Day: monday}))
	wantInvalid("day")(client.SendNotification(ctx, &pb.SendNotificationRequest{User: "user-7", Template: "welcome", Day: "2027-1-4"}))

	resp, err := client.Charge(ctx, dollar)
	check(t, err)
	wantText(t, resp.GetReceiptId(), onlyEntry(t, l))
}

func TestNotificationIsSentOnceForEachDay(t *testing.T) {
	srv, l := startTapped(t, config{}, nil)
	client, ctx := dial(t, srv.addr), as(t, "shop")
	for _, req := range []*pb.SendNotificationRequest{
		{Template: "digest", Day: monday}, {User: "user-7", Day: monday}, {User: "user-7", Template: "digest"},
	} {
		if _, err := client.SendNotification(ctx, req); idempotency.Reason(err) != idempotency.ReasonKeyInvalid {
			t.Errorf("%v, which lacks a part of the key, got %v", req, err)
		}
	}
	for _, day := range []string{monday, monday, tuesday, monday, tuesday} {
		_, err := client.SendNotification(ctx, &pb.SendNotificationRequest{User: "user-7", Template: "digest", Day: day})
		check(t, err)
	}
	if entries, err := l.entries(ctx, "shop"); len(entries) != 2 {
		t.Errorf("the ledger has %v (error: %v), want one entry for each day", entries, err)
	}
}

func TestBrokenLedgerIsNotAnAnswer(t *testing.T) {
	srv, l := startTapped(t, config{}, func(e entry, add func(entry) error) error {
		_ = add(e)
		return errors.New("connection lost")
	})
	client := dial(t, srv.addr)
	for range 2 {
		if _, err := client.Charge(as(t, "shop"), dollar); idempotency.Reason(err) != idempotency.ReasonOutcomeUnknown {
			t.Errorf("got %v", err)
		}
	}
	onlyEntry(t, l)
}

func TestCallersAreKeptApart(t *testing.T) {
	srv, l := startTapped(t, config{}, nil)
	client := dial(t, srv.addr)
	if _, err := client.Charge(as(t, " "), dollar); status.Code(err) != codes.Unauthenticated {
		t.Errorf("a caller with no name got %v", err)
	}
	_, err := client.Charge(as(t, "shop"), dollar)
	check(t, err)
	other, err := client.Charge(as(t, "kiosk"), dollar)
	check(t, err)
	if other.GetReceiptId() == onlyEntry(t, l) {
		t.Error("one caller got another's receipt")
	}
}

func TestPanicIsNotRunAgain(t *testing.T) {
	srv, l := startTapped(t, config{}, func(e entry, add func(entry) error) error {
		_ = add(e)
		panic("after the effect")
	})
	client := dial(t, srv.addr)
	if _, err := client.Charge(as(t, "shop"), dollar); status.Code(err) != codes.Internal {
		t.Errorf("the first call got %v", err)
	}
	if _, err := client.Charge(as(t, "shop"), dollar); idempotency.Reason(err) != idempotency.ReasonOutcomeUnknown {
		t.Errorf("the retry got %v", err)
	}
	onlyEntry(t, l)
}

func TestPostgresChargesOnceWhenAWriteFails(t *testing.T) {
	pg := servertest.Postgres(t, "fsync=off")
	for name, committed := range map[string]bool{"before the commit": false, "after the commit": true} {
		t.Run(name, func(t *testing.T) {
			var writes atomic.Int32
			srv, l := startTapped(t, config{postgresURL: servertest.Database(t, pg)}, func(e entry, add func(entry) error) error {
				if writes.Add(1) > 1 {
					return add(e)
				}
				if committed {
					_ = add(e)
				}
				return errors.New("connection lost")
			})
			client := dial(t, srv.addr)
			if _, err := client.Charge(as(t, "shop"), dollar); (err == nil) != committed {
				t.Errorf("the first call got the error %v", err)
			}
			resp, err := client.Charge(as(t, "shop"), dollar)
			check(t, err)
			wantText(t, resp.GetReceiptId(), onlyEntry(t, l))
		})
	}
}

func TestShutdownLetsAChargeFinish(t *testing.T) {
	entered, release := make(chan struct{}), make(chan struct{})
	srv, l := startTapped(t, config{}, func(e entry, add func(entry) error) error {
		close(entered)
		<-release
		return add(e)
	})
	var background sync.WaitGroup
	defer background.Wait()
	background.Go(func() {
		<-entered
		if err := srv.shutdown(t.Context()); err != nil {
			t.Error(err)
		}
	})
	background.Go(func() {
		defer close(release)
		for {
			conn, err := net.Dial("tcp", srv.addr)
			if err != nil {
				return // the shutdown has begun
			}
			_ = conn.Close()
			time.Sleep(5 * time.Millisecond)
		}
	})
	resp, err := dial(t, srv.addr).Charge(as(t, "shop"), dollar)
	check(t, err)
	wantText(t, resp.GetReceiptId(), onlyEntry(t, l))
}

func TestShutdownFreesTheKeyOfAStalledCharge(t *testing.T) {
	servertest.Slow(t, "waits for a shutdown to lose patience")
	srv, _ := startTapped(t, config{delay: time.Hour}, nil)
	client, failed := dial(t, srv.addr), make(chan error, 1)
	go func() {
		_, err := client.Charge(as(t, "shop"), dollar)
		failed <- err
	}()
	for srv.guard.Stats().Running == 0 {
		time.Sleep(5 * time.Millisecond)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
	defer cancel()
	check(t, srv.shutdown(ctx))
	e, err := srv.guard.Inspect(t.Context(), "shop", pb.Payments_Charge_FullMethodName, "k")
	check(t, err)
	if err := <-failed; status.Code(err) != codes.Unavailable || e.State != idempotency.StateAbsent {
		t.Errorf("the caller got %v, and the key is %s", err, e.State)
	}
}
