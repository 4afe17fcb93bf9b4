package redisstore_test

import (
	"context"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
)

// These tests pin behaviour of go-redis and of the servers that the store is
// built around, so that an upgrade which changes it fails under a plain name.

// marshalCount is the argument "1".
type marshalCount int

func (n *marshalCount) MarshalBinary() ([]byte, error) {
	*n++
	return []byte("1"), nil
}

func TestDriverResendsAndMarshalsEachCopy(t *testing.T) {
	r := servertest.Redis(t)
	p := servertest.Proxy(t, r.Addr)
	rdb := connect(t, p.Addr)
	for name, send := range map[string]func(context.Context, redis.Cmder) error{
		"command": rdb.Process,
		"pipeline": func(ctx context.Context, cmd redis.Cmder) error {
			_, err := rdb.Pipelined(ctx, func(pipe redis.Pipeliner) error { return pipe.Process(ctx, cmd) })
			return err
		},
	} {
		var copies marshalCount
		cmd := redis.NewIntCmd(t.Context(), "incrby", name, &copies)
		p.LoseNextReply("incrby")
		if err := send(t.Context(), cmd); err != nil || cmd.Val() != 2 || copies != 2 {
			t.Errorf("a %s ran %d times and was marshalled %d times, error %v; want twice each", name, cmd.Val(), copies, err)
		}
	}
}

func TestDriverDoesNotReloadAScriptInAPipeline(t *testing.T) {
	_, err := connect(t, servertest.Redis(t).Addr).Pipelined(t.Context(), func(pipe redis.Pipeliner) error {
		redis.NewScript("return 1").Run(t.Context(), pipe, nil)
		return nil
	})
	if !redis.HasErrorPrefix(err, "NOSCRIPT") {
		t.Errorf("got %v, want NOSCRIPT", err)
	}
}

func TestFullServerStopsOnlyAFirstWriteThatTakesMemory(t *testing.T) {
	eachServer(t, func(t *testing.T, r *servers.Redis) {
		must(t, r.Do("SET", "there", "v").Err())
		setFull(t, r)
		const set, expire = "redis.call('SET', KEYS[1], 'w') ", "redis.call('PEXPIRE', KEYS[1], 60000) "
		for _, tc := range []struct {
			command []any
			refused bool
		}{
			{[]any{"SET", "there", "w", "NX", "GET"}, true},
			{[]any{"EVAL", set + "return 1", 1, "there"}, true},
			{[]any{"EVAL", expire + set + "return 1", 1, "there"}, false},
			{[]any{"EVAL", expire + set + "return 1", 1, "absent"}, false},
			{[]any{"GET", "there"}, false},
		} {
			if err := r.Do(tc.command...).Err(); (err != nil) != tc.refused || err != nil && !redis.HasErrorPrefix(err, "OOM") {
				t.Errorf("%v gave %v", tc.command, err)
			}
		}
	})
}

func TestVolatilePolicyEvictsRecords(t *testing.T) {
	r := servertest.Redis(t, "--maxmemory-policy", "volatile-lru")
	must(t, r.Do("SET", "record", "v", "EX", 3600).Err())
	setFull(t, r)
	waitUntil(t, "the key is evicted", func() bool {
		n, err := r.Do("EXISTS", "record").Int()
		return err == nil && n == 0
	})
}

func TestWaitCoversOnlyItsOwnConnection(t *testing.T) {
	eachServer(t, func(t *testing.T, master *servers.Redis) {
		_, link := replicate(t, master)
		writer, other := closing(t, connect(t, master.Addr).Conn()), closing(t, connect(t, master.Addr).Conn())
		must(t, other.Ping(t.Context()).Err())
		must(t, master.AwaitReplicas(1))
		link.Hang()
		must(t, writer.Set(t.Context(), "k", "v", 0).Err())
		for conn, want := range map[*redis.Conn]int{writer: 0, other: 1} {
			if got, err := conn.Do(t.Context(), "WAIT", 1, 50).Int(); err != nil || got != want {
				t.Errorf("WAIT gave %d, %v; want %d", got, err, want)
			}
		}
	})
}
