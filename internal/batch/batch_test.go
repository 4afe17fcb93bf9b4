package batch

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/idempotency/idempotency/store"
)

type op struct {
	n        int
	answered bool
}

// trip is a round trip that lasts until the test ends it.
type trip struct {
	ctx context.Context
	ops []int
	end func()
	// abort makes Send call a function, which does not return.
	abort chan func()
}

// rig is a Batcher whose round trips the test controls. As synctest fails a
// test that leaves a goroutine behind, each test also shows that none is.
type rig struct {
	*Batcher[op]
	t     *testing.T
	trips chan trip
}

func withRig(t *testing.T, inFlight int, prompt bool, test func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) {
		l := &rig{t: t, trips: make(chan trip, 1024)}
		l.Batcher = New(Config[op]{InFlight: inFlight, Prompt: prompt, Send: func(ctx context.Context, ops []*op) {
			ended := make(chan struct{})
			tr := trip{ctx: ctx, end: func() { close(ended) }, abort: make(chan func())}
			for _, o := range ops {
				tr.ops = append(tr.ops, o.n)
			}
			l.trips <- tr
			var deadline <-chan struct{}
			if prompt {
				deadline = ctx.Done()
			}
			select {
			case <-ended:
				for _, o := range ops {
					o.answered = true
				}
			case abort := <-tr.abort:
				abort()
			case <-deadline:
			}
		}})
		test(t, l)
	})
}

func eitherRig(t *testing.T, inFlight int, test func(*testing.T, *rig)) {
	t.Run("prompt", func(t *testing.T) { withRig(t, inFlight, true, test) })
	t.Run("heedless", func(t *testing.T) { withRig(t, inFlight, false, test) })
}

var errUnanswered = errors.New("the operation has no result")

// call starts operation n, and returns once it is sent or queued.
func (l *rig) call(ctx context.Context, n, size int) <-chan error {
	result := make(chan error, 1)
	go func() {
		o := &op{n: n}
		err := l.Do(ctx, o, size, nil)
		if err == nil && !o.answered {
			err = errUnanswered
		}
		result <- err
	}()
	synctest.Wait()
	return result
}

// expect returns the next round trip, which must have left with no time passing.
func (l *rig) expect(ops ...int) trip {
	l.t.Helper()
	synctest.Wait()
	if len(l.trips) == 0 {
		l.t.Fatalf("nothing was sent, want %v", ops)
	}
	tr := <-l.trips
	if !slices.Equal(tr.ops, ops) {
		l.t.Fatalf("%v was sent, want %v", tr.ops, ops)
	}
	return tr
}

func (l *rig) expectQuiet() {
	l.t.Helper()
	synctest.Wait()
	if len(l.trips) > 0 {
		l.t.Fatalf("%v was sent, want nothing", (<-l.trips).ops)
	}
}

func (l *rig) expectAnswered(results ...<-chan error) {
	l.t.Helper()
	for _, result := range results {
		if err := <-result; err != nil {
			l.t.Error(err)
		}
	}
}

func (l *rig) expectError(result <-chan error, cause error, unsent bool) {
	l.t.Helper()
	if err := <-result; !errors.Is(err, cause) || errors.Is(err, store.ErrNotWritten) != unsent {
		l.t.Errorf("got %v, want %v with ErrNotWritten: %t", err, cause, unsent)
	}
}

func TestCallsShareOnceAllPlacesAreTaken(t *testing.T) {
	eitherRig(t, 2, func(t *testing.T, l *rig) {
		var results []<-chan error
		for n := range 5 {
			results = append(results, l.call(t.Context(), n, 1))
		}
		first, second := l.expect(0), l.expect(1)
		l.expectQuiet()
		first.end()
		l.expect(2, 3, 4).end()
		second.end()
		l.expectAnswered(results...)

		// Both places in flight are free again.
		a, b := l.call(t.Context(), 5, 1), l.call(t.Context(), 6, 1)
		l.expect(5).end()
		l.expect(6).end()
		l.expectAnswered(a, b)
	})
}

func TestLonePromptCallIsNotHandedOff(t *testing.T) {
	withRig(t, 1, true, func(t *testing.T, l *rig) {
		result := l.call(t.Context(), 0, 1)
		tr := l.expect(0)
		if tr.ctx != t.Context() {
			t.Error("Send did not get the caller's context")
		}
		tr.end()
		l.expectAnswered(result)
	})
}

func TestBatchesAreBounded(t *testing.T) {
	for _, tc := range []struct{ size, fit int }{{1, maxOps}, {Large, maxBytes / Large}} {
		eitherRig(t, 1, func(t *testing.T, l *rig) {
			var ns []int
			var results []<-chan error
			for n := range tc.fit + 2 {
				ns, results = append(ns, n), append(results, l.call(t.Context(), n, tc.size))
			}
			l.expect(0).end()
			l.expect(ns[1 : 1+tc.fit]...).end()
			l.expect(1 + tc.fit).end()
			l.expectAnswered(results...)
		})
	}
}

func TestLargeCallNeitherWaitsNorHoldsUp(t *testing.T) {
	eitherRig(t, 1, func(t *testing.T, l *rig) {
		before, small, after := l.call(t.Context(), 0, Large+1), l.call(t.Context(), 1, 1), l.call(t.Context(), 2, Large+1)
		slow := l.expect(0)
		l.expect(1).end()
		l.expect(2).end()
		l.expectAnswered(small, after)
		slow.end()
		l.expectAnswered(before)
	})
}

func TestSendThatDoesNotReturnFailsOnlyItsOwnCalls(t *testing.T) {
	panics := func() { panic(store.ErrNotWritten) }
	for says, abort := range map[string]func(){"panic": panics, "ended its goroutine": runtime.Goexit} {
		eitherRig(t, 1, func(t *testing.T, l *rig) {
			expectFailure := func(result <-chan error, says string) {
				if err := <-result; err == nil || !strings.Contains(err.Error(), says) || errors.Is(err, store.ErrNotWritten) {
					t.Errorf("got %v, want an error that says %q and may have written", err, says)
				}
			}
			lone, first, second := l.call(t.Context(), 0, 1), l.call(t.Context(), 1, 1), l.call(t.Context(), 2, 1)
			l.expect(0).abort <- panics
			expectFailure(lone, "panic")
			shared, later := l.expect(1, 2), l.call(t.Context(), 3, 1)
			shared.abort <- abort
			expectFailure(first, says)
			expectFailure(second, says)
			l.expect(3).end()
			l.expectAnswered(later)
		})
	}
}
