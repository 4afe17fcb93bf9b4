package redisstore

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/wait"
	"github.com/idempotency/idempotency/store"
)

const (
	// probeTimeout bounds start-up against a server that accepts and never answers.
	// It is also the lifetime of the probe's keys, should they not be deleted.
	probeTimeout = 10 * time.Second
	// probeKeys is so many keys that they cannot all be on one shard by chance.
	probeKeys = 64
)

var (
	errVanished = errors.New("an answer that was saved is not there to read; the address must lead to one master for each key")
	errReplica  = errors.New("the server is a replica; give the master's address, or use redis.NewFailoverClient")
	errCluster  = errors.New("the server is one node of a Cluster; use redis.NewClusterClient")
)

func checkClient(rdb redis.UniversalClient) error {
	switch c := rdb.(type) {
	case *redis.Client:
		if c != nil {
			return nil
		}
	case *redis.ClusterClient:
		if c != nil {
			return nil
		}
	case nil:
	default:
		return fmt.Errorf("%T may send one key to two servers, which would grant a claim twice; "+
			"pass a *redis.Client (standalone or Sentinel) or a *redis.ClusterClient", rdb)
	}
	return errors.New("the client is nil")
}

// probe finds out at start-up what would make calls fail later.
type probe struct {
	records *records // under a prefix of its own
	cfg     config
	ids     [probeKeys]store.ID
	standIn bool
}

func runProbe(parent context.Context, l *pipeliner, cfg config) error {
	ctx, cancel := context.WithTimeout(parent, probeTimeout)
	defer cancel()
	p := &probe{records: &records{pipeliner: l, prefix: cfg.prefix + "probe:"}, cfg: cfg}
	for i := range p.ids {
		_, _ = rand.Read(p.ids[i][:]) // never fails
	}
	masters, err := wait.For(ctx, func() (map[string]redis.UniversalClient, error) {
		if err := askSentinels(ctx, l); err != nil {
			return nil, err
		}
		return l.masters(ctx)
	})
	if err != nil {
		return fmt.Errorf("reach Redis: %w", cmp.Or(wait.Err(parent), err))
	}
	failsOver := l.failsOver()
	var steps []func(context.Context) error
	for _, master := range masters {
		steps = append(steps, func(ctx context.Context) error { return p.checkMaster(ctx, master) })
	}
	for _, step := range append(steps, p.tryCommands, p.tryInfo, p.tryCall, p.trySharing) {
		err := step(ctx)
		switch {
		case err == nil:
		case wait.Err(parent) != nil:
			return fmt.Errorf("reach Redis: %w", wait.Err(parent))
		case failsOver && isOutage(err):
			return nil // The heartbeat checks the settings of the master that comes next.
		case !failsOver && hasPrefix(err, "MOVED"):
			return errCluster
		case !failsOver && hasPrefix(err, "READONLY"):
			return errReplica
		case !refusesWrites(err) && !isRecovering(err):
			return err
		}
	}
	p.cleanUp(ctx)
	return nil
}

// askSentinels fails if the client has sentinels and none names a master. The
// master itself may be down.
func askSentinels(ctx context.Context, l *pipeliner) error {
	if l.sentinel == nil {
		return nil
	}
	conn, err := l.sentinel.Options().Dialer(ctx, "tcp", "")
	if err == nil {
		return conn.Close()
	}
	if _, dialed := err.(*net.OpError); dialed { //nolint:errorlint // The sentinels' errors are wrapped, and the master's is not.
		return nil
	}
	return err
}

// isOutage reports a master that does not answer.
func isOutage(err error) bool {
	_, isUnfit := errors.AsType[unfitError](err)
	return !isUnfit && !isReply(err) && !errors.Is(err, errVanished)
}

func (p *probe) checkMaster(ctx context.Context, master redis.UniversalClient) error {
	found, err := readSettings(ctx, master, p.cfg)
	p.standIn = found.standIn
	switch {
	case err != nil:
		return err
	case found.replica && !p.records.pipeliner.failsOver():
		return errReplica
	case found.replica || p.cfg.replicas == 0:
		return nil
	}
	_, err = wait.For(ctx, func() (any, error) { return master.Do(ctx, "wait", 0, 1).Result() })
	if err != nil {
		return fmt.Errorf("WithReplicas needs the WAIT command: %w", err)
	}
	return nil
}

