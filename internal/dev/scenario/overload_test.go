package scenario_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
)

func asUser(ctx context.Context, user string) context.Context {
	return metadata.AppendToOutgoingContext(ctx, "x-user", user)
}

// abandon starts n handlers whose callers then leave.
func abandon(p *rig.Replica, user string, n int) (calls []rig.HeldCall) {
	for i := range n {
		calls = append(calls, p.Service.Hold(func() rig.Result {
			return p.ChargeIn(asUser(rig.WithTimeout(p.T, time.Second, fmt.Sprint("left ", i)), user))
		}))
	}
	time.Sleep(time.Second)
	synctest.Wait()
	return calls
}

func TestAbandonedHandlersAreBounded(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		r.Scope = idempotency.HeaderScope("x-user")
		a := r.Replica(idempotency.WithMaxAbandoned(3))
		send := func(user, method, key string) rig.Result {
			return a.Invoke(asUser(rig.WithKeys(t.Context(), key), user), method, rig.UsualRequest())
		}
		send("alice", rig.ChargeMethod, "done").WantFresh(1)
		left := abandon(a, "alice", 10)

		send("alice", rig.ChargeMethod, "new").WantRefusal(idempotency.ReasonOverloaded)
		rig.WantEqual(t, "its key", rig.Must(a.Guard.Inspect(t.Context(), "alice", rig.ChargeMethod, "new")).State, idempotency.StateAbsent)
		send("alice", rig.ChargeMethod, "done").WantReplay(1)
		send("alice", rig.ChargeMethod, "left 0").WantRefusal(idempotency.ReasonInProgress)
		send("alice", rig.RefundMethod, "new").WantFresh(12)
		send("bob", rig.ChargeMethod, "new").WantFresh(13)

		left = append(left, abandon(a, "bob", 3)...)
		send("carol", rig.ChargeMethod, "new").WantRefusal(idempotency.ReasonOverloaded)

		for _, call := range left {
			call.Finish(nil)
		}
		synctest.Wait()
		send("alice", rig.ChargeMethod, "new").WantFresh(17)
		send("alice", rig.ChargeMethod, "left 0").WantReplay(2)
	})
}

// The clock is fake, so these times are exact. The dependency takes 780 calls a
// second, one at a time, and is offered 600.
func TestRecoveryFromAStall(t *testing.T) {
	const stallFrom, stallTo, end = time.Second, 5 * time.Second, 8 * time.Second
	for _, tc := range []struct {
		users    int
		deadline time.Duration
	}{{1, 100 * time.Millisecond}, {1, time.Second}, {500, 100 * time.Millisecond}, {500, time.Second}} {
		rig.SimulateCase(t, fmt.Sprintf("%+v", tc), func(t *testing.T, r *rig.Service) {
			g := rig.Must(idempotency.New(r.Store, idempotency.HeaderScope("x-user"), idempotency.WithLogger(slog.New(slog.DiscardHandler))))
			start, dependency := time.Now(), make(chan struct{}, 1)
			handler := func(ctx context.Context, _ any) (any, error) {
				dependency <- struct{}{}
				defer func() { <-dependency }()
				if at := time.Since(start); at >= stallFrom {
					time.Sleep(stallTo - at)
				}
				time.Sleep(time.Second / 780)
				return r.Handle(ctx)
			}
			var failures rig.List[time.Duration]
			var wg sync.WaitGroup
			for i := 0; time.Since(start) < end; i++ {
				wg.Go(func() {
					sent := time.Since(start)
					ctx := metadata.NewIncomingContext(rig.WithTimeout(t, tc.deadline), metadata.Pairs("x-user", fmt.Sprint(i%tc.users), "idempotency-key", fmt.Sprint(i)))
					_, err := g.UnaryServerInterceptor()(ctx, rig.UsualRequest(), &grpc.UnaryServerInfo{FullMethod: rig.ChargeMethod}, handler)
					if err != nil && idempotency.Reason(err) != idempotency.ReasonOverloaded {
						t.Error(err)
					}
					if err != nil || ctx.Err() != nil {
						failures.Add(sent)
					}
				})
				time.Sleep(time.Second / 600)
			}
			wg.Wait()
			recovery := slices.Max(failures.All()) - stallTo
			if t.Logf("the last call that failed was sent %v after the stall", recovery); recovery > 2*time.Second {
				t.Error("that is over 2 s")
			}
			for e, err := range g.UnknownKeys(t.Context()) {
				t.Errorf("key %q is unknown (%v)", e.Key, err)
			}
		})
	}
}

