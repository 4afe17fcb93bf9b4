package servers

import (
	"bytes"
	"errors"
	"slices"
	"sync"
)

type faultKind int

const (
	dropRequest faultKind = iota
	loseReply
	holdRequest
)

// Fault is a trap for one request: the next one, on any connection, that
// contains a given text. The empty text matches any request, including the
// handshake of a new connection.
type Fault struct {
	kind  faultKind
	match []byte
	fired chan struct{}

	// These are for a held request.
	link     *link
	release  func()
	released chan struct{}
	answered chan struct{}
}

// HeldRequest is the trap that [Proxy.HoldNextRequest] sets.
type HeldRequest struct{ *Fault }

// DropNextRequest closes a connection in place of forwarding its request, so
// that the server never sees it.
func (p *Proxy) DropNextRequest(containing string) *Fault {
	return p.arm(dropRequest, containing)
}

// LoseNextReply forwards a request, and closes its connection in place of
// forwarding the reply.
func (p *Proxy) LoseNextReply(containing string) *Fault {
	return p.arm(loseReply, containing)
}

// HoldNextRequest keeps a request, and what follows on its connection, from the
// server until [HeldRequest.Deliver]. Other connections are not affected.
func (p *Proxy) HoldNextRequest(containing string) HeldRequest {
	return HeldRequest{p.arm(holdRequest, containing)}
}

// Fired is closed once the request has been dropped or caught, or its reply lost.
func (f *Fault) Fired() <-chan struct{} { return f.fired }

// Deliver lets the request arrive, even if its client has left, and returns
// once the server answers. It fails if no request has been caught, or if the
// connection ends with no answer.
func (h HeldRequest) Deliver() error {
	select {
	case <-h.fired:
	default:
		return errors.New("no request has been caught")
	}
	h.release()
	select {
	case <-h.answered:
	case <-h.link.closed:
	}
	select {
	case <-h.answered:
		return nil
	default:
		return errors.New("the connection ended before the held request was answered")
	}
}

func (p *Proxy) arm(kind faultKind, containing string) *Fault {
	f := &Fault{
		kind: kind, match: []byte(containing),
		fired: make(chan struct{}), released: make(chan struct{}), answered: make(chan struct{}),
	}
	f.release = sync.OnceFunc(func() { close(f.released) })
	p.mu.Lock()
	defer p.mu.Unlock()
	p.faults = append(p.faults, f)
	return f
}

// spring removes and returns the oldest trap for the request, if there is one.
func (p *Proxy) spring(request []byte) *Fault {
	p.mu.Lock()
	defer p.mu.Unlock()
	for i, f := range p.faults {
		if bytes.Contains(request, f.match) {
			p.faults = slices.Delete(p.faults, i, i+1)
			return f
		}
	}
	return nil
}
