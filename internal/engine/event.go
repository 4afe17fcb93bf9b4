package engine

import (
	"context"
	"time"

	"github.com/idempotency/idempotency/store"
)

// Decision is the kind of an event. The values are the public ones.
type Decision string

// The decisions.
const (
	Waited        Decision = "waited"
	TakenOver     Decision = "taken_over"
	Settled       Decision = "settled"
	CancelledKey  Decision = "cancelled"
	SaveFailed    Decision = "save_failed"
	SavedLate     Decision = "saved_late"
	CacheBypassed Decision = "cache_bypassed"
	Resumed       Decision = "resumed"
	ResumeFailed  Decision = "resume_failed"
	GaveUp        Decision = "gave_up"
	RecordsLost   Decision = "records_lost"
	// These end a call. The engine reports that only after a panic. Otherwise package
	// core does, since only it knows what the caller got.
	Executed    Decision = "executed"
	Replayed    Decision = "replayed"
	Released    Decision = "released"
	Refused     Decision = "refused"
	LeftUnknown Decision = "left_unknown"
)

// Event is something that happened to a key.
type Event struct {
	Identity
	Decision        Decision
	Final, Panicked bool
	Reason          Reason
	Cause           Cause
	NeedsOperator   bool
	Why             string
	Code            uint32
	Err             error
	Duration        time.Duration
	Size            int
	Observed        bool
}

// reporter sends one call's events. It may outlive the call, and keeps nothing
// of its request.
type reporter struct {
	ctx     context.Context
	report  func(context.Context, Event)
	about   Identity
	arrived time.Time
}

func (r *reporter) send(e Event) {
	e.Identity, e.Final = r.about, e.Panicked && r.about.Step == ""
	if e.Duration == 0 {
		e.Duration = time.Since(r.arrived)
	}
	r.report(r.ctx, e)
}

// sendNotices reports what a store has said beside its result.
func (r *reporter) sendNotices(notices []store.Notice) {
	for _, n := range notices {
		switch n.Kind {
		case store.CacheBypassed:
			r.send(Event{Decision: CacheBypassed, Why: "the cache did not answer", Err: n.Err})
		case store.RecordsLost:
			r.send(Event{Decision: RecordsLost, Why: "the store may have lost records, and this server has put back those that it had", Err: n.Err})
		}
	}
}
