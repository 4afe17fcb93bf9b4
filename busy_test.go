package idempotency_test

import (
	"context"
	"crypto/rand"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/redisstore"
)

// rush makes the replica's next call follow closely on another, as on a busy
// server, which puts off the watching of its handler.
func (p *replica) rush() {
	p.charge("just before")
	time.Sleep(time.Millisecond)
}

func TestHandlerOnABusyServer(t *testing.T) {
	simulateCase(t, "keeps its lease", func(_ *testing.T, r *rig) {
		a, b := r.pair(idempotency.WithRerun())
		a.rush()
		call := a.begin("k")
		time.Sleep(5 * defaultLease)
		b.charge("k").wantRefusal(idempotency.ReasonInProgress)
		call.finish(nil).wantFresh(2)
		r.wantRuns(2)
	})
	simulateCase(t, "keeps its lease while its save fails", func(_ *testing.T, r *rig) {
		a, b := r.pair(idempotency.WithRerun())
		a.rush()
		a.link.inject(dropAnswers)
		a.charge("k").wantFresh(2)
		time.Sleep(5 * defaultLease)
		b.charge("k").wantRefusal(idempotency.ReasonInProgress)
		r.wantRuns(2)
	})
	simulateCase(t, "is not renewed once it has ended", func(t *testing.T, r *rig) {
		a := r.replica(saveFirst)
		a.rush()
		a.charge("k").wantFresh(2)
		before := a.link.calls.Load()
		time.Sleep(5 * defaultLease)
		wantEqual(t, "store calls", a.link.calls.Load(), before)
	})
	simulateCase(t, "is cancelled when its lease lapses", func(t *testing.T, r *rig) {
		a := r.replica(idempotency.WithRerun())
		a.rush()
		call, start := a.begin("k"), time.Now()
		a.link.cut()
		<-call.ctx.Done()
		wantEqual(t, "the time until then", time.Since(start), defaultLease)
	})
	simulateCase(t, "is counted, and given its grace, if its caller leaves at once", func(t *testing.T, r *rig) {
		a := r.replica(idempotency.WithMaxAbandoned(1))
		a.rush()
		ctx, leave := context.WithCancel(keyed(t.Context(), "k"))
		call, start := r.hold(func() result { return a.chargeIn(ctx) }), time.Now()
		leave()
		time.Sleep(10 * time.Millisecond)
		a.charge("new").wantRefusal(idempotency.ReasonOverloaded)
		<-call.ctx.Done()
		wantEqual(t, "the time until then", time.Since(start).Round(time.Second), defaultGrace)
	})
	simulateCase(t, "counts as cancelled by a shutdown that it has not yet heard of", func(t *testing.T, r *rig) {
		a, b := r.pair()
		a.rush()
		call := a.begin("k")
		ctx, cancel := context.WithTimeout(t.Context(), 3*time.Millisecond)
		defer cancel()
		closed := inBackground(func() error { return a.guard.Close(ctx) })
		time.Sleep(2500 * time.Microsecond)
		call.finish(errDeclined).wantRefusal(idempotency.ReasonOutcomeUnknown)
		wantEqual(t, "Close", <-closed, nil)
		b.inspect("k", idempotency.StateUnknown)
	})
	simulateCase(t, "starts cancelled if its claim outlasts a shutdown", func(t *testing.T, r *rig) {
		a := r.replica()
		a.rush()
		a.link.injectOnce(store.Held, func(ctx context.Context, _ store.Record, send sender) (store.Record, error) {
			time.Sleep(time.Millisecond)
			return send(ctx)
		})
		r.script(func(ctx context.Context, _ *testpb.Response) error { return context.Cause(ctx) })
		res := inBackground(func() result { return a.charge("k") })
		synctest.Wait()
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Microsecond)
		defer cancel()
		wantText(t, a.guard.Close(ctx), "deadline")
		(<-res).wantRefusal(idempotency.ReasonOutcomeUnknown)
	})
	simulateCase(t, "is cancelled by a shutdown", func(t *testing.T, r *rig) {
		a := r.replica()
		a.rush()
		call := a.begin("k")
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		wantText(t, a.guard.Close(ctx), "1 handlers running")
		<-call.ctx.Done()
		wantText(t, context.Cause(call.ctx), "shutting down")
	})
}

func TestCommittedAnswersAreTidiedUpTogether(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		a, b := r.pair(idempotency.WithRerun())
		a.settle = func() {}
		for i, key := range []string{"first", "second", "third"} {
			time.Sleep(time.Millisecond)
			call := a.begin(key)
			r.complete(call, receiptOf("run "+strconv.Itoa(i+1))).commit()
			call.finish(nil).wantFresh(i + 1)
		}
		synctest.Wait()
		wantEqual(t, "Stats", a.guard.Stats(), idempotency.Stats{Saving: 2})
		b.charge("third").wantReplay(3).wantTook(0)
		time.Sleep(5 * time.Millisecond)
		wantEqual(t, "Stats", a.guard.Stats(), idempotency.Stats{})
	})
}

