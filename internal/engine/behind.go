package engine

import (
	"context"
	"sync/atomic"

	"github.com/idempotency/idempotency/internal/bulk"
)

// The bounds on saves that go on after their callers have been answered.
const (
	maxBehind      = 1024
	maxLargeBehind = 4
	maxBehindSize  = 1 << 20
)

// behind makes the saves that go on after their callers have been answered.
type behind struct {
	saver *saver
	bulk  bulk.Func    // nil unless the store offers one
	large atomic.Int64 // of the saves under way

	uncommitted, committed convoy[lateSave]
}

type lateSave struct {
	ctx    context.Context
	events reporter
	lease  *lease
	record []byte
	tried  chan<- struct{} // closed after the first try, unless it is nil
}

func newBehind(s *saver) *behind {
	b := &behind{saver: s, bulk: bulk.Of(s.store.Store)}
	b.uncommitted = convoy[lateSave]{wait: saveWait, leave: b.saveAll}
	b.committed = convoy[lateSave]{wait: tidyWait, leave: b.saveAll}
	return b
}

// crowded reports whether the caller of an answer of size should wait for its save.
func (b *behind) crowded(size int) bool {
	pending := b.saver.count.Load()
	if size > largeAnswer && (size > maxBehindSize || b.large.Load()+pending >= maxLargeBehind) {
		return true
	}
	return b.saver.saving.Load()+pending >= maxBehind
}

func (b *behind) save(late lateSave, committed bool) {
	s, c := b.saver, &b.uncommitted
	if committed {
		c = &b.committed
	}
	s.saving.Add(1)
	s.remember(late.lease, late.record)
	s.admission.hold()
	switch {
	case len(late.record) > largeAnswer:
		b.large.Add(1)
		go b.saveLarge(late)
	case late.tried != nil, !c.join(late): // The next step is waiting for one that has a channel.
		go b.saveOne(late)
	}
}

// saveAll leaves whatever is not a plain success to saveOne, since a save may be repeated.
func (b *behind) saveAll(all []lateSave) {
	saves := make([]bulk.Save, len(all))
	if b.bulk != nil {
		for i := range all {
			l := all[i].lease
			saves[i] = bulk.Save{ID: l.id, Old: l.latestVersion(), Next: l.answered(all[i].record)}
		}
		b.bulk(b.saver.store.detached(context.Background()), saves)
	}
	for i := range all {
		if !saves[i].Written {
			go b.saveOne(all[i])
			continue
		}
		all[i].lease.stop()
		b.saver.forget(all[i].lease)
		b.done()
	}
}

func (b *behind) saveLarge(late lateSave) {
	defer b.large.Add(-1)
	b.saveOne(late)
}

func (b *behind) saveOne(late lateSave) {
	defer b.done()
	if late.tried != nil {
		defer close(late.tried)
	}
	l := late.lease
	next, rec, err := b.saver.saveAnswer(late.ctx, &late.events, l, len(late.record), func() []byte { return late.record })
	if err != nil {
		return
	}
	if b.saver.forget(l); !rec.Is(next) && l.outcome(next, rec, nil) != committed {
		late.events.send(Event{Decision: SaveFailed, Why: whyDisplaced})
	}
}

func (b *behind) done() {
	b.saver.saving.Add(-1)
	b.saver.admission.leave()
}
