package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/idempotency/idempotency/store"
)

// The errors of [Engine.Settle].
var (
	ErrNotUnknown = errors.New("the key is not unknown, or has changed since it was looked at")
	ErrTooEarly   = errors.New("the key's owner may only be slow")
)

// State is where a key is in its life. The values are the public ones.
type State string

// The states.
const (
	StateAbsent  State = "absent"
	StateRunning State = "running"
	StateUnknown State = "unknown"
	StateDone    State = "done"
)

// Entry is a key as an operator sees it at one moment.
type Entry struct {
	// Claim has a Number and a start only while the key is running or unknown.
	Claim
	State                 State
	ExpiresIn, UnknownFor time.Duration
	Host                  string
	Cause                 Cause
	ResultType            string
	// Resumable says that the claim has its request, and GaveUp that only an operator can help.
	Resumable, GaveUp bool
	// StepsExpired says that an unknown call has, or may have, taken steps that are no longer known.
	StepsExpired bool
	// StepsMissed says that a run has stopped because it did not reach steps that another build took.
	StepsMissed bool
	Resumes     int
	// Undoing is the error of a call whose steps are being undone, if that can be read.
	Undoing []byte
	// A done key has Answer, or else Lost says why it cannot be read. An unknown
	// key's Answer is the error that its handler ended with, if that can be read.
	Answer []byte
	Lost   error
	// Steps is those of a call that have a record, in the order in which they began.
	Steps []Entry

	seen snapshot
}

// Inspect looks at one call.
func (e *Engine) Inspect(ctx context.Context, key Identity) (Entry, error) {
	return e.inspect(ctx, key, key.callID())
}

// InspectID looks at the call or the step that has an ID. An answer does not say
// whose it is, so a done key comes without its identity.
func (e *Engine) InspectID(ctx context.Context, id store.ID) (Entry, error) {
	return e.inspect(ctx, Identity{}, id)
}

func (e *Engine) inspect(ctx context.Context, key Identity, id store.ID) (Entry, error) {
	st := e.storeFor(ctx, key, time.Now())
	entry, err := e.get(ctx, st, key, id)
	if err != nil {
		return Entry{}, err
	}
	paths, err := e.readIndex(ctx, st, id)
	// Without the key to its index, the call itself can still be settled.
	if err != nil && !errors.Is(err, errIndexUnreadable) {
		return Entry{}, err
	}
	steps, err := e.getSteps(ctx, st, entry.Identity, id, paths)
	if err != nil {
		return Entry{}, err
	}
	steps = slices.DeleteFunc(steps, func(step Entry) bool { return step.State == StateAbsent || isNeedlessCorrection(step, entry) })
	if len(steps) > 0 {
		entry.Steps = steps
	}
	return entry, nil
}

// isNeedlessCorrection reports whether step asks for a result that no run will read, since its call
// is over. Unlike any other unknown step, it stands for no effect that is in doubt.
func isNeedlessCorrection(step, call Entry) bool {
	return step.Cause == CauseUnreadable && (call.State == StateDone || call.State == StateAbsent)
}

// readIndex returns the paths that a call's index lists, even after an error.
func (e *Engine) readIndex(ctx context.Context, st storeClient, call store.ID) (paths []string, _ error) {
	index := indexJournal(st, e.keys, call)
	err := index.read(ctx, func(_ store.ID, data []byte) error {
		entry, err := readIndexEntry(data)
		paths = append(paths, entry.paths...)
		if len(paths) > 10*MaxSteps {
			return errIndexUnreadable
		}
		return err
	})
	return paths, err
}

func (e *Engine) getSteps(ctx context.Context, st storeClient, key Identity, call store.ID, paths []string) ([]Entry, error) {
	steps := make([]Entry, len(paths))
	var group errgroup.Group
	group.SetLimit(64)
	for i, path := range paths {
		group.Go(func() (err error) {
			step := key
			step.Step = path
			steps[i], err = e.get(ctx, st, step, StepID(call, path))
			return err
		})
	}
	return steps, group.Wait()
}

func (e *Engine) get(ctx context.Context, st storeClient, key Identity, id store.ID) (Entry, error) {
	rec := e.saver.unsavedAnswer(id)
	if rec.State == store.Absent {
		var err error
		rec, err = st.get(ctx, id)
		if err != nil {
			return Entry{}, err
		}
	}
	return e.describe(key, id, rec), nil
}

const listPage = 500

// Unknown lists the unknown keys a page at a time, and ends after the first error.
func (e *Engine) Unknown(ctx context.Context) iter.Seq2[Entry, error] {
	return func(yield func(Entry, error) bool) {
		listed := map[store.ID]bool{} // a scan may repeat itself
		err := e.scan(ctx, store.Query{HeldOnly: true}, func(found store.Entry) bool {
			entry := e.describe(Identity{}, found.ID, found.Record)
			if entry.State != StateUnknown || listed[entry.ID] {
				return true
			}
			listed[entry.ID] = true
			if entry.Cause == CauseUnreadable {
				key := entry.Identity
				key.Step = ""
				call, err := e.get(ctx, e.storeFor(ctx, key, time.Now()), key, key.callID())
				if err == nil && isNeedlessCorrection(entry, call) { // After an error, it is listed.
					return true
				}
			}
			return yield(entry, nil)
		})
		if err != nil {
			yield(Entry{}, err)
		}
	}
}

