package idempotency_test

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
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// attempts notes the key of each attempt that reaches a server, or "" for none.
// The first lost of them get Unavailable in place of their answer.
func (r *rig) attempts(lost int) *journal[string] {
	var keys journal[string]
	r.before = append(r.before, func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		keys.add(append(metadata.ValueFromIncomingContext(ctx, "idempotency-key"), "")[0])
		n := len(keys.all())
		resp, err := next(ctx, req)
		if n <= lost {
			return nil, status.Error(codes.Unavailable, "the response was lost")
		}
		return resp, err
	})
	return &keys
}

const retryConfig = `{"methodConfig": [{"name": [{}], "retryPolicy": {"maxAttempts": 4,
		"initialBackoff": "0.01s", "maxBackoff": "0.01s", "backoffMultiplier": 1, "retryableStatusCodes": ["UNAVAILABLE", "RESOURCE_EXHAUSTED"]}}]}`

func builtInRetry() grpc.DialOption { return grpc.WithDefaultServiceConfig(retryConfig) }

func stockRetry(opts ...retry.CallOption) grpc.UnaryClientInterceptor {
	return retry.UnaryClientInterceptor(append(opts, retry.WithMax(4))...)
}

func TestOneKeyAcrossRetries(t *testing.T) {
	keying := idempotency.UnaryClientInterceptor()
	for name, dial := range map[string]func(*replica) caller{
		"go-grpc-middleware": func(p *replica) caller { return p.client(keying, stockRetry()) },
		"built in":           func(p *replica) caller { return p.dial(builtInRetry(), grpc.WithUnaryInterceptor(keying)) },
		"both in one":        func(p *replica) caller { return p.client(idempotency.RetryClientInterceptor()) },
		"installed twice":    func(p *replica) caller { return p.client(keying, stockRetry(), idempotency.UnaryClientInterceptor()) },
	} {
		simulateCase(t, name, func(t *testing.T, r *rig) {
			attempts := r.attempts(1)
			c := dial(r.replica())
			c.charge().wantReplay(1)
			c.charge().wantFresh(2)

			keys := attempts.all()
			wantEqual(t, "keys", keys, []string{keys[0], keys[0], keys[2]})
			wantEqual(t, "the UUID's version", must(uuid.Parse(keys[0])).Version(), 7)
		})
	}
}

func TestBuiltInRetryHeedsTheServer(t *testing.T) {
	dial := func(p *replica) caller {
		return p.dial(builtInRetry(), grpc.WithUnaryInterceptor(idempotency.UnaryClientInterceptor()))
	}
	simulateCase(t, "while a call is in progress", func(_ *testing.T, r *rig) {
		a := r.replica(idempotency.WithWait(0))
		first := a.begin("k")
		time.AfterFunc(700*time.Millisecond, func() { first.finish(nil) })
		dial(a).charge("k").wantReplay(1).wantTook(time.Second)
	})
	simulateCase(t, "while the store is down", func(_ *testing.T, r *rig) {
		a := r.replica()
		a.link.cut()
		time.AfterFunc(time.Millisecond, a.link.heal)
		dial(a).charge().wantFresh(1)
	})
	simulateCase(t, "about a stored error", func(t *testing.T, r *rig) {
		attempts := r.attempts(0)
		r.script(failWith(status.Error(codes.ResourceExhausted, "stored")))
		dial(r.replica()).charge().wantCode(codes.ResourceExhausted)
		wantEqual(t, "attempts", len(attempts.all()), 1)
	})
}

func TestOverlappingAttemptsRunOnce(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		r.script(func(ctx context.Context, _ *testpb.Response) error {
			time.Sleep(2500 * time.Millisecond)
			return ctx.Err()
		})
		c := r.replica().client(idempotency.UnaryClientInterceptor(), stockRetry(retry.WithPerRetryTimeout(time.Second)))
		c.charge().wantReplay(1)
		r.wantRuns(1)
	})
}

func TestInterceptorInsideARetryNamesTheMistake(t *testing.T) {
	for name, inner := range clientInterceptors() {
		simulateCase(t, name, func(t *testing.T, r *rig) {
			r.attempts(5)
			c := r.replica().client(stockRetry(), inner)
			wantText(t, c.charge().wantCode(codes.FailedPrecondition).err, "inside a retry interceptor")
			r.wantRuns(1)
		})
	}
	simulateCase(t, "under go-grpc-middleware v1", func(t *testing.T, r *rig) {
		// Its second attempt has this, spelt as it is.
		ctx := metadata.AppendToOutgoingContext(t.Context(), "x-retry-attempty", "1")
		wantText(t, r.replica().client(idempotency.UnaryClientInterceptor()).chargeIn(ctx).err, "inside a retry interceptor")
		r.wantRuns(0)
	})
	simulateCase(t, "unless the key is the caller's own", func(t *testing.T, r *rig) {
		r.attempts(1)
		c := r.replica().client(stockRetry(), idempotency.UnaryClientInterceptor())
		c.chargeIn(idempotency.ContextWithKey(t.Context(), "k")).wantReplay(1)
	})
}

