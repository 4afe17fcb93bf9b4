package main

import (
	"context"
	"errors"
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

var (
	kettle  = &pb.CheckoutRequest{Item: "kettle", AmountCents: 3500}
	piano   = &pb.CheckoutRequest{Item: tooBigToShip, AmountCents: 3500}
	errLost = errors.New("connection lost")
)

// shop counts requests too, since the sandbox would hide a repeat of some.
type shop struct {
	sandbox
	reserves, releases, refunds, ships, publishes atomic.Int32

	loseChargeReply, bankDown, warehouseDown atomic.Bool
	// mailServer, if not nil, takes the place of the sandbox's.
	mailServer func(context.Context) error
}

func (s *shop) refund(ctx context.Context, ref, chargeID string) error {
	s.refunds.Add(1)
	return s.sandbox.refund(ctx, ref, chargeID)
}

func (s *shop) ship(ctx context.Context, ref, item string) error {
	s.ships.Add(1)
	return s.sandbox.ship(ctx, ref, item)
}

func (s *shop) email(ctx context.Context, orderID string) error {
	if s.mailServer != nil {
		return s.mailServer(ctx)
	}
	return s.sandbox.email(ctx, orderID)
}

func (s *shop) reserve(ctx context.Context, ref, item string) error {
	s.reserves.Add(1)
	return s.sandbox.reserve(ctx, ref, item)
}

func (s *shop) release(ctx context.Context, ref string) error {
	if s.warehouseDown.Load() {
		return errLost
	}
	s.releases.Add(1)
	return s.sandbox.release(ctx, ref)
}

func (s *shop) charge(ctx context.Context, ref string, attempt, cents int64) (string, error) {
	id, err := s.sandbox.charge(ctx, ref, attempt, cents)
	if s.loseChargeReply.Load() {
		return "", errLost
	}
	return id, err
}

func (s *shop) findOrVoid(ctx context.Context, ref string, attempt int64) (string, error) {
	if s.bankDown.Load() {
		return "", errLost
	}
	return s.sandbox.findOrVoid(ctx, ref, attempt)
}

// wantOrder fails unless each effect of resp has happened once, apart from its email.
func (s *shop) wantOrder(t *testing.T, db *storage, resp *pb.CheckoutResponse, emails int) {
	t.Helper()
	for sent := true; sent; {
		var err error
		sent, err = db.ledger.sendOne(t.Context(), func(ctx context.Context, e event) error {
			s.publishes.Add(1)
			return s.publish(ctx, e)
		})
		check(t, err)
	}
	s.want(t, tally{holds: 1, charges: 1, parcels: 1, emails: emails})
	if s.publishes.Load() != 1 {
		t.Fatalf("%d events were sent, want 1", s.publishes.Load())
	}
	if id := onlyEntry(t, db.ledger); id != resp.GetOrderId() || id != s.events[0].ID || s.accounts["shop"].charges[0].id != resp.GetChargeId() {
		t.Errorf("the caller got %v, but the entry is %s, the event %v and the charge %v", resp, id, s.events, s.accounts["shop"].charges)
	}
}

func (s *shop) want(t *testing.T, want tally) {
	t.Helper()
	if got := s.tally("shop"); got != want {
		t.Fatalf("got %v, want %v", got, want)
	}
}

// wantRequests fails unless each request that may be repeated was sent as often as given,
// and once more if the server crashed just after it.
func (s *shop) wantRequests(t *testing.T, crash moment, undos int32) {
	t.Helper()
	got := map[moment]int32{afterReserve: s.reserves.Load(), afterShip: s.ships.Load(), afterRefund: s.refunds.Load(), afterRelease: s.releases.Load()}
	for after, want := range map[moment]int32{afterReserve: 1, afterShip: 1, afterRefund: undos, afterRelease: undos} {
		if after == crash {
			want++
		}
		if got[after] != want {
			t.Errorf("the request that ends %s was sent %d times, want %d", after, got[after], want)
		}
	}
}

// doomedTurn lets one doomed server at a time start and reach its crash. If they all shared
// the CPU, a short lease could lapse first, which cancels the handler.
var doomedTurn sync.Mutex

// abandon makes a checkout whose server crashes, and whose client does not return. It returns
// the key once another server has ended the call, or has given it up.
func abandon(t *testing.T, cfg config, req *pb.CheckoutRequest, when moment) (*shop, *storage, idempotency.Entry) {
	doomedTurn.Lock()
	endTurn := sync.OnceFunc(doomedTurn.Unlock)
	defer endTurn()
	s, db := &shop{}, openTapped(t, cfg, nil)
	first, err := startDoomed(db, s, when, func() {})
	check(t, err)
	defer first.close()
	check(t, first.checkout(as(t, "shop"), req))
	endTurn()

	guard := serve(t, cfg, db, s).guard
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(100 * time.Millisecond) {
		e, err := guard.Inspect(t.Context(), "shop", pb.Payments_Checkout_FullMethodName, "k")
		check(t, err)
		if e.State == idempotency.StateDone || e.GaveUp {
			return s, db, e
		}
		if time.Now().After(deadline) {
			t.Fatalf("the call is %s after %d resumes: %v", e.State, e.Resumes, e.Status)
		}
	}
}

func TestEveryOrderEndsAfterACrash(t *testing.T) {
	servertest.Slow(t, "waits for leases to lapse")
	t.Parallel()
	pg := servertest.Postgres(t, "fsync=off")

	shipped := func(t *testing.T, cfg config, when moment) {
		s, db, e := abandon(t, cfg, kettle, when)
		s.wantRequests(t, when, 0)
		if cfg.postgresURL == "" && (when == beforeRecord || when == afterRecord) {
			// This ledger cannot commit with the key, so the entry is in doubt.
			entries, _ := db.ledger.entries(t.Context(), "shop")
			if !e.GaveUp || len(entries) != map[moment]int{afterRecord: 1}[when] {
				t.Errorf("the key is %s, and the ledger has %v", e.State, entries)
			}
			s.want(t, tally{holds: 1, charges: 1, parcels: 1})
			return
		}
		var resp pb.CheckoutResponse
		check(t, e.Response.UnmarshalTo(&resp))
		emails := 1
		if when == beforeEmail {
			emails = 0
		}
		s.wantOrder(t, db, &resp, emails)
	}
	refunded := func(t *testing.T, cfg config, when moment) {
		s, db, e := abandon(t, cfg, piano, when)
		s.wantRequests(t, when, 1)
		s.want(t, tally{charges: 1, refunds: 1})
		if entries, err := db.ledger.entries(t.Context(), "shop"); len(entries) != 0 || e.Status.Message() != errCannotShip.Error() {
			t.Errorf("the answer is %v, and the ledger has %v (error: %v)", e.Status, entries, err)
		}
	}

	// The cases mostly wait, so they run together, whatever -parallel says.
	var cases sync.WaitGroup
	start := func(name string, test func(*testing.T, config, moment), moments ...moment) {
		for _, when := range moments {
			cases.Go(func() {
				t.Run(name+"/"+string(when), func(t *testing.T) {
					var cfg config
					if strings.HasPrefix(name, "PostgreSQL") {
						cfg.postgresURL = servertest.Database(t, pg)
					}
					test(t, cfg, when)
				})
			})
		}
	}
	for _, storeName := range []string{"Redis", "PostgreSQL"} {
		start(storeName+"/shipped", shipped, beforeReserve, afterReserve, beforeCharge, afterCharge, afterShip, beforeRecord, afterRecord, beforeEmail, afterEmail)
		start(storeName+"/refunded", refunded, afterCharge, beforeRefund, afterRefund, afterRelease)
		cases.Wait()
	}
}

// TestEveryOrderEndsAfterACrash has the server that dies in the email.
func TestEmailNeverHoldsUpAnOrder(t *testing.T) {
	for name, mailServer := range map[string]func(context.Context) error{
		"it fails": func(context.Context) error { return errLost },
		"it hangs": func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() },
	} {
		t.Run(name, func(t *testing.T) {
			var tries atomic.Int32
			s, db := &shop{mailServer: func(ctx context.Context) error { tries.Add(1); return mailServer(ctx) }}, openTapped(t, config{}, nil)
			client := dial(t, serve(t, config{}, db, s).addr)
			for range 2 {
				resp, err := client.Checkout(as(t, "shop"), kettle)
				check(t, err)
				s.wantOrder(t, db, resp, 0)
			}
			if got := tries.Load(); got != 1 {
				t.Errorf("the email was tried %d times, want 1", got)
			}
		})
	}
}

