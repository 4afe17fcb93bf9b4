package servers

import (
	"context"
	"fmt"
	"strings"
	"syscall"

	"github.com/redis/go-redis/v9"
)

// Environment variables that hold the paths of other Redis binaries, for
// [StartRedisBinary].
const (
	EnvRedis8 = "IDEMPOTENCY_TEST_REDIS8"
	EnvValkey = "IDEMPOTENCY_TEST_VALKEY"
)

const redisServer = "redis-server"

// Redis is one redis-server process.
type Redis struct {
	// Addr is the server's host and port.
	Addr string
	// URL is Addr as a redis:// URL.
	URL string

	daemon
	admin *redis.Client
}

// StartRedis starts the redis-server on PATH and returns once it serves. The
// arguments are its command line, such as "--maxmemory", "8mb". It persists
// nothing unless they say so.
func StartRedis(args ...string) (*Redis, error) {
	return StartRedisBinary(redisServer, args...)
}

// StartRedisBinary is like [StartRedis], with another binary's name or path.
func StartRedisBinary(binary string, args ...string) (*Redis, error) {
	return startRedis(binary, "Ready to accept connections", 1, func(r *Redis) error {
		r.args = append(r.baseArgs(), args...)
		return nil
	})
}

func startRedis(binary, ready string, ports int, configure func(*Redis) error) (*Redis, error) {
	path, err := LookPath(binary)
	if err != nil {
		return nil, err
	}
	r := &Redis{daemon: daemon{binary: path, ready: ready, fatal: syscall.SIGKILL}}
	if err := r.launch(ports, func() error { return configure(r) }); err != nil {
		return nil, err
	}
	r.Addr = r.ports[0].addr()
	r.URL = "redis://" + r.Addr
	r.admin = redis.NewClient(&redis.Options{Addr: r.Addr, Protocol: 2, ReadTimeout: patience})
	return r, nil
}

func (r *Redis) baseArgs() []string {
	return []string{
		"--bind", host, "--port", r.ports[0].String(), "--dir", r.dir,
		"--save", "", "--appendonly", "no", "--repl-diskless-sync-delay", "0",
	}
}

// Pause freezes the server. It still accepts connections, and answers nothing.
func (r *Redis) Pause() { r.process().Pause() }

// Resume undoes [Redis.Pause]. The server then runs what it was sent meanwhile.
func (r *Redis) Resume() { r.process().Resume() }

// Close kills the server and removes its files. It may be called again.
func (r *Redis) Close() {
	_ = r.admin.Close()
	r.daemon.Close()
}

// Do runs one command, such as "SCRIPT", "FLUSH", as the default user on a
// connection that nothing else uses.
func (r *Redis) Do(args ...any) *redis.Cmd {
	return r.admin.Do(context.Background(), args...)
}

// Info returns one field of the server's INFO, such as "used_memory".
func (r *Redis) Info(field string) (string, error) {
	info, err := r.Do("INFO", "all").Text()
	if err != nil {
		return "", err
	}
	for line := range strings.Lines(info) {
		if value, ok := strings.CutPrefix(line, field+":"); ok {
			return strings.TrimSpace(value), nil
		}
	}
	return "", fmt.Errorf("INFO of %s has no %s", r.Addr, field)
}

// AwaitReplicas returns once n replicas receive this master's writes.
func (r *Redis) AwaitReplicas(n int) error {
	// A write from before the replicas attached is in their snapshot, and
	// counts as acknowledged before any stream flows. The second is not.
	if err := r.awaitAcks(n); err != nil {
		return err
	}
	return r.awaitAcks(n)
}

func (r *Redis) awaitAcks(n int) error {
	ctx := context.Background()
	return poll("replicas of "+r.Addr, func() error {
		// WAIT needs a write on its own connection to wait for. This one is
		// replicated, yet touches no key and so belongs to no Cluster slot.
		var acks *redis.Cmd
		_, err := r.admin.Pipelined(ctx, func(p redis.Pipeliner) error {
			p.Do(ctx, "FUNCTION", "FLUSH")
			acks = p.Do(ctx, "WAIT", n, 100)
			return nil
		})
		if err != nil {
			return err
		}
		if got, _ := acks.Int(); got < n {
			return fmt.Errorf("%d of %d acknowledge", got, n)
		}
		return nil
	})
}

func closeAll(nodes []*Redis) {
	for _, node := range nodes {
		node.Close()
	}
}

func addrs(nodes []*Redis) []string {
	out := make([]string, len(nodes))
	for i, node := range nodes {
		out[i] = node.Addr
	}
	return out
}

func running(nodes []*Redis) []*Redis {
	var out []*Redis
	for _, node := range nodes {
		if node.Running() {
			out = append(out, node)
		}
	}
	return out
}

func nodeAt(nodes []*Redis, addr string) (*Redis, error) {
	for _, node := range running(nodes) {
		if node.Addr == addr {
			return node, nil
		}
	}
	return nil, fmt.Errorf("no node is running at %s", addr)
}
