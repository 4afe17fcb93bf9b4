package redisstore

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/wait"
	"github.com/idempotency/idempotency/store"
)

var globEscaper = strings.NewReplacer(`\`, `\\`, `*`, `\*`, `?`, `\?`, `[`, `\[`, `]`, `\]`)

func scan(ctx context.Context, rs *records, q store.Query) (store.Page, error) {
	// Commands to one node of a Cluster do not heed the deadline.
	return wait.For(ctx, func() (store.Page, error) { return scanPage(ctx, rs, q) })
}

// scanPage's cursor is SCAN's own, a space, and the address of the master.
func scanPage(ctx context.Context, rs *records, q store.Query) (store.Page, error) {
	if q.Limit <= 0 {
		return store.Page{}, fmt.Errorf("the limit %d is not positive", q.Limit)
	}
	if q.Indexed {
		return rs.scanIndex(ctx, q)
	}
	nodes, err := rs.pipeliner.masters(ctx)
	if err != nil || len(nodes) == 0 {
		return store.Page{}, err
	}
	addrs := slices.Sorted(maps.Keys(nodes))
	addr, position := addrs[0], uint64(0)
	if q.Cursor != "" {
		var digits string
		digits, addr, _ = strings.Cut(q.Cursor, " ")
		if position, err = strconv.ParseUint(digits, 10, 64); err != nil || nodes[addr] == nil {
			return store.Page{}, fmt.Errorf("the cursor %q is malformed, or its server is no longer a master; start again", q.Cursor)
		}
	}

	keys, position, err := nodes[addr].Scan(ctx, position, globEscaper.Replace(rs.prefix)+"*", int64(q.Limit)).Result()
	if err != nil {
		return store.Page{}, err
	}
	var page store.Page
	if position != 0 {
		page.Next = fmt.Sprintf("%d %s", position, addr)
	} else if next := slices.Index(addrs, addr) + 1; next < len(addrs) {
		page.Next = "0 " + addrs[next]
	}
	page.Entries, err = describe(ctx, rs, keys, q.HeldOnly)
	return page, err
}

func describe(ctx context.Context, rs *records, keys []string, heldOnly bool) ([]store.Entry, error) {
	var ids []store.ID
	var cmds []redis.Cmder
	for _, key := range keys {
		if id, ok := idOf(rs.prefix, key); ok {
			ids, cmds = append(ids, id), append(cmds, readCommand(ctx, key, "none"))
		}
	}
	rs.pipeliner.exec(ctx, cmds)

	var entries []store.Entry
	for i, cmd := range cmds {
		r, size, err := parseRead(cmd.(*redis.SliceCmd))
		switch {
		case err != nil:
			return nil, err
		case r.State == store.Held:
		case r.State == store.Absent || heldOnly:
			continue
		default:
			r.Data = nil
		}
		entries = append(entries, store.Entry{ID: ids[i], Record: r, Size: size})
	}
	return entries, nil
}
