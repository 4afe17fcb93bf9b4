package redisstore

import (
	"encoding/binary"
	"iter"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/idempotency/idempotency/internal/purpose"
	"github.com/idempotency/idempotency/store"
)

// writeLog is this store's recent writes, in bounded memory. It is read only to
// put them back.
type writeLog struct {
	// origin is the zero of the log's clock, whose times fit in eight bytes and are monotonic.
	origin time.Time
	// dropped is no earlier than any write that the log has had no room for.
	dropped latestTime

	mu sync.Mutex
	// An answer that leaves answers goes on in identities, without its data.
	answers, identities pages
	// Claims that are running or unknown, by age. When recent is full it takes the
	// place of older. A running claim stays, since each renewal makes it recent.
	recent, older map[store.ID]entry
	recentBytes   int
	recentSince   time.Time
	claimLimit    int // for each of the two
}

// entry is one write.
type entry struct {
	id      store.ID
	expires time.Duration
	logged  time.Duration // after Redis acknowledged it; an answer has its page's
	value   []byte        // as in Redis, where it does not depend on the time
	// standalone marks a write that followed no claim of its own: see [contest].
	standalone bool
	indexed    bool // a claim that belongs in the index
}

// identity is the value of an answer whose data is lost.
var identity = []byte{tagDone}

const (
	// claimOverhead is about what a map takes for an entry, at its emptiest.
	claimOverhead = 200
	// lapsedSample is how many unknown claims are looked up at a time.
	lapsedSample = 32
)

func (e entry) isClaim() bool { return len(e.value) >= headLen && e.value[0] == tagVersioned }

func (e entry) ownedBy(owner store.Token) bool {
	return e.isClaim() && store.Token(e.value[1:]) == owner
}

func newWriteLog(limit int) *writeLog {
	return &writeLog{
		origin:  time.Now().Add(-time.Second), // so that no time is 0
		answers: pages{limit: limit / 4 * 3}, identities: pages{limit: limit / 8},
		recent: map[store.ID]entry{}, claimLimit: limit / 16,
	}
}

func (l *writeLog) now() time.Duration { return time.Since(l.origin) }

func (l *writeLog) ttl(e entry) time.Duration { return e.expires - l.now() }

// add notes a write that Redis has taken, and that was sent no earlier than sent.
// It returns the write's entry, whose value is nil if the log leaves it out.
//
// It leaves out a release. If that is lost and its claim is not, the key becomes
// unknown, which is safe.
func (l *writeLog) add(id store.ID, w *write, sent time.Duration) entry {
	if l.claimLimit == 0 || w.next.State == store.Released {
		return entry{}
	}
	e := entry{id: id, expires: max(sent+w.next.TTL, w.next.TTL), logged: l.now(), value: w.value} // max, in case the sum overflows
	l.mu.Lock()
	defer l.mu.Unlock()
	if w.next.State == store.Done {
		l.removeClaim(id)
		e.standalone = w.old == store.Version{}
		l.addAnswer(e)
		return e
	}
	last := l.lookUp(id)
	follows := last.ownedBy(w.next.Version.Owner)
	if w.purpose() == purpose.Renew && w.next.Lease > 0 && !follows {
		return entry{} // A release or an answer has overtaken this renewal.
	}
	e.standalone, e.indexed = w.next.Lease <= 0 && !follows, w.next.Indexed
	l.removeClaim(id)
	if l.recentBytes > l.claimLimit {
		if len(l.older) > 0 {
			l.dropped.advance(l.recentSince)
		}
		l.recent, l.older, l.recentBytes, l.recentSince = map[store.ID]entry{}, l.recent, 0, time.Now()
	}
	l.recent[id] = e
	l.recentBytes += claimOverhead + cap(e.value)
	return e
}

func (l *writeLog) addAnswer(e entry) {
	if len(e.value) > l.answers.limit/4 {
		e.value, e.standalone = identity, false
	}
	l.answers.add(e)
	for p := l.answers.evict(e.logged); p != nil; p = l.answers.evict(e.logged) {
		for old := range p.entries() {
			if old.expires > e.logged {
				l.identities.add(entry{id: old.id, expires: old.expires, logged: old.logged, value: identity})
			}
		}
	}
	for p := l.identities.evict(e.logged); p != nil; p = l.identities.evict(e.logged) {
		l.dropped.advance(l.origin.Add(p.logged))
	}
}

func (l *writeLog) lookUp(id store.ID) entry {
	if e, ok := l.recent[id]; ok {
		return e
	}
	return l.older[id]
}

func (l *writeLog) removeClaim(id store.ID) {
	if e, ok := l.recent[id]; ok {
		l.recentBytes -= claimOverhead + cap(e.value)
		delete(l.recent, id)
	}
	delete(l.older, id)
}

// claim returns this store's last write of id if that was a claim, or else the zero entry.
func (l *writeLog) claim(id store.ID) entry {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.lookUp(id)
}

// forget drops a claim that its owner gives up, or that has been taken from it.
func (l *writeLog) forget(id store.ID, owner store.Token) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.lookUp(id).ownedBy(owner) {
		l.removeClaim(id)
	}
}

