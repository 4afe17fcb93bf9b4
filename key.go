package idempotency

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/google/uuid"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/idempotency/idempotency/store"
)

const (
	maxKeyLen = 255
	// maxTextLen bounds a scope, and a key that a function takes from the
	// request. Both are kept in the claim.
	maxTextLen = 16 << 10
)

// Key joins the parts of a business key with colons:
//
//	Key("charge", "user123", "1715623400") // "charge:user123:1715623400"
//
// Parts may be any text, and different lists of parts give different keys:
// colons and anything unfit for a header are percent-encoded, and a result over
// 255 characters is replaced by its hash. With no text at all the key is empty,
// which is refused.
func Key(parts ...string) string {
	if !slices.ContainsFunc(parts, func(part string) bool { return part != "" }) {
		return ""
	}
	var b []byte
	for i, part := range parts {
		if i > 0 {
			b = append(b, ':')
		}
		for _, c := range []byte(part) {
			if c <= ' ' || c > '~' || c == ':' || c == '%' || c == '"' {
				b = fmt.Appendf(b, "%%%02X", c)
			} else {
				b = append(b, c)
			}
		}
	}
	if len(b) > maxKeyLen {
		sum := sha256.Sum256(b)
		return "%sha256:" + hex.EncodeToString(sum[:])
	}
	return string(b)
}

// parseKeys returns the one key that all the values stand for, or "" if there
// are none. Its errors never repeat a value.
func parseKeys(values []string) (string, error) {
	var key string
	for _, value := range values {
		k, err := parseKey(value)
		if err != nil {
			return "", err
		}
		if key != "" && k != key {
			return "", errors.New("the call has two different keys")
		}
		key = k
	}
	return key, nil
}

// parseKey maps the spellings of a key to one. Record identity depends on it.
func parseKey(value string) (string, error) {
	key := strings.TrimSpace(value)
	if len(key) >= 2 && key[0] == '"' && key[len(key)-1] == '"' {
		var err error
		if key, err = unquote(key[1 : len(key)-1]); err != nil {
			return "", err
		}
	}
	if key == "" {
		return "", errors.New("the key is empty")
	}
	if len(key) > maxKeyLen {
		return "", fmt.Errorf("the key has %d characters", len(key))
	}
	upper := false
	for i := range len(key) {
		if key[i] < ' ' || key[i] > '~' {
			return "", fmt.Errorf("byte %d of the key is not printable ASCII", i+1)
		}
		upper = upper || 'A' <= key[i] && key[i] <= 'Z'
	}
	if upper && isUUID(key) {
		key = strings.ToLower(key)
	}
	return key, nil
}

// isUUID accepts the forms with hyphens, without, in braces and as a URN.
func isUUID(s string) bool { return uuid.Validate(s) == nil }

// unquote reads the inside of a structured-field string (RFC 8941).
func unquote(s string) (string, error) {
	b := make([]byte, 0, min(len(s), maxKeyLen))
	for i := 0; i < len(s); i++ {
		escaped := s[i] == '\\'
		if escaped {
			i++
		}
		if i == len(s) || escaped != (s[i] == '"' || s[i] == '\\') {
			return "", errors.New("the quoted key has a stray quote or backslash")
		}
		b = append(b, s[i])
	}
	return string(b), nil
}

// identify returns a record's ID: the first half of the SHA-256 of its scope,
// method and key, each after its length as a varint.
func identify(scope, method, key string) store.ID {
	b := make([]byte, 0, 256)
	for _, part := range [...]string{scope, method, key} {
		b = protowire.AppendString(b, part)
	}
	sum := sha256.Sum256(b)
	return store.ID(sum[:len(store.ID{})])
}
