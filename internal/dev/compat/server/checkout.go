//go:build !firstrelease

package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// reservation is a step's result that is stored as JSON.
type reservation struct {
	Receipt string
	Items   map[string]int
}

// Checkout takes steps of every kind, and makes downstream calls. The metadata
// "ending" names the place at which it breaks, if any.
//
// Each run of a step is noted in the ledger as "key/step", with the step's ID.
// What the handler got from a step is noted as "key/step/result".
func (s *shop) Checkout(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
	call, _ := idempotency.FromContext(ctx)
	ending := incoming(ctx, "ending")
	effect := func(ctx context.Context, name string) (receipt string, err error) {
		step, _ := idempotency.FromContext(ctx)
		s.note(call.Key+"/"+name, step.ID+" "+idempotency.DeriveKey(ctx, "bank"))
		if ending == name {
			return "", status.Error(codes.Unavailable, "no reply")
		}
		return rand.Text(), nil
	}
	noteResult := func(name string, result ...any) {
		s.note(call.Key+"/"+name+"/result", strings.TrimSpace(fmt.Sprintln(result...)))
	}

	reserved, err := idempotency.Step(ctx, "reserve", func(ctx context.Context) (reservation, error) {
		receipt, err := effect(ctx, "reserve")
		return reservation{receipt, map[string]int{"tea": 2}}, err
	})
	noteResult("reserve", reserved, err)

	quote, err := idempotency.Step(ctx, "quote/100%", func(ctx context.Context) (*testpb.Response, error) {
		tax, err := idempotency.Step(ctx, "tax", func(ctx context.Context) (string, error) { return effect(ctx, "tax") })
		return &testpb.Response{Receipt: tax, Amount: 7}, err
	})
	noteResult("quote", quote.GetReceipt(), quote.GetAmount(), err)

	_, err = idempotency.Step(ctx, "coupon", func(ctx context.Context) (int, error) {
		receipt, _ := effect(ctx, "coupon")
		return 0, must(status.New(codes.FailedPrecondition, receipt).WithDetails(&testpb.Response{Receipt: receipt})).Err()
	})
	noteResult("coupon", status.Code(err), err, status.Convert(err).Details())

	// The guard gives these their keys. Two are equal, and so get theirs in turn.
	for _, amount := range []int64{1, 1, 2} {
		if ending == "other amounts" {
			amount += 10
		}
		if _, err := s.payments.Charge(ctx, &testpb.Request{Account: call.Key, Amount: amount}); err != nil {
			return nil, err
		}
	}

	// If its outcome is unknown, ship runs again, and charge waits for an operator.
	_, err = idempotency.Step(ctx, "ship", func(ctx context.Context) (string, error) { return effect(ctx, "ship") }, idempotency.WithRerun())
	if err != nil {
		return nil, err
	}
	charged, err := idempotency.Step(ctx, "charge", func(ctx context.Context) (string, error) { return effect(ctx, "charge") })
	if err != nil {
		return nil, err
	}
	if ending == "last line" {
		return nil, status.Error(codes.Unavailable, "the mail server is down")
	}
	return &testpb.Response{Receipt: charged, Amount: int64(call.Attempt)}, nil
}

// Transfer acts as an operator. It lists the steps of the checkout whose key is the
// request's note, and settles those that are unknown with the result "settled".
func (s *shop) Transfer(ctx context.Context, req *testpb.Request) (*testpb.Response, error) {
	call, err := s.guard.Inspect(ctx, "shared", testpb.Shop_Checkout_FullMethodName, req.Note)
	resp := new(testpb.Response)
	for _, step := range call.Steps {
		resp.Lines = append(resp.Lines, fmt.Sprint(step.Step, " ", step.State, " ", step.Status.Code()))
		if step.State == idempotency.StateUnknown {
			err = errors.Join(err, s.guard.Settle(ctx, step, idempotency.Succeeded("settled")))
		}
	}
	return resp, err
}
