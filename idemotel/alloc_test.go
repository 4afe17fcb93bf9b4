//go:build !race

package idemotel_test

import (
	"context"
	"testing"

	"google.golang.org/grpc"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/memstore"
)

func TestMeasuringAllocatesNothing(t *testing.T) {
	measured := newRig(t, memstore.New())
	unmeasured, err := idempotency.New(memstore.New(), idempotency.SharedScope, idempotency.WithSaveBeforeReply(),
		idempotency.WithObserver(func(context.Context, idempotency.Event) {}))
	check(t, err)
	allocs := func(r *rig) float64 {
		return testing.AllocsPerRun(100, func() { r.call(t.Context(), charge, "k", 1, succeed) })
	}
	if with, without := allocs(measured), allocs(&rig{guard: unmeasured}); with > without {
		t.Errorf("a replay makes %v allocations, and %v with an empty observer", with, without)
	}
}

func TestCountingAKeylessCallAllocatesNothing(t *testing.T) {
	intercept, req := newRig(t, memstore.New()).guard.UnaryServerInterceptor(), &testpb.Request{}
	unmeasured, err := idempotency.New(memstore.New(), idempotency.SharedScope)
	check(t, err)
	bare := unmeasured.UnaryServerInterceptor()
	for _, method := range []string{charge, "/not.Linked/Method", "no label of its own"} {
		ctx, info := t.Context(), &grpc.UnaryServerInfo{FullMethod: method}
		with := testing.AllocsPerRun(100, func() { _, _ = intercept(ctx, req, info, succeed) })
		if without := testing.AllocsPerRun(100, func() { _, _ = bare(ctx, req, info, succeed) }); with > without {
			t.Errorf("a call to %s makes %v allocations, and %v when it is not counted", method, with, without)
		}
	}
}
