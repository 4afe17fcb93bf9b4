package servers

import (
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// Proxy forwards TCP connections to one server, and breaks them on demand. It
// knows no protocol: to it, a request is whatever one read from a client
// returns. Its methods are safe for concurrent use.
type Proxy struct {
	// Addr is where clients connect.
	Addr string

	target  string
	port    port
	writes  atomic.Int64
	delay   atomic.Int64
	workers sync.WaitGroup

	mu       sync.Mutex
	listener net.Listener // nil while cut
	closed   bool
	links    map[*link]struct{}
	healed   chan struct{} // nil unless hung
	faults   []*Fault
}

// StartProxy starts a proxy to the host and port in target.
func StartProxy(target string) (*Proxy, error) {
	port, err := reservePort()
	if err != nil {
		return nil, err
	}
	p := &Proxy{Addr: port.addr(), target: target, port: port, links: map[*link]struct{}{}}
	if err := p.Heal(); err != nil {
		port.release()
		return nil, err
	}
	return p, nil
}

// Writes returns how many requests clients have sent, handshakes included. For
// a client that sends less than 64 KiB at a time, that is its round trips.
func (p *Proxy) Writes() int { return int(p.writes.Load()) }

// DelayReplies makes each later reply arrive d late, as exactly as a [Sleeper]
// allows, which adds d to a round trip. Delays overlap, as they do on a long
// wire. Zero ends the delay.
func (p *Proxy) DelayReplies(d time.Duration) { p.delay.Store(int64(d)) }

// DropConnections closes every connection now, with whatever is on its way.
// Clients may connect again.
func (p *Proxy) DropConnections() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for l := range p.links {
		l.close()
	}
}

// Cut closes every connection and refuses new ones until [Proxy.Heal].
func (p *Proxy) Cut() {
	p.mu.Lock()
	if p.listener != nil {
		_ = p.listener.Close()
		p.listener = nil
	}
	p.mu.Unlock()
	p.DropConnections()
}

// Hang accepts connections and bytes but passes nothing on, either way, until
// [Proxy.Heal]. As with TCP, what was sent meanwhile then arrives, even if its
// sender has left; call [Proxy.DropConnections] first to lose it.
func (p *Proxy) Hang() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.healed == nil {
		p.healed = make(chan struct{})
	}
}

// Heal ends a [Proxy.Cut] or a [Proxy.Hang]. It leaves any delay or [Fault].
func (p *Proxy) Heal() error {
	// A child between fork and exec holds a copy of the closed listener.
	return poll("the proxy's port", func() error {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.healed != nil {
			close(p.healed)
			p.healed = nil
		}
		if p.listener != nil || p.closed {
			return nil
		}
		listener, err := net.Listen("tcp", p.Addr)
		if err != nil {
			return err
		}
		p.listener = listener
		p.workers.Go(func() { p.accept(listener) })
		return nil
	})
}

// Close cuts the proxy for good and waits for its goroutines. It may be called again.
func (p *Proxy) Close() {
	p.mu.Lock()
	p.closed = true
	p.mu.Unlock()
	p.Cut()
	p.workers.Wait()
	p.port.release()
}

func (p *Proxy) accept(listener net.Listener) {
	for {
		client, err := listener.Accept()
		if err != nil {
			return
		}
		p.workers.Go(func() { p.serve(listener, client) })
	}
}

func (p *Proxy) serve(listener net.Listener, client net.Conn) {
	server, err := net.DialTimeout("tcp", p.target, patience)
	if err != nil {
		_ = client.Close()
		return
	}
	sleeper, err := NewSleeper()
	if err != nil {
		_, _ = client.Close(), server.Close()
		return
	}
	l := &link{proxy: p, client: client, server: server, sleeper: sleeper, closed: make(chan struct{})}
	p.mu.Lock()
	if p.listener != listener { // It was cut during the dial.
		l.close()
	}
	p.links[l] = struct{}{}
	p.mu.Unlock()

	l.run()

	p.mu.Lock()
	delete(p.links, l)
	p.mu.Unlock()
}

// hung returns nil, or a channel that is closed when the hang ends.
func (p *Proxy) hung() <-chan struct{} {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.healed
}
