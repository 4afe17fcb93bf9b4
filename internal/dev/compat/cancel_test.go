package compat_test

import (
	"context"
	"crypto/rand"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/redisstore"
)

// meetCancelledKeys has the working tree cancel keys, and sends them to a release's server.
func meetCancelledKeys(t *testing.T, binary, release, redisAddr string) {
	prefix := rand.Text()
	f := newFleet(t, "-store", "redisstore", "-redis", redisAddr, "-prefix", prefix)
	old := f.start(binary)

	rdb := redis.NewClient(&redis.Options{Addr: redisAddr})
	defer rdb.Close()
	st, err := redisstore.New(t.Context(), rdb, redisstore.WithPrefix(prefix))
	check(t, err)
	guard, err := idempotency.New(st, idempotency.SharedScope,
		idempotency.ForMethod(testpb.Bank_Watch_FullMethodName), idempotency.ForMethod("/http/request"), idempotency.ForMethod("/jobs/charge"))
	check(t, err)
	defer func() { check(t, guard.Close(context.WithoutCancel(t.Context()))) }()
	time.Sleep(200 * time.Millisecond) // An age is rounded up, and a key older than Redis is unknown.

	refuses := func(via *transport, rerun bool, scope, method string) {
		c := scenario{via: via, name: "cancelled", ending: "response"}.newCall()
		c.rerun = rerun
		_, err := guard.Cancel(t.Context(), scope, method, c.key, idempotency.WithFirstSent(time.Now()))
		check(t, err)
		for range 2 {
			old.expect(c, hasReason(idempotency.ReasonKeyCancelled))
		}
		f.wantEffects(c.key, 0)
	}
	refuses(unary, false, "shared", testpb.Bank_Charge_FullMethodName)
	refuses(unary, true, "shared", testpb.Bank_Refund_FullMethodName)
	if release == firstRelease {
		return
	}
	refuses(stream, false, "shared", testpb.Bank_Watch_FullMethodName)
	refuses(viaHTTP("json", asJSON), false, "shared", "/http/request")
	refuses(viaDo("json"), true, "queue", "/jobs/charge")

	released := scenario{via: unary, name: "released", ending: "release"}.newCall()
	old.send(released)
	_, err = guard.Cancel(t.Context(), "shared", testpb.Bank_Charge_FullMethodName, released.key, idempotency.WithFirstSent(time.Now()))
	check(t, err)
	old.expect(released.endingWith("response"), hasReason(idempotency.ReasonKeyCancelled))
}
