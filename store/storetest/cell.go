package storetest

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/idempotency/idempotency/store"
)

const (
	// These outlast any run of the suite, however slow the machine.
	longLease = 30 * time.Minute
	longTTL   = time.Hour

	callTimeout = time.Minute
	// slack allows for rounding, and for the store's clock not being ours.
	slack = 50 * time.Millisecond
	// doneSlack lets a cache in front of a store err towards an earlier expiry.
	doneSlack = time.Minute
)

// none is the version that matches no record.
var none store.Version

// tester is what [testing.T] and rapid's T have in common.
type tester interface {
	Helper()
	Fatalf(format string, args ...any)
}

// cell is one ID of a store beside the model of what it must hold. Its methods
// act on both, and end the test if they differ.
type cell struct {
	t     tester
	store store.Store
	id    store.ID

	want    store.Record // as it was written
	written span
	history []string
}

// span is when a call was under way. The store acted at some moment within it.
type span struct{ start, end time.Time }

func newCell(t tester, s store.Store) *cell {
	return &cell{t: t, store: s, id: random()}
}

// accepts reports whether the contract lets a Put with this old version write.
func (c *cell) accepts(old store.Version) bool {
	return c.want.State == store.Absent || c.want.State != store.Done && old != none && old == c.want.Version
}

// put checks a Put's result, and what a Get finds afterwards.
func (c *cell) put(old store.Version, next store.Record) {
	c.t.Helper()
	got, when, err := c.send(old, next)
	if err == nil {
		if got.State == store.Done && got.TTL == 0 || got.Is(next) && got.TTL == next.TTL && got.Lease == next.Lease {
			// The contract lets these leave out the time that has passed.
			got.TTL, got.Lease, when = c.want.TTL, c.want.Lease, c.written
		}
		err = c.compare(got, when)
	}
	if err == nil && got.VouchedSince.After(time.Now()) {
		err = fmt.Errorf("VouchedSince is %v in the future, which would make every retry unknown", time.Until(got.VouchedSince))
	}
	c.check("Put", err)
	c.get()
}

// send does a Put on the store and on the model, and checks nothing.
func (c *cell) send(old store.Version, next store.Record) (store.Record, span, error) {
	c.history = append(c.history, fmt.Sprintf("Put(old %s, %s)", showVersion(old), show(next)))
	start := time.Now()
	got, err := put(c.store, c.id, old, next)
	when := span{start, time.Now()}
	if c.accepts(old) {
		c.want, c.written = next, when
		c.want.Data = bytes.Clone(next.Data)
	}
	return got, when, err
}

func (c *cell) get() store.Record {
	c.t.Helper()
	got, when := c.read()
	c.check("Get", c.compare(got, when))
	return got
}

func (c *cell) read() (store.Record, span) {
	c.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	start := time.Now()
	got, err := c.store.Get(ctx, c.id)
	c.check("Get", err)
	return got, span{start, time.Now()}
}

// putBrief writes a record that the model accepts and that may expire before
// the Put returns. The caller goes on with awaitExpiry.
func (c *cell) putBrief(old store.Version, next store.Record) {
	c.t.Helper()
	got, when, err := c.send(old, next)
	if errors.Is(err, store.ErrNotWritten) || !c.mayHaveExpired(when) {
		c.check("Put", err)
		c.check("Put", c.compareContent(got))
	}
}

// awaitExpiry watches the record until it is gone, neither early nor late.
func (c *cell) awaitExpiry() {
	c.t.Helper()
	for {
		got, when := c.read()
		if got.State == store.Absent && c.mayHaveExpired(when) {
			c.want = store.Record{}
			c.history = append(c.history, "expired")
			c.check("Get", c.compare(got, when))
			return
		}
		c.check("Get", c.compare(got, when))
		if when.start.Sub(c.written.end) > c.want.TTL+slack {
			c.check("Get", fmt.Errorf("got %s after its expiry", show(got)))
		}
		time.Sleep(max(c.want.TTL/10, time.Millisecond))
	}
}

func (c *cell) mayHaveExpired(when span) bool {
	return when.end.Sub(c.written.start) >= c.want.TTL-slack
}

// compare says how got, read during when, differs from the model.
func (c *cell) compare(got store.Record, when span) error {
	if err := c.compareContent(got); err != nil {
		return err
	}
	least, most := when.start.Sub(c.written.end)-slack, when.end.Sub(c.written.start)+slack
	if got.State == store.Done {
		most += doneSlack
	}
	counted := func(from, to time.Duration) bool { return least <= from-to && from-to <= most }
	ttlOK, leaseOK := counted(c.want.TTL, got.TTL), got.Lease == 0
	switch got.State {
	case store.Absent:
		ttlOK = got.TTL == 0
	case store.Held:
		leaseOK = counted(c.want.Lease, got.Lease) && got.Lease <= got.TTL
	}
	if !ttlOK || !leaseOK {
		return fmt.Errorf("got %s, %v to %v after writing %s", show(got), max(least, 0), most, show(c.want))
	}
	return nil
}

func (c *cell) compareContent(got store.Record) error {
	if !same(got, c.want) {
		return fmt.Errorf("got %s, want %s", show(got), show(c.want))
	}
	return nil
}

func (c *cell) check(call string, err error) {
	c.t.Helper()
	if err == nil {
		return
	}
	var history string
	for _, line := range c.history {
		history += "\n\t" + line
	}
	c.t.Fatalf("%s: %v\nthe history of ID %x:%s", call, err, c.id, history)
}

// put is a Put that is repeated while the record is busy.
func put(s store.Store, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	for {
		got, err := s.Put(ctx, id, old, next)
		if !errors.Is(err, store.ErrBusy) || ctx.Err() != nil {
			return got, err
		}
		time.Sleep(time.Millisecond)
	}
}

func same(a, b store.Record) bool { return a.Is(b) && bytes.Equal(a.Data, b.Data) }

func random() (b [16]byte) {
	_, _ = rand.Read(b[:]) // It never fails.
	return b
}

func newVersion() store.Version { return store.Version{Owner: random(), Rev: 1} }

func after(v store.Version) store.Version { return store.Version{Owner: v.Owner, Rev: v.Rev + 1} }

// record returns a long-lived record, with v as its version if it has one.
func record(state store.State, v store.Version, data string) store.Record {
	r := store.Record{State: state, Version: v, TTL: longTTL, Data: []byte(data)}
	switch state {
	case store.Held:
		r.Lease = longLease
	case store.Done:
		r.Version = none
	}
	return r
}

var writable = []store.State{store.Held, store.Released, store.Done}

func name(s store.State) string {
	if s > store.Done {
		return fmt.Sprintf("State(%d)", s)
	}
	return [...]string{"Absent", "Held", "Released", "Done"}[s]
}

func showVersion(v store.Version) string { return fmt.Sprintf("%x/%d", v.Owner, v.Rev) }

func show(r store.Record) string {
	return fmt.Sprintf("{%s %s, lease %v, TTL %v, %d bytes %.24q}",
		name(r.State), showVersion(r.Version), r.Lease, r.TTL, len(r.Data), r.Data)
}
