package scenario_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/selector"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

const retryConfig = `{"methodConfig": [{"name": [{}], "retryPolicy": {"maxAttempts": 4,
		"initialBackoff": "0.01s", "maxBackoff": "0.01s", "backoffMultiplier": 1, "retryableStatusCodes": ["UNAVAILABLE", "RESOURCE_EXHAUSTED"]}}]}`

func builtInRetry() grpc.DialOption { return grpc.WithDefaultServiceConfig(retryConfig) }

func TestOneKeyAcrossRetries(t *testing.T) {
	keying := idempotency.UnaryClientInterceptor()
	for name, dial := range map[string]func(*rig.Replica) rig.Caller{
		"go-grpc-middleware": func(p *rig.Replica) rig.Caller { return p.Client(keying, rig.StockRetry()) },
		"built in":           func(p *rig.Replica) rig.Caller { return p.Dial(builtInRetry(), grpc.WithUnaryInterceptor(keying)) },
		"both in one":        func(p *rig.Replica) rig.Caller { return p.Client(idempotency.RetryClientInterceptor()) },
		"installed twice": func(p *rig.Replica) rig.Caller {
			return p.Client(keying, rig.StockRetry(), idempotency.UnaryClientInterceptor())
		},
	} {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			attempts := r.Attempts(1)
			c := dial(r.Replica())
			c.Charge().WantReplay(1)
			c.Charge().WantFresh(2)

			keys := attempts.All()
			rig.WantEqual(t, "keys", keys, []string{keys[0], keys[0], keys[2]})
			rig.WantEqual(t, "the UUID's version", rig.Must(uuid.Parse(keys[0])).Version(), 7)
		})
	}
}

func TestBuiltInRetryHeedsTheServer(t *testing.T) {
	dial := func(p *rig.Replica) rig.Caller {
		return p.Dial(builtInRetry(), grpc.WithUnaryInterceptor(idempotency.UnaryClientInterceptor()))
	}
	rig.SimulateCase(t, "while a call is in progress", func(_ *testing.T, r *rig.Service) {
		a := r.Replica(idempotency.WithWait(0))
		first := a.Begin("k")
		time.AfterFunc(700*time.Millisecond, func() { first.Finish(nil) })
		dial(a).Charge("k").WantReplay(1).WantTook(time.Second)
	})
	rig.SimulateCase(t, "while the store is down", func(_ *testing.T, r *rig.Service) {
		a := r.Replica()
		a.Store.Cut()
		time.AfterFunc(time.Millisecond, a.Store.Restore)
		dial(a).Charge().WantFresh(1)
	})
	rig.SimulateCase(t, "about a stored error", func(t *testing.T, r *rig.Service) {
		attempts := r.Attempts(0)
		r.Script(rig.FailWith(status.Error(codes.ResourceExhausted, "stored")))
		dial(r.Replica()).Charge().WantCode(codes.ResourceExhausted)
		rig.WantEqual(t, "attempts", len(attempts.All()), 1)
	})
}

func TestOverlappingAttemptsRunOnce(t *testing.T) {
	rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
		r.Script(func(ctx context.Context, _ *testpb.Response) error {
			time.Sleep(2500 * time.Millisecond)
			return ctx.Err()
		})
		c := r.Replica().Client(idempotency.UnaryClientInterceptor(), rig.StockRetry(retry.WithPerRetryTimeout(time.Second)))
		c.Charge().WantReplay(1)
		r.WantRuns(1)
	})
}

func TestInterceptorInsideARetryNamesTheMistake(t *testing.T) {
	for name, inner := range clientInterceptors() {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			r.Attempts(5)
			c := r.Replica().Client(rig.StockRetry(), inner)
			rig.WantText(t, c.Charge().WantCode(codes.FailedPrecondition).Err, "inside a retry interceptor")
			r.WantRuns(1)
		})
	}
	rig.SimulateCase(t, "under go-grpc-middleware v1", func(t *testing.T, r *rig.Service) {
		// Its second attempt has this, spelt as it is.
		ctx := metadata.AppendToOutgoingContext(t.Context(), "x-retry-attempty", "1")
		rig.WantText(t, r.Replica().Client(idempotency.UnaryClientInterceptor()).ChargeIn(ctx).Err, "inside a retry interceptor")
		r.WantRuns(0)
	})
	rig.SimulateCase(t, "unless the key is the caller's own", func(t *testing.T, r *rig.Service) {
		r.Attempts(1)
		c := r.Replica().Client(rig.StockRetry(), idempotency.UnaryClientInterceptor())
		c.ChargeIn(idempotency.ContextWithKey(t.Context(), "k")).WantReplay(1)
	})
}

