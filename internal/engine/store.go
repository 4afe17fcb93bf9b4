package engine

import (
	"context"
	"fmt"
	"runtime/debug"
	"time"

	"github.com/idempotency/idempotency/store"
)

// storeClient makes the store calls for one key, and reports the store's notices
// as events of that key.
type storeClient struct {
	store   store.Store
	timeout time.Duration
	events  *reporter
	// indexed says that servers resume the key, and so must be able to find it.
	indexed bool
}

// withTimeout limits a store call. It keeps an earlier deadline of ctx, but ignores
// a later cancellation, which would only turn a clear result into a doubtful one.
func (s storeClient) withTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) <= s.timeout || ctx.Err() != nil {
		return ctx, func() {}
	}
	return context.WithTimeout(context.WithoutCancel(ctx), s.timeout)
}

func (s storeClient) get(ctx context.Context, id store.ID) (store.Record, error) {
	ctx, cancel := s.withTimeout(ctx)
	defer cancel()
	rec, err := s.store.Get(ctx, id)
	s.events.sendNotices(rec.Notices)
	return rec, err
}

// put treats a store's panic as a failure. Many writes are made by the engine's own
// goroutines, where a panic would end the process.
func (s storeClient) put(ctx context.Context, id store.ID, old store.Version, next store.Record) (rec store.Record, err error) {
	ctx, cancel := s.withTimeout(ctx)
	defer cancel()
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("the store panicked: %v\n%s", p, debug.Stack())
		}
	}()
	next.Indexed = s.indexed
	rec, err = s.store.Put(ctx, id, old, next)
	rec.Hold = nil
	s.events.sendNotices(rec.Notices)
	return rec, err
}
