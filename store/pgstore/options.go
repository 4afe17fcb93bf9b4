package pgstore

import (
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"
	"unicode/utf8"
)

const (
	defaultTable = "idempotency_records"
	// PostgreSQL cuts a longer name short without an error.
	maxName  = 63
	maxTable = maxName - len("_answers")
)

// Option configures [New] and [Migrate]. Give both the same names; Migrate
// ignores the other options.
type Option func(*config)

type config struct {
	names
	sweepInterval time.Duration
	sweepBatch    int32
	logger        *slog.Logger
}

// WithSchema names the schema that holds the store: any text of up to 63 bytes,
// taken literally. By default, or if name is empty, the search path decides.
func WithSchema(name string) Option {
	return func(c *config) { c.schema = name }
}

// WithTable names the table of records: any text of 1 to 55 bytes, taken
// literally. The store's other objects have this name and a suffix. The default
// is idempotency_records.
func WithTable(name string) Option {
	return func(c *config) { c.table = name }
}

// WithSweepInterval sets the pause between background runs of [Store.Sweep].
// The default is a minute, and zero turns them off, for a scheduled job that
// calls Sweep instead. A sweep also moves into its record any answer that a
// handler committed just before its server died, so that it expires at its own TTL.
func WithSweepInterval(d time.Duration) Option {
	return func(c *config) { c.sweepInterval = d }
}

// WithSweepBatch sets how many rows a sweep deletes in one transaction. The
// default is 1,000.
func WithSweepBatch(rows int32) Option {
	return func(c *config) { c.sweepBatch = rows }
}

// WithLogger sets where a failed background sweep is reported. The default is
// [slog.Default].
func WithLogger(logger *slog.Logger) Option {
	return func(c *config) { c.logger = logger }
}

func newConfig(opts []Option) (config, error) {
	c := config{
		names:         names{table: defaultTable},
		sweepInterval: time.Minute,
		sweepBatch:    1000,
		logger:        slog.Default(),
	}
	for _, opt := range opts {
		opt(&c)
	}
	switch {
	case !isName(c.schema, maxName):
		return c, fmt.Errorf("WithSchema: %q is not text of at most %d bytes", c.schema, maxName)
	case c.table == "" || !isName(c.table, maxTable):
		return c, fmt.Errorf("WithTable: %q is not text of 1 to %d bytes", c.table, maxTable)
	case c.sweepInterval < 0:
		return c, fmt.Errorf("WithSweepInterval: %v is negative", c.sweepInterval)
	case c.sweepBatch <= 0:
		return c, fmt.Errorf("WithSweepBatch: %d is not positive", c.sweepBatch)
	case c.logger == nil:
		return c, errors.New("WithLogger: the logger is nil")
	}
	return c, nil
}

func isName(s string, limit int) bool {
	return len(s) <= limit && utf8.ValidString(s) && !strings.ContainsRune(s, 0)
}
