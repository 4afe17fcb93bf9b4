package scenario_test

import (
	"context"
	"encoding/hex"
	"errors"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
)

// slowSaves makes each answer take a second to reach the store, and calls return
// without waiting for that.
func slowSaves(p *rig.Replica) {
	p.AfterCall = func() {}
	p.Store.Inject(func(ctx context.Context, next store.Record, send rig.Send) (store.Record, error) {
		if next.State == store.Done {
			time.Sleep(time.Second)
		}
		return send(ctx)
	})
}

func TestAnswerIsSentWhileItIsSaved(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a, b := r.Pair()
		slowSaves(a)
		a.Charge("k").WantFresh(1).WantTook(0)
		rig.WantEqual(t, "Stats", a.Guard.Stats(), idempotency.Stats{Saving: 1})
		rig.WantEqual(t, "the TTL", a.Inspect("k", idempotency.StateDone).ExpiresIn, rig.DefaultTTL)
		a.Charge("k").WantReplay(1).WantTook(0)
		a.Call(rig.ChargeMethod, &testpb.Request{}, "k").WantRefusal(idempotency.ReasonKeyReused)
		b.Charge("k").WantReplay(1)

		a.Charge("j").WantFresh(2).WantTook(0)
		rig.WantEqual(t, "Close", a.Guard.Close(t.Context()), nil)
		b.Inspect("j", idempotency.StateDone)
	})
	rig.SimulateCase(t, "under WithRerun, once it is committed", func(_ *testing.T, r *rig.Service) {
		a := r.Replica(idempotency.WithRerun())
		slowSaves(a)
		call := a.Begin("k")
		r.Complete(call, rig.ReceiptOf("run 1")).Commit()
		call.Finish(nil).WantFresh(1).WantTook(0)
	})
	rig.SimulateCase(t, "and a crash then leaves the key unknown", func(_ *testing.T, r *rig.Service) {
		a, b := r.Pair()
		call := a.Begin("k")
		a.Store.Cut()
		call.Finish(nil).WantFresh(1)
		time.Sleep(2 * rig.DefaultLease)
		b.Charge("k").WantRefusal(idempotency.ReasonOutcomeUnknown)
		r.WantRuns(1)
	})
}

type replicated struct{ store.Store }

func (s replicated) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	rec, err := s.Store.Put(ctx, id, old, next)
	rec.Replicated = true
	return rec, err
}

func TestAnswerIsSavedBeforeItIsSent(t *testing.T) {
	for name, start := range map[string]func(*rig.Service) *rig.Replica{
		"on request":                func(r *rig.Service) *rig.Replica { return r.Replica(saveFirst) },
		"under WithRerun":           func(r *rig.Service) *rig.Replica { return r.Replica(idempotency.WithRerun()) },
		"under WithReconcile":       func(r *rig.Service) *rig.Replica { return r.Replica(rig.ReconcileTo(rig.FoundRun(1))) },
		"if duplicates do not wait": func(r *rig.Service) *rig.Replica { return r.Replica(idempotency.WithWait(0)) },
		"with replicas":             func(r *rig.Service) *rig.Replica { r.Store = replicated{r.Store}; return r.Replica() },
		"if it is very large":       func(r *rig.Service) *rig.Replica { r.Script(rig.WithPayload(make([]byte, 1<<20))); return r.Replica() },
	} {
		rig.SimulateCase(t, name, func(_ *testing.T, r *rig.Service) {
			a := start(r)
			slowSaves(a)
			a.Charge("k").WantFresh(1).WantTook(time.Second)
		})
	}
	rig.SimulateCase(t, "if the lease is in doubt", func(t *testing.T, r *rig.Service) {
		a := r.Replica()
		a.AfterCall = func() {}
		call := a.Crash("k")
		slowSaves(a)
		start := time.Now()
		call.Finish(nil).WantFresh(1)
		rig.WantEqual(t, "waited", time.Since(start) >= time.Second, true)
	})
	rig.SimulateCase(t, "if too many saves are under way", func(_ *testing.T, r *rig.Service) {
		a := r.Replica()
		slowSaves(a)
		for i := range 1024 {
			a.Charge(strconv.Itoa(i)).WantTook(0)
		}
		a.Charge("k").WantTook(time.Second)
	})
}

