package main

import (
	"fmt"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// bank is the outside party. It pays an operation as often as it is told to,
// except for an attempt that it has already been asked about. Its decisions
// follow from the order of the ledger, so every process sees the same ones.
type bank struct {
	ledger ledger
	noVoid bool
}

// attemptOf does not use Call.Attempt, which repeats after a release: an attempt
// with a voided number would be refused, released and refused again for ever.
func attemptOf(call idempotency.Call) attemptID { return attemptID(call.Started.UnixMilli()) }

// effects splits an operation's payments into those made and those refused.
func (b bank) effects(h history) (made, refused []entry) {
	var void []attemptID
	for _, e := range h {
		switch {
		case e.Kind == asked && !b.noVoid:
			void = append(void, e.Attempt)
		case e.Kind == paid && slices.Contains(void, e.Attempt):
			refused = append(refused, e)
		case e.Kind == paid:
			made = append(made, e)
		}
	}
	return made, refused
}

// pay reports whether the payment was made.
func (b bank) pay(payment entry) (bool, error) {
	made, err := b.submit(payment)
	return slices.Contains(made, payment), err
}

// ask says what became of an operation, and voids the attempt if it has not paid.
func (b bank) ask(op opID, attempt attemptID) (idempotency.Verdict, error) {
	made, err := b.submit(entry{Op: op, Kind: asked, Attempt: attempt})
	switch {
	case err != nil:
		return idempotency.Verdict{}, err
	case len(made) == 0:
		return idempotency.NothingHappened(), nil
	default:
		return answerTo(made[0]).verdict(), nil
	}
}

// submit appends e, and returns the payments made for its operation.
func (b bank) submit(e entry) ([]entry, error) {
	if err := b.ledger.append(e); err != nil {
		return nil, err
	}
	h, err := b.ledger.history(e.Op)
	made, _ := b.effects(h)
	return made, err
}

// answer is a final answer: a response's receipt, or an error's code and message.
type answer struct {
	code    codes.Code
	receipt string
}

// answerTo names the operation and the very run that had the effect, so that no
// two runs answer alike.
func answerTo(effect entry) answer {
	return answer{effect.Code, fmt.Sprintf("operation %d by process %d call %d", effect.Op, effect.Call.Process, effect.Call.Serial)}
}

func (a answer) String() string { return fmt.Sprintf("%v %q", a.code, a.receipt) }

func (a answer) response() *testpb.Response { return &testpb.Response{Receipt: a.receipt} }

func (a answer) verdict() idempotency.Verdict {
	if a.code == codes.OK {
		return idempotency.Succeeded(a.response())
	}
	return idempotency.Failed(status.New(a.code, a.receipt))
}
