package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
)

// violation is a broken promise, with what is needed to look into it.
type violation struct {
	check  row
	detail string
}

// entriesShown bounds a history, since a stuck operation is retried hundreds of times.
const entriesShown = 40

// violate records a violation with the operation's history.
func (r *round) violate(check row, op *operation, what string) {
	var detail strings.Builder
	fmt.Fprintf(&detail, "%v, operation %d (caller %s, %s, key %q): %s", r, op.id, op.id.caller(), op.policy, op.key, what)
	h, err := r.bank.ledger.history(op.id)
	if err != nil {
		fmt.Fprintf(&detail, "\n    %v", err)
	}
	if extra := len(h) - entriesShown; extra > 0 {
		fmt.Fprintf(&detail, "\n    (%d earlier entries)", extra)
		h = h[extra:]
	}
	for _, e := range h {
		fmt.Fprintf(&detail, "\n    %v", e)
	}
	r.counts.add(check, 1)
	r.violations = append(r.violations, violation{check, detail.String()})
}

// checkEffects makes the checks that need only the ledger and the database.
func (r *round) checkEffects(ctx context.Context, conn *connection) (err error) {
	if r.kind.usesPostgres() {
		if r.transfers, err = readTransfers(ctx, conn.pool); err != nil {
			return err
		}
	}
	for _, op := range r.ops {
		h, err := r.bank.ledger.history(op.id)
		if err != nil {
			return err
		}
		for _, e := range h {
			if row, counted := entryRows[e.Kind]; counted {
				r.counts.add(row, 1)
			}
			// Check 3 has shown that such a call left no unknown key.
			if e.Kind == interrupted && r.fleet.fates[e.Call.Process] == closedCleanly {
				r.counts.add(rowInterrupted, 1)
			}
		}
		r.checkShed(op, h)
		if err := callKinds[op.policy].check(r, op, h); err != nil {
			return err
		}
	}
	return nil
}

// effectsOf returns an operation's effects, at the bank and in the database.
func (r *round) effectsOf(op opID, h history) []entry {
	effects, refused := r.bank.effects(h)
	r.counts.add(rowVoided, len(refused))
	return append(effects, r.transfers[op]...)
}

// checkSingle is checkOnce, and counts the races that duplicates lost.
func (r *round) checkSingle(op *operation, h history) error {
	for _, e := range h {
		if e.Kind == beaten {
			r.counts.add(raceRow(isolationLevels[e.Item], op.id.hasOwnKey()), 1)
		}
	}
	return r.checkOnce(op, h)
}

// checkOnce makes checks 1, 2 and 4.
func (r *round) checkOnce(op *operation, h history) error {
	effects := r.effectsOf(op.id, h)
	r.counts.add(rowEffects, len(effects))
	for _, check := range brokenChecks(op.policy, op.answers, effects) {
		r.violate(check, op, fmt.Sprintf("it had the effects %v and gave the answers %v", answersTo(effects), op.answers))
	}
	return nil
}

// checkShed makes the half of check 6 that the operator does not.
func (r *round) checkShed(op *operation, h history) {
	if slices.ContainsFunc(h, func(e entry) bool { return e.Kind == shed && (h.has(paid, e.Call) || h.has(doubted, e.Call)) }) {
		r.violate(rowShedLate, op, "a call was refused as overloaded, and yet its handler ran")
	}
}

// brokenChecks holds one operation's final answers against its effects.
func brokenChecks(p policy, answers []answer, effects []entry) []row {
	var broken []row
	if len(effects) > 1 {
		broken = append(broken, rowDoubleRuns)
	}
	if len(answers) > 1 {
		broken = append(broken, rowTwoAnswers)
	}
	own := answersTo(effects)
	if slices.ContainsFunc(answers, func(a answer) bool { return !slices.Contains(own, a) }) {
		broken = append(broken, rowForeignAnswer)
	}
	if (p == byComplete || p == bySingle) && len(effects) != 1 {
		broken = append(broken, rowNotExactlyOnce)
	}
	return broken
}

func answersTo(effects []entry) []answer {
	answers := make([]answer, len(effects))
	for i, effect := range effects {
		answers[i] = answerTo(effect)
	}
	return answers
}
