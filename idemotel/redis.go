package idemotel

import (
	"context"
	"maps"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/idempotency/idempotency/internal/wait"
)

// infoTimeout is well inside Prometheus's default scrape timeout.
const infoTimeout = time.Second

// info is a reply to INFO, by section and field.
type info = map[string]map[string]string

// redisProbe asks Redis for INFO. The driver may ignore a deadline, so one
// request runs in the background and later collections join it; a hung server
// then holds one of the application's connections, not one for each scrape.
type redisProbe struct {
	rdb redis.UniversalClient

	mu      sync.Mutex
	pending *reading
}

// reading is one round of INFO. The probe's mutex guards nodes and up.
type reading struct {
	done  chan struct{}
	nodes map[string]info // by address in a Cluster, else under ""
	up    bool
}

// read returns the replies that came in time, and whether all did.
func (p *redisProbe) read(ctx context.Context) (nodes map[string]info, up bool) {
	p.mu.Lock()
	if p.pending == nil {
		p.pending = &reading{done: make(chan struct{}), nodes: map[string]info{}}
		go p.ask(p.pending)
	}
	r := p.pending
	p.mu.Unlock()

	select {
	case <-r.done:
	case <-ctx.Done():
	case <-time.After(infoTimeout):
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return maps.Clone(r.nodes), r.up
}

func (p *redisProbe) ask(r *reading) {
	ctx, cancel := context.WithTimeout(context.Background(), infoTimeout)
	defer cancel()
	askNode := func(name string, node redis.UniversalClient) error {
		cmd := redis.NewInfoCmd(ctx, "info")
		// In a Cluster this runs on a goroutine of the driver's, which recovers nothing.
		if err := wait.Recover(func() error { return node.Process(ctx, cmd) }); err != nil {
			return err
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		r.nodes[name] = cmd.Val()
		return nil
	}
	// The wait has no limit, so that a hung request is joined and not repeated.
	_, err := wait.For(context.Background(), func() (struct{}, error) {
		cluster, ok := p.rdb.(*redis.ClusterClient)
		if !ok {
			return struct{}{}, askNode("", p.rdb)
		}
		return struct{}{}, cluster.ForEachMaster(ctx, func(_ context.Context, node *redis.Client) error {
			return askNode(node.Options().Addr, node)
		})
	})

	p.mu.Lock()
	defer p.mu.Unlock()
	r.up, p.pending = err == nil, nil
	close(r.done)
}

func (t *Telemetry) collectRedis(ctx context.Context, o metric.Observer) {
	nodes, allUp := t.redis.read(ctx)
	var up int64
	if allUp {
		up = 1
	}
	o.ObserveInt64(t.redisUp, up)

	for name, reply := range nodes {
		var labels []metric.ObserveOption
		if name != "" {
			labels = append(labels, metric.WithAttributes(attribute.String("node", name)))
		}
		// A field that the server leaves out is not reported as zero.
		observe := func(instrument metric.Int64Observable, section, field string) {
			if n, err := strconv.ParseInt(reply[section][field], 10, 64); err == nil {
				o.ObserveInt64(instrument, n, labels...)
			}
		}
		observe(t.redisMemory, "Memory", "used_memory")
		observe(t.redisLimit, "Memory", "maxmemory")
		observe(t.redisExpired, "Stats", "expired_keys")
		observe(t.redisEvicted, "Stats", "evicted_keys")
		if databases, ok := reply["Keyspace"]; ok {
			o.ObserveInt64(t.redisKeys, countKeys(databases), labels...)
		}
	}
}

// countKeys adds up lines such as "keys=3,expires=3,avg_ttl=0".
func countKeys(databases map[string]string) (total int64) {
	for _, line := range databases {
		first, _, _ := strings.Cut(line, ",")
		if n, err := strconv.ParseInt(strings.TrimPrefix(first, "keys="), 10, 64); err == nil {
			total += n
		}
	}
	return total
}
