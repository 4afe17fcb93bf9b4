package rig

import (
	"crypto/sha256"
	"encoding/binary"
	"hash/crc32"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/store"
)

// IDOf returns a record's ID in the shared scope. Like AddChecksum, it follows the
// documented format without the library's code.
func IDOf(method, key string) store.ID {
	sum := sha256.Sum256(protowire.AppendString(protowire.AppendString([]byte("\x06shared"), method), key))
	return store.ID(sum[:16])
}

// AddChecksum gives the rest of a record the right checksum for a key of Charge.
func AddChecksum(key string, unsealed []byte) []byte {
	id := IDOf(ChargeMethod, key)
	sum := crc32.Update(binary.BigEndian.Uint32(id[:]), crc32.MakeTable(crc32.Castagnoli), unsealed)
	return binary.BigEndian.AppendUint32(slices.Clip(unsealed), sum)
}

// StripChecksum returns a copy of a record without its checksum.
func StripChecksum(data []byte) []byte { return slices.Clone(data[:len(data)-4]) }

// Record reads the record of a key of Charge straight from the store.
func (r *Service) Record(key string) store.Record {
	return Must(r.Store.Get(r.T.Context(), IDOf(ChargeMethod, key)))
}

// Plant writes a key's record straight to the store. A Held one has lapsed.
func (r *Service) Plant(key string, state store.State, data []byte) {
	r.PlantAt(IDOf(ChargeMethod, key), state, data)
}

// PlantAt is Plant for any record.
func (r *Service) PlantAt(id store.ID, state store.State, data []byte) {
	rec := store.Record{State: state, TTL: DefaultTTL, Data: data}
	if state == store.Held {
		rec.Version.Rev = 1
	}
	Must(r.Store.Put(r.T.Context(), id, store.Version{}, rec))
}

// WantLost plants data as key's record, and checks that a retry is refused.
func (p *Replica) WantLost(key string, state store.State, data []byte) {
	p.T.Helper()
	p.Service.Plant(key, state, data)
	p.Charge(key).WantRefusal(idempotency.ReasonResultLost)
}
