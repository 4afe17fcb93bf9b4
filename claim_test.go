package idempotency_test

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
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
)

var (
	errDeclined = status.Error(codes.FailedPrecondition, "declined")
	errNotTried = idempotency.NotExecuted(status.Error(codes.Unavailable, "the bank was not reached"))
	errInDoubt  = idempotency.OutcomeUnknown(status.Error(codes.Unavailable, "the bank went quiet"))
)

// leaveUnknown spends one run on making key unknown.
func (p *replica) leaveUnknown(key string) {
	p.t.Helper()
	p.rig.script(failWith(errInDoubt))
	p.charge(key).wantRefusal(idempotency.ReasonOutcomeUnknown)
}

func TestTTLCountsFromCompletion(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		a, b := r.pair()
		first := a.begin("k")
		time.Sleep(time.Hour)
		first.finish(nil).wantFresh(1)

		time.Sleep(defaultTTL - time.Second)
		b.charge("k").wantReplay(1)
		time.Sleep(2 * time.Second)
		b.charge("k").wantFresh(2)
	})
}

func TestOwnerRenewsLeaseAndTTL(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		a, b := r.pair(idempotency.WithTTL(time.Minute), idempotency.WithRerun(), idempotency.WithWait(0))
		first := a.begin("k")
		for range 100 {
			time.Sleep(7 * time.Second)
			b.charge("k").wantRefusal(idempotency.ReasonInProgress)
		}
		wantEqual(t, "the handler's context", first.ctx.Err(), nil)
		first.finish(nil).wantFresh(1)
		r.wantRuns(1)
	})
}

func TestCrashedClaimLastsForLeaseAndTTL(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		a, b := r.pair(idempotency.WithTTL(time.Minute))
		start := time.Now()
		a.crash("k")
		wantEqual(t, "the lease", time.Since(start).Truncate(time.Second), defaultLease)

		time.Sleep(time.Minute - time.Second)
		b.charge("k").wantRefusal(idempotency.ReasonOutcomeUnknown)
		time.Sleep(2 * time.Second)
		b.charge("k").wantFresh(2)
	})
}

func TestReusedKeyIsRefusedInAnyStateAndWritesNothing(t *testing.T) {
	for name, reach := range map[string]func(*replica){
		"running":   func(p *replica) { p.begin("k") },
		"unknown":   func(p *replica) { p.leaveUnknown("k") },
		"succeeded": func(p *replica) { p.charge("k") },
		"failed":    func(p *replica) { p.begin("k").finish(errDeclined) },
	} {
		simulateCase(t, name, func(t *testing.T, r *rig) {
			a, b := r.pair(idempotency.WithRerun())
			reach(a)
			before := r.record("k")
			for _, p := range []*replica{a, b} {
				p.call(chargeMethod, &testpb.Request{Amount: 1}, "k").wantRefusal(idempotency.ReasonKeyReused).wantTook(0)
			}
			wantEqual(t, "the record", r.record("k"), before)
			r.wantRuns(1)
		})
	}
}

func TestWaiting(t *testing.T) {
	// A duplicate follows the owner in memory on its replica, and polls elsewhere.
	for i, where := range []string{"on the owner's replica", "on another replica"} {
		start := func(r *rig, opts ...idempotency.Option) (running, *replica) {
			a, b := r.pair(opts...)
			return a.begin("k"), []*replica{a, b}[i]
		}
		simulateCase(t, "ends after the wait "+where, func(t *testing.T, r *rig) {
			_, p := start(r)
			res := p.charge("k").wantRefusal(idempotency.ReasonInProgress).wantTook(defaultWait)
			info := status.Convert(res.err).Details()[1].(*errdetails.RetryInfo)
			wantEqual(t, "RetryInfo", info.GetRetryDelay().AsDuration(), 500*time.Millisecond)
			r.wantRuns(1)
		})
		simulateCase(t, "ends just before the deadline "+where, func(_ *testing.T, r *rig) {
			_, p := start(r)
			p.chargeWithin(time.Second, "k").wantRefusal(idempotency.ReasonInProgress).wantTook(900 * time.Millisecond)
			r.wantRuns(1)
		})
		simulateCase(t, "is skipped with WithWait(0) "+where, func(_ *testing.T, r *rig) {
			_, p := start(r, idempotency.WithWait(0))
			p.charge("k").wantRefusal(idempotency.ReasonInProgress).wantTook(0)
			r.wantRuns(1)
		})
		simulateCase(t, "ends when the caller leaves "+where, func(t *testing.T, r *rig) {
			_, p := start(r, idempotency.WithWait(time.Hour))
			ctx, cancel := context.WithCancel(keyed(t.Context(), "k"))
			leaver := inBackground(func() result { return p.chargeIn(ctx) })
			p.awaitWaiters(1)
			cancel()
			(<-leaver).wantCode(codes.Canceled)
			p.awaitWaiters(0)
			r.wantRuns(1)
		})
		simulateCase(t, "lets one waiter claim a released key "+where, func(_ *testing.T, r *rig) {
			first, p := start(r)
			results := many(10, func(int) result { return p.charge("k") })
			p.awaitWaiters(10)
			first.finish(errNotTried).wantCode(codes.Unavailable)
			for _, res := range results() {
				res.wantAnswer(2)
			}
			r.wantRuns(2)
		})
		simulateCase(t, "learns of an unknown outcome "+where, func(_ *testing.T, r *rig) {
			first, p := start(r)
			results := many(10, func(int) result { return p.charge("k") })
			p.awaitWaiters(10)
			first.finish(errInDoubt)
			for _, res := range results() {
				res.wantRefusal(idempotency.ReasonOutcomeUnknown)
			}
			r.wantRuns(1)
		})
	}
}

