package idempotency

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/idempotency/idempotency/internal/core"
	"github.com/idempotency/idempotency/internal/envelope"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/wire"
)

// config is what a list of options adds up to.
type config struct {
	policies policy.Set
	resumers map[string]core.Resumer // by method

	keyHeader    string
	storeTimeout time.Duration
	saveFirst    bool
	keys         envelope.Keys
	events
}

// newConfig returns a config with an error too.
func newConfig(opts []Option) (*config, error) {
	c := &config{keyHeader: KeyHeader, storeTimeout: 2 * time.Second, resumers: map[string]core.Resumer{}}
	c.policies.Named = map[string][]policy.Option{}
	var forAll []Option
	for _, opt := range opts {
		if opt.guard == nil {
			forAll = append(forAll, opt)
		} else if err := cmp.Or(opt.policy.Err, opt.guard(c)); err != nil {
			return c, fmt.Errorf("%s: %w", opt.policy.Name, err)
		}
	}
	var err error
	c.policies.All, err = policyOptions(forAll)
	if err != nil {
		return c, err
	}
	return c, c.policies.Check()
}

func guardOption(name string, err error, set func(*config)) Option {
	return Option{policy: policy.Option{Name: name, Err: err}, guard: func(c *config) error { set(c); return nil }}
}

func checkGiven(given bool) error {
	if !given {
		return errors.New("the argument is nil")
	}
	return nil
}

// WithKeyHeader names the metadata that carries the key, in any letter case.
// It is guard-wide. The default is [KeyHeader], which a server also reads when
// a call has nothing under name.
func WithKeyHeader(name string) Option {
	name, err := wire.HeaderName(name)
	return guardOption("WithKeyHeader", err, func(c *config) { c.keyHeader = name })
}

// WithStoreTimeout sets how long one store call may take. It is guard-wide, and
// the default is 2 seconds.
func WithStoreTimeout(d time.Duration) Option {
	return guardOption("WithStoreTimeout", policy.CheckDuration(d, time.Millisecond), func(c *config) { c.storeTimeout = d })
}

// WithSaveBeforeReply makes every caller wait until its answer is saved. By default
// an answer is sent while it is being saved, wherever that is safe. Use this on
// platforms that freeze a process after its response. It is guard-wide.
//
// It costs a first call one more round trip. A crash before the save still leaves the key
// unknown, but the caller has then had no answer. If the save fails, the caller gets its answer
// all the same. Without the option, a caller waits for the save only if:
//
//   - another attempt could take the key over, as under [WithRerun] or [WithReconcile];
//   - duplicates do not wait, or the store waits for replicas;
//   - the claim was last renewed over half a lease ago, or was found in another owner's hands;
//   - the call is one of [Do], or its handler has called [Complete];
//   - the handler did nothing, or left the key unknown;
//   - the server has 1,024 saves under way;
//   - the answer is over 1 MiB, or is over 64 KiB and would queue behind other large ones.
func WithSaveBeforeReply() Option {
	return guardOption("WithSaveBeforeReply", nil, func(c *config) { c.saveFirst = true })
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
// [WithEncryption], and keep the old one here for the longest TTL, and until no key from before
// is unknown. An answer whose key is missing is [ReasonResultLost]. It is guard-wide.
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

// WithObserver adds an observer. It is guard-wide. Calls that go straight to the
// handler, with no key or to a method that is off, are not reported.
func WithObserver(observe Observer) Option {
	return guardOption("WithObserver", checkGiven(observe != nil), func(c *config) {
		c.observers = append(c.observers, observe)
	})
}

// WithKeylessObserver calls observe before each call that runs with no key, and that
// [WithRequiredKey] would have refused. It is guard-wide, and is called as an
// [Observer] is. Use it to find the callers that still send no key.
func WithKeylessObserver(observe func(ctx context.Context, method string)) Option {
	return guardOption("WithKeylessObserver", checkGiven(observe != nil), func(c *config) {
		c.keyless = append(c.keyless, func(ctx context.Context, e Event) { observe(ctx, e.Method) })
	})
}

// WithLogger sets where failures that need a person are logged: a failed save, a
// key that is unknown, a lost result and, at most once a second, a store or a
// scope function that fails. It is guard-wide, and the default is [slog.Default].
func WithLogger(logger *slog.Logger) Option {
	return guardOption("WithLogger", checkGiven(logger != nil), func(c *config) { c.logger = logger })
}

// WithAuditLog writes each [Event] to logger at level Info. It is guard-wide.
func WithAuditLog(logger *slog.Logger) Option {
	return guardOption("WithAuditLog", checkGiven(logger != nil), func(c *config) { c.auditLog = logger })
}

// WithHashedLogs is for keys and scopes that carry personal data. For a key, a scope or a step,
// both logs then show the first 32 hex digits of its HMAC-SHA-256 under secret, which has at
// least 16 bytes. Observers still get them as they are. It is guard-wide.
func WithHashedLogs(secret []byte) Option {
	var err error
	if len(secret) < 16 {
		err = errors.New("the secret has fewer than 16 bytes")
	}
	return guardOption("WithHashedLogs", err, func(c *config) { c.hashSecret = bytes.Clone(secret) })
}
