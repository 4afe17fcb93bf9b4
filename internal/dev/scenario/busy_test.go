package scenario_test

import (
	"context"
	"crypto/rand"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/redisstore"
)

// rush makes the replica's next call follow closely on another, as on a busy server.
func rush(p *rig.Replica) {
	p.Charge("just before")
	time.Sleep(time.Millisecond)
}

func TestHandlerOnABusyServer(t *testing.T) {
	rig.SimulateCase(t, "keeps its lease", func(_ *testing.T, r *rig.Service) {
		a, b := r.Pair(idempotency.WithRerun())
		rush(a)
		call := a.Begin("k")
		time.Sleep(5 * rig.DefaultLease)
		b.Charge("k").WantRefusal(idempotency.ReasonInProgress)
		call.Finish(nil).WantFresh(2)
		r.WantRuns(2)
	})
	rig.SimulateCase(t, "keeps its lease while its save fails", func(_ *testing.T, r *rig.Service) {
		a, b := r.Pair(idempotency.WithRerun())
		rush(a)
		a.Store.Inject(rig.DropAnswers)
		a.Charge("k").WantFresh(2)
		time.Sleep(5 * rig.DefaultLease)
		b.Charge("k").WantRefusal(idempotency.ReasonInProgress)
		r.WantRuns(2)
	})
	rig.SimulateCase(t, "is not renewed once it has ended", func(t *testing.T, r *rig.Service) {
		a := r.Replica(saveFirst)
		rush(a)
		a.Charge("k").WantFresh(2)
		before := a.Store.Calls.Load()
		time.Sleep(5 * rig.DefaultLease)
		rig.WantEqual(t, "store calls", a.Store.Calls.Load(), before)
	})
	rig.SimulateCase(t, "is cancelled when its lease lapses", func(t *testing.T, r *rig.Service) {
		a := r.Replica(idempotency.WithRerun())
		rush(a)
		call, start := a.Begin("k"), time.Now()
		a.Store.Cut()
		<-call.Ctx.Done()
		rig.WantEqual(t, "the time until then", time.Since(start), rig.DefaultLease)
	})
	rig.SimulateCase(t, "is counted, and given its grace, if its caller leaves at once", func(t *testing.T, r *rig.Service) {
		a := r.Replica(idempotency.WithMaxAbandoned(1))
		rush(a)
		ctx, leave := context.WithCancel(rig.WithKeys(t.Context(), "k"))
		call, start := r.Hold(func() rig.Result { return a.ChargeIn(ctx) }), time.Now()
		leave()
		time.Sleep(10 * time.Millisecond)
		a.Charge("new").WantRefusal(idempotency.ReasonOverloaded)
		<-call.Ctx.Done()
		rig.WantEqual(t, "the time until then", time.Since(start).Round(time.Second), rig.DefaultGrace)
	})
	rig.SimulateCase(t, "counts as cancelled by a shutdown that it has not yet heard of", func(t *testing.T, r *rig.Service) {
		a, b := r.Pair()
		rush(a)
		call := a.Begin("k")
		ctx, cancel := context.WithTimeout(t.Context(), 3*time.Millisecond)
		defer cancel()
		closed := rig.InBackground(func() error { return a.Guard.Close(ctx) })
		time.Sleep(2500 * time.Microsecond)
		call.Finish(rig.ErrDeclined).WantRefusal(idempotency.ReasonOutcomeUnknown)
		rig.WantEqual(t, "Close", <-closed, nil)
		b.Inspect("k", idempotency.StateUnknown)
	})
	rig.SimulateCase(t, "starts cancelled if its claim outlasts a shutdown", func(t *testing.T, r *rig.Service) {
		a := r.Replica()
		rush(a)
		a.Store.InjectOnce(store.Held, func(ctx context.Context, _ store.Record, send rig.Send) (store.Record, error) {
			time.Sleep(time.Millisecond)
			return send(ctx)
		})
		r.Script(func(ctx context.Context, _ *testpb.Response) error { return context.Cause(ctx) })
		res := rig.InBackground(func() rig.Result { return a.Charge("k") })
		synctest.Wait()
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Microsecond)
		defer cancel()
		rig.WantText(t, a.Guard.Close(ctx), "deadline")
		(<-res).WantRefusal(idempotency.ReasonOutcomeUnknown)
	})
	rig.SimulateCase(t, "is cancelled by a shutdown", func(t *testing.T, r *rig.Service) {
		a := r.Replica()
		rush(a)
		call := a.Begin("k")
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		rig.WantText(t, a.Guard.Close(ctx), "1 handlers running")
		<-call.Ctx.Done()
		rig.WantText(t, context.Cause(call.Ctx), "shutting down")
	})
}

