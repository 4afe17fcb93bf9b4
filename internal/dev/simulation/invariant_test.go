package simulation

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/idempotency/idempotency"
)

// invariant is a promise of the guard's.
type invariant string

const (
	effectsHappenOnce  invariant = "no effect happens twice, unless its policy allows that"
	oneAlternative     invariant = "of two alternatives only one happens"
	firstAnswerStands  invariant = "every retry gets the first answer"
	successHasEffects  invariant = "a success has all of its effects"
	effectsStayInSight invariant = "a call with an effect has an answer or is listed"
	keyChangesNothing  invariant = "a first call's values and errors are those of a call with no key"
	retriesSuffice     invariant = "if nothing breaks, retries alone finish the call"
)

// violation is a broken invariant.
type violation struct {
	invariant invariant
	detail    string
	log       []string
}

func (v *violation) String() string {
	return fmt.Sprintf("broken: %s\n%s\n\n%s", v.invariant, v.detail, strings.Join(v.log, "\n"))
}

func violated(i invariant, format string, args ...any) *violation {
	return &violation{invariant: i, detail: fmt.Sprintf(format, args...)}
}

// checkHistory must be called inside a bubble. It plays the scenario's events, and
// then has the caller come back.
func checkHistory(s scenario, f flaws) (found *violation) {
	w := newWorld(s, f, true)
	w.playEvents(func() { found = cmp.Or(found, w.checkInSight()) })
	found = cmp.Or(found, w.checkRetriesSuffice())
	w.call(call{server: 1})
	w.awaitQuiet()
	found = cmp.Or(w.checkEffects(), w.checkSuccesses(), found, w.checkInSight(), w.checkAnswers())
	w.close()
	if found != nil {
		found.log = w.log
	}
	return found
}

func (w *world) checkEffects() *violation {
	all := w.bank.find(func(effect) bool { return true })
	for i, e := range all {
		copies := 1
		for _, earlier := range all[:i] {
			if earlier.name == e.name && w.countsAgainst(earlier, e) {
				copies++
			}
			alternatives := slices.Contains(e.by.instead, earlier.by.function) || slices.Contains(earlier.by.instead, e.by.function)
			if alternatives {
				return violated(oneAlternative, "%s has happened, and so has its alternative %s", earlier.receipt, e.receipt)
			}
		}
		if !e.repeatable && copies > 1 || e.repeatable && e.by.policy.maxRuns > 0 && copies > e.by.policy.maxRuns {
			return violated(effectsHappenOnce, "%s has happened %d times", e.name, copies)
		}
	}
	return nil
}

// countsAgainst reports whether an effect is among those that limit its repeat. WithMaxReruns
// does not count a run that a step has stopped, and its count goes with the key's record.
func (w *world) countsAgainst(earlier, repeat effect) bool {
	remembered := repeat.at.Sub(w.began) < ttl && !w.db.lostDuring(period{earlier.by.arrived, repeat.at})
	return !repeat.repeatable || remembered && !earlier.by.stopped.Load()
}

func (w *world) checkSuccesses() *violation {
	for _, o := range w.seen {
		if o.function != handlerName || o.code != codes.OK {
			continue
		}
		for receipt := range strings.FieldsSeq(o.text) {
			if !strings.HasSuffix(receipt, failedMark) && len(w.bank.find(func(e effect) bool { return e.receipt == receipt })) == 0 {
				return violated(successHasEffects, "the success %q has no effect for %s", o.text, receipt)
			}
		}
	}
	return nil
}

// checkInSight holds at every moment. A loss may take a call out of sight until its next retry.
func (w *world) checkInSight() *violation {
	effects := w.bank.find(func(e effect) bool {
		// Under WithRerun the guard takes a step's NotExecuted, if a function returns it, as that
		// function's own. It knows nothing of an effect outside the steps.
		disowned := e.repeatable && e.by.passedUp.Load()
		return !disowned && !w.db.lostDuring(period{e.by.arrived, time.Now()})
	})
	if len(effects) == 0 || !w.answeredAt().IsZero() {
		return nil
	}
	entry := must(w.console.Inspect(context.Background(), scope, w.transport.method, key))
	listed := slices.ContainsFunc(w.unknownKeys(), func(e idempotency.Entry) bool { return e.Step == "" })
	if listed || entry.State == idempotency.StateRunning && time.Since(entry.Started) < longestRun {
		return nil
	}
	return violated(effectsStayInSight, "%s has happened, but after %v the call is %s and in no list",
		effects[0].receipt, time.Since(w.began).Round(tick), entry.State)
}

// settling is longer than a save takes once the store works.
const settling = time.Second

