package idempotency

import (
	"context"
	"errors"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"google.golang.org/grpc"

	"github.com/idempotency/idempotency/internal/client"
)

// UnaryClientInterceptor returns an interceptor that gives each call a new
// UUID as its key, unless it has one from [ContextWithKey], its metadata or its
// key field. The key is kept across gRPC's built-in retries and those of any
// interceptor later in the chain. Placed after go-grpc-middleware's retry, it
// fails the second attempt instead of making a second key. Two other calls look the
// same, and fail too: one with no key that an interceptor makes inside a retried call,
// and one that forwards x-retry-attempt from a call with no key. It cannot notice a
// loop around the call: give that one key with [ContextWithKey].
//
// The key survives a later interceptor that replaces the outgoing metadata, unless
// the call also has per-call credentials of its own.
//
// The UUID holds its date, and each retry says how old it is, so that a server
// can tell when its store may have forgotten the first attempt. A refusal never
// resets that age, since a proxy may have sent a copy of the attempt to another server.
//
// A call that a guarded handler makes with its own context gets the same key on
// a rerun. If the rerun cannot be sure that it is the same call, it fails.
//
// If an option is bad, each call fails with an error that names it.
func UnaryClientInterceptor(opts ...Option) grpc.UnaryClientInterceptor {
	return newClient(opts).Intercept
}

// RetryClientInterceptor is [UnaryClientInterceptor] and go-grpc-middleware's
// retry in one, aware of the server's signals. It makes up to 5 attempts, on
// Unavailable and ResourceExhausted, with a jittered backoff that doubles from
// 100 ms to 6.4 s; opts change that. Whatever they say, it waits as long as the
// server asks, and never retries a stored answer or a call that has no key. Once
// a success has shown that a method is not guarded, or any reply that it is under
// [WithObserveOnly], it stops retrying that method, and says so in [slog.Default].
// It starts again when a success has the trailer idempotent-final, as a guard's has.
//
// To give it this package's options, put a [UnaryClientInterceptor] with them
// before it in the chain.
func RetryClientInterceptor(opts ...retry.CallOption) grpc.UnaryClientInterceptor {
	return newClient(nil).Retrying(opts...)
}

// StreamClientInterceptor is [UnaryClientInterceptor] for server streams. A stream
// that is not guarded refuses a key, so it adds one only where the method has a
// policy of its own, in its .proto file or from [ForMethod] among opts, or where
// the caller has given one.
//
// It does not retry. A retry with the key from [KeyFromError] gets the stream
// again from its first message. So do not add an interceptor that reopens a stream
// in the middle: the caller would get the first messages twice.
func StreamClientInterceptor(opts ...Option) grpc.StreamClientInterceptor {
	return newClient(opts).InterceptStream
}

func newClient(opts []Option) *client.Client {
	cfg, err := newConfig(opts)
	return &client.Client{Policies: &cfg.policies, KeyHeader: cfg.keyHeader, Err: err, HasOptions: len(opts) > 0}
}

// ContextWithKey gives the caller's own key to one operation. Use it to keep a
// key across restarts, or to resume a call with the key from [KeyFromError]. It
// replaces any key that ctx had.
func ContextWithKey(ctx context.Context, key string) context.Context {
	return client.WithKey(ctx, key)
}

// KeyFromError returns the key of a call that failed in any way, and false if
// the call had none or did not pass through this package's client interceptors.
func KeyFromError(err error) (string, bool) {
	var keyed client.KeyedError
	ok := errors.As(err, &keyed)
	return keyed.Key, ok
}
