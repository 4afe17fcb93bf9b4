package scenario_test

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
)

func TestTTLCountsFromCompletion(t *testing.T) {
	rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
		a, b := r.Pair()
		first := a.Begin("k")
		time.Sleep(time.Hour)
		first.Finish(nil).WantFresh(1)

		time.Sleep(rig.DefaultTTL - time.Second)
		b.Charge("k").WantReplay(1)
		time.Sleep(2 * time.Second)
		b.Charge("k").WantFresh(2)
	})
}

func TestOwnerRenewsLeaseAndTTL(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a, b := r.Pair(idempotency.WithTTL(time.Minute), idempotency.WithRerun(), idempotency.WithWait(0))
		first := a.Begin("k")
		for range 100 {
			time.Sleep(7 * time.Second)
			b.Charge("k").WantRefusal(idempotency.ReasonInProgress)
		}
		rig.WantEqual(t, "the handler's context", first.Ctx.Err(), nil)
		first.Finish(nil).WantFresh(1)
		r.WantRuns(1)
	})
}

func TestCrashedClaimLastsForLeaseAndUnknownTTL(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a, b := r.Pair(idempotency.WithTTL(time.Second), idempotency.WithUnknownTTL(time.Minute))
		start := time.Now()
		a.Crash("k")
		rig.WantEqual(t, "the lease", time.Since(start).Truncate(time.Second), rig.DefaultLease)

		time.Sleep(time.Minute - time.Second)
		b.Charge("k").WantRefusal(idempotency.ReasonOutcomeUnknown)
		time.Sleep(2 * time.Second)
		b.Charge("k").WantFresh(2)
	})
}

func TestReusedKeyIsRefusedInAnyStateAndWritesNothing(t *testing.T) {
	for name, reach := range map[string]func(*rig.Replica){
		"running":   func(p *rig.Replica) { p.Begin("k") },
		"unknown":   func(p *rig.Replica) { p.LeaveUnknown("k") },
		"succeeded": func(p *rig.Replica) { p.Charge("k") },
		"failed":    func(p *rig.Replica) { p.Begin("k").Finish(rig.ErrDeclined) },
	} {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			a, b := r.Pair(idempotency.WithRerun())
			reach(a)
			before := r.Record("k")
			for _, p := range []*rig.Replica{a, b} {
				p.Call(rig.ChargeMethod, &testpb.Request{Amount: 1}, "k").WantRefusal(idempotency.ReasonKeyReused).WantTook(0)
			}
			rig.WantEqual(t, "the record", r.Record("k"), before)
			r.WantRuns(1)
		})
	}
}

func TestWaiting(t *testing.T) {
	// A duplicate follows the owner in memory on its replica, and polls elsewhere.
	for i, where := range []string{"on the owner's replica", "on another replica"} {
		start := func(r *rig.Service, opts ...idempotency.Option) (rig.HeldCall, *rig.Replica) {
			a, b := r.Pair(opts...)
			return a.Begin("k"), []*rig.Replica{a, b}[i]
		}
		rig.SimulateCase(t, "ends after the wait "+where, func(t *testing.T, r *rig.Service) {
			_, p := start(r)
			res := p.Charge("k").WantRefusal(idempotency.ReasonInProgress).WantTook(rig.DefaultWait)
			info := status.Convert(res.Err).Details()[1].(*errdetails.RetryInfo)
			rig.WantEqual(t, "RetryInfo", info.GetRetryDelay().AsDuration(), 500*time.Millisecond)
			r.WantRuns(1)
		})
		rig.SimulateCase(t, "ends just before the deadline "+where, func(_ *testing.T, r *rig.Service) {
			_, p := start(r)
			p.ChargeWithin(time.Second, "k").WantRefusal(idempotency.ReasonInProgress).WantTook(900 * time.Millisecond)
			r.WantRuns(1)
		})
		rig.SimulateCase(t, "is skipped with WithWait(0) "+where, func(_ *testing.T, r *rig.Service) {
			_, p := start(r, idempotency.WithWait(0))
			p.Charge("k").WantRefusal(idempotency.ReasonInProgress).WantTook(0)
			r.WantRuns(1)
		})
		rig.SimulateCase(t, "ends when the caller leaves "+where, func(t *testing.T, r *rig.Service) {
			_, p := start(r, idempotency.WithWait(time.Hour))
			ctx, cancel := context.WithCancel(rig.WithKeys(t.Context(), "k"))
			leaver := rig.InBackground(func() rig.Result { return p.ChargeIn(ctx) })
			p.AwaitWaiters(1)
			cancel()
			(<-leaver).WantCode(codes.Canceled)
			p.AwaitWaiters(0)
			r.WantRuns(1)
		})
		rig.SimulateCase(t, "lets one waiter claim a released key "+where, func(_ *testing.T, r *rig.Service) {
			first, p := start(r)
			results := rig.Concurrently(10, func(int) rig.Result { return p.Charge("k") })
			p.AwaitWaiters(10)
			first.Finish(rig.ErrNotTried).WantCode(codes.Unavailable)
			for _, res := range results() {
				res.WantAnswer(2)
			}
			r.WantRuns(2)
		})
		rig.SimulateCase(t, "learns of an unknown outcome "+where, func(_ *testing.T, r *rig.Service) {
			first, p := start(r)
			results := rig.Concurrently(10, func(int) rig.Result { return p.Charge("k") })
			p.AwaitWaiters(10)
			first.Finish(rig.ErrInDoubt)
			for _, res := range results() {
				res.WantRefusal(idempotency.ReasonOutcomeUnknown)
			}
			r.WantRuns(1)
		})
	}
}

