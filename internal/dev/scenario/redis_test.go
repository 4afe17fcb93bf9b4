package scenario_test

import (
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/store"
)

var quickStore = idempotency.WithStoreTimeout(300 * time.Millisecond)

func TestRedisOutage(t *testing.T) {
	for name, start := range map[string]func(rig.RedisService){
		"down": func(r rig.RedisService) { r.Proxy.Cut() },
		"hung": func(r rig.RedisService) { r.Proxy.Hang() },
	} {
		t.Run(name+" before the claim", func(t *testing.T) {
			r := rig.OnRedis(t)
			a, b := r.Replica(quickStore), r.Replica(rig.WaitLong, rig.SlowStore)
			b.Charge("done").WantFresh(1)

			start(r)
			// The driver alone would outlast this deadline on a hung server.
			a.ChargeWithin(4*time.Second, "k").WantRefusal(idempotency.ReasonStoreUnavailable)
			a.ChargeWithin(4*time.Second, "done").WantRefusal(idempotency.ReasonStoreUnavailable)
			r.WantRuns(1)

			rig.WantEqual(t, "Heal", r.Proxy.Heal(), nil)
			a.AwaitSaves()
			b.Charge("k").WantFresh(2)
			b.Charge("done").WantReplay(1)
		})
		t.Run(name+" before the save", func(t *testing.T) {
			r := rig.OnRedis(t)
			a, b := r.Replica(idempotency.WithStoreTimeout(time.Second)), r.Replica(rig.SlowStore)
			first := a.Begin("k")

			start(r)
			first.Finish(nil).WantFresh(1)
			rig.WantEqual(t, "pending saves", a.Guard.Stats().PendingSaves, 1)

			rig.WantEqual(t, "Heal", r.Proxy.Heal(), nil)
			a.AwaitSaves()
			b.Charge("k").WantReplay(1)
			r.WantRuns(1)
		})
	}
}

func TestRedisOutOfMemory(t *testing.T) {
	r := rig.OnRedis(t)
	a, b := r.Pair(rig.SlowStore)
	a.Charge("done").WantFresh(1)
	second := a.Begin("running")

	r.Do("CONFIG", "SET", "maxmemory", "1")
	b.Charge("new").WantRefusal(idempotency.ReasonStoreUnavailable)
	b.Charge("done").WantReplay(1)
	second.Finish(nil).WantFresh(2)
	b.Charge("running").WantReplay(2)
	r.WantRuns(2)

	r.Do("CONFIG", "SET", "maxmemory", "0")
	b.Charge("new").WantFresh(3)
}

func TestRedisLosesRepliesAndScripts(t *testing.T) {
	r := rig.OnRedis(t)
	a, b := r.Pair(rig.SlowStore, idempotency.WithLease(time.Hour))
	a.Charge("to load the scripts").WantFresh(1)

	lost := r.Proxy.LoseNextReply(rig.RedisKey("claim"))
	a.Charge("claim").WantFresh(2)
	<-lost.Fired()
	b.Charge("claim").WantReplay(2)

	call := a.Begin("save")
	lost = r.Proxy.LoseNextReply(rig.RedisKey("save"))
	call.Finish(nil).WantFresh(3)
	<-lost.Fired()
	b.Charge("save").WantReplay(3)

	call = a.Begin("scripts")
	r.Do("SCRIPT", "FLUSH")
	call.Finish(nil).WantFresh(4)
	b.Charge("scripts").WantReplay(4)
	r.WantRuns(4)
}

func TestRedisClaimThatLandsAfterItsRelease(t *testing.T) {
	r := rig.OnRedis(t)
	// With quickStore, a brief stall would end the claim before it is sent.
	a, b := r.Replica(), r.Replica(rig.SlowStore)

	late := r.Proxy.HoldNextRequest(rig.RedisKey("k"))
	a.Charge("k").WantRefusal(idempotency.ReasonStoreUnavailable)
	a.AwaitSaves()
	rig.WantEqual(t, "Deliver", late.Deliver(), nil)

	b.Charge("k").WantFresh(1)
	r.WantRuns(1)
}

func TestAnswerIsSavedThoughItsRecordHasVanished(t *testing.T) {
	r := rig.OnRedis(t)
	a, b := r.Pair(rig.SlowStore, idempotency.WithLease(time.Hour))
	first := a.Begin("k")

	r.Do("FLUSHALL")
	first.Finish(nil).WantFresh(1)

	b.Charge("k").WantReplay(1)
	r.WantRuns(1)
}

func TestForeignRedisValueIsNeverARerun(t *testing.T) {
	r := rig.OnRedis(t)
	a := r.Replica(idempotency.WithRerun(), rig.SlowStore)
	for _, value := range []string{"", "D", "V", "something else"} {
		r.Do("SET", rig.RedisKey("k"), value, "EX", 600)
		a.Charge("k").WantRefusal(idempotency.ReasonResultLost)
		rig.WantEqual(t, "the state", r.Record("k").State, store.Done)
	}
	r.WantRuns(0)
}
