package core

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/wire"
)

// ResultError is an error of Do or Step. It has nothing that a replay would lack.
type ResultError struct {
	status *status.Status
	ids    []string
	// Final says that a repeat would get the same again.
	Final bool
	// These are for a step.
	didNothing, needsOperator, stepsAnswer bool
}

// NewResultError returns the error of a reply that has a status.
func NewResultError(r Reply) *ResultError {
	return &ResultError{status: r.Status, ids: r.errorIDs, Final: r.Final}
}

// KeylessError returns the error of a step that ran with no key in the form that it would
// have with one, so that a test with no key shows what a handler can do with it.
func KeylessError(err error) error {
	ret, _ := classifyError(err, 0, false)
	failed := &ResultError{status: wire.StatusOf(err), ids: errorIDs(err), Final: ret == engine.DefiniteError}
	switch ret { // A guarded call may be around the keyless one.
	case engine.MarkedUnknown:
		return OutcomeUnknown(failed)
	case engine.MarkedNotExecuted:
		return NotExecuted(failed)
	default:
		return failed
	}
}

// Misuse is the error for a call of Do or Step that the program has got wrong.
func Misuse(format string, args ...any) *ResultError {
	return &ResultError{status: status.Newf(codes.Internal, "idempotency: "+format, args...)}
}

func (e *ResultError) Error() string { return e.status.Message() }

// GRPCStatus is how package status reads the error.
func (e *ResultError) GRPCStatus() *status.Status { return e.status }

// Is reports whether the function's error was, or wrapped, one of target's type and message.
// An error that a verdict has given has no type, and needs only the message.
func (e *ResultError) Is(target error) bool {
	return !IsNil(target) && (slices.Contains(e.ids, errorID(target)) || slices.Contains(e.ids, hashError("", target.Error())))
}

// A Go error cannot be stored, and another process has other values for the same sentinels.
// So a function's error is stored with this trailer, which has an ID for each error in its tree.
const errorIDsTrailer = "idempotent-errors"

const maxErrorIDs = 64

// FailedAnswer returns what a function's [Transport.Run] returns beside its error.
func FailedAnswer(err error) Answer {
	return Answer{Trailer: metadata.MD{errorIDsTrailer: errorIDs(err)}}
}

func errorID(err error) string { return hashError(fmt.Sprintf("%T", err), err.Error()) }

// hashError is stored: the first 8 bytes, in hex, of the SHA-256 of the type, a zero and the message.
func hashError(typeName, message string) string {
	sum := sha256.Sum256([]byte(typeName + "\x00" + message))
	return hex.EncodeToString(sum[:8])
}

// matchedByMethod are the sentinels that errors of the standard library match without wrapping them.
var matchedByMethod = []error{
	context.Canceled, context.DeadlineExceeded, errors.ErrUnsupported, fs.ErrExist, fs.ErrNotExist, fs.ErrPermission,
}

func errorIDs(err error) (ids []string) {
	for _, sentinel := range matchedByMethod {
		if errors.Is(err, sentinel) {
			ids = append(ids, errorID(sentinel))
		}
	}
	for tree := []error{err}; len(tree) > 0 && len(ids) < maxErrorIDs; tree = tree[1:] {
		if IsNil(tree[0]) {
			continue
		}
		ids = append(ids, errorID(tree[0]))
		switch e := tree[0].(type) { //nolint:errorlint // This is the walk that errors.As would make.
		case *ResultError:
			ids = append(ids, e.ids...)
		case interface{ Unwrap() error }:
			tree = append(tree, e.Unwrap())
		case interface{ Unwrap() []error }:
			tree = append(tree, e.Unwrap()...)
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}
