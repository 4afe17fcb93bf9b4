package main

import (
	"context"
	"encoding/hex"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

const blipLease = 200 * time.Millisecond

var (
	errRefused = status.Error(codes.Unavailable, "dial bank: connection refused")
	errSlow    = status.Error(codes.DeadlineExceeded, "the bank is slow")
)

// breakKey leaves a key unknown with a handler's error.
func (s *site) breakKey(id identity, err error, opts ...idempotency.Option) {
	s.t.Helper()
	opts = append([]idempotency.Option{idempotency.WithLease(blipLease)}, opts...)
	if _, err := s.call(id, nil, err, opts...); idempotency.Reason(err) != idempotency.ReasonOutcomeUnknown {
		s.t.Fatalf("the key was not left unknown: %v", err)
	}
}

// mark returns a time that no attempt started at.
func mark() string {
	time.Sleep(2 * time.Millisecond)
	defer time.Sleep(2 * time.Millisecond)
	return timestamp(time.Now())
}

// rerunKeys retries each key twice, and returns it once for each run of its handler.
func (s *site) rerunKeys(ids ...identity) (ran []string) {
	for _, id := range slices.Concat(ids, ids) {
		guard, err := idempotency.New(s.store, func(context.Context) (string, error) { return id.scope, nil },
			idempotency.WithLogger(slog.New(slog.DiscardHandler)))
		check(s.t, err)
		ctx := metadata.NewIncomingContext(s.t.Context(), metadata.Pairs(idempotency.KeyHeader, id.key))
		_, _ = guard.UnaryServerInterceptor()(ctx, &testpb.Request{}, &grpc.UnaryServerInfo{FullMethod: id.method},
			func(context.Context, any) (any, error) {
				ran = append(ran, id.key)
				return &testpb.Response{}, nil
			})
	}
	return ran
}

func wantKeys(t *testing.T, what string, got []string, want ...string) {
	t.Helper()
	if !slices.Equal(slices.Sorted(slices.Values(got)), want) {
		t.Errorf("%s: %q, want %q", what, got, want)
	}
}

func listedKeys(t *testing.T, out output) (keys []string) {
	t.Helper()
	for _, e := range decode[[]entryJSON](t, out.stdout) {
		keys = append(keys, e.Key)
	}
	return keys
}

func TestReleaseABlip(t *testing.T) {
	onEachStore(t, func(t *testing.T, s *site) {
		otherMethod, otherScope := identity{"agora", "/shop.Orders/Place", "other-method"}, identity{"kiosk", charge, "other-scope"}
		s.breakKey(agora("before"), errRefused)
		since := mark()
		for _, id := range []identity{agora("a"), agora("b"), otherMethod, otherScope} {
			s.breakKey(id, errRefused)
		}
		s.breakKey(agora("slow"), errSlow)
		s.breakKey(agora("doubt"), idempotency.OutcomeUnknown(errRefused))
		s.breakKey(agora("early"), errRefused, idempotency.WithLease(time.Hour))
		until := mark()
		s.breakKey(agora("after"), errRefused)
		time.Sleep(blipLease + blipLease/10)

		filters := []string{"--scope", "agora", "--method", "idempotency.test.Bank.Charge", "--cause", "Error, panic",
			"--error", "Connection Refused", "--since", since, "--until", until}
		run := func(want exitCode, args ...string) output {
			t.Helper()
			return s.run(want, append(args, filters...)...)
		}
		wantKeys(t, "listed", listedKeys(t, run(exitOK, "unknown", "--json")), "a", "b", "early")

		dry := run(exitTooEarly, "release", "--dry-run", "--yes", "--json")
		wantKeys(t, "the dry run", listedKeys(t, dry), "a", "b")
		contains(t, dry.stderr, "started from "+since, "skipped agora "+charge+" early", "would settle 2 of 3 keys")
		contains(t, run(exitUsage, "release").stderr, "no terminal")
		s.terminal, s.stdin = true, strings.NewReader("n\n")
		run(exitDeclined, "release")
		all := []identity{agora("before"), agora("a"), agora("b"), otherMethod, otherScope, agora("slow"), agora("doubt"), agora("early"), agora("after")}
		wantKeys(t, "ran before the release", s.rerunKeys(all...))

		s.stdin = strings.NewReader("y\n")
		out := run(exitTooEarly, "release")
		contains(t, out.stderr, "2 keys. Are you sure", "connection refused", "settled 2 of 3 keys")
		contains(t, out.stdout, "key=a", "key=b")
		if asked, audited := strings.Count(out.stderr, "[y/N]"), strings.Count(out.stdout, "decision=settled"); asked != 1 || audited != 2 {
			t.Errorf("%d questions and %d audit lines", asked, audited)
		}
		wantKeys(t, "ran after the release", s.rerunKeys(all...), "a", "b")
	})
}

func TestResolveABlipSkipsWhatHasChanged(t *testing.T) {
	onEachStore(t, func(t *testing.T, s *site) {
		for _, key := range []string{"a", "rerun", "z"} {
			s.breakKey(agora(key), errRefused)
		}
		s.terminal, s.stdin = true, slowOperator(func() {
			s.finish(agora("rerun"), "charged", idempotency.WithRerun())
			s.breakKey(agora("unlisted"), errRefused)
		})
		resolve := []string{"resolve", "--cause", "error", "--code", "Aborted", "--message", "not charged"}
		contains(t, s.run(exitState, resolve...).stderr, "message not charged", "rerun: the key changed", "settled 2 of 3 keys")
		for key, want := range map[string]string{"a": "not charged", "z": "not charged", "unlisted": "connection refused"} {
			contains(t, s.retry(agora(key)), want)
		}
		if got := s.retry(agora("rerun")); got != "charged" {
			t.Errorf("the rerun's answer is now %q", got)
		}
		contains(t, s.run(exitOK, append(resolve, "--yes")...).stderr, "settled 1 of 1 key")
		contains(t, s.run(exitState, append(resolve, "--yes")...).stderr, "no unknown key meets")
		wantKeys(t, "ran", s.rerunKeys(agora("a"), agora("rerun"), agora("z"), agora("unlisted")))
	})
}

func TestCausesAndErrorsAreShown(t *testing.T) {
	onEachStore(t, func(t *testing.T, s *site) {
		message := strings.Join(awkward, "") + strings.Repeat("x", errorWidth)
		s.breakKey(agora("odd"), status.Error(codes.Internal, message))
		s.breakKey(agora("secret"), errRefused, idempotency.WithEncryption(newKey))

		table := mustBePrintable(t, s.run(exitOK, "unknown")).stdout
		contains(t, table, "CAUSE ERROR", `error "Internal: line\nbreak`, `..."`, "error (encrypted")
		if lines := strings.Count(table, "\n"); lines != 3 {
			t.Errorf("the table has %d lines:\n%s", lines, table)
		}
		contains(t, mustBePrintable(t, s.run(exitOK, "show", "agora", charge, "odd")).stdout, "cause error", "error code Internal")
		shown := mustBePrintable(t, s.run(exitOK, "show", "agora", charge, "odd", "--json")).stdout
		if got, _ := unquote(decode[entryJSON](t, shown).Error.Message); got != message || decode[answerJSON](t, shown).Code != "" {
			t.Errorf("the error is changed, or is shown as an answer: %s", shown)
		}

		contains(t, s.run(exitOK, "show", "agora", charge, "secret").stdout, "cause error", "IDEMCTL_KEYS")
		contains(t, s.run(exitOK, "unknown", "--error", "refused").stderr, "left out 1 key whose error is encrypted")
		s.env["IDEMCTL_KEYS"] = hex.EncodeToString(newKey)
		contains(t, s.run(exitOK, "unknown", "--error", "refused").stdout, `"Unavailable: dial bank: connection refused"`)
		contains(t, s.run(exitOK, "show", "agora", charge, "secret").stdout, "error message dial bank")
	})
}

func TestBadFiltersAndDryRunsChangeNothing(t *testing.T) {
	s := onRedis(t)
	s.abandonLongAgo(agora("k"))
	for want, args := range map[string][]string{
		"or a filter":             {"release"},
		"got 0 arguments":         {"resolve", "--code", "9", "--message", "m"},
		"--method is empty":       {"release", "--cause", "doubt", "--method", ""},
		"--error is empty":        {"release", "--error", " "},
		"more than once":          {"release", "--cause", "crash", "--cause", "doubt"},
		"--cause must be":         {"release", "--cause", "doubt,"},
		"--method must look like": {"release", "--method", "Charge"},
		"--until must be a time":  {"release", "--until", "08:15 CET"},
		"in the future":           {"release", "--since", "2999-01-01"},
		"before --since":          {"release", "--since", "1h", "--until", "2h"},
		"which name one key":      {"release", "agora", charge, "k", "--cause", "crash"},
		"or --started":            {"release", "--cause", "doubt", "--started", "now"},
		"--started must be":       {"release", "agora", charge, "k", "--started", ""},
		"one call's answer":       {"resolve", "--cause", "doubt", "--response", "{}", "-d", descriptorSet(t)},
	} {
		contains(t, s.run(exitUsage, append(args, "--yes")...).stderr, want)
	}
	contains(t, s.run(exitOK, "release", "agora", charge, "k", "--dry-run").stdout, "cause doubt")
	contains(t, s.run(exitOK, decline("k", "--dry-run", "--yes")...).stdout, "message declined")
	contains(t, s.retry(agora("k")), "code = Unknown")
}
