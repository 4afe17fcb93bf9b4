package idempotency

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"log/slog"
	"runtime/debug"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/idempotency/idempotency/internal/engine"
)

// Decision is the kind of an [Event].
type Decision string

// Each keyed call ends with exactly one of these, whose event is Final.
const (
	// Executed: the handler ran, and what it returned is the answer.
	Executed = Decision(engine.Executed)
	// Replayed: a duplicate got the first answer.
	Replayed = Decision(engine.Replayed)
	// Refused: the guard gave an error of its own.
	Refused = Decision(engine.Refused)
	// Released: the handler did nothing, and the key is as it was before.
	Released = Decision(engine.Released)
	// LeftUnknown: the handler ran, and may or may not have taken effect.
	LeftUnknown = Decision(engine.LeftUnknown)
)

// These happen during a call, after it, or outside any.
const (
	// Waited: a duplicate waited for another attempt.
	Waited = Decision(engine.Waited)
	// TakenOver: an unknown key is being run again.
	TakenOver = Decision(engine.TakenOver)
	// Settled: a reconciler or an operator ended the doubt about a key. idemctl is another
	// process, and prints an audit line of its own.
	Settled = Decision(engine.Settled)
	// Resumed: a server is running a call that no caller has come back for. The run then
	// ends with a Final event, as a call does.
	Resumed = Decision(engine.Resumed)
	// ResumeFailed: a server could not look for such calls, or could not run one. Err says why.
	ResumeFailed = Decision(engine.ResumeFailed)
	// GaveUp: no server will resume the call until an operator has settled it, or its Step.
	GaveUp = Decision(engine.GaveUp)
	// Cancelled: a key that had not run was cancelled. See [Guard.Cancel]. One that may have been
	// forgotten gives LeftUnknown instead, and a failure of the store Refused. None is Final.
	Cancelled = Decision(engine.CancelledKey)
	// SaveFailed: how a handler ended could not be recorded, for now or for good.
	SaveFailed = Decision(engine.SaveFailed)
	// SavedLate: an answer was saved after a SaveFailed.
	SavedLate = Decision(engine.SavedLate)
	// CacheBypassed: a tiered store went on without its cache.
	CacheBypassed = Decision(engine.CacheBypassed)
	// RecordsLost: the store has lost records, or may have. Err says how, and what
	// this server has put back. It comes once for each loss, with the server's next
	// keyed call, which it need not concern.
	RecordsLost = Decision(engine.RecordsLost)
)

// Event is one decision of the guard. It never holds a request or a response.
//
// The audit log writes it with the message "idempotency decision", and the fields method, scope,
// key, decision, why and duration. It adds observed, step, code, reason, cause, needs_operator and
// error where they apply. The failure log has the same fields.
type Event struct {
	Decision Decision
	// Final marks the event that ends its call.
	Final bool
	// Scope and Key are empty if the call was refused before they were known.
	Scope, Method, Key string
	// Step is the path of the step that the event is about, if any. A step ends
	// with one of the decisions that end a call, but its event is not Final.
	Step string
	// Why is a sentence for people. Its wording may change.
	Why string
	// Reason is the one that the caller gets, if any.
	Reason RefusalReason
	// Code is the code that the caller gets, or that a key was settled with.
	Code codes.Code
	// Cause is why the key is unknown, where Reason says that it is. NeedsOperator
	// says that no retry is going to settle it.
	Cause         Cause
	NeedsOperator bool
	// Err is the failure behind the decision, such as the store's. It is never
	// the handler's error.
	Err error
	// Duration is the time since the call began; for Waited, the wait.
	Duration time.Duration
	// Size is the length of the stored answer, where there is one.
	Size int
	// Observed says that the call ran under [WithObserveOnly], and that the event is only
	// what would have happened. It comes after the call, from another goroutine. Code is the
	// handler's own wherever the handler would have run.
	Observed bool
}

// Observer is told of each decision, with the call's context, which may have
// ended. It is called from many goroutines, and holds up the call while it runs.
// A panic in it is logged, and changes nothing for the call.
type Observer func(context.Context, Event)

// events sends a guard's events to its logs and observers.
type events struct {
	observers  []Observer
	keyless    []Observer   // whose events have only a Method
	logger     *slog.Logger // nil for slog.Default
	auditLog   *slog.Logger
	hashSecret []byte

	lastOutageLog atomic.Int64 // Unix seconds
}

