package redisstore_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/redisstore"
)

// hook is a go-redis hook around commands and pipelines alike.
type hook func(ctx context.Context, cmds []redis.Cmder, next func() error) error

func (h hook) DialHook(next redis.DialHook) redis.DialHook { return next }

func (h hook) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		return h(ctx, []redis.Cmder{cmd}, func() error { return next(ctx, cmd) })
	}
}

func (h hook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		return h(ctx, cmds, func() error { return next(ctx, cmds) })
	}
}

func TestHooksSeeCommandsButNotRecords(t *testing.T) {
	var trace logBuffer // which heartbeats write to at any time
	rdb := connect(t, servertest.Redis(t).Addr)
	rdb.AddHook(hook(func(_ context.Context, cmds []redis.Cmder, next func() error) error {
		for _, cmd := range cmds {
			fmt.Fprint(&trace, cmd)
		}
		return next()
	}))
	s, id, claim, answer := open(t, rdb), random(), newClaim(), newAnswer(0)
	claim.Data, answer.Data = []byte("private claim"), []byte("private answer")
	expectWrite(t, s, id, none, claim)
	expectWrite(t, s, id, claim.Version, answer)
	if got := trace.String(); !strings.Contains(got, redisKey(id)) || strings.Contains(got, "private") {
		t.Errorf("a tracing hook saw %q", got)
	}
}

// A circuit breaker fails a pipeline without touching its commands.
func TestHookFailureIsNeverSuccess(t *testing.T) {
	errOpen := errors.New("the breaker is open")
	var broken, batched atomic.Bool
	rdb := connect(t, servertest.Redis(t).Addr)
	rdb.AddHook(hook(func(_ context.Context, cmds []redis.Cmder, next func() error) error {
		if !broken.Load() {
			return next()
		}
		batched.CompareAndSwap(false, len(cmds) > 1)
		return errOpen
	}))
	s := open(t, rdb)
	broken.Store(true)
	waitUntil(t, "calls share a pipeline", func() bool {
		concurrently(100, func(int) {
			for _, err := range everyCall(t.Context(), s) {
				if err == nil || !strings.Contains(err.Error(), errOpen.Error()) {
					t.Errorf("a call gave %v", err)
				}
			}
		})
		return batched.Load() || t.Failed()
	})
}

// A Cluster client may send the plain read of a large answer to a replica that lags.
func TestLargeAnswerMissingFromAReplica(t *testing.T) {
	lagged := false
	rdb := connect(t, servertest.Redis(t).Addr)
	rdb.AddHook(hook(func(_ context.Context, cmds []redis.Cmder, next func() error) error {
		if cmds[0].Name() == "hget" {
			lagged = true
			return redis.Nil
		}
		return next()
	}))
	s, id, answer := open(t, rdb), random(), newAnswer(batch.Large+1)
	expectWrite(t, s, id, none, answer)
	expectGet(t, s, id, answer)
	if !lagged {
		t.Error("the answer was not read with HGET")
	}
}

func TestHookThatPanicsFailsOnlyItsCalls(t *testing.T) {
	var broken atomic.Bool
	var batches, heartbeats atomic.Int64
	rdb := connect(t, servertest.Redis(t).Addr)
	rdb.AddHook(hook(func(_ context.Context, cmds []redis.Cmder, next func() error) error {
		if !broken.Load() {
			return next()
		}
		if isHeartbeat(cmds) {
			heartbeats.Add(1)
		} else if len(cmds) > 3 {
			batches.Add(1)
		}
		_ = next()
		panic("in the hook")
	}))
	s := open(t, rdb)
	broken.Store(true)
	waitUntil(t, "shared pipelines and heartbeats have panicked", func() bool {
		concurrently(50, func(int) {
			for call, err := range everyCall(t.Context(), s) {
				if err == nil || !strings.Contains(err.Error(), "in the hook") || errors.Is(err, store.ErrNotWritten) {
					t.Errorf("a %s gave %v", call, err)
				}
			}
		})
		return batches.Load() > 0 && heartbeats.Load() > 1 || t.Failed()
	})
	broken.Store(false)
	for call, err := range everyCall(t.Context(), s) {
		if err != nil {
			t.Errorf("afterwards, a %s gave %v", call, err)
		}
	}
}

func TestHookThatPanicsInWait(t *testing.T) {
	var broken atomic.Bool
	rdb := connect(t, servertest.Redis(t).Addr)
	rdb.AddHook(hook(func(_ context.Context, cmds []redis.Cmder, next func() error) error {
		if broken.Load() && cmds[len(cmds)-1].Name() == "wait" {
			panic("in the hook")
		}
		return next()
	}))
	s := open(t, rdb, redisstore.WithReplicas(1))
	broken.Store(true)
	if _, err := s.Put(t.Context(), random(), none, newClaim()); err == nil || !strings.Contains(err.Error(), "in the hook") {
		t.Errorf("a claim gave %v", err)
	}
}

// isHeartbeat reports whether cmds are a heartbeat, or the look at the settings before one.
func isHeartbeat(cmds []redis.Cmder) bool {
	args := cmds[0].Args()
	return cmds[0].Name() == "info" || len(args) > 10 && args[3] == marker
}
