package main

import (
	"context"
	"net"
	"regexp"
	"sync/atomic"
)

var receiptID = regexp.MustCompile(receiptPrefix + `[a-z2-7]+`)

// network makes the story's connections, and can break one. It is not part of
// the set-up.
type network struct {
	trap atomic.Pointer[chan string]
}

// loseNextReceipt breaks the next connection on which a receipt arrives, before
// the client has read it. The receipt's id goes to the channel instead.
func (n *network) loseNextReceipt() <-chan string {
	lost := make(chan string, 1)
	n.trap.Store(&lost)
	return lost
}

func (n *network) dial(ctx context.Context, addr string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
	if err != nil {
		return nil, err
	}
	return lossyConn{conn, n}, nil
}

type lossyConn struct {
	net.Conn
	network *network
}

func (c lossyConn) Read(b []byte) (int, error) {
	n, err := c.Conn.Read(b)
	if id := receiptID.Find(b[:n]); id != nil {
		if lost := c.network.trap.Swap(nil); lost != nil {
			*lost <- string(id)
			_ = c.Close()
			return 0, net.ErrClosed
		}
	}
	return n, err
}
