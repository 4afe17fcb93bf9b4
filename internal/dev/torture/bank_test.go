package main

import (
	"reflect"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/idempotency/idempotency"
)

func wantPaid(t *testing.T, b bank, op opID, attempt attemptID, want bool) entry {
	t.Helper()
	payment := entry{Op: op, Kind: paid, Attempt: attempt, Code: codes.FailedPrecondition}
	if got, err := b.pay(payment); got != want || err != nil {
		t.Fatalf("paying operation %d as attempt %d: got %v and %v, want %v", op, attempt, got, err, want)
	}
	return payment
}

// wantVerdict asks about attempt 10 of operation 1.
func wantVerdict(t *testing.T, b bank, want idempotency.Verdict) {
	t.Helper()
	const op, attempt = 1, 10
	if got, err := b.ask(op, attempt); !reflect.DeepEqual(got, want) || err != nil {
		t.Fatalf("asking about attempt %d of operation %d: got %+v and %v, want %+v", attempt, op, got, err, want)
	}
}

func TestBankDoesNotHideDoubleRuns(t *testing.T) {
	b := bank{ledger: ledger(t.TempDir())}
	first := wantPaid(t, b, 1, 10, true)
	wantVerdict(t, b, answerTo(first).verdict())
	wantPaid(t, b, 1, 11, true)

	h, err := b.ledger.history(1)
	if made, _ := b.effects(h); len(made) != 2 || err != nil {
		t.Errorf("got the effects %v and %v, want both payments", made, err)
	}
}

func TestBankVoidsOnlyTheAttemptAskedAbout(t *testing.T) {
	b := bank{ledger: ledger(t.TempDir())}
	wantVerdict(t, b, idempotency.NothingHappened())
	wantPaid(t, b, 1, 10, false)
	wantVerdict(t, b, idempotency.NothingHappened())
	wantPaid(t, b, 1, 11, true)
	wantPaid(t, b, 2, 10, true)
}

func TestBankWithoutVoidsPaysLate(t *testing.T) {
	b := bank{ledger: ledger(t.TempDir()), noVoid: true}
	wantVerdict(t, b, idempotency.NothingHappened())
	wantPaid(t, b, 1, 10, true)
}
