// Package idempotency makes a retried gRPC call run once.
//
// For one caller, method and key, the handler runs at most once and every retry
// gets the first answer, for as long as the store keeps the record. It runs
// again only where the method's owner has said that this is safe. When in
// doubt, the call is refused.
//
// A server makes a [Guard] with [New] and installs its interceptors. A client
// installs [RetryClientInterceptor], or [UnaryClientInterceptor] ahead of its
// own retries. A handler may say how it ended with [NotExecuted] and
// [OutcomeUnknown], and save its answer in its own transaction with [Complete].
package idempotency

//go:generate go run github.com/bufbuild/buf/cmd/buf@v1.75.0 generate
