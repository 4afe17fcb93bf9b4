package redisstore

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/store"
)

// The index is a sorted set of the keys of the claims that are written with
// [store.Record.Indexed]. A key joins it before its claim is granted, so no running call is
// missing, and leaves after its claim has gone. Each renewal adds it again, and so does a
// put-back. Its score is the Unix time of the last addition, in milliseconds.
const indexSuffix = "index:claims"

// staleAfter is how long after its addition a key that has no claim may still be about to get one.
const staleAfter = 10 * time.Minute

const reindexPage = 500

// dropStale removes a member unless it has been added again since it was read.
const dropStale = `if redis.call('ZSCORE', KEYS[1], ARGV[1]) == ARGV[2] then redis.call('ZREM', KEYS[1], ARGV[1]) end return 0`

// unindexTimeout bounds a removal from the index, which nobody waits for.
const unindexTimeout = 2 * time.Second

// addition returns the command that adds w's key to the index, or nil if it does not belong there.
func (rs *records) addition(ctx context.Context, w *write) redis.Cmder {
	if !w.next.Indexed || w.next.State != store.Held {
		return nil
	}
	return redis.NewIntCmd(ctx, "zadd", rs.prefix+indexSuffix, time.Now().UnixMilli(), w.key)
}

// index adds the key of a claim to the index, in a round trip of its own. Only a new claim
// fails without that: any other has been added before.
func (rs *records) index(ctx context.Context, w *write) error {
	add := rs.addition(ctx, w)
	if add == nil {
		return nil
	}
	err := rs.pipeliner.run(ctx, rs.prefix+indexSuffix, add, 0)
	if err == nil || !w.purpose().Acquires() {
		return nil
	}
	// A server that takes no writes can still replay.
	if found, _ := rs.read(ctx, w.key); found.State == store.Done {
		return nil
	}
	return unwrittenIf(true, err)
}

// reindex adds the log's claims to the index again, whichever masters hold them and it. It
// goes on until it has succeeded, or ctx ends.
func (rs *records) reindex(ctx context.Context, log *writeLog) {
	key := rs.prefix + indexSuffix
	claims := slices.DeleteFunc(log.liveClaims(), func(e entry) bool { return !e.indexed })
	for some := range slices.Chunk(claims, reindexPage) {
		persist(ctx, func(ctx context.Context) error {
			args := []any{"zadd", key}
			for _, e := range some {
				args = append(args, time.Now().UnixMilli(), rs.key(e.id))
			}
			return rs.pipeliner.run(ctx, key, redis.NewIntCmd(ctx, args...), 0)
		})
	}
}

// unindex removes a key that has been found to have its answer. Any other may be claimed
// again at once, and is left for a scan to remove.
func (rs *records) unindex(ctx context.Context, w *write) {
	if w.next.Indexed && w.found.State == store.Done {
		key, member := rs.prefix+indexSuffix, w.key
		go func() {
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), unindexTimeout)
			defer cancel()
			_ = rs.pipeliner.run(ctx, key, redis.NewIntCmd(ctx, "zrem", key, member), 0) // or else a scan does
		}()
	}
}

// scanIndex returns a page of the index's claims. The cursor is ZSCAN's.
func (rs *records) scanIndex(ctx context.Context, q store.Query) (page store.Page, _ error) {
	position, err := strconv.ParseUint(cmp.Or(q.Cursor, "0"), 10, 64)
	if err != nil {
		return page, errors.New("the cursor is malformed; start again")
	}
	key := rs.prefix + indexSuffix
	pairs, position, err := rs.pipeliner.rdb.ZScan(ctx, key, position, "", int64(q.Limit)).Result()
	if err != nil {
		return page, err
	}
	if position != 0 {
		page.Next = strconv.FormatUint(position, 10)
	}
	scores := map[string]string{}
	for pair := range slices.Chunk(pairs, 2) {
		scores[pair[0]] = pair[1]
	}
	page.Entries, err = describe(ctx, rs, slices.Collect(maps.Keys(scores)), true)
	if err != nil {
		return store.Page{}, err
	}

	for _, e := range page.Entries {
		delete(scores, rs.key(e.ID))
	}
	var drops []redis.Cmder
	for member, score := range scores {
		if added, _ := strconv.ParseFloat(score, 64); time.Since(time.UnixMilli(int64(added))) > staleAfter {
			drop := redis.NewCmd(ctx, "eval", dropStale, 1, key, member, score)
			drop.SetFirstKeyPos(3)
			drops = append(drops, drop)
		}
	}
	rs.pipeliner.exec(ctx, drops) // The next scan tries again if this fails.
	return page, nil
}
