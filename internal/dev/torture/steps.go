package main

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// A stepped operation's handler has no effect outside its steps. Each step is an
// operation of its own in the ledger, and one of them follows the attempt's script.

var stepNames = [...]string{"reserve", "charge", "record", "publish"}

// recordStep has its effect in the store's database, if that is PostgreSQL.
const recordStep = 2

// stepOf names a step. Its high half is even, and a leg's is odd.
func stepOf(parent opID, step int) opID { return opID(step+1)<<33 | parent }

// stepNamed returns the number of a step, or -1.
func stepNamed(name string) int {
	name, _, _ = strings.Cut(name, " ")
	return slices.Index(stepNames[:], name)
}

// hasNoReconciler reports an operation whose outside steps keep the default policy.
func hasNoReconciler(op opID) bool { return op%callers == 0 }

// Checkout passes its steps' errors up as they are.
func (s *service) Checkout(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
	v := visitFrom(ctx)
	if call, _ := idempotency.FromContext(ctx); call.Attempt > 1 {
		must(s.bank.ledger.append(v.entry(reran)))
	}
	var receipts []string
	for i := range stepNames {
		v.ambiguous = true // if the step panics
		resp, err := s.step(ctx, v, i)
		v.ambiguous = idempotency.Reason(err) == idempotency.ReasonOutcomeUnknown
		if err != nil && s.broken != breakIgnoredError {
			v.failedIn = ctx
			return nil, err
		}
		receipts = append(receipts, resp.GetReceipt())
	}
	return &testpb.Response{Receipt: joinReceipts(receipts)}, nil
}

func (s *service) step(ctx context.Context, outer *visit, i int) (*testpb.Response, error) {
	v := &visit{op: stepOf(outer.op, i), call: outer.call, caller: outer.caller}
	if i == outer.script.step {
		v.script = outer.script
	}
	defer s.recorder.noteEnd(v)

	name, do, opts := stepNames[i], s.pay, reconciling(s)
	switch {
	case i == recordStep && s.conn.pg != nil:
		do, opts = s.transfer, rerunning(s)
	case hasNoReconciler(outer.op):
		opts = nil
	}
	if s.broken == breakStepNames {
		name += fmt.Sprint(" ", v.call)
	}
	v.reach(s.bank.ledger, beforeStep)
	defer v.reach(s.bank.ledger, afterStep)
	return idempotency.Step(context.WithValue(ctx, visitKey{}, v), name, func(ctx context.Context) (*testpb.Response, error) {
		return s.handle(ctx, do)
	}, opts...)
}

// stepEffects is the effects of each of an operation's steps.
type stepEffects [len(stepNames)][]entry

// checkSteps makes checks 2 and 7.
func (r *round) checkSteps(op *operation, h history) error {
	var effects stepEffects
	for i := range effects {
		id := stepOf(op.id, i)
		own, err := r.bank.ledger.history(id)
		if err != nil {
			return err
		}
		effects[i] = r.effectsOf(id, own)
		r.counts.add(rowStepEffects, len(effects[i]))
	}
	r.counts.add(rowSteppedKeys, 1)
	if h.wasRerun() {
		r.counts.add(rowRerunSteps, 1)
	}
	for _, check := range brokenStepChecks(op.answers, effects) {
		r.violate(check, op, fmt.Sprintf("its steps had the effects %v and it gave the answers %v", answersTo(slices.Concat(effects[:]...)), op.answers))
	}
	return nil
}

// brokenStepChecks holds a stepped operation's final answers against its steps' effects.
func brokenStepChecks(answers []answer, effects stepEffects) []row {
	var broken []row
	if slices.ContainsFunc(effects[:], func(own []entry) bool { return len(own) > 1 }) {
		broken = append(broken, rowDoubleSteps)
	}
	if slices.ContainsFunc(answers, func(a answer) bool { return a.code == codes.OK }) &&
		slices.ContainsFunc(effects[:], func(own []entry) bool { return len(own) == 0 }) {
		broken = append(broken, rowMissingStep)
	}
	if len(answers) > 1 {
		broken = append(broken, rowTwoAnswers)
	}
	// A step that fails is the last, and its error is the answer.
	all := slices.Concat(effects[:]...)
	due := answerToAll(all)
	if len(all) > 0 && all[len(all)-1].Code != codes.OK {
		due = answerTo(all[len(all)-1])
	}
	if slices.ContainsFunc(answers, func(a answer) bool { return a != due }) {
		broken = append(broken, rowForeignAnswer)
	}
	return broken
}
