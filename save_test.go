package idempotency_test

import (
	"context"
	"errors"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
)

// slowSaves makes each answer take a second to reach the store, and calls return
// without waiting for that.
func (p *replica) slowSaves() {
	p.settle = func() {}
	p.link.inject(func(ctx context.Context, next store.Record, send sender) (store.Record, error) {
		if next.State == store.Done {
			time.Sleep(time.Second)
		}
		return send(ctx)
	})
}

func TestAnswerIsSentWhileItIsSaved(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		a, b := r.pair()
		a.slowSaves()
		a.charge("k").wantFresh(1).wantTook(0)
		wantEqual(t, "Stats", a.guard.Stats(), idempotency.Stats{Saving: 1})
		wantEqual(t, "the TTL", a.inspect("k", idempotency.StateDone).ExpiresIn, defaultTTL)
		a.charge("k").wantReplay(1).wantTook(0)
		a.call(chargeMethod, &testpb.Request{}, "k").wantRefusal(idempotency.ReasonKeyReused)
		b.charge("k").wantReplay(1)

		a.charge("j").wantFresh(2).wantTook(0)
		wantEqual(t, "Close", a.guard.Close(t.Context()), nil)
		b.inspect("j", idempotency.StateDone)
	})
	simulateCase(t, "with others, when answers come fast", func(t *testing.T, r *rig) {
		a, b := r.pair()
		a.settle = func() {}
		for i, key := range []string{"first", "second", "third"} {
			time.Sleep(100 * time.Microsecond)
			a.charge(key).wantFresh(i + 1).wantTook(0)
		}
		synctest.Wait()
		wantEqual(t, "Stats", a.guard.Stats(), idempotency.Stats{Saving: 2})
		time.Sleep(400 * time.Microsecond)
		synctest.Wait()
		b.inspect("second", idempotency.StateDone)
		b.inspect("third", idempotency.StateDone)
	})
	simulateCase(t, "under WithRerun, once it is committed", func(_ *testing.T, r *rig) {
		a := r.replica(idempotency.WithRerun())
		a.slowSaves()
		call := a.begin("k")
		r.complete(call, receiptOf("run 1")).commit()
		call.finish(nil).wantFresh(1).wantTook(0)
	})
	simulateCase(t, "and a crash then leaves the key unknown", func(_ *testing.T, r *rig) {
		a, b := r.pair()
		call := a.begin("k")
		a.link.cut()
		call.finish(nil).wantFresh(1)
		time.Sleep(2 * defaultLease)
		b.charge("k").wantRefusal(idempotency.ReasonOutcomeUnknown)
		r.wantRuns(1)
	})
}

type replicated struct{ store.Store }

func (s replicated) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	rec, err := s.Store.Put(ctx, id, old, next)
	rec.Replicated = true
	return rec, err
}

func TestAnswerIsSavedBeforeItIsSent(t *testing.T) {
	for name, start := range map[string]func(*rig) *replica{
		"on request":                func(r *rig) *replica { return r.replica(saveFirst) },
		"under WithRerun":           func(r *rig) *replica { return r.replica(idempotency.WithRerun()) },
		"under WithReconcile":       func(r *rig) *replica { return r.replica(reconcileTo(foundRun(1))) },
		"if duplicates do not wait": func(r *rig) *replica { return r.replica(idempotency.WithWait(0)) },
		"with replicas":             func(r *rig) *replica { r.store = replicated{r.store}; return r.replica() },
		"if it is very large":       func(r *rig) *replica { r.script(withPayload(make([]byte, 1<<20))); return r.replica() },
	} {
		simulateCase(t, name, func(_ *testing.T, r *rig) {
			a := start(r)
			a.slowSaves()
			a.charge("k").wantFresh(1).wantTook(time.Second)
		})
	}
	simulateCase(t, "if the lease is in doubt", func(t *testing.T, r *rig) {
		a := r.replica()
		a.settle = func() {}
		call := a.crash("k")
		a.slowSaves()
		start := time.Now()
		call.finish(nil).wantFresh(1)
		wantEqual(t, "waited", time.Since(start) >= time.Second, true)
	})
	simulateCase(t, "if too many saves are under way", func(_ *testing.T, r *rig) {
		a := r.replica()
		a.slowSaves()
		for i := range 1024 {
			a.charge(strconv.Itoa(i)).wantTook(0)
		}
		a.charge("k").wantTook(time.Second)
	})
}

var saveFirst = idempotency.WithSaveBeforeReply()

