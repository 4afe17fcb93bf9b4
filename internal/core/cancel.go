package core

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/client"
	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/wire"
)

// Query asks about a key, and may cancel it.
type Query struct {
	Method, Key string
	// FirstSent is zero if it is not known.
	FirstSent time.Time
	// Age can only make the key older. It dates no key, since it may have gone stale on its way.
	Age    time.Duration
	Cancel bool
}

// date returns the earliest time that anything gives for the key, or zero if it is undated.
func (q *Query) date() (earliest time.Time) {
	now, age := time.Now(), q.Age
	for _, date := range []time.Time{q.FirstSent, client.DateOf(q.Key)} {
		if !date.IsZero() {
			// A date in the future is from a clock that is at least that far out.
			age = max(age, now.Sub(date).Abs())
			earliest = now.Add(-min(age, wire.MaxAge) - transitAllowance)
		}
	}
	return earliest
}

// Query answers the program's own query. Its error is a gRPC status, or wraps one.
func (g *Guard) Query(ctx context.Context, scope string, q Query) (engine.Entry, error) {
	keys, err := g.Policies.KeysOf(q.Method)
	if errors.Is(err, policy.ErrNotServed) {
		err = fmt.Errorf("%w; if it is an operation, name it with ForMethod, and give it to Check if that is called", err)
	}
	if err != nil {
		return engine.Entry{}, status.Errorf(codes.FailedPrecondition, "idempotency: %v", err)
	}
	if !isUsableText(scope) || !isUsableText(q.Key) {
		return engine.Entry{}, status.Error(codes.InvalidArgument, "idempotency: the scope and the key must each have 1 byte to 16 KiB")
	}
	entry, bad := g.query(ctx, scope, q, keys)
	switch {
	case bad == nil:
		return entry, nil
	case bad.cause == nil:
		return entry, bad.status.Err()
	default:
		return entry, fmt.Errorf("%w: %w", bad.status.Err(), bad.cause)
	}
}

// ServeQuery answers a caller's query about a key in its own scope. Its error is a gRPC status.
func (g *Guard) ServeQuery(ctx context.Context, q Query) (engine.Entry, error) {
	scope, bad := g.scopeOf(ctx, wire.Metadata(ctx))
	if bad != nil {
		return engine.Entry{}, bad.status.Err()
	}
	keys, err := g.Policies.KeysOf(q.Method)
	if err != nil {
		return engine.Entry{}, status.Errorf(codes.FailedPrecondition, "idempotency: %v", err)
	}
	// The key that such a caller has sent is not the one that counts. And an operation is the
	// server's own business, even in the caller's scope.
	if !keys.FromCallers {
		return engine.Entry{}, status.Errorf(codes.FailedPrecondition, "idempotency: the server makes the keys of %s itself", q.Method)
	}
	entry, bad := g.query(ctx, scope, q, keys)
	if bad != nil {
		return entry, bad.status.Err()
	}
	return entry, nil
}

func (g *Guard) query(ctx context.Context, scope string, q Query, keys policy.Keys) (entry engine.Entry, bad *refusal) {
	spellings, bad := spellingsOf(q.Key, keys.FromCallers)
	if bad != nil {
		return entry, bad
	}
	ask := engine.Query{Identity: engine.Identity{Scope: scope, Method: g.Policies.RecordName(q.Method)}, Policy: keys.Policy, FirstSent: q.date()}
	if q.Cancel {
		// It is stored as a plain error, so that every release replays it.
		st := usualStatuses()[engine.KeyCancelled]
		ask.Cancel = &engine.Verdict{Answer: newEncoder(Answer{Status: st}, 0, false), Code: uint32(st.Code())}
	}
	for _, ask.Key = range spellings {
		var err error
		entry, err = g.Engine.Query(ctx, ask)
		if err != nil {
			bad = &refusal{wire.WithReason(status.New(codes.Unavailable, "idempotency: the key could not be checked; ask again"), engine.StoreUnavailable), err}
			e := bad.event()
			e.Identity, e.Code = ask.Identity, uint32(codes.Unavailable)
			g.Report(ctx, e)
			return engine.Entry{}, bad
		}
		a, err := DecodeAnswer(entry.Answer)
		cancelled := err == nil && wire.ReasonOf(a.Status) == engine.KeyCancelled
		if !cancelled && entry.State != engine.StateAbsent {
			break
		}
	}
	if entry.State == engine.StateAbsent && ask.FirstSent.IsZero() {
		return engine.Entry{}, unusableKey("the key has no record, but may have run and been forgotten; " +
			"say when it was first sent, with both first_sent and age, or in Go with WithFirstSent")
	}
	return entry, nil
}

// spellingsOf returns each spelling under which a key may be kept. A caller's key is kept in its
// canonical form, and one that the server has made is kept as it is. That one comes last, so
// that Inspect, which prefers it, never shows a key as cancelled whose other spelling has run.
func spellingsOf(key string, fromCaller bool) ([]string, *refusal) {
	canonical, err := wire.ParseKey(key)
	switch {
	case err != nil && fromCaller:
		return nil, badKey(engine.KeyInvalid, err.Error())
	case err != nil:
		return []string{key}, checkMadeKey(key)
	case fromCaller || canonical == key:
		return []string{canonical}, nil
	default:
		return []string{canonical, key}, nil
	}
}
