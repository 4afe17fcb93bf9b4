package integration

import (
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// patience only keeps a broken test from hanging.
const patience = 30 * time.Second

// queue is a stream of orders on an embedded NATS server.
type queue struct {
	t      *testing.T
	js     jetstream.JetStream
	orders jetstream.Consumer
}

// newQueue redelivers a message that has had no reply for ackWait.
func newQueue(t *testing.T, ackWait time.Duration) *queue {
	t.Helper()
	srv, err := server.NewServer(&server.Options{
		Host: "127.0.0.1", Port: server.RANDOM_PORT, JetStream: true, StoreDir: t.TempDir(), NoLog: true, NoSigs: true,
	})
	check(t, err)
	srv.Start()
	t.Cleanup(func() { srv.Shutdown(); srv.WaitForShutdown() })
	wantEqual(t, "NATS has started", srv.ReadyForConnections(patience), true)

	conn, err := nats.Connect(srv.ClientURL())
	check(t, err)
	t.Cleanup(conn.Close)
	js, err := jetstream.New(conn)
	check(t, err)
	stream, err := js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "orders", Subjects: []string{"orders"}})
	check(t, err)
	orders, err := stream.CreateConsumer(t.Context(), jetstream.ConsumerConfig{Durable: "shipping", AckWait: ackWait})
	check(t, err)
	return &queue{t, js, orders}
}

func (q *queue) publish(orderID, body string) {
	q.t.Helper()
	_, err := q.js.PublishMsg(q.t.Context(), &nats.Msg{Subject: "orders", Header: nats.Header{"Order-Id": {orderID}}, Data: []byte(body)})
	check(q.t, err)
}

func (q *queue) next() *delivery {
	q.t.Helper()
	msg, err := q.orders.Next(jetstream.FetchMaxWait(patience))
	check(q.t, err)
	return &delivery{Msg: msg}
}

// deliver gives c the next message, and returns its reply.
func (q *queue) deliver(c *consumer) string {
	q.t.Helper()
	d := q.next()
	check(q.t, c.handle(q.t.Context(), d))
	return d.reply
}

// deliverUntilAck goes on for as long as c asks for its message again.
func (q *queue) deliverUntilAck(c *consumer) {
	q.t.Helper()
	reply := "nak"
	for deadline := time.Now().Add(patience); reply == "nak" && time.Now().Before(deadline); {
		reply = q.deliver(c)
	}
	wantEqual(q.t, "the last reply", reply, "ack")
	q.wantEmpty()
}

// wantEmpty waits until the broker has nothing more to deliver.
func (q *queue) wantEmpty() {
	q.t.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(5 * time.Millisecond) {
		info, err := q.orders.Info(q.t.Context())
		check(q.t, err)
		if info.NumPending == 0 && info.NumAckPending == 0 {
			return
		}
		if time.Now().After(deadline) {
			q.t.Fatalf("%d messages are undelivered and %d unacknowledged", info.NumPending, info.NumAckPending)
		}
	}
}

// delivery notes what a consumer tells the broker.
type delivery struct {
	jetstream.Msg
	loseAck bool
	reply   string
}

func (d *delivery) Ack() error {
	if d.reply = "ack"; d.loseAck {
		return nil
	}
	return d.Msg.Ack()
}

func (d *delivery) Term() error {
	d.reply = "term"
	return d.Msg.Term()
}

func (d *delivery) NakWithDelay(delay time.Duration) error {
	d.reply = "nak"
	return d.Msg.NakWithDelay(delay)
}
