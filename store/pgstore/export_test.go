package pgstore

import (
	"context"
	"crypto/rand"
	"time"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/store"
)

// AlwaysBatch adds a second write to every batch, since the put function treats a batch of
// one differently.
func (s *Store) AlwaysBatch() {
	s.puts = batch.New(batch.Config[putOp]{InFlight: putConns, Prompt: true, Send: func(ctx context.Context, ops []*putOp) {
		filler := &putOp{next: store.Record{State: store.Done, TTL: time.Millisecond}}
		_, _ = rand.Read(filler.id[:])
		s.sendPuts(ctx, append([]*putOp{filler}, ops...))
	}})
}

// AsIfPooled makes the store send the statements that it sends behind a pooler.
func (s *Store) AsIfPooled() { s.direct = false }

// OnPuts gives the store one place in flight for writes, and calls sending with
// the records of each batch before it leaves.
func (s *Store) OnPuts(sending func([]store.Record)) {
	s.puts = batch.New(batch.Config[putOp]{InFlight: 1, Prompt: true, Send: func(ctx context.Context, ops []*putOp) {
		sending(column(ops, func(op *putOp) store.Record { return op.next }))
		s.sendPuts(ctx, ops)
	}})
}

// UseAllSlowConns takes every connection that slow work without priority can get.
func (s *Store) UseAllSlowConns() {
	for s.slow.ordinary.TryAcquire(1) {
		s.slow.all.TryAcquire(1)
	}
}
