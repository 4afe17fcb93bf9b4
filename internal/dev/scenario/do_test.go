package scenario_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/memstore"
)

type shipment struct {
	Carrier string
	Cents   int64
	Sent    time.Time
	private int
}

var ship = idempotency.Operation{Scope: "orders", Name: "/orders/ship", Key: "message 1"}

// doTwice returns what the first run and a repeat of ship are given, which must be alike.
func doTwice[T any](t *testing.T, result T, failure error) (T, error) {
	t.Helper()
	st, runs := memstore.New(), 0
	fn := func(context.Context) (T, error) { runs++; return result, failure }
	first, firstErr := idempotency.Do(t.Context(), rig.NewGuard(st), ship, fn)
	again, againErr := idempotency.Do(t.Context(), rig.NewGuard(st), ship, fn)
	rig.WantEqual(t, "the repeat", fmt.Sprintf("%T %[1]v %T %[2]v %v", again, againErr, idempotency.IsFinal(againErr)),
		fmt.Sprintf("%T %[1]v %T %[2]v %v", first, firstErr, idempotency.IsFinal(firstErr)))
	rig.WantEqual(t, "runs", runs, 1)
	return first, firstErr
}

func TestDoGivesTheFirstRunWhatARepeatGets(t *testing.T) {
	got := rig.Must(doTwice(t, shipment{"post", 1<<62 + 1, time.Now(), 7}, nil))
	rig.WantEqual(t, "the result", []any{got.Carrier, got.Cents, got.private}, []any{"post", int64(1<<62 + 1), 0})
	rig.WantEqual(t, "a message", rig.Must(doTwice(t, rig.ReceiptOf("r"), nil)).GetReceipt(), "r")
	rig.WantEqual(t, "a nil message", rig.Must(doTwice(t, (*testpb.Response)(nil), nil)) == nil, true)
	rig.WantEqual(t, "an empty message", rig.Must(doTwice(t, &testpb.Response{}, nil)) != nil, true)
	rig.WantEqual(t, "a legacy message", rig.Must(doTwice(t, &legacyMessage{Text: "r"}, nil)).Text, "r")
	rig.WantEqual(t, "in an interface", proto.Equal(rig.Must(doTwice[proto.Message](t, rig.ReceiptOf("r"), nil)), rig.ReceiptOf("r")), true)
	rig.WantEqual(t, "nothing", rig.Must(doTwice(t, struct{}{}, nil)), struct{}{})

	noStock := errors.New("out of stock")
	_, err := doTwice(t, 0, idempotency.Permanent(noStock))
	rig.WantEqual(t, "the error", []any{err.Error(), errors.Is(err, noStock), status.Code(err)}, []any{"out of stock", true, codes.FailedPrecondition})
	_, err = doTwice(t, 0, noStock)
	rig.WantEqual(t, "breakage", []any{err.Error(), idempotency.Reason(err)}, []any{"out of stock", idempotency.ReasonOutcomeUnknown})
}

func TestConsumerCanTellWhenToAcknowledge(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a, n := r.Replica(idempotency.WithWait(0)), 0
		do := func(op idempotency.Operation, failure error) error {
			_, err := idempotency.Do(t.Context(), a.Guard, op, func(context.Context) (int, error) { r.Runs.Add(1); return 0, failure })
			return err
		}
		next := func() idempotency.Operation { op := ship; n++; op.Key = fmt.Sprint(n); return op }
		want := func(what string, err error, final bool) {
			t.Helper()
			rig.WantEqual(t, what, idempotency.IsFinal(err), final)
		}

		want("success", do(next(), nil), true)
		want("a permanent error", do(next(), fmt.Errorf("ship: %w", idempotency.Permanent(rig.ErrStoreCut))), true)
		want("a definite code", do(next(), rig.ErrDeclined), true)
		want("nothing done", do(next(), idempotency.NotExecuted(rig.ErrDeclined)), false)
		want("breakage", do(next(), rig.ErrStoreCut), false)
		want("an error from elsewhere", rig.ErrDeclined, false)
		r.WantRuns(5)

		rig.Must(idempotency.Do(t.Context(), a.Guard, ship, func(context.Context) (int, error) { want("in progress", do(ship, nil), false); return 0, nil }))
		for _, key := range []string{"", idempotency.Key("a", ""), strings.Repeat("x", 17<<10)} {
			want("a key that cannot be used", do(idempotency.Operation{Scope: "s", Name: "n", Key: key}, nil), true)
		}
		want("no scope", do(idempotency.Operation{Name: "n", Key: "k"}, nil), false)
		a.Store.Cut()
		want("the store is down", do(next(), nil), false)
		a.Store.Restore()
		r.WantRuns(5)
	})
}