func (ev *events) publish(ctx context.Context, from engine.Event) {
	e := Event{
		Decision: Decision(from.Decision), Final: from.Final, Scope: from.Scope, Method: from.Method, Key: from.Key, Step: from.Step,
		Why: from.Why, Reason: RefusalReason(from.Reason), Code: codes.Code(from.Code), Err: from.Err,
		Duration: from.Duration, Size: from.Size, Cause: Cause(from.Cause), NeedsOperator: from.NeedsOperator, Observed: from.Observed,
	}
	if from.Panicked {
		e.Code = codes.Unknown
	}
	ev.shield(ctx, e, ev.log)
	for _, observe := range ev.observers {
		ev.shield(ctx, e, observe)
	}
}

func (ev *events) reportKeyless(ctx context.Context, method string) {
	for _, observe := range ev.keyless {
		ev.shield(ctx, Event{Method: method}, observe)
	}
}

// shield keeps a panic in an observer or a log handler away from the key and the
// caller. Some events come from goroutines of the guard's own, where it would
// end the process.
func (ev *events) shield(ctx context.Context, e Event, observe Observer) {
	defer func() {
		if p := recover(); p != nil {
			defer func() { _ = recover() }() // the logger may be what panics
			ev.failureLog().ErrorContext(ctx, "idempotency: an observer panicked",
				"decision", string(e.Decision), "panic", fmt.Sprint(p), "stack", string(debug.Stack()))
		}
	}()
	observe(ctx, e)
}

func (ev *events) failureLog() *slog.Logger { return cmp.Or(ev.logger, slog.Default()) }

func worthLogging(e Event) bool {
	return e.Decision == SaveFailed || e.Decision == LeftUnknown || e.Reason == ReasonOutcomeUnknown ||
		e.Decision == GaveUp || e.Decision == ResumeFailed || e.Decision == Refused && e.Err != nil
}

func (ev *events) log(ctx context.Context, e Event) {
	if ev.auditLog != nil {
		ev.logTo(ctx, ev.auditLog, slog.LevelInfo, "idempotency decision", e)
	}
	if e.Observed || !worthLogging(e) {
		return
	}
	level, message := slog.LevelError, "idempotency: an outcome was not saved"
	switch {
	case e.Decision == SaveFailed:
	case e.Decision == GaveUp:
		message = "idempotency: a call is no longer being resumed, and needs an operator"
	case e.Decision == LeftUnknown || e.Reason == ReasonOutcomeUnknown:
		level, message = slog.LevelWarn, "idempotency: a call's outcome is unknown"
	case e.Reason == ReasonResultLost:
		message = "idempotency: a stored answer cannot be replayed"
	default:
		// An outage fails every call alike.
		now := time.Now().Unix()
		if ev.lastOutageLog.Swap(now) == now {
			return
		}
		message = "idempotency: calls are being refused"
		if e.Decision == ResumeFailed {
			message = "idempotency: calls are not being resumed"
		}
	}
	ev.logTo(ctx, ev.failureLog(), level, message, e)
}

func (ev *events) logTo(ctx context.Context, logger *slog.Logger, level slog.Level, message string, e Event) {
	if !logger.Enabled(ctx, level) {
		return
	}
	attrs := append(make([]slog.Attr, 0, 9),
		slog.String("method", e.Method),
		slog.String("scope", ev.forLog(e.Scope)),
		slog.String("key", ev.forLog(e.Key)),
		slog.String("decision", string(e.Decision)),
		slog.String("why", e.Why),
		slog.Duration("duration", e.Duration),
	)
	if e.Observed {
		attrs = append(attrs, slog.Bool("observed", true))
	}
	if e.Step != "" {
		attrs = append(attrs, slog.String("step", ev.forLog(e.Step)))
	}
	if e.Final || e.Decision == Settled {
		attrs = append(attrs, slog.String("code", e.Code.String()))
	}
	if e.Reason != "" {
		attrs = append(attrs, slog.String("reason", string(e.Reason)))
	}
	if e.Cause != "" {
		attrs = append(attrs, slog.String("cause", string(e.Cause)), slog.Bool("needs_operator", e.NeedsOperator))
	}
	if e.Err != nil {
		attrs = append(attrs, slog.String("error", e.Err.Error()))
	}
	logger.LogAttrs(ctx, level, message, attrs...)
}

func (ev *events) forLog(text string) string {
	if ev.hashSecret == nil || text == "" {
		return text
	}
	mac := hmac.New(sha256.New, ev.hashSecret)
	mac.Write([]byte(text))
	return hex.EncodeToString(mac.Sum(nil)[:16])
}
