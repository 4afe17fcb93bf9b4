package rig

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"

	"github.com/idempotency/idempotency/store"
)

// ErrStoreCut is the error of a store call that a fault has dropped.
var ErrStoreCut = errors.New("the line to db.internal is cut")

// FaultyStore is one replica's way to the store. Its faults end with the test, so that
// the replica can close.
type FaultyStore struct {
	store.Store
	testCtx context.Context
	Calls   atomic.Int64
	fault   atomic.Pointer[Fault]
}

// NewFaultyStore wraps st, with no fault at first.
func NewFaultyStore(t *testing.T, st store.Store) *FaultyStore {
	return &FaultyStore{Store: st, testCtx: t.Context()}
}

// Inject applies f to every later call, in place of any earlier fault.
func (s *FaultyStore) Inject(f Fault) { s.fault.Store(&f) }

// Restore removes the fault.
func (s *FaultyStore) Restore() { s.fault.Store(nil) }

// Cut makes every later call fail before it reaches the store.
func (s *FaultyStore) Cut() { s.Inject(DropRequest) }

// InjectOnce applies f to the next write of a record in the given state.
func (s *FaultyStore) InjectOnce(state store.State, f Fault) {
	var fired atomic.Bool
	s.Inject(func(ctx context.Context, next store.Record, send Send) (store.Record, error) {
		if next.State != state || fired.Swap(true) {
			return send(ctx)
		}
		return f(ctx, next, send)
	})
}

// Get implements store.Store.
func (s *FaultyStore) Get(ctx context.Context, id store.ID) (store.Record, error) {
	return s.do(ctx, store.Record{}, func(ctx context.Context) (store.Record, error) { return s.Store.Get(ctx, id) })
}

// Put implements store.Store.
func (s *FaultyStore) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	return s.do(ctx, next, func(ctx context.Context) (store.Record, error) { return s.Store.Put(ctx, id, old, next) })
}

func (s *FaultyStore) do(ctx context.Context, next store.Record, send Send) (store.Record, error) {
	s.Calls.Add(1)
	if f := s.fault.Load(); f != nil && s.testCtx.Err() == nil {
		return (*f)(ctx, next, send)
	}
	return send(ctx)
}

// Fault stands in for a store call, which it can make with send. next is the
// zero Record for a read.
type Fault func(ctx context.Context, next store.Record, send Send) (store.Record, error)

// Send makes a store call on the real store.
type Send func(context.Context) (store.Record, error)

// DropRequest is a Fault: the call fails before it reaches the store.
func DropRequest(context.Context, store.Record, Send) (store.Record, error) {
	return store.Record{}, ErrStoreCut
}

// DropAnswers is a Fault: writes of answers fail, and other calls go through.
func DropAnswers(ctx context.Context, next store.Record, send Send) (store.Record, error) {
	if next.State == store.Done {
		return store.Record{}, ErrStoreCut
	}
	return send(ctx)
}

// AnswerBusy is a Fault: the call fails with store.ErrBusy.
func AnswerBusy(context.Context, store.Record, Send) (store.Record, error) {
	return store.Record{}, store.ErrBusy
}

// DropReply is a Fault: the call takes effect, and then fails.
func DropReply(ctx context.Context, _ store.Record, send Send) (store.Record, error) {
	_, _ = send(ctx)
	return store.Record{}, ErrStoreCut
}

// NeverAnswer is a Fault: the call blocks until its context ends.
func NeverAnswer(ctx context.Context, _ store.Record, _ Send) (store.Record, error) {
	<-ctx.Done()
	return store.Record{}, ctx.Err()
}