func TestImpatientDuplicateDoesNotSpoilItForOthers(t *testing.T) {
	rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
		a := r.Replica()
		a.Store.InjectOnce(store.Held, rig.NeverAnswer)
		impatient := rig.InBackground(func() rig.Result { return a.ChargeWithin(time.Second, "k") })
		synctest.Wait()

		a.Charge("k").WantFresh(1).WantTook(time.Second)
		<-impatient
		r.WantRuns(1)
	})
}

func TestStoreErrorIsNeverReadAsAbsent(t *testing.T) {
	rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
		a, b := r.Pair()
		a.Begin("k")
		waiters := rig.Concurrently(5, func(int) rig.Result { return b.Charge("k") })
		b.AwaitWaiters(5)
		b.Store.Cut()
		for _, res := range waiters() {
			res.WantRefusal(idempotency.ReasonStoreUnavailable)
		}
		r.WantRuns(1)
	})
}

func TestStoreTimeout(t *testing.T) {
	for want, opts := range map[time.Duration]rig.Options{
		rig.DefaultStoreTimeout: nil,
		time.Second:             {idempotency.WithStoreTimeout(time.Second)},
	} {
		rig.SimulateCase(t, want.String(), func(_ *testing.T, r *rig.Service) {
			a := r.Replica(append(opts, saveFirst)...)
			first := a.Begin("saving")
			a.Store.Inject(rig.NeverAnswer)
			first.Finish(nil).WantFresh(1).WantTook(want)
			for _, res := range rig.Concurrently(5, func(int) rig.Result { return a.Charge("k") })() {
				res.WantRefusal(idempotency.ReasonStoreUnavailable).WantTook(want)
			}
			r.WantRuns(1)
		})
	}
}

// A claim's request can be lost, lose its reply, or arrive at any later time.
func TestClaimWhoseHandlerNeverRanStrandsNothing(t *testing.T) {
	earlier := map[idempotency.State]func(*rig.Replica){
		idempotency.StateAbsent:  func(p *rig.Replica) { p.Begin("k").Finish(rig.ErrNotTried) },
		idempotency.StateUnknown: func(p *rig.Replica) { p.LeaveUnknown("k") },
		"new":                    func(*rig.Replica) {},
	}
	for before, reach := range earlier {
		for _, lands := range []string{"at once", "after its release", "after the next run", "never"} {
			rig.SimulateCase(t, fmt.Sprintf("%s key, lands %s", before, lands), func(t *testing.T, r *rig.Service) {
				a, b := r.Pair(idempotency.WithRerun())
				reach(b)
				runs := int(r.Runs.Load())
				state := rig.Must(b.Guard.Inspect(t.Context(), "shared", rig.ChargeMethod, "k")).State
				var late rig.Send
				land := func(when string) {
					if when == lands {
						rig.Must(late(t.Context()))
					}
				}
				skip := min(runs, 1) // with a record there, the first write only finds it
				a.Store.Inject(func(ctx context.Context, _ store.Record, send rig.Send) (store.Record, error) {
					if skip--; skip != -1 {
						return send(ctx)
					}
					late = send
					land("at once")
					return store.Record{}, rig.ErrStoreCut
				})

				a.Charge("k").WantRefusal(idempotency.ReasonStoreUnavailable)
				a.AwaitSaves()
				land("after its release")
				b.Inspect("k", state)
				b.Charge("k").WantFresh(runs + 1).WantTook(0)
				land("after the next run")
				b.Charge("k").WantReplay(runs + 1)
				r.WantRuns(runs + 1)
			})
		}
	}
}

func TestClaimIsReleasedIfItsCallerHasLeft(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a, b := r.Pair()
		ctx, leave := context.WithCancel(rig.WithKeys(t.Context(), "k"))
		a.Store.InjectOnce(store.Held, func(ctx context.Context, _ store.Record, send rig.Send) (store.Record, error) {
			rec, err := send(ctx)
			leave()
			time.Sleep(time.Millisecond) // for the server to hear of it
			return rec, err
		})
		a.ChargeIn(ctx).WantCode(codes.Canceled)
		time.Sleep(time.Millisecond)
		synctest.Wait()

		r.WantRuns(0)
		b.Charge("k").WantFresh(1).WantTook(0)
	})
}

func TestOwnerThatStallsBeforeItsHandlerChecksItsClaim(t *testing.T) {
	rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
		a, b := r.Pair(idempotency.WithRerun())
		a.Store.InjectOnce(store.Held, func(ctx context.Context, _ store.Record, send rig.Send) (store.Record, error) {
			defer time.Sleep(3 * rig.DefaultLease)
			return send(ctx)
		})
		stalled := rig.InBackground(func() rig.Result { return a.Charge("k") })
		time.Sleep(2 * rig.DefaultLease)

		b.Charge("k").WantFresh(1)
		(<-stalled).WantReplay(1)
		r.WantRuns(1)
	})
}

func TestBusyRecordIsTriedAgain(t *testing.T) {
	for _, state := range []store.State{store.Held, store.Done} {
		rig.Simulate(t, func(t *testing.T, r *rig.Service) {
			a := r.Replica()
			a.Store.InjectOnce(state, rig.AnswerBusy)
			a.Charge("k").WantFresh(1)
			rig.WantEqual(t, "the state", r.Record("k").State, store.Done)
		})
	}
}
