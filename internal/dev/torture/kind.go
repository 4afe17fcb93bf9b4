package main

import (
	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// policy is a way to guard a method, named by the method that has it.
type policy string

const (
	byDefault   policy = testpb.Bank_Charge_FullMethodName
	byReconcile policy = testpb.Bank_Refund_FullMethodName
	byComplete  policy = testpb.Annotated_Rerun_FullMethodName
	byNesting   policy = testpb.Annotated_Required_FullMethodName
	bySteps     policy = testpb.Shop_Checkout_FullMethodName
	bySingle    policy = testpb.Shop_Transfer_FullMethodName
	// byResume is the method of abandoned orders, which are not operations.
	byResume policy = testpb.Annotated_Off_FullMethodName
	// asStep is no method, but a step of bySteps's handler.
	asStep policy = "step"
	// asLeg is the downstream method, which only byNesting's handler calls.
	asLeg policy = testpb.Annotated_ByField_FullMethodName
)

// callKind is all that the run knows of one policy. To add a kind of call, give
// the service a method, and add it to callKinds and to [storeKind.policies].
type callKind struct {
	// options are the method's own, beyond the times that all share. A step has none here.
	options func(*service) []idempotency.Option
	// answered counts the operations that got their answer under faults.
	answered row
	// needsOperator reports whether retries alone may leave an operation unknown.
	needsOperator func(opID) bool
	// verdict is the operator's on an unknown key. It is nil if there can be none.
	verdict func(bank, opID, attemptID) (idempotency.Verdict, error)
	// check holds an operation's answers against its effects.
	check func(r *round, op *operation, h history) error
}

var callKinds = map[policy]callKind{
	byDefault:   {refusing, rowByDefault, always, bank.ask, (*round).checkOnce},
	byReconcile: {reconciling, rowByReconcile, never, bank.ask, (*round).checkOnce},
	byComplete:  {rerunning, rowByComplete, never, nil, (*round).checkOnce},
	byNesting:   {rerunning, rowByNesting, mayBeUnsure, bank.askAboutLegs, (*round).checkNested},
	bySteps:     {rerunning, rowBySteps, hasNoReconciler, nil, (*round).checkSteps},
	bySingle:    {unclaimed, rowBySingle, never, nil, (*round).checkSingle},
	byResume:    {options: resuming},
	// A step whose save died with its server stays unknown if its call has its answer.
	asStep: {needsOperator: always, verdict: bank.ask},
	// A leg is never retried once its caller is stuck, and is checked with its caller.
	asLeg: {options: reconciling, needsOperator: always, verdict: bank.ask},
}

// policies are those that the clients call.
func (k storeKind) policies() []policy {
	if k.usesPostgres() {
		return []policy{byDefault, byReconcile, byNesting, bySteps, byComplete, bySingle}
	}
	return []policy{byDefault, byReconcile, byNesting, bySteps}
}

func refusing(*service) []idempotency.Option { return nil }

func rerunning(*service) []idempotency.Option { return []idempotency.Option{idempotency.WithRerun()} }

func unclaimed(*service) []idempotency.Option {
	return []idempotency.Option{idempotency.WithSingleTransaction()}
}

func reconciling(s *service) []idempotency.Option {
	return []idempotency.Option{idempotency.WithReconcile(s.reconcile)}
}

func always(opID) bool { return true }
func never(opID) bool  { return false }

func (op *operation) needsOperator() bool { return callKinds[op.policy].needsOperator(op.id) }
