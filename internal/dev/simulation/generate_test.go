package simulation

import (
	"fmt"
	"time"

	"pgregory.net/rapid"
)

// maxDepth limits how deeply steps, loops, groups and fallbacks nest.
const maxDepth = 3

// generator draws one scenario. In each list of choices the plainest comes first,
// since that is what a failure shrinks towards. A choice that is repeated is likelier.
type generator struct {
	names        int
	transactions bool // the program has one
	// gentle keeps every outcome from breaking, which few large programs would by chance.
	gentle bool
}

func oneOf[T any](t *rapid.T, choices ...T) T { return rapid.SampledFrom(choices).Draw(t, "") }

// oneIn takes a power of two. It tosses coins, since rapid's integers favour small values.
func oneIn(t *rapid.T, n int) bool { return n == 1 || rapid.Bool().Draw(t, "") && oneIn(t, n/2) }

func listOf[T any](t *rapid.T, least, most int, draw func(*rapid.T) T) []T {
	return rapid.SliceOfN(rapid.Custom(draw), least, most).Draw(t, "")
}

var scenarios = rapid.Custom(func(t *rapid.T) scenario {
	g := &generator{gentle: oneIn(t, 4)}
	s := scenario{transport: oneOf(t, transports...)}
	s.dated = s.transport.dates && oneIn(t, 2)
	s.handler = g.handler(t, s.transport.completes)
	s.first = g.call(t)
	// Only a dated key is promised to outlast a loss. A store that has transactions
	// loses the handler's rows along with its records.
	losses := s.dated && !g.transactions
	if oneIn(t, 2) { // A fault does most harm while the handler first runs.
		s.events = []timedEvent{{g.moment(t), g.fault(t, s.first.server, losses)}}
	}
	s.events = append(s.events, listOf(t, 0, 7, func(t *rapid.T) timedEvent { return timedEvent{g.pause(t), g.event(t, losses)} })...)
	return s
})

func (g *generator) name(prefix string) string {
	g.names++
	return fmt.Sprint(prefix, g.names)
}

func (g *generator) script(t *rapid.T, gentle, breaking []outcome) script {
	if !g.gentle {
		gentle = append(gentle, breaking...)
	}
	return rapid.SliceOfN(rapid.SampledFrom(gentle), 1, 2).Draw(t, "")
}

func (g *generator) policy(t *rapid.T, recoveries ...recovery) policy {
	p := policy{recovery: oneOf(t, recoveries...), retryable: oneIn(t, 4)}
	if (p.recovery == rerun || p.recovery == reconcile) && oneIn(t, 4) {
		p.maxRuns = oneOf(t, 2, 1, 3)
	}
	return p
}

func (g *generator) handler(t *rapid.T, completes bool) function {
	if !completes {
		return g.function(t, 0, g.policy(t, "", rerun, rerun, reconcile), false)
	}
	p := g.policy(t, "", rerun, rerun, reconcile, singleTransaction)
	return g.function(t, 0, p, p.recovery == singleTransaction || oneIn(t, 4))
}

// function draws a body, which ends with a transaction if it completes.
func (g *generator) function(t *rapid.T, depth int, p policy, completes bool) function {
	f := function{policy: p}
	if p.recovery != singleTransaction {
		least := 1
		if completes {
			least = 0
		}
		f.body = listOf(t, least, 3, func(t *rapid.T) statement { return g.statement(t, depth) })
	}
	if completes {
		f.body = append(f.body, g.transaction(t, p, depth == 0 && oneIn(t, 2)))
	}
	if oneIn(t, 4) {
		f.body = append(f.body, g.ending(t))
	}
	return f
}

func (g *generator) statement(t *rapid.T, depth int) statement {
	switch oneOf(t, "steps", "steps", "action", "steps", "ending") {
	case "action":
		return g.action(t)
	case "ending":
		return g.ending(t)
	default:
		return g.steps(t, depth)
	}
}

// steps draws a statement whose effects are all in steps. The guard cannot see any
// other, so only these may be alternatives, or be left running.
func (g *generator) steps(t *rapid.T, depth int) statement {
	inner := func(t *rapid.T) statement { return g.steps(t, depth+1) }
	if depth >= maxDepth-1 {
		return g.step(t, depth)
	}
	switch oneOf(t, "step", "step", "group", "step", "loop") {
	case "group":
		return group{oneOf(t, waitForAll, cancelOthers, cancelOthers, abandonOthers), listOf(t, 2, 3, inner)}
	case "loop":
		return loop{2, listOf(t, 1, 2, inner)}
	default:
		return g.step(t, depth)
	}
}

