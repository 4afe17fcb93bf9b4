package idempotency

import (
	"context"
	"errors"
	"sync"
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

// hopelessRenewals is how many renewals may succeed, while a large answer fails,
// before it counts as lost: those of three leases.
const hopelessRenewals = 9

var errBacklogFull = errors.New("too many earlier writes are still waiting for the store")

// backlog is the writes that failed and are being tried again.
type backlog struct {
	ctx           context.Context
	giveUp        context.CancelFunc
	count, weight atomic.Int64
	answers       sync.Map // store.ID to the *claim whose answer is waiting
}

// answer returns a record that a caller has been sent and the store lacks. A
// retry that outran the save would find the key unknown, and might run it again.
func (b *backlog) answer(id store.ID) []byte {
	if b.count.Load() == 0 {
		return nil
	}
	owner, ok := b.answers.Load(id)
	if !ok {
		return nil
	}
	cl := owner.(*claim)
	cl.mu.Lock()
	defer cl.mu.Unlock()
	if cl.displaced {
		return nil
	}
	return cl.answer
}

func (b *backlog) full() bool { return b.weight.Load() >= backlogLimit }

// retry writes a claim's last record in the background, for as long as the
// claim could matter.
func (g *Guard) retry(cl *claim, next store.Record) {
	b, c := &g.backlog, cl.call
	weight := int64(max(len(next.Data), leastWeight))
	b.count.Add(1)
	b.weight.Add(weight)
	if next.State == store.Done && cl.commits.last() == nil {
		b.answers.Store(c.id, cl)
	}
	g.flights.hold()
	go func() {
		defer g.flights.letGo()
		defer b.count.Add(-1)
		defer b.weight.Add(-weight)
		defer b.answers.CompareAndDelete(c.id, cl)
		defer cl.stopRenewing()

		pace := backoff.NewExponentialBackOff()
		pace.InitialInterval, pace.MaxInterval = 10*time.Millisecond, 500*time.Millisecond
		hopeless := cl.renewals.Load() + hopelessRenewals
		write := func() (store.Record, error) {
			rec, err := cl.rewrite(next)
			if err == nil || len(next.Data) <= leastWeight || cl.renewals.Load() < hopeless {
				return rec, err
			}
			// The store takes small writes and not this one. Keeping on would hold
			// the key, and fill the backlog, for a whole TTL.
			next.Data = c.lostAnswer(err)
			return cl.rewrite(next)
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

func (cl *claim) rewrite(next store.Record) (store.Record, error) {
	g := cl.call.g
	ctx, cancel := context.WithTimeout(g.backlog.ctx, g.storeTimeout)
	defer cancel()
	return cl.write(ctx, next)
}

const whyDisplaced = "the handler ran, but the key had passed to another owner"
