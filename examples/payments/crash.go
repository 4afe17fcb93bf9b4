package main

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"runtime"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency"
	pb "github.com/idempotency/idempotency/examples/payments/paymentsv1"
	"github.com/idempotency/idempotency/store"
)

// doomedLease sets how soon another server takes over after the crash. The default is 10 seconds.
const doomedLease = time.Second

// moment is a place in a checkout.
type moment string

const (
	beforeReserve moment = "before the hold"
	afterReserve  moment = "after the hold"
	beforeCharge  moment = "before the charge"
	afterCharge   moment = "after the charge"
	afterShip     moment = "after the parcel"
	beforeRefund  moment = "before the refund"
	afterRefund   moment = "after the refund"
	afterRelease  moment = "after the release"
	beforeEmail   moment = "before the email"
	afterEmail    moment = "after the email"
	beforeRecord  moment = "before the entry"
	afterRecord   moment = "after the entry"
)

// doomed is a second server, which crashes at a given moment: its handler stops,
// its connections break, and the store hears no more from it. It is not part of
// the set-up.
type doomed struct {
	server  *server
	crashed atomic.Bool
}

func startDoomed(db *storage, p partners, when moment, onCrash func()) (*doomed, error) {
	d := &doomed{}
	var running atomic.Pointer[server]
	w := watched{db.ledger, p, func(now moment) {
		if now == when {
			onCrash()
			d.crashed.Store(true)
			running.Load().grpc.Stop()
			runtime.Goexit()
		}
	}}
	own := &storage{keys: mortalStore{db.keys, &d.crashed}, ledger: w, policy: db.policy, redis: db.redis}
	var err error
	d.server, err = startServer(config{}, own, w, io.Discard,
		idempotency.WithLease(doomedLease), idempotency.WithLogger(slog.New(slog.DiscardHandler)))
	running.Store(d.server)
	return d, err
}

// checkout makes the call that d crashes in, as a client that does not retry.
func (d *doomed) checkout(ctx context.Context, req *pb.CheckoutRequest) error {
	conn, err := grpc.NewClient(d.server.addr, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithChainUnaryInterceptor(idempotency.UnaryClientInterceptor()))
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = pb.NewPaymentsClient(conn).Checkout(ctx, req)
	if !d.crashed.Load() {
		return errors.Join(errors.New("the server was meant to crash, but did not"), err)
	}
	return nil
}

// close does not wait for the guard, which can save nothing.
func (d *doomed) close() {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	d.server.grpc.Stop()
	_ = d.server.guard.Close(ctx)
}

// watched reports each moment of a checkout.
type watched struct {
	ledger
	partners
	at func(moment)
}

func (w watched) reserve(ctx context.Context, ref, item string) error {
	w.at(beforeReserve)
	defer w.at(afterReserve)
	return w.partners.reserve(ctx, ref, item)
}

func (w watched) charge(ctx context.Context, ref string, attempt, cents int64) (string, error) {
	w.at(beforeCharge)
	defer w.at(afterCharge)
	return w.partners.charge(ctx, ref, attempt, cents)
}

func (w watched) ship(ctx context.Context, ref, item string) error {
	defer w.at(afterShip)
	return w.partners.ship(ctx, ref, item)
}

func (w watched) refund(ctx context.Context, ref, chargeID string) error {
	w.at(beforeRefund)
	defer w.at(afterRefund)
	return w.partners.refund(ctx, ref, chargeID)
}

func (w watched) release(ctx context.Context, ref string) error {
	defer w.at(afterRelease)
	return w.partners.release(ctx, ref)
}

func (w watched) email(ctx context.Context, orderID string) error {
	w.at(beforeEmail)
	defer w.at(afterEmail)
	return w.partners.email(ctx, orderID)
}

func (w watched) add(ctx context.Context, e entry, answer proto.Message, events ...event) error {
	w.at(beforeRecord)
	defer w.at(afterRecord)
	return w.ledger.add(ctx, e, answer, events...)
}

// mortalStore takes no writes once its server has crashed.
type mortalStore struct {
	store.Store
	crashed *atomic.Bool
}

func (s mortalStore) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	if s.crashed.Load() {
		return store.Record{}, errors.New("the server has crashed")
	}
	return s.Store.Put(ctx, id, old, next)
}
