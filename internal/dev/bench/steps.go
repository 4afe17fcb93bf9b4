package main

import (
	"context"
	"fmt"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// workflow is a call of Do on Redis.
type workflow struct {
	callers, steps int
	ownNames       bool // no two calls name a step alike
	delay          time.Duration
}

// steps has as its baseline a call of Do that takes no step,
// unless a row says otherwise. A call counts as one operation, and each step as one more.
func (b *bench) steps() {
	compare := func(name string, w workflow) {
		b.row(fmt.Sprintf("%s, %d calling", name, w.callers), "ops/s", func(s side) float64 {
			if s == baseline {
				return b.workflowRound(workflow{callers: w.callers}).rate()
			}
			return b.workflowRound(w).rate() * float64(1+w.steps)
		})
	}
	for _, n := range []int{1, usualCallers} {
		compare("10 steps", workflow{callers: n, steps: 10})
		compare("10 steps with new names", workflow{callers: n, steps: 10, ownNames: true})
	}
	b.row("A call of 1,000 steps, beside one of 10", "ms", func(s side) float64 {
		return 1e3 / b.workflowRound(workflow{callers: 1, steps: map[side]int{baseline: 10, library: 1000}[s]}).rate()
	})
	b.row("Round trips that a step waits for", "trips", libraryOnly(func() float64 {
		trips := func(steps int) float64 {
			return b.workflowRound(workflow{callers: 1, steps: steps, delay: farAway}).tripsWaited()
		}
		return (trips(4) - trips(0)) / 4
	}))
}

func (b *bench) workflowRound(w workflow) result {
	var r *rig
	if w.delay == 0 {
		r = b.onRedis(library)
	} else {
		r, _ = b.behindProxy(library, w.delay)
	}
	defer r.close()
	r.replica()

	var keys atomic.Int64
	bank := &service{response: usualResponse}
	effect := func(ctx context.Context) (*testpb.Response, error) { return bank.Charge(ctx, usualRequest) }
	call := func(ctx context.Context, _, _ int) error {
		op := idempotency.Operation{Scope: "bench", Name: "order", Key: keyOf(int(keys.Add(1))), Request: usualRequest}
		prefix := "step "
		if w.ownNames {
			prefix = op.Key
		}
		resp, err := idempotency.Do(ctx, r.guards[0], op, func(ctx context.Context) (*testpb.Response, error) {
			for i := range w.steps {
				if _, err := idempotency.Step(ctx, prefix+strconv.Itoa(i), effect); err != nil {
					return nil, err
				}
			}
			return effect(ctx)
		})
		if err != nil {
			return err
		}
		return bank.verify(resp)
	}
	r.drive(w.callers, during(b.span/4), call)
	bank.runs.Store(0)
	res := r.drive(w.callers, during(b.span+20*w.delay), call)
	expect("effects", int(bank.runs.Load()), res.calls*(1+w.steps))
	return res
}
