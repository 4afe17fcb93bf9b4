package tiered

import (
	"encoding/binary"
	"hash/crc32"
	"time"

	"github.com/idempotency/idempotency/store"
)

// A cached value is a checksum, a format byte, the expiry in Unix milliseconds
// and the record's data. The expiry is there because the cache's own TTL starts
// when a write lands, which may be long after it was sent.
const (
	format     = 1
	formatAt   = 4
	expiryAt   = formatAt + 1
	headerSize = expiryAt + 8
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func encodeValue(id store.ID, data []byte, expiry time.Time) []byte {
	value := make([]byte, headerSize, headerSize+len(data))
	value[formatAt] = format
	binary.BigEndian.PutUint64(value[expiryAt:], uint64(expiry.UnixMilli()))
	value = append(value, data...)
	binary.BigEndian.PutUint32(value, checksum(id, value))
	return value
}

// decodeValue returns the record in value, unless that is damaged, expired, another
// record's or in another format.
func decodeValue(id store.ID, value []byte) (store.Record, bool) {
	if len(value) <= headerSize || value[formatAt] != format || binary.BigEndian.Uint32(value) != checksum(id, value) {
		return store.Record{}, false
	}
	ttl := time.Until(time.UnixMilli(int64(binary.BigEndian.Uint64(value[expiryAt:]))))
	return store.Record{State: store.Done, TTL: ttl, Data: value[headerSize:]}, ttl > 0
}

func checksum(id store.ID, value []byte) uint32 {
	return crc32.Update(crc32.Checksum(id[:], castagnoli), castagnoli, value[formatAt:])
}
