package tiered

import "time"

// Option configures [New]. No caller waits for an answer to be copied to the cache,
// until 1,024 copies or 16 MiB are under way.
type Option func(*config)

type config struct {
	timeout, cooldown time.Duration
}

// WithCacheTimeout sets how long the cache has for one read or write before that
// counts as a failure. However long it is, a caller waits for no more than a
// quarter of the time it has left. Zero or less keeps the default, 100 ms.
func WithCacheTimeout(d time.Duration) Option {
	return func(c *config) {
		if d > 0 {
			c.timeout = d
		}
	}
}

// WithBreakerCooldown sets how long a failing cache is left alone before it is
// tried again. Zero or less keeps the default, one second.
func WithBreakerCooldown(d time.Duration) Option {
	return func(c *config) {
		if d > 0 {
			c.cooldown = d
		}
	}
}
