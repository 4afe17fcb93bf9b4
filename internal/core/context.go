package core

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"reflect"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency/internal/callctx"
	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/wire"
	"github.com/idempotency/idempotency/store"
)

// keylessContext is the context of a handler that runs without a key. It keeps a call
// that is made in process from being taken for the guarded call around it.
type keylessContext struct {
	context.Context

	once sync.Once
	id   store.ID
}

type keylessKey struct{}

func (k *keylessContext) Value(key any) any {
	if key == (keylessKey{}) {
		return k
	}
	return k.Context.Value(key)
}

// Keyless returns the context for a handler or a function that runs without a key.
func Keyless(ctx context.Context) context.Context { return &keylessContext{Context: ctx} }

// innermost returns whichever is nearer in ctx, an attempt or a keyless call, or neither.
func innermost(ctx context.Context) (*engine.Attempt, *keylessContext) {
	a := engine.AttemptFrom(ctx)
	if k, ok := callctx.Value(ctx, keylessKey{}).(*keylessContext); ok && engine.AttemptFrom(k) == a {
		return nil, k
	}
	return a, nil
}

// Attempt returns the attempt that a handler or a reconciler is working on, or nil if
// its call has no key.
func Attempt(ctx context.Context) *engine.Attempt {
	a, _ := innermost(ctx)
	return a
}

// KeylessID returns the random ID of a call that has no key. Outside any call, each
// result is new.
func KeylessID(ctx context.Context) store.ID {
	_, k := innermost(ctx)
	if k == nil {
		k = new(keylessContext)
	}
	k.once.Do(func() { _, _ = rand.Read(k.id[:]) }) // never fails
	return k.id
}

// Complete saves result as the answer of the call that ctx belongs to, in tx. After an
// error, tx cannot commit.
func Complete(ctx context.Context, tx store.Tx, result any) error {
	a, answer, err := prepareCommit(ctx, result)
	switch {
	case err != nil:
		engine.Abort(ctx, tx)
		return err
	case a == nil:
		return nil
	default:
		return a.Commit(ctx, tx, answer)
	}
}

// prepareCommit returns no attempt for a call that has no key.
func prepareCommit(ctx context.Context, result any) (*engine.Attempt, engine.Answer, error) {
	var nilErr error
	if IsNil(result) {
		nilErr = errors.New("the response is nil")
	}
	a, keyless := innermost(ctx)
	switch {
	case a == nil && keyless == nil && grpc.ServerTransportStreamFromContext(ctx) == nil:
		return nil, nil, errors.New("the context is not a handler's")
	case a == nil && len(metadata.ValueFromIncomingContext(ctx, wire.KeyHeader)) > 0 && !isObserved(ctx):
		return nil, nil, errors.New("the call has a key, but no guard has claimed it")
	case a == nil:
		return nil, nil, nilErr
	}
	c, err := a.Work.(*call), a.BeginCommit()
	if err == nil && c.isInsideOwnStep() {
		err = errors.New("it was called inside a step with the context from outside that step; give it the step's own")
	}
	if errors.Is(err, engine.ErrForgotten) {
		err = c.stops.needOperator(err)
	}
	if err := cmp.Or(err, c.stops.check(""), nilErr); err != nil {
		return nil, nil, err
	}
	if err := c.checkSuccess(a); err != nil {
		return nil, nil, err
	}
	answer, err := c.transport.Encode(result)
	return a, c.encoder(answer), err
}

// IsNil reports whether v is nil, or a nil pointer.
func IsNil(v any) bool {
	value := reflect.ValueOf(v)
	return v == nil || value.Kind() == reflect.Pointer && value.IsNil()
}
