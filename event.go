package idempotency

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
)

// Decision is the kind of an [Event].
type Decision string

// Each keyed call ends with exactly one of these, whose event is Final.
const (
	// Executed: the handler ran, and what it returned is the answer.
	Executed Decision = "executed"
	// Replayed: a duplicate got the first answer.
	Replayed Decision = "replayed"
	// Refused: the guard gave an error of its own.
	Refused Decision = "refused"
	// Released: the handler did nothing, and the key is as it was before.
	Released Decision = "released"
	// LeftUnknown: the handler ran, and may or may not have taken effect.
	LeftUnknown Decision = "left_unknown"
)

// These happen during a call, after it, or outside any.
const (
	// Waited: a duplicate waited for another attempt.
	Waited Decision = "waited"
	// TakenOver: an unknown key is being run again.
	TakenOver Decision = "taken_over"
	// Settled: a reconciler or an operator ended the doubt about a key.
	Settled Decision = "settled"
	// SaveFailed: how a handler ended could not be recorded, for now or for good.
	SaveFailed Decision = "save_failed"
	// SavedLate: an answer was saved after a SaveFailed.
	SavedLate Decision = "saved_late"
	// CacheBypassed: a tiered store went on without its cache.
	CacheBypassed Decision = "cache_bypassed"
)

// Event is one decision of the guard. It never holds a request or a response.
type Event struct {
	Decision Decision
	// Final marks the event that ends its call.
	Final bool
	// Scope and Key are empty if the call was refused before they were known.
	Scope, Method, Key string
	// Why is a sentence for people. Its wording may change.
	Why string
	// Reason is the one that the caller gets, if any.
	Reason RefusalReason
	// Code is the code that the caller gets, or that a key was settled with.
	Code codes.Code
	// Err is the failure behind the decision, such as the store's. It is never
	// the handler's error.
	Err error
	// Duration is the time since the call began; for Waited, the wait.
	Duration time.Duration
	// Size is the length of the stored answer, where there is one.
	Size int
}

// Observer is told of each decision, with the call's context, which may have
// ended. It is called from many goroutines, and holds up the call while it runs.
type Observer func(context.Context, Event)

// WithObserver adds an observer. It is guard-wide. Calls that go straight to the
// handler, with no key or to a method that is off, are not reported.
func WithObserver(observe Observer) Option {
	return guardOption("WithObserver", checkGiven(observe != nil), func(c *config) {
		c.observers = append(c.observers, observe)
	})
}

func (c *call) report(e Event) {
	if e.Final {
		c.endWait()
	}
	if !c.g.observed() && !needsPerson(&e) {
		return
	}
	e.Scope, e.Method, e.Key = c.scope, c.info.FullMethod, c.key
	if e.Duration == 0 {
		e.Duration = time.Since(c.start)
	}
	c.g.publish(c.ctx, e)
}

func (c *config) observed() bool { return len(c.observers) > 0 || c.auditLog != nil }

func (g *Guard) publish(ctx context.Context, e Event) {
	g.log(ctx, &e)
	for _, observe := range g.observers {
		observe(ctx, e)
	}
}
