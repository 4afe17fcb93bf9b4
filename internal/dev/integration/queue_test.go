package integration

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store/redisstore"
)

// Waits for an acknowledgement.
const never, soon = time.Hour, time.Second

// carrier counts the consumers' runs and their effects.
type carrier struct {
	runs, parcels atomic.Int32
	firstErr      error // what the first run returns, in place of shipping
}

func (c *carrier) ship(context.Context, []byte) (string, error) {
	if c.runs.Add(1) == 1 && c.firstErr != nil {
		return "", c.firstErr
	}
	return fmt.Sprint("parcel-", c.parcels.Add(1)), nil
}

func (c *carrier) want(t *testing.T, runs, parcels int32) {
	t.Helper()
	wantEqual(t, "runs and parcels", [2]int32{c.runs.Load(), c.parcels.Load()}, [2]int32{runs, parcels})
}

// newConsumer stands for one process: it shares only Redis and the carrier.
func newConsumer(t *testing.T, redisAddr string, c *carrier, opts ...idempotency.Option) *consumer {
	t.Helper()
	rdb := redis.NewClient(&redis.Options{Addr: redisAddr})
	t.Cleanup(func() { _ = rdb.Close() })
	st, err := redisstore.New(t.Context(), rdb)
	check(t, err)
	return &consumer{guard: newGuard(t, st, opts...), ship: c.ship, retryDelay: 10 * time.Millisecond}
}

func TestDuplicatesShipOnce(t *testing.T) {
	const orders, copies = 5, 4
	q, addr, c := newQueue(t, never), servertest.Redis(t).Addr, &carrier{}
	for i := range orders * copies {
		q.publish(fmt.Sprint("order-", i/copies), "kettle")
	}
	for range 3 {
		worker := newConsumer(t, addr, c)
		running, err := q.orders.Consume(func(msg jetstream.Msg) {
			if err := worker.handle(t.Context(), msg); err != nil {
				t.Error(err)
			}
		}, jetstream.PullMaxMessages(1))
		check(t, err)
		defer func() { running.Stop(); <-running.Closed() }()
	}
	q.wantEmpty()
	c.want(t, orders, orders)
}

func TestLostAckShipsOnce(t *testing.T) {
	servertest.Slow(t, "waits for a redelivery")
	q, addr, c := newQueue(t, soon), servertest.Redis(t).Addr, &carrier{}
	q.publish("order-1", "kettle")
	first := q.next()
	first.loseAck = true
	check(t, newConsumer(t, addr, c).handle(t.Context(), first))
	wantEqual(t, "the first reply", first.reply, "ack")

	wantEqual(t, "the second reply", q.deliver(newConsumer(t, addr, c)), "ack")
	q.wantEmpty()
	c.want(t, 1, 1)
}

func TestNotExecutedIsDeliveredAgain(t *testing.T) {
	q, c := newQueue(t, never), &carrier{firstErr: idempotency.NotExecuted(errors.New("the carrier is closed"))}
	worker := newConsumer(t, servertest.Redis(t).Addr, c)
	q.publish("order-1", "kettle")
	wantEqual(t, "the first reply", q.deliver(worker), "nak")
	wantEqual(t, "the second reply", q.deliver(worker), "ack")
	q.wantEmpty()
	c.want(t, 2, 1)
}

func TestPermanentErrorIsNotTriedAgain(t *testing.T) {
	q, c := newQueue(t, never), &carrier{firstErr: idempotency.Permanent(errors.New("no such address"))}
	worker := newConsumer(t, servertest.Redis(t).Addr, c)
	for range 2 {
		q.publish("order-1", "kettle")
		wantEqual(t, "the reply", q.deliver(worker), "term")
	}
	q.wantEmpty()
	c.want(t, 1, 0)
}

func TestPlainErrorIsNotRunAgain(t *testing.T) {
	q, c := newQueue(t, never), &carrier{firstErr: errors.New("the carrier did not reply")}
	worker := newConsumer(t, servertest.Redis(t).Addr, c)
	q.publish("order-1", "kettle")
	for range 3 {
		wantEqual(t, "the reply", q.deliver(worker), "nak")
	}
	c.want(t, 1, 0)
}

