package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/idempotency/idempotency"
)

const bulkHelp = `In place of SCOPE METHOD KEY, give one or more filters to act on every unknown key
that meets them all. It lists the keys, asks once, and prints an audit line for
each. A key that has changed since, or cannot be released yet, is skipped. Try
--dry-run first, and give --until so that no later key can slip in. It stops at the
first failure of the store; run it again to settle the rest.

Filters pick calls and leave their steps alone; with --method and --step, they pick
that step and no call. resolve skips a key that has steps inside it, and release
one whose steps are not all done, or may have been renamed.

` + timeHelp

// settleMatching lists the keys once. The operator confirms that list, and each
// verdict applies only to the claim that was on it.
func (a *app) settleMatching(ctx context.Context, s *settlement, settler *settler) error {
	listed, err := a.listUnknown(ctx, settler.dryRunGuard, s.filter)
	if err != nil {
		return err
	}
	if !s.filter.byStep {
		all := len(listed)
		listed = slices.DeleteFunc(listed, func(e idempotency.Entry) bool { return e.Step != "" })
		if len(listed) < all {
			fmt.Fprintf(a.stderr, "left out %s of steps; pick those with --method and --step\n", countKeys(all-len(listed)))
		}
	}
	if len(listed) == 0 {
		return exitState.errorf("no unknown key meets the filters")
	}
	var ready []idempotency.Entry
	var skipped error // the last reason, which gives the exit code
	skip := func(e idempotency.Entry, why error) {
		skipped = why
		fmt.Fprintf(a.stderr, "skipped %s: %s\n", identityWords(e), oneLine(why.Error()))
	}
	for _, e := range listed {
		err := settler.checkVerdict(ctx, e, s.verdict)
		if err == nil {
			err = a.checkSteps(ctx, s, settler, e)
		}
		switch {
		case codeOf(err) == exitTooEarly, codeOf(err) == exitState:
			skip(e, err)
		case err != nil:
			return err
		default:
			ready = append(ready, e)
		}
	}

	settled, did := 0, "settled"
	if len(ready) > 0 {
		list, rows := unknownList(ready)
		proceed, err := a.approve(s, settler, list, rows, countKeys(len(ready))+". "+s.questionForMany)
		if err != nil {
			return err
		}
		if !proceed {
			settled, did, ready = len(ready), "would settle", nil
		}
	}
	for _, e := range ready {
		switch err := settler.settle(ctx, e, s.verdict); {
		case codeOf(err) == exitState:
			skip(e, err)
		case err != nil:
			return fmt.Errorf("stopped after %d of %s, at %s: %w", settled, countKeys(len(listed)), identityWords(e), err)
		default:
			settled++
		}
	}

	summary := fmt.Sprintf("%s %d of %s", did, settled, countKeys(len(listed)))
	if skipped != nil {
		return &exitError{errors.New(summary + ", and skipped the rest"), codeOf(skipped)}
	}
	fmt.Fprintln(a.stderr, summary)
	return nil
}

// checkSteps refuses a key whose steps may contradict a bulk verdict. For example,
// the answer "not charged" would hide a charge that a step has made. It warns of
// the steps of any other key.
func (a *app) checkSteps(ctx context.Context, s *settlement, settler *settler, e idempotency.Entry) error {
	call, err := settler.dryRunGuard.Inspect(ctx, e.Scope, e.Method, e.Key)
	if err != nil {
		return err
	}
	e.Steps = stepsWithin(call, e.Step)
	var obstacles []string
	for _, step := range e.Steps {
		if s.answers || step.State != idempotency.StateDone {
			obstacles = append(obstacles, fmt.Sprintf("its step %s is %s", word(step.Step), stateWord(step)))
		}
	}
	if !s.answers && e.StepsMissed {
		obstacles = append(obstacles, missedSteps)
	}
	if len(obstacles) > 0 {
		return exitState.errorf("%s; see idemctl show, and settle it by name", strings.Join(obstacles, ", "))
	}
	a.warn(settler, e, s.warnings(e))
	return nil
}

func identityWords(e idempotency.Entry) string {
	words := word(e.Scope) + " " + formatMethod(e.Method, word) + " " + word(e.Key)
	if e.Step != "" {
		words += " --step " + word(e.Step)
	}
	return words
}

func countKeys(n int) string {
	if n == 1 {
		return "1 key"
	}
	return fmt.Sprintf("%d keys", n)
}
