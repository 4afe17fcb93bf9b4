package servers

import (
	"fmt"
	"math/rand/v2"
	"net"
	"strconv"
)

const (
	host = "127.0.0.1"

	// These ports lie below the ones that kernels give to outgoing connections,
	// so nothing takes a port by chance while its server is down.
	firstPort = 12000
	portCount = 20000
)

// port is a TCP port that stays reserved while nothing listens on it. The lock
// is the UDP port of the same number: every process that uses this package
// sees it, and it cannot outlive its holder.
type port struct {
	number int
	lock   net.PacketConn
}

func reservePort() (port, error) {
	var err error
	for range 100 {
		p := port{number: firstPort + rand.IntN(portCount)}
		if p.lock, err = net.ListenPacket("udp", p.addr()); err != nil {
			continue
		}
		var probe net.Listener
		if probe, err = net.Listen("tcp", p.addr()); err == nil {
			_ = probe.Close()
			return p, nil
		}
		p.release()
	}
	return port{}, fmt.Errorf("finding a free port: %w", err)
}

func (p port) String() string { return strconv.Itoa(p.number) }

func (p port) addr() string { return net.JoinHostPort(host, p.String()) }

func (p port) release() { _ = p.lock.Close() }
