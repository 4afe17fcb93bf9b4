package storetest

import (
	"flag"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/idempotency/idempotency/store"
)

const (
	modelSeeds = 20
	modelKeys  = 3
)

type action string

const (
	write      action = "write"            // with the current version
	writeNew   action = "write as if new"  // with the zero version
	writeStale action = "write stale"      // with a version that some other write has or had
	postpone   action = "postpone"         // make a write now that arrives only when resent
	resend     action = "resend"           // an earlier write: a duplicate or a late arrival
	expire     action = "write and expire" // with the current version
)

// step is one random operation. Its fields are exported for rapid to print.
type step struct {
	Action    action
	Key       int
	State     store.State
	SameOwner bool
	Lease     time.Duration
	TTL       time.Duration
	Data      []byte
	// Pick chooses among the key's earlier writes.
	Pick int
}

var scripts = rapid.SliceOfN(rapid.Custom(func(t *rapid.T) step {
	return step{
		Action: rapid.SampledFrom([]action{write, resend, postpone, writeStale, writeNew, expire}).Draw(t, "action"),
		Key:    rapid.IntRange(0, modelKeys-1).Draw(t, "key"),
		// Nothing can follow Done, so it is rare.
		State: rapid.SampledFrom([]store.State{
			store.Held, store.Released, store.Held, store.Held, store.Done, store.Released, store.Held,
		}).Draw(t, "state"),
		SameOwner: rapid.Bool().Draw(t, "same owner"),
		Lease:     time.Duration(rapid.IntRange(-60, 60).Draw(t, "lease")) * time.Minute,
		TTL:       time.Duration(rapid.IntRange(60, 180).Draw(t, "ttl")) * time.Minute,
		Data:      rapid.SliceOfN(rapid.Byte(), 0, 40).Draw(t, "data"),
		Pick:      rapid.IntRange(0, 100).Draw(t, "pick"),
	}
}), 25, 60)

func testModel(t *testing.T, s store.Store) {
	explore := false
	flag.Visit(func(f *flag.Flag) { explore = explore || strings.HasPrefix(f.Name, "rapid.") })
	if explore {
		rapid.Check(t, func(t *rapid.T) { play(t, s, scripts.Draw(t, "script")) })
		return
	}
	for seed := range modelSeeds {
		play(t, s, scripts.Example(seed))
	}
}

// modelKey is a cell and every write that has been made for it, sent or not.
type modelKey struct {
	*cell
	writes []request
}

type request struct {
	old  store.Version
	next store.Record
}

func play(t tester, s store.Store, script []step) {
	var keys [modelKeys]modelKey
	for i := range keys {
		keys[i].cell = newCell(t, s)
	}
	for i, st := range script {
		keys[st.Key].play(st, uint64(i))
	}
	for _, key := range keys {
		key.get()
	}
}

// play takes a revision that no other step has, as the contract demands.
func (s *modelKey) play(st step, rev uint64) {
	version := store.Version{Owner: random(), Rev: rev}
	if st.SameOwner && s.want.Version != none {
		version.Owner = s.want.Version.Owner
	}
	r := request{old: s.want.Version, next: record(st.State, version, string(st.Data))}
	r.next.TTL = st.TTL
	if st.State == store.Held {
		r.next.Lease = st.Lease
	}
	earlier := r
	if len(s.writes) > 0 {
		earlier = s.writes[len(s.writes)-1-st.Pick%len(s.writes)]
	}

	switch st.Action {
	case writeNew:
		r.old = none
	case writeStale:
		r.old = earlier.next.Version
	case resend:
		r = earlier
	case expire:
		if s.accepts(r.old) {
			s.putBrief(r.old, briefRecord(st.State, time.Millisecond))
			s.awaitExpiry()
			return
		}
	}
	s.writes = append(s.writes, r)
	if st.Action != postpone {
		s.put(r.old, r.next)
	}
}
