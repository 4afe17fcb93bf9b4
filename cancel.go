package idempotency

import (
	"context"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/idempotency/idempotency/internal/core"
	"github.com/idempotency/idempotency/internal/wire"
	idempotencyv1 "github.com/idempotency/idempotency/proto/idempotency/v1"
)

// Cancel makes sure that a key which has not run never will: any call that has it gets
// [ReasonKeyCancelled], for 30 days ([WithUnknownTTL]) or the TTL if that is longer.
// It cannot stop or undo a call that has begun. [Entry.Cancelled] says which was the case, and
// is the only safe "it did not happen". After an error the key may be either; call Cancel again.
//
// method and key are as for [Guard.Inspect]. Cancel refuses a method that is not guarded, or that
// the guard does not know. It knows each route of package idemhttp, and what [Guard.Check] was
// given. Without Check, it knows the names given to [ForMethod] and every linked service, even
// one that the program only calls. It also refuses a method that shares its records with one that
// is not guarded. An operation's policy is read from ForMethod, so give a shorter TTL there and
// not to [Do]. Under [WithSingleTransaction], a handler that has not reached [Complete] loses to
// a cancellation, and rolls back.
//
// A key that the store has forgotten looks like one that has never run, so Cancel needs its age.
// A key that this package generated has its age in it. For any other, give [WithFirstSent], or
// a key that has no record gets [ReasonKeyInvalid] and stays free. If the age shows that the store
// may have forgotten the key, it becomes unknown instead, and is listed with [CauseForgotten].
// A key that was only observed is unknown too, while its note lasts.
func (g *Guard) Cancel(ctx context.Context, scope, method, key string, opts ...CancelOption) (Entry, error) {
	q := core.Query{Method: method, Key: key, Cancel: true}
	for _, opt := range opts {
		q.FirstSent = opt.firstSent
	}
	e, err := g.core.Query(ctx, scope, q)
	if err != nil {
		return Entry{}, err
	}
	return g.describe(e), nil
}

// CancelOption is an option of [Guard.Cancel].
type CancelOption struct{ firstSent time.Time }

// WithFirstSent says when the key was first sent, or an earlier time. The zero time says nothing,
// and one in the future counts as that far in the past. A generated key's own date counts if it is earlier.
func WithFirstSent(t time.Time) CancelOption { return CancelOption{t} }

// Cancelled reports whether [Guard.Cancel] has cancelled the key, now or earlier.
func (e Entry) Cancelled() bool {
	return e.State == StateDone && Reason(e.Status.Err()) == ReasonKeyCancelled
}

// KeyService returns the server of idempotency.v1.KeyService, with which a caller in any
// language asks about the keys in its own scope, or cancels them as [Guard.Cancel] does.
// Register it behind the same authentication as the guarded methods:
//
//	idempotencyv1.RegisterKeyServiceServer(srv, guard.KeyService())
//
// It serves gRPC and Connect methods and HTTP routes, but no [Operation] and nothing that has
// [WithKeyFunc]. It gives out a unary method's response, and never headers or trailers.
//
// GetKey needs the key's age as Cancel does, and lists nothing for an operator. It holds a free
// key for one round trip, to learn what the store may have lost. During a tiered.Move, servers
// that know only the old store then refuse that key as in progress.
func (g *Guard) KeyService() idempotencyv1.KeyServiceServer { return keyService{guard: g} }

type keyService struct {
	idempotencyv1.UnimplementedKeyServiceServer
	guard *Guard
}

func (s keyService) GetKey(ctx context.Context, req *idempotencyv1.GetKeyRequest) (*idempotencyv1.GetKeyResponse, error) {
	key, err := s.query(ctx, core.Query{Method: req.GetMethod(), Key: req.GetKey()}, req.GetAge(), req.GetFirstSent())
	if err != nil {
		return nil, err
	}
	return &idempotencyv1.GetKeyResponse{Status: key}, nil
}

func (s keyService) CancelKey(ctx context.Context, req *idempotencyv1.CancelKeyRequest) (*idempotencyv1.CancelKeyResponse, error) {
	key, err := s.query(ctx, core.Query{Method: req.GetMethod(), Key: req.GetKey(), Cancel: true}, req.GetAge(), req.GetFirstSent())
	if err != nil {
		return nil, err
	}
	return &idempotencyv1.CancelKeyResponse{Status: key}, nil
}

func (s keyService) query(ctx context.Context, q core.Query, age *durationpb.Duration, firstSent *timestamppb.Timestamp) (*idempotencyv1.KeyStatus, error) {
	if age.AsDuration() < 0 || age != nil && !age.IsValid() {
		return nil, wire.Unusable("the age is negative, or is not a valid duration").Err()
	}
	if firstSent != nil && !firstSent.IsValid() {
		return nil, wire.Unusable("first_sent is not a valid timestamp").Err()
	}
	if q.Age = age.AsDuration(); q.Age > 0 && firstSent.GetSeconds() > 0 { // The caller's clock is not trusted alone.
		q.FirstSent = firstSent.AsTime()
	}
	seen, err := s.guard.core.ServeQuery(ctx, q)
	if err != nil {
		return nil, err
	}
	e, key := s.guard.describe(seen), new(idempotencyv1.KeyStatus)
	switch {
	case e.State == StateAbsent:
		key.State = idempotencyv1.KeyState_KEY_STATE_ABSENT
	case e.State == StateRunning:
		key.State = idempotencyv1.KeyState_KEY_STATE_RUNNING
	case e.State == StateUnknown:
		key.State = idempotencyv1.KeyState_KEY_STATE_UNKNOWN
	case e.Lost != nil:
		key.State = idempotencyv1.KeyState_KEY_STATE_RESULT_LOST
	case e.Cancelled():
		key.State = idempotencyv1.KeyState_KEY_STATE_CANCELLED
	case e.Status != nil:
		key.State, key.ErrorCode = idempotencyv1.KeyState_KEY_STATE_FAILED, int32(e.Status.Code())
		key.ErrorMessage = strings.ToValidUTF8(e.Status.Message(), "?")
	default:
		key.State = idempotencyv1.KeyState_KEY_STATE_SUCCEEDED
		// The record may be that of a method which shares this one's name, and has another type.
		if output := s.guard.core.Policies.Resolve(q.Method, nil).Output; output != nil && e.Response != nil {
			key.Response = &anypb.Any{TypeUrl: "type.googleapis.com/" + string(output.FullName()), Value: e.Response.Value}
		}
	}
	return key, nil
}
