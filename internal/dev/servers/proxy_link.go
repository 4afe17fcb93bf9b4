package servers

import (
	"bytes"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

const (
	chunkSize = 64 << 10
	// window is how many chunks may be on their way in one direction.
	window = 1024
)

// link is one proxied connection. In each direction one goroutine reads and
// another writes, so that a delayed chunk does not hold up reading the next.
type link struct {
	proxy          *Proxy
	client, server net.Conn
	sleeper        *Sleeper // for replies, since only they are delayed
	// awaited is the fault whose request the server is about to answer.
	awaited atomic.Pointer[Fault]

	once   sync.Once
	closed chan struct{}
}

type chunk struct {
	data  []byte
	due   time.Time
	fault *Fault
}

func (l *link) run() {
	requests, replies := make(chan chunk, window), make(chan chunk, window)
	var wg sync.WaitGroup
	wg.Go(func() { l.read(l.client, requests, l.request) })
	wg.Go(func() { l.read(l.server, replies, l.reply) })
	wg.Go(func() { l.forwardRequests(requests) })
	l.forwardReplies(replies)
	l.close()
	wg.Wait()
}

func (l *link) close() {
	l.once.Do(func() {
		close(l.closed)
		_ = l.client.Close()
		_ = l.server.Close()
		l.sleeper.Close()
	})
}

func (l *link) read(from net.Conn, out chan<- chunk, label func([]byte) chunk) {
	defer close(out)
	buf := make([]byte, chunkSize)
	for {
		n, err := from.Read(buf)
		if err != nil {
			return
		}
		select {
		case out <- label(bytes.Clone(buf[:n])):
		case <-l.closed:
			return
		}
	}
}

func (l *link) request(data []byte) chunk {
	l.proxy.writes.Add(1)
	return chunk{data: data, fault: l.proxy.spring(data)}
}

func (l *link) reply(data []byte) chunk {
	delay := time.Duration(l.proxy.delay.Load())
	return chunk{data: data, due: time.Now().Add(delay), fault: l.awaited.Swap(nil)}
}

func (l *link) forwardRequests(requests <-chan chunk) {
	for c := range requests {
		if c.fault != nil && !l.intercept(c.fault) || !l.awaitTurn(c) {
			return
		}
		if _, err := l.server.Write(c.data); err != nil {
			return
		}
	}
	// A half close lets the server run and answer what it has been sent.
	if tcp, ok := l.server.(*net.TCPConn); ok && l.awaitTurn(chunk{}) {
		_ = tcp.CloseWrite()
	}
}

// intercept applies a fault to a request, and reports whether to forward it.
func (l *link) intercept(f *Fault) bool {
	switch f.kind {
	case dropRequest:
		close(f.fired)
		l.close()
		return false
	case holdRequest:
		f.link = l
		close(f.fired)
		if !await(l, f.released) {
			return false
		}
	case loseReply:
	}
	l.awaited.Store(f)
	return true
}

func (l *link) forwardReplies(replies <-chan chunk) {
	for c := range replies {
		if c.fault != nil {
			if c.fault.kind == loseReply {
				close(c.fault.fired)
				return
			}
			close(c.fault.answered)
		}
		if !l.awaitTurn(c) {
			return
		}
		if _, err := l.client.Write(c.data); err != nil {
			return
		}
	}
	l.awaitTurn(chunk{}) // A hang hides the server's close too.
}

// awaitTurn waits out the chunk's delay and any hang. It reports whether the
// link is still open.
func (l *link) awaitTurn(c chunk) bool {
	if !l.sleeper.Until(c.due) {
		return false
	}
	healed := l.proxy.hung()
	return healed == nil || await(l, healed)
}

func await[T any](l *link, event <-chan T) bool {
	select {
	case <-event:
		return true
	case <-l.closed:
		return false
	}
}
