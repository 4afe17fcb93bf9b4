package rig

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// Caller makes calls on one connection.
type Caller struct {
	T    *testing.T
	Conn *grpc.ClientConn
	// AfterCall is called after each call, so that a test can look at the store.
	AfterCall func()
}

// UsualRequest returns the request that Charge sends.
func UsualRequest() *testpb.Request { return &testpb.Request{Account: "alice", Amount: 100} }

// Charge sends the usual request to Charge, with no key if none is given.
func (c Caller) Charge(keys ...string) Result { return c.Call(ChargeMethod, UsualRequest(), keys...) }

// Call sends req to method, with each key as a value of the key's header.
func (c Caller) Call(method string, req any, keys ...string) Result {
	return c.Invoke(WithKeys(c.T.Context(), keys...), method, req)
}

// ChargeIn sends the usual request to Charge with ctx as it is.
func (c Caller) ChargeIn(ctx context.Context, opts ...grpc.CallOption) Result {
	return c.Invoke(ctx, ChargeMethod, UsualRequest(), opts...)
}

// ChargeWithin is Charge with a timeout.
func (c Caller) ChargeWithin(timeout time.Duration, key string) Result {
	return c.ChargeIn(WithTimeout(c.T, timeout, key))
}

// Invoke makes a unary call with ctx as it is.
func (c Caller) Invoke(ctx context.Context, method string, req any, opts ...grpc.CallOption) Result {
	res, start := Result{T: c.T, Resp: &testpb.Response{}}, time.Now()
	res.Err = c.Conn.Invoke(ctx, method, req, res.Resp, append(opts, grpc.Header(&res.Header), grpc.Trailer(&res.Trailer))...)
	res.took = time.Since(start)
	c.AfterCall()
	return res
}

// WithKeys sends the keys as they are, with no help from the library.
func WithKeys(ctx context.Context, keys ...string) context.Context {
	for _, key := range keys {
		ctx = metadata.AppendToOutgoingContext(ctx, "idempotency-key", key)
	}
	return ctx
}

// WithTimeout returns a context with a timeout and the given keys.
func WithTimeout(t *testing.T, timeout time.Duration, keys ...string) context.Context {
	ctx, cancel := context.WithTimeout(WithKeys(t.Context(), keys...), timeout)
	t.Cleanup(cancel)
	return ctx
}

// StockRetry returns go-grpc-middleware's retry interceptor, with four attempts.
func StockRetry(opts ...retry.CallOption) grpc.UnaryClientInterceptor {
	return retry.UnaryClientInterceptor(append(opts, retry.WithMax(4))...)
}

// Concurrently starts n calls at once, and returns a function that waits for them.
func Concurrently(n int, call func(i int) Result) func() []Result {
	var wg sync.WaitGroup
	results := make([]Result, n)
	for i := range results {
		wg.Go(func() { results[i] = call(i) })
	}
	return func() []Result { wg.Wait(); return results }
}
