package core

import (
	"context"
	"crypto/rand"
	"errors"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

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
	if k, ok := ctx.Value(keylessKey{}).(*keylessContext); ok && engine.AttemptFrom(k) == a {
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

// Complete saves result as the answer of the call that ctx belongs to, in tx.
func Complete(ctx context.Context, tx store.Tx, result any) error {
	a, keyless := innermost(ctx)
	switch {
	case a == nil && keyless == nil && grpc.ServerTransportStreamFromContext(ctx) == nil:
		return errors.New("the context is not a handler's")
	case a == nil && len(metadata.ValueFromIncomingContext(ctx, wire.KeyHeader)) > 0:
		return errors.New("the call has a key, but no guard has claimed it")
	case a == nil:
		return nil
	}
	c := a.Work.(*call)
	if stop := c.stopped.Load(); stop != nil {
		return stop
	}
	answer, err := c.transport.Encode(result)
	if err != nil {
		return err
	}
	return a.Commit(ctx, tx, c.encoder(answer))
}