// tryCommands runs each command of the scripts by itself, since Redis does not
// say which one it has denied to a script.
func (p *probe) tryCommands(ctx context.Context) error {
	key := p.records.key(p.ids[0])
	var ops []*op
	for _, call := range []string{
		"'PEXPIRE', k, 10000", "'SET', k, 'v', 'PX', 10000", "'GET', k", "'GETRANGE', k, 0, 0", "'STRLEN', k", "'TYPE', k",
		"'PTTL', k", "'EXISTS', k", "'DEL', k", "'HSET', k, 'v', 1", "'HGET', k, 'v'",
		"'HMGET', k, 'v'", "'HSTRLEN', k, 'v'", "'HGETALL', k", "'HDEL', k, 'v'", "'TIME'",
	} {
		name, _, _ := strings.Cut(call[1:], "'")
		cmd := redis.NewCmd(ctx, "eval", "local k = KEYS[1]; redis.call("+call+"); return 1", 1, key)
		cmd.SetFirstKeyPos(3)
		ops = append(ops, &op{key: name, cmd: cmd})
	}
	if err := p.records.pipeliner.together(ctx, ops); err != nil {
		return fmt.Errorf("reach Redis: %w", err)
	}
	for _, o := range ops {
		switch err := o.cmd.Err(); {
		case err == nil, refusesWrites(err):
		case isReply(err) && strings.Contains(strings.ToLower(err.Error()), "'eval'"):
			return fmt.Errorf("the store needs scripts (EVAL and EVALSHA, in the ACL category @scripting): %w", err)
		default:
			return fmt.Errorf("run %s on keys that start with %q: %w", o.key, p.cfg.prefix, err)
		}
	}
	return nil
}

// tryInfo fails if a script cannot tell which process and which data it runs on.
func (p *probe) tryInfo(ctx context.Context) error {
	if p.standIn || p.cfg.allowEviction {
		return nil
	}
	cmd := redis.NewStringCmd(ctx, "eval", "return redis.call('INFO', 'server', 'replication')", 1, p.records.key(p.ids[0]))
	cmd.SetFirstKeyPos(3)
	if err := p.records.pipeliner.alone(ctx, cmd); err != nil {
		return fmt.Errorf("reach Redis: %w", err)
	}
	switch text, err := cmd.Result(); {
	case err != nil && (!isReply(err) || isRecovering(err) || didNothing(err)):
		return fmt.Errorf("run INFO in a script: %w", err)
	case !strings.Contains(text, "run_id:") || !strings.Contains(text, "master_replid:"):
		return unfit("a script cannot read run_id and master_replid from INFO on this server, so the store could miss " +
			"a failover that loses records; use the server as the cache of package tiered, or accept that with WithEvictionRisk")
	}
	return nil
}

// tryCall takes one key through a call's life.
func (p *probe) tryCall(ctx context.Context) error {
	key := p.records.key(p.ids[0])
	claim := store.Record{State: store.Held, Version: store.Version{Owner: store.Token(p.ids[0])}, TTL: probeTimeout}
	answer := store.Record{State: store.Done, TTL: probeTimeout, Data: []byte("probe")}
	// A full server refuses the claim, and yet takes the answer.
	if err := p.records.put(ctx, &write{key: key, next: claim, value: encode(claim)}); err != nil && !hasPrefix(err, "OOM") {
		return fmt.Errorf("claim a key: %w", err)
	}
	if err := p.records.put(ctx, &write{key: key, old: claim.Version, next: answer, value: encode(answer)}); err != nil {
		return fmt.Errorf("save an answer: %w", err)
	}
	switch found, err := p.records.read(ctx, key); {
	case err != nil:
		return fmt.Errorf("read an answer: %w", err)
	case !found.Is(answer):
		return errVanished
	}
	return nil
}

// trySharing finds out whether saves may share a script. Behind one address there
// can be many shards. Some services then refuse a script with several keys, and
// some proxies run it on the first key's shard, where the others are never read.
func (p *probe) trySharing(ctx context.Context) error {
	l := p.records.pipeliner
	if l.failsOver() {
		return nil // The kind of client says which it is.
	}
	var saves, reads []*op
	for _, id := range p.ids[1:] {
		key := p.records.key(id)
		saves = append(saves, new(swapOp(key, appendHead(nil, store.Version{}), identity, probeTimeout)))
		reads = append(reads, &op{cmd: readCommand(ctx, key, "none")})
	}
	l.oneShard.Store(true)
	err := errors.Join(l.together(ctx, saves), l.together(ctx, reads))
	shared := err == nil
	for i := 0; i < len(reads) && err == nil; i++ {
		var found store.Record
		found, _, err = parseRead(reads[i].cmd.(*redis.SliceCmd))
		shared = shared && found.State == store.Done
	}
	if !shared {
		l.oneShard.Store(false)
	}
	if err != nil {
		return fmt.Errorf("read an answer: %w", err)
	}
	return nil
}

func (p *probe) cleanUp(ctx context.Context) {
	ids := p.ids[:]
	if p.records.pipeliner.failsOver() {
		ids = ids[:1]
	}
	var ops []*op
	for _, id := range ids {
		ops = append(ops, &op{cmd: redis.NewIntCmd(ctx, "del", p.records.key(id))})
	}
	_ = p.records.pipeliner.together(ctx, ops) // They expire in any case.
}
