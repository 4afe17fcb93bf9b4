package main

import (
	"regexp"
	"testing"

	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
)

func TestNoKeyRunsTwiceThroughAnyLoss(t *testing.T) {
	servertest.Binary(t, "redis-server")
	got := runCommand(t, 0, "-losses", "all")
	if rounds := regexp.MustCompile(`(?m)^\w+ +(live|killed) +[1-9]`).FindAllString(string(got), -1); len(rounds) != 2*len(losses) {
		t.Errorf("%d rounds did work", len(rounds))
	}
}

func TestEachPartOfTheDefenceIsNeeded(t *testing.T) {
	servertest.Binary(t, "redis-server")
	for flaw, servers := range map[breakage]string{breakNotice: "live", breakPutBack: "live", breakDate: "killed"} {
		t.Run(string(flaw), func(t *testing.T) {
			t.Parallel()
			got := runCommand(t, exitViolation, "-losses", "flush", "-break", string(flaw))
			if !regexp.MustCompile(`flush +` + servers + ` +\d+ +[1-9]`).MatchString(string(got)) {
				t.Errorf("no double run was reported with the servers %s", servers)
			}
		})
	}
}