func TestImpatientDuplicateDoesNotSpoilItForOthers(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		a := r.replica()
		a.link.injectOnce(store.Held, neverAnswer)
		impatient := inBackground(func() result { return a.chargeWithin(time.Second, "k") })
		synctest.Wait()

		a.charge("k").wantFresh(1).wantTook(time.Second)
		<-impatient
		r.wantRuns(1)
	})
}

func TestStoreErrorIsNeverReadAsAbsent(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		a, b := r.pair()
		a.begin("k")
		waiters := many(5, func(int) result { return b.charge("k") })
		b.awaitWaiters(5)
		b.link.cut()
		for _, res := range waiters() {
			res.wantRefusal(idempotency.ReasonStoreUnavailable)
		}
		r.wantRuns(1)
	})
}

func TestStoreTimeout(t *testing.T) {
	for want, opts := range map[time.Duration]options{
		defaultStoreTimeout: nil,
		time.Second:         {idempotency.WithStoreTimeout(time.Second)},
	} {
		simulateCase(t, want.String(), func(_ *testing.T, r *rig) {
			a := r.replica(append(opts, saveFirst)...)
			first := a.begin("saving")
			a.link.inject(neverAnswer)
			first.finish(nil).wantFresh(1).wantTook(want)
			for _, res := range many(5, func(int) result { return a.charge("k") })() {
				res.wantRefusal(idempotency.ReasonStoreUnavailable).wantTook(want)
			}
			r.wantRuns(1)
		})
	}
}

// A claim's request can be lost, lose its reply, or arrive at any later time.
func TestClaimWhoseHandlerNeverRanStrandsNothing(t *testing.T) {
	earlier := map[idempotency.State]func(*replica){
		idempotency.StateAbsent:  func(p *replica) { p.begin("k").finish(errNotTried) },
		idempotency.StateUnknown: func(p *replica) { p.leaveUnknown("k") },
		"new":                    func(*replica) {},
	}
	for before, reach := range earlier {
		for _, lands := range []string{"at once", "after its release", "after the next run", "never"} {
			simulateCase(t, fmt.Sprintf("%s key, lands %s", before, lands), func(t *testing.T, r *rig) {
				a, b := r.pair(idempotency.WithRerun())
				reach(b)
				runs := int(r.runs.Load())
				state := must(b.guard.Inspect(t.Context(), "shared", chargeMethod, "k")).State
				var late sender
				land := func(when string) {
					if when == lands {
						must(late(t.Context()))
					}
				}
				skip := min(runs, 1) // with a record there, the first write only finds it
				a.link.inject(func(ctx context.Context, _ store.Record, send sender) (store.Record, error) {
					if skip--; skip != -1 {
						return send(ctx)
					}
					late = send
					land("at once")
					return store.Record{}, errCut
				})

				a.charge("k").wantRefusal(idempotency.ReasonStoreUnavailable)
				a.awaitSaves()
				land("after its release")
				b.inspect("k", state)
				b.charge("k").wantFresh(runs + 1).wantTook(0)
				land("after the next run")
				b.charge("k").wantReplay(runs + 1)
				r.wantRuns(runs + 1)
			})
		}
	}
}

func TestClaimIsReleasedIfItsCallerHasLeft(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		a, b := r.pair()
		ctx, leave := context.WithCancel(keyed(t.Context(), "k"))
		a.link.injectOnce(store.Held, func(ctx context.Context, _ store.Record, send sender) (store.Record, error) {
			rec, err := send(ctx)
			leave()
			time.Sleep(time.Millisecond) // for the server to hear of it
			return rec, err
		})
		a.chargeIn(ctx).wantCode(codes.Canceled)
		time.Sleep(time.Millisecond)
		synctest.Wait()

		r.wantRuns(0)
		b.charge("k").wantFresh(1).wantTook(0)
	})
}

func TestOwnerThatStallsBeforeItsHandlerChecksItsClaim(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		a, b := r.pair(idempotency.WithRerun())
		a.link.injectOnce(store.Held, func(ctx context.Context, _ store.Record, send sender) (store.Record, error) {
			defer time.Sleep(3 * defaultLease)
			return send(ctx)
		})
		stalled := inBackground(func() result { return a.charge("k") })
		time.Sleep(2 * defaultLease)

		b.charge("k").wantFresh(1)
		(<-stalled).wantReplay(1)
		r.wantRuns(1)
	})
}

func TestBusyRecordIsTriedAgain(t *testing.T) {
	for _, state := range []store.State{store.Held, store.Done} {
		simulate(t, func(t *testing.T, r *rig) {
			a := r.replica()
			a.link.injectOnce(state, locked)
			a.charge("k").wantFresh(1)
			wantEqual(t, "the state", r.record("k").State, store.Done)
		})
	}
}
