package simulation

import (
	"context"
	"fmt"
	"strings"
)

// statement is a part of a generated handler.
type statement interface {
	fmt.Stringer
	// run adds what the statement yields to in's results, or ends its function.
	run(ctx context.Context, in place) *failure
}

// block is statements in sequence.
type block []statement

func (b block) String() string {
	var text strings.Builder
	for _, s := range b {
		text.WriteString("\n\t" + strings.ReplaceAll(s.String(), "\n", "\n\t"))
	}
	return "{" + text.String() + "\n}"
}

// function is a handler, or the function of a step. Its result lists the receipt of
// each effect that it believes to have happened.
type function struct {
	policy policy
	body   block
}

func (f function) String() string { return fmt.Sprintf("(%v) %v", f.policy, f.body) }

// hasOneAction reports whether the function's result is the receipt of a single effect.
func (f function) hasOneAction() bool {
	if len(f.body) != 1 {
		return false
	}
	switch f.body[0].(type) {
	case charge, remoteCharge, transaction:
		return true
	default:
		return false
	}
}

// outcome is how one try of a statement goes. The empty one is a success.
type outcome string

// These end a function. Only the first three say that the try had no effect.
const (
	declined    outcome = "declined"
	notExecuted outcome = "NotExecuted"
	rateLimited outcome = "ResourceExhausted"
	unavailable outcome = "Unavailable"
	plainError  outcome = "plain error"
	doubted     outcome = "OutcomeUnknown"
	panics      outcome = "panic"
)

// These belong to one kind of statement.
const (
	slow          outcome = "slow"           // it succeeds, but takes longer than two leases
	requestLost   outcome = "request lost"   // it breaks before its effect
	replyLost     outcome = "reply lost"     // it breaks after its effect
	completeFails outcome = "Complete fails" // the database refuses Complete's statement
	rollsBack     outcome = "rolls back"
)

// script is the outcomes of a statement's first tries, counted over all runs of the
// handler. Later tries succeed.
type script []outcome

func (s script) String() string {
	var text strings.Builder
	for _, o := range s {
		if o == "" {
			o = "ok"
		}
		fmt.Fprintf(&text, " [%s]", o)
	}
	return text.String()
}

// charge has an effect at the bank.
type charge struct {
	name    string
	script  script
	distant bool // its request takes some ticks, so that a concurrent one ends first
}

func (s charge) String() string {
	return fmt.Sprintf("%scharge %s%v", when(s.distant, "distant "), s.name, s.script)
}

// remoteCharge is a charge that the downstream service makes.
type remoteCharge struct {
	charge
	retries bool // the handler calls once more after Unavailable
}

func (s remoteCharge) String() string {
	return "downstream " + s.charge.String() + when(s.retries, ", retried")
}

// ending returns from its function, on the tries that its script does not let pass.
type ending struct {
	name   string
	script script
}

func (s ending) String() string { return "return" + s.script.String() }

// transaction writes a row, and gives its function's result to Complete. Only an
// ending may follow it.
type transaction struct {
	name   string
	script script
	// outside says that the code around the guard opens the transaction, and commits
	// it if the call succeeds.
	outside                        bool
	ignoresComplete, ignoresCommit bool // the function goes on after that error
}

func (s transaction) String() string {
	return fmt.Sprintf("insert %s and Complete%v", s.name, s.script) + when(s.outside, ", in a transaction opened outside") +
		when(s.ignoresComplete, ", ignoring Complete's error") + when(s.ignoresCommit, ", ignoring the commit's error")
}

// step calls Step. By default it returns that call's error.
type step struct {
	name string
	function
	retries int // how often it is tried again after an error that is no answer
	catches catch
	// fallback runs after an error that is caught. If it is empty, the error is swallowed.
	fallback block
	undo     *function
}

// catch says which of a step's errors its caller handles.
type catch string

const (
	catchDecline catch = "errors.Is(err, errDeclined)"
	catchAll     catch = "err != nil"
)

func (s step) String() string {
	return fmt.Sprintf("step %s %v", s.name, s.function) + when(s.undo != nil, fmt.Sprintf(" undo %v", s.undo)) +
		when(s.retries > 0, fmt.Sprintf(" retries %d", s.retries)) +
		when(s.catches != "", fmt.Sprintf(" if %s %v", s.catches, s.fallback))
}

// loop runs its body for several items, each of which has names of its own.
type loop struct {
	items int
	body  block
}

func (s loop) String() string { return fmt.Sprintf("for range %d %v", s.items, s.body) }

// group runs its branches concurrently, recovers their panics, and returns the first error.
type group struct {
	kind     groupKind
	branches block
}

type groupKind string

const (
	waitForAll    groupKind = "errgroup"
	cancelOthers  groupKind = "errgroup.WithContext"
	abandonOthers groupKind = "goroutines, returning at the first error"
)

func (s group) String() string { return fmt.Sprintf("%s %v", s.kind, s.branches) }

func when(condition bool, text string) string {
	if condition {
		return text
	}
	return ""
}
