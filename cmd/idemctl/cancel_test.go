package main

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

func TestCancel(t *testing.T) {
	onEachStore(t, func(t *testing.T, s *site) {
		set := descriptorSet(t)
		s.finish(agora("paid"), "the receipt")
		time.Sleep(time.Second) // so that "now" is clearly later than Redis's start
		cancel := func(want exitCode, method, key string, more ...string) output {
			t.Helper()
			return s.run(want, slices.Concat([]string{"cancel", "agora", method, key, "--first-sent", "now", "--ttl", "24h", "-d", set}, more)...)
		}

		contains(t, cancel(exitUsage, charge, "new").stderr, "--yes")
		s.terminal, s.stdin = true, strings.NewReader("n\n")
		cancel(exitDeclined, charge, "new")
		s.run(exitState, "show", "agora", charge, "new")
		s.stdin = strings.NewReader("y\n")
		contains(t, cancel(exitOK, charge, "new").stdout, "decision=cancelled", "state cancelled")
		contains(t, s.retry(agora("new"), idempotency.WithEncryption(newKey)), "was cancelled")
		contains(t, s.run(exitOK, "show", "agora", charge, "new", "--json").stdout, `"cancelled": true`)

		contains(t, cancel(exitState, charge, "paid", "-y").stderr, "is done, so it was not cancelled")
		contains(t, s.retry(agora("paid")), "the receipt")
		// The descriptor gives this method a TTL of an hour.
		contains(t, s.run(exitState, "cancel", "agora", testpb.Annotated_Required_FullMethodName, "old", "-y", "--first-sent", "2h", "-d", set).stdout, "cause forgotten")
		contains(t, s.run(exitUsage, "cancel", "agora", charge, "old", "-y", "--first-sent", "2h", "-d", set).stderr, "give --ttl")
		contains(t, cancel(exitState, charge, "old", "-y", "--first-sent", "2h", "--ttl", "1h").stdout, "cause forgotten")
		for _, method := range []string{testpb.Annotated_Off_FullMethodName, testpb.Bank_Balance_FullMethodName} {
			contains(t, cancel(exitUsage, method, "k", "-y").stderr, "not guarded")
		}
		contains(t, cancel(exitUsage, charge+"s", "k", "-y").stderr, "no method")
		s.run(exitUsage, "cancel", "agora", charge, "k", "-y", "-d", set)
		s.run(exitUsage, "cancel", "agora", charge, "k", "-y", "--first-sent", "now")

		contains(t, s.run(exitUsage, "cancel", "agora\r", charge, "paid", "-y", "--first-sent", "now", "-d", set).stderr, `SCOPE has white space`, `'"agora\r"'`)
		contains(t, s.run(exitUsage, "cancel", "agora", charge+" ", "paid", "-y", "--first-sent", "now", "--operation").stderr, "METHOD has white space")
		s.run(exitOK, "cancel", `"agora "`, charge, "paid", "-y", "--first-sent", "now", "--ttl", "24h", "-d", set)

		s.run(exitOK, "cancel", "agora", `"ship"`, "k", "-y", "--first-sent", "now", "--ttl", "24h", "--operation")
		contains(t, s.retry(identity{"agora", "ship", "k"}), "was cancelled")
	})
}

func TestCancelSeesThatRedisHasLostRecords(t *testing.T) {
	servertest.Slow(t, "waits for other servers to put records back")
	sh := &shell{t: t, env: map[string]string{"IDEMCTL_REDIS": servertest.Redis(t).URL}} // which is empty, as after a flush
	out := sh.run(exitState, "cancel", "agora", "/orders/ship", "k", "--operation", "--first-sent", "1m", "--ttl", "24h", "--yes")
	contains(t, out.stdout, "cause forgotten")
}
