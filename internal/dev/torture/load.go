package main

import (
	"cmp"
	"context"
	"math/rand/v2"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/wait"
)

const (
	// lanes is how many first attempts each server is sent at a time. The load
	// thus follows the machine's speed, and goes on while one server is frozen.
	lanes = 16
	// maxUnfinished bounds the operations that are being retried during an outage.
	maxUnfinished = 1024
)

// load starts operations until ctx ends, and returns once all have stopped.
func (r *round) load(ctx context.Context) {
	var (
		wg         sync.WaitGroup
		unfinished = make(chan struct{}, maxUnfinished)
	)
	for lane := range lanes * fleetSize {
		wg.Go(func() {
			free := make(chan struct{}, 1)
			for ctx.Err() == nil {
				if r.lull.Load() {
					time.Sleep(lease / 10)
					continue
				}
				unfinished <- struct{}{}
				op := r.newOperation("")
				wg.Go(func() {
					defer func() { <-unfinished }()
					r.pursue(ctx, op, lane%fleetSize, func() { free <- struct{}{} })
				})
				select {
				case <-free:
				case <-ctx.Done():
				}
			}
		})
	}
	wg.Wait()
}

// newOperation gives most orders a key that all callers use, and leaves the
// rest to the client interceptor. Unless it is given one, the order says the policy.
func (r *round) newOperation(p policy) *operation {
	r.opsMu.Lock()
	defer r.opsMu.Unlock()
	id, policies := opID(len(r.ops)), r.kind.policies()
	op := &operation{id: id, policy: cmp.Or(p, policies[id.order()%int64(len(policies))])}
	r.ops = append(r.ops, op)
	if id.hasOwnKey() {
		op.key = "order-" + strconv.FormatInt(id.order(), 10)
	}
	return op
}

// pursue is one caller's whole effort, with its duplicates.
func (r *round) pursue(ctx context.Context, op *operation, server int, moveOn func()) {
	rng := rand.New(rand.NewPCG(r.seed, uint64(op.id)))
	key, troubled := op.key, rng.IntN(6) == 0
	another := func() *errand {
		return &errand{op: op, rng: fork(rng), troubled: troubled, server: rng.IntN(fleetSize)}
	}
	var twins sync.WaitGroup
	race := func(key string) {
		for range 2 {
			twin := another()
			twins.Go(func() { r.persist(ctx, twin, key) })
		}
	}
	first := another()
	first.server, first.moveOn = server, moveOn
	if op.policy == bySingle && rng.IntN(2) == 0 || key != "" && rng.IntN(8) == 0 {
		first.keyed = race
	}
	r.persist(ctx, first, key)
	twins.Wait()
	if rng.IntN(4) == 0 && ctx.Err() == nil {
		r.persist(ctx, another(), op.key)
	}
}

// persist resumes a failed call a few times, or not at all.
func (r *round) persist(ctx context.Context, e *errand, key string) {
	// Some attempts end while a frozen server still holds them, and some outwait it.
	e.timeout = between(e.rng, lease/2, 3*lease)
	for resumes := e.rng.IntN(4); ; resumes-- {
		err := r.clients.call(ctx, e, key)
		if e.answered || resumes == 0 || wait.Sleep(ctx, between(e.rng, 0, 2*lease)) != nil {
			return
		}
		key, _ = idempotency.KeyFromError(err)
	}
}

// replay calls each operation until it has a final answer, and returns those
// that gave none. It does not insist where only an operator can help.
func (r *round) replay(ctx context.Context, ops []*operation, settled bool) ([]*operation, error) {
	var (
		mu         sync.Mutex
		unanswered []*operation
		group      errgroup.Group
	)
	group.SetLimit(2 * lanes * fleetSize)
	for _, op := range ops {
		group.Go(func() error {
			e := &errand{op: op, rng: rand.New(rand.NewPCG(r.seed, uint64(op.id))), replay: true, timeout: patience, server: int(op.id % fleetSize)}
			for end := time.Now().Add(patience); time.Now().Before(end); {
				err := r.clients.call(ctx, e, op.key)
				if e.answered {
					return nil
				}
				// The guard lets no rerun succeed whose steps have new names.
				hopeless := !settled && op.needsOperator() || r.broken == breakStepNames && op.policy == bySteps
				if hopeless && idempotency.Reason(err) == idempotency.ReasonOutcomeUnknown {
					break
				}
				if wait.Sleep(ctx, lease/3) != nil {
					return context.Cause(ctx)
				}
			}
			mu.Lock()
			defer mu.Unlock()
			unanswered = append(unanswered, op)
			return nil
		})
	}
	err := group.Wait()
	return unanswered, err
}
