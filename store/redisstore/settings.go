package redisstore

import (
	"context"
	"fmt"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/wait"
)

// settings is what a server's INFO says of it.
type settings struct {
	replica bool
	// standIn marks an imitation for tests, such as miniredis, which names no version.
	standIn bool
}

// unfitError says why a server must not be trusted with new keys.
type unfitError struct{ error }

func unfit(format string, args ...any) error { return unfitError{fmt.Errorf(format, args...)} }

// readSettings fails with an [unfitError] if they are unsafe.
func readSettings(ctx context.Context, master redis.UniversalClient, cfg config) (settings, error) {
	// Commands to one node of a Cluster do not heed the deadline.
	info, err := wait.For(ctx, func() (map[string]map[string]string, error) { return master.InfoMap(ctx).Result() })
	switch {
	case err == nil:
	case !isReply(err) || isRecovering(err) || hasPrefix(err, "NOAUTH", "WRONGPASS", "max number of clients"):
		return settings{}, fmt.Errorf("reach Redis: %w", err)
	case cfg.allowEviction:
		return settings{}, nil
	default:
		return settings{}, unfit("the server forbids INFO (%w), so it may evict records unnoticed; allow the command, "+
			"with +info in the user's ACL, or make sure that maxmemory-policy is noeviction and pass WithEvictionRisk", err)
	}

	version := info["Server"]["redis_version"]
	major, _, _ := strings.Cut(version, ".")
	if n, err := strconv.Atoi(major); err == nil && n < 7 {
		return settings{}, unfit("the server is Redis %s; 7.0 or later is needed", version)
	}
	if info["Sentinel"] != nil {
		return settings{}, unfit("the server is a sentinel, which holds no records; use redis.NewFailoverClient")
	}
	if version != "" && info["Server"]["run_id"] == "" {
		return settings{}, unfit("the server reports no run_id in INFO, as Dragonfly does not, so the store could not notice " +
			"that it has restarted and lost records; use Redis or Valkey, or use this server as the cache of package tiered")
	}
	// A hosted service may have a limit that it does not report.
	limit, policy := info["Memory"]["maxmemory"], info["Memory"]["maxmemory_policy"]
	if !cfg.allowEviction && limit != "0" && policy != "" && policy != "noeviction" {
		return settings{}, unfit("the server evicts keys when full (maxmemory-policy %s), and a call whose record "+
			"is evicted runs again; set maxmemory-policy to noeviction, or accept that with WithEvictionRisk", policy)
	}
	return settings{replica: info["Replication"]["role"] == "slave", standIn: version == ""}, nil
}
