package main

import (
	"math"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
)

func TestMain(m *testing.M) {
	proxyIfAsked()
	m.Run()
}

func TestMessagesHaveTheStatedSizes(t *testing.T) {
	for want, m := range map[int]proto.Message{
		100: usualRequest, 200: usualResponse, 0: binaryResponse(0), 4 << 20: binaryResponse(4 << 20),
	} {
		if got := proto.Size(m); got != want {
			t.Errorf("a message of %d bytes has %d", want, got)
		}
	}
}

// measured runs the rows that match only, and returns the baseline's figure for each.
func measured(t *testing.T, only string) map[string]float64 {
	t.Helper()
	servertest.Binary(t, "redis-server")
	servertest.Binary(t, "initdb")
	var out strings.Builder
	b := &bench{out: &out, rounds: 1, span: 10 * time.Millisecond, only: regexp.MustCompile(only)}
	if err := b.run(); err != nil {
		t.Fatal(err)
	}
	figures := map[string]float64{}
	for _, row := range regexp.MustCompile(`(?m)^\| (.+?) \| \S+ \| (-?[0-9.]+) \| -?[0-9.]+ \|`).FindAllStringSubmatch(out.String(), -1) {
		figures[row[1]] = must(strconv.ParseFloat(row[2], 64))
	}
	return figures
}

// A round fails unless each first call had its effects once and a replay none,
// so this also shows that the baselines work.
func TestBothSidesRun(t *testing.T) {
	servertest.Slow(t, "starts servers for each kind of row")
	rows := []string{
		"Proxy/PING direct and 1 ms away, 1 caller, median",
		"Steady/Redis 1 ms away, 2000 calls a second, added wait, p99",
		"Stores/PostgreSQL, replays, 1 caller",
		"Ledger/WithSingleTransaction, 1 ms away, 1 caller",
		"Ledger/WithRerun and Complete, 1 ms away, 1 caller",
		"Orders/Redis, two steps, WithResume beside WithRerun, 64 callers",
		"Orders/Redis, undoing the first of two steps, 1 caller",
		"Orders/Redis, cancelling, 64 callers",
		"Features/observing beside no guard, 1 caller",
	}
	for _, transport := range []string{"gRPC", "stream", "Connect", "net/http", "gateway"} {
		rows = append(rows, "Transports/"+transport+", first calls, 64 callers", "Transports/"+transport+", replays, 8 callers")
	}
	// The figures of these two do not depend on speed.
	const commits, trips = "PostgreSQL, 3 steps, new names, commits", "Redis, 3 steps, new names, round trips"
	rows = append(rows, "Steps/"+commits, "Steps/"+trips)

	figures := measured(t, strings.Join(rows, "|"))
	for _, row := range rows {
		_, name, _ := strings.Cut(row, "/")
		if _, ok := figures[name]; !ok {
			t.Errorf("%q does not have both figures", row)
		}
	}
	for _, name := range []string{commits, trips} {
		if got := math.Round(figures[name]); got != 8 {
			t.Errorf("%q is %v for the baseline, which writes twice for the call and for each step", name, got)
		}
	}
}

func TestARoundFailsIfAReplayRuns(t *testing.T) {
	defer func() {
		if got, ok := recover().(failure); !ok || !strings.Contains(got.Error(), "effects, not 0") {
			t.Errorf("replays to an unguarded server ended with %v", got.error)
		}
	}()
	r := new(rig)
	defer r.close()
	r.prepare(load{callers: 1, replay: true}, unguarded, 0)
}
