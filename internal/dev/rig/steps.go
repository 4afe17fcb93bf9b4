package rig

import (
	"context"
	"fmt"
	"testing"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/memstore"
)

// Effects counts how often each named step has run.
type Effects struct{ List[string] }

// Step runs a step that notes its name, and returns its name, its position and err.
func (e *Effects) Step(ctx context.Context, name string, err error, opts ...idempotency.Option) (string, error) {
	return idempotency.Step(ctx, name, func(context.Context) (string, error) {
		e.Add(name)
		return fmt.Sprint(name, " ", len(e.All())), err
	}, opts...)
}

// Steps is a handler that takes the named steps, and passes up their errors.
func (e *Effects) Steps(names ...string) Action {
	return func(ctx context.Context, resp *testpb.Response) error {
		for _, name := range names {
			result, err := e.Step(ctx, name, nil)
			if err != nil {
				return fmt.Errorf("checkout: %w", err)
			}
			resp.Lines = append(resp.Lines, result)
		}
		return nil
	}
}

// Want checks which steps have run, in order.
func (e *Effects) Want(t *testing.T, names ...string) {
	t.Helper()
	WantEqual(t, "effects", e.All(), names)
}

// StepStates returns "name state" for each step of e.
func StepStates(e idempotency.Entry) (states []string) {
	for _, step := range e.Steps {
		states = append(states, step.Step+" "+string(step.State))
	}
	return states
}

// Orders is a service whose handler calls another, Payments, and sets no key itself.
type Orders struct {
	*Replica
	Payments *Service
	Bank     Caller
}

// NewOrders starts a replica of r, and a payments service on a store of its own.
func NewOrders(r *Service, opts ...idempotency.Option) Orders {
	payments := NewService(r.T, memstore.New())
	return Orders{r.Replica(opts...), payments, payments.Replica().Client(idempotency.RetryClientInterceptor())}
}

// Pay calls the payments service from the handler of call.
func (o Orders) Pay(call HeldCall, amount int64) Result {
	return o.Bank.Invoke(call.Ctx, ChargeMethod, &testpb.Request{Amount: amount})
}
