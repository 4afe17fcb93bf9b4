package engine

import (
	"fmt"
	"strings"
	"testing"
	"time"
)

// Each table is the rule written out in full: one cell for every combination of
// inputs. The tests fail if a row or a column is missing.

// cells calls check for each cell of a table whose first line and first column
// are headings. It wants as many rows and columns as are given.
func cells(t *testing.T, table string, rows, columns int, check func(row, column int) string) {
	t.Helper()
	lines := strings.Split(strings.TrimSpace(table), "\n")
	headings := strings.Fields(lines[0])
	if len(lines)-1 != rows || len(headings) != columns {
		t.Fatalf("the table is %d by %d, want %d by %d", len(lines)-1, len(headings), rows, columns)
	}
	for row, line := range lines[1:] {
		fields := strings.Fields(line)
		for column, heading := range headings {
			if got, want := check(row, column), fields[column+1]; got != want {
				t.Errorf("%s, %s: got %s, want %s", fields[0], heading, got, want)
			}
		}
	}
}

func orReason(name string, reason Reason) string {
	if reason != "" {
		return string(reason)
	}
	return name
}

func TestDecide(t *testing.T) {
	const known = `
		free        acquire           acquire           acquire           acquire
		owned       run               run               run               run
		running     await             await             await             await
		done        replay            replay            replay            replay
		reused      KEY_REUSED        KEY_REUSED        KEY_REUSED        KEY_REUSED
		unreadable  RESULT_LOST       RESULT_LOST       RESULT_LOST       RESULT_LOST
		unreachable STORE_UNAVAILABLE STORE_UNAVAILABLE STORE_UNAVAILABLE STORE_UNAVAILABLE
		overloaded  OVERLOADED        OVERLOADED        OVERLOADED        OVERLOADED
		expired     OUTCOME_UNKNOWN   OUTCOME_UNKNOWN   OUTCOME_UNKNOWN   OUTCOME_UNKNOWN
		unfinished  acquire           acquire           acquire           acquire`
	const findings = `
		            notAsked          CannotTell        FoundNothing      FoundAnswer`
	type policy struct {
		recovery Recovery
		mayRerun bool
	}
	const refused = `
		lapsed      OUTCOME_UNKNOWN   OUTCOME_UNKNOWN   OUTCOME_UNKNOWN   OUTCOME_UNKNOWN
		silent      OUTCOME_UNKNOWN   OUTCOME_UNKNOWN   OUTCOME_UNKNOWN   OUTCOME_UNKNOWN`
	names := [...]string{acquire: "acquire", run: "run", await: "await", ask: "ask", saveVerdict: "saveVerdict", replay: "replay", refuse: "no reason"}
	for p, unknown := range map[policy]string{
		{Refuse, true}: refused, {Refuse, false}: refused, {Rerun, false}: refused,
		{Rerun, true}: `
		lapsed      acquire           acquire           acquire           acquire
		silent      acquire           acquire           acquire           acquire`,
		{Reconcile, true}: `
		lapsed      ask               OUTCOME_UNKNOWN   await             saveVerdict
		silent      ask               OUTCOME_UNKNOWN   acquire           saveVerdict`,
		{Reconcile, false}: `
		lapsed      ask               OUTCOME_UNKNOWN   OUTCOME_UNKNOWN   saveVerdict
		silent      ask               OUTCOME_UNKNOWN   OUTCOME_UNKNOWN   saveVerdict`,
	} {
		t.Run(fmt.Sprintf("%+v", p), func(t *testing.T) {
			cells(t, findings+known+unknown, int(silent)+1, int(FoundAnswer)+1, func(state, finding int) string {
				act, reason := decide(keyState(state), p.recovery, p.mayRerun, Finding(finding))
				if reason != "" && act != refuse {
					return "a reason with no refusal"
				}
				return orReason(names[act], reason)
			})
		})
	}
}

func TestApplyDownstreamDoubt(t *testing.T) {
	names := [...]string{DownstreamDoubt: "DownstreamDoubt", NeedsOperator: "NeedsOperator", MarkedUnknown: ""}
	cells(t, `
		                  NoDoubt Unanswered      Declared        refusedCall
		Response          same    same            same            same
		DefiniteError     same    DownstreamDoubt DownstreamDoubt NeedsOperator
		RetryableError    same    same            DownstreamDoubt NeedsOperator
		Breakage          same    same            same            NeedsOperator
		DownstreamDoubt   same    same            same            NeedsOperator
		NeedsOperator             same    same            same            same
		Interrupted       same    same            same            NeedsOperator
		Overruled         same    same            same            NeedsOperator
		MarkedNotExecuted same    same            DownstreamDoubt same
		MarkedUnknown     same    same            same            NeedsOperator`,
		int(MarkedUnknown)+1, int(refusedCall)+1, func(ret, doubt int) string {
			if got := applyDownstreamDoubt(Return(ret), Doubt(doubt)); got != Return(ret) {
				return names[got]
			}
			return "same"
		})
}

