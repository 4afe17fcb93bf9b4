package pgstore

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/store"
)

// shortcuts are statements for the commonest cases, in which starting one of the
// schema's functions would cost as much as the work.
type shortcuts struct{ get, createOne, createMany, fold string }

// shortcutSettings do for a whole session what the functions and transact do for
// one call. No result depends on them.
var shortcutSettings = map[string]string{
	"default_transaction_isolation": "read committed",
	"enable_seqscan":                "off",
	"enable_bitmapscan":             "off",
	"plan_cache_mode":               "force_generic_plan",
}

func newShortcuts(n names) *shortcuts {
	records := n.object("")
	// This returns each id that it wrote, with nulls, and then the answers that are no
	// larger than $8.
	create := func(source, ids string) string {
		return fmt.Sprintf(`WITH inserted AS (
				INSERT INTO %[1]s (id, state, owner, rev, lease_ends, expires_at, data) %[2]s
				ON CONFLICT (id) DO NOTHING RETURNING id)
			SELECT id, NULL::interval, NULL::bytea FROM inserted
			UNION ALL
			SELECT id, expires_at - clock_timestamp(), data FROM %[1]s WHERE id = %[3]s AND state = 3 AND length(data) <= $8`,
			records, source, ids)
	}
	return &shortcuts{
		// The function does not start if every key is new.
		get: `SELECT * FROM ` + n.object("_get") + `($1, $2) WHERE EXISTS (SELECT FROM ` + records + ` WHERE id = ANY ($1))`,
		createOne: create(`SELECT $1::uuid, $2::smallint, $3::uuid, $4::bigint, clock_timestamp() + $5, clock_timestamp() + $6, $7::bytea
			WHERE `+mayInsert(`$1`), `$1`),
		createMany: create(`SELECT id, state, owner, rev, clock_timestamp() + lease, clock_timestamp() + ttl, data
			FROM unnest($1::uuid[], $2::smallint[], $3::uuid[], $4::bigint[], $5::interval[], $6::interval[], $7::bytea[])
			AS n (id, state, owner, rev, lease, ttl, data) WHERE `+mayInsert(`id`), `ANY ($1)`),
		// The fold function's work, for the answers that it can see and lock. They are
		// durable already, so a crash may undo it.
		fold: fmt.Sprintf(`WITH moved AS (
				DELETE FROM %[2]s WHERE id = ANY (ARRAY(
					SELECT id FROM %[1]s WHERE id = ANY ($1) AND owner IS NOT NULL FOR UPDATE SKIP LOCKED))
				RETURNING *)
			INSERT INTO %[1]s (id, expires_at, state, data) SELECT id, expires_at, 3, data FROM moved
			WHERE (SELECT set_config('synchronous_commit', 'off', true)) IS NOT NULL
			ON CONFLICT (id) DO UPDATE
			SET owner = NULL, rev = NULL, lease_ends = NULL, expires_at = excluded.expires_at, state = 3, data = excluded.data
			RETURNING id, state, owner, rev, NULL::interval, expires_at - clock_timestamp(), length(data),
				CASE WHEN length(data) <= $2 THEN data END`, records, n.object("_answers")),
	}
}

// create does the claims of first calls, and replays, if ops are all creations. They
// have distinct ids, in order, so that two batches cannot deadlock. It puts each
// result in found, and returns the operations that are left for the put function.
func (s *Store) create(ctx context.Context, ops []*putOp, found map[store.ID]store.Entry) (left []*putOp, _ error) {
	first := ops[0]
	if s.shortcuts == nil || ops[len(ops)-1].kind() != creation || len(first.next.Data) > batch.Large {
		return ops, nil
	}
	sql, args := s.shortcuts.createOne, []any{first.uuid(), first.state(), first.owner(), first.rev(), first.lease(), first.ttl(), first.data()}
	if len(ops) > 1 {
		sql, args = s.shortcuts.createMany, append([]any{column(ops, (*putOp).uuid)}, recordColumns(ops)...)
	}
	settled := make(map[store.ID]bool, len(ops))
	// The reply is bounded as the get function's is.
	err := s.query(ctx, sql, append(args, min(batch.Large, 16*batch.Large/len(ops))), func(rows pgx.Rows) error {
		var id pgtype.UUID
		var ttl pgtype.Interval
		var data []byte
		if err := rows.Scan(&id, &ttl, &data); err != nil || settled[id.Bytes] {
			return err
		}
		if settled[id.Bytes] = !ttl.Valid; duration(ttl) > 0 {
			settled[id.Bytes] = true
			found[id.Bytes] = store.Entry{ID: id.Bytes, Size: len(data), Record: store.Record{State: store.Done, TTL: duration(ttl), Data: data}}
		}
		return nil
	})
	if err != nil {
		return ops, err
	}
	return slices.DeleteFunc(ops, func(op *putOp) bool { return settled[op.id] }), nil
}