func TestOneScopesLargeAnswersHoldUpNobodyElse(t *testing.T) {
	payload := make([]byte, 4*mebibyte-100)
	_, _ = rand.Read(payload)
	const answers = 100
	flood := func(r *rig.Service, large rig.Fault) (*rig.FaultyStore, *idempotency.Guard, func(user, key string) error, func() []rig.Result) {
		l := rig.NewFaultyStore(r.T, memstore.New(memstore.WithMaxBytes(1<<30)))
		l.Inject(func(ctx context.Context, next store.Record, send rig.Send) (store.Record, error) {
			if len(next.Data) > mebibyte {
				return large(ctx, next, send)
			}
			return send(ctx)
		})
		g := rig.Must(idempotency.New(l, idempotency.HeaderScope("x-user"), idempotency.WithLogger(slog.New(slog.DiscardHandler))))
		send := func(user, key string) error {
			ctx := metadata.NewIncomingContext(r.T.Context(), metadata.Pairs("x-user", user, "idempotency-key", key))
			_, err := g.UnaryServerInterceptor()(ctx, rig.UsualRequest(), &grpc.UnaryServerInfo{FullMethod: rig.ChargeMethod},
				func(context.Context, any) (any, error) {
					r.Runs.Add(1)
					if time.Sleep(time.Millisecond); strings.HasPrefix(key, "large") {
						return &testpb.Response{Payload: payload}, nil
					}
					return rig.ReceiptOf(key), nil
				})
			return err
		}
		return l, g, send, rig.Concurrently(answers, func(i int) rig.Result { return rig.Result{Err: send("hog", fmt.Sprint("large ", i))} })
	}
	wantAllAnswered := func(t *testing.T, results []rig.Result) {
		for _, res := range results {
			rig.WantEqual(t, "a first caller's error", res.Err, nil)
		}
	}
	rig.SimulateCase(t, "on a slow store", func(t *testing.T, r *rig.Service) {
		var writing atomic.Int64
		_, g, send, results := flood(r, func(ctx context.Context, _ store.Record, send rig.Send) (store.Record, error) {
			defer writing.Add(-1)
			if n := writing.Add(1); n > 3 {
				t.Errorf("%d large answers are being written at once", n)
			}
			time.Sleep(100 * time.Millisecond)
			return send(ctx)
		})
		time.Sleep(time.Second)
		start := time.Now()
		rig.WantEqual(t, "another scope's error", send("other", "large"), nil)
		rig.WantEqual(t, "its time", time.Since(start), 101*time.Millisecond)

		wantAllAnswered(t, results())
		rig.WantEqual(t, "Stats", g.Stats(), idempotency.Stats{})
		for i := range answers {
			rig.WantEqual(t, "a retry's error", send("hog", fmt.Sprint("large ", i)), nil)
		}
		r.WantRuns(answers + 1)
	})
	rig.SimulateCase(t, "on a store that takes none", func(t *testing.T, r *rig.Service) {
		wantGrowthUnder := capMemory(t)
		l, g, send, results := flood(r, rig.NeverAnswer)
		wantAllAnswered(t, results())
		wantGrowthUnder(280 * mebibyte)
		rig.WantEqual(t, "another scope's error", send("other", "small"), nil)
		rig.WantEqual(t, "the scope's own reason", idempotency.Reason(send("hog", "small")), idempotency.ReasonStoreUnavailable)

		l.Restore()
		rig.WantEqual(t, "Close", g.Close(t.Context()), nil)
		r.WantRuns(answers + 1)
	})
}