func TestFailedSave(t *testing.T) {
	for name, f := range map[string]fault{"lost request": dropRequest, "lost reply": dropReply, "no answer": neverAnswer} {
		simulateCase(t, name, func(_ *testing.T, r *rig) {
			a, b := r.pair()
			a.link.injectOnce(store.Done, f)
			a.charge("k").wantFresh(1)
			b.charge("k").wantReplay(1)
			r.wantRuns(1)
		})
	}
	simulateCase(t, "keeps the claim alive until it succeeds", func(_ *testing.T, r *rig) {
		a, b := r.pair(idempotency.WithRerun())
		a.link.inject(dropAnswers)
		a.charge("k").wantFresh(1)
		time.Sleep(10 * defaultLease)
		b.charge("k").wantRefusal(idempotency.ReasonInProgress)

		a.link.heal()
		b.charge("k").wantReplay(1)
		a.awaitSaves()
		a.wantDecisions(idempotency.SaveFailed, idempotency.Executed, idempotency.SavedLate)
		r.wantRuns(1)
	})
	simulateCase(t, "of a release is retried too", func(_ *testing.T, r *rig) {
		a, b := r.pair()
		a.link.injectOnce(store.Released, dropRequest)
		a.begin("k").finish(errNotTried).wantCode(codes.Unavailable)
		b.charge("k").wantFresh(2)
	})
	simulateCase(t, "is given up once the claim has expired", func(_ *testing.T, r *rig) {
		a := r.replica(idempotency.WithTTL(time.Minute))
		a.crash("k").finish(nil).wantFresh(1)
		time.Sleep(time.Hour)
		a.wantDecisions(idempotency.SaveFailed, idempotency.Executed, idempotency.SaveFailed)
	})
	simulateCase(t, "never replaces a later owner's answer", func(_ *testing.T, r *rig) {
		a, b := r.pair(idempotency.WithRerun())
		a.crash("k").finish(nil).wantFresh(1)
		b.charge("k").wantFresh(2)

		a.link.heal()
		a.awaitSaves()
		a.wantDecisions(idempotency.SaveFailed, idempotency.Executed, idempotency.SaveFailed)
		a.charge("k").wantReplay(2)
	})
}

func TestRenewalThatMeetsItsOwnAnswerIsNoDisplacement(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		a := r.replica(idempotency.WithLease(time.Second))
		a.link.injectOnce(store.Done, func(ctx context.Context, next store.Record, send sender) (store.Record, error) {
			must(send(ctx))
			return neverAnswer(ctx, next, send)
		})
		a.charge("k").wantFresh(1)
		a.charge("k").wantReplay(1)
	})
}

func TestLateRenewalDoesNotUndoTheEnding(t *testing.T) {
	for want, err := range map[idempotency.State]error{
		idempotency.StateAbsent: errNotTried, idempotency.StateUnknown: errInDoubt, idempotency.StateDone: nil,
	} {
		simulateCase(t, string(want), func(_ *testing.T, r *rig) {
			a := r.replica()
			first := a.begin("k")
			sent, deliver := make(chan struct{}), make(chan struct{})
			a.link.injectOnce(store.Held, func(ctx context.Context, _ store.Record, send sender) (store.Record, error) {
				close(sent)
				<-deliver
				return send(ctx)
			})
			<-sent
			first.finish(err)
			close(deliver)
			synctest.Wait()
			a.inspect("k", want)
			r.wantRuns(1)
		})
	}
}

func TestOwnerThatCannotRenew(t *testing.T) {
	simulateCase(t, "goes on, and comes back", func(t *testing.T, r *rig) {
		a, b := r.pair()
		first := a.crash("k")
		time.Sleep(10 * defaultLease)
		b.inspect("k", idempotency.StateUnknown)
		wantEqual(t, "the handler's context", first.ctx.Err(), nil)

		a.link.heal()
		time.Sleep(defaultLease / 3)
		b.inspect("k", idempotency.StateRunning)
		first.finish(nil).wantFresh(1)
		b.charge("k").wantReplay(1)
	})
	for name, opt := range takeovers {
		simulateCase(t, "is cancelled after one lease under "+name, func(t *testing.T, r *rig) {
			a := r.replica(opt)
			first, start := a.begin("k"), time.Now()
			a.link.inject(neverAnswer)
			<-first.ctx.Done()
			wantEqual(t, "the time until then", time.Since(start), defaultLease)
			first.finish(errDeclined).wantRefusal(idempotency.ReasonOutcomeUnknown)
			r.wantRuns(1)
		})
		simulateCase(t, "for less than a lease is not cancelled under "+name, func(t *testing.T, r *rig) {
			a := r.replica(opt)
			first := a.begin("k")
			a.link.cut()
			time.Sleep(defaultLease * 8 / 10)
			a.link.heal()
			time.Sleep(3 * defaultLease)
			wantEqual(t, "the handler's context", first.ctx.Err(), nil)
			first.finish(nil).wantFresh(1)
		})
	}
}

