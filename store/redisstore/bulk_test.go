package redisstore_test

import (
	"context"
	"testing"
	"time"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/internal/bulk"
	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store"
)

// claimed claims a key for an answer of each size.
func claimed(t *testing.T, s store.Store, sizes ...int) (saves []bulk.Save) {
	for _, size := range sizes {
		id, claim := random(), newClaim()
		expectWrite(t, s, id, none, claim)
		saves = append(saves, bulk.Save{ID: id, Old: claim.Version, Next: newAnswer(size)})
	}
	return saves
}

func TestBulkSavesDoWhatPutsWould(t *testing.T) {
	test := func(t *testing.T, s store.Store) {
		for range 3 { // which reuses the memory
			saves := claimed(t, s, 1, 200, batch.Large-1, 0, 40<<10, 40<<10, batch.Large, 10, 10, 10, 10, 10)
			taken, other := &saves[1], newClaim()
			expectWrite(t, s, taken.ID, taken.Old, other)

			bulk.Of(s)(t.Context(), saves)
			for i := range saves {
				save, want := &saves[i], saves[i].Next
				if save == taken {
					want = other
				}
				if expectGet(t, s, save.ID, want); save.Written == (save == taken) {
					t.Errorf("save %d: Written is %v", i, save.Written)
				}
			}
		}
	}
	eachServer(t, func(t *testing.T, r *servers.Redis) { test(t, open(t, connect(t, r.Addr))) })
	t.Run("Cluster", func(t *testing.T) { test(t, open(t, connectCluster(t, servertest.Cluster(t, 0)))) })
}

func TestBulkSavesEndAtTheirDeadline(t *testing.T) {
	proxy := servertest.Proxy(t, servertest.Redis(t).Addr)
	s := open(t, connect(t, proxy.Addr))
	saves := claimed(t, s, 10, 40<<10, 40<<10)
	proxy.Hang()
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	bulk.Of(s)(ctx, saves)
	for i, save := range saves {
		if save.Written || save.Err == nil {
			t.Errorf("save %d: Written is %v, and Err is %v", i, save.Written, save.Err)
		}
	}
}
