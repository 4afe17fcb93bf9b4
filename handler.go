package idempotency

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"time"

	"github.com/google/uuid"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/core"
	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/wire"
	"github.com/idempotency/idempotency/store"
)

// NotExecuted marks a handler's error as meaning that nothing happened. The
// caller gets err, no answer is stored, and a retry runs the handler. A call that has
// finished a [Step] stays listed as unknown, with [CauseUnfinished], until then.
// NotExecuted(nil) is nil.
//
// An unmarked error is the call's answer, and is replayed, unless its code is
// Unavailable, DeadlineExceeded, Canceled, Unknown or Internal. Those say only
// that something broke, so they leave the key unknown.
func NotExecuted(err error) error {
	if err == nil {
		return nil
	}
	return core.NotExecuted(err)
}

// OutcomeUnknown marks a handler's error as meaning that something may have
// happened. This call and its retries get [ReasonOutcomeUnknown] until the key
// is settled. It wins over [NotExecuted], and is an error even if err is nil.
func OutcomeUnknown(err error) error {
	if err == nil {
		err = errors.New("the outcome is unknown")
	}
	return core.OutcomeUnknown(err)
}

// Permanent marks an error as the call's answer, which every retry gets. It is
// for code that has no gRPC status to say so with: one whose code only says that
// something broke becomes FailedPrecondition. Permanent(nil) is nil.
func Permanent(err error) error {
	if err == nil || !wire.Breakage.Has(wire.StatusOf(err).Code()) {
		return err
	}
	st := wire.StatusOf(err).Proto()
	st.Code = int32(codes.FailedPrecondition)
	return permanentError{wire.Wrapped{Err: err}, status.FromProto(st)}
}

type permanentError struct {
	wire.Wrapped
	status *status.Status
}

func (e permanentError) GRPCStatus() *status.Status { return e.status }

// Call describes an attempt at a keyed call.
type Call struct {
	// Scope, Method and Key are the record's identity.
	Scope, Method, Key string
	// Step is the name of the [Step] that is running, after the names of any
	// around it and a slash. A slash or a percent sign in a name is percent-encoded.
	Step string
	// ID is their hash as 32 hex digits. It is the same on every attempt, which
	// suits a reference that a bank can later be asked about.
	ID string
	// Attempt is 1, and one more than that of the unknown attempt when a key is
	// run again. A released attempt does not count, so its number is used again.
	Attempt int
	// Started is when the attempt claimed the key, by its server's clock, to the
	// millisecond. A reconciler or an operator sees the same value as the
	// handler did, so ID and Started together name the attempt.
	Started time.Time
}

func callOf(c engine.Claim) Call {
	return Call{Scope: c.Scope, Method: c.Method, Key: c.Key, Step: c.Step, ID: hex.EncodeToString(c.ID[:]), Attempt: c.Number, Started: c.Started}
}

// FromContext returns the call that a handler or a reconciler is working on.
// For a call that has no key it reports false, and only ID is set: a random one,
// which stays the same for a call that has come through a guard. With no guard it is new each
// time, so read it once.
func FromContext(ctx context.Context) (Call, bool) {
	if a := core.Attempt(ctx); a != nil {
		return callOf(a.Claim), true
	}
	return callOf(engine.Claim{ID: core.KeylessID(ctx)}), false
}

// DeriveKey returns a key, in the form of a UUID, for a downstream call that a
// handler makes. It is the same on every run of one record and step, and
// different for any other. For a call that has no key, it is random.
//
// A call through this package's client interceptors gets such a key by itself.
// Use DeriveKey where a rerun cannot tell which earlier call it repeats, and for
// other kinds of downstream call.
func DeriveKey(ctx context.Context, step string) string {
	a := core.Attempt(ctx)
	if a == nil {
		return uuid.NewString()
	}
	return uuid.NewHash(sha256.New(), uuid.UUID(a.ID), []byte(step), 8).String()
}

// Complete saves resp as the call's answer inside the handler's own
// transaction, so that the effect and the answer commit together or not at all.
// With [WithRerun], effects in that transaction happen exactly once, crash or not.
//
// ctx is the handler's, and resp is of the method's response type; inside [Do] or
// [Step], it is that function's result. Once committed, resp and the
// headers and trailers set so far are the answer, whatever the handler returns. Nothing
// but the transaction saves that answer, even if it ends after the handler.
//
// Inside a step, ctx must be the step's. Complete fails if it is from outside the step, but
// cannot tell that in a goroutine that the step has started.
//
// If Complete fails, tx can no longer commit. The error is a [store.ErrNotOwner] if
// the key has passed to another attempt. In a call that has no key, Complete saves nothing.
func Complete(ctx context.Context, tx store.Tx, resp any) error {
	if core.IsNil(tx) {
		return errors.New("idempotency: Complete: the transaction is nil")
	}
	if err := core.Complete(ctx, tx, resp); err != nil {
		return fmt.Errorf("idempotency: Complete: %w", err)
	}
	return nil
}
