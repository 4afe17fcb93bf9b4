package idemtest

import (
	"fmt"
	"slices"

	"github.com/idempotency/idempotency/internal/engine"
)

// moment is when a crash happens within a step or the call.
type moment int

const (
	never       moment = iota
	unclaimed          // before the step is claimed
	claimed            // before its function runs
	uncommitted        // before its transaction commits
	unsaved            // after its function returns
	saved              // after its result is saved
)

// wholeCall is the path of a call's own claim.
const wholeCall = ""

// point is where a process is to crash. The zero point is nowhere.
type point struct {
	moment moment
	path   string
	// ordinal, if not 0, picks the nth claim. It is for a step whose name differs between runs.
	ordinal int
}

func (p point) picks(path string, ordinal int) bool {
	if p.ordinal != 0 {
		return p.ordinal == ordinal
	}
	return p.moment != never && p.path == path
}

func (p point) String() string {
	what := "the handler"
	if step, ok := engine.UndoneStep(p.path); ok {
		what = fmt.Sprintf("the undo of step %q", step)
	} else if p.path != wholeCall {
		what = fmt.Sprintf("step %q", p.path)
	}
	return fmt.Sprintf([...]string{
		unclaimed:   "a crash before %s",
		claimed:     "a crash at the start of %s",
		uncommitted: "a crash before the commit of %s",
		unsaved:     "a crash at the end of %s, before its result is saved",
		saved:       "a crash after %s",
	}[p.moment], what)
}

// crashPoints lists the points of a call that made the claims in run. other is a
// second run, which shows whose names are stable.
func crashPoints(run, other []*claim) []point {
	var points, last []point
	for i, c := range run {
		ordinal := i + 1
		if slices.ContainsFunc(other, func(o *claim) bool { return o.path == c.path }) {
			ordinal = 0
		}
		for _, m := range c.moments() {
			p := (point{m, c.path, ordinal})
			if c.path == wholeCall && m != claimed {
				last = append(last, p)
			} else {
				points = append(points, p)
			}
		}
	}
	return append(points, last...)
}

func (c *claim) moments() []moment {
	if c.unwritten {
		return []moment{saved}
	}
	return slices.DeleteFunc([]moment{unclaimed, claimed, uncommitted, unsaved, saved}, func(m moment) bool {
		return m == uncommitted && !c.committed || c.path == wholeCall && (m == unclaimed || m == saved)
	})
}
