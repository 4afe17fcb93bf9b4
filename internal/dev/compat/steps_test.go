package compat_test

import (
	"slices"
	"strings"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// leaveCheckouts has writer break a call with steps at several places. It returns
// functions that finish those calls on another server.
func leaveCheckouts(f fleet, writer server) []func(reader server) {
	unknown := hasReason(idempotency.ReasonOutcomeUnknown)
	breakAt := func(place string) call {
		c := scenario{via: checkout, name: strings.ReplaceAll(place, " ", "-"), ending: place}.newCall()
		writer.expect(c, unknown)
		return c.endingWith("response")
	}
	finish := func(reader server, c call) result {
		got := reader.expect(c, func(r result) bool { return r.attempt > 1 })
		writer.expect(c, func(r result) bool { return sameAnswer(checkout, got, r) })
		return got
	}
	afterSteps, inShip, inCharge, changed := breakAt("last line"), breakAt("ship"), breakAt("charge"), breakAt("last line")

	return []func(server){
		func(reader server) {
			finish(reader, afterSteps)
			f.wantCheckout(afterSteps.key, 1)
		},
		func(reader server) {
			finish(reader, inShip)
			f.wantCheckout(inShip.key, 2)
		},
		func(reader server) {
			reader.expect(inCharge, unknown)
			listed, err := testpb.NewShopClient(reader.conn).Transfer(f.t.Context(), &testpb.Request{Note: inCharge.key})
			check(f.t, err)
			want := []string{"reserve done OK", "quote%2F100%25 done OK", "quote%2F100%25/tax done OK",
				"coupon done FailedPrecondition", "ship done OK", "charge unknown Unavailable"}
			if !slices.Equal(slices.Sorted(slices.Values(listed.Lines)), slices.Sorted(slices.Values(want))) {
				f.t.Errorf("%s lists the steps %q, want %q", reader.name, listed.Lines, want)
			}
			if got := finish(reader, inCharge); !strings.Contains(got.body, "settled") {
				f.t.Errorf("%s lacks the operator's result: %v", inCharge.key, got)
			}
			f.wantCheckout(inCharge.key, 1)
		},
		// Only the journal can tell the rerun that its downstream requests have changed.
		func(reader server) {
			reader.expect(changed.endingWith("other amounts"), unknown)
			f.wantEffects(changed.key+"/downstream", downstreamCalls)
			f.wantEffects(changed.key+"/reserve/result", 2)
		},
	}
}

// downstreamCalls is how many calls one run of Checkout makes.
const downstreamCalls = 3

// wantCheckout checks the ledger of a call whose handler has run more than once.
// Each step ran once, but for ship, and every run saw and sent the same.
func (f fleet) wantCheckout(key string, shipRuns int) {
	f.t.Helper()
	effects := f.effects()
	wantRepeats := func(name string, times int) {
		f.t.Helper()
		if got := effects[key+"/"+name]; len(got) != times || len(slices.Compact(slices.Clone(got))) != 1 {
			f.t.Errorf("for %s/%s, the ledger has %q, want the same line %d times", key, name, got, times)
		}
	}
	for step, times := range map[string]int{"reserve": 1, "tax": 1, "coupon": 1, "ship": shipRuns, "charge": 1} {
		wantRepeats(step, times)
	}
	runs := max(2, len(effects[key+"/reserve/result"]))
	for _, step := range []string{"reserve", "quote", "coupon"} {
		wantRepeats(step+"/result", runs)
	}

	sent := effects[key+"/downstream"]
	distinct := slices.Compact(slices.Sorted(slices.Values(sent)))
	if len(distinct) != downstreamCalls || !slices.Equal(sent, slices.Repeat(sent[:downstreamCalls], runs)) {
		f.t.Errorf("the %d runs of %s sent the downstream keys %q, want the same %d from each", runs, key, sent, downstreamCalls)
	}
}
