package idempotency

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/google/uuid"

	"github.com/idempotency/idempotency/internal/core"
	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/relay"
	"github.com/idempotency/idempotency/internal/wire"
	"github.com/idempotency/idempotency/store"
)

// State is where a key is in its life.
type State string

const (
	// StateAbsent is a key that is new, released or expired.
	StateAbsent = State(engine.StateAbsent)
	// StateRunning is a key whose owner is alive.
	StateRunning = State(engine.StateRunning)
	// StateUnknown is a key whose call may or may not have taken effect.
	StateUnknown = State(engine.StateUnknown)
	// StateDone is a key that has its answer.
	StateDone = State(engine.StateDone)
)

// Cause is why a key is unknown.
type Cause string

const (
	// CauseCrash is a lease that lapsed: the server died, froze or lost the store.
	CauseCrash = Cause(engine.CauseCrash)
	// CauseError is a handler's error that only says that something broke, such as
	// Unavailable.
	CauseError = Cause(engine.CauseError)
	// CauseDoubt is [OutcomeUnknown], a downstream call that was in doubt, a step that needs an
	// operator, or a rerun that could contradict an earlier run.
	CauseDoubt = Cause(engine.CauseDoubt)
	// CauseCancelled is a handler that failed after its context had ended.
	CauseCancelled = Cause(engine.CauseCancelled)
	// CausePanic is a handler that panicked.
	CausePanic = Cause(engine.CausePanic)
	// CauseForgotten is a retry that found no record, and is older than the TTL or
	// than a loss of the store's. Started is about when it was first sent.
	CauseForgotten = Cause(engine.CauseForgotten)
	// CauseRolledBack is a handler that succeeded, although the transaction that it gave to
	// [Complete] did not commit.
	CauseRolledBack = Cause(engine.CauseRolledBack)
	// CauseUnfinished is a call that has finished steps, and whose handler has done nothing
	// else. Any retry runs it, under every policy, and goes on from there.
	CauseUnfinished = Cause(engine.CauseUnfinished)
	// CauseUnreadable is a key that stands in for a finished step whose result was too large,
	// or does not fit its type. Its name is the step's, then "%fix" and a number. Settle it
	// with the result that the step is to give.
	CauseUnreadable = Cause(engine.CauseUnreadable)
)

var (
	// ErrNotUnknown means that a key cannot be settled because it is not
	// unknown, or has changed since it was looked at.
	ErrNotUnknown = engine.ErrNotUnknown
	// ErrTooEarly means that a key's owner had not been silent for long enough,
	// when the key was looked at, for [NothingHappened] to be safe.
	ErrTooEarly = engine.ErrTooEarly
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
	// Cause is why a key is unknown. If its handler returned an error, Status has it.
	Cause Cause
	// ResultType describes the result that an unknown [Do] or [Step] must be given, such as
	// {"id":string,"cents":int} or "protobuf pkg.Receipt". It is empty if that is not known.
	ResultType string
	// Resumable says that servers resume the call, Resumes how often they have tried, and
	// GaveUp that they now wait for an operator. See [WithResume].
	Resumable, GaveUp bool
	Resumes           int
	// Undoing is the error that becomes the call's answer once its steps are undone. It is nil
	// unless that is under way. See [WithUndo].
	Undoing *status.Status

	// A done key has one of Response, JSON, Status and Lost. Response has no type URL
	// if neither the record nor this program knows the method's response type.
	Response *anypb.Any
	// JSON is a result of [Do] or [Step] that is not a protobuf message.
	JSON   json.RawMessage
	Status *status.Status
	// Messages is what a stream sent, in place of Response and before any Status. It
	// is nil for anything but a stream that is done.
	Messages []*anypb.Any
	// Lost says why the record cannot be read.
	Lost error

	// Steps is the call's steps that are running, unknown or done, each of which can
	// be settled. [Guard.UnknownKeys] leaves it empty, and lists unknown steps too.
	Steps []Entry
	// StepsExpired says that an unknown call is older than its TTL, and had steps or may have
	// had. They are not in Steps, and no retry can take a step. Give the call an answer.
	StepsExpired bool
	// StepsMissed says that an unknown call has stopped because a run did not reach steps that
	// another build took. [NothingHappened] lets it go on without them, so a step that a deploy has
	// renamed would run again. Roll back instead.
	StepsMissed bool

	seen engine.Entry
}

// Inspect looks at one key. method is a full name, "/pkg.Service/Method", or the
// one that [WithName] gave it. The key may be in any spelling that a client could have used.
func (g *Guard) Inspect(ctx context.Context, scope, method, key string) (Entry, error) {
	method = g.core.Policies.RecordName(method)
	e, err := g.core.Engine.Inspect(ctx, engine.Identity{Scope: scope, Method: method, Key: key})
	if canonical, bad := wire.ParseKey(key); e.State == engine.StateAbsent && e.Steps == nil && bad == nil && canonical != key {
		e, err = g.core.Engine.Inspect(ctx, engine.Identity{Scope: scope, Method: method, Key: canonical})
	}
	if err != nil {
		return Entry{}, fmt.Errorf("idempotency: inspect: %w", err)
	}
	return g.describe(e), nil
}

// InspectID looks at the call or the step whose [Call.ID] is id, in either letter
// case and with or without a UUID's hyphens. An answer does not say whose it is,
// so a key that is done comes with no scope, method or key.
func (g *Guard) InspectID(ctx context.Context, id string) (Entry, error) {
	parsed, err := uuid.Parse(strings.TrimSpace(id))
	if err != nil {
		return Entry{}, errors.New("idempotency: inspect: an ID is 32 hex digits")
	}
	e, err := g.core.Engine.InspectID(ctx, store.ID(parsed))
	if err != nil {
		return Entry{}, fmt.Errorf("idempotency: inspect: %w", err)
	}
	return g.describe(e), nil
}

