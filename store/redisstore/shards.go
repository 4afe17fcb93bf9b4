package redisstore

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/batch"
)

// shards batches operations by the master that their key is on, so that a hung
// master of a Cluster holds up only its own keys. It routes nothing: go-redis
// still does, should a key have moved.
type shards[Op any] struct {
	cfg     batch.Config[Op]
	cluster *redis.ClusterClient // nil if there is one server
	// mapped is set once the client knows the cluster's slots. Until then,
	// asking it for a key's master would wait for the network.
	mapped *atomic.Bool

	shared *batch.Batcher[Op]
	byAddr sync.Map // of *batch.Batcher[Op]
}

func newShards[Op any](l *pipeliner, send func(context.Context, []*Op)) *shards[Op] {
	cfg := batch.Config[Op]{Send: send, InFlight: inFlight, Prompt: l.prompt}
	return &shards[Op]{cfg: cfg, cluster: l.cluster, mapped: &l.mapped, shared: batch.New(cfg)}
}

func (s *shards[Op]) of(ctx context.Context, key string) *batch.Batcher[Op] {
	if s.cluster == nil || !s.mapped.Load() {
		return s.shared
	}
	master, err := s.cluster.MasterForKey(ctx, key)
	if err != nil {
		return s.shared // whose command will say what is wrong
	}
	b, ok := s.byAddr.Load(master.Options().Addr)
	if !ok {
		b, _ = s.byAddr.LoadOrStore(master.Options().Addr, batch.New(s.cfg))
	}
	return b.(*batch.Batcher[Op])
}
