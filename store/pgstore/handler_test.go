package pgstore_test

import (
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testpb"
)

func TestHandlerInAnOpenTransactionKeepsItsLease(t *testing.T) {
	t.Parallel()
	const lease = time.Second
	st, pool := fresh(t)
	execSQL(t, pool, createLedger)
	for _, level := range isolationLevels {
		t.Run(string(level), func(t *testing.T) {
			t.Parallel()
			slow := "slow " + string(level)
			var runs atomic.Int32
			arrived, resume := make(chan stage, 10), make(chan struct{})
			b := &bank{pool: connect(t, pool.Config().ConnString()), store: st, level: level}
			b.at = func(s stage, req *testpb.Request) error {
				if req.Account == slow && s != afterCommit && runs.Add(1) <= 2 {
					arrived <- s
					select {
					case <-resume:
					case <-t.Context().Done():
					}
				}
				return nil
			}
			opts := []idempotency.Option{idempotency.WithLease(lease), idempotency.WithWait(0), idempotency.WithRerun()}
			owner, other := b.serve(t, opts...), b.serve(t, opts...)

			var receipt string
			finished := make(chan error, 1)
			go func() {
				var err error
				receipt, err = charge(t, owner, slow)
				finished <- err
			}()
			for range 2 {
				where := <-arrived
				for start := time.Now(); time.Since(start) < lease*3/2; time.Sleep(lease / 10) {
					if _, err := charge(t, other, slow); idempotency.Reason(err) != idempotency.ReasonInProgress {
						t.Fatalf("%s: a duplicate got %v", where, err)
					}
					check(t, errorOf(charge(t, owner, fmt.Sprintf("%x", random()))))
				}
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
	client := b.serve(t, idempotency.WithRerun())
	for account := range failures {
		for range 2 {
			receipt, err := charge(t, client, account)
			check(t, err)
			expectOneRow(t, pool, account, receipt)
		}
	}
}
