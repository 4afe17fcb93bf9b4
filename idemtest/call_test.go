package idemtest_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemtest"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/memstore"
)

func TestCallIsKeyed(t *testing.T) {
	runs, server := 0, idemtest.Server{Method: testpb.Bank_Charge_FullMethodName, Store: memstore.New()}
	handler := func(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
		runs++
		call, _ := idempotency.FromContext(ctx)
		return &testpb.Response{Receipt: call.Key + metadata.ValueFromIncomingContext(ctx, "user")[0]}, nil
	}
	ctx := metadata.NewIncomingContext(t.Context(), metadata.Pairs("user", "u"))
	for range 2 {
		if resp, err := idemtest.Call(ctx, server, "k", handler, &testpb.Request{}); resp.GetReceipt() != "ku" || runs != 1 {
			t.Fatalf("got %v, %v after %d runs", resp, err, runs)
		}
	}
	if _, err := idemtest.Call(ctx, server, "k", handler, &testpb.Request{Amount: 2}); idempotency.Reason(err) != idempotency.ReasonKeyReused {
		t.Errorf("another request got %v", err)
	}
	server.Options = options{idempotency.WithTTL(0)}
	if _, err := idemtest.Call(ctx, server, "k", handler, &testpb.Request{}); err == nil || !strings.Contains(err.Error(), "WithTTL") {
		t.Errorf("a bad option gave %v", err)
	}
}

func TestTxIsTheAnswerOnlyIfCommitted(t *testing.T) {
	for commit, want := range map[bool]string{true: "committed", false: ""} {
		got, err := idemtest.Call(t.Context(), idemtest.Server{}, "k", func(ctx context.Context, _ int) (string, error) {
			var tx idemtest.Tx
			err := idempotency.Complete(ctx, &tx, "committed")
			if commit {
				err = errors.Join(err, tx.Commit())
			}
			if err != nil {
				t.Error(err)
			}
			return "", errors.New("broke afterwards")
		}, 1)
		if got != want || (err == nil) != commit {
			t.Errorf("commit %t: got %q, %v", commit, got, err)
		}
	}
}

func TestHandlerMayChangeItsRequest(t *testing.T) {
	runs, server, req := 0, idemtest.Server{Store: memstore.New()}, &testpb.Request{Amount: 1}
	for range 2 {
		resp, err := idemtest.Call(t.Context(), server, "k", func(_ context.Context, req *testpb.Request) (*testpb.Response, error) {
			runs++
			req.Amount *= 100
			return &testpb.Response{Amount: req.Amount}, nil
		}, req)
		if resp.GetAmount() != 100 || runs != 1 || req.Amount != 1 {
			t.Fatalf("got %v, %v after %d runs, and the caller's request is %v", resp, err, runs, req)
		}
	}
}
