package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/wait"
)

// maxBackoff is the longest that servers wait between two tries of an order.
const maxBackoff = 5 * time.Minute

// awaitOrders makes check 8, with servers running and no client. It settles only what a person must.
func (o *operator) awaitOrders(ctx context.Context) error {
	r := o.round
	pending := r.orders.all()
	for start := time.Now(); len(pending) > 0; {
		var unfinished []order
		for _, ord := range pending {
			e, err := o.guard.Inspect(ctx, ord.id.caller(), string(byResume), ord.key())
			switch {
			case err != nil:
			case e.State == idempotency.StateDone, e.State == idempotency.StateAbsent:
				err = r.checkOrder(ord, e)
			case e.GaveUp && ord.kind != unshippableByHand, time.Since(start) > timeToEnd(e.Resumes):
				r.violateOrder(rowOrderUnfinished, ord, "it has not ended: "+describeOrder(e))
			default:
				unfinished, err = append(unfinished, ord), o.helpOrder(ctx, ord, e)
			}
			if err != nil {
				return err
			}
		}
		pending = unfinished
		if err := wait.Sleep(ctx, lease/3); err != nil {
			return err
		}
	}
	return nil
}

// timeToEnd is how long an order may take once the faults are over. Servers back off by up to
// twice as much after each try, and faults can have spoilt many.
func timeToEnd(resumes int) time.Duration {
	return 2*patience + min(2*lease<<min(resumes, 16), maxBackoff)
}

// helpOrder settles the step at which resuming has given up, if only a person can.
func (o *operator) helpOrder(ctx context.Context, ord order, e idempotency.Entry) error {
	for _, step := range e.Steps {
		effect := orderEffect(slices.Index(orderPaths[:], step.Step))
		if !e.GaveUp || step.State != idempotency.StateUnknown || step.UnknownFor < lease || !ord.kind.needsOperatorFor(effect) {
			continue
		}
		verdict, err := o.round.bank.askAboutOrder(ord.id, effect, attemptOf(step.Call))
		if err != nil {
			return err
		}
		switch err := o.guard.Settle(ctx, step, verdict); {
		case err == nil:
			o.round.counts.add(rowOrderHelped, 1)
		case !errors.Is(err, idempotency.ErrNotUnknown):
			return err
		}
	}
	return nil
}

func describeOrder(e idempotency.Entry) string {
	text := fmt.Sprintf("%s (%s) after %d resumes, given up: %t, undoing: %t", e.State, e.Cause, e.Resumes, e.GaveUp, e.Undoing != nil)
	for _, step := range e.Steps {
		text += fmt.Sprintf("; %s is %s", step.Step, step.State)
	}
	return text
}

// checkOrder holds the effects of an order that has ended, or never began, against its answer.
func (r *round) checkOrder(ord order, e idempotency.Entry) error {
	h, err := r.bank.ledger.history(ord.id)
	if err != nil {
		return err
	}
	want, ending := []orderEffect{reserve, charge, ship}, rowOrderDone
	switch {
	case e.State == idempotency.StateAbsent:
		want, ending = nil, rowOrderRefused
	case e.Status != nil:
		want, ending = []orderEffect{reserve, charge, refund, release}, rowOrderUndone
	}
	r.counts.add(rowOrders, 1)
	r.counts.add(ending, 1)
	r.counts.add(rowOrderResumes, h.count(reran))
	if got := r.bank.orderEffects(h); !slices.Equal(got, want) {
		r.violateOrder(rowOrderHalfDone, ord, fmt.Sprintf("it is %s with the error %v, and had the effects %v", e.State, e.Status.Err(), got))
	}
	return nil
}

// orderEffects returns what an order's suppliers have done, oldest first.
func (b bank) orderEffects(h history) (effects []orderEffect) {
	references := map[opID]bool{}
	for _, e := range h {
		effect := orderEffect(e.Item)
		made, _ := b.effects(h.about(effect))
		if slices.Contains(made, e) && (!effect.repeatable() || !references[e.Leg]) {
			effects, references[e.Leg] = append(effects, effect), true
		}
	}
	return effects
}

func (r *round) violateOrder(check row, ord order, what string) {
	r.violate(check, &operation{id: ord.id, policy: byResume, key: ord.key()}, fmt.Sprintf("an order of kind %d: %s", ord.kind, what))
}