var saveFirst = idempotency.WithSaveBeforeReply()

func TestFailedSave(t *testing.T) {
	for name, f := range map[string]rig.Fault{"lost request": rig.DropRequest, "lost reply": rig.DropReply, "no answer": rig.NeverAnswer} {
		rig.SimulateCase(t, name, func(_ *testing.T, r *rig.Service) {
			a, b := r.Pair()
			a.Store.InjectOnce(store.Done, f)
			a.Charge("k").WantFresh(1)
			b.Charge("k").WantReplay(1)
			r.WantRuns(1)
		})
	}
	rig.SimulateCase(t, "keeps the claim alive until it succeeds", func(_ *testing.T, r *rig.Service) {
		a, b := r.Pair(idempotency.WithRerun())
		a.Store.Inject(rig.DropAnswers)
		a.Charge("k").WantFresh(1)
		time.Sleep(10 * rig.DefaultLease)
		b.Charge("k").WantRefusal(idempotency.ReasonInProgress)

		a.Store.Restore()
		b.Charge("k").WantReplay(1)
		a.AwaitSaves()
		a.WantDecisions(idempotency.SaveFailed, idempotency.Executed, idempotency.SavedLate)
		r.WantRuns(1)
	})
	rig.SimulateCase(t, "of a release is retried too", func(_ *testing.T, r *rig.Service) {
		a, b := r.Pair()
		a.Store.InjectOnce(store.Released, rig.DropRequest)
		a.Begin("k").Finish(rig.ErrNotTried).WantCode(codes.Unavailable)
		b.Charge("k").WantFresh(2)
	})
	rig.SimulateCase(t, "is given up once the claim has expired", func(_ *testing.T, r *rig.Service) {
		a := r.Replica(idempotency.WithTTL(time.Minute))
		a.Crash("k").Finish(nil).WantFresh(1)
		time.Sleep(time.Hour)
		a.WantDecisions(idempotency.SaveFailed, idempotency.Executed, idempotency.SaveFailed)
	})
	rig.SimulateCase(t, "never replaces a later owner's answer", func(_ *testing.T, r *rig.Service) {
		a, b := r.Pair(idempotency.WithRerun())
		a.Crash("k").Finish(nil).WantFresh(1)
		b.Charge("k").WantFresh(2)

		a.Store.Restore()
		a.AwaitSaves()
		a.WantDecisions(idempotency.SaveFailed, idempotency.Executed, idempotency.SaveFailed)
		a.Charge("k").WantReplay(2)
	})
}

func TestRenewalThatMeetsItsOwnAnswerIsNoDisplacement(t *testing.T) {
	rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
		a := r.Replica(idempotency.WithLease(time.Second))
		a.Store.InjectOnce(store.Done, func(ctx context.Context, next store.Record, send rig.Send) (store.Record, error) {
			rig.Must(send(ctx))
			return rig.NeverAnswer(ctx, next, send)
		})
		a.Charge("k").WantFresh(1)
		a.Charge("k").WantReplay(1)
	})
}

func TestLateRenewalDoesNotUndoTheEnding(t *testing.T) {
	for want, err := range map[idempotency.State]error{
		idempotency.StateAbsent: rig.ErrNotTried, idempotency.StateUnknown: rig.ErrInDoubt, idempotency.StateDone: nil,
	} {
		rig.SimulateCase(t, string(want), func(_ *testing.T, r *rig.Service) {
			a := r.Replica()
			first := a.Begin("k")
			sent, deliver := make(chan struct{}), make(chan struct{})
			a.Store.InjectOnce(store.Held, func(ctx context.Context, _ store.Record, send rig.Send) (store.Record, error) {
				close(sent)
				<-deliver
				return send(ctx)
			})
			<-sent
			first.Finish(err)
			close(deliver)
			synctest.Wait()
			a.Inspect("k", want)
			r.WantRuns(1)
		})
	}
}

