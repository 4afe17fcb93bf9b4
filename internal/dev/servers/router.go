package servers

import (
	"bufio"
	"bytes"
	"context"
	"hash/crc32"
	"io"
	"net"
	"strconv"
	"sync"
)

// Router is one address in front of several Redis servers. Like Envoy's Redis
// proxy, it speaks RESP2 and sends a script to the shard of its first key,
// whatever its other keys are. A command with no key goes to the first shard.
type Router struct {
	// Addr is where clients connect.
	Addr string

	shards  []string
	stop    context.CancelFunc
	workers sync.WaitGroup
}

// StartRouter starts a router to the servers at the addresses.
func StartRouter(shards ...string) (*Router, error) {
	listener, err := net.Listen("tcp", net.JoinHostPort(host, "0"))
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	r := &Router{Addr: listener.Addr().String(), shards: shards, stop: stop}
	r.workers.Go(func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			r.workers.Go(func() { r.serve(ctx, client) })
		}
	})
	return r, nil
}

// Close ends every connection.
func (r *Router) Close() {
	r.stop()
	r.workers.Wait()
}

// serve hangs up at any failure.
func (r *Router) serve(ctx context.Context, client net.Conn) {
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	context.AfterFunc(ctx, func() { _ = client.Close() })
	conns, replies := make([]net.Conn, len(r.shards)), make([]*bufio.Reader, len(r.shards))
	for i, addr := range r.shards {
		conn, err := net.Dial("tcp", addr)
		if err != nil {
			return
		}
		context.AfterFunc(ctx, func() { _ = conn.Close() })
		conns[i], replies[i] = conn, bufio.NewReader(conn)
	}
	for requests := bufio.NewReader(client); ; {
		request, args, err := readValue(requests)
		if err != nil || len(args) == 0 {
			return
		}
		reply := []byte("-ERR unknown command\r\n")
		if !bytes.EqualFold(args[0], []byte("hello")) {
			shard := r.shardOf(args)
			if _, err = conns[shard].Write(request); err == nil {
				reply, _, err = readValue(replies[shard])
			}
		}
		if err != nil {
			return
		}
		if _, err := client.Write(reply); err != nil {
			return
		}
	}
}

func (r *Router) shardOf(args [][]byte) int {
	position := 1
	switch string(bytes.ToLower(args[0])) {
	case "eval", "evalsha":
		position = 3
	case "info", "config", "client", "scan":
		return 0
	}
	if position >= len(args) {
		return 0
	}
	return int(crc32.ChecksumIEEE(args[position])) % len(r.shards)
}

// readValue returns one RESP2 value as it was sent, and the bulk strings in it.
func readValue(from *bufio.Reader) (raw []byte, bulks [][]byte, err error) {
	for left := 1; left > 0; left-- {
		line, err := from.ReadBytes('\n')
		if err != nil {
			return nil, nil, err
		}
		raw = append(raw, line...)
		switch n, _ := strconv.Atoi(string(bytes.TrimSpace(line[1:]))); {
		case line[0] == '*':
			left += max(n, 0)
		case line[0] == '$' && n >= 0:
			bulk := make([]byte, n+len("\r\n"))
			if _, err := io.ReadFull(from, bulk); err != nil {
				return nil, nil, err
			}
			raw, bulks = append(raw, bulk...), append(bulks, bulk[:n])
		}
	}
	return raw, bulks, nil
}
