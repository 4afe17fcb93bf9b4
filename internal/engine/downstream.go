package engine

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/idempotency/idempotency/internal/envelope"
	"github.com/idempotency/idempotency/store"
)

// Why a handler may not make a downstream call.
var (
	ErrNotSure = errors.New("this call may have been made already")
	ErrStopped = errors.New("this run of the handler may not go on")
)

// Outgoing is a call that a handler is about to make to another service.
type Outgoing struct {
	Method string
	// Request is a hash of the request and of where it goes, or zero if there
	// can be none.
	Request [16]byte
	// Metadata is a hash of what travels with it. That may change from one
	// attempt to the next, but tells equal requests of one attempt apart.
	Metadata [16]byte
}

// Ticket is what the key of a downstream call is made from.
type Ticket struct {
	Seed      [16]byte
	FirstSent time.Time
	// Again says that the key may have been sent before.
	Again bool

	call    Outgoing
	earlier bool // it is an earlier attempt's, and this one has not used it
}

// downstream gives a handler's calls to other services their keys.
//
// Where the key can be taken over, each call is entered in a journal before it is
// sent. A rerun's call gets the ticket of an equal one in the journal, in
// whatever order they come. One that is not there is new only if all the
// journal's calls to its method have been made again: otherwise it may be one of
// those with, say, a later timestamp, and it is refused.
type downstream struct {
	mu      sync.Mutex // held during store calls, which keeps the journal free of gaps
	journal journal
	loaded  bool
	refused bool              // a call has got ErrNotSure
	open    map[*Ticket]Doubt // calls that have had no final answer

	reusable  map[Outgoing][]*Ticket // by call without metadata: earlier attempts', and those that got no final answer
	unused    map[string]int         // earlier attempts' tickets, by method
	metadata  map[Outgoing][16]byte  // of this attempt's first such call
	repeated  map[Outgoing]bool      // earlier attempts made such a call
	ambiguous map[Outgoing]bool      // such calls overlapped or differed in metadata, so their order is not known
	inFlight  map[Outgoing]int
}

// Ticket returns the ticket for a call that the handler makes. The error is an
// [ErrNotSure], after which any failure of the handler leaves its key unknown,
// an [ErrStopped] or the store's. A reconciler gets nil.
func (a *Attempt) Ticket(ctx context.Context, call Outgoing) (*Ticket, error) {
	if a.lease == nil {
		return nil, nil
	}
	if err := a.Work.MayContinue(); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrStopped, err)
	}
	d := a.calls()
	d.mu.Lock()
	defer d.mu.Unlock()
	t, err := d.ticket(ctx, a, call)
	if err == nil {
		d.inFlight[t.call]++
	}
	d.refused = d.refused || errors.Is(err, ErrNotSure)
	return t, err
}

// Returned says how a ticket's call has ended. Unless it got a final answer, the
// handler's next equal call is a retry of it, and gets its key.
func (a *Attempt) Returned(t *Ticket, final bool, doubt Doubt) {
	d := a.calls()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.inFlight[t.call]--
	if final {
		delete(d.open, t)
		return
	}
	// That this try did not run says nothing of an earlier one.
	t.Again = t.Again || doubt != NoDoubt
	if t.Again {
		d.open[t] = max(d.open[t], doubt, Unanswered)
	}
	d.reusable[t.call] = append([]*Ticket{t}, d.reusable[t.call]...)
}

