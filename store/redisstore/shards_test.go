package redisstore_test

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store"
)

func TestHungMasterHoldsUpOnlyItsOwnKeys(t *testing.T) {
	c := servertest.Cluster(t, 0)
	for _, node := range c.Nodes {
		must(t, node.Do("config", "set", "cluster-node-timeout", "60000").Err())
	}
	s := open(t, closing(t, redis.NewClusterClient(&redis.ClusterOptions{Addrs: c.Addrs, ReadTimeout: time.Minute})))
	hung := c.Nodes[0]
	onHung := map[bool]store.ID{}
	for len(onHung) < 2 {
		id, before := random(), hung.Do("dbsize").Val()
		_, err := s.Put(t.Context(), id, none, newClaim())
		must(t, err)
		onHung[hung.Do("dbsize").Val() != before] = id
	}
	get := func(id store.ID, limit time.Duration) error {
		ctx, cancel := context.WithTimeout(t.Context(), limit)
		defer cancel()
		_, err := s.Get(ctx, id)
		return err
	}

	hung.Pause()
	defer hung.Resume()
	// Each wave is a crowd, whose batches stay in flight.
	for range 4 {
		var wg sync.WaitGroup
		for range 8 {
			wg.Go(func() {
				if get(onHung[true], 100*time.Millisecond) == nil {
					t.Error("the hung master answered")
				}
			})
		}
		wg.Wait()
	}
	var wg sync.WaitGroup
	for range 64 {
		wg.Go(func() {
			if err := get(onHung[false], 5*time.Second); err != nil {
				t.Errorf("a key of another master: %v", err)
			}
		})
	}
	wg.Wait()
}
