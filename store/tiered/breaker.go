package tiered

import (
	"context"
	"errors"
	"time"

	"github.com/sony/gobreaker/v2"

	"github.com/idempotency/idempotency/internal/wait"
)

// BreakerState says whether calls are using the cache.
type BreakerState uint8

const (
	// BreakerClosed means that the cache is in use.
	BreakerClosed BreakerState = iota
	// BreakerHalfOpen means that the next call tests the cache, without waiting for it.
	BreakerHalfOpen
	// BreakerOpen means that calls go to the primary alone.
	BreakerOpen
)

// String returns "closed", "half-open" or "open".
func (b BreakerState) String() string {
	switch b {
	case BreakerClosed:
		return "closed"
	case BreakerHalfOpen:
		return "half-open"
	default:
		return "open"
	}
}

// Breaker returns the state of the cache's circuit breaker. It opens after five
// failures in a row, or once a fifth of the last ten seconds' calls (and at
// least 20) have failed, and closes when a test of the cache succeeds.
func (s *Store) Breaker() BreakerState {
	switch s.breaker.State() {
	case gobreaker.StateClosed:
		return BreakerClosed
	case gobreaker.StateHalfOpen:
		return BreakerHalfOpen
	default:
		return BreakerOpen
	}
}

var (
	errCallerLeft = errors.New("the caller left")
	errNoTime     = errors.New("the cache was too slow for the caller's deadline")
)

func newBreaker(cooldown time.Duration) *gobreaker.TwoStepCircuitBreaker[struct{}] {
	return gobreaker.NewTwoStepCircuitBreaker[struct{}](gobreaker.Settings{
		Timeout:      cooldown,
		Interval:     10 * time.Second,
		BucketPeriod: time.Second,
		ReadyToTrip: func(c gobreaker.Counts) bool {
			// One hung shard of a cluster fails many calls, but few in a row.
			return c.ConsecutiveFailures >= 5 || c.TotalFailures >= 20 && 4*c.TotalFailures >= c.TotalSuccesses
		},
		IsExcluded: func(err error) bool { return errors.Is(err, errCallerLeft) },
	})
}

// cacheCall is a read, or a write that returns no value.
type cacheCall func(context.Context) ([]byte, error)

// tryCache makes a call to the cache. cacheErr is why the cache failed, and is nil
// if it worked or the caller's context has ended.
func (s *Store) tryCache(ctx context.Context, call cacheCall) (value []byte, cacheErr error) {
	if ctx.Err() != nil {
		return nil, nil
	}
	value, err := s.callWithBreaker(ctx, call)
	switch {
	case err == nil:
		return value, nil
	case ctx.Err() != nil:
		return nil, nil
	default:
		return nil, err
	}
}

// callWithBreaker reports the call's result to the breaker. While the breaker is
// half-open, the call only tests the cache, and the caller does not wait for it.
func (s *Store) callWithBreaker(ctx context.Context, call cacheCall) ([]byte, error) {
	report, err := s.breaker.Allow()
	if err != nil {
		return nil, err
	}
	run := func(ctx context.Context) ([]byte, error) {
		limited, cancel := context.WithTimeout(ctx, s.cfg.timeout)
		defer cancel()
		value, err := call(limited)
		if err != nil && ctx.Err() != nil {
			report(errCallerLeft)
		} else {
			report(err)
		}
		return value, err
	}

	if s.breaker.State() != gobreaker.StateClosed {
		go run(context.WithoutCancel(ctx)) //nolint:errcheck // The breaker gets the result.
		return nil, gobreaker.ErrOpenState
	}
	if deadline, ok := ctx.Deadline(); ok {
		if maxWait := time.Until(deadline) / 4; maxWait < s.cfg.timeout {
			return waitFor(ctx, maxWait, run)
		}
	}
	return run(ctx)
}

// waitFor stops waiting after maxWait but lets the call go on, so that the
// breaker counts a failure only at the cache's timeout, not at a caller's short deadline.
func waitFor(ctx context.Context, maxWait time.Duration, call cacheCall) ([]byte, error) {
	limited, cancel := context.WithTimeout(ctx, maxWait)
	defer cancel()
	value, err := wait.For(limited, func() ([]byte, error) { return call(context.WithoutCancel(ctx)) })
	if err != nil && limited.Err() != nil && ctx.Err() == nil {
		return nil, errNoTime
	}
	return value, err
}
