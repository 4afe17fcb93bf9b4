package simulation

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	"pgregory.net/rapid"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// An order is a scenario under WithResume. Each of its steps has an undo, apart from the
// last, and it has no effect outside them. Its client may never return.

const (
	orderIsWhole invariant = "an order ends wholly done or wholly undone"
	orderEnds    invariant = "only a step that can be neither repeated nor looked up waits for a person"
)

const (
	undoSuffix = "%undo"
	lastStep   = "ship"
	// orderTTL outlasts the backoff of an order whose every script and trap fails a run.
	orderTTL = 6 * time.Hour
)

var orders = rapid.Custom(func(t *rapid.T) scenario {
	g := &generator{gentle: oneIn(t, 4)}
	s := scenario{resumed: true, transport: oneOf(t, transports[0], transports[1], transports[3])}
	s.handler = function{policy{recovery: rerun}, block{g.undoableStep(t)}}
	s.handler.body = append(s.handler.body, listOf(t, 0, 3, g.orderStatement)...)
	s.handler.body = append(s.handler.body, step{name: lastStep, function: g.orderFunction(t)})
	s.first, s.transactions = g.call(t), g.transactions
	s.traps = listOf(t, 0, 4, func(t *rapid.T) trap {
		return trap{rapid.IntRange(1, 16).Draw(t, ""), time.Duration(rapid.IntRange(0, 8).Draw(t, "")) * tick, g.fault(t, 0, false)}
	})
	if oneIn(t, 2) {
		s.events = listOf(t, 1, 4, func(t *rapid.T) timedEvent {
			return timedEvent{min(g.pause(t), 3*lease), g.event(t, false)}
		})
	}
	return s
})

func (g *generator) orderStatement(t *rapid.T) statement {
	switch oneOf(t, "decline", "step", "ending", "group", "fallback", "decline") {
	case "decline": // A later run would decide otherwise.
		return ending{g.name("r"), oneOf(t, script{declined}, script{"", declined}, script{declined, declined})}
	case "ending":
		return g.ending(t)
	case "group":
		branch := func(t *rapid.T) statement { return g.undoableStep(t) }
		return group{oneOf(t, waitForAll, cancelOthers, abandonOthers), listOf(t, 2, 3, branch)}
	case "fallback":
		s := g.undoableStep(t)
		s.catches, s.fallback = oneOf(t, catchDecline, catchAll), block{g.undoableStep(t)}
		return s
	default:
		return g.undoableStep(t)
	}
}

func (g *generator) undoableStep(t *rapid.T) step {
	s, undo := step{name: g.name("s"), function: g.orderFunction(t)}, g.orderFunction(t)
	s.undo = &undo
	return s
}

// orderFunction draws a step or an undo that has one effect.
func (g *generator) orderFunction(t *rapid.T) function {
	p := policy{recovery: oneOf(t, rerun, reconcile, "", rerun, reconcile, singleTransaction), retryable: oneIn(t, 4)}
	if p.recovery == singleTransaction || oneIn(t, 16) {
		return function{p, block{g.transaction(t, p, false)}}
	}
	c := charge{name: g.name("c"), distant: oneIn(t, 2)}
	if oneIn(t, 2) {
		gentle := []outcome{declined, notExecuted, rateLimited}
		if p.recovery != rerun { // Nothing can keep a frozen repeat from coming after a decline or an undo.
			gentle = append(gentle, slow)
		}
		c.script = g.script(t, gentle, []outcome{replyLost, requestLost, panics})
	}
	return function{p, block{c}}
}

// trap is a fault for whichever server is running a function, since resumed runs come
// at times that no event could aim for.
type trap struct {
	run   int // counted over the handler, its steps and their undos
	after time.Duration
	fault event
}

func (t trap) String() string {
	return fmt.Sprintf("%v into run %d, on its server in place of 0: %v", t.after, t.run, t.fault)
}

// springTraps needs w.mu.
func (w *world) springTraps(r *run) {
	for _, t := range w.traps {
		if t.run != len(w.runs) {
			continue
		}
		time.AfterFunc(t.after+tick/3, func() {
			w.logf("in %s: %v", r.function, t.fault)
			if o, ok := t.fault.(outage); ok {
				r.server.cutOff(o)
			} else {
				r.server.kill()
			}
		})
	}
}

