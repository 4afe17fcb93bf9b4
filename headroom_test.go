package idempotency_test

import (
	"context"
	"crypto/rand"
	"strconv"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

func TestLargeAnswersDoNotFillRedis(t *testing.T) {
	servertest.Slow(t, "waits for leases on a real Redis")
	const calls, size = 12, 1 << 20
	r := onRedis(t)
	a, b := r.pair(slowStore, idempotency.WithLease(150*time.Millisecond))
	r.do("CONFIG", "SET", "maxmemory", calls*size)
	for i := range calls {
		r.script(func(_ context.Context, resp *testpb.Response) error {
			resp.Payload = make([]byte, size)
			_, err := rand.Read(resp.Payload)
			return err
		})
		a.charge("large " + strconv.Itoa(i)).wantFresh(i + 1)
		a.awaitSaves() // Answers on their way take memory too, and this Redis is small.
	}

	b.charge("small").wantFresh(calls + 1)
	a.charge("small").wantReplay(calls + 1)
	b.charge("large 0").wantReplay(1)
	b.charge("large " + strconv.Itoa(calls-1)).wantRefusal(idempotency.ReasonResultLost)
	r.wantRuns(calls + 1)
}
