package redisstore

import (
	"cmp"
	"context"
	_ "embed"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/wait"
)

var (
	//go:embed swap.lua
	swapSource string
	//go:embed read.lua
	readSource string
	//go:embed touch.lua
	touchSource string

	swapHash = redis.NewScript(swapSource).Hash()
	readHash = redis.NewScript(readSource).Hash()
	sources  = map[string]string{swapHash: swapSource, readHash: readSource}
)

// inFlight is the most batches under way to one master. It leaves room in the
// pool that go-redis has for pipelines, whose default is 10 connections.
const inFlight = 8

// pipeliner carries commands to Redis in shared pipelines.
type pipeliner struct {
	shards   *shards[op]
	rdb      redis.UniversalClient
	cluster  *redis.ClusterClient // nil unless rdb is one
	sentinel *redis.Client        // nil unless rdb finds its master through Sentinel
	mapped   atomic.Bool          // the cluster has answered
	prompt   bool                 // rdb heeds deadlines
	resends  bool                 // rdb is set to send a command again after a broken connection
	// oneShard is set while the keys of a script are known to be on one server.
	// One address can stand for many, and not every proxy says so.
	oneShard atomic.Bool
}

// op is a command, or else one swap: a key's share of the swap script.
type op struct {
	key string
	cmd redis.Cmder
	// before, if not nil, is a further command that goes just ahead.
	before redis.Cmder
	hold   func() <-chan struct{} // as in [store.Record]

	head    []byte
	value   payload
	ttl     int64
	asHash  bool
	refused bool
	err     error

	check   *epochCheck
	checked bool // it passed
}

// payload is an argument that counts how often go-redis has written it to a
// connection, which tells a command that never left from one that may have run.
// The error cannot: it is only the last attempt's, and a handshake that times
// out fails just as a command does.
type payload struct {
	bytes []byte
	sends int
}

// MarshalBinary implements [encoding.BinaryMarshaler].
func (p *payload) MarshalBinary() ([]byte, error) {
	p.sends++
	return p.bytes, nil
}

// String keeps stored answers out of the traces and logs of go-redis hooks.
func (p *payload) String() string { return "(record)" }

func newPipeliner(rdb redis.UniversalClient) *pipeliner {
	p := &pipeliner{rdb: rdb}
	switch c := rdb.(type) {
	case *redis.Client:
		// By default go-redis does not let a deadline reach the socket. This
		// view shares the client's connections but has its own options.
		view := c.WithTimeout(max(c.Options().ReadTimeout, 0))
		view.Options().ContextTimeoutEnabled = true
		p.rdb, p.prompt, p.resends = view, true, c.Options().MaxRetries > 0
		if c.Options().Addr == "FailoverClient" {
			p.sentinel = c
			p.oneShard.Store(true)
		}
	case *redis.ClusterClient:
		p.cluster, p.resends = c, c.Options().MaxRedirects > 0
	}
	p.shards = newShards(p, p.send)
	return p
}

// run sends cmd, which carries size bytes, and returns its error. The command
// may be read only if that is nil or a [redis.Error].
func (p *pipeliner) run(ctx context.Context, key string, cmd redis.Cmder, size int) error {
	if err := p.do(ctx, &op{key: key, cmd: cmd}, size); err != nil {
		return err
	}
	return cmd.Err()
}

func (p *pipeliner) do(ctx context.Context, o *op, size int) error {
	return p.shards.of(ctx, o.key).Do(ctx, o, size, o.hold)
}

// alone sends cmd outside any batch. It may be read only if there is no error.
func (p *pipeliner) alone(ctx context.Context, cmd redis.Cmder) error {
	return p.shards.shared.Alone(ctx, &op{cmd: cmd})
}

// together sends ops in one round trip outside any batch. They may be read only
// if there is no error.
func (p *pipeliner) together(ctx context.Context, ops []*op) error {
	if len(ops) == 0 {
		return nil
	}
	_, err := wait.For(ctx, func() (struct{}, error) {
		p.send(ctx, ops)
		return struct{}{}, nil
	})
	return err
}

func (p *pipeliner) send(ctx context.Context, ops []*op) {
	cmds := make([]redis.Cmder, 0, len(ops)+2)
	var swaps []*op
	var check *epochCheck // One will do: a batch nearly always has one master and one epoch.
	for _, o := range ops {
		if o.before != nil {
			cmds = append(cmds, o.before)
		}
		if o.cmd != nil {
			cmds = append(cmds, o.cmd)
		} else {
			swaps = append(swaps, o)
		}
		check = cmp.Or(check, o.check)
	}
	share, first := 1, len(cmds)
	if p.oneShard.Load() {
		share = len(swaps)
	}
	for i := 0; i < len(swaps); i += share {
		cmds = append(cmds, swapCommand(ctx, swaps[i:i+share]))
	}
	scripts := cmds[first:]

	if check == nil {
		p.exec(ctx, cmds)
	} else {
		passed := p.execChecked(ctx, cmds, check)
		for _, o := range ops {
			o.checked = passed && o.check == check
		}
	}
	if p.cluster != nil && !p.mapped.Load() && cmds[0].Err() == nil {
		p.mapped.Store(true)
	}
	for i, cmd := range scripts {
		settleSwaps(cmd.(*redis.IntSliceCmd), swaps[i*share:(i+1)*share])
	}
	if share > 1 && redis.HasErrorPrefix(swaps[0].err, "CROSSSLOT") {
		// The service behind the address has been given more shards.
		p.oneShard.Store(false)
		p.send(ctx, swaps)
	}
}