func clientInterceptors() map[string]grpc.UnaryClientInterceptor {
	return map[string]grpc.UnaryClientInterceptor{
		"UnaryClientInterceptor": idempotency.UnaryClientInterceptor(),
		"RetryClientInterceptor": idempotency.RetryClientInterceptor(),
	}
}

var onlyCharge = selector.MatchFunc(func(_ context.Context, call interceptors.CallMeta) bool {
	return call.FullMethod() == chargeMethod
})

func TestClientUnderSelector(t *testing.T) {
	for name, interceptor := range clientInterceptors() {
		simulateCase(t, name, func(_ *testing.T, r *rig) {
			c := r.replica(idempotency.WithRequiredKey()).client(selector.UnaryClientInterceptor(interceptor, onlyCharge))
			c.charge().wantFresh(1)
			c.call(refundMethod, usualRequest()).wantRefusal(idempotency.ReasonKeyRequired)
			r.wantRuns(1)
		})
	}
}

func TestFailedCallIsResumedWithItsKey(t *testing.T) {
	for name, interceptor := range clientInterceptors() {
		simulateCase(t, name, func(t *testing.T, r *rig) {
			a := r.replica()
			c := a.client(interceptor)
			first := r.hold(func() result { return c.chargeIn(within(t, time.Second)) })
			key, _ := idempotency.KeyFromError(fmt.Errorf("pay: %w", (<-first.result).wantCode(codes.DeadlineExceeded).err))
			first.next <- failWith(nil)
			c.chargeIn(idempotency.ContextWithKey(t.Context(), key)).wantReplay(1)

			_ = a.listener.Close()
			key, _ = idempotency.KeyFromError(a.client(interceptor).charge("k").wantCode(codes.Unavailable).err)
			wantEqual(t, "the key of a transport error", key, "k")
		})
	}
	for _, err := range []error{nil, errDeclined} {
		_, ok := idempotency.KeyFromError(err)
		wantEqual(t, fmt.Sprint("found in ", err), ok, false)
	}
}

func TestContextWithKey(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		a := r.replica()
		c := a.client(idempotency.UnaryClientInterceptor())
		parent := keyed(t.Context(), "parent")
		own := idempotency.ContextWithKey(idempotency.ContextWithKey(parent, "earlier"), "k")

		a.charge("k").wantFresh(1)
		c.chargeIn(own).wantReplay(1)
		a.chargeIn(own).wantReplay(1)
		c.chargeIn(parent).wantFresh(2)

		for _, ctx := range []context.Context{
			idempotency.ContextWithKey(parent, ""), idempotency.ContextWithKey(parent, "é"), keyed(own, "a second key"),
		} {
			wantEqual(t, "the reason", idempotency.Reason(c.chargeIn(ctx).err), idempotency.ReasonKeyInvalid)
		}
		r.wantRuns(2)
	})
}

func TestKeyHeaderCanBeRenamed(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		opts := options{idempotency.WithKeyHeader("X-Request-Key"), idempotency.WithRequiredKey()}
		a := r.replica(opts...)
		wantText(t, a.charge().wantRefusal(idempotency.ReasonKeyRequired).err, "x-request-key")

		c := a.client(idempotency.UnaryClientInterceptor(opts...), idempotency.RetryClientInterceptor())
		call := r.hold(func() result { return c.chargeIn(idempotency.ContextWithKey(t.Context(), "k")) })
		md, _ := metadata.FromIncomingContext(call.ctx)
		wantEqual(t, "keys that the handler sees", len(md["x-request-key"])+len(md["idempotency-key"]), 0)
		call.finish(nil).wantFresh(1)
		a.chargeIn(metadata.AppendToOutgoingContext(t.Context(), "x-request-key", "k")).wantReplay(1)
	})
}

func TestBadClientOptionFailsEachCall(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		c := r.replica().client(idempotency.UnaryClientInterceptor(idempotency.WithKeyHeader("no spaces")))
		wantText(t, c.charge().wantCode(codes.FailedPrecondition).err, "WithKeyHeader")
		r.wantRuns(0)
	})
}
