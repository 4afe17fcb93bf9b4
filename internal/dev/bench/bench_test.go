package main

import (
	"regexp"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
)

func TestMessagesHaveTheStatedSizes(t *testing.T) {
	for want, m := range map[int]proto.Message{
		100: usualRequest, 200: usualResponse, 0: binaryResponse(0), 4 << 20: binaryResponse(4 << 20),
	} {
		if got := proto.Size(m); got != want {
			t.Errorf("a message of %d bytes has %d", want, got)
		}
	}
}

// A round fails unless each first call had its effects once and a replay none,
// so this also shows that the baselines work.
func TestBothSidesRun(t *testing.T) {
	servertest.Binary(t, "redis-server")
	servertest.Binary(t, "initdb")
	var out strings.Builder
	b := &bench{out: &out, rounds: 1, span: 20 * time.Millisecond, only: regexp.MustCompile(`Redis, 64|pgstore, 8|Ledger/.*, 1 calling$|Steps/.*, 1 calling$|Client/.*, 1 calling`)}
	if err := b.run(); err != nil {
		t.Fatal(err)
	}
	rows := regexp.MustCompile(`/s \| [0-9.]+ \| [0-9.]+ \|`).FindAllString(out.String(), -1)
	if len(rows) != 12 {
		t.Errorf("got %d rows with both figures, want 12:\n%s", len(rows), &out)
	}
}

func TestEachAdapterRuns(t *testing.T) {
	servertest.Binary(t, "redis-server")
	var out strings.Builder
	b := &bench{out: &out, rounds: 1, span: 10 * time.Millisecond, only: regexp.MustCompile(`Adapters/.*small, 1 calling`)}
	if err := b.run(); err != nil {
		t.Fatal(err)
	}
	if rows := regexp.MustCompile(`calls/s \| [0-9.]+ \| [0-9.]+ \|`).FindAllString(out.String(), -1); len(rows) < 6 {
		t.Errorf("got %d rows with both figures, want 2 for each transport:\n%s", len(rows), &out)
	}
}