// resumeOn returns the option with which s resumes the scenario's call.
func (w *world) resumeOn(s *server) idempotency.Option {
	resume := func(ctx context.Context) (string, error) {
		req := &request{world: w, server: s, arrived: time.Now(), leaves: true}
		result, failed := w.handler.call(ctx, place{run: &run{request: req, function: handlerName, response: w.transport.response}})
		return result, failed.cause()
	}
	if w.transport.method == jobName {
		return idempotency.WithResume(func(ctx context.Context, _, _ string) (string, error) { return resume(ctx) })
	}
	return idempotency.WithResume(func(ctx context.Context, _ string, _ *testpb.Request) (*testpb.Response, error) {
		result, err := resume(ctx)
		return &testpb.Response{Receipt: result}, err
	})
}

// undoOptions returns the option for the step's undo, if it has one.
func (s step) undoOptions(in place) []idempotency.Option {
	if s.undo == nil {
		return nil
	}
	return []idempotency.Option{idempotency.WithUndo(func(ctx context.Context, receipt string) error {
		inner := &run{request: in.request, outer: in.run, function: in.name(s.name) + undoSuffix, response: text, undoes: receipt}
		_, failed := s.undo.call(ctx, place{run: inner, item: in.item})
		return failed.cause()
	}, s.undo.policy.options(in.world)...)}
}

// checkOrder must be called inside a bubble. Only once the order has ended does a client come back.
func checkOrder(s scenario, f flaws) (found *violation) {
	w := newWorld(s, f, true)
	w.playEvents(func() { found = cmp.Or(found, w.checkInSight()) })
	entry, unfinished := w.awaitOrder()
	found = cmp.Or(w.checkEffects(), found, unfinished)
	if found == nil && entry.State == idempotency.StateDone {
		found = w.checkWhole(entry.Status.Code() == codes.OK)
		w.call(call{server: 1})
		found = cmp.Or(found, w.checkSuccesses(), w.checkAnswers())
	}
	w.close()
	if found != nil {
		found.log = w.log
	}
	return found
}

// awaitOrder keeps servers running until the order has ended, or is known never to have
// begun. An operator settles a step only if resuming has given up, and that step's policy
// leaves it to a person.
func (w *world) awaitOrder() (entry idempotency.Entry, _ *violation) {
	for time.Since(w.began) < orderTTL-time.Minute {
		for n := range serverCount {
			w.server(n)
		}
		time.Sleep(lease)
		synctest.Wait()
		entry = must(w.console.Inspect(context.Background(), scope, w.transport.method, key))
		if entry.State == idempotency.StateDone || entry.State == idempotency.StateAbsent {
			time.Sleep(slowness) // for any effect that is still on its way
			return entry, w.checkInSight()
		}
		if time.Since(w.began) > 12*lease && w.db.lostDuring(period{w.began, time.Now()}) {
			return entry, nil // It may wait for a person, or for a result that is gone.
		}
		for _, e := range entry.Steps {
			if entry.GaveUp && e.State == idempotency.StateUnknown && w.handler.body.leavesToPerson(e.Step) {
				err := w.console.Settle(context.Background(), e, must(w.investigate(e.Call, false)))
				w.logf("the operator settles %s: %v", e.Step, err)
			}
		}
	}
	var steps []string
	for _, e := range entry.Steps {
		steps = append(steps, fmt.Sprint(e.Step, " ", e.State))
	}
	return entry, violated(orderEnds, "the order is %s after %d resumes, with the steps %q", entry.State, entry.Resumes, steps)
}

// leavesToPerson reports whether the named step or undo has the default policy.
func (b block) leavesToPerson(name string) bool {
	return slices.ContainsFunc(b, func(s statement) bool {
		switch s := s.(type) {
		case group:
			return s.branches.leavesToPerson(name)
		case step:
			return name == s.name && s.policy.recovery == "" || name == s.name+undoSuffix && s.undo.policy.recovery == "" ||
				s.fallback.leavesToPerson(name)
		default:
			return false
		}
	})
}

