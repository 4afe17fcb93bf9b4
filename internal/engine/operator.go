package engine

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/idempotency/idempotency/internal/envelope"
	"github.com/idempotency/idempotency/store"
)

// The errors of [Operator.Settle].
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
	// A done key has Answer, or else Lost says why it cannot be read. An unknown
	// key's Answer is the error that its handler ended with, if that can be read.
	Answer []byte
	Lost   error
	// Steps is those of a call that have a record, in the order in which they began.
	Steps []Entry

	seen look
}

// Operator inspects and settles keys. It holds none.
type Operator struct {
	store  *timedStore
	keys   envelope.Keys
	report func(context.Context, Event)
	// unsaved returns an answer that a caller has been sent and the store may lack.
	unsaved func(store.ID) store.Record
}

// Inspect looks at one call.
func (o *Operator) Inspect(ctx context.Context, key Identity) (Entry, error) {
	return o.inspect(ctx, key, key.callID())
}

// InspectID looks at the call or the step that has an ID. An answer does not say
// whose it is, so a done key comes without its identity.
func (o *Operator) InspectID(ctx context.Context, id store.ID) (Entry, error) {
	return o.inspect(ctx, Identity{}, id)
}

func (o *Operator) inspect(ctx context.Context, key Identity, id store.ID) (Entry, error) {
	e, err := o.get(ctx, key, id)
	if err != nil {
		return Entry{}, err
	}
	var paths []string
	index := stepIndex(o.store, o.keys, id)
	err = index.read(ctx, func(_ store.ID, entry []byte) error {
		_, more, err := readIndexEntry(entry)
		if paths = append(paths, more...); len(paths) > 10*MaxSteps {
			return errIndexUnreadable
		}
		return err
	})
	// Without the key to its index, the call itself can still be settled.
	if err != nil && !errors.Is(err, errIndexUnreadable) {
		return Entry{}, err
	}

	steps := make([]Entry, len(paths))
	var group errgroup.Group
	group.SetLimit(64)
	for i, path := range paths {
		group.Go(func() (err error) {
			step := e.Identity
			step.Step = path
			steps[i], err = o.get(ctx, step, stepID(id, path))
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return Entry{}, err
	}
	if steps = slices.DeleteFunc(steps, func(step Entry) bool { return step.State == StateAbsent }); len(steps) > 0 {
		e.Steps = steps
	}
	return e, nil
}

func (o *Operator) get(ctx context.Context, key Identity, id store.ID) (Entry, error) {
	rec := o.unsaved(id)
	if rec.State == store.Absent {
		var err error
		if rec, err = o.store.get(ctx, id); err != nil {
			return Entry{}, err
		}
	}
	return o.describe(key, id, rec), nil
}

const listPage = 500

// Unknown lists the unknown keys a page at a time, and ends after the first error.
func (o *Operator) Unknown(ctx context.Context) iter.Seq2[Entry, error] {
	return func(yield func(Entry, error) bool) {
		listed := map[store.ID]bool{} // a scan may repeat itself
		for q, more := (store.Query{Limit: listPage, HeldOnly: true}), true; more; more = q.Cursor != "" {
			pageCtx, cancel := context.WithTimeout(ctx, o.store.limit)
			page, err := o.store.Scan(pageCtx, q)
			cancel()
			if err != nil {
				yield(Entry{}, err)
				return
			}
			for _, found := range page.Entries {
				if e := o.describe(Identity{}, found.ID, found.Record); e.State == StateUnknown && !listed[e.ID] {
					if listed[e.ID] = true; !yield(e, nil) {
						return
					}
				}
			}
			q.Cursor = page.Next
		}
	}
}

func (o *Operator) describe(key Identity, id store.ID, rec store.Record) Entry {
	e := Entry{Claim: Claim{Identity: key, ID: id}, ExpiresIn: rec.TTL}
	seen := &e.seen
	switch seen.read(o.keys, id, rec, nil); seen.state {
	case free:
		e.State, e.ExpiresIn = StateAbsent, 0
	case running:
		e.State, e.Claim, e.Host = StateRunning, seen.claim.public(id), seen.claim.host
	case lapsed, silent:
		e.State, e.Claim, e.Host, e.UnknownFor = StateUnknown, seen.claim.public(id), seen.claim.host, -rec.Lease
		e.Cause, e.Answer = seen.claim.cause, seen.failure(o.keys, id)
	default:
		e.State, e.Answer, e.Lost = StateDone, seen.answer, seen.err
	}
	return e
}

// Settle applies a verdict to the very claim that e saw. An operator is a
// reconciler who came by without a retry, so the same rule decides.
func (o *Operator) Settle(ctx context.Context, e Entry, v Verdict) (err error) {
	if e.State != StateUnknown {
		return ErrNotUnknown
	}
	seen, events := e.seen, reporter{ctx, o.report, e.Identity, time.Now()}
	next, why := released(seen.record.Version.Owner), "released, because nothing happened"
	switch act, _ := decide(seen.state, Reconcile, true, v.Finding); act {
	case acquire:
	case adopt:
		next, why = store.Record{State: store.Done, TTL: seen.claim.ttl}, "resolved with an answer"
		if next.Data, err = sealAnswer(o.keys, e.ID, seen.sum, v.Answer); err != nil {
			return err
		}
	case await:
		left := (seen.claim.lease - e.UnknownFor).Round(time.Millisecond)
		return fmt.Errorf("%w; look at the key again in %v, and then check what happened", ErrTooEarly, left)
	default:
		return errors.New("the verdict is the zero value, which means that nobody can tell")
	}

	switch rec, err := o.store.put(ctx, e.ID, seen.record.Version, next); {
	case errors.Is(err, store.ErrBusy):
		return fmt.Errorf("%w: %w", ErrNotUnknown, err)
	case err != nil:
		return err
	case !rec.Is(next):
		return ErrNotUnknown
	}
	events.send(Event{Decision: Settled, Code: v.Code, Why: why, Size: len(next.Data)})
	return nil
}
