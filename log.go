package idempotency

import (
	"bytes"
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"log/slog"
	"time"
)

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

// WithHashedLogs is for keys and scopes that carry personal data. Both logs then
// show the first 32 hex digits of their HMAC-SHA-256 under secret, which has at
// least 16 bytes. Observers still get them as they are. It is guard-wide.
func WithHashedLogs(secret []byte) Option {
	var err error
	if len(secret) < 16 {
		err = errors.New("the secret has fewer than 16 bytes")
	}
	return guardOption("WithHashedLogs", err, func(c *config) { c.hashSecret = bytes.Clone(secret) })
}

func needsPerson(e *Event) bool {
	return e.Decision == SaveFailed || e.Decision == LeftUnknown || e.Reason == ReasonOutcomeUnknown ||
		e.Decision == Refused && e.Err != nil
}

func (g *Guard) log(ctx context.Context, e *Event) {
	if g.auditLog != nil {
		g.logTo(ctx, g.auditLog, slog.LevelInfo, "idempotency decision", e)
	}
	if !needsPerson(e) {
		return
	}
	level, message := slog.LevelError, "idempotency: an outcome was not saved"
	switch {
	case e.Decision == SaveFailed:
	case e.Decision == LeftUnknown || e.Reason == ReasonOutcomeUnknown:
		level, message = slog.LevelWarn, "idempotency: a call's outcome is unknown"
	case e.Reason == ReasonResultLost:
		message = "idempotency: a stored answer cannot be replayed"
	default:
		// An outage fails every call alike.
		if now := time.Now().Unix(); g.lastOutageLog.Swap(now) == now {
			return
		}
		message = "idempotency: calls are being refused"
	}
	g.logTo(ctx, cmp.Or(g.logger, slog.Default()), level, message, e)
}

func (g *Guard) logTo(ctx context.Context, logger *slog.Logger, level slog.Level, message string, e *Event) {
	if !logger.Enabled(ctx, level) {
		return
	}
	attrs := append(make([]slog.Attr, 0, 9),
		slog.String("method", e.Method),
		slog.String("scope", g.forLog(e.Scope)),
		slog.String("key", g.forLog(e.Key)),
		slog.String("decision", string(e.Decision)),
		slog.String("why", e.Why),
		slog.Duration("duration", e.Duration),
	)
	if e.Final || e.Decision == Settled {
		attrs = append(attrs, slog.String("code", e.Code.String()))
	}
	if e.Reason != "" {
		attrs = append(attrs, slog.String("reason", string(e.Reason)))
	}
	if e.Err != nil {
		attrs = append(attrs, slog.String("error", e.Err.Error()))
	}
	logger.LogAttrs(ctx, level, message, attrs...)
}

func (g *Guard) forLog(text string) string {
	if g.hashSecret == nil || text == "" {
		return text
	}
	mac := hmac.New(sha256.New, g.hashSecret)
	mac.Write([]byte(text))
	return hex.EncodeToString(mac.Sum(nil)[:16])
}
