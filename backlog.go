package idempotency

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/idempotency/idempotency/store"
)

// The backlog is full at 4,096 small writes or 256 MiB of large ones. Nothing
// is dropped from it: instead, no new key is claimed until there is room.
const (
	backlogLimit = 256 << 20
	leastWeight  = 64 << 10
)

var errBacklogFull = errors.New("too many earlier writes are still waiting for the store")

// backlog is the writes that failed and are being tried again.
type backlog struct {
	ctx           context.Context
	giveUp        context.CancelFunc
	count, weight atomic.Int64
}

func (b *backlog) full() bool { return b.weight.Load() >= backlogLimit }

// retry writes a claim's last record in the background, for as long as the
// claim could matter.
func (g *Guard) retry(cl *claim, next store.Record) {
	b, c := &g.backlog, cl.call
	weight := int64(max(len(next.Data), leastWeight))
	b.count.Add(1)
	b.weight.Add(weight)
	g.flights.hold()
	go func() {
		defer g.flights.letGo()
		defer b.count.Add(-1)
		defer b.weight.Add(-weight)
		defer cl.stopRenewing()

		pace := backoff.NewExponentialBackOff()
		pace.InitialInterval, pace.MaxInterval = 10*time.Millisecond, 500*time.Millisecond
		write := func() (store.Record, error) {
			ctx, cancel := context.WithTimeout(b.ctx, g.storeTimeout)
			defer cancel()
			return cl.write(ctx, next)
		}
		rec, err := backoff.Retry(b.ctx, write,
			backoff.WithBackOff(pace), backoff.WithMaxElapsedTime(max(c.policy.lease+c.policy.ttl, releasedTTL)))
		switch {
		case err != nil:
			c.report(Event{Decision: SaveFailed, Why: "the write was given up; the key may be left unknown", Err: err})
		case next.State != store.Done:
		case rec.Is(next) || cl.commits.has(rec):
			c.report(Event{Decision: SavedLate, Why: "the store took the answer on a later try", Size: len(rec.Data)})
		default:
			c.report(Event{Decision: SaveFailed, Why: whyDisplaced})
		}
	}()
}

const whyDisplaced = "the handler ran, but the key had passed to another owner"
