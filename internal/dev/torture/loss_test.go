package main

import (
	"regexp"
	"testing"

	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
)

func TestNoKeyRunsTwiceThroughAScheduleOfLosses(t *testing.T) {
	servertest.Binary(t, "redis-server")
	for _, topology := range topologies {
		t.Run(string(topology), func(t *testing.T) {
			got := runCommand(t, 0, "-losses", string(topology), "-duration", "5s")
			if rounds := regexp.MustCompile(`(?m)^\w+ +1 +(live|replaced) +[1-9]`).FindAllString(string(got), -1); len(rounds) != 2 {
				t.Errorf("%d rounds did work", len(rounds))
			}
		})
	}
}

func TestEachPartOfTheDefenceIsNeeded(t *testing.T) {
	servertest.Binary(t, "redis-server")
	for flaw, servers := range map[breakage]string{breakNotice: "live", breakPutBack: "live", breakDate: "replaced"} {
		t.Run(string(flaw), func(t *testing.T) {
			t.Parallel()
			got := runCommand(t, exitViolation, "-losses", "standalone", "-duration", "1s", "-break", string(flaw))
			if !regexp.MustCompile(`standalone +1 +` + servers + ` +\d+ +\d+ +[1-9]`).MatchString(string(got)) {
				t.Errorf("no double run was reported with the servers %s", servers)
			}
		})
	}
}
