package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/user"
	"strconv"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/store"
)

// settler applies verdicts to a store, and gives each failure its exit code.
type settler struct {
	store store.Store
	// guard writes and audits. dryRunGuard reads the same store, and does neither.
	guard, dryRunGuard *idempotency.Guard
	hasKeys            bool
}

// newSettler returns a settler that reads with any of keys and writes with the first.
func (a *app) newSettler(ctx context.Context, keys [][]byte) (*settler, error) {
	st, err := a.openStore(ctx)
	if err != nil {
		return nil, err
	}
	opts := []idempotency.Option{idempotency.WithAuditLog(a.auditLog())}
	if len(keys) > 0 {
		opts = append(opts, idempotency.WithEncryption(keys[0]))
	}
	s := &settler{store: st, hasKeys: len(keys) > 0}
	s.guard, err = a.newGuard(st, opts...)
	if err != nil {
		return nil, err
	}
	s.dryRunGuard, err = a.newGuard(readOnly{a.withProgress(st)}, idempotency.WithDecryptionKeys(keys...))
	return s, err
}

// readOnly is a store that accepts every write and makes none.
type readOnly struct{ store.Store }

func (readOnly) Put(_ context.Context, _ store.ID, _ store.Version, next store.Record) (store.Record, error) {
	return next, nil
}

// checkVerdict is a dry run of settle.
func (s *settler) checkVerdict(ctx context.Context, e idempotency.Entry, v idempotency.Verdict) error {
	switch err := s.dryRunGuard.Settle(ctx, e, v); {
	case errors.Is(err, idempotency.ErrTooEarly):
		return exitTooEarly.errorf("%w", errors.Unwrap(err))
	case err != nil:
		return exitUsage.errorf("%w", errors.Unwrap(err))
	}
	return nil
}

func (s *settler) settle(ctx context.Context, e idempotency.Entry, v idempotency.Verdict) error {
	switch err := s.guard.Settle(ctx, e, v); {
	case errors.Is(err, idempotency.ErrNotUnknown):
		return exitState.errorf("the key changed after it was looked at, so nothing was done to it; see idemctl show")
	case err != nil:
		return fmt.Errorf("%w; the change may or may not have been made, see idemctl show", err)
	}
	return nil
}

// auditLog writes a server's kind of audit line to stdout, and adds who acted.
func (a *app) auditLog() *slog.Logger {
	var handler slog.Handler = slog.NewTextHandler(a.stdout, nil) // which escapes as Go does
	if a.json {
		escape := func(_ []string, attr slog.Attr) slog.Attr {
			if attr.Value.Kind() == slog.KindString {
				attr.Value = slog.StringValue(text(attr.Value.String()))
			}
			return attr
		}
		handler = slog.NewJSONHandler(a.stdout, &slog.HandlerOptions{ReplaceAttr: escape})
	}
	name := "uid " + strconv.Itoa(os.Getuid()) // a container's user may have no name
	if u, err := user.Current(); err == nil {
		name = u.Username
	}
	logger := slog.New(handler).With("user", name)
	if invoker := a.getenv("SUDO_USER"); invoker != "" {
		logger = logger.With("sudo_user", invoker)
	}
	return logger
}
