package idempotency_test

import (
	"encoding/base64"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/store"
)

func redisKey(key string) string {
	id := idOf(chargeMethod, key)
	return "idem:" + base64.RawURLEncoding.EncodeToString(id[:])
}

var quickStore = idempotency.WithStoreTimeout(300 * time.Millisecond)

func TestRedisOutage(t *testing.T) {
	for name, start := range map[string]func(redisRig){
		"down": func(r redisRig) { r.proxy.Cut() },
		"hung": func(r redisRig) { r.proxy.Hang() },
	} {
		t.Run(name+" before the claim", func(t *testing.T) {
			r := onRedis(t)
			a, b := r.replica(quickStore), r.replica(waitLong, slowStore)
			b.charge("done").wantFresh(1)

			start(r)
			// The driver alone would outlast this deadline on a hung server.
			a.chargeWithin(4*time.Second, "k").wantRefusal(idempotency.ReasonStoreUnavailable)
			a.chargeWithin(4*time.Second, "done").wantRefusal(idempotency.ReasonStoreUnavailable)
			r.wantRuns(1)

			wantEqual(t, "Heal", r.proxy.Heal(), nil)
			a.awaitSaves()
			b.charge("k").wantFresh(2)
			b.charge("done").wantReplay(1)
		})
		t.Run(name+" before the save", func(t *testing.T) {
			r := onRedis(t)
			a, b := r.replica(idempotency.WithStoreTimeout(time.Second)), r.replica(slowStore)
			first := a.begin("k")

			start(r)
			first.finish(nil).wantFresh(1)
			wantEqual(t, "pending saves", a.guard.Stats().PendingSaves, 1)

			wantEqual(t, "Heal", r.proxy.Heal(), nil)
			a.awaitSaves()
			b.charge("k").wantReplay(1)
			r.wantRuns(1)
		})
	}
}

func TestRedisOutOfMemory(t *testing.T) {
	r := onRedis(t)
	a, b := r.pair(slowStore)
	a.charge("done").wantFresh(1)
	second := a.begin("running")

	r.do("CONFIG", "SET", "maxmemory", "1")
	b.charge("new").wantRefusal(idempotency.ReasonStoreUnavailable)
	b.charge("done").wantReplay(1)
	second.finish(nil).wantFresh(2)
	b.charge("running").wantReplay(2)
	r.wantRuns(2)

	r.do("CONFIG", "SET", "maxmemory", "0")
	b.charge("new").wantFresh(3)
}

func TestRedisLosesRepliesAndScripts(t *testing.T) {
	r := onRedis(t)
	a, b := r.pair(slowStore, idempotency.WithLease(time.Hour))
	a.charge("to load the scripts").wantFresh(1)

	lost := r.proxy.LoseNextReply(redisKey("claim"))
	a.charge("claim").wantFresh(2)
	<-lost.Fired()
	b.charge("claim").wantReplay(2)

	call := a.begin("save")
	lost = r.proxy.LoseNextReply(redisKey("save"))
	call.finish(nil).wantFresh(3)
	<-lost.Fired()
	b.charge("save").wantReplay(3)

	call = a.begin("scripts")
	r.do("SCRIPT", "FLUSH")
	call.finish(nil).wantFresh(4)
	b.charge("scripts").wantReplay(4)
	r.wantRuns(4)
}

func TestRedisClaimThatLandsAfterItsRelease(t *testing.T) {
	r := onRedis(t)
	a, b := r.replica(quickStore), r.replica(slowStore)

	late := r.proxy.HoldNextRequest(redisKey("k"))
	a.charge("k").wantRefusal(idempotency.ReasonStoreUnavailable)
	a.awaitSaves()
	wantEqual(t, "Deliver", late.Deliver(), nil)

	b.charge("k").wantFresh(1)
	r.wantRuns(1)
}

func TestAnswerIsSavedThoughItsRecordHasVanished(t *testing.T) {
	r := onRedis(t)
	a, b := r.pair(slowStore, idempotency.WithLease(time.Hour))
	first := a.begin("k")

	r.do("FLUSHALL")
	first.finish(nil).wantFresh(1)

	b.charge("k").wantReplay(1)
	r.wantRuns(1)
}

func TestForeignRedisValueIsNeverARerun(t *testing.T) {
	r := onRedis(t)
	a := r.replica(idempotency.WithRerun(), slowStore)
	for _, value := range []string{"", "D", "V", "something else"} {
		r.do("SET", redisKey("k"), value, "EX", 600)
		a.charge("k").wantRefusal(idempotency.ReasonResultLost)
		wantEqual(t, "the state", r.record("k").State, store.Done)
	}
	r.wantRuns(0)
}
