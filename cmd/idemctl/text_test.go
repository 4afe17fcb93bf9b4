package main

import (
	"errors"
	"regexp"
	"strings"
	"testing"
	"unicode/utf8"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

var awkward = []string{
	"line\nbreak\ttab", "\x1b[2Jclear", "nul\x00", "bidi\u202egnp.exe", "bad\xff\xfe", "c1\u009b del\x7f", "tag\U000e0041",
	`"quoted"`, `"`, `back\nslash`, "--yes", " two  spaces ", "$(date) `date` it's!", "café:東京",
}

func mustBePrintable(t *testing.T, out output) output {
	t.Helper()
	all := strings.ReplaceAll(out.stdout+out.stderr, "\n", "")
	if !utf8.ValidString(all) || strings.ContainsFunc(all, unprintable) {
		t.Errorf("raw characters in %q", all)
	}
	return out
}

func TestListedKeysCanBeGivenBack(t *testing.T) {
	s := onRedis(t)
	var ids []identity
	for _, name := range awkward {
		ids = append(ids, identity{name, charge, name})
	}

	s.abandonLongAgo(ids...)
	rows := strings.Split(strings.TrimSpace(mustBePrintable(t, s.run(exitOK, "unknown")).stdout), "\n")[1:]
	cell := regexp.MustCompile(`"(\\.|[^"\\])*"|\S+`)
	s.terminal = true
	for _, row := range rows {
		args := cell.FindAllString(row, 3)
		mustBePrintable(t, s.run(exitOK, append([]string{"show"}, args...)...))
		s.stdin = strings.NewReader("y\n")
		mustBePrintable(t, s.run(exitOK, append([]string{"release"}, args...)...))
	}

	contains(t, s.run(exitOK, "unknown").stdout, "No key is unknown")
	s.abandonLongAgo(ids...)
	for _, e := range decode[[]entryJSON](t, mustBePrintable(t, s.run(exitOK, "unknown", "--json")).stdout) {
		mustBePrintable(t, s.run(exitOK, "resolve", e.Scope, e.Method, e.Key, "--code", "5", "--message", "gone", "--yes", "--json"))
	}
	for _, id := range ids {
		contains(t, s.retry(id), "gone")
	}
}

func TestAnswersArePrintedAsText(t *testing.T) {
	s, set := onRedis(t), descriptorSet(t)
	message := strings.Join(awkward, "")
	if _, err := s.call(agora("error"), nil, status.Error(codes.NotFound, message)); status.Code(err) != codes.NotFound {
		t.Fatal(err)
	}
	receipt := strings.ToValidUTF8(message, "")
	s.finish(agora("response"), receipt)
	for _, key := range []string{"error", "response"} {
		mustBePrintable(t, s.run(exitOK, "show", "agora", charge, key, "-d", set))
	}

	shown := decode[answerJSON](t, mustBePrintable(t, s.run(exitOK, "show", "agora", charge, "error", "--json")).stdout)
	if got, _ := unquote(shown.Message); got != message {
		t.Errorf("the message reads back as %q", got)
	}
	shown = decode[answerJSON](t, mustBePrintable(t, s.run(exitOK, "show", "agora", charge, "response", "-d", set, "--json")).stdout)
	if got := decode[map[string]string](t, string(shown.Response))["receipt"]; got != receipt {
		t.Errorf("the receipt reads back as %q", got)
	}
	mustBePrintable(t, s.run(exitUsage, "show", "agora", charge, "k", "-d", message))
}

func FuzzQuoting(f *testing.F) {
	for _, s := range awkward {
		f.Add(s)
	}
	f.Fuzz(func(t *testing.T, s string) {
		fromText, err1 := unquote(text(s))
		fromWord, err2 := unquote(word(s))
		if err := errors.Join(err1, err2); err != nil || fromText != s || fromWord != s {
			t.Errorf("%q reads back as %q and %q: %v", s, fromText, fromWord, err)
		}
		if strings.ContainsAny(word(s), "$`'!") {
			t.Errorf("a shell would act on %s", word(s))
		}
		mustBePrintable(t, output{text(s) + word(s), oneLine(s)})
	})
}
