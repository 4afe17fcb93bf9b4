package main

import (
	"context"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"unicode"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency/internal/envelope"
	"github.com/idempotency/idempotency/store"
)

const keyLen = envelope.KeyLen

const keysHelp = `If the servers encrypt answers and errors, give their keys in --key-file or
IDEMCTL_KEYS: in hex or base64, separated by commas or white space, the current
key first. A file may instead be one key's 32 bytes.`

func addKeyFlag(cmd *cobra.Command, path *string) {
	cmd.Flags().StringVar(path, "key-file", "", "`FILE` of the servers' encryption keys, in place of $IDEMCTL_KEYS")
}

// loadKeys returns the encryption keys, if any. Its errors quote neither a key
// nor the path, which may be a key given by mistake.
func (a *app) loadKeys(path string) ([][]byte, error) {
	source, list := "IDEMCTL_KEYS", a.getenv("IDEMCTL_KEYS")
	if path != "" {
		data, err := os.ReadFile(path)
		if err != nil {
			return nil, exitUsage.errorf("--key-file: %w", errors.Unwrap(err))
		}
		if len(data) == keyLen {
			return [][]byte{data}, nil
		}
		source, list = "--key-file", string(data)
	} else if list == "" {
		return nil, nil
	}

	var keys [][]byte
	for field := range strings.FieldsFuncSeq(list, func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		decode := base64.StdEncoding.DecodeString
		if len(field) == hex.EncodedLen(keyLen) {
			decode = hex.DecodeString
		}
		key, err := decode(field)
		if err != nil || len(key) != keyLen {
			return nil, exitUsage.errorf("%s: key %d is not %d bytes in hex or base64", source, len(keys)+1, keyLen)
		}
		keys = append(keys, key)
	}
	if len(keys) == 0 {
		return nil, exitUsage.errorf("%s holds no key", source)
	}
	return keys, nil
}

// sampleSize is how many of the store's answers the keys are tried on.
const sampleSize = 200

// checkKeys fails unless keys fit the store's other answers. An answer cannot be
// rewritten: with a wrong key it is RESULT_LOST until it expires, and with no key
// it stays unencrypted.
func (a *app) checkKeys(ctx context.Context, st store.Store, keys [][]byte) error {
	var sampled, byFirst, byNone int
	for e, err := range a.records(ctx, st) {
		if err == nil && e.State == store.Done {
			getCtx, cancel := context.WithTimeout(ctx, a.timeout)
			e.Record, err = st.Get(getCtx, e.ID)
			cancel()
			sampled++
		}
		if err != nil {
			return fmt.Errorf("compare the encryption keys with the store's answers: %w", err)
		}
		if e.State == store.Done && envelope.IsEncrypted(e.Data) {
			switch slices.IndexFunc(keys, func(key []byte) bool { return envelope.Opens(key, e.ID, e.Data) }) {
			case 0:
				byFirst++
			case -1:
				byNone++
			}
		}
		if sampled == sampleSize {
			break
		}
	}

	const risk = "and an answer under a key that the servers lack is lost for good; if you are sure of the first key, add --skip-key-check"
	switch {
	case len(keys) == 0 && byNone > 0:
		return exitUsage.errorf("the store's answers are encrypted, and this one would not be: " +
			"give the servers' keys in --key-file or IDEMCTL_KEYS, or add --skip-key-check to store it in the clear")
	case byNone > 0:
		return exitUsage.errorf("the keys given do not open %d of %d answers in the store, %s", byNone, sampled, risk)
	case len(keys) > 0 && byFirst == 0:
		return exitUsage.errorf("none of %d answers in the store is encrypted with the first key, %s", sampled, risk)
	}
	return nil
}
