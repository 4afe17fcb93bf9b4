package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/engine"
)

const missedSteps = "a run did not reach steps that another build took"

// warnings returns what an operator must know before the verdict is applied to e, which has its steps.
func (s *settlement) warnings(e idempotency.Entry) (list []string) {
	standing := standingSteps(e)
	finished := "its finished steps have had their effects: " + strings.Join(standing, ", ")
	switch {
	case s.fails && e.Cause == idempotency.CauseUnreadable:
		list = append(list, "the step has finished, and an error would hide what it did; give it its result")
	case s.fails && len(standing) > 0:
		list = append(list, finished+". An error tells the caller that nothing was done, and resolve runs no undo, so undo them first")
	case !s.answers && len(standing) > 0:
		list = append(list, finished+". A release does not undo them")
	}
	if !s.answers && e.StepsMissed {
		list = append(list, missedSteps+". If a deploy has renamed or moved one, a release makes its effect happen twice; roll back instead")
	}
	switch {
	case e.Step != "":
	case s.answers && e.Undoing != nil:
		list = append(list, "it has failed and is being undone, and once it is resolved its remaining undos never run. To have them run, settle the undo that is unknown instead")
	case s.answers && isResuming(e):
		list = append(list, "servers are still resuming it, and once it is resolved none of its remaining steps or undos runs")
	case !s.answers && len(e.Steps) > 0:
		list = append(list, "a call that has steps is not freed: it stays listed with the cause unfinished, until a retry or a server finishes it")
	}
	return list
}

// standingSteps names e's steps that have succeeded, and have not been undone.
func standingSteps(e idempotency.Entry) (names []string) {
	undone := map[string]bool{}
	for _, step := range e.Steps {
		if path, isUndo := engine.UndoneStep(step.Step); isUndo && step.State == idempotency.StateDone {
			undone[path] = true
		}
	}
	for _, step := range e.Steps {
		outermost, _, _ := strings.Cut(step.Step, "/")
		path, isUndo := engine.UndoneStep(outermost)
		if !isUndo && !undone[path] && step.State == idempotency.StateDone && !hasFailed(step) {
			names = append(names, word(step.Step))
		}
	}
	return names
}

// warn prints why e's steps are not listed, if it may have some, and then the other warnings.
func (a *app) warn(settler *settler, e idempotency.Entry, warnings []string) {
	switch {
	case e.StepsExpired:
		warnings = slices.Insert(warnings, 0, "it is older than its TTL, so any steps that it finished have expired. "+
			"No retry can take a step, even after a release: finish it by hand, and resolve it")
	case e.Step != "" || len(e.Steps) > 0:
	case e.Resumable && !settler.hasKeys, !e.Resumable && e.Cause == idempotency.CauseUnfinished:
		warnings = slices.Insert(warnings, 0, "any steps that it has are encrypted; give the servers' keys in --key-file or IDEMCTL_KEYS")
	}
	for _, warning := range warnings {
		fmt.Fprintf(a.stderr, "warning: %s: %s\n", identityWords(e), warning)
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
