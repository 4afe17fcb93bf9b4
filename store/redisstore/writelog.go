package redisstore

import (
	"encoding/binary"
	"iter"
	"slices"
	"sync"
	"time"

	"github.com/idempotency/idempotency/internal/purpose"
	"github.com/idempotency/idempotency/store"
)

// writeLog is this store's recent writes, in bounded memory. It is read only to
// put them back.
type writeLog struct {
	mu sync.Mutex
	// An answer that leaves answers goes on in identities, without its data.
	answers, identities pages
	// Claims that are running or unknown, by age. When recent is full it takes the
	// place of older. A running claim stays, since each renewal makes it recent.
	recent, older map[store.ID]entry
	recentBytes   int
	claimLimit    int // for each of the two
}

// entry is one write.
type entry struct {
	id      store.ID
	expires time.Duration // since origin
	value   []byte        // as in Redis, where it does not depend on the time
	// created marks an answer that had no claim before it.
	created bool
}

// origin makes a time fit in eight bytes and keep its monotonic reading.
var origin = time.Now()

// identity is the value of an answer whose data is lost.
var identity = []byte{tagDone}

// claimOverhead is about what a map takes for an entry, at its emptiest.
const claimOverhead = 200

func (e entry) ttl() time.Duration { return e.expires - time.Since(origin) }

func (e entry) record() store.Record { return decode(e.value, e.ttl()) }

func (e entry) isClaim() bool { return len(e.value) >= headLen && e.value[0] == tagVersioned }

func (e entry) owner() store.Token { return store.Token(e.value[1:]) }

func (e entry) ownedBy(owner store.Token) bool { return e.isClaim() && e.owner() == owner }

func newWriteLog(limit int) *writeLog {
	return &writeLog{
		answers: pages{limit: limit / 4 * 3}, identities: pages{limit: limit / 8},
		recent: map[store.ID]entry{}, claimLimit: limit / 16,
	}
}

// add notes a write that Redis has taken, and that was sent no earlier than sent
// after origin.
//
// It leaves out a release. If that is lost and its claim is not, the key becomes
// unknown, which is safe.
func (j *writeLog) add(id store.ID, w *write, sent time.Duration) {
	if j.claimLimit == 0 {
		return
	}
	e := entry{id: id, expires: max(sent+w.next.TTL, w.next.TTL), value: w.value} // in case the sum overflows
	j.mu.Lock()
	defer j.mu.Unlock()
	switch w.next.State {
	case store.Held:
		if w.purpose() == purpose.Renew && w.next.Lease > 0 && !j.claim(id).ownedBy(w.old.Owner) {
			return // A release or an answer has overtaken this renewal.
		}
		j.removeClaim(id)
		if j.recentBytes > j.claimLimit {
			j.recent, j.older, j.recentBytes = map[store.ID]entry{}, j.recent, 0
		}
		j.recent[id] = e
		j.recentBytes += claimOverhead + cap(e.value)
	case store.Done:
		j.removeClaim(id)
		e.created = w.old == store.Version{}
		j.addAnswer(e, sent)
	}
}

func (j *writeLog) addAnswer(e entry, now time.Duration) {
	if len(e.value) > j.answers.limit/4 {
		e.value, e.created = identity, false
	}
	j.answers.add(e)
	for p := j.answers.evict(now); p != nil; p = j.answers.evict(now) {
		for e := range p.entries() {
			if e.expires > now {
				j.identities.add(entry{id: e.id, expires: e.expires, value: identity})
			}
		}
	}
	for j.identities.evict(now) != nil {
		continue
	}
}

func (j *writeLog) claim(id store.ID) entry {
	if e, ok := j.recent[id]; ok {
		return e
	}
	return j.older[id]
}

func (j *writeLog) removeClaim(id store.ID) {
	if e, ok := j.recent[id]; ok {
		j.recentBytes -= claimOverhead + cap(e.value)
		delete(j.recent, id)
	}
	delete(j.older, id)
}

// holds reports whether this store's last write of id was a claim by owner.
func (j *writeLog) holds(id store.ID, owner store.Token) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.claim(id).ownedBy(owner)
}

// forget drops a claim that its owner gives up, or that has been taken from it.
func (j *writeLog) forget(id store.ID, owner store.Token) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.claim(id).ownedBy(owner) {
		j.removeClaim(id)
	}
}

// all returns the write log in the order in which to put it back: claims, and then
// answers from the newest to the oldest.
func (j *writeLog) all() []page {
	j.mu.Lock()
	defer j.mu.Unlock()
	all := slices.Concat(j.identities.list, j.answers.list, j.claims(func(entry) bool { return true }))
	slices.Reverse(all)
	return all
}

// latest returns the claims that are running, and the newest few answers.
func (j *writeLog) latest() []page {
	j.mu.Lock()
	defer j.mu.Unlock()
	running := j.claims(func(e entry) bool { return e.record().Lease > 0 })
	return append(running, j.answers.list[max(len(j.answers.list)-2, 0):]...)
}

func (j *writeLog) claims(wanted func(entry) bool) []page {
	claims := pages{limit: j.answers.limit}
	for _, generation := range []map[store.ID]entry{j.older, j.recent} {
		for _, e := range generation {
			if wanted(e) {
				claims.add(e)
			}
		}
	}
	return claims.list
}

// pages is a queue of entries. They are packed in byte slices, which the garbage
// collector need not scan.
type pages struct {
	list         []page
	bytes, limit int
}

// page is entries that are put back in one round trip. It is only appended to,
// so a copy of it can be read without a lock.
type page struct {
	data    []byte
	expires time.Duration // of the last entry to do so
}

const (
	// pageSize is below batch.Large, so a large answer has a page to itself.
	pageSize = 32 << 10
	// An entry starts with its ID, its expiry, whether it was created, and the
	// length of its value.
	entryHead = 16 + 8 + 1 + 4
)

func (ps *pages) add(e entry) {
	size, last := entryHead+len(e.value), len(ps.list)-1
	if last < 0 || size > cap(ps.list[last].data)-len(ps.list[last].data) || len(ps.list[last].data) > pageSize {
		// Grow tells how much the allocator really gave.
		data := slices.Grow([]byte(nil), max(size, min(pageSize, ps.limit/8)))
		ps.list, ps.bytes, last = append(ps.list, page{data: data}), ps.bytes+cap(data), last+1
	}
	p := &ps.list[last]
	var created byte
	if e.created {
		created = 1
	}
	p.data = append(binary.BigEndian.AppendUint64(append(p.data, e.id[:]...), uint64(e.expires)), created)
	p.data = append(binary.BigEndian.AppendUint32(p.data, uint32(len(e.value))), e.value...)
	p.expires = max(p.expires, e.expires)
}

// evict removes and returns the oldest page, if it has expired or there are too many.
func (ps *pages) evict(now time.Duration) *page {
	if len(ps.list) == 0 || ps.bytes <= ps.limit && ps.list[0].expires > now {
		return nil
	}
	p := ps.list[0]
	ps.list[0] = page{}
	ps.list, ps.bytes = ps.list[1:], ps.bytes-cap(p.data)
	return &p
}

func (p page) entries() iter.Seq[entry] {
	return func(yield func(entry) bool) {
		for b := p.data; len(b) > 0; {
			end := entryHead + int(binary.BigEndian.Uint32(b[25:]))
			e := entry{id: store.ID(b), expires: time.Duration(binary.BigEndian.Uint64(b[16:])), created: b[24] == 1, value: b[entryHead:end]}
			if b = b[end:]; !yield(e) {
				return
			}
		}
	}
}
