package conformance_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/idempotency/idempotency"
	checks "github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/store"
)

// observe makes a call, which must run the handler and carry none of the guard's marks, and
// checks the event that follows.
func (r *rig) observe(req request, code codes.Code, event string) {
	r.Helper()
	events := func() []idempotency.Event {
		r.mu.Lock()
		defer r.mu.Unlock()
		return slices.Clone(r.events)
	}
	runs, before := r.runs.Load(), len(events())
	got := r.call(r.Context(), req)
	if got.code != code || got.reason != "" || got.replayed || got.final && r.name != "do" || r.runs.Load() != runs+1 {
		r.Fatalf("%+v got %+v after %d runs, want %v from one run", req, got, r.runs.Load()-runs, code)
	}
	checks.Eventually(r.T, "the call is reported", func() bool { return len(events()) > before })
	e := events()[before]
	if text := strings.Join(strings.Fields(fmt.Sprint(e.Decision, " ", e.Reason, " ", e.Code)), " "); text != event || !e.Observed || !e.Final || e.Method != r.method {
		r.Fatalf("%+v was reported as %+v, want %s", req, e, event)
	}
}

func TestObservingReportsWhatWouldHaveHappened(t *testing.T) {
	each(t, func(r *rig) {
		h := func(_ context.Context, note string) (string, error) {
			switch note {
			case "missing":
				return "", r.fail(codes.NotFound, note)
			case "broken":
				return "", r.fail(codes.Unavailable, note)
			case "not tried":
				return "", notExecuted(r.fail(codes.Unavailable, note))
			}
			return "receipt", nil
		}
		steps := []struct {
			request
			code          codes.Code
			first, repeat string
		}{
			{request{key: "a", note: "pay"}, codes.OK, "executed OK", "replayed OK"},
			{request{key: "a", note: "pay more"}, codes.OK, "refused KEY_REUSED InvalidArgument", "refused KEY_REUSED InvalidArgument"},
			{request{key: "b", note: "missing"}, codes.NotFound, "executed NotFound", "replayed NotFound"},
			{request{key: "c", note: "broken"}, codes.Unavailable, "left_unknown OUTCOME_UNKNOWN Unavailable", "refused OUTCOME_UNKNOWN Unknown"},
			{request{key: "d", note: "not tried"}, codes.Unavailable, "released Unavailable", "released Unavailable"},
			{request{note: "pay"}, codes.OK, "refused KEY_REQUIRED InvalidArgument", "refused KEY_REQUIRED InvalidArgument"},
		}
		r.start(h, idempotency.WithObserveOnly(), idempotency.WithRequiredKey())
		for _, step := range steps {
			r.observe(step.request, step.code, step.first)
		}
		r.start(h, idempotency.WithObserveOnly(), idempotency.WithRequiredKey()) // another server
		for _, step := range steps {
			r.observe(step.request, step.code, step.repeat)
		}

		r.start(nil)
		runs := r.runs.Load()
		r.want(request{key: "c", note: "other"}, outcome{text: fmt.Sprint("receipt ", runs+1), final: true})
	})
}

func TestObservingFailsNoCall(t *testing.T) {
	each(t, func(r *rig) {
		r.start(nil, idempotency.WithObserveOnly())
		r.observe(request{key: strings.Repeat("k", 300)}, codes.OK, "refused KEY_INVALID InvalidArgument")

		r.scope = func(context.Context) (string, error) { return "", errors.New("no user") }
		r.start(nil, idempotency.WithObserveOnly())
		r.observe(request{key: "k"}, codes.OK, "refused Unauthenticated")

		r.scope = func(context.Context) (string, error) { panic("no user") }
		r.start(nil, idempotency.WithObserveOnly())
		r.observe(request{key: "k"}, codes.OK, "refused Internal")

		r.start(nil, idempotency.WithObserveOnly(), idempotency.WithKeyFunc(func(context.Context, any) (string, error) { return "", errors.New("no id") }))
		r.observe(request{key: "k"}, codes.OK, "refused InvalidArgument")

		r.start(nil, idempotency.WithObserveOnly(), idempotency.WithKeyFunc(func(context.Context, any) (string, error) { panic("no id") }))
		r.observe(request{key: "k"}, codes.OK, "refused Internal")
	}, "do")
}

func TestObservedHandlerHasNoKey(t *testing.T) {
	each(t, func(r *rig) {
		var steps int
		r.start(func(ctx context.Context, _ string) (string, error) {
			if _, keyed := idempotency.FromContext(ctx); keyed {
				return "", errors.New("the call has a key")
			}
			_, err := idempotency.Step(ctx, "charge", func(context.Context) (int, error) { steps++; return 0, nil })
			// A transaction that is used would panic.
			return "receipt", errors.Join(err, idempotency.Complete(ctx, unusedTx{}, r.result("receipt")))
		}, idempotency.WithObserveOnly())
		r.observe(request{key: "k"}, codes.OK, "executed OK")
		r.observe(request{key: "k"}, codes.OK, "replayed OK")
		checks.WantEqual(r.T, "runs of the step", steps, 2)
	})
}

type unusedTx struct{ store.Tx }