// checkWhole holds an order's effects against its answer. A repeat that a policy allows
// counts as the same effect.
func (w *world) checkWhole(succeeded bool) *violation {
	var standing []string // the steps whose effects have not been undone, oldest first
	undoing, seen := false, map[string]bool{}
	for _, e := range w.bank.find(func(effect) bool { return true }) {
		if seen[e.by.function] {
			continue
		}
		seen[e.by.function] = true
		undone, isUndo := strings.CutSuffix(e.by.function, undoSuffix)
		i := slices.Index(standing, undone)
		switch {
		case !isUndo && undoing:
			return violated(orderIsWhole, "%s has happened after an undo", e.receipt)
		case !isUndo:
			standing = append(standing, e.by.function)
		case succeeded:
			return violated(orderIsWhole, "the order has succeeded, and %s has been undone", undone)
		case i < 0, len(w.bank.find(func(f effect) bool { return f.by.function == undone && f.receipt == e.by.undoes })) == 0:
			return violated(orderIsWhole, "%s has undone %q, which is no effect of its step", e.receipt, e.by.undoes)
		case i < len(standing)-1 && !slices.ContainsFunc(w.handler.body, func(s statement) bool { _, ok := s.(group); return ok }):
			return violated(orderIsWhole, "%s has been undone before %s", undone, standing[i+1:])
		default:
			undoing, standing = true, slices.Delete(standing, i, i+1)
		}
	}
	if succeeded && !seen[lastStep] || !succeeded && len(standing) > 0 {
		return violated(orderIsWhole, "the order has %s, with the effects of %s", cmp.Or(when(succeeded, "succeeded"), "failed"), standing)
	}
	return nil
}

func playOrder(t *testing.T, s scenario, f flaws) (found *violation) {
	synctest.Test(t, func(*testing.T) { found = checkOrder(s, f) })
	return found
}

func TestGeneratedOrders(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(r *rapid.T) {
		if found := playOrder(t, orders.Draw(r, "order"), flaws{}); found != nil {
			r.Fatal(found)
		}
	})
}

// ordersWithALoss have no client that returns, and no transaction, whose rows would be lost too.
var ordersWithALoss = rapid.Custom(func(t *rapid.T) scenario {
	s := orders.Filter(func(s scenario) bool { return !s.transactions }).Draw(t, "")
	after := time.Duration(rapid.IntRange(1, 12).Draw(t, "")) * lease / 2
	lostFrom := time.Duration(rapid.IntRange(1, 24).Draw(t, "")) * tick / 2
	s.events = []timedEvent{{after, loss{after - lostFrom}}}
	return s
})

func TestGeneratedOrdersWithALoss(t *testing.T) {
	t.Parallel()
	for seed := range 500 {
		s := ordersWithALoss.Example(seed)
		if found := playOrder(t, s, flaws{}); found != nil {
			t.Fatalf("order %d: %#v\n%v", seed, s, found)
		}
	}
	for seed := range 5000 {
		if found := playOrder(t, ordersWithALoss.Example(seed), flaws{lossUnnoticed: true}); found != nil && found.invariant == orderIsWhole {
			return
		}
	}
	t.Error("every order was whole, although its loss went unnoticed")
}

func TestSimulationFindsAnOrderLeftHalfDone(t *testing.T) {
	for want, f := range map[invariant]flaws{orderIsWhole: {errorUnrecorded: true}, orderEnds: {scanFindsNothing: true}} {
		t.Run(string(want), func(t *testing.T) {
			for seed := range 5000 {
				if found := playOrder(t, orders.Example(seed), f); found != nil && found.invariant == want {
					t.Logf("order %d: %s", seed, found.detail)
					return
				}
			}
			t.Error("it held for every order")
		})
	}
}

// A step under WithSingleTransaction has no claim that would show it to another server.
func TestAnOrderIsNotUndoneAroundAnOpenTransaction(t *testing.T) {
	undone := func(name string, f function) step {
		return step{name: name, function: f, undo: &function{policy{recovery: rerun}, block{charge{name: "undo-" + name}}}}
	}
	s := scenario{resumed: true, transport: transports[0], handler: function{policy{recovery: rerun}, block{
		undone("s1", function{body: block{charge{name: "c1"}}}),
		ending{"r", script{"", declined}},
		undone("s2", function{policy{recovery: singleTransaction}, block{transaction{name: "t2", script: script{slow}}}}),
		step{name: lastStep, function: function{body: block{charge{name: "c3"}}}},
	}}}
	s.traps = []trap{{run: 3, after: 2 * tick, fault: outage{length: 3 * lease, writes: writesLost}}}
	s.events = []timedEvent{{lease + time.Second, call{server: 1}}}
	if found := playOrder(t, s, flaws{}); found != nil {
		t.Fatal(found)
	}
}
