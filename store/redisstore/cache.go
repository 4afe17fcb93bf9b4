package redisstore

import (
	"context"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/store"
)

// Cache is the Redis side of package tiered. It decides nothing, so its server
// may evict keys and needs no persistence. It needs no closing.
type Cache struct {
	pipeliner *pipeliner
	prefix    string
}

// NewCache returns a cache on rdb, which may be any kind of client and stays the
// caller's to close. It does not contact Redis.
//
// Only [WithPrefix] applies. "cache:" follows the prefix in every key, so a
// cache and a [Store] with the same options never touch each other's keys.
func NewCache(rdb redis.UniversalClient, opts ...Option) *Cache {
	return &Cache{pipeliner: newPipeliner(rdb), prefix: newConfig(opts).prefix + "cache:"}
}

// Get returns the value for id, or nil if there is none.
func (c *Cache) Get(ctx context.Context, id store.ID) ([]byte, error) {
	key := keyOf(c.prefix, id)
	// A shared pipeline carries no more than the start of a large value.
	cmd := redis.NewStringCmd(ctx, "getrange", key, 0, batch.Large)
	err := c.pipeliner.run(ctx, key, cmd, 0)
	if err == nil && len(cmd.Val()) > batch.Large {
		cmd = redis.NewStringCmd(ctx, "get", key)
		if err = c.pipeliner.alone(ctx, cmd); err == nil {
			err = cmd.Err()
		}
	}
	switch {
	case err == nil && cmd.Val() != "":
		return cmd.Bytes()
	case err == nil, isNil(err), redis.HasErrorPrefix(err, "WRONGTYPE"):
		return nil, nil
	default:
		return nil, fmt.Errorf("redisstore: cache get: %w", err)
	}
}

// Set keeps value for ttl, which must be a millisecond or more.
func (c *Cache) Set(ctx context.Context, id store.ID, value []byte, ttl time.Duration) error {
	key := keyOf(c.prefix, id)
	cmd := redis.NewStatusCmd(ctx, "set", key, &payload{bytes: value}, "px", ttl.Milliseconds())
	if err := c.pipeliner.run(ctx, key, cmd, len(value)); err != nil {
		return fmt.Errorf("redisstore: cache set: %w", err)
	}
	return nil
}
