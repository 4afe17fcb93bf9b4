package batch

import (
	"context"
	"testing"
	"testing/synctest"
)

// callHeld starts operation n, which is held until released is closed.
func (l *rig) callHeld(ctx context.Context, n int, released <-chan struct{}) <-chan error {
	result := make(chan error, 1)
	go func() { result <- l.Do(ctx, &op{n: n}, 1, func() <-chan struct{} { return released }) }()
	synctest.Wait()
	return result
}

func TestHeldWriteLeavesWithTheNext(t *testing.T) {
	eitherRig(t, 2, func(t *testing.T, l *rig) {
		held := l.callHeld(t.Context(), 0, make(chan struct{}))
		l.expectQuiet()
		next := l.call(t.Context(), 1, 1)
		l.expect(0, 1).end()
		l.expectAnswered(held, next)
	})
}

func TestHeldWriteLeavesWhenReleasedAndNotBefore(t *testing.T) {
	eitherRig(t, 2, func(t *testing.T, l *rig) {
		earlier, released := l.call(t.Context(), 0, 1), make(chan struct{})
		trip := l.expect(0)
		a, b := l.callHeld(t.Context(), 1, released), l.callHeld(t.Context(), 2, released)
		trip.end()
		l.expectQuiet()
		close(released)
		l.expect(1, 2).end()
		l.expectAnswered(earlier, a, b)
		l.expectQuiet()
	})
}

func TestHeldWriteWhoseCallerLeavesIsNeverSent(t *testing.T) {
	eitherRig(t, 1, func(t *testing.T, l *rig) {
		ctx, cancel := context.WithCancel(t.Context())
		held := l.callHeld(ctx, 0, make(chan struct{}))
		cancel()
		l.expectError(held, context.Canceled, true)
		next := l.call(t.Context(), 1, 1)
		l.expect(1).end()
		l.expectAnswered(next)
	})
}