func TestOwnerThatCannotRenew(t *testing.T) {
	rig.SimulateCase(t, "goes on, and comes back", func(t *testing.T, r *rig.Service) {
		a, b := r.Pair()
		first := a.Crash("k")
		time.Sleep(10 * rig.DefaultLease)
		b.Inspect("k", idempotency.StateUnknown)
		rig.WantEqual(t, "the handler's context", first.Ctx.Err(), nil)

		a.Store.Restore()
		time.Sleep(rig.DefaultLease / 3)
		b.Inspect("k", idempotency.StateRunning)
		first.Finish(nil).WantFresh(1)
		b.Charge("k").WantReplay(1)
	})
	for name, opt := range takeovers {
		rig.SimulateCase(t, "is cancelled after one lease under "+name, func(t *testing.T, r *rig.Service) {
			a := r.Replica(opt)
			first, start := a.Begin("k"), time.Now()
			a.Store.Inject(rig.NeverAnswer)
			<-first.Ctx.Done()
			rig.WantEqual(t, "the time until then", time.Since(start), rig.DefaultLease)
			first.Finish(rig.ErrDeclined).WantRefusal(idempotency.ReasonOutcomeUnknown)
			r.WantRuns(1)
		})
		rig.SimulateCase(t, "for less than a lease is not cancelled under "+name, func(t *testing.T, r *rig.Service) {
			a := r.Replica(opt)
			first := a.Begin("k")
			a.Store.Cut()
			time.Sleep(rig.DefaultLease * 8 / 10)
			a.Store.Restore()
			time.Sleep(3 * rig.DefaultLease)
			rig.WantEqual(t, "the handler's context", first.Ctx.Err(), nil)
			first.Finish(nil).WantFresh(1)
		})
	}
}

func TestOwnerThatFindsAnotherInItsPlaceIsCancelled(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		first, start := r.Replica(idempotency.WithRerun()).Begin("k"), time.Now()
		// As after a failover that lost the claim.
		rec := r.Record("k")
		other := rec
		other.Version.Owner[0]++
		rig.Must(r.Store.Put(t.Context(), rig.IDOf(rig.ChargeMethod, "k"), rec.Version, other))

		<-first.Ctx.Done()
		rig.WantEqual(t, "the time until then", time.Since(start), rig.DefaultLease/3)
		first.Finish(rig.ErrDeclined).WantRefusal(idempotency.ReasonOutcomeUnknown)
		rig.WantEqual(t, "the record's version", r.Record("k").Version, other.Version)
	})
}

func TestDisplacedOwnersCallerIsADuplicate(t *testing.T) {
	displace := func(r *rig.Service) (a *rig.Replica, first, second rig.HeldCall) {
		a, b := r.Pair(idempotency.WithRerun())
		first = a.Crash("k")
		second = b.Begin("k")
		a.Store.Restore()
		return a, first, second
	}
	for name, err := range map[string]error{"success": nil, "failure": rig.ErrDeclined, "release": rig.ErrNotTried} {
		rig.SimulateCase(t, "whose "+name+" yields to the other's answer", func(_ *testing.T, r *rig.Service) {
			a, first, second := displace(r)
			second.Finish(nil).WantFresh(2)
			first.Finish(err).WantReplay(2)
			a.Charge("k").WantReplay(2)
			r.WantRuns(2)
		})
	}
	rig.SimulateCase(t, "that is told the other still runs", func(_ *testing.T, r *rig.Service) {
		_, first, second := displace(r)
		first.Finish(nil).WantRefusal(idempotency.ReasonInProgress)
		second.Finish(nil).WantFresh(2)
	})
	rig.SimulateCase(t, "that cannot free the other's claim", func(_ *testing.T, r *rig.Service) {
		a, first, _ := displace(r)
		first.Finish(rig.ErrNotTried).WantCode(codes.Unavailable)
		a.Inspect("k", idempotency.StateRunning)
	})
	rig.SimulateCase(t, "that never runs the handler again", func(_ *testing.T, r *rig.Service) {
		_, first, second := displace(r)
		second.Finish(rig.ErrInDoubt)
		first.Finish(nil).WantRefusal(idempotency.ReasonOutcomeUnknown)
		r.WantRuns(2)
	})
	rig.SimulateCase(t, "until the key is given back", func(_ *testing.T, r *rig.Service) {
		a, first, second := displace(r)
		second.Finish(rig.ErrNotTried)
		first.Finish(nil).WantFresh(1)
		a.Charge("k").WantReplay(1)
	})
	rig.SimulateCase(t, "that waits for the key to be given back", func(_ *testing.T, r *rig.Service) {
		a := r.Replica(idempotency.WithRerun(), rig.WaitLong)
		first, second := a.Crash("k"), r.Replica(idempotency.WithRerun()).Begin("k")
		a.Store.Restore()
		first.Next <- rig.FailWith(nil)
		a.AwaitWaiters(1)
		second.Finish(rig.ErrNotTried)
		(<-first.Result).WantFresh(1)
		a.Charge("k").WantReplay(1)
	})
}

