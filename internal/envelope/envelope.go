// Package envelope is the outer layer of a stored record: its version, checksum,
// compression and encryption. Every later release must read it.
//
// A record's data is
//
//	version(1) flags(1) body checksum(4)
//
// The flags are its kind, and what was done to the body, in this order:
//
//	compressed  its length as a varint, then a Zstandard frame
//	encrypted   nonce(12), then AES-256-GCM with the first two bytes as extra
//	            data, under HKDF-Expand(SHA-256, key, "idempotency answer " + ID)
//
// A key for each record binds the answer to its identity, and lifts GCM's limit
// on messages for one key. The checksum is a big-endian CRC-32C of all before
// it, starting from the ID's first four bytes as a big-endian number.
package envelope

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"

	"github.com/idempotency/idempotency/store"
)

const (
	formatVersion = 1

	flagCompressed = 0x10
	flagEncrypted  = 0x20

	prefixLen   = 2
	checksumLen = 4
)

// The kinds of record.
const (
	Claim  = 0x01
	Answer = 0x02
)

// KeyLen is the length of an encryption key.
const KeyLen = 32

// ErrDamaged is the error for a record that is not as it was written.
var ErrDamaged = errors.New("the record is damaged")

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Keys are the encryption keys. The zero Keys do not encrypt.
type Keys struct {
	Current []byte   // encrypts
	All     [][]byte // decrypt
}

// New returns the start of a record, with room to append a body of size.
func New(kind byte, size int) []byte {
	return append(make([]byte, 0, prefixLen+size+checksumLen), formatVersion, kind)
}

// IsEncrypted reports whether data is an encrypted record.
func IsEncrypted(data []byte) bool {
	return len(data) >= prefixLen+checksumLen && data[0] == formatVersion && data[1]&flagEncrypted != 0
}

// Opens reports whether data is a record that was encrypted with key.
func Opens(key []byte, id store.ID, data []byte) bool {
	if !IsEncrypted(data) {
		return false
	}
	_, err := Keys{All: [][]byte{key}}.decrypt(id, data[prefixLen:len(data)-checksumLen], data[:prefixLen])
	return err == nil
}

func checksum(id store.ID, b []byte) uint32 {
	return crc32.Update(binary.BigEndian.Uint32(id[:]), castagnoli, b)
}

// Finish ends a record whose body has been appended to b, and is stored as it is.
func Finish(id store.ID, b []byte) []byte {
	return binary.BigEndian.AppendUint32(b, checksum(id, b))
}

// Seal is like Finish, but compresses a large body and encrypts if there is a key.
func (k Keys) Seal(id store.ID, b []byte) []byte {
	if body := b[prefixLen:]; worthCompressing(body) {
		if small := appendCompressed(New(b[1]|flagCompressed, len(body)/2), body); len(small) < len(b) {
			b = small
		}
	}
	if k.Current != nil {
		aead := recordCipher(k.Current, id)
		prefix := [prefixLen]byte{formatVersion, b[1] | flagEncrypted}
		b = aead.Seal(New(prefix[1], len(b)+aead.Overhead()), nil, b[prefixLen:], prefix[:])
	}
	return Finish(id, b)
}

// Open returns the body of a record of the given kind, which may expand to no
// more than limit. A large stated size is verified before the memory for it is
// allocated.
func (k Keys) Open(id store.ID, data []byte, kind byte, limit int) ([]byte, error) {
	end := len(data) - checksumLen
	switch {
	case end < prefixLen:
		return nil, ErrDamaged
	case data[0] != formatVersion:
		return nil, fmt.Errorf("the record has format version %d, which this release cannot read", data[0])
	case checksum(id, data[:end]) != binary.BigEndian.Uint32(data[end:]),
		data[1]&^(flagCompressed|flagEncrypted) != kind:
		return nil, ErrDamaged
	}
	body := data[prefixLen:end]
	var err error
	if data[1]&flagEncrypted != 0 {
		body, err = k.decrypt(id, body, data[:prefixLen])
	}
	if data[1]&flagCompressed != 0 && err == nil {
		body, err = expand(body, limit)
	}
	return body, err
}

func (k Keys) decrypt(id store.ID, body, prefix []byte) ([]byte, error) {
	for _, key := range k.All {
		if plain, err := recordCipher(key, id).Open(nil, nil, body, prefix); err == nil {
			return plain, nil
		}
	}
	return nil, errors.New("the answer is encrypted with a key that was not given")
}

func recordCipher(key []byte, id store.ID) cipher.AEAD {
	derived, err1 := hkdf.Expand(sha256.New, key, "idempotency answer "+string(id[:]), KeyLen)
	block, err2 := aes.NewCipher(derived)
	aead, err3 := cipher.NewGCMWithRandomNonce(block)
	if err := errors.Join(err1, err2, err3); err != nil {
		panic(err) // each fails only on a length, and these are fixed
	}
	return aead
}