func TestRedeliveryOutlastsItsRecord(t *testing.T) {
	const ttl = 100 * time.Millisecond
	q, c := newQueue(t, never), &carrier{firstErr: errors.New("the carrier did not reply")}
	worker := newConsumer(t, servertest.Redis(t).Addr, c, idempotency.WithTTL(ttl), idempotency.WithUnknownTTL(ttl))
	q.publish("order-1", "kettle")
	time.Sleep(2 * ttl) // A first delivery runs however long it has waited.
	wantEqual(t, "the first reply", q.deliver(worker), "nak")
	time.Sleep(2 * ttl)
	wantEqual(t, "the reply once the record has expired", q.deliver(worker), "nak")
	c.want(t, 1, 0)
}

func TestUnusableKeysAreGivenUp(t *testing.T) {
	q, c := newQueue(t, never), &carrier{}
	worker := newConsumer(t, servertest.Redis(t).Addr, c)
	q.publish("order-1", "kettle")
	wantEqual(t, "the reply", q.deliver(worker), "ack")
	q.publish("order-1", "teapot")
	wantEqual(t, "the reply to another order with the same id", q.deliver(worker), "term")
	q.publish("", "teapot")
	wantEqual(t, "the reply to an order with no id", q.deliver(worker), "term")
	q.wantEmpty()
	c.want(t, 1, 1)
}

func TestOutageOnlyDelaysAnOrder(t *testing.T) {
	q, link, c := newQueue(t, never), servertest.Proxy(t, servertest.Redis(t).Addr), &carrier{}
	worker := newConsumer(t, link.Addr, c)
	q.publish("order-1", "kettle")
	link.Cut()
	wantEqual(t, "the reply in the outage", q.deliver(worker), "nak")
	c.want(t, 0, 0)

	check(t, link.Heal())
	q.deliverUntilAck(worker)
	c.want(t, 1, 1)
}

// crashAfterShipping has a consumer ship an order, and then tell neither Redis nor
// the broker.
func crashAfterShipping(t *testing.T) (_ *queue, redisAddr string, _ *carrier) {
	t.Helper()
	q, addr, c := newQueue(t, soon), servertest.Redis(t).Addr, &carrier{}
	link := servertest.Proxy(t, addr)
	doomed := newConsumer(t, link.Addr, c, idempotency.WithLease(time.Second))
	doomed.ship = func(ctx context.Context, order []byte) (string, error) {
		defer runtime.Goexit()
		defer link.Cut()
		return c.ship(ctx, order)
	}
	q.publish("order-1", "kettle")
	msg := q.next()
	var process sync.WaitGroup
	process.Go(func() { t.Errorf("the consumer did not crash, and returned %v", doomed.handle(t.Context(), msg)) })
	process.Wait()
	c.want(t, 1, 1)
	return q, addr, c
}

func TestCrashWaitsForAnOperator(t *testing.T) {
	q, addr, c := crashAfterShipping(t)
	worker := newConsumer(t, addr, c)
	for range 2 {
		wantEqual(t, "the reply while the key is unknown", q.deliver(worker), "nak")
	}
	entry, err := worker.guard.Inspect(t.Context(), "orders", "/orders/ship", "order-1")
	check(t, err)
	wantEqual(t, "the cause", entry.Cause, idempotency.CauseCrash)
	check(t, worker.guard.Settle(t.Context(), entry, idempotency.Succeeded("parcel-1")))

	wantEqual(t, "the reply once it is settled", q.deliver(worker), "ack")
	q.wantEmpty()
	c.want(t, 1, 1)
}

func TestCrashIsReconciled(t *testing.T) {
	q, addr, c := crashAfterShipping(t)
	askCarrier := func(_ context.Context, order []byte) (idempotency.Verdict, error) {
		if string(order) != "kettle" {
			t.Errorf("the reconciler was given %q", order)
		}
		return idempotency.Succeeded("parcel-1"), nil
	}
	q.deliverUntilAck(newConsumer(t, addr, c, idempotency.ForMethod("/orders/ship", idempotency.WithReconcile(askCarrier))))
	c.want(t, 1, 1)
}
