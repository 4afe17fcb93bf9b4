package client

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/wait"
	"github.com/idempotency/idempotency/internal/wire"
)

const (
	defaultAttempts = 5
	firstBackoff    = 100 * time.Millisecond
	maxDoublings    = 6
	backoffJitter   = 0.3
)

// Retrying returns an interceptor that gives a call its key and retries it, by
// go-grpc-middleware's loop under the server's advice.
func (c *Client) Retrying(opts ...retry.CallOption) grpc.UnaryClientInterceptor {
	exponential := retry.BackoffExponentialWithJitter(firstBackoff, backoffJitter)
	retrying := retry.UnaryClientInterceptor(append([]retry.CallOption{
		retry.WithMax(defaultAttempts),
		retry.WithBackoff(func(ctx context.Context, attempt uint) time.Duration {
			notBefore := ctx.Value(attemptsKey{}).(*attempts).notBefore
			return max(exponential(ctx, min(attempt, maxDoublings+1)), time.Until(notBefore))
		}),
	}, opts...)...)

	var methods guardedMethods

	return func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		out := newOutgoing(ctx, method, req, cc, opts)
		if err := c.addKey(&out); err != nil {
			return err
		}
		if out.chosen == nil {
			return invoker(out.ctx, method, req, reply, cc, opts...)
		}
		a := &attempts{invoker: invoker, key: out.chosen, methods: &methods, at: endpoint{out.target, method}}
		a.call, a.stop = context.WithCancel(out.ctx)
		defer a.stop()
		err := retrying(context.WithValue(a.call, attemptsKey{}, a), method, out.req, reply, cc, a.invoke, out.opts...)
		return out.end(cmp.Or(a.final, err))
	}
}

type endpoint struct{ target, method string }

// guardedMethods remembers the methods whose latest success did not come through
// a guard, or that a server has since said it only observes. Retrying one would run it again.
type guardedMethods struct {
	unguarded sync.Map // endpoint to bool; an entry stays, so that the warning is given once
}

func (m *guardedMethods) mayRetry(at endpoint) bool {
	unguarded, _ := m.unguarded.Load(at)
	return unguarded != true
}

func (m *guardedMethods) note(ctx context.Context, at endpoint, guarded bool) {
	if guarded == m.mayRetry(at) {
		return
	}
	if _, warned := m.unguarded.Swap(at, !guarded); !warned {
		slog.WarnContext(ctx, "idempotency: the server does not guard this method, so it is no longer retried",
			"method", at.method, "target", at.target)
	}
}

type attemptsKey struct{}

// attempts is what the server has told one call so far.
type attempts struct {
	call      context.Context // without any per-retry timeout
	invoker   grpc.UnaryInvoker
	key       *chosen
	methods   *guardedMethods
	at        endpoint
	notBefore time.Time
	// stop ends the retry loop, whatever its options say, and final is why.
	stop  context.CancelFunc
	final error
}

func (a *attempts) invoke(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, opts ...grpc.CallOption) error {
	if a.final != nil { // With no backoff, the loop does not notice stop.
		return a.final
	}
	// Only a backoff of the user's own leaves any of this wait.
	if left := time.Until(a.notBefore); left > 0 {
		if wait.Sleep(a.call, left) != nil {
			return status.FromContextError(a.call.Err()).Err()
		}
		// A per-retry timeout has been running meanwhile.
		if deadline, ok := ctx.Deadline(); ok {
			md, _ := metadata.FromOutgoingContext(ctx)
			var cancel context.CancelFunc
			ctx, cancel = context.WithDeadline(metadata.NewOutgoingContext(a.call, md), deadline.Add(left))
			defer cancel()
		}
	}
	trailer, err := a.send(ctx, method, req, reply, cc, opts)
	if err == nil {
		a.methods.note(ctx, a.at, wire.IsFinal(trailer, err))
		return nil
	}
	if len(trailer[wire.ObservedTrailer]) > 0 {
		a.methods.note(ctx, a.at, false)
	}
	delay, again := serverAdvice(err, trailer)
	if !again || a.key.observed || !a.methods.mayRetry(a.at) {
		a.final = err
		a.stop()
	}
	a.notBefore = time.Now().Add(delay)
	return err
}

// send makes one attempt, and keeps the key's clock.
func (a *attempts) send(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, opts []grpc.CallOption) (trailer metadata.MD, err error) {
	if k := a.key; k.clock.age() != "" {
		// In metadata too, in case a later interceptor replaces the credentials.
		md, _ := metadata.FromOutgoingContext(ctx)
		ctx = withMetadata(ctx, md, k.header, k.key, k.clock)
	}
	defer a.key.clock.sent(time.Now())
	err = a.invoker(ctx, method, req, reply, cc, append(slices.Clip(opts), grpc.Trailer(&trailer))...)
	return trailer, err
}

// serverAdvice reads pushback as gRPC does, and RetryInfo.
func serverAdvice(err error, trailer metadata.MD) (delay time.Duration, again bool) {
	if wire.IsFinal(trailer, err) {
		return 0, false
	}
	if pushback := trailer[wire.PushbackTrailer]; len(pushback) > 0 {
		ms, err := strconv.ParseInt(pushback[0], 10, 32)
		if err != nil || ms < 0 || len(pushback) > 1 {
			return 0, false
		}
		delay = time.Duration(ms) * time.Millisecond
	}
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.RetryInfo); ok {
			delay = max(delay, info.GetRetryDelay().AsDuration())
		}
	}
	return delay, true
}