// exec runs cmds, and then once more, with its source, any script that the
// server has forgotten.
func (p *pipeliner) exec(ctx context.Context, cmds []redis.Cmder) {
	p.pipeline(ctx, cmds)
	var again []redis.Cmder
	for _, cmd := range cmds {
		if isNoScript(cmd.Err()) && cmd.Args()[0] == "evalsha" && sources[cmd.Args()[1].(string)] != "" {
			args := cmd.Args()
			args[0], args[1] = "eval", sources[args[1].(string)]
			cmd.SetErr(nil)
			again = append(again, cmd)
		}
	}
	p.pipeline(ctx, again)
}

// execChecked is exec with an epoch check last. It reports whether that passed.
//
// go-redis sends such a pipeline only once, so that a refusal of a claim in it is
// known to be the whole story. What a broken connection cut short is sent again
// here, without the check.
func (p *pipeliner) execChecked(ctx context.Context, cmds []redis.Cmder, check *epochCheck) bool {
	checkCmds := check.commands(ctx)
	p.exec(ctx, checkCmds.appendTo(cmds))
	var again []redis.Cmder
	for _, cmd := range cmds {
		if err := cmd.Err(); err != nil && !isReply(err) && p.resends && ctx.Err() == nil {
			cmd.SetErr(nil)
			again = append(again, cmd)
		}
	}
	p.exec(ctx, again)
	return check.passed(checkCmds)
}

func (p *pipeliner) pipeline(ctx context.Context, cmds []redis.Cmder) {
	switch len(cmds) {
	case 0:
	case 1:
		cmds[0].SetErr(p.rdb.Process(ctx, cmds[0]))
	default:
		pipe := p.rdb.Pipeline()
		_ = pipe.BatchProcess(ctx, cmds...) // only queues
		_, err := pipe.Exec(ctx)
		spreadError(cmds, err)
	}
}

// spreadError covers a pipeline that a hook has failed without telling
// its commands, which would otherwise look as if they had succeeded.
func spreadError(cmds []redis.Cmder, err error) {
	if err == nil {
		return
	}
	for _, cmd := range cmds {
		if cmd.Err() != nil {
			return
		}
	}
	for _, cmd := range cmds {
		cmd.SetErr(err)
	}
}

func swapCommand(ctx context.Context, swaps []*op) redis.Cmder {
	args := append(make([]any, 0, 4+4*len(swaps)), "evalsha", swapHash, len(swaps))
	for _, o := range swaps {
		args = append(args, o.key)
	}
	if swaps[0].asHash { // large, and so alone
		args = append(args, "hash")
	} else {
		args = append(args, "string")
	}
	for _, o := range swaps {
		args = append(args, o.head, &o.value, o.ttl)
	}
	cmd := redis.NewIntSliceCmd(ctx, args...)
	cmd.SetFirstKeyPos(3)
	return cmd
}

func settleSwaps(cmd *redis.IntSliceCmd, swaps []*op) {
	refused, err := cmd.Result()
	for _, o := range swaps {
		o.err = err
	}
	if err == nil {
		for _, position := range refused {
			swaps[position-1].refused = true
		}
	}
}

// masters returns a client for each server that holds keys, by address.
func (p *pipeliner) masters(ctx context.Context) (map[string]redis.UniversalClient, error) {
	if p.cluster == nil {
		return map[string]redis.UniversalClient{"": p.rdb}, nil
	}
	var mu sync.Mutex
	nodes := map[string]redis.UniversalClient{}
	err := p.cluster.ForEachMaster(ctx, func(_ context.Context, node *redis.Client) error {
		mu.Lock()
		defer mu.Unlock()
		nodes[node.Options().Addr] = node
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("list the cluster's masters: %w", err)
	}
	p.mapped.Store(true)
	return nodes, nil
}

// masterOf returns a client for the server that holds key.
func (p *pipeliner) masterOf(ctx context.Context, key string) (redis.UniversalClient, error) {
	if p.cluster == nil {
		return p.rdb, nil
	}
	return p.cluster.MasterForKey(ctx, key)
}

// addrOf returns the name under which masters lists the server that holds key.
func (p *pipeliner) addrOf(ctx context.Context, key string) (string, error) {
	if p.cluster == nil {
		return "", nil
	}
	master, err := p.cluster.MasterForKey(ctx, key)
	if err != nil {
		return "", err
	}
	return master.Options().Addr, nil
}

// sameMaster reports whether the client takes two keys to be on one server.
func (p *pipeliner) sameMaster(ctx context.Context, a, b string) bool {
	before, _ := p.addrOf(ctx, b)
	addr, _ := p.addrOf(ctx, a)
	if addr == before {
		return true
	}
	after, _ := p.addrOf(ctx, b) // The client may have just learned of a failover.
	return addr == after
}

// failsOver reports whether the client finds a new master by itself.
func (p *pipeliner) failsOver() bool { return p.cluster != nil || p.sentinel != nil }
