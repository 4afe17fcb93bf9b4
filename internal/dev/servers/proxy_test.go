package servers_test

import (
	"bufio"
	"errors"
	"io"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
)

// counter is a bare connection to Redis, so that no driver retries for it.
type counter struct {
	net.Conn
	replies *bufio.Reader
}

func dial(t *testing.T, p *servers.Proxy) counter {
	t.Helper()
	conn, err := net.Dial("tcp", p.Addr)
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	must(t, conn.SetDeadline(time.Now().Add(time.Minute)))
	return counter{conn, bufio.NewReader(conn)}
}

func (c counter) send(t *testing.T, command string) {
	t.Helper()
	_, err := io.WriteString(c, command+"\r\n")
	must(t, err)
}

func (c counter) expect(t *testing.T, want string) {
	t.Helper()
	if got, err := c.replies.ReadString('\n'); strings.TrimSpace(got) != want {
		t.Fatalf("the reply is %q, %v; want %q", got, err, want)
	}
}

func (c counter) expectClosed(t *testing.T) {
	t.Helper()
	if got, err := c.replies.ReadString('\n'); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("got %q, %v; want a closed connection", got, err)
	}
}

func (c counter) incr(t *testing.T, want string) {
	t.Helper()
	c.send(t, "INCR n")
	c.expect(t, ":"+want)
}

func TestProxy(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]func(*testing.T, *servers.Proxy, counter){
		"counts writes": func(t *testing.T, p *servers.Proxy, c counter) {
			c.incr(t, "1")
			c.incr(t, "2")
			if got := p.Writes(); got != 2 {
				t.Errorf("Writes = %d, want 2", got)
			}
		},
		"cuts and heals": func(t *testing.T, p *servers.Proxy, c counter) {
			c.incr(t, "1")
			p.Cut()
			c.expectClosed(t)
			// A child that another test is forking may hold the listener for a moment.
			for deadline := time.Now().Add(time.Minute); ; {
				conn, err := net.Dial("tcp", p.Addr)
				if errors.Is(err, syscall.ECONNREFUSED) {
					break
				}
				if err == nil {
					_ = conn.Close()
				}
				if time.Now().After(deadline) {
					t.Fatalf("dialling a cut proxy gave %v", err)
				}
			}
			must(t, p.Heal())
			dial(t, p).incr(t, "2")
		},
		"hangs and then delivers": func(t *testing.T, p *servers.Proxy, c counter) {
			p.Hang()
			c.send(t, "INCR n")
			must(t, c.SetDeadline(time.Now().Add(50*time.Millisecond)))
			if _, err := c.Read([]byte{0}); !errors.Is(err, os.ErrDeadlineExceeded) {
				t.Fatalf("reading from a hung proxy gave %v", err)
			}
			must(t, c.SetDeadline(time.Now().Add(time.Minute)))
			must(t, p.Heal())
			c.expect(t, ":1")
		},
		"delays replies": func(t *testing.T, p *servers.Proxy, c counter) {
			const delay = 30 * time.Millisecond
			p.DelayReplies(delay)
			start := time.Now()
			c.incr(t, "1")
			if took := time.Since(start); took < delay {
				t.Errorf("the reply came after only %v", took)
			}
		},
		"drops a request": func(t *testing.T, p *servers.Proxy, c counter) {
			fault := p.DropNextRequest("INCR")
			c.send(t, "PING")
			c.expect(t, "+PONG")
			c.send(t, "INCR n")
			c.expectClosed(t)
			<-fault.Fired()
			dial(t, p).incr(t, "1")
		},
		"loses a reply": func(t *testing.T, p *servers.Proxy, c counter) {
			fault := p.LoseNextReply("")
			c.send(t, "INCR n")
			c.expectClosed(t)
			<-fault.Fired()
			dial(t, p).incr(t, "2")
		},
		"delivers a request after its client has left": func(t *testing.T, p *servers.Proxy, c counter) {
			held := p.HoldNextRequest("")
			if held.Deliver() == nil {
				t.Error("Deliver succeeded with nothing to deliver")
			}
			c.send(t, "INCR n")
			<-held.Fired()
			must(t, c.Close())
			other := dial(t, p)
			other.incr(t, "1")
			must(t, held.Deliver())
			other.incr(t, "3")
		},
	} {
		t.Run(name, func(t *testing.T) {
			p := servertest.Proxy(t, servertest.Redis(t).Addr)
			test(t, p, dial(t, p))
		})
	}
}
