// Package batch lets concurrent store calls share a round trip.
//
// There is no timer. A few callers each go out at once; otherwise those who wait
// leave together as soon as there is room in flight. A write that is held starts no
// round trip until it is released, but leaves with any other that starts.
// Renewals and saves leave before claims and reads: see [ForPut].
package batch

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/wait"
	"github.com/idempotency/idempotency/store"
)

// Large is the size in bytes above which a record travels alone, so that it
// holds up nobody else.
const Large = 64 << 10

const (
	// With up to few callers, each is sent at once. With worthSending or more, only
	// few batches are in flight, since more batches would only be smaller. In between,
	// up to Config.InFlight are, which matters when the store is far away.
	few    = 4
	maxOps = 256
	// worthSending is the size from which a round trip costs each member little.
	worthSending = 32
	maxBytes     = 256 << 10
	maxQueue     = 1 << 16
	// maxUrgent is far more than the keys that one server can keep renewed.
	maxUrgent = 1 << 20
	// defaultTimeout bounds a batch that has a member with no deadline.
	defaultTimeout = time.Minute
)

var errQueueFull = errors.New("too many calls are waiting for the store")

// Config describes how operations reach a store.
type Config[Op any] struct {
	// Send does the operations in one round trip and leaves each one's result
	// in it. It must not keep the slice. If it panics, each operation's caller gets
	// an error.
	Send func(ctx context.Context, ops []*Op)
	// InFlight is how many batches may be under way at once.
	InFlight int
	// Prompt says that Send returns by its context's deadline, so that it may
	// run on a caller's goroutine.
	Prompt bool
}

// Batcher groups operations. It runs goroutines only while calls are under way.
type Batcher[Op any] struct {
	cfg     Config[Op]
	callers atomic.Int64 // inside Do

	mu       sync.Mutex
	urgent   queue[Op] // operations with priority
	ordinary queue[Op]
	due      int // queued groups that are waiting only for room in flight
	inFlight int
}

// New returns an idle Batcher.
func New[Op any](cfg Config[Op]) *Batcher[Op] {
	return &Batcher[Op]{cfg: cfg, urgent: queue[Op]{limit: maxUrgent}, ordinary: queue[Op]{limit: maxQueue}}
}

// Do sends op, which carries size bytes, and waits for its result. After an
// error, which is a [store.ErrNotWritten] if op never left, op may still be in
// use and must not be read.
//
// If ctx has priority, op neither waits behind queued operations that have none,
// nor is refused for their number. hold is [store.Record.Hold], or nil.
func (b *Batcher[Op]) Do(ctx context.Context, op *Op, size int, hold func() <-chan struct{}) error {
	if err := ctx.Err(); err != nil {
		return notSent(err)
	}
	if hold == nil {
		hold = func() <-chan struct{} { return nil }
	}
	if size > Large {
		hold()
		return b.Alone(ctx, op)
	}
	// This counts callers who are still waking from the last batch, so that a
	// busy moment is not taken for a quiet one, whose calls are sent one by one.
	callers := b.callers.Add(1)
	defer b.callers.Add(-1)
	q := &b.ordinary
	if HasPriority(ctx) {
		q = &b.urgent
	}
	b.mu.Lock()
	released := hold() // under the lock, so that op is queued before the last of its companions is
	if released == nil && callers <= int64(min(b.cfg.InFlight, few)) && b.inFlight < b.cfg.InFlight && b.queued() == 0 {
		b.inFlight++
		b.mu.Unlock()
		defer b.handOver()
		return b.Alone(ctx, op)
	}
	if q.places >= q.limit {
		b.mu.Unlock()
		return notSent(errQueueFull)
	}
	g, place := q.push(op, size, deadlineOf(ctx))
	if released == nil {
		b.markDue(g)
	}
	b.mu.Unlock()

	for {
		select {
		case <-g.done:
			return g.err
		case <-ctx.Done():
			return b.leave(g, place, ctx.Err())
		case <-released:
			released = nil
			b.mu.Lock()
			b.markDue(g)
			b.mu.Unlock()
		}
	}
}

