package engine

import (
	"context"
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/idempotency/idempotency/internal/envelope"
	"github.com/idempotency/idempotency/internal/purpose"
	"github.com/idempotency/idempotency/store"
)

// Servers that only observe share a table of notes, one for each recent key. The table is a
// fixed set of cells in the store, so no traffic makes it larger than 8 MiB of data. A full cell
// evicts its oldest note. A cell is a Released record under an ID that no call or step has, so
// no release of the guard reads it as a key, lists it or puts it back after a loss.
//
//	cell  notes, oldest first
//	note  tag(6) ending(1) code(1) digest(4) nonce(4) ended(8, Unix ns) expires(8, Unix ms)
//
// The first two bytes of a call's ID choose the cell, and the next six are the tag.
// Another format takes other IDs.
const (
	noteCells    = 1 << 14
	notesPerCell = 16
	noteLen      = 32
)

// note is how the handler of an observed key ended.
type note struct {
	tag            [6]byte
	ending         Ending
	code           uint8
	digest         uint32 // the start of the request's fingerprint, or 0 for none
	nonce          uint32 // tells a note from that of a duplicate which ended alike
	ended, expires int64
}

func cellOf(call store.ID) uint16 { return binary.BigEndian.Uint16(call[:]) % noteCells }

func cellID(cell uint16) store.ID {
	return hashID(binary.BigEndian.AppendUint16([]byte("\x00notes"), cell))
}

func (n note) appendTo(b []byte) []byte {
	b = append(append(b, n.tag[:]...), byte(n.ending), n.code)
	for _, number := range [...]uint64{uint64(n.digest)<<32 | uint64(n.nonce), uint64(n.ended), uint64(n.expires)} {
		b = binary.BigEndian.AppendUint64(b, number)
	}
	return b
}

func readNote(b []byte) note {
	number := func(at int) uint64 { return binary.BigEndian.Uint64(b[at:]) }
	return note{[6]byte(b), Ending(b[6]), b[7], uint32(number(8) >> 32), uint32(number(8)), int64(number(16)), int64(number(24))}
}

// splitCell returns the unexpired note that has a tag, or the zero note, and the cell's other
// unexpired notes with room for one more.
func splitCell(data []byte, tag [6]byte) (found note, others []byte) {
	now, others := time.Now().UnixMilli(), make([]byte, 0, len(data)+noteLen)
	for b := range slices.Chunk(data[:len(data)-len(data)%noteLen], noteLen) {
		switch n := readNote(b); {
		case n.expires <= now:
		case n.tag == tag:
			found = n
		default:
			others = append(others, b...)
		}
	}
	return found, others
}

// observedRun returns when an observed handler of the key ended, if a note says that one may have
// had an effect. Otherwise it returns the zero time.
func (c *call) observedRun() (time.Time, error) {
	cell, err := c.store.get(c.ctx, cellID(cellOf(c.id)))
	n, _ := splitCell(cell.Data, [6]byte(c.id[2:]))
	if n.ending == NotRun || n.ending == DidNothing {
		return time.Time{}, err
	}
	return time.Unix(0, n.ended), nil
}

// putNote returns the key's earlier note, or the zero note, and writes next in its place if
// replaces says so. It gives up when ctx ends.
func (e *Engine) putNote(ctx context.Context, st storeClient, cell uint16, next note, ttl time.Duration, replaces func(note) bool) (note, error) {
	newVersion := func() store.Version { return store.Version{Owner: purpose.NoteOwner, Rev: rand.Uint64()} } // Unique, not secret.
	// No record has this version, so the first write either makes the cell or reads it.
	seen := store.Record{Version: newVersion()}
	for earlier := (note{}); ; {
		found, others := splitCell(seen.Data, next.tag)
		if found == next {
			return earlier, nil // The last write was sent twice, and its first copy landed.
		}
		earlier = found
		if seen.State != store.Absent && !replaces(earlier) {
			return earlier, nil
		}
		evicted := max(len(others)/noteLen+1-notesPerCell, 0)
		write := store.Record{State: store.Released, Version: newVersion(), TTL: max(seen.TTL, ttl), Data: next.appendTo(others[evicted*noteLen:])}
		var err error
		seen, err = st.put(ctx, cellID(cell), seen.Version, write)
		switch {
		case err != nil:
			return earlier, err
		case seen.Is(write):
			e.observations.evicted.Add(int64(evicted))
			return earlier, nil
		case seen.State != store.Released:
			return earlier, envelope.ErrDamaged
		case ctx.Err() != nil:
			return earlier, ctx.Err()
		}
	}
}
