package main

import (
	"io"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9/logging"

	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
)

// commandEnv makes the test binary act as the command.
const commandEnv = "IDEMPOTENCY_TORTURE_COMMAND"

func TestMain(m *testing.M) {
	if os.Getenv(serverEnv) != "" || os.Getenv(resumerEnv) != "" || os.Getenv(commandEnv) != "" {
		main()
	}
	logging.Disable()
	os.Exit(m.Run())
}

// table is the totals column of what the command has printed.
type table string

func (tb table) total(t *testing.T, r row) int {
	t.Helper()
	line := regexp.MustCompile(`(?m)^ *` + regexp.QuoteMeta(string(r)) + `[ \d]* (\d+)$`).FindStringSubmatch(string(tb))
	if line == nil {
		t.Fatalf("the table has no row %q", r)
	}
	n, err := strconv.Atoi(line[1])
	if err != nil {
		t.Fatal(err)
	}
	return n
}

func runCommand(t *testing.T, wantStatus int, args ...string) table {
	t.Helper()
	var stdout, stderr strings.Builder
	status := command(t.Context(), args, &stdout, &stderr)
	t.Log("\n", &stderr, &stdout)
	if status != wantStatus {
		t.Fatalf("exit status %d, want %d", status, wantStatus)
	}
	return table(stdout.String())
}

func TestNoViolationsOnAnyStore(t *testing.T) {
	servertest.Binary(t, "redis-server")
	servertest.Binary(t, "postgres")
	got := runCommand(t, 0, "-seed", "1", "-duration", "9s")

	happened := slices.Concat([]row{
		rowByDefault, rowByReconcile, rowByComplete, rowTimedOut, rowCancelled, rowAsked, rowUnknownAmbiguous, rowSettled,
		rowOverloaded, rowInterrupted, rowByNesting, rowRerunLoop, rowRerunEqual, rowRerunStamped, rowRerunAtOnce, rowCalledOff, rowLegEffects,
		rowBySteps, rowBySingle, rowRerunSteps, rowStepEffects, rowAnsweredUnknown,
		rowOrderDone, rowOrderUndone, rowOrderResumes, rowOrderHelped,
	}, faultRows, pointRows, raceRows)
	for _, r := range happened {
		if got.total(t, r) == 0 {
			t.Errorf("%q is zero", r)
		}
	}
	if keys, effects := got.total(t, rowKeys)-got.total(t, rowNestedKeys)-got.total(t, rowSteppedKeys), got.total(t, rowEffects); keys != effects {
		t.Errorf("%d keys had %d effects", keys, effects)
	}
}

func TestBrokenRunsReportDoubleRuns(t *testing.T) {
	servertest.Binary(t, "redis-server")
	for flaw, check := range map[breakage]row{
		breakOwnerCheck: rowDoubleRuns, breakUnsafePolicy: rowDoubleRuns, breakLostContext: rowDoubleLegs,
		breakStepNames: rowDoubleSteps, breakIgnoredError: rowForeignAnswer, breakIgnoredUndo: rowOrderHalfDone,
	} {
		t.Run(string(flaw), func(t *testing.T) {
			t.Parallel()
			got := runCommand(t, exitViolation, "-stores", "redis", "-duration", "3s", "-break", string(flaw))
			if got.total(t, check) == 0 {
				t.Errorf("%q is zero", check)
			}
		})
	}
}

func TestBadFlagsAreNamed(t *testing.T) {
	for args, want := range map[string]string{
		"-stores redis,mysql": `"mysql" is not one of`,
		"-break everything":   `"everything" is not one of`,
		"-losses flood":       `"flood" is not one of`,
		"-break no-date":      "does not apply",
		"-duration 0":         "must be positive",
		"-seeds 0":            "must be positive",
		"redis":               `unexpected argument "redis"`,
	} {
		var stderr strings.Builder
		status := command(t.Context(), strings.Fields(args), io.Discard, &stderr)
		if status != exitFailure || !strings.Contains(stderr.String(), want) {
			t.Errorf("%s: status %d and %q, want %d and %q", args, status, &stderr, exitFailure, want)
		}
	}
}

func TestRoundNeedsAnswersUnderEachPolicyAndAReplay(t *testing.T) {
	r := &round{kind: onPostgres}
	for _, needed := range []row{rowByDefault, rowByReconcile, rowReplayed, rowByNesting, rowBySteps, rowBySingle, rowByComplete} {
		if r.didRealWork() == nil {
			t.Errorf("a round passed without %q", needed)
		}
		r.counts.add(needed, 1)
	}
	if err := r.didRealWork(); err != nil {
		t.Errorf("a round with work of every kind failed: %v", err)
	}
}
