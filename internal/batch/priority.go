package batch

import (
	"context"

	"github.com/idempotency/idempotency/internal/purpose"
	"github.com/idempotency/idempotency/store"
)

type priorityKey struct{}

// ForPut returns the context for the steps of a Put. They have priority if the
// Put goes on with a key that its writer holds: a claim or a read that waits too
// long is retried, but a renewal or a save that does leaves its key unknown.
//
// The context carries this because one Put can take several steps, in several
// stores, and a step can look like a claim or a read when seen alone.
func ForPut(ctx context.Context, old store.Version, next store.Record) context.Context {
	if purpose.Of(old, next).Acquires() || purpose.IsNote(next.Version) || HasPriority(ctx) {
		return ctx
	}
	return context.WithValue(ctx, priorityKey{}, true)
}

// HasPriority reports whether [ForPut] has given ctx priority.
func HasPriority(ctx context.Context) bool { return ctx.Value(priorityKey{}) != nil }