func TestOwnerThatFindsAnotherInItsPlaceIsCancelled(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		first, start := r.replica(idempotency.WithRerun()).begin("k"), time.Now()
		// As after a failover that lost the claim.
		rec := r.record("k")
		other := rec
		other.Version.Owner[0]++
		must(r.store.Put(t.Context(), idOf(chargeMethod, "k"), rec.Version, other))

		<-first.ctx.Done()
		wantEqual(t, "the time until then", time.Since(start), defaultLease/3)
		first.finish(errDeclined).wantRefusal(idempotency.ReasonOutcomeUnknown)
		wantEqual(t, "the record's version", r.record("k").Version, other.Version)
	})
}

func TestDisplacedOwnersCallerIsADuplicate(t *testing.T) {
	displace := func(r *rig) (a *replica, first, second running) {
		a, b := r.pair(idempotency.WithRerun())
		first = a.crash("k")
		second = b.begin("k")
		a.link.heal()
		return a, first, second
	}
	for name, err := range map[string]error{"success": nil, "failure": errDeclined, "release": errNotTried} {
		simulateCase(t, "whose "+name+" yields to the other's answer", func(_ *testing.T, r *rig) {
			a, first, second := displace(r)
			second.finish(nil).wantFresh(2)
			first.finish(err).wantReplay(2)
			a.charge("k").wantReplay(2)
			r.wantRuns(2)
		})
	}
	simulateCase(t, "that is told the other still runs", func(_ *testing.T, r *rig) {
		_, first, second := displace(r)
		first.finish(nil).wantRefusal(idempotency.ReasonInProgress)
		second.finish(nil).wantFresh(2)
	})
	simulateCase(t, "that cannot free the other's claim", func(_ *testing.T, r *rig) {
		a, first, _ := displace(r)
		first.finish(errNotTried).wantCode(codes.Unavailable)
		a.inspect("k", idempotency.StateRunning)
	})
	simulateCase(t, "that never runs the handler again", func(_ *testing.T, r *rig) {
		_, first, second := displace(r)
		second.finish(errInDoubt)
		first.finish(nil).wantRefusal(idempotency.ReasonOutcomeUnknown)
		r.wantRuns(2)
	})
	simulateCase(t, "until the key is given back", func(_ *testing.T, r *rig) {
		a, first, second := displace(r)
		second.finish(errNotTried)
		first.finish(nil).wantFresh(1)
		a.charge("k").wantReplay(1)
	})
	simulateCase(t, "that waits for the key to be given back", func(_ *testing.T, r *rig) {
		a := r.replica(idempotency.WithRerun(), waitLong)
		first, second := a.crash("k"), r.replica(idempotency.WithRerun()).begin("k")
		a.link.heal()
		first.next <- failWith(nil)
		a.awaitWaiters(1)
		second.finish(errNotTried)
		(<-first.result).wantFresh(1)
		a.charge("k").wantReplay(1)
	})
}

func TestClose(t *testing.T) {
	simulateCase(t, "waits for handlers and saves, and refuses new keys", func(t *testing.T, r *rig) {
		a, b := r.pair()
		first := a.begin("k")
		closed := inBackground(func() error { return a.guard.Close(t.Context()) })
		synctest.Wait()
		wantEqual(t, "Stats", a.guard.Stats(), idempotency.Stats{Running: 1})
		a.charge("new").wantRefusal(idempotency.ReasonStoreUnavailable)
		a.charge().wantFresh(2)

		a.link.cut()
		first.finish(nil).wantFresh(1)
		time.Sleep(time.Second)
		wantEqual(t, "returns from Close", len(closed), 0)

		a.link.heal()
		wantEqual(t, "Close", <-closed, nil)
		b.charge("k").wantReplay(1)
		b.charge("new").wantFresh(3)
	})
	simulateCase(t, "gives up with its context", func(t *testing.T, r *rig) {
		a, b := r.pair()
		stuck := a.begin("stuck")
		a.crash("k").finish(nil).wantFresh(2)

		err := a.guard.Close(within(t, time.Second))
		wantEqual(t, "is the context's error", errors.Is(err, context.DeadlineExceeded), true)
		wantText(t, err, "1 handlers running", "1 writes pending")
		a.awaitSaves()
		b.charge("k").wantRefusal(idempotency.ReasonOutcomeUnknown)

		a.link.heal()
		stuck.finish(nil).wantFresh(1)
		b.charge("stuck").wantReplay(1)
	})
	simulateCase(t, "of an idle guard needs no time", func(t *testing.T, r *rig) {
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		wantEqual(t, "Close", r.replica().guard.Close(ctx), nil)
	})
}

func TestErrorThatMeetsAnOpenSingleTransactionIsInProgress(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		a := r.replica(idempotency.WithSingleTransaction())
		call := a.begin("k")
		a.link.inject(locked)
		call.finish(errDeclined).wantRefusal(idempotency.ReasonInProgress)
	})
}