func clientInterceptors() map[string]grpc.UnaryClientInterceptor {
	return map[string]grpc.UnaryClientInterceptor{
		"UnaryClientInterceptor": idempotency.UnaryClientInterceptor(),
		"RetryClientInterceptor": idempotency.RetryClientInterceptor(),
	}
}

var onlyCharge = selector.MatchFunc(func(_ context.Context, call interceptors.CallMeta) bool {
	return call.FullMethod() == rig.ChargeMethod
})

func TestClientUnderSelector(t *testing.T) {
	for name, interceptor := range clientInterceptors() {
		rig.SimulateCase(t, name, func(_ *testing.T, r *rig.Service) {
			c := r.Replica(idempotency.WithRequiredKey()).Client(selector.UnaryClientInterceptor(interceptor, onlyCharge))
			c.Charge().WantFresh(1)
			c.Call(rig.RefundMethod, rig.UsualRequest()).WantRefusal(idempotency.ReasonKeyRequired)
			r.WantRuns(1)
		})
	}
}

func TestFailedCallIsResumedWithItsKey(t *testing.T) {
	for name, interceptor := range clientInterceptors() {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			a := r.Replica()
			c := a.Client(interceptor)
			first := r.Hold(func() rig.Result { return c.ChargeIn(rig.WithTimeout(t, time.Second)) })
			key, _ := idempotency.KeyFromError(fmt.Errorf("pay: %w", (<-first.Result).WantCode(codes.DeadlineExceeded).Err))
			first.Next <- rig.FailWith(nil)
			c.ChargeIn(idempotency.ContextWithKey(t.Context(), key)).WantReplay(1)

			_ = a.Listener.Close()
			key, _ = idempotency.KeyFromError(a.Client(interceptor).Charge("k").WantCode(codes.Unavailable).Err)
			rig.WantEqual(t, "the key of a transport error", key, "k")
		})
	}
	for _, err := range []error{nil, rig.ErrDeclined} {
		_, ok := idempotency.KeyFromError(err)
		rig.WantEqual(t, fmt.Sprint("found in ", err), ok, false)
	}
}

func TestOwnKeyThatLooksLikeJoinedHeaderLines(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a, ctx := r.Replica(), idempotency.ContextWithKey(t.Context(), idempotency.Key("7,7"))
		a.ChargeIn(ctx).WantFresh(1)
		a.Client(idempotency.RetryClientInterceptor()).ChargeIn(ctx).WantReplay(1)
		a.Inspect("7,7", idempotency.StateDone)
	})
}

func TestContextWithKey(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a := r.Replica()
		c := a.Client(idempotency.UnaryClientInterceptor())
		parent := rig.WithKeys(t.Context(), "parent")
		own := idempotency.ContextWithKey(idempotency.ContextWithKey(parent, "earlier"), "k")

		a.Charge("k").WantFresh(1)
		c.ChargeIn(own).WantReplay(1)
		a.ChargeIn(own).WantReplay(1)
		c.ChargeIn(parent).WantFresh(2)

		for _, ctx := range []context.Context{
			idempotency.ContextWithKey(parent, ""), idempotency.ContextWithKey(parent, "é"), rig.WithKeys(own, "a second key"),
		} {
			rig.WantEqual(t, "the reason", idempotency.Reason(c.ChargeIn(ctx).Err), idempotency.ReasonKeyInvalid)
		}
		r.WantRuns(2)
	})
}

func TestKeyHeaderCanBeRenamed(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		opts := rig.Options{idempotency.WithKeyHeader("X-Request-Key"), idempotency.WithRequiredKey()}
		a := r.Replica(opts...)
		rig.WantText(t, a.Charge().WantRefusal(idempotency.ReasonKeyRequired).Err, "x-request-key")

		c := a.Client(idempotency.UnaryClientInterceptor(opts...), idempotency.RetryClientInterceptor())
		call := r.Hold(func() rig.Result { return c.ChargeIn(idempotency.ContextWithKey(t.Context(), "k")) })
		md, _ := metadata.FromIncomingContext(call.Ctx)
		rig.WantEqual(t, "keys that the handler sees", len(md["x-request-key"])+len(md["idempotency-key"]), 0)
		call.Finish(nil).WantFresh(1)
		a.ChargeIn(metadata.AppendToOutgoingContext(t.Context(), "x-request-key", "k")).WantReplay(1)
	})
}

func TestBadClientOptionFailsEachCall(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		c := r.Replica().Client(idempotency.UnaryClientInterceptor(idempotency.WithKeyHeader("no spaces")))
		rig.WantText(t, c.Charge().WantCode(codes.FailedPrecondition).Err, "WithKeyHeader")
		r.WantRuns(0)
	})
}
