package pgstore_test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
)

// longLeases stores every lease as an hour. A guard with a short lease then
// renews often, and no stall can make its claim lapse.
type longLeases struct {
	store.Store
	id atomic.Pointer[store.ID] // of the latest claim
}

func (s *longLeases) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	if next.State == store.Held {
		s.id.Store(&id)
		next.Lease = time.Hour
	}
	return s.Store.Put(ctx, id, old, next)
}

func TestHandlerInAnOpenTransactionKeepsItsLease(t *testing.T) {
	t.Parallel()
	st, pool := fresh(t)
	execSQL(t, pool, createLedger)
	for _, level := range isolationLevels {
		t.Run(string(level), func(t *testing.T) {
			t.Parallel()
			slow, leases := "slow "+string(level), &longLeases{Store: st}
			arrived, resume := make(chan stage, 2), make(chan struct{}, 2)
			b := bank{pool: connect(t, pool.Config().ConnString()), store: st, level: level}
			owning := b
			b.at = func(stage, *testpb.Request) error { return nil }
			owning.via, owning.at = leases, func(s stage, _ *testpb.Request) error {
				if s != afterCommit {
					arrived <- s
					select {
					case <-resume:
					case <-t.Context().Done():
					}
				}
				return nil
			}
			// Without WithRerun, the owner does not cancel its handler when its own count of the lease runs out.
			patient := idempotency.WithStoreTimeout(time.Minute)
			owner := owning.serve(t, patient, idempotency.WithLease(300*time.Millisecond))
			other := b.serve(t, patient, idempotency.WithLease(time.Hour), idempotency.WithWait(0), idempotency.WithRerun())

			var receipt string
			finished := make(chan error, 1)
			go func() {
				var err error
				receipt, err = charge(t, owner, slow)
				finished <- err
			}()
			version := func() store.Version {
				rec, err := st.Get(t.Context(), *leases.id.Load())
				check(t, err)
				return rec.Version
			}
			for range 2 {
				var where stage
				select {
				case where = <-arrived:
				case err := <-finished: // at charge's deadline, if not before
					t.Fatalf("the call ended early, with %v", err)
				}
				for range 2 { // The first renewal may have been sent before this stage.
					was := version()
					eventually(t, "the lease is renewed "+string(where), func() bool {
						now := version()
						return now != was && now.Owner == was.Owner
					})
				}
				if _, err := charge(t, other, slow); idempotency.Reason(err) != idempotency.ReasonInProgress {
					t.Fatalf("%s: a duplicate got %v", where, err)
				}
				check(t, errorOf(charge(t, other, fmt.Sprintf("%x", random()))))
				resume <- struct{}{}
			}
			check(t, <-finished)
			expectOneRow(t, pool, slow, receipt)
		})
	}
}

func TestCommittedAnswerBeatsTheHandlersError(t *testing.T) {
	t.Parallel()
	st, pool := fresh(t)
	execSQL(t, pool, createLedger)
	failures := map[string]error{
		"plain":        errors.New("after all"),
		"not executed": idempotency.NotExecuted(errors.New("after all")),
		"unknown":      idempotency.OutcomeUnknown(errors.New("after all")),
	}
	b := &bank{pool: pool, store: st, at: func(s stage, req *testpb.Request) error {
		if s == afterCommit {
			return failures[req.Account]
		}
		return nil
	}}
	client := b.serve(t, idempotency.WithRerun(), idempotency.WithLease(time.Hour), idempotency.WithStoreTimeout(time.Minute))
	for account := range failures {
		for range 2 {
			receipt, err := charge(t, client, account)
			check(t, err)
			expectOneRow(t, pool, account, receipt)
		}
	}
}
