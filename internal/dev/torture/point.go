package main

import (
	"fmt"
	"slices"
	"time"
)

// moment is a place in a handler, or in a step, at which a script can park it.
type moment uint8

const (
	beforeStep moment = iota + 1
	// beforeEffect comes after the claim. In a transaction, only the commit is left.
	beforeEffect
	afterEffect
	afterStep
	// beforeSave is in the write of the answer, which its caller need not wait for.
	beforeSave
)

// point is where a strike catches a call.
type point struct {
	policy policy
	step   int
	moment moment
	name   string
}

var points = func() (all []point) {
	for i, name := range stepNames {
		all = append(all,
			point{bySteps, i, beforeStep, "before " + name},
			point{bySteps, i, beforeEffect, "in " + name + ", before its effect"},
			point{bySteps, i, afterEffect, "in " + name + ", after its effect"},
			point{bySteps, i, afterStep, "after " + name})
	}
	return append(all,
		point{bySingle, 0, beforeEffect, "before a single transaction commits"},
		point{bySingle, 0, afterEffect, "after a single transaction commits"},
		point{byDefault, 0, beforeSave, "between the reply and the save"})
}()

// row counts the calls that a strike of one kind has caught there.
func (p point) row(verb string) row { return row(fmt.Sprint(verb, " ", p.name)) }

// reach parks the visit if its script says so, until the strike is over.
func (v *visit) reach(l ledger, m moment) {
	if v.script.parks != m {
		return
	}
	op := v.op.parent()
	must(l.append(entry{Op: op, Kind: parked, Call: v.call}))
	for {
		h, err := l.history(op)
		must(err)
		if h.has(dismissed, callID{}) {
			return
		}
		time.Sleep(lease / 3)
	}
}

func (h history) isParked() bool {
	return slices.ContainsFunc(h, func(e entry) bool { return e.Kind == parked })
}