func TestCheckoutFinishesAfterALedgerError(t *testing.T) {
	pg := servertest.Postgres(t, "fsync=off")
	var writes atomic.Int32
	s, db := &shop{}, openTapped(t, config{postgresURL: servertest.Database(t, pg)}, func(e entry, add func(entry) error) error {
		if writes.Add(1) == 1 {
			return errLost
		}
		return add(e)
	})
	client := dial(t, serve(t, config{}, db, s).addr)
	if _, err := client.Checkout(as(t, "shop"), kettle); status.Code(err) != codes.Unavailable {
		t.Fatalf("the first call got %v", err)
	}
	s.want(t, tally{holds: 1, charges: 1, parcels: 1})
	resp, err := client.Checkout(as(t, "shop"), kettle)
	check(t, err)
	s.wantOrder(t, db, resp, 1)
}

func TestCheckoutWaitsUntilTheBankCanTell(t *testing.T) {
	s, db := &shop{}, openTapped(t, config{}, nil)
	s.loseChargeReply.Store(true)
	s.bankDown.Store(true)
	client := dial(t, serve(t, config{}, db, s).addr)
	for range 2 {
		if _, err := client.Checkout(as(t, "shop"), kettle); idempotency.Reason(err) != idempotency.ReasonOutcomeUnknown {
			t.Fatalf("got %v", err)
		}
		s.want(t, tally{holds: 1, charges: 1})
	}
	s.bankDown.Store(false)
	for range 2 {
		resp, err := client.Checkout(as(t, "shop"), kettle)
		check(t, err)
		s.wantOrder(t, db, resp, 1)
	}
}

