package redisstore

import (
	"context"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/wait"
)

// inheritedAge returns how long a master with no marker is known to have lost nothing.
// That is 0 unless earlier releases have used it. Without this, the first server of an
// upgrade would take the missing marker for a loss, and make dated keys unknown.
func inheritedAge(ctx context.Context, master redis.UniversalClient, prefix, marker string) (time.Duration, error) {
	// Commands to one node of a Cluster do not heed the deadline.
	return wait.For(ctx, func() (time.Duration, error) {
		exists, err := master.Exists(ctx, marker).Result()
		if err != nil && !isReply(err) {
			return 0, err
		}
		if exists > 0 {
			return 0, nil
		}
		// A command that fails from here on leaves no evidence, which is safe.
		info := redis.NewInfoCmd(ctx, "info", "server", "replication", "stats", "commandstats")
		_ = master.Process(ctx, info)
		number := func(text string) int64 { n, _ := strconv.ParseInt(text, 10, 64); return n }
		run, now := info.Item("Server", "run_id"), time.UnixMicro(number(info.Item("Server", "server_time_usec")))
		if run == "" {
			return 0, nil
		}

		// The release before this protocol dated the last loss in a key of its own. A
		// master of a Cluster answers only for the one that it holds.
		for n := range markersEach {
			old := master.HMGet(ctx, prefix+"epoch:"+strconv.Itoa(n), "run", "began", "cause").Val()
			if len(old) == 3 && old[0] == run && old[2] != "rollback" {
				began, _ := old[1].(string)
				return max(now.Sub(time.UnixMilli(number(began))), 0), nil
			}
			if len(old) == 3 {
				break
			}
		}

		// The first release left only records. They show that this is the Redis in use, and a
		// process that has never been flushed, evicted or been a replica has lost nothing.
		undisturbed := info.Item("Commandstats", "cmdstat_flushall")+info.Item("Commandstats", "cmdstat_flushdb") == "" &&
			info.Item("Stats", "evicted_keys") == "0" && strings.Trim(info.Item("Replication", "master_replid2"), "0") == ""
		keys, _ := master.Scan(ctx, 0, globEscaper.Replace(prefix)+"*", 1000).Val()
		if !undisturbed || !slices.ContainsFunc(keys, func(key string) bool { _, ok := idOf(prefix, key); return ok }) {
			return 0, nil
		}
		return max(time.Duration(number(info.Item("Server", "uptime_in_seconds"))-1)*time.Second, 0), nil
	})
}

// rollbackScript dates the last loss, ARGV[1] milliseconds ago, in the key that the release
// before this protocol reads. It leaves alone one that such a server has written.
const rollbackScript = `
local cause = redis.call('HGET', KEYS[1], 'cause')
if cause and cause ~= 'rollback' then return 0 end
local time = redis.call('TIME')
local began = time[1] * 1000 + math.floor(time[2] / 1000) - ARGV[1]
local run = redis.call('INFO', 'server'):match('run_id:(%w+)')
redis.call('HSET', KEYS[1], 'epoch', 'rollback', 'cause', 'rollback', 'began', began, 'run', run)
return redis.call('PEXPIRE', KEYS[1], 30 * 24 * 3600 * 1000)`

// prepareRollback keeps a server of that release from taking its missing key for a loss.
// If this fails, that server makes some dated keys unknown, which is safe.
func prepareRollback(ctx context.Context, p *pipeliner, prefix, marker string, lostAgo time.Duration) {
	for n := range markersEach {
		if key := prefix + "epoch:" + strconv.Itoa(n); p.sameMaster(ctx, key, marker) {
			cmd := redis.NewIntCmd(ctx, "eval", rollbackScript, 1, key, lostAgo.Milliseconds())
			cmd.SetFirstKeyPos(3)
			_ = p.together(ctx, []*op{{cmd: cmd}})
			return
		}
	}
}