// shorten makes a claim expire within ttl, unless it has been written again.
func (l *writeLog) shorten(e entry, ttl time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, generation := range []map[store.ID]entry{l.older, l.recent} {
		if generation[e.id].logged == e.logged && ttl < l.ttl(e) {
			rec := decode(e.value, l.ttl(e)) // The lease must end when it did.
			rec.TTL = ttl
			e.expires, e.value = l.now()+ttl, appendValue(make([]byte, 0, cap(e.value)), rec)
			generation[e.id] = e
		}
	}
}

// reviseClaims gives every claim a new revision. A jump of Redis's clock makes running
// claims look lapsed, and whoever has seen one so must not be able to take it over.
func (l *writeLog) reviseClaims() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, generation := range []map[store.ID]entry{l.older, l.recent} {
		for id, e := range generation {
			e.value = append(make([]byte, 0, cap(e.value)), e.value...)
			binary.BigEndian.PutUint64(e.value[headLen-8:], rand.Uint64())
			generation[id] = e
		}
	}
}

// liveClaims drops the claims that have expired, and returns the others in no fixed order.
func (l *writeLog) liveClaims() (live []entry) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, generation := range []map[store.ID]entry{l.older, l.recent} {
		for id, e := range generation {
			if l.ttl(e) > 0 {
				live = append(live, e)
			} else {
				l.removeClaim(id)
			}
		}
	}
	return live
}

// claims returns every claim, in pages.
func (l *writeLog) claims() []page {
	claims := pages{limit: l.answers.limit}
	for _, e := range l.liveClaims() {
		claims.add(e)
	}
	return claims.list
}

// someLapsed returns a random few of the claims whose lease has ended.
func (l *writeLog) someLapsed() []entry {
	lapsed := slices.DeleteFunc(l.liveClaims(), func(e entry) bool { return decode(e.value, l.ttl(e)).Lease > 0 })
	rand.Shuffle(len(lapsed), func(i, j int) { lapsed[i], lapsed[j] = lapsed[j], lapsed[i] })
	return lapsed[:min(len(lapsed), lapsedSample)]
}

// answersAround returns the pages that have an answer logged at t or later, and the
// other pages. The newest come first.
func (l *writeLog) answersAround(t time.Duration) (since, before []page) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, p := range slices.Backward(slices.Concat(l.identities.list, l.answers.list)) {
		if p.logged >= t {
			since = append(since, p)
		} else {
			before = append(before, p)
		}
	}
	return since, before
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
	data []byte
	// large is the value of the page's only entry, if that is over pageSize. It is not copied.
	large           []byte
	expires, logged time.Duration // the latest among its entries
}

const (
	// pageSize is below batch.Large, so a large answer has a page to itself.
	pageSize = 32 << 10
	// An entry starts with its ID, its expiry, whether it is standalone, and the
	// length of its value.
	entryHead = 16 + 8 + 1 + 4
)

func (ps *pages) add(e entry) {
	size, last := entryHead+len(e.value), len(ps.list)-1
	switch {
	case len(e.value) > pageSize:
		p := page{data: make([]byte, 0, entryHead), large: e.value}
		ps.list, ps.bytes, last, e.value = append(ps.list, p), ps.bytes+p.size(), last+1, nil
	case last < 0 || size > cap(ps.list[last].data)-len(ps.list[last].data) || len(ps.list[last].data) > pageSize:
		// Grow tells how much the allocator really gave.
		data := slices.Grow([]byte(nil), max(size, min(pageSize, ps.limit/8)))
		ps.list, ps.bytes, last = append(ps.list, page{data: data}), ps.bytes+cap(data), last+1
	}
	p := &ps.list[last]
	var standalone byte
	if e.standalone {
		standalone = 1
	}
	p.data = append(binary.BigEndian.AppendUint64(append(p.data, e.id[:]...), uint64(e.expires)), standalone)
	p.data = append(binary.BigEndian.AppendUint32(p.data, uint32(len(e.value))), e.value...)
	p.expires, p.logged = max(p.expires, e.expires), max(p.logged, e.logged)
}

// evict removes and returns the oldest page, if it has expired or there are too many.
func (ps *pages) evict(now time.Duration) *page {
	if len(ps.list) == 0 || ps.bytes <= ps.limit && ps.list[0].expires > now {
		return nil
	}
	p := ps.list[0]
	ps.list[0] = page{}
	ps.list, ps.bytes = ps.list[1:], ps.bytes-p.size()
	return &p
}

func (p page) size() int { return cap(p.data) + cap(p.large) }

func (p page) entries() iter.Seq[entry] {
	return func(yield func(entry) bool) {
		for b := p.data; len(b) > 0; {
			end := entryHead + int(binary.BigEndian.Uint32(b[25:]))
			e := entry{id: store.ID(b), expires: time.Duration(binary.BigEndian.Uint64(b[16:])), logged: p.logged, standalone: b[24] == 1, value: b[entryHead:end]}
			b = b[end:]
			if p.large != nil {
				e.value = p.large
			}
			if !yield(e) {
				return
			}
		}
	}
}
