package idempotency

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"iter"
	"time"

	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/idempotency/idempotency/store"
)

// State is where a key is in its life.
type State string

const (
	// StateAbsent is a key that is new, released or expired.
	StateAbsent State = "absent"
	// StateRunning is a key whose owner is alive.
	StateRunning State = "running"
	// StateUnknown is a key whose call may or may not have taken effect.
	StateUnknown State = "unknown"
	// StateDone is a key that has its answer.
	StateDone State = "done"
)

var (
	// ErrNotUnknown means that a key cannot be settled because it is not
	// unknown, or has changed since it was looked at.
	ErrNotUnknown = errors.New("the key is not unknown, or has changed since it was looked at")
	// ErrTooEarly means that a key's owner had not been silent for long enough,
	// when the key was looked at, for [NothingHappened] to be safe.
	ErrTooEarly = errors.New("the key's owner may only be slow")
)

// Entry is a key as an operator sees it at one moment.
type Entry struct {
	// Call has Attempt and Started only while the key is running or unknown.
	Call
	State State
	// ExpiresIn is the time until the key is new again.
	ExpiresIn time.Duration

	// Host is the server that claimed a running or unknown key.
	Host string
	// UnknownFor is the time since an unknown key's lease lapsed.
	UnknownFor time.Duration

	// A done key has one of Response, Status and Lost. Response has no type URL
	// if neither the record nor this program knows the method's response type.
	Response *anypb.Any
	Status   *status.Status
	// Lost says why the record cannot be read.
	Lost error

	record store.Record
	id     store.ID
}

// Inspect looks at one key. method is a full name, "/pkg.Service/Method". The
// key may be in any spelling that a client could have used.
func (g *Guard) Inspect(ctx context.Context, scope, method, key string) (Entry, error) {
	id := identify(scope, method, key)
	rec, err := g.get(ctx, id)
	if canonical, bad := parseKey(key); err == nil && rec.State == store.Absent && bad == nil && canonical != key {
		key, id = canonical, identify(scope, method, canonical)
		rec, err = g.get(ctx, id)
	}
	if err != nil {
		return Entry{}, fmt.Errorf("idempotency: inspect: %w", err)
	}
	return g.describe(id, rec, Call{Scope: scope, Method: method, Key: key}), nil
}

const listPage = 500

// UnknownKeys lists the keys whose outcome is unknown, in no order, and ends
// after the first error. It reads the store a page at a time, as the loop goes
// on, and keys may be settled meanwhile.
func (g *Guard) UnknownKeys(ctx context.Context) iter.Seq2[Entry, error] {
	return func(yield func(Entry, error) bool) {
		seen := map[store.ID]bool{} // a scan may repeat itself
		for q, more := (store.Query{Limit: listPage, HeldOnly: true}), true; more; more = q.Cursor != "" {
			pageCtx, cancel := context.WithTimeout(ctx, g.storeTimeout)
			page, err := g.store.Scan(pageCtx, q)
			cancel()
			if err != nil {
				yield(Entry{}, fmt.Errorf("idempotency: list unknown keys: %w", err))
				return
			}
			for _, found := range page.Entries {
				if e := g.describe(found.ID, found.Record, Call{}); e.State == StateUnknown && !seen[e.id] {
					if seen[e.id] = true; !yield(e, nil) {
						return
					}
				}
			}
			q.Cursor = page.Next
		}
	}
}

func (g *Guard) describe(id store.ID, rec store.Record, call Call) Entry {
	e := Entry{Call: call, State: StateDone, ExpiresIn: rec.TTL, record: rec, id: id}
	switch rec.State {
	case store.Held:
		var holder claimInfo
		if holder, e.Lost = decodeClaim(id, rec.Data); e.Lost != nil {
			break
		}
		e.Call = Call{Scope: holder.scope, Method: holder.method, Key: holder.key, Attempt: holder.attempt, Started: holder.started}
		e.State, e.Host = StateRunning, holder.host
		if rec.Lease <= 0 {
			e.State, e.UnknownFor = StateUnknown, -rec.Lease
		}
	case store.Done:
		g.describeAnswer(&e)
	default:
		e.State, e.ExpiresIn = StateAbsent, 0
	}
	e.ID = hex.EncodeToString(id[:])
	return e
}

func (g *Guard) describeAnswer(e *Entry) {
	a, err := decodeAnswer(g.keys, e.id, e.record.Data, maxAnswerLimit)
	switch {
	case err != nil:
		e.Lost = err
	case a.lost:
		e.Lost = errNotKept
	case a.status != nil:
		e.Status = status.FromProto(a.status)
	default:
		e.Response = &anypb.Any{Value: append([]byte(nil), a.payload...)}
		if md := findMethod(e.Method, nil); md != nil && a.typeName == "" {
			a.typeName = md.Output().FullName()
		}
		if a.typeName != "" {
			e.Response.TypeUrl = "type.googleapis.com/" + string(a.typeName)
		}
	}
}

// Settle ends the doubt about an unknown key: [NothingHappened] releases it, so
// that a retry runs the handler, and [Succeeded] or [Failed] gives it its answer.
//
// Get e from [Guard.Inspect] or [Guard.UnknownKeys] first, and find out what
// happened afterwards. The verdict is applied only to the very claim that e saw,
// so it never changes a running or done record. The error is otherwise an
// [ErrNotUnknown], an [ErrTooEarly] or the store's.
func (g *Guard) Settle(ctx context.Context, e Entry, v Verdict) error {
	if err := g.settle(ctx, e, v); err != nil {
		return fmt.Errorf("idempotency: settle: %w", err)
	}
	return nil
}

func (g *Guard) settle(ctx context.Context, e Entry, v Verdict) error {
	start := time.Now()
	holder, err := decodeClaim(e.id, e.record.Data)
	if err != nil || e.record.State != store.Held || e.record.Lease > 0 {
		return ErrNotUnknown
	}
	if v, err = g.encodeVerdict(v, g.resolve(holder.method, nil), e.id, holder); err != nil {
		return err
	}

	next, why := store.Record{State: store.Done, TTL: holder.ttl, Data: v.record}, "resolved with an answer"
	switch {
	case v.cannotTell():
		return errors.New("the verdict is the zero value, which means that nobody can tell")
	case v.nothingHappened && !longSilent(e.record, holder):
		left := (holder.lease + e.record.Lease).Round(time.Millisecond)
		return fmt.Errorf("%w; look at the key again in %v, and then check what happened", ErrTooEarly, left)
	case v.nothingHappened:
		next, why = released(e.record.Version.Owner), "released, because nothing happened"
	}
	rec, err := g.put(ctx, e.id, e.record.Version, next)
	if errors.Is(err, store.ErrBusy) {
		return fmt.Errorf("%w: %w", ErrNotUnknown, err)
	}
	if err != nil {
		return err
	}
	if !rec.Is(next) {
		return ErrNotUnknown
	}
	g.publish(ctx, Event{
		Decision: Settled, Scope: holder.scope, Method: holder.method, Key: holder.key,
		Code: v.status.Code(), Why: why, Duration: time.Since(start), Size: len(v.record),
	})
	return nil
}
