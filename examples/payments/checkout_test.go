package main

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	pb "github.com/idempotency/idempotency/examples/payments/paymentsv1"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
)

var (
	kettle  = &pb.CheckoutRequest{Item: "kettle", AmountCents: 3500}
	errLost = errors.New("connection lost")
)

// shop counts requests too, since the sandbox would hide a repeat of some.
type shop struct {
	sandbox
	reserves, releases, publishes atomic.Int32

	loseChargeReply, bankDown, warehouseDown atomic.Bool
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

func (s *shop) charge(ctx context.Context, ref string, cents int64) (string, error) {
	id, err := s.sandbox.charge(ctx, ref, cents)
	if s.loseChargeReply.Load() {
		return "", errLost
	}
	return id, err
}

func (s *shop) findCharge(ctx context.Context, ref string) (string, error) {
	if s.bankDown.Load() {
		return "", errLost
	}
	return s.sandbox.findCharge(ctx, ref)
}

// wantOrder fails unless each effect of resp has happened once.
func (s *shop) wantOrder(t *testing.T, db *storage, resp *pb.CheckoutResponse, reserves int32) {
	t.Helper()
	for sent := true; sent; {
		var err error
		sent, err = db.ledger.sendOne(t.Context(), func(ctx context.Context, e event) error {
			s.publishes.Add(1)
			return s.publish(ctx, e)
		})
		check(t, err)
	}
	s.want(t, tally{holds: 1, charges: 1, events: 1})
	if s.reserves.Load() != reserves || s.publishes.Load() != 1 {
		t.Errorf("%d requests for a hold and %d events were sent, want %d and 1", s.reserves.Load(), s.publishes.Load(), reserves)
	}
	if id := onlyEntry(t, db.ledger); id != resp.GetOrderId() || id != s.events[0].ID || s.charges[0].id != resp.GetChargeId() {
		t.Errorf("the caller got %v, but the entry is %s, the event %v and the charge %v", resp, id, s.events, s.charges)
	}
}

func (s *shop) want(t *testing.T, want tally) {
	t.Helper()
	if got := s.tally(); got != want {
		t.Fatalf("got %v, want %v", got, want)
	}
}

func TestCheckoutSurvivesACrash(t *testing.T) {
	servertest.Slow(t, "waits for leases to lapse")
	pg := servertest.Postgres(t, "fsync=off")
	crash := func(t *testing.T, cfg config, when moment) (*shop, *storage, *pb.CheckoutResponse, error) {
		s, db := &shop{}, openTapped(t, cfg, nil)
		first, err := startDoomed(db, s, when, func() {})
		check(t, err)
		defer first.close()
		conn, err := connect(serve(t, cfg, db, s).addr, first.dialFirst)
		check(t, err)
		defer conn.Close()
		resp, err := pb.NewPaymentsClient(conn).Checkout(as(t, "shop"), kettle)
		if !first.crashed.Load() {
			t.Fatalf("the server did not crash; the call's error is %v", err)
		}
		return s, db, resp, err
	}

	for _, when := range []moment{beforeReserve, afterReserve, beforeCharge, afterCharge, beforeRecord, afterRecord} {
		for _, storeName := range []string{"Redis", "PostgreSQL"} {
			t.Run(storeName+"/"+string(when), func(t *testing.T) {
				t.Parallel()
				var cfg config
				if storeName == "PostgreSQL" {
					cfg.postgresURL = servertest.Database(t, pg)
				}
				s, db, resp, err := crash(t, cfg, when)

				if storeName == "Redis" && (when == beforeRecord || when == afterRecord) {
					// This ledger cannot commit with the key, so the entry is in doubt.
					entries, _ := db.ledger.entries(t.Context(), "shop")
					if idempotency.Reason(err) != idempotency.ReasonOutcomeUnknown || len(entries) != map[moment]int{afterRecord: 1}[when] {
						t.Errorf("the caller got %v, and the ledger has %v", err, entries)
					}
					s.want(t, tally{holds: 1, charges: 1})
					return
				}
				check(t, err)
				reserves := int32(1)
				if when == afterReserve {
					reserves = 2
				}
				s.wantOrder(t, db, resp, reserves)
			})
		}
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
	s.want(t, tally{holds: 1, charges: 1})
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
	if _, err := client.Checkout(as(t, "shop"), yacht); status.Code(err) != codes.Unavailable {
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
			s.want(t, tally{holds: 1, charges: 1, events: 1})
			if got := tries.Load(); got != 2 {
				t.Errorf("the event was sent %d times, want 2", got)
			}
		})
	}
}
