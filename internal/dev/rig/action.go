package rig

import (
	"context"
	"fmt"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// Action is what one run of the handler does. It may change resp.
type Action func(ctx context.Context, resp *testpb.Response) error

// Errors for a handler to return: a definite one, one before any effect, and one in doubt.
var (
	ErrDeclined = status.Error(codes.FailedPrecondition, "declined")
	ErrNotTried = idempotency.NotExecuted(status.Error(codes.Unavailable, "the bank was not reached"))
	ErrInDoubt  = idempotency.OutcomeUnknown(status.Error(codes.Unavailable, "the bank went quiet"))
)

// FailWith returns an action that returns err, and so succeeds if err is nil.
func FailWith(err error) Action {
	return func(context.Context, *testpb.Response) error { return err }
}

// WithPayload returns an action that succeeds with payload in its response.
func WithPayload(payload []byte) Action {
	return func(_ context.Context, resp *testpb.Response) error { resp.Payload = payload; return nil }
}

// WithMetadata sets headers and trailers in several goes, and then returns err.
func WithMetadata(err error) Action {
	return func(ctx context.Context, _ *testpb.Response) error {
		_ = grpc.SetHeader(ctx, metadata.Pairs("x-list", "b", "x-empty", "", "x-raw-bin", "\x00\xff"))
		_ = grpc.SendHeader(ctx, metadata.Pairs("x-list", "a"))
		_ = grpc.SetTrailer(ctx, metadata.Pairs("x-cost", "2", "x-raw-bin", "\xfe"))
		_ = grpc.SetTrailer(ctx, metadata.Pairs("x-cost", "1"))
		return err
	}
}

// DetailedStatus returns a status with details, one of which looks like a refusal's.
func DetailedStatus(code codes.Code) *status.Status {
	return Must(status.New(code, "declined: 100 €").WithDetails(
		&errdetails.ErrorInfo{Domain: "bank.example", Reason: "IN_PROGRESS"}, &testpb.Response{Receipt: "none"}))
}

// ReceiptOf returns a response with the given receipt.
func ReceiptOf(text string) *testpb.Response { return &testpb.Response{Receipt: text} }

// ReconcileWith is WithReconcile for a function that needs no request.
func ReconcileWith(fn func(context.Context) (idempotency.Verdict, error)) idempotency.Option {
	return idempotency.WithReconcile(func(ctx context.Context, _ *testpb.Request) (idempotency.Verdict, error) { return fn(ctx) })
}

// ReconcileTo sets a reconciler that always returns v.
func ReconcileTo(v idempotency.Verdict) idempotency.Option {
	return ReconcileWith(func(context.Context) (idempotency.Verdict, error) { return v, nil })
}

// FoundRun is the verdict that a call succeeded with the response of the given run.
func FoundRun(run int) idempotency.Verdict {
	return idempotency.Succeeded(&testpb.Response{Receipt: fmt.Sprint("run ", run)})
}