// UnknownKeys lists the keys whose outcome is unknown, in no order, and ends
// after the first error. It reads the store a page at a time, as the loop goes
// on, and keys may be settled meanwhile. Unknown steps are listed too, with Step
// set. Give [Succeeded] the step's own result for those.
func (g *Guard) UnknownKeys(ctx context.Context) iter.Seq2[Entry, error] {
	return func(yield func(Entry, error) bool) {
		for e, err := range g.core.Engine.Unknown(ctx) {
			if err != nil {
				yield(Entry{}, fmt.Errorf("idempotency: list unknown keys: %w", err))
			} else if !yield(g.describe(e), nil) {
				return
			}
		}
	}
}

func (g *Guard) describe(seen engine.Entry) Entry {
	e := Entry{
		Call: callOf(seen.Claim), State: State(seen.State), ExpiresIn: seen.ExpiresIn,
		Host: seen.Host, UnknownFor: seen.UnknownFor, Cause: Cause(seen.Cause), ResultType: seen.ResultType, Lost: seen.Lost, seen: seen,
	}
	e.Resumable, e.GaveUp, e.Resumes = seen.Resumable, seen.GaveUp, seen.Resumes
	e.StepsExpired, e.StepsMissed = seen.StepsExpired, seen.StepsMissed
	if undoing, err := core.DecodeAnswer(seen.Undoing); err == nil {
		e.Undoing = undoing.Status
	}
	for _, step := range seen.Steps {
		e.Steps = append(e.Steps, g.describe(step))
	}
	if seen.Answer == nil {
		return e
	}
	a, err := core.DecodeAnswer(seen.Answer)
	var messages [][]byte
	if err == nil && a.Stream {
		messages, err = relay.Split(a.Bytes)
	}
	if err != nil {
		e.Lost = err
		return e
	}
	var typeURL string
	if output := g.core.Policies.ForRecord(e.Method)[0].Output; output != nil && a.Type == "" {
		a.Type = string(output.FullName())
	}
	if a.Type != "" {
		typeURL = "type.googleapis.com/" + a.Type
	}
	switch {
	case a.Status != nil:
		e.Status = a.Status
	case a.Type == core.JSONType:
		e.JSON = bytes.Clone(a.Bytes)
	case !a.Stream:
		e.Response = &anypb.Any{TypeUrl: typeURL, Value: bytes.Clone(a.Bytes)}
	}
	if a.Stream && e.State == StateDone {
		e.Messages = make([]*anypb.Any, len(messages))
		for i, m := range messages {
			e.Messages[i] = &anypb.Any{TypeUrl: typeURL, Value: bytes.Clone(m)}
		}
	}
	return e
}

// Settle ends the doubt about an unknown key: [NothingHappened] releases it, so
// that a retry runs the handler, and [Succeeded] or [Failed] gives it its answer. A call
// that has steps is never released: it becomes unfinished, which a retry runs too. A result
// must fit [Entry.ResultType].
//
// Get e from [Guard.Inspect] or [Guard.UnknownKeys] first, and find out what
// happened afterwards. The verdict is applied only to the very claim that e saw,
// so it never changes a running or done record. The error is otherwise an
// [ErrNotUnknown], an [ErrTooEarly] or the store's.
func (g *Guard) Settle(ctx context.Context, e Entry, v Verdict) error {
	var verdict engine.Verdict
	var err error
	for _, p := range g.core.Policies.ForRecord(e.seen.Method) { // the response may be any one's
		verdict, err = g.core.Verdict(v.v, p, e.seen.Step != "" || e.seen.ResultType != "", func(result any) (core.Answer, error) {
			if p.Streams && e.seen.Step == "" {
				return encodeStream(p, result)
			}
			if p.Output != nil && e.seen.Step == "" {
				return (&core.Protobuf{Policy: p}).Encode(result)
			}
			return encodeOperatorsResult(result, e.seen.ResultType)
		})
		if err == nil {
			break
		}
	}
	if err == nil {
		err = g.core.Engine.Settle(ctx, e.seen, verdict)
	}
	if err != nil {
		return fmt.Errorf("idempotency: settle: %w", err)
	}
	return nil
}

// Verdict is what a reconciler or an operator has found out about a call whose
// outcome was unknown. The zero Verdict means "cannot tell".
type Verdict struct{ v policy.Verdict }

// Succeeded is the verdict that the call took effect, and resp is its answer: the
// method's response, or the result of [Do] or [Step]. For a server stream, it is one
// message or a slice of them; "idemctl resolve" can give only one.
func Succeeded(resp any) Verdict {
	return Verdict{policy.Verdict{Finding: engine.FoundAnswer, Response: resp}}
}

// Failed is the verdict that the call failed for good, and st is its answer. For [Do] and
// [Step], [errors.Is] finds a sentinel whose text is st's message.
func Failed(st *status.Status) Verdict {
	if st.Code() == codes.OK {
		return Verdict{policy.Verdict{Err: errors.New("the status given to Failed is OK")}}
	}
	return Verdict{policy.Verdict{Finding: engine.FoundAnswer, Status: wire.WithoutReason(st)}}
}

// NothingHappened is the verdict that the call had no effect and may run again.
// It counts only if the owner had been silent for two leases when the key was
// looked at, since until then the effect may still be on its way.
func NothingHappened() Verdict { return Verdict{policy.Verdict{Finding: engine.FoundNothing}} }
