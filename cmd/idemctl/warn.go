package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
)

// warnings returns what an operator must know before the verdict is applied to e, which has its steps.
func (s *settlement) warnings(e idempotency.Entry) (list []string) {
	var succeeded []string
	for _, step := range e.Steps {
		if step.State == idempotency.StateDone && !hasFailed(step) {
			succeeded = append(succeeded, word(step.Step))
		}
	}
	finished := "its finished steps have had their effects: " + strings.Join(succeeded, ", ")
	switch {
	case s.fails && e.Cause == idempotency.CauseUnreadable:
		list = append(list, "the step has finished, and an error would hide what it did; give it its result")
	case s.fails && len(succeeded) > 0:
		list = append(list, finished+". An error tells the caller that nothing was done, so undo them first")
	case !s.answers && len(succeeded) > 0:
		list = append(list, finished+". A release does not undo them")
	}
	if !s.answers && e.Step == "" && len(e.Steps) > 0 {
		list = append(list, "a call that has steps is not freed: it stays listed with the cause unfinished, until a retry finishes it")
	}
	return list
}

// warn prints a warning about e's expired steps, if one is due, and then the others.
func (a *app) warn(ctx context.Context, settler *settler, e idempotency.Entry, others []string) error {
	expired, err := expiredStepsWarning(ctx, settler, e)
	for _, warning := range slices.Concat(expired, others) {
		fmt.Fprintf(a.stderr, "warning: %s: %s\n", identityWords(e), warning)
	}
	return err
}

// expiredStepsWarning returns at most one warning. Expired steps leave nothing behind, so an
// old call that had steps looks like one that never had any.
func expiredStepsWarning(ctx context.Context, settler *settler, e idempotency.Entry) ([]string, error) {
	if e.State != idempotency.StateUnknown || e.Step != "" || len(e.Steps) > 0 {
		return nil, nil
	}
	if e.Cause == idempotency.CauseUnfinished {
		return []string{"its steps have expired, or are encrypted with a key that was not given. " +
			"No retry can finish a call whose steps have expired: finish it by hand, and resolve it"}, nil
	}
	const risk = "any steps that it finished have expired, and a retry after a release would run them again"
	ttl, err := settler.answerTTL(ctx, e)
	switch {
	case err != nil:
		return nil, err
	case time.Since(e.Started) > ttl:
		return []string{fmt.Sprintf("it is older than its TTL of %v, so %s", ttl, risk)}, nil
	case e.Attempt > 1: // Started is the last attempt's.
		return []string{fmt.Sprintf("if its first attempt is older than its TTL of %v, %s", ttl, risk)}, nil
	default:
		return nil, nil
	}
}

// correctionMark is between a step's name and a number, in the name of the key that stands in for it.
const correctionMark = "%fix"

// correctionOf returns the unknown key that stands in for a call's step, if there is one.
func correctionOf(call idempotency.Entry, step string) (idempotency.Entry, bool) {
	for _, e := range call.Steps {
		if name, _, _ := strings.Cut(e.Step, correctionMark); name == step && e.Cause == idempotency.CauseUnreadable {
			return e, true
		}
	}
	return idempotency.Entry{}, false
}

// suggestCorrections prints the command that mends each unreadable result among entries.
func (a *app) suggestCorrections(entries []idempotency.Entry) {
	for _, e := range entries {
		if e.Cause != idempotency.CauseUnreadable {
			continue
		}
		answer := "--result JSON"
		if name, isMessage := strings.CutPrefix(e.ResultType, "protobuf "); isMessage {
			answer = "-d FILE --type " + word(name) + " --response JSON"
		}
		step, _, _ := strings.Cut(e.Step, correctionMark)
		fmt.Fprintf(a.stderr, "step %s has finished, but its result cannot be read; to correct it: idemctl resolve --id %s %s\n", word(step), e.ID, answer)
	}
}
