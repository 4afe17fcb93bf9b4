package batch

import (
	"context"
	"testing"
	"time"

	"github.com/idempotency/idempotency/store"
)

func saving(t *testing.T) context.Context {
	return ForPut(t.Context(), store.Version{Rev: 1}, store.Record{State: store.Done})
}

func TestOnlyWritesOfAHeldKeyHavePriority(t *testing.T) {
	mine, theirs := store.Version{Owner: store.Token{1}, Rev: 1}, store.Version{Owner: store.Token{2}, Rev: 1}
	held := store.Record{State: store.Held, Version: store.Version{Owner: mine.Owner, Rev: 2}}
	for name, tc := range map[string]struct {
		old  store.Version
		next store.Record
		want bool
	}{
		"claim":    {store.Version{}, held, false},
		"takeover": {theirs, held, false},
		"renewal":  {mine, held, true},
		"answer":   {mine, store.Record{State: store.Done}, true},
		"release":  {mine, store.Record{State: store.Released, Version: held.Version}, true},
	} {
		if got := HasPriority(ForPut(t.Context(), tc.old, tc.next)); got != tc.want {
			t.Errorf("%s: priority is %t", name, got)
		}
		if !HasPriority(ForPut(saving(t), tc.old, tc.next)) {
			t.Errorf("%s: a step of a save lost its priority", name)
		}
	}
}

func TestPriorityOvertakesTheQueue(t *testing.T) {
	eitherRig(t, 1, func(t *testing.T, l *rig) {
		var claims []int
		var results []<-chan error
		for n := range 1 + 2*maxOps {
			claims, results = append(claims, n), append(results, l.call(t.Context(), n, 1))
		}
		results = append(results, l.call(saving(t), -1, 1), l.call(saving(t), -2, 1))
		l.expect(0).end()
		l.expect(-1, -2).end()
		underWay := l.expect(claims[1 : 1+maxOps]...)
		results = append(results, l.call(saving(t), -3, 1))
		underWay.end()
		l.expect(-3).end()
		l.expect(claims[1+maxOps:]...).end()
		l.expectAnswered(results...)
	})
}

func TestBothQueuesShareARoundTrip(t *testing.T) {
	withRig(t, 1, true, func(t *testing.T, l *rig) {
		hasty, cancel := context.WithTimeout(saving(t), time.Second)
		defer cancel()
		gone, leave := context.WithCancel(saving(t))
		first, claim := l.call(t.Context(), 0, 1), l.call(t.Context(), 1, 1)
		save := l.call(hasty, 2, 1)
		l.expect(0).end()
		shared := l.expect(2, 1)
		l.expectError(save, context.DeadlineExceeded, false)

		left, other := l.call(gone, 3, 1), l.call(t.Context(), 4, 1)
		leave()
		l.expectError(left, context.Canceled, true)
		shared.end()
		l.expect(4).end()
		l.expectAnswered(first, claim, other)
	})
}