func TestOperationsRequestIsFingerprinted(t *testing.T) {
	g, runs := rig.NewGuard(memstore.New()), 0
	do := func(key string, req any) error {
		_, err := idempotency.Do(t.Context(), g, idempotency.Operation{Scope: "s", Name: "n", Key: key, Request: req},
			func(context.Context) (int, error) { runs++; return runs, nil })
		return err
	}
	rig.WantEqual(t, "errors", errors.Join(
		do("json", json.RawMessage(`{"b": 9007199254740993, "a": 1}`)), do("json", map[string]int64{"a": 1, "b": 9007199254740993}),
		do("message", rig.UsualRequest()), do("message", rig.UsualRequest())), nil)
	rig.WantEqual(t, "another number", idempotency.Reason(do("json", map[string]int64{"a": 1, "b": 9007199254740992})), idempotency.ReasonKeyReused)
	rig.WantEqual(t, "another message", idempotency.Reason(do("message", &testpb.Request{})), idempotency.ReasonKeyReused)
	rig.WantText(t, do("channel", make(chan int)), "cannot be fingerprinted")
	rig.WantEqual(t, "runs", runs, 2)
}

func TestOperationsPolicy(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var e rig.Effects
		g := r.Replica(idempotency.ForMethod(ship.Name, idempotency.WithRerun(), idempotency.WithTTL(time.Hour))).Guard
		do := func(failure error, opts ...idempotency.Option) (string, error) {
			return idempotency.Do(t.Context(), g, ship, func(ctx context.Context) (string, error) {
				label, err := e.Step(ctx, "label", nil)
				return label, errors.Join(err, failure)
			}, opts...)
		}
		_, _ = do(rig.ErrStoreCut)
		rig.WantEqual(t, "the rerun", rig.Must(do(nil)), "label 1")
		rig.WantEqual(t, "the TTL", rig.Must(g.Inspect(t.Context(), ship.Scope, ship.Name, ship.Key)).ExpiresIn, time.Hour)

		time.Sleep(2 * time.Hour)
		_, _ = do(rig.ErrStoreCut)
		found := idempotency.WithReconcile(func(context.Context, any) (idempotency.Verdict, error) { return idempotency.Succeeded("found"), nil })
		rig.WantEqual(t, "the reconciler's", rig.Must(do(nil, found)), "found")
		e.Want(t, "label", "label")

		_, err := do(nil, idempotency.WithTTL(0))
		rig.WantText(t, err, "WithTTL")
		_, err = idempotency.Do(t.Context(), g, ship, func(context.Context) (int, error) { return 0, nil })
		rig.WantEqual(t, "read as another type", idempotency.Reason(err), idempotency.ReasonResultLost)
	})
}

func TestResultThatCannotBeKeptReachesItsFirstCaller(t *testing.T) {
	g, runs := rig.NewGuard(memstore.New()), 0
	fn := func(context.Context) (map[string]int, error) { runs++; return map[string]int{"\xff": 1}, nil }
	rig.WantEqual(t, "the first", rig.Must(idempotency.Do(t.Context(), g, ship, fn)), map[string]int{"\xff": 1})
	_, err := idempotency.Do(t.Context(), g, ship, fn)
	rig.WantEqual(t, "the repeat", []any{idempotency.Reason(err), runs}, []any{idempotency.ReasonResultLost, 1})
}
