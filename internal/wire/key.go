package wire

import (
	"errors"
	"fmt"
	"strings"

	"github.com/google/uuid"
)

// MaxKeyLen is the length of the longest key that a caller may send.
const MaxKeyLen = 255

// EmptyPart marks a key that was built with an empty part. It is not printable,
// so no release of any server takes a key that has it, whatever is put around it.
const EmptyPart = "\x00empty part\x00"

// ErrEmptyPart is the error for such a key.
var ErrEmptyPart = errors.New("a part given to idempotency.Key is empty, so different operations would share the key")

// ParseKeys returns the one key that all the values stand for, or "" if there
// are none. Its errors never repeat a value.
func ParseKeys(values []string) (string, error) {
	var key string
	for _, value := range values {
		k, err := ParseKey(value)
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

// ParseKey maps the spellings of a key to one. Record identity depends on it.
func ParseKey(value string) (string, error) {
	if strings.Contains(value, EmptyPart) {
		return "", ErrEmptyPart
	}
	key := strings.TrimSpace(value)
	if len(key) >= 2 && key[0] == '"' && key[len(key)-1] == '"' {
		var err error
		key, err = unquote(key[1 : len(key)-1])
		if err != nil {
			return "", err
		}
	}
	if key == "" {
		return "", errors.New("the key is empty")
	}
	if len(key) > MaxKeyLen {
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
	b := make([]byte, 0, min(len(s), MaxKeyLen))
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
