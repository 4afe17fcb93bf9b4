package engine

import (
	"context"
)

// The bounds on saves that go on after their callers have been answered.
const (
	maxBehind     = 1024
	maxBehindSize = 1 << 20
)

// behind makes the saves that go on after their callers have been answered.
type behind struct {
	saver *saver

	uncommitted, committed convoy[lateSave]
}

type lateSave struct {
	ctx    context.Context
	events reporter
	lease  *lease
	record []byte
	leave  func()          // gives up its place at the gate
	tried  chan<- struct{} // closed after the first try, unless it is nil
}

func newBehind(s *saver) *behind {
	b := &behind{saver: s}
	b.uncommitted = convoy[lateSave]{wait: saveWait, leave: b.saveAll}
	b.committed = convoy[lateSave]{wait: tidyWait, leave: b.saveAll}
	return b
}

// crowded reports whether the caller of an answer of size should wait for its save.
func (b *behind) crowded(size int) bool {
	return size > maxBehindSize || b.saver.saving.Load()+b.saver.count.Load() >= maxBehind
}

func (b *behind) save(late lateSave, committed bool) {
	s, c := b.saver, &b.uncommitted
	if committed {
		c = &b.committed
	}
	s.saving.Add(1)
	s.remember(late.lease, late.record)
	s.admission.hold()
	// The next step is waiting for one that has a channel.
	if late.tried != nil || len(late.record) > largeAnswer || !c.join(late) {
		go b.saveOne(late)
	}
}

func (b *behind) saveAll(all []lateSave) {
	for i := range all {
		go b.saveOne(all[i])
	}
}

func (b *behind) saveOne(late lateSave) {
	defer b.done(&late)
	l := late.lease
	next := l.answered(late.record)
	rec, err := b.saver.save(late.ctx, &late.events, l, next)
	if err != nil {
		return
	}
	if b.saver.forget(l); !rec.Is(next) && l.outcome(next, rec, nil) != committed {
		late.events.send(Event{Decision: SaveFailed, Why: whyDisplaced})
	}
}

func (b *behind) done(late *lateSave) {
	if late.leave(); late.tried != nil {
		close(late.tried)
	}
	b.saver.saving.Add(-1)
	b.saver.admission.leave()
}