func TestEndingFor(t *testing.T) {
	names := [...]string{
		NotRun: "NotRun", Answered: "Answered", Completed: "Completed", DidNothing: "DidNothing", Unfinished: "Unfinished",
		Broke: "Broke", InDoubt: "InDoubt", Cancelled: "Cancelled",
	}
	facts := [...]runFacts{
		{}, {cancelled: true}, {repeatable: true}, {cancelled: true, repeatable: true},
		{completed: true}, {hasSteps: true}, {hasSteps: true, repeatable: true},
	}
	cells(t, `
		                  plain      cancelled  repeatable both       completed  hasSteps   repeatableWithSteps
		Response          Answered   Answered   Answered   Answered   Completed  Answered   Answered
		DefiniteError     Answered   Cancelled  Answered   Cancelled  Answered   Answered   Answered
		RetryableError    DidNothing Cancelled  DidNothing Cancelled  DidNothing Unfinished Unfinished
		Breakage          Broke      Cancelled  Broke      Cancelled  Broke      Broke      Broke
		DownstreamDoubt   InDoubt    InDoubt    InDoubt    InDoubt    InDoubt    InDoubt    InDoubt
		NeedsOperator     InDoubt    InDoubt    InDoubt    InDoubt    InDoubt    InDoubt    InDoubt
		Interrupted       Broke      Cancelled  DidNothing DidNothing Broke      Broke      Unfinished
		Overruled         Broke      Cancelled  DidNothing DidNothing Broke      Broke      Unfinished
		MarkedNotExecuted DidNothing DidNothing DidNothing DidNothing DidNothing Unfinished Unfinished
		MarkedUnknown     InDoubt    InDoubt    InDoubt    InDoubt    InDoubt    InDoubt    InDoubt`,
		int(MarkedUnknown)+1, len(facts), func(ret, column int) string { return names[endingFor(Return(ret), facts[column])] })
}

func TestMayBeForgotten(t *testing.T) {
	now := time.Now()
	since := [...]time.Time{now.Add(-time.Minute), now.Add(-2 * time.Hour)}
	vouched := [...]time.Time{{}, now.Add(-3 * time.Hour), now.Add(-time.Minute), now.Add(-time.Second)}
	cells(t, `
		           neverLost lostLongAgo lostAMinuteAgo lostJustNow
		aMinuteOld false     false       false          true
		pastItsTTL true      true        true           true`,
		len(since), len(vouched), func(s, v int) string { return fmt.Sprint(mayBeForgotten(since[s], vouched[v], time.Hour)) })
}

func TestReplyFor(t *testing.T) {
	names := [...]string{ReplyRefusal: "no reason", ReplyOwn: "own", ReplyCommitted: "committed", ReplyStored: "stored"}
	cells(t, `
		             Answered        Completed       DidNothing      Unfinished      Broke     InDoubt   Cancelled
		written      own             OUTCOME_UNKNOWN own             own             own       own       own
		committed    committed       committed       committed       committed       committed committed committed
		otherAnswer  stored          stored          stored          stored          stored    stored    stored
		otherRunning IN_PROGRESS     IN_PROGRESS     own             own             own       own       own
		otherUnknown OUTCOME_UNKNOWN OUTCOME_UNKNOWN own             own             own       own       own
		unsaved      own             own             own             own             own       own       own
		unsure       OUTCOME_UNKNOWN OUTCOME_UNKNOWN OUTCOME_UNKNOWN OUTCOME_UNKNOWN own       own       own`,
		int(unsure)+1, int(Cancelled), func(found, ending int) string {
			reply, reason := replyFor(Ending(ending+1), saveOutcome(found))
			if reason != "" && reply != ReplyRefusal {
				return "a reason with no refusal"
			}
			return orReason(names[reply], reason)
		})
}

func TestReplyFirst(t *testing.T) {
	cells(t, `
		           nothingElse takeover noWaiting leaseDoubt mustWait
		answered   true        false    false     false      false`,
		1, 5, func(_, n int) string {
			return fmt.Sprint(replyFirst(replyConditions{takeover: n == 1, noWaiting: n == 2, leaseDoubt: n == 3, mustWait: n == 4}))
		})
}

func TestReplyForUnclaimed(t *testing.T) {
	endings := [...]Ending{Answered, DidNothing, Broke, InDoubt, Cancelled}
	for completed, table := range map[bool]string{false: `
		             Answered          DidNothing            Broke             InDoubt           Cancelled
		written      answered          undone            undone            doubted           undone
		committed    committed         committed         committed         committed         committed
		otherAnswer  stored            stored            stored            stored            stored
		otherRunning IN_PROGRESS       IN_PROGRESS       IN_PROGRESS       doubted           IN_PROGRESS
		otherUnknown OUTCOME_UNKNOWN   OUTCOME_UNKNOWN   OUTCOME_UNKNOWN   doubted           OUTCOME_UNKNOWN
		unsaved      STORE_UNAVAILABLE STORE_UNAVAILABLE STORE_UNAVAILABLE doubted           STORE_UNAVAILABLE`, true: `
		             Answered  DidNothing    Broke     InDoubt   Cancelled
		written      answered  undone    broke     doubted   broke
		committed    committed committed committed committed committed
		otherAnswer  stored    stored    stored    stored    stored
		otherRunning broke     broke     broke     doubted   broke
		otherUnknown broke     broke     broke     doubted   broke
		unsaved      broke     broke     broke     doubted   broke`,
	} {
		cells(t, table, int(unsaved)+1, len(endings), func(found, n int) string {
			ending, reply, reason := replyForUnclaimed(endings[n], saveOutcome(found), completed)
			own := map[Ending]string{Answered: "answered", DidNothing: "undone", Broke: "broke", InDoubt: "doubted"}[ending]
			return orReason(map[Reply]string{ReplyOwn: own, ReplyCommitted: "committed", ReplyStored: "stored"}[reply], reason)
		})
	}
}