func (g *generator) step(t *rapid.T, depth int) statement {
	s, nests := step{name: g.name("s")}, depth < maxDepth-1
	s.policy = g.policy(t, "", rerun, reconcile, "", rerun, reconcile, singleTransaction)
	completes := s.policy.recovery == singleTransaction || oneIn(t, 16)
	switch {
	case nests && oneIn(t, 4):
		s.function = g.function(t, depth+1, s.policy, completes)
	case completes:
		s.body = block{g.transaction(t, s.policy, false)}
	default:
		s.body = block{g.action(t)}
	}
	if oneIn(t, 4) {
		s.retries = oneOf(t, 1, 2)
	}
	if s.catches = oneOf(t, "", catchAll, catchDecline, ""); s.catches != "" && nests {
		s.fallback = listOf(t, 0, 1, func(t *rapid.T) statement { return g.steps(t, depth+1) })
	}
	return s
}

func (g *generator) action(t *rapid.T) statement {
	c := charge{name: g.name("c"), distant: oneIn(t, 2)}
	if oneIn(t, 2) {
		c.script = g.script(t, []outcome{declined, notExecuted, rateLimited, notExecuted, slow}, []outcome{replyLost, requestLost, replyLost, panics})
	}
	if oneIn(t, 4) {
		return remoteCharge{c, oneIn(t, 2)}
	}
	return c
}

func (g *generator) ending(t *rapid.T) statement {
	return ending{g.name("r"), g.script(t, []outcome{notExecuted, declined, rateLimited, ""}, []outcome{unavailable, plainError, doubted, panics})}
}

func (g *generator) transaction(t *rapid.T, p policy, outside bool) statement {
	g.transactions = true
	s := transaction{name: g.name("t"), outside: outside, ignoresComplete: oneIn(t, 4)}
	if oneIn(t, 2) {
		s.script = g.script(t, []outcome{slow}, []outcome{rollsBack, replyLost, rollsBack, completeFails})
	}
	// With no claim, the guard takes a success as the function's word that it has committed.
	s.ignoresCommit = !outside && p.recovery != singleTransaction && oneIn(t, 4)
	return s
}

// pause draws the time between two events. A run of a handler takes some ticks.
func (g *generator) pause(t *rapid.T) time.Duration {
	if oneIn(t, 2) {
		return g.moment(t)
	}
	return oneOf(t, time.Second, lease+time.Second, 2*lease+time.Second, ttl+time.Minute, ttl*2/3, 3*24*time.Hour)
}

func (*generator) moment(t *rapid.T) time.Duration {
	return time.Duration(rapid.IntRange(1, 24).Draw(t, "")) * tick
}

func (*generator) server(t *rapid.T) int { return oneOf(t, 0, 1, 0, 0, 0, serverCount-1) }

func (g *generator) call(t *rapid.T) call {
	c := call{server: g.server(t), exits: oneIn(t, 8)}
	if oneIn(t, 8) {
		c.patience, c.deadline = g.moment(t), oneIn(t, 2)
	}
	return c
}

func (g *generator) event(t *rapid.T, losses bool) event {
	switch oneOf(t, "call", "fault", "call", "fault", "call", "fault", "operator") {
	case "fault":
		return g.fault(t, g.server(t), losses)
	case "operator":
		return operator{}
	default:
		return g.call(t)
	}
}

func (*generator) fault(t *rapid.T, server int, losses bool) event {
	switch kind := oneOf(t, "crash", "outage", "loss", "outage"); {
	case kind == "crash":
		return crash{server}
	case kind == "loss" && losses:
		return loss{oneOf(t, 365*24*time.Hour, 2*time.Second, 4*tick, 3*lease)}
	default:
		return outage{
			server: server, length: oneOf(t, 3*lease, 2*tick, time.Second, lease+time.Second),
			writes: oneOf(t, writesRefused, writesLost, writesLand, writesLandLate), shard: oneOf(t, 0, 1, shardCount),
		}
	}
}