// markDue has g sent as soon as there is room. It needs b.mu.
func (b *Batcher[Op]) markDue(g *group[Op]) {
	if g.due || g.sent {
		return
	}
	g.due = true
	b.due++
	if b.inFlight < b.cfg.InFlight && (b.inFlight < few || b.callers.Load() < worthSending) {
		b.inFlight++
		go b.drain()
	}
}

// Alone is like Do, but gives op a round trip of its own.
func (b *Batcher[Op]) Alone(ctx context.Context, op *Op) error {
	if b.cfg.Prompt {
		return b.send(ctx, []*Op{op})
	}
	_, err := wait.For(ctx, func() (struct{}, error) { return struct{}{}, b.send(ctx, []*Op{op}) })
	return err
}

func (b *Batcher[Op]) send(ctx context.Context, ops []*Op) error {
	return wait.Recover(func() error {
		b.cfg.Send(ctx, ops)
		return nil
	})
}

func (b *Batcher[Op]) queued() int { return b.urgent.places + b.ordinary.places }

func deadlineOf(ctx context.Context) time.Time {
	if deadline, ok := ctx.Deadline(); ok {
		return deadline
	}
	return time.Now().Add(defaultTimeout)
}

func (b *Batcher[Op]) leave(g *group[Op], place int, cause error) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if g.sent {
		return cause
	}
	g.ops[place] = nil
	return notSent(cause)
}

// handOver gives up a place in flight, to the queued operations if there are any.
func (b *Batcher[Op]) handOver() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.due == 0 {
		b.inFlight--
		return
	}
	go b.drain()
}

// drain holds a place in flight, and sends batches until none is due.
func (b *Batcher[Op]) drain() {
	groups := b.next(nil)
	defer func() {
		if len(groups) > 0 { // Send has called runtime.Goexit.
			finish(groups, wait.ErrGoexit)
			b.handOver()
		}
	}()
	for len(groups) > 0 {
		finish(groups, b.sendGroups(groups))
		groups = b.next(groups[:0])
	}
}

// next appends the groups of the next batch, or gives up a place in flight if
// none is due. The two queues share a round trip whenever they fit in one.
func (b *Batcher[Op]) next(groups []*group[Op]) []*group[Op] {
	b.mu.Lock()
	defer b.mu.Unlock()
	// Callers who are ready to run get to join a small batch first.
	for before := -1; b.due > 0 && before < b.queued() && b.queued() < worthSending; {
		before = b.queued()
		b.mu.Unlock()
		runtime.Gosched()
		b.mu.Lock()
	}
	if b.due == 0 {
		b.inFlight--
		return nil
	}
	first := b.urgent.pop(nil)
	if first != nil {
		groups = append(groups, first)
	}
	if g := b.ordinary.pop(first); g != nil {
		groups = append(groups, g)
	}
	for _, g := range groups {
		if g.due {
			b.due--
		}
	}
	return groups
}

func (b *Batcher[Op]) sendGroups(groups []*group[Op]) error {
	ops, deadline := groups[0].ops, groups[0].deadline
	for _, g := range groups[1:] {
		ops, deadline = append(ops, g.ops...), later(deadline, g.deadline)
	}
	ops = slices.DeleteFunc(ops, func(op *Op) bool { return op == nil })
	if len(ops) == 0 {
		return nil
	}
	ctx, cancel := context.WithDeadline(context.Background(), deadline)
	defer cancel()
	return b.send(ctx, ops)
}

func finish[Op any](groups []*group[Op], err error) {
	for _, g := range groups {
		g.err = err
		close(g.done)
	}
}

func notSent(cause error) error {
	return fmt.Errorf("%w: %w", store.ErrNotWritten, cause)
}
