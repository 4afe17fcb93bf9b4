package main

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// Some of a loss round's calls go to the stepped handler of the other rounds.

func (id opID) hasSteps() bool { return id%7 == 6 }

// hasSlowStep reports a stepped call that spends long enough in one step to span a loss.
func (id opID) hasSlowStep() bool { return id%35 == 34 }

func (id opID) lossMethod() string {
	if id.hasSteps() {
		return string(bySteps)
	}
	return string(byDefault)
}

// steppedPolicy has a short lease, since a step is run again only after two.
var steppedPolicy = idempotency.ForMethod(string(bySteps), idempotency.WithRerun(), idempotency.WithLease(2*phase))

// shop gives the stepped handler its script, which here follows from the request.
type shop struct{ *service }

func registerShop(srv *grpc.Server, spec serverSpec, guard *idempotency.Guard) {
	w := &recorder{process: spec.Process, ledger: spec.Ledger, guard: guard}
	testpb.RegisterShopServer(srv, shop{&service{bank: bank{ledger: spec.Ledger}, conn: &connection{}, recorder: w}})
}

func (s shop) Checkout(ctx context.Context, req *testpb.Request) (*testpb.Response, error) {
	v := &visit{op: opID(req.GetAmount()), call: callID{s.recorder.process, s.recorder.serial.Add(1)}, caller: ctx}
	if call, _ := idempotency.FromContext(ctx); v.op.hasSlowStep() && call.Attempt == 1 {
		// The step changes more slowly than whether it has a reconciler.
		n := int(v.op / 35 / callers)
		v.script = script{step: n % len(stepNames), heedsContext: true, before: 4 * phase}
		if (n+n/len(stepNames))%2 == 0 {
			v.script.before, v.script.after = 0, v.script.before
		}
		if v.op%3 != 0 { // so that there are reruns where no server dies, too
			v.script.ending = unknownAfterEffect
		}
	}
	return s.service.Checkout(context.WithValue(ctx, visitKey{}, v), req)
}

// examineSteps makes the checks on a stepped call's effects.
func (r *lossRound) examineSteps(c *lossCall) error {
	var effects stepEffects
	for i := range effects {
		own, err := r.ledger.history(stepOf(c.Op, i))
		if err != nil {
			return err
		}
		effects[i], _ = bank{}.effects(own)
	}
	var answers []answer
	if c.receipt != "" {
		answers = append(answers, answer{codes.OK, c.receipt})
	}
	switch broken := brokenStepChecks(answers, effects); {
	case len(broken) > 0 && broken[0] == rowDoubleSteps:
		r.violate(&r.doubleRuns, c, "a step ran twice")
	case len(broken) > 0:
		r.violate(&r.wrongAnswers, c, string(broken[0]))
	case c.mustRun && len(effects[0]) == 0:
		r.violate(&r.notRun, c, "it began after the last loss, and took no step")
	}
	h, err := r.ledger.history(c.Op)
	if h.wasRerun() {
		r.stepReruns++
	}
	return err
}
