package idempotency_test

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
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
)

func asUser(ctx context.Context, user string) context.Context {
	return metadata.AppendToOutgoingContext(ctx, "x-user", user)
}

// abandon starts n handlers whose callers then leave.
func (p *replica) abandon(user string, n int) (calls []running) {
	for i := range n {
		calls = append(calls, p.rig.hold(func() result { return p.chargeIn(asUser(within(p.t, time.Second, fmt.Sprint("left ", i)), user)) }))
	}
	time.Sleep(time.Second)
	synctest.Wait()
	return calls
}

func TestAbandonedHandlersAreBounded(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.scope = idempotency.HeaderScope("x-user")
		a := r.replica(idempotency.WithMaxAbandoned(3))
		send := func(user, method, key string) result {
			return a.invoke(asUser(keyed(t.Context(), key), user), method, usualRequest())
		}
		send("alice", chargeMethod, "done").wantFresh(1)
		left := a.abandon("alice", 10)

		send("alice", chargeMethod, "new").wantRefusal(idempotency.ReasonOverloaded)
		wantEqual(t, "its key", must(a.guard.Inspect(t.Context(), "alice", chargeMethod, "new")).State, idempotency.StateAbsent)
		send("alice", chargeMethod, "done").wantReplay(1)
		send("alice", chargeMethod, "left 0").wantRefusal(idempotency.ReasonInProgress)
		send("alice", refundMethod, "new").wantFresh(12)
		send("bob", chargeMethod, "new").wantFresh(13)

		left = append(left, a.abandon("bob", 3)...)
		send("carol", chargeMethod, "new").wantRefusal(idempotency.ReasonOverloaded)

		for _, call := range left {
			call.finish(nil)
		}
		synctest.Wait()
		send("alice", chargeMethod, "new").wantFresh(17)
		send("alice", chargeMethod, "left 0").wantReplay(2)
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
		simulateCase(t, fmt.Sprintf("%+v", tc), func(t *testing.T, r *rig) {
			g := must(idempotency.New(r.store, idempotency.HeaderScope("x-user"), idempotency.WithLogger(slog.New(slog.DiscardHandler))))
			start, dependency := time.Now(), make(chan struct{}, 1)
			handler := func(ctx context.Context, _ any) (any, error) {
				dependency <- struct{}{}
				defer func() { <-dependency }()
				if at := time.Since(start); at >= stallFrom {
					time.Sleep(stallTo - at)
				}
				time.Sleep(time.Second / 780)
				return r.handle(ctx)
			}
			var failures journal[time.Duration]
			var wg sync.WaitGroup
			for i := 0; time.Since(start) < end; i++ {
				wg.Go(func() {
					sent := time.Since(start)
					ctx := metadata.NewIncomingContext(within(t, tc.deadline), metadata.Pairs("x-user", fmt.Sprint(i%tc.users), "idempotency-key", fmt.Sprint(i)))
					_, err := g.UnaryServerInterceptor()(ctx, usualRequest(), &grpc.UnaryServerInfo{FullMethod: chargeMethod}, handler)
					if err != nil && idempotency.Reason(err) != idempotency.ReasonOverloaded {
						t.Error(err)
					}
					if err != nil || ctx.Err() != nil {
						failures.add(sent)
					}
				})
				time.Sleep(time.Second / 600)
			}
			wg.Wait()
			recovery := slices.Max(failures.all()) - stallTo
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
	flood := func(r *rig, large fault) (*link, *idempotency.Guard, func(user, key string) error, func() []result) {
		l := &link{Store: memstore.New(memstore.WithMaxBytes(1 << 30)), test: r.t.Context()}
		l.inject(func(ctx context.Context, next store.Record, send sender) (store.Record, error) {
			if len(next.Data) > mebibyte {
				return large(ctx, next, send)
			}
			return send(ctx)
		})
		g := must(idempotency.New(l, idempotency.HeaderScope("x-user"), idempotency.WithLogger(slog.New(slog.DiscardHandler))))
		send := func(user, key string) error {
			ctx := metadata.NewIncomingContext(r.t.Context(), metadata.Pairs("x-user", user, "idempotency-key", key))
			_, err := g.UnaryServerInterceptor()(ctx, usualRequest(), &grpc.UnaryServerInfo{FullMethod: chargeMethod},
				func(context.Context, any) (any, error) {
					r.runs.Add(1)
					if time.Sleep(time.Millisecond); strings.HasPrefix(key, "large") {
						return &testpb.Response{Payload: payload}, nil
					}
					return receiptOf(key), nil
				})
			return err
		}
		return l, g, send, many(answers, func(i int) result { return result{err: send("hog", fmt.Sprint("large ", i))} })
	}
	wantAllAnswered := func(t *testing.T, results []result) {
		for _, res := range results {
			wantEqual(t, "a first caller's error", res.err, nil)
		}
	}
	simulateCase(t, "on a slow store", func(t *testing.T, r *rig) {
		var writing atomic.Int64
		_, g, send, results := flood(r, func(ctx context.Context, _ store.Record, send sender) (store.Record, error) {
			defer writing.Add(-1)
			if n := writing.Add(1); n > 3 {
				t.Errorf("%d large answers are being written at once", n)
			}
			time.Sleep(100 * time.Millisecond)
			return send(ctx)
		})
		time.Sleep(time.Second)
		start := time.Now()
		wantEqual(t, "another scope's error", send("other", "large"), nil)
		wantEqual(t, "its time", time.Since(start), 101*time.Millisecond)

		wantAllAnswered(t, results())
		wantEqual(t, "Stats", g.Stats(), idempotency.Stats{})
		for i := range answers {
			wantEqual(t, "a retry's error", send("hog", fmt.Sprint("large ", i)), nil)
		}
		r.wantRuns(answers + 1)
	})
	simulateCase(t, "on a store that takes none", func(t *testing.T, r *rig) {
		wantGrowthUnder := capMemory(t)
		l, g, send, results := flood(r, neverAnswer)
		wantAllAnswered(t, results())
		wantGrowthUnder(280 * mebibyte)
		wantEqual(t, "another scope's error", send("other", "small"), nil)
		wantEqual(t, "the scope's own reason", idempotency.Reason(send("hog", "small")), idempotency.ReasonStoreUnavailable)

		l.heal()
		wantEqual(t, "Close", g.Close(t.Context()), nil)
		r.wantRuns(answers + 1)
	})
}
