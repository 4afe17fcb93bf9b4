package simulation

import (
	"flag"
	"testing"
	"testing/synctest"

	"pgregory.net/rapid"
)

// The run is seeded; -rapid.seed and -rapid.checks explore further. -short runs a fifth.
func init() {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "2500", "rapid.nofailfile": "true"} {
		must(0, flag.Set(name, value))
	}
}

// check plays a scenario, and returns the first violation or nil.
func check(t *testing.T, s scenario, f flaws) (found *violation) {
	synctest.Test(t, func(*testing.T) {
		if found = checkHistory(s, f); found == nil {
			found = checkWithoutEvents(s, f)
		}
	})
	return found
}

func TestGeneratedHandlers(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(r *rapid.T) {
		if found := check(t, scenarios.Draw(r, "scenario"), flaws{}); found != nil {
			r.Fatal(found)
		}
	})
}

func TestSimulationFindsAFlawedStore(t *testing.T) {
	for name, f := range map[string]flaws{
		"a transaction commits after Complete has failed": {txSurvivesFailure: true},
		"a loss goes unnoticed":                           {lossUnnoticed: true},
	} {
		t.Run(name, func(t *testing.T) {
			for seed := range 5000 {
				if found := check(t, scenarios.Example(seed), f); found != nil && found.invariant == effectsHappenOnce {
					t.Logf("scenario %d: %s", seed, found.detail)
					return
				}
			}
			t.Error("no effect happened twice")
		})
	}
}