// doubt may be called on nil.
func (d *downstream) doubt() (most Doubt) {
	if d == nil {
		return NoDoubt
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.refused {
		return refusedCall
	}
	for _, doubt := range d.open {
		most = max(most, doubt)
	}
	return most
}

func (a *Attempt) calls() *downstream {
	if d := a.downstream.Load(); d != nil {
		return d
	}
	l := a.lease
	a.downstream.CompareAndSwap(nil, &downstream{
		journal:  journal{store: l.store, keys: a.engine.keys, name: append(l.id[:len(l.id):len(l.id)], l.series.token[:]...)},
		reusable: map[Outgoing][]*Ticket{}, unused: map[string]int{}, metadata: map[Outgoing][16]byte{},
		repeated: map[Outgoing]bool{}, ambiguous: map[Outgoing]bool{}, open: map[*Ticket]Doubt{}, inFlight: map[Outgoing]int{},
	})
	return a.downstream.Load()
}

func (o Outgoing) withoutMetadata() Outgoing { return Outgoing{Method: o.Method, Request: o.Request} }

// ticket needs d.mu.
func (d *downstream) ticket(ctx context.Context, a *Attempt, call Outgoing) (*Ticket, error) {
	l, request := a.lease, call.withoutMetadata()
	// The journal outlasts one rerun at the last moment, and the reruns before it.
	life := 2 * (l.policy.Lease + l.claim.stepsTTL())
	if a.Number > 1 && !d.loaded {
		if !l.claim.series.known() || mayBeForgotten(l.series.since, l.vouchedSince, life) {
			return nil, fmt.Errorf("%w, and there is no record of an earlier attempt's calls", ErrNotSure)
		}
		if err := d.journal.read(ctx, d.load); err != nil {
			return nil, err
		}
		d.loaded = true
	}
	if first, ok := d.metadata[request]; !ok {
		d.metadata[request] = call.Metadata
	} else if first != call.Metadata || d.inFlight[request] > 0 {
		d.ambiguous[request] = true
	}

	for {
		switch reusable := d.reusable[request]; {
		case d.ambiguous[request] && (d.repeated[request] || slices.ContainsFunc(reusable, func(t *Ticket) bool { return t.Again })):
			return nil, fmt.Errorf("%w: an equal request overlapped with it, or differed only in metadata", ErrNotSure)
		case len(reusable) > 0 && !d.ambiguous[request] && call.Request != [16]byte{}:
			t := reusable[0]
			d.reusable[request] = reusable[1:]
			if t.earlier {
				t.earlier = false
				d.unused[call.Method]--
			}
			return t, nil
		case a.lease.isUndoing():
			return nil, fmt.Errorf("%w: the call has failed, and is being undone", ErrStopped)
		case d.unused[call.Method] > 0:
			return nil, fmt.Errorf("%w with a different request, or an earlier attempt's calls overlapped", ErrNotSure)
		}

		t := &Ticket{Seed: d.journal.nextID(), FirstSent: time.UnixMilli(time.Now().UnixMilli()), call: request}
		if l.policy.Recovery == Refuse {
			d.journal.length++ // nothing will read it
			return t, nil
		}
		written, vouchedSince, err := d.journal.append(ctx, t.encode(d.ambiguous[request]), life, nil, d.load)
		switch {
		case err != nil:
			return nil, err
		case a.Number > 1 && mayBeForgotten(l.series.since, vouchedSince, life):
			return nil, fmt.Errorf("%w, and the record of an earlier attempt's calls may have been lost", ErrNotSure)
		case written:
			return t, nil
		}
	}
}

// A journal entry is: method request(16) first-sent(Unix ms) ambiguous(0 or 1).
func (t *Ticket) encode(ambiguous bool) []byte {
	b := append(envelope.AppendText(nil, t.call.Method), t.call.Request[:]...)
	b = binary.AppendUvarint(b, uint64(t.FirstSent.UnixMilli()))
	if ambiguous {
		return append(b, 1)
	}
	return append(b, 0)
}

// load takes in an entry that another attempt wrote.
func (d *downstream) load(id store.ID, entry []byte) error {
	r := envelope.NewReader(entry)
	t := &Ticket{Seed: id, Again: true, earlier: true, call: Outgoing{Method: string(r.Text())}}
	copy(t.call.Request[:], r.Bytes(uint64(len(t.call.Request))))
	t.FirstSent = time.UnixMilli(int64(r.Number()))
	ambiguous := r.Number() != 0
	if err := r.End(); err != nil {
		return fmt.Errorf("%w, and the record of an earlier attempt's calls cannot be read: %w", ErrNotSure, err)
	}
	d.reusable[t.call] = append(d.reusable[t.call], t)
	d.unused[t.call.Method]++
	d.repeated[t.call], d.ambiguous[t.call] = true, d.ambiguous[t.call] || ambiguous
	return nil
}
