package main

import (
	"bytes"
	"encoding/base64"
	"encoding/hex"
	"strings"
	"testing"

	"github.com/idempotency/idempotency"
)

var oldKey, newKey = bytes.Repeat([]byte{1}, keyLen), bytes.Repeat([]byte{2}, keyLen)

func TestResolveRefusesWrongOrMissingKeys(t *testing.T) {
	onEachStore(t, func(t *testing.T, s *site) {
		s.finish(agora("earlier"), "card 4242", idempotency.WithEncryption(oldKey))
		s.abandon(agora("k"))
		contains(t, s.run(exitUsage, decline("k", "--yes")...).stderr, "answers are encrypted")
		s.env["IDEMCTL_KEYS"] = hex.EncodeToString(newKey)
		contains(t, s.run(exitUsage, decline("k", "--yes")...).stderr, "do not open 1 of 1")

		// The servers may not have the new key yet.
		s.env["IDEMCTL_KEYS"] += "," + base64.StdEncoding.EncodeToString(oldKey)
		contains(t, s.run(exitUsage, decline("k", "--yes")...).stderr, "encrypted with the first key")

		s.finish(agora("later"), "card 4242", idempotency.WithEncryption(newKey))
		contains(t, s.run(exitUsage, decline("k", "--yes", "--key-file", writeFile(t, oldKey))...).stderr, "do not open 1 of 2")
		s.run(exitOK, decline("k", "--yes")...)
		contains(t, s.retry(agora("k"), idempotency.WithEncryption(newKey)), "declined")
		contains(t, s.retry(agora("k")), "code = DataLoss")
	})
}

func TestKeyThatNothingVouchesFor(t *testing.T) {
	s := onRedis(t)
	s.abandon(agora("k"))
	file := writeFile(t, []byte(hex.EncodeToString(newKey)+"\n"))
	contains(t, s.run(exitUsage, decline("k", "--yes", "--key-file", file)...).stderr, "--skip-key-check")
	s.run(exitOK, decline("k", "--yes", "--key-file", file, "--skip-key-check")...)

	contains(t, s.run(exitOK, "show", "agora", charge, "k").stdout, "encrypted with a key that was not given")
	contains(t, s.run(exitOK, "show", "agora", charge, "k", "--key-file", file).stdout, "message declined")
}

func TestBadKeysAreNotPrinted(t *testing.T) {
	s := onRedis(t)
	const secret = "c2VjcmV0"
	for want, file := range map[string]string{
		"key 1 is not 32 bytes": writeFile(t, []byte(secret)),
		"holds no key":          writeFile(t, []byte("\n")),
		"no such file":          secret,
	} {
		got := s.run(exitUsage, "show", "agora", charge, "k", "--key-file", file).stderr
		contains(t, got, want)
		if strings.Contains(got, secret) {
			t.Errorf("the key is in %q", got)
		}
	}
}