// scan visits the records that q asks for, until visit reports false.
func (e *Engine) scan(ctx context.Context, q store.Query, visit func(store.Entry) bool) error {
	for q.Limit = listPage; ; {
		pageCtx, cancel := context.WithTimeout(ctx, e.storeTimeout)
		page, err := e.store.Scan(pageCtx, q)
		cancel()
		if err != nil {
			return err
		}
		for _, found := range page.Entries {
			if !visit(found) {
				return nil
			}
		}
		if page.Next == "" {
			return nil
		}
		q.Cursor = page.Next
	}
}

func (e *Engine) describe(key Identity, id store.ID, rec store.Record) Entry {
	entry := Entry{Claim: Claim{Identity: key, ID: id}, ExpiresIn: rec.TTL, seen: newSnapshot(e.keys, id, rec, nil)}
	seen := &entry.seen
	if c := &seen.claim; c.request != nil || c.undoing != nil {
		entry.Resumable, entry.Resumes, entry.GaveUp = c.request != nil, c.resumes, c.request != nil && c.reported == cmp.Or(c.blocked, "!") && seen.state != running
		_, entry.Undoing, _ = openAnswer(e.keys, id, c.undoing)
	}
	switch seen.state {
	case free:
		entry.State, entry.ExpiresIn = StateAbsent, 0
	case running:
		entry.State, entry.Claim, entry.Host = StateRunning, seen.claim.public(id), seen.claim.host
	case unfinished, lapsed, silent:
		entry.State, entry.Claim, entry.Host, entry.UnknownFor = StateUnknown, seen.claim.public(id), seen.claim.host, -rec.Lease
		entry.ResultType, entry.StepsExpired = seen.claim.resultType, seen.claim.stepsMayHaveExpired()
		entry.StepsMissed = seen.claim.omissions != nil && seen.claim.stoppedBuilds != nil
		entry.Cause, entry.Answer = seen.claim.cause, seen.failure(e.keys, id)
	default:
		entry.State, entry.Answer, entry.Lost = StateDone, seen.answer, seen.err
	}
	return entry
}

// Settle applies a verdict to the very claim that entry saw. The rule is the one for
// a reconciler's verdict.
func (e *Engine) Settle(ctx context.Context, entry Entry, v Verdict) (err error) {
	if entry.State != StateUnknown || entry.seen.state == free { // The latter is from Query, and has no claim.
		return ErrNotUnknown
	}
	seen, st := entry.seen, e.storeFor(ctx, entry.Identity, time.Now())
	if v.Finding == FoundAnswer && v.Code != 0 && IsUndo(entry.Step) {
		return errors.New("only success finishes an undo; if it has not happened, release it so that it is tried again")
	}
	if v.Finding == FoundNothing && entry.Cause == CauseUnreadable {
		return errors.New("the step has finished, and only its result cannot be read; give it a result")
	}
	if seen.state == unfinished {
		seen.state = silent // Its owner has ended, and has no effect on its way.
	}
	var next store.Record
	why := "released, because nothing happened"
	switch act, _ := decide(seen.state, Reconcile, true, v.Finding); act {
	case acquire:
		next, err = e.releaseOf(ctx, entry)
		if next.State == store.Held {
			why = "released, to go on from its finished steps"
		}
	case saveVerdict:
		next, why = store.Record{State: store.Done, TTL: seen.claim.ttl}, "resolved with an answer"
		next.Data, err = sealAnswer(e.keys, entry.ID, seen.sum, v.Answer)
	case await:
		left := (seen.claim.lease - entry.UnknownFor).Round(time.Millisecond)
		return fmt.Errorf("%w; look at the key again in %v, and then check what happened", ErrTooEarly, left)
	default:
		return errors.New("the verdict is the zero value, which means that nobody can tell")
	}

	if err != nil {
		return err
	}

	rec, err := e.saver.saveVerdict(ctx, st, entry.ID, &seen, next)
	switch {
	case errors.Is(err, store.ErrBusy):
		return fmt.Errorf("%w: %w", ErrNotUnknown, err)
	case err != nil:
		return err
	case !rec.Is(next):
		return ErrNotUnknown
	}
	st.events.send(Event{Decision: Settled, Code: v.Code, Why: why, Size: len(next.Data)})
	return nil
}

// releaseOf returns the record that lets a retry run an unknown key. A call that has steps, may
// have had, or is to be resumed, becomes unfinished instead of free. So it stays listed, and no
// step runs twice.
func (e *Engine) releaseOf(ctx context.Context, entry Entry) (store.Record, error) {
	was, c := entry.seen.record, entry.seen.claim
	// The steps that the store may have lost stay in doubt, although the call may go on.
	lostSteps := c.historyLost && time.Since(c.historyFrom) < c.stepsTTL()
	if !lostSteps && c.cause != CauseUnfinished && c.request == nil && c.undoing == nil && !c.stepsMayHaveExpired() {
		now, err := e.inspect(ctx, entry.Identity, entry.ID)
		if err != nil || len(now.Steps) == 0 {
			return released(was.Version.Owner), err
		}
	}
	if !c.series.known() {
		c.series = series{was.Version.Owner, c.started}
		if lostSteps {
			c.series.since = c.historyFrom
		}
	}
	if c.forgotten || c.historyLost {
		c.historyFrom = time.Now()
	}
	c.allowedOmissions = slices.Concat(c.allowedOmissions, c.omissions)
	c.historyLost, c.omissions, c.stoppedBuilds = false, nil, nil
	c.cause, c.failure, c.forgotten, c.blocked, c.reported, c.resumes = CauseUnfinished, nil, false, "", "", 0
	// The owner stays, so that it can still save its answer if it is only slow.
	return store.Record{State: store.Held, Version: newVersion(was.Version.Owner), TTL: max(was.TTL, c.ttl), Data: c.encode(entry.ID)}, nil
}
