package scenario_test

import (
	"context"
	"crypto/rand"
	"strconv"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

func TestLargeAnswersDoNotFillRedis(t *testing.T) {
	servertest.Slow(t, "waits for leases on a real Redis")
	const calls, size = 12, 1 << 20
	r := rig.OnRedis(t)
	a, b := r.Pair(rig.SlowStore, idempotency.WithLease(150*time.Millisecond))
	r.Do("CONFIG", "SET", "maxmemory", calls*size)
	for i := range calls {
		r.Script(func(_ context.Context, resp *testpb.Response) error {
			resp.Payload = make([]byte, size)
			_, err := rand.Read(resp.Payload)
			return err
		})
		a.Charge("large " + strconv.Itoa(i)).WantFresh(i + 1)
		a.AwaitSaves() // Answers on their way take memory too, and this Redis is small.
	}

	b.Charge("small").WantFresh(calls + 1)
	a.Charge("small").WantReplay(calls + 1)
	b.Charge("large 0").WantReplay(1)
	b.Charge("large " + strconv.Itoa(calls-1)).WantRefusal(idempotency.ReasonResultLost)
	r.WantRuns(calls + 1)
}