func TestLargeAnswerIsSentWhileItIsSaved(t *testing.T) {
	noise := func(size int) step {
		payload := make([]byte, size)
		_, _ = rand.Read(payload)
		return withPayload(payload)
	}
	simulateCase(t, "but only eight at once", func(t *testing.T, r *rig) {
		a, b := r.pair()
		a.slowSaves()
		const n = 24
		for range n {
			r.script(noise(100 << 10))
		}
		results := many(n, func(i int) result { return a.charge(strconv.Itoa(i)) })
		synctest.Wait()
		wantEqual(t, "saves of answers that have been sent", a.guard.Stats().Saving, 8)
		for i, first := range results() {
			wantEqual(t, "the replay", b.charge(strconv.Itoa(i)).wantReplayed(true).resp.GetReceipt(), first.resp.GetReceipt())
		}
		r.wantRuns(n)
	})
	simulateCase(t, "unless it would have to queue", func(_ *testing.T, r *rig) {
		a := r.replica()
		a.slowSaves()
		r.script(noise(3<<20), noise(3<<20), noise(3<<20), noise(100<<10))
		defer many(3, func(i int) result { return a.charge(strconv.Itoa(i)) })()
		synctest.Wait()
		a.charge("k").wantFresh(4).wantTook(2 * time.Second)
	})
}

const crowdSize = 200

// crowd makes crowdSize calls on a guard that has st itself. Their handlers all
// return at once, after meanwhile, so that their saves travel together.
func (r *rig) crowd(st store.Store, meanwhile func(), opts ...idempotency.Option) *idempotency.Guard {
	g := bareGuard(st, append(opts, idempotency.WithLease(time.Hour))...)
	var entered, returned sync.WaitGroup
	entered.Add(crowdSize)
	proceed := make(chan struct{})
	for i := range crowdSize {
		returned.Go(func() {
			_, err := callDirectly(r.t.Context(), g, strconv.Itoa(i), usualRequest(), func(context.Context, any) (any, error) {
				r.runs.Add(1)
				entered.Done()
				<-proceed
				return receiptOf("run " + strconv.Itoa(i)), nil
			})
			if err != nil {
				r.t.Errorf("call %d: %v", i, err)
			}
		})
	}
	entered.Wait()
	meanwhile()
	close(proceed)
	returned.Wait()
	return g
}

// counting embeds a store as a user's wrapper may.
type counting struct {
	*redisstore.Store
	answers atomic.Int64
}

func (c *counting) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	if next.State == store.Done {
		c.answers.Add(1)
	}
	return c.Store.Put(ctx, id, old, next)
}

func TestCrowdOfSavesOnRedis(t *testing.T) {
	const n = crowdSize
	wantReplays := func(r redisRig, g *idempotency.Guard, from int) {
		wantEqual(r.t, "Close", g.Close(r.t.Context()), nil)
		b := r.replica(slowStore)
		for i := from; i < n; i++ {
			b.charge(strconv.Itoa(i)).wantReplay(i)
		}
		r.wantRuns(n)
	}
	t.Run("is put back after a loss", func(t *testing.T) {
		r := onRedis(t)
		g := r.crowd(r.store, func() {}, slowStore)
		eventually(t, "all are saved", func() bool { return g.Stats() == idempotency.Stats{} })
		r.do("FLUSHALL")
		wantReplays(r, g, 0)
	})
	t.Run("outlasts an outage", func(t *testing.T) {
		r := onRedis(t)
		g := r.crowd(r.store, r.proxy.Cut, slowStore)
		eventually(t, "all are pending", func() bool { return g.Stats() == idempotency.Stats{PendingSaves: n} })
		wantEqual(t, "Heal", r.proxy.Heal(), nil)
		wantReplays(r, g, 0)
	})
	t.Run("leaves other owners' answers, and says so", func(t *testing.T) {
		r := onRedis(t)
		var failed atomic.Int64
		g := r.crowd(r.store, func() {
			for i := range n / 2 {
				r.do("SET", redisKey(strconv.Itoa(i)), "Dother")
			}
		}, slowStore, idempotency.WithObserver(func(_ context.Context, e idempotency.Event) {
			if e.Decision == idempotency.SaveFailed {
				failed.Add(1)
			}
		}))
		wantReplays(r, g, n/2)
		wantEqual(t, "failed saves", failed.Load(), n/2)
		for i := range n / 2 {
			wantEqual(t, "the other answer", string(r.record(strconv.Itoa(i)).Data), "other")
		}
	})
	t.Run("goes through the Put of a wrapper", func(t *testing.T) {
		r := onRedis(t)
		wrapper := &counting{Store: r.store.(*redisstore.Store)}
		wantReplays(r, r.crowd(wrapper, func() {}, slowStore), 0)
		wantEqual(t, "answers that the wrapper saw", wrapper.answers.Load(), n)
	})
}