func TestDeclinedCheckoutReleasesItsStock(t *testing.T) {
	s, db := &shop{}, openTapped(t, config{}, nil)
	client := dial(t, serve(t, config{}, db, s).addr)
	yacht := &pb.CheckoutRequest{Item: "yacht", AmountCents: cardLimitCents + 1}

	s.warehouseDown.Store(true)
	if _, err := client.Checkout(as(t, "shop"), yacht); idempotency.Reason(err) != idempotency.ReasonOutcomeUnknown {
		t.Fatalf("with the warehouse down, got %v", err)
	}
	s.want(t, tally{holds: 1})

	s.warehouseDown.Store(false)
	for range 2 {
		_, err := client.Checkout(as(t, "shop"), yacht)
		if st := status.Convert(err); st.Code() != codes.FailedPrecondition || st.Message() != errDeclined.Error() {
			t.Fatalf("got %v", err)
		}
	}
	s.want(t, tally{})
	if entries, err := db.ledger.entries(t.Context(), "shop"); len(entries) != 0 || s.reserves.Load() != 1 || s.releases.Load() != 1 {
		t.Errorf("%d holds and %d releases were sent, and the ledger has %v (error: %v)", s.reserves.Load(), s.releases.Load(), entries, err)
	}
}

func TestRelayKeepsAnEventUntilItIsPublished(t *testing.T) {
	for _, storeName := range []string{"Redis", "PostgreSQL"} {
		t.Run(storeName, func(t *testing.T) {
			var cfg config
			if storeName == "PostgreSQL" {
				cfg.postgresURL = servertest.Postgres(t, "fsync=off").URL
			}
			s, db := &shop{}, openTapped(t, cfg, nil)
			resp, err := dial(t, serve(t, cfg, db, s).addr).Checkout(as(t, "shop"), kettle)
			check(t, err)

			var tries atomic.Int32
			stop := startRelay(t.Context(), db.ledger, func(ctx context.Context, e event) error {
				if tries.Add(1) == 1 {
					return errLost
				}
				return s.publish(ctx, e)
			})
			defer stop()
			check(t, s.awaitEvent(t.Context(), resp.GetOrderId()))
			if got := tries.Load(); got != 2 {
				t.Errorf("the event was sent %d times, want 2", got)
			}
		})
	}
}