func TestLargeAnswerIsSentWhileItIsSaved(t *testing.T) {
	noise := func(size int) rig.Action {
		payload := make([]byte, size)
		_, _ = rand.Read(payload)
		return rig.WithPayload(payload)
	}
	rig.SimulateCase(t, "an error too, but only eight at once", func(t *testing.T, r *rig.Service) {
		a := r.Replica()
		slowSaves(a)
		const n = 24
		for range n {
			r.Script(rig.FailWith(status.Error(codes.NotFound, strings.Repeat(rand.Text(), 8<<10))))
		}
		results := rig.Concurrently(n, func(i int) rig.Result { return a.Charge(strconv.Itoa(i)) })
		synctest.Wait()
		rig.WantEqual(t, "saves of answers that have been sent", a.Guard.Stats().Saving, 8)
		results()
		r.WantRuns(n)
	})
	rig.SimulateCase(t, "but only eight at once", func(t *testing.T, r *rig.Service) {
		a, b := r.Pair()
		slowSaves(a)
		const n = 24
		for range n {
			r.Script(noise(100 << 10))
		}
		results := rig.Concurrently(n, func(i int) rig.Result { return a.Charge(strconv.Itoa(i)) })
		synctest.Wait()
		rig.WantEqual(t, "saves of answers that have been sent", a.Guard.Stats().Saving, 8)
		for i, first := range results() {
			rig.WantEqual(t, "the replay", b.Charge(strconv.Itoa(i)).WantReplayed(true).Resp.GetReceipt(), first.Resp.GetReceipt())
		}
		r.WantRuns(n)
	})
	rig.SimulateCase(t, "unless it would have to queue", func(_ *testing.T, r *rig.Service) {
		a := r.Replica()
		slowSaves(a)
		r.Script(noise(3<<20), noise(3<<20), noise(3<<20), noise(100<<10))
		defer rig.Concurrently(3, func(i int) rig.Result { return a.Charge(strconv.Itoa(i)) })()
		synctest.Wait()
		a.Charge("k").WantFresh(4).WantTook(2 * time.Second)
	})
}

const crowdSize = 200

// crowd makes crowdSize calls on a guard that has st itself. Their handlers all
// return at once, after meanwhile, so that their saves travel together.
func crowd(r *rig.Service, st store.Store, meanwhile func(), opts ...idempotency.Option) *idempotency.Guard {
	g := rig.NewGuard(st, append(opts, idempotency.WithLease(time.Hour))...)
	var entered, returned sync.WaitGroup
	entered.Add(crowdSize)
	proceed := make(chan struct{})
	for i := range crowdSize {
		returned.Go(func() {
			_, err := rig.CallDirectly(r.T.Context(), g, strconv.Itoa(i), rig.UsualRequest(), func(context.Context, any) (any, error) {
				r.Runs.Add(1)
				entered.Done()
				<-proceed
				return rig.ReceiptOf("run " + strconv.Itoa(i)), nil
			})
			if err != nil {
				r.T.Errorf("call %d: %v", i, err)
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
	wantReplays := func(r rig.RedisService, g *idempotency.Guard, from int) {
		rig.WantEqual(r.T, "Close", g.Close(r.T.Context()), nil)
		b := r.Replica(rig.SlowStore)
		for i := from; i < n; i++ {
			b.Charge(strconv.Itoa(i)).WantReplay(i)
		}
		r.WantRuns(n)
	}
	t.Run("is put back after a loss", func(t *testing.T) {
		r := rig.OnRedis(t)
		g := crowd(r.Service, r.Store, func() {}, rig.SlowStore)
		rig.Eventually(t, "all are saved", func() bool { return g.Stats() == idempotency.Stats{} })
		r.Do("FLUSHALL")
		wantReplays(r, g, 0)
	})
	t.Run("outlasts an outage", func(t *testing.T) {
		r := rig.OnRedis(t)
		g := crowd(r.Service, r.Store, r.Proxy.Cut, rig.SlowStore)
		rig.Eventually(t, "all are pending", func() bool { return g.Stats() == idempotency.Stats{PendingSaves: n} })
		rig.WantEqual(t, "Heal", r.Proxy.Heal(), nil)
		wantReplays(r, g, 0)
	})
	t.Run("leaves other owners' answers, and says so", func(t *testing.T) {
		r := rig.OnRedis(t)
		var failed atomic.Int64
		g := crowd(r.Service, r.Store, func() {
			for i := range n / 2 {
				r.Do("SET", rig.RedisKey(strconv.Itoa(i)), "Dother")
			}
		}, rig.SlowStore, idempotency.WithObserver(func(_ context.Context, e idempotency.Event) {
			if e.Decision == idempotency.SaveFailed {
				failed.Add(1)
			}
		}))
		wantReplays(r, g, n/2)
		rig.WantEqual(t, "failed saves", failed.Load(), n/2)
		for i := range n / 2 {
			rig.WantEqual(t, "the other answer", string(r.Record(strconv.Itoa(i)).Data), "other")
		}
	})
	t.Run("goes through the Put of a wrapper", func(t *testing.T) {
		r := rig.OnRedis(t)
		wrapper := &counting{Store: r.Store.(*redisstore.Store)}
		wantReplays(r, crowd(r.Service, wrapper, func() {}, rig.SlowStore), 0)
		rig.WantEqual(t, "answers that the wrapper saw", wrapper.answers.Load(), n)
	})
}
