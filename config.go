package idempotency

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/idempotency/idempotency/internal/envelope"
)

// config is what a list of options adds up to.
type config struct {
	all   []Option            // policy for all methods
	named map[string][]Option // policy by ForMethod's name

	keyHeader    string
	storeTimeout time.Duration
	keys         envelope.Keys
	observers    []Observer
	logger       *slog.Logger // nil for slog.Default
	auditLog     *slog.Logger
	hashSecret   []byte
}

func newConfig(opts []Option) (*config, error) {
	c := &config{named: map[string][]Option{}, keyHeader: KeyHeader, storeTimeout: 2 * time.Second}
	for _, opt := range opts {
		if opt.guard == nil {
			c.all = append(c.all, opt)
			continue
		}
		err := opt.err
		if err == nil {
			err = opt.guard(c)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", opt.name, err)
		}
	}
	if err := checkPolicyOptions(c.all); err != nil {
		return nil, err
	}
	return c, c.checkNames()
}

func checkPolicyOptions(opts []Option) error {
	for _, opt := range opts {
		switch {
		case opt.name == "":
			return errors.New("an Option is the zero value")
		case opt.policy == nil:
			return fmt.Errorf("%s cannot be set for one method or service", opt.name)
		case opt.err != nil:
			return fmt.Errorf("%s: %w", opt.name, opt.err)
		}
	}
	has := func(name string) bool {
		return slices.ContainsFunc(opts, func(opt Option) bool { return opt.name == name })
	}
	for _, pair := range [][2]string{{"WithRerun", "WithReconcile"}, {"WithKeyFunc", "WithKeyField"}} {
		if has(pair[0]) && has(pair[1]) {
			return fmt.Errorf("%s and %s exclude each other", pair[0], pair[1])
		}
	}
	return nil
}

func guardOption(name string, err error, set func(*config)) Option {
	return Option{name: name, err: err, guard: func(c *config) error { set(c); return nil }}
}

var headerName = regexp.MustCompile(`^[a-z0-9_.-]+$`)

// WithKeyHeader names the metadata that carries the key, in any letter case.
// It is guard-wide. The default is [KeyHeader], which a server also reads when
// a call has nothing under name.
func WithKeyHeader(name string) Option {
	name = strings.ToLower(strings.TrimSpace(name))
	var err error
	if !headerName.MatchString(name) || strings.HasPrefix(name, "grpc-") || strings.HasSuffix(name, "-bin") {
		err = fmt.Errorf("%q is not a name for text metadata", name)
	}
	return guardOption("WithKeyHeader", err, func(c *config) { c.keyHeader = name })
}

// WithStoreTimeout sets how long one store call may take. It is guard-wide, and
// the default is 2 seconds.
func WithStoreTimeout(d time.Duration) Option {
	return guardOption("WithStoreTimeout", checkDuration(d, time.Millisecond), func(c *config) { c.storeTimeout = d })
}

// WithEncryption encrypts stored answers with AES-256-GCM under key, which is
// 32 random bytes. Answers stored without encryption stay readable. Until a
// call has an answer, its scope, key and fingerprint are stored in the clear,
// for operators. It is guard-wide.
func WithEncryption(key []byte) Option {
	key = bytes.Clone(key)
	return guardOption("WithEncryption", checkKeys(key), func(c *config) {
		c.keys.Current = key
		c.keys.All = slices.Insert(c.keys.All, 0, key)
	})
}

// WithDecryptionKeys gives further keys that stored answers may be encrypted
// with. To rotate, first give every server the new key here; then move it to
// [WithEncryption], and keep the old one here for the longest TTL. An answer
// whose key is missing is [ReasonResultLost]. It is guard-wide.
func WithDecryptionKeys(keys ...[]byte) Option {
	return guardOption("WithDecryptionKeys", checkKeys(keys...), func(c *config) {
		for _, key := range keys {
			c.keys.All = append(c.keys.All, bytes.Clone(key))
		}
	})
}

func checkKeys(keys ...[]byte) error {
	for _, key := range keys {
		if len(key) != envelope.KeyLen {
			return fmt.Errorf("a key has %d bytes, not %d; decode it first if it is hex or base64", len(key), envelope.KeyLen)
		}
	}
	return nil
}
