package main

import (
	"io"
	"os/user"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

func decline(key string, more ...string) []string {
	return append([]string{"resolve", "agora", charge, key, "--code", "FAILED_PRECONDITION", "--message", "declined"}, more...)
}

func TestResolve(t *testing.T) {
	me, err := user.Current()
	check(t, err)
	onEachStore(t, func(t *testing.T, s *site) {
		set := descriptorSet(t)
		s.stdin = strings.NewReader(`{"receipt": "stdin"}`)
		for key, response := range map[string]string{
			"flag": `{"receipt": "flag"}`, "file": "@" + writeFile(t, []byte(`{"receipt": "file"}`)), "stdin": "@-",
		} {
			s.abandon(agora(key), idempotency.WithTTL(72*time.Hour))
			out := s.run(exitOK, "resolve", "agora", charge, key, "-d", set, "--response", response, "--yes")
			contains(t, out.stdout, "user="+me.Username, "key="+key, "decision=settled", "code=OK")
			contains(t, s.retry(agora(key)), key)
		}
		contains(t, s.run(exitOK, "show", "agora", charge, "flag", "-d", set).stdout, "state done", `response {"receipt":"flag"}`)
		contains(t, s.run(exitOK, "show", "agora", charge, "flag").stdout, "give --descriptor-set")
		if left := decode[entryJSON](t, s.run(exitOK, "show", "agora", charge, "flag", "--json").stdout).ExpiresIn; left < 71*3600 {
			t.Errorf("the answer expires in %v seconds, not after the method's TTL", left)
		}

		s.abandon(agora("error"))
		s.env["SUDO_USER"] = "on-call"
		audit := decode[map[string]any](t, s.run(exitOK, decline("error", "--yes", "--json")...).stdout)
		if audit["user"] != me.Username || audit["sudo_user"] != "on-call" || audit["code"] != "FailedPrecondition" {
			t.Errorf("audit line: %v", audit)
		}
		contains(t, s.retry(agora("error")), "code = FailedPrecondition desc = declined")
		contains(t, s.run(exitOK, "show", "agora", charge, "error").stdout, "code FailedPrecondition message declined")
		contains(t, s.run(exitOK, "unknown", "--json").stdout, "[]")
	})
}

func TestRelease(t *testing.T) {
	onEachStore(t, func(t *testing.T, s *site) {
		s.abandon(agora("recent"), idempotency.WithLease(time.Hour))
		s.terminal = true // with no stdin: a question would panic
		contains(t, s.run(exitTooEarly, "release", "agora", charge, "recent").stderr, "look at the key again in")
		contains(t, s.retry(agora("recent")), "code = Unknown")

		s.abandonLongAgo(agora("old"))
		listed := decode[entryJSON](t, s.run(exitOK, "show", "agora", charge, "old", "--json").stdout)
		s.run(exitState, "release", "agora", charge, "old", "--yes", "--started", "2020-01-01T00:00:00Z")
		contains(t, s.run(exitOK, "release", "agora", charge, "old", "--yes", "--started", listed.Started).stdout, "nothing happened")
		contains(t, s.retry(agora("old")), "ran again")
	})
}

func TestOnlyUnknownKeysAreSettled(t *testing.T) {
	s := onRedis(t)
	s.finish(agora("done"), "first")
	contains(t, s.run(exitState, decline("done", "--yes")...).stderr, "the key is done")
	contains(t, s.run(exitState, "release", "agora", charge, "done", "--yes").stderr, "the key is done")
	contains(t, s.retry(agora("done")), "first")
	contains(t, s.run(exitState, decline("new", "--yes")...).stderr, "no record")
	contains(t, s.run(exitState, "show", "agora", charge, "new").stderr, "no record")
}

func TestConfirmation(t *testing.T) {
	s := onRedis(t)
	s.abandon(agora("k"))
	s.stdin = strings.NewReader("y\n")
	contains(t, s.run(exitUsage, decline("k")...).stderr, "--yes")
	s.terminal = true
	for _, answer := range []string{"", "\n", "n\n", "yep\n"} {
		s.stdin = strings.NewReader(answer)
		contains(t, s.run(exitDeclined, decline("k")...).stderr, "key k", "state unknown", "message declined", "in the clear", "[y/N]")
	}
	s.stdin = strings.NewReader("Y\n")
	s.run(exitOK, decline("k")...)
	contains(t, s.retry(agora("k")), "declined")
}

// slowOperator says yes, but only after something else has happened.
type slowOperator func()

func (meanwhile slowOperator) Read(p []byte) (int, error) {
	meanwhile()
	return copy(p, "yes\n"), io.EOF
}

func TestVerdictIsForTheClaimThatWasShown(t *testing.T) {
	onEachStore(t, func(t *testing.T, s *site) {
		s.abandonLongAgo(agora("k"))
		s.terminal, s.stdin = true, slowOperator(func() {
			s.abandon(agora("k"), idempotency.WithRerun(), idempotency.WithLease(100*time.Millisecond))
			time.Sleep(110 * time.Millisecond)
		})
		contains(t, s.run(exitState, "release", "agora", charge, "k").stderr, "attempt 1", "the key changed")
		contains(t, s.run(exitOK, "show", "agora", charge, "k").stdout, "state unknown", "attempt 2")
	})
}

func TestMethodSpellings(t *testing.T) {
	s := onRedis(t)
	s.abandon(agora("k"))
	for _, method := range []string{charge, "idempotency.test.Bank/Charge", "idempotency.test.Bank.Charge", "/idempotency.test.Bank.Charge"} {
		contains(t, s.run(exitOK, "show", "agora", method, "k").stdout, "method "+charge)
	}
}

func TestDescriptorSetWithPolicy(t *testing.T) {
	s := onRedis(t)
	id := identity{"agora", testpb.Annotated_Required_FullMethodName, "k"}
	s.abandon(id)
	s.run(exitOK, "resolve", id.scope, id.method, id.key, "-d", descriptorSet(t), "--response", `{"receipt": "r"}`, "--yes")
	if got := s.retry(id); got != "r" {
		t.Errorf("the retry got %q", got)
	}
}

func TestBadInputChangesNothing(t *testing.T) {
	s := onRedis(t)
	s.abandon(agora("k"))
	set := descriptorSet(t)
	incomplete := descriptorSet(t, func(f *descriptorpb.FileDescriptorProto) { f.Dependency = append(f.Dependency, "shop/money.proto") })
	resolve := func(flags ...string) []string {
		return append([]string{"resolve", "agora", charge, "k", "--yes"}, flags...)
	}
	for want, args := range map[string][]string{
		"[response code result] is required": resolve(),
		"none of the others":                 resolve("--response", "{}", "--code", "9", "--message", "m"),
		"missing [message]":                  resolve("--code", "9"),
		"for a success, give --response":     resolve("--code", "OK", "--message", "m"),
		"must be a gRPC error code":          resolve("--code", "17", "--message", "m"),
		"needs --descriptor-set":             resolve("--response", "{}"),
		`unknown field "recipe"`:             resolve("--response", `{"recipe": "r"}`, "-d", set),
		"not a idempotency.test.Response":    resolve("--response", "", "-d", set),
		"over the limit":                     resolve("--response", `{"receipt": "`+strings.Repeat("x", 5<<20)+`"}`, "-d", set),
		"no such file":                       resolve("--response", "@"+set+".json", "-d", set),
		"lacks shop/money.proto":             resolve("--response", "{}", "-d", incomplete),
		"not a binary FileDescriptorSet":     resolve("--response", "{}", "-d", writeFile(t, []byte(`syntax = "proto3";`))),
		"--started must be":                  decline("k", "--yes", "--started", "noon"),
		"METHOD must look like":              {"show", "agora", "Charge", "k"},
		"SCOPE is empty":                     {"show", "", charge, "k"},
		"KEY starts with a double quote":     {"show", "agora", charge, `"k`},
		"want SCOPE METHOD KEY":              {"release", "k"},
		"--timeout":                          {"stats", "--timeout", "0s"},
		"unknown command":                    {"list"},
		"Redis has no schema":                {"migrate"},
	} {
		contains(t, s.run(exitUsage, args...).stderr, want)
	}
	contains(t, s.retry(agora("k")), "code = Unknown")
}
