package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/wait"
)

// round is one seed on one store, with databases and servers of its own.
type round struct {
	seed     uint64
	kind     storeKind
	duration time.Duration
	broken   breakage

	backend backend
	fleet   fleet
	bank    bank
	clients *clients

	lull   atomic.Bool // the load starts no operation
	opsMu  sync.Mutex  // while operations are being started
	ops    []*operation
	orders orders
	// transfers is the effects in the database, once the servers have stopped.
	transfers map[opID][]entry

	counts     counts
	violations []violation
}

func (r *round) String() string { return fmt.Sprintf("seed %d on %s", r.seed, r.kind) }

// run returns an error if the checks could not be made.
func (r *round) run(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, 4*r.duration+6*patience+maxBackoff, errors.New("the round took too long"))
	defer cancel()
	dir, err := os.MkdirTemp("", "idempotency-ledger-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	r.bank = bank{ledger(dir), r.broken == breakNoVoid}

	defer r.backend.close()
	if err := r.backend.start(ctx, r.kind); err != nil {
		return err
	}
	defer r.fleet.close()
	if err := r.fleet.listen(serverSpec{Endpoints: r.backend.proxied, Ledger: r.bank.ledger, Broken: r.broken}); err != nil {
		return err
	}
	if err := r.serving(ctx, func() error { return r.applyFaults(ctx) }); err != nil {
		return err
	}
	return r.examine(ctx)
}

// serving runs work against new servers. Afterwards they have closed cleanly
// and every lease has lapsed, so a key that is still held is unknown for good.
func (r *round) serving(ctx context.Context, work func() error) (err error) {
	if err := r.fleet.start(ctx, r.fleet.slots...); err != nil {
		return err
	}
	if r.clients, err = newClients(ctx, r.fleet.slots, &r.counts); err != nil {
		return err
	}
	err = work()
	r.clients.close()
	if err != nil {
		return err
	}
	if err := r.fleet.stop(ctx, stopGracefully, r.fleet.slots...); err != nil {
		return err
	}
	return wait.Sleep(ctx, lease+lease/10)
}

// applyFaults keeps up the load for as long as the faults last.
func (r *round) applyFaults(ctx context.Context) error {
	loadCtx, stopLoad := context.WithCancel(ctx)
	result := make(chan error, 1)
	go func() {
		defer stopLoad()
		result <- r.chaos(ctx)
	}()
	var abandoning sync.WaitGroup
	abandoning.Go(func() { r.abandonOrders(loadCtx) })
	r.load(loadCtx)
	abandoning.Wait()
	r.counts.add(rowKeys, len(r.ops))
	for _, op := range r.ops {
		if len(op.answers) > 0 {
			r.counts.add(callKinds[op.policy].answered, 1)
		}
	}
	return <-result
}

// examine replays every key, settles the unknown ones and makes the checks.
func (r *round) examine(ctx context.Context) error {
	o, err := newOperator(ctx, r)
	if err != nil {
		return err
	}
	defer o.conn.close()
	// The replay reconciles or reruns keys, which would hide why they were unknown.
	if err := o.audit(ctx, beforeReplay); err != nil {
		return err
	}
	pending := r.ops
	replay := func(settled bool) error {
		return r.serving(ctx, func() (err error) {
			pending, err = r.replay(ctx, pending, settled)
			if err == nil && settled {
				err = o.awaitOrders(ctx)
			}
			return err
		})
	}
	if err := replay(false); err != nil {
		return err
	}
	for _, op := range pending {
		if !op.needsOperator() {
			r.violate(rowUnsettled, op, "retries alone give it no final answer")
		}
	}
	if err := o.audit(ctx, afterReplay); err != nil {
		return err
	}
	if err := o.settle(ctx); err != nil {
		return err
	}
	if err := replay(true); err != nil {
		return err
	}
	for _, op := range pending {
		r.violate(rowUnsettled, op, "it gives no final answer after settling")
	}
	if err := o.audit(ctx, afterSettling); err != nil {
		return err
	}
	return r.checkEffects(ctx, o.conn)
}

// didRealWork keeps a round from passing because everything was refused.
func (r *round) didRealWork() error {
	needed := []row{rowReplayed}
	for _, p := range r.kind.policies() {
		needed = append(needed, callKinds[p].answered)
	}
	for _, row := range needed {
		if r.counts.get(row) == 0 {
			return fmt.Errorf("it did no real work: %q is zero", row)
		}
	}
	return nil
}
