package main

import (
	"slices"
	"testing"

	"google.golang.org/grpc/codes"
)

func TestBrokenChecks(t *testing.T) {
	first := entry{Op: 1, Kind: paid, Call: callID{1, 1}}
	second := entry{Op: 1, Kind: paid, Call: callID{2, 1}}
	anothers := entry{Op: 2, Kind: paid, Call: callID{1, 1}}
	declined := entry{Op: 1, Kind: paid, Call: callID{1, 1}, Code: codes.FailedPrecondition}
	for name, tc := range map[string]struct {
		policy            policy
		answered, effects []entry
		want              []row
	}{
		"once":                      {byDefault, []entry{first}, []entry{first}, nil},
		"twice, with one answer":    {byDefault, []entry{first}, []entry{first, second}, []row{rowDoubleRuns}},
		"twice, with both answers":  {byReconcile, []entry{first, second}, []entry{first, second}, []row{rowDoubleRuns, rowTwoAnswers}},
		"another caller's answer":   {byDefault, []entry{anothers}, []entry{first}, []row{rowForeignAnswer}},
		"an answer with no effect":  {byDefault, []entry{first}, nil, []row{rowForeignAnswer}},
		"a failure told as success": {byDefault, []entry{first}, []entry{declined}, []row{rowForeignAnswer}},
		"Complete once":             {byComplete, []entry{first}, []entry{first}, nil},
		"Complete never":            {byComplete, nil, nil, []row{rowNotExactlyOnce}},
		"Complete twice":            {byComplete, []entry{first}, []entry{first, second}, []row{rowDoubleRuns, rowNotExactlyOnce}},
	} {
		if got := brokenChecks(tc.policy, answersTo(tc.answered), tc.effects); !slices.Equal(got, tc.want) {
			t.Errorf("%s: got %q, want %q", name, got, tc.want)
		}
	}
}

func TestBrokenNestedChecks(t *testing.T) {
	payments := func(items ...uint32) (effects []entry) {
		for i, item := range items {
			effects = append(effects, entry{Kind: paid, Call: callID{1, uint32(i)}, Item: item})
		}
		return effects
	}
	naming := func(effects ...entry) answer { return answerToAll(effects) }
	each, equal := payments(0, 1, 2), payments(0, 0, 0)
	for name, tc := range map[string]struct {
		how     shape
		answer  answer
		effects []entry
		want    []row
	}{
		"each once":             {inLoop, naming(each...), each, nil},
		"equal requests":        {allEqual, naming(equal...), equal, nil},
		"called off halfway":    {freshlyStamped, calledOff, payments(0), nil},
		"an item twice":         {freshlyStamped, calledOff, payments(0, 0), []row{rowDoubleLegs}},
		"an equal one too many": {allEqual, naming(equal...), payments(0, 0, 0, 0), []row{rowDoubleLegs, rowForeignAnswer}},
		"equal requests merged": {allEqual, naming(equal[0], equal[0], equal[0]), equal[:1], []row{rowForeignAnswer}},
	} {
		if got := brokenNestedChecks(tc.how, []answer{tc.answer}, tc.effects); !slices.Equal(got, tc.want) {
			t.Errorf("%s: got %q, want %q", name, got, tc.want)
		}
	}
}

func TestBrokenStepChecks(t *testing.T) {
	by := func(serial uint32, code codes.Code) []entry {
		return []entry{{Kind: paid, Call: callID{1, serial}, Code: code}}
	}
	a, b, c, d, declined := by(1, codes.OK), by(2, codes.OK), by(3, codes.OK), by(4, codes.OK), by(5, codes.FailedPrecondition)
	naming := func(effects ...[]entry) answer { return answerToAll(slices.Concat(effects...)) }
	for name, tc := range map[string]struct {
		answer  answer
		effects stepEffects
		want    []row
	}{
		"each once":                {naming(a, b, c, d), stepEffects{a, b, c, d}, nil},
		"declined halfway":         {answerTo(declined[0]), stepEffects{a, declined}, nil},
		"a step twice":             {naming(a, b, c, d), stepEffects{slices.Concat(a, a), b, c, d}, []row{rowDoubleSteps, rowForeignAnswer}},
		"a step left out":          {naming(a, b, d), stepEffects{a, b, nil, d}, []row{rowMissingStep}},
		"a step after the failure": {answerTo(declined[0]), stepEffects{a, declined, c}, []row{rowForeignAnswer}},
	} {
		if got := brokenStepChecks([]answer{tc.answer}, tc.effects); !slices.Equal(got, tc.want) {
			t.Errorf("%s: got %q, want %q", name, got, tc.want)
		}
	}
}

func TestWhyUnknown(t *testing.T) {
	const owner = 7
	call, other := callID{1, 1}, callID{1, 2}
	claim := entry{Kind: claimed, Call: call, Owner: owner}
	takeover := entry{Kind: claimed, Call: callID{2, 1}, Owner: 8, Replaces: owner}
	freed := entry{Kind: letGo, Call: call}
	for name, tc := range map[string]struct {
		history history
		policy  policy
		fate    fate
		want    row
	}{
		"killed while holding":       {history{claim}, byDefault, killed, rowUnknownKilled},
		"gave up while holding":      {history{claim}, byDefault, gaveUp, rowUnknownGaveUp},
		"ambiguous":                  {history{claim, {Kind: doubted, Call: call}, freed}, byDefault, closedCleanly, rowUnknownAmbiguous},
		"given back":                 {history{claim, takeover, freed}, byReconcile, closedCleanly, rowUnknownGivenBack},
		"taken over by default":      {history{claim, takeover, freed}, byDefault, closedCleanly, rowUnexplained},
		"killed after letting go":    {history{claim, freed}, byDefault, killed, rowUnexplained},
		"gave up after letting go":   {history{claim, freed}, byDefault, gaveUp, rowUnexplained},
		"closed cleanly":             {history{claim}, byReconcile, closedCleanly, rowUnexplained},
		"another call was ambiguous": {history{claim, {Kind: doubted, Call: other}, freed}, byDefault, killed, rowUnexplained},
		"overloaded after claiming":  {history{claim, {Kind: shed, Call: call}}, byDefault, killed, rowShedLate},
		"cancelled, and not saved":   {history{claim, {Kind: interrupted, Call: call}}, byDefault, closedCleanly, rowUnexplained},
		"nobody claimed it":          {nil, byDefault, killed, rowUnexplained},
	} {
		if got := whyUnknown(tc.history, owner, tc.policy, map[processID]fate{1: tc.fate}); got != tc.want {
			t.Errorf("%s: got %q, want %q", name, got, tc.want)
		}
	}
}
