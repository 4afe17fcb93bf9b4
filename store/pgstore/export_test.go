package pgstore

import (
	"context"
	"crypto/rand"
	"time"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/store"
)

// NeverAlone gives every Put company, since the put function treats a batch of
// one differently.
func (s *Store) NeverAlone() {
	s.puts = batch.New(batch.Config[putOp]{InFlight: putConns, Prompt: true, Send: func(ctx context.Context, ops []*putOp) {
		filler := &putOp{next: store.Record{State: store.Done, TTL: time.Millisecond}}
		_, _ = rand.Read(filler.id[:])
		s.sendPuts(ctx, append([]*putOp{filler}, ops...))
	}})
}
