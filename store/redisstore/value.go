package redisstore

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"strings"
	"time"

	"github.com/idempotency/idempotency/store"
)

// A record's key is the prefix and its ID in unpadded base64url. Its value is
// one of these, with numbers in big-endian order:
//
//	'D' data                                    Done
//	'V' owner(16) rev(8) 'H' margin(8) data     Held
//	'V' owner(16) rev(8) 'R' margin(8) data     Released
//
// The margin is how many milliseconds the key outlives its lease. The lease is
// thus the key's PTTL less the margin: it runs on Redis's clock, and yet a
// claim needs no script. The margin's top bit is set in a claim that its owner has
// renewed or a store has put back, which shows that the claim was granted. Every
// release ignores that bit when it works out the lease.
//
// A Done value above batch.Large is field "v" of a hash. A claim then meets a
// short WRONGTYPE instead of pulling megabytes through a shared pipeline.
const (
	tagDone      = 'D'
	tagVersioned = 'V'
	tagHeld      = 'H'
	tagReleased  = 'R'

	headLen   = 25 // the part that the scripts compare
	headerLen = headLen + 1 + 8
	hashField = "v"

	grantedAt, grantedBit = headLen + 1, 0x80
)

func keyOf(prefix string, id store.ID) string {
	var buf [64]byte
	return string(base64.RawURLEncoding.AppendEncode(append(buf[:0], prefix...), id[:]))
}

// idOf reports false for a key that is not a record's, such as one of another
// store whose prefix starts with this one's.
func idOf(prefix, key string) (store.ID, bool) {
	raw, err := base64.RawURLEncoding.Strict().DecodeString(strings.TrimPrefix(key, prefix))
	if err != nil || len(raw) != len(store.ID{}) {
		return store.ID{}, false
	}
	return store.ID(raw), true
}

// appendHead appends what a value of version v starts with. The head of the
// zero version is too long to equal any value's, even a damaged one's.
func appendHead(b []byte, v store.Version) []byte {
	if v == (store.Version{}) {
		return append(b, make([]byte, headLen+1)...)
	}
	b = append(append(b, tagVersioned), v.Owner[:]...)
	return binary.BigEndian.AppendUint64(b, v.Rev)
}

func encode(r store.Record) []byte {
	if r.State == store.Done {
		return bytes.Join([][]byte{{tagDone}, r.Data}, nil) // which does not zero its memory first
	}
	return appendValue(make([]byte, 0, headerLen+len(r.Data)), r)
}

func appendValue(b []byte, r store.Record) []byte {
	if r.State == store.Done {
		return append(append(b, tagDone), r.Data...)
	}
	tag := byte(tagHeld)
	if r.State == store.Released {
		tag = tagReleased
	}
	b = append(appendHead(b, r.Version), tag)
	b = binary.BigEndian.AppendUint64(b, uint64(r.TTL.Milliseconds()-r.Lease.Milliseconds()))
	return append(b, r.Data...)
}

// decode reads a value whose key has ttl left. A negative ttl means that
// somebody has removed the expiry, and with it a claim's only clock.
func decode(b []byte, ttl time.Duration) store.Record {
	damaged := store.Record{State: store.Done, TTL: max(ttl, 0)}
	if len(b) > 0 && b[0] == tagDone {
		return store.Record{State: store.Done, TTL: max(ttl, 0), Data: b[1:]}
	}
	if len(b) < headerLen || b[0] != tagVersioned || ttl < 0 {
		return damaged
	}
	r := store.Record{
		Version: store.Version{Owner: store.Token(b[1:17]), Rev: binary.BigEndian.Uint64(b[17:])},
		TTL:     ttl,
		Data:    b[headerLen:],
	}
	switch b[headLen] {
	case tagHeld:
		r.State = store.Held
		r.Lease = ttl - time.Duration(binary.BigEndian.Uint64(b[headLen+1:])&^(grantedBit<<56))*time.Millisecond
	case tagReleased:
		r.State = store.Released
	default:
		return damaged
	}
	return r
}

// markGranted changes a Held value, and returns it.
func markGranted(b []byte) []byte {
	b[grantedAt] |= grantedBit
	return b
}

// longHead returns the head of a value, which is never nil. That of a claim includes
// its granted bit, so that a swap fails if another store has set it meanwhile.
func longHead(b []byte) []byte {
	if len(b) > grantedAt {
		return b[:grantedAt+1]
	}
	return append([]byte{}, b[:min(len(b), headLen)]...)
}

func isGranted(b []byte) bool {
	return len(b) >= headerLen && b[0] == tagVersioned && b[grantedAt]&grantedBit != 0
}
