package batch

import (
	"context"
	"testing"
	"testing/synctest"
	"time"
)

func TestLeavingHarmsNobodyElse(t *testing.T) {
	eitherRig(t, 1, func(t *testing.T, l *rig) {
		early, leaveEarly := context.WithCancel(t.Context())
		late, leaveLate := context.WithCancel(t.Context())
		first := l.call(t.Context(), 0, 1)
		unsent, sent, stays := l.call(early, 1, 1), l.call(late, 2, 1), l.call(t.Context(), 3, 1)
		leaveEarly()
		l.expectError(unsent, context.Canceled, true)

		l.expect(0).end()
		shared := l.expect(2, 3)
		leaveLate()
		l.expectError(sent, context.Canceled, false)
		shared.end()
		l.expectAnswered(first, stays)
	})
}

func TestNothingIsSentForCallersWhoHaveLeft(t *testing.T) {
	eitherRig(t, 1, func(t *testing.T, l *rig) {
		ctx, leave := context.WithCancel(t.Context())
		first, queued := l.call(t.Context(), 0, 1), l.call(ctx, 1, 1)
		leave()
		l.expectError(queued, context.Canceled, true)
		l.expect(0).end()
		l.expectAnswered(first)
		l.expectError(l.call(ctx, 2, 1), context.Canceled, true)
		l.expectError(l.call(ctx, 3, Large+1), context.Canceled, true)
		l.expectQuiet()
	})
}

func TestBatchLastsForItsMostPatientMember(t *testing.T) {
	withRig(t, 1, true, func(t *testing.T, l *rig) {
		within := func(d time.Duration) context.Context {
			ctx, cancel := context.WithTimeout(t.Context(), d)
			t.Cleanup(cancel)
			return ctx
		}
		first := l.call(t.Context(), 0, 1)
		patient, hasty := l.call(within(time.Hour), 1, 1), l.call(within(time.Second), 2, 1)
		l.expect(0).end()
		shared := l.expect(1, 2)
		l.expectError(hasty, context.DeadlineExceeded, false)
		time.Sleep(59 * time.Minute)
		unbounded := l.call(t.Context(), 3, 1)
		shared.end()
		l.expectAnswered(first, patient)

		// A store that never answers must not keep a place in flight for ever.
		l.expect(3)
		l.expectError(unbounded, errUnanswered, false)
	})
}

func TestHeedlessSendCannotHoldACaller(t *testing.T) {
	for _, size := range []int{1, Large + 1} {
		withRig(t, 1, false, func(t *testing.T, l *rig) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			l.expectError(l.call(ctx, 0, size), context.DeadlineExceeded, false)
			l.expect(0).end()
		})
	}
}

func TestFullQueueRefusesOnlyCallsWithoutPriority(t *testing.T) {
	withRig(t, 1, false, func(t *testing.T, l *rig) {
		first := l.call(t.Context(), 0, 1)
		// Places that their callers have left count too, or an outage would
		// grow the queue without end. That also spares the test 65,536 goroutines.
		for n := range maxQueue {
			ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
			if err := l.Do(ctx, &op{n: n}, 1, nil); ctx.Err() == nil {
				t.Fatalf("call %d did not wait: %v", n, err)
			}
			cancel()
		}
		l.expectError(l.call(t.Context(), 1, 1), errQueueFull, true)
		save := l.call(saving(t), 3, 1)

		l.expect(0).end()
		l.expect(3).end()
		synctest.Wait()
		again := l.call(t.Context(), 2, 1)
		l.expect(2).end()
		l.expectAnswered(first, save, again)
	})
}
