package redisstore

import (
	"fmt"
	"log/slog"
	"time"
)

// Option configures a store.
type Option func(*config)

type config struct {
	prefix        string
	allowEviction bool
	replicas      int
	memory        int
	logger        *slog.Logger // nil for the default at the time of logging
	skipPause     bool
}

func newConfig(opts []Option) config {
	cfg := config{prefix: "idem:", memory: 64 << 20}
	for _, opt := range opts {
		opt(&cfg)
	}
	return cfg
}

func (c config) validate() error {
	switch {
	case c.replicas < 0:
		return fmt.Errorf("WithReplicas: %d is negative", c.replicas)
	case c.memory < 0:
		return fmt.Errorf("WithPutBackMemory: %d is negative", c.memory)
	}
	return nil
}

func (c config) joinWait() time.Duration {
	if c.skipPause {
		return 0
	}
	return joinWait
}

// WithPrefix sets what every Redis key starts with; a store's default is
// "idem:". Records under another prefix are not seen, so changing it makes
// every key look new.
func WithPrefix(prefix string) Option {
	return func(c *config) { c.prefix = prefix }
}

// WithEvictionRisk accepts a server that evicts keys when its memory is full,
// or that forbids the INFO command, if only in scripts. A call whose record was
// evicted runs again when it is retried. Without INFO, the store may also miss a
// restart or a failover.
func WithEvictionRisk() Option {
	return func(c *config) { c.allowEviction = true }
}

// WithReplicas makes claims and answers count only once n replicas have them,
// so that promoting one of those replicas loses none. It costs a round trip and
// the replication delay for each. While fewer than n replicas answer, new keys
// are refused, so give each master n + 1. [New] refuses a server that denies the WAIT command.
// The default is 0.
//
// Redis does not wait for replicas when a slot moves, so a failover just after
// resharding can still lose records.
func WithReplicas(n int) Option {
	return func(c *config) { c.replicas = n }
}

// WithPutBackMemory sets how many bytes the store may spend on remembering its
// recent writes, to put them back if Redis loses them. The default is 64 MiB.
// Three quarters hold the newest answers. An eighth holds the identities of
// older ones, whose retries get RESULT_LOST after a loss, and an eighth claims.
// Redis takes all servers' records back on one thread, so with many servers, less
// memory means a shorter wait for new keys.
//
// With 0 the store puts nothing back, and does not wait for other servers to do
// so. That is for tests that flush Redis in order to use their keys again.
func WithPutBackMemory(bytes int) Option {
	return func(c *config) { c.memory = bytes }
}

// WithLogger sets where the store reports that Redis has lost records, or has begun to evict
// them. In the report of a loss, answers, identities and claims count the records that were
// missing. The default is [slog.Default].
func WithLogger(logger *slog.Logger) Option {
	return func(c *config) { c.logger = logger }
}
