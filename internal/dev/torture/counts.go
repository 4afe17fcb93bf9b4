package main

import (
	"fmt"
	"sync"

	"github.com/jackc/pgx/v5"
)

// row is something that is counted, as the table names it.
type row string

const (
	rowCalls           row = "calls under faults, retries included"
	rowReplayed        row = "  given a stored answer"
	rowRefused         row = "  refused by the guard"
	rowOverloaded      row = "    as overloaded"
	rowReplayCalls     row = "calls in the final replay"
	rowKeys            row = "keys"
	rowByDefault       row = "  answered under faults, default policy"
	rowByReconcile     row = "  answered under faults, WithReconcile"
	rowByComplete      row = "  answered under faults, Complete"
	rowByNesting       row = "  answered under faults, nested"
	rowBySteps         row = "  answered under faults, steps"
	rowBySingle        row = "  answered under faults, one transaction"
	rowSteppedKeys     row = "  with four steps"
	rowRerunSteps      row = "    rerun, with steps"
	rowStepEffects     row = "effects of steps"
	rowAnsweredUnknown row = "keys answered, and unknown after a kill"
	rowNestedKeys      row = "  with nested calls"
	rowRerunLoop       row = "    rerun, with calls in a loop"
	rowRerunEqual      row = "    rerun, with equal requests"
	rowRerunStamped    row = "    rerun, with fresh timestamps"
	rowRerunAtOnce     row = "    rerun, with concurrent calls"
	rowCalledOff       row = "    called off by the operator"
	rowLegEffects      row = "downstream effects"
	rowInterrupted     row = "hung handlers that Shutdown ended and saved"
	rowEffects         row = "effects"
	rowTimedOut        row = "deadlines after the effect"
	rowCancelled       row = "cancellations after the effect"
	rowAsked           row = "questions to the bank"
	rowVoided          row = "late payments that it refused as void"
	rowOrders          row = "abandoned orders"
	rowOrderDone       row = "  wholly done"
	rowOrderUndone     row = "  wholly undone"
	rowOrderRefused    row = "  never begun"
	rowOrderResumes    row = "resumed runs"
	rowOrderHelped     row = "steps of orders that needed the operator"

	rowKilled            row = "server killed"
	rowPaused            row = "server paused past its lease"
	rowKilledAtPoints    row = "server killed with a call at every point"
	rowPausedAtPoints    row = "server paused with a call at every point"
	rowKilledResuming    row = "servers killed while resuming and undoing"
	rowShutDown          row = "server shut down gracefully"
	rowShutDownHastily   row = "server shut down with a short Close"
	rowShutDownStalled   row = "server shut down with hung handlers"
	rowStalled           row = "dependency stalled, with callers leaving"
	rowRequestDropped    row = "connection dropped before a command"
	rowReplyLost         row = "connection dropped after a command"
	rowRequestLate       row = "command held back"
	rowRepliesDelayed    row = "replies delayed"
	rowRedisPaused       row = "Redis paused"
	rowRedisFull         row = "Redis full"
	rowScriptsFlushed    row = "Redis stripped of its scripts"
	rowRedisRestarted    row = "Redis restarted with AOF"
	rowRedisFlushed      row = "Redis flushed"
	rowRedisEvicting     row = "Redis evicting"
	rowPostgresRestarted row = "PostgreSQL restarted"
	rowPostgresCut       row = "PostgreSQL connections cut"

	rowUnknownAmbiguous  row = "its handler ended ambiguously"
	rowUnknownKilled     row = "its owner was killed while holding it"
	rowUnknownGaveUp     row = "its owner gave up in Close"
	rowUnknownGivenBack  row = "a takeover was given back"
	rowUnknownUnfinished row = "its handler stopped after a finished step"
	rowSettled           row = "keys settled by the operator"

	rowDoubleRuns      row = "1. double runs"
	rowTwoAnswers      row = "2. two different final answers"
	rowForeignAnswer   row = "2. another's answer, or one with no effect"
	rowUnexplained     row = "3. unknown without cause"
	rowUnsettled       row = "3. unknown after reconciling"
	rowNotExactlyOnce  row = "4. Complete not exactly once"
	rowSingleUnknown   row = "4. a single transaction left unknown"
	rowDoubleLegs      row = "5. downstream effect twice"
	rowShedLate        row = "6. overloaded, but ran or left unknown"
	rowDoubleSteps     row = "7. a step's effect twice"
	rowMissingStep     row = "7. success without a step's effect"
	rowOrderHalfDone   row = "8. an order half done, or an effect twice"
	rowOrderUnfinished row = "8. an order that did not end by itself"
)

// The sections of the table.
var (
	workRows = []row{
		rowCalls, rowReplayed, rowRefused, rowOverloaded, rowReplayCalls, rowKeys, rowByDefault, rowByReconcile, rowByComplete,
		rowByNesting, rowBySteps, rowBySingle, rowSteppedKeys, rowRerunSteps,
		rowNestedKeys, rowRerunLoop, rowRerunEqual, rowRerunStamped, rowRerunAtOnce, rowCalledOff,
		rowEffects, rowLegEffects, rowStepEffects, rowTimedOut, rowCancelled, rowInterrupted, rowAsked, rowVoided,
		rowAnsweredUnknown, rowSettled,
		rowOrders, rowOrderDone, rowOrderUndone, rowOrderRefused, rowOrderResumes, rowOrderHelped,
	}
	faultRows = []row{
		rowKilled, rowPaused, rowKilledAtPoints, rowPausedAtPoints, rowKilledResuming,
		rowShutDown, rowShutDownHastily, rowShutDownStalled, rowStalled,
		rowRequestDropped, rowReplyLost, rowRequestLate, rowRepliesDelayed,
		rowRedisPaused, rowRedisFull, rowScriptsFlushed, rowRedisRestarted, rowRedisFlushed, rowRedisEvicting,
		rowPostgresRestarted, rowPostgresCut,
	}
	unknownRows   = []row{rowUnknownAmbiguous, rowUnknownKilled, rowUnknownGaveUp, rowUnknownGivenBack, rowUnknownUnfinished}
	violationRows = []row{
		rowDoubleRuns, rowTwoAnswers, rowForeignAnswer, rowUnexplained, rowUnsettled, rowNotExactlyOnce,
		rowSingleUnknown, rowDoubleLegs, rowShedLate, rowDoubleSteps, rowMissingStep, rowOrderHalfDone, rowOrderUnfinished,
	}
	pointRows = func() (rows []row) {
		for _, verb := range []string{verbKilled, verbPaused} {
			for _, p := range points {
				rows = append(rows, p.row(verb))
			}
		}
		return rows
	}()
	raceRows = func() (rows []row) {
		for _, level := range isolationLevels {
			rows = append(rows, raceRow(level, true), raceRow(level, false))
		}
		return rows
	}()
)

func raceRow(level pgx.TxIsoLevel, ownKey bool) row {
	return row(fmt.Sprintf("%s, %s key", level, map[bool]string{true: "own", false: "generated"}[ownKey]))
}

var entryRows = map[entryKind]row{outlivedDeadline: rowTimedOut, outlivedCancel: rowCancelled, asked: rowAsked}

// counts is safe for concurrent use, and its zero value is ready.
type counts struct {
	mu    sync.Mutex
	byRow map[row]int
}

func (c *counts) add(r row, n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byRow == nil {
		c.byRow = map[row]int{}
	}
	c.byRow[r] += n
}

func (c *counts) get(r row) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.byRow[r]
}

func (c *counts) sum(rows []row) int {
	total := 0
	for _, r := range rows {
		total += c.get(r)
	}
	return total
}