func TestClose(t *testing.T) {
	rig.SimulateCase(t, "waits for handlers and saves, and refuses new keys", func(t *testing.T, r *rig.Service) {
		a, b := r.Pair()
		first := a.Begin("k")
		closed := rig.InBackground(func() error { return a.Guard.Close(t.Context()) })
		synctest.Wait()
		rig.WantEqual(t, "Stats", a.Guard.Stats(), idempotency.Stats{Running: 1})
		a.Charge("new").WantRefusal(idempotency.ReasonStoreUnavailable)
		a.Charge().WantFresh(2)

		a.Store.Cut()
		first.Finish(nil).WantFresh(1)
		time.Sleep(time.Second)
		rig.WantEqual(t, "returns from Close", len(closed), 0)

		a.Store.Restore()
		rig.WantEqual(t, "Close", <-closed, nil)
		b.Charge("k").WantReplay(1)
		b.Charge("new").WantFresh(3)
	})
	rig.SimulateCase(t, "gives up with its context", func(t *testing.T, r *rig.Service) {
		a, b := r.Pair()
		stuck := a.Begin("stuck")
		a.Crash("k").Finish(nil).WantFresh(2)

		err := a.Guard.Close(rig.WithTimeout(t, time.Second))
		rig.WantEqual(t, "is the context's error", errors.Is(err, context.DeadlineExceeded), true)
		rig.WantText(t, err, "1 handlers running", "1 writes pending")
		a.AwaitSaves()
		b.Charge("k").WantRefusal(idempotency.ReasonOutcomeUnknown)

		a.Store.Restore()
		stuck.Finish(nil).WantFresh(1)
		b.Charge("stuck").WantReplay(1)
	})
	rig.SimulateCase(t, "of an idle guard needs no time", func(t *testing.T, r *rig.Service) {
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		rig.WantEqual(t, "Close", r.Replica().Guard.Close(ctx), nil)
	})
}

func TestErrorThatMeetsAnOpenSingleTransactionIsInProgress(t *testing.T) {
	rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
		a := r.Replica(idempotency.WithSingleTransaction())
		call := a.Begin("k")
		a.Store.Inject(rig.AnswerBusy)
		call.Finish(rig.ErrDeclined).WantRefusal(idempotency.ReasonInProgress)
	})
}

func TestConcurrentStepsAllWaitForTheEarlierSave(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a := r.Replica()
		r.Script(func(ctx context.Context, _ *testpb.Response) error {
			var id store.ID
			_, err := idempotency.Step(ctx, "first", func(ctx context.Context) (int, error) {
				call, _ := idempotency.FromContext(ctx)
				id = store.ID(rig.Must(hex.DecodeString(call.ID)))
				a.Store.InjectOnce(store.Done, func(ctx context.Context, _ store.Record, send rig.Send) (store.Record, error) {
					time.Sleep(time.Second)
					return send(ctx)
				})
				return 1, nil
			})
			synctest.Wait()
			var seen rig.List[store.State]
			var steps sync.WaitGroup
			for _, name := range []string{"a", "b", "c"} {
				steps.Go(func() {
					rig.Must(idempotency.Step(ctx, name, func(ctx context.Context) (int, error) {
						seen.Add(rig.Must(r.Store.Get(ctx, id)).State)
						return 2, nil
					}))
				})
			}
			steps.Wait()
			if want := []store.State{store.Done, store.Done, store.Done}; !slices.Equal(seen.All(), want) {
				t.Errorf("the later steps found the first in the states %v, want %v", seen.All(), want)
			}
			return err
		})
		a.Charge("k").WantFresh(1)
	})
}
