package main

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"

	"github.com/idempotency/idempotency/store"
)

// The guard opens an answer only for whoever knows its scope, method and key,
// which a finished record does not keep. Trying a key on an arbitrary answer
// takes this much of the stored format, which the root package's envelope.go
// defines.
const (
	formatVersion = 1
	flagEncrypted = 0x20
	prefixLen     = 2
	checksumLen   = 4
)

func isEncrypted(data []byte) bool {
	return len(data) >= prefixLen+checksumLen && data[0] == formatVersion && data[1]&flagEncrypted != 0
}

// opens reports whether an encrypted answer was sealed with key.
func opens(key []byte, id store.ID, data []byte) bool {
	derived, err := hkdf.Expand(sha256.New, key, "idempotency answer "+string(id[:]), keyLen)
	if err != nil {
		return false
	}
	block, err := aes.NewCipher(derived)
	if err != nil {
		return false
	}
	aead, err := cipher.NewGCMWithRandomNonce(block)
	if err != nil {
		return false
	}
	_, err = aead.Open(nil, nil, data[prefixLen:len(data)-checksumLen], data[:prefixLen])
	return err == nil
}