// widened adds the time in which a fault can still touch a reply.
func (p period) widened() period { return period{p.from.Add(-settling), p.to.Add(settling)} }

// undisturbed reports whether the store worked for the server that gave o.
func (w *world) undisturbed(o observation) bool {
	during := period{o.request.arrived, o.to}.widened()
	return !o.request.server.cutOffDuring(during) && !w.db.lostDuring(during)
}

// binding reports whether o is an answer that must last. One that could not be saved need not.
func (w *world) binding(o observation) bool {
	crashedBeforeSave := o.savedLater && o.request.server.diedBy(o.to.Add(settling))
	return o.final && w.undisturbed(o) && !crashedBeforeSave
}

// kept reports whether the store still had the first answer when it gave the later one.
func (w *world) kept(first, later observation) bool {
	since := w.began // a step's TTL counts from the call's first attempt
	if first.function == handlerName {
		since = cmp.Or(w.answeredAt(), first.to)
	}
	return later.to.Sub(since) < ttl-settling && !w.db.lostDuring(period{first.from, later.to})
}

// queued reports whether a call had to wait for an earlier one on its own server.
func (w *world) queued(call observation) bool {
	return slices.ContainsFunc(w.seen, func(o observation) bool {
		return o.function == handlerName && o.request.server == call.request.server && o.from.Before(call.from) && o.has(call.from)
	})
}

func (w *world) checkAnswers() *violation {
	for i, first := range w.seen {
		if first.final && first.retryable {
			return violated(firstAnswerStands, "%s has given a retryable code as its answer", first.function)
		}
		if !w.binding(first) {
			continue
		}
		for _, later := range w.seen[i+1:] {
			if later.function != first.function || !w.undisturbed(later) || !w.kept(first, later) {
				continue
			}
			// A step may be refused for the sake of another, and a duplicate may have given up.
			retry := later.function == handlerName && !later.from.Before(first.to) && !later.request.leaves && !w.queued(later)
			if (retry || later.final) && (later.reply != first.reply || later.declined != first.declined) {
				return violated(firstAnswerStands, "%s has answered %v, and later given %v", first.function, first, later)
			}
		}
	}
	return nil
}

// checkRetriesSuffice retries until the scripts have run out, if nothing has broken.
func (w *world) checkRetriesSuffice() *violation {
	const enough = 300
	for range enough {
		if w.troubled || time.Since(w.began) > ttl-longestRun {
			return nil
		}
		runs := len(w.runs)
		got := w.call(call{})
		w.running.Wait()
		switch {
		case got.final:
			return nil
		case len(w.runs) == runs:
			return violated(retriesSuffice, "a retry has neither run nor got an answer, but %v(%s)", got.code, got.text)
		}
	}
	return violated(retriesSuffice, "%d retries have got no answer", enough)
}

// checkWithoutEvents must be called inside a bubble. It calls the handler with no key and
// with one, on a store that works.
func checkWithoutEvents(s scenario, f flaws) *violation {
	keyless := newWorld(s, f, false)
	keyless.call(call{})
	keyless.close()

	keyed := newWorld(s, f, true)
	keyed.call(call{})
	keyed.running.Wait()
	found := cmp.Or(checkFirstCall(keyless, keyed), keyed.checkRetriesSuffice())
	keyed.close()
	if found != nil {
		found.log = slices.Concat([]string{"with a key, and no events:"}, keyed.log, []string{"with no key:"}, keyless.log)
	}
	return found
}

// checkFirstCall compares two worlds up to the first of the manual's exceptions.
func checkFirstCall(keyless, keyed *world) *violation {
	for _, o := range keyless.seen {
		want, got := keyless.comparable(o.function), keyed.comparable(o.function)
		if n := min(len(want), len(got)); keyless.exception != "" || keyed.exception != "" {
			want, got = want[:n], got[:n]
		}
		if !slices.Equal(want, got) {
			return violated(keyChangesNothing, "%s gives %q with no key, and %q with one", o.function, want, got)
		}
	}
	return nil
}

// comparable is what a function gave before any exception. The guard rewords the error of
// a call that it leaves unknown, but keeps its code.
func (w *world) comparable(function string) (list []string) {
	for _, o := range w.seen {
		if o.function != function || o.excepted {
			continue
		}
		if o.function == handlerName && !isDefinite(o.code) && o.code != codes.OK && (w.troubled || w.transport.rewords5xx) {
			o.text = ""
		}
		list = append(list, o.String())
	}
	return list
}

func (o observation) String() string {
	return fmt.Sprintf("%v(%s)%s", o.code, o.text, when(o.declined, " which is errDeclined"))
}
