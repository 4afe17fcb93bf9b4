package pgstore

import "fmt"

// statements is the SQL that a store sends, with its names filled in.
type statements struct {
	// These call the schema's functions.
	get, getAndLock, put, sweep, scan string
	// unfolded lists a page of the ids that have an answer to fold.
	unfolded string
	// These are for the commonest cases, in which starting one of those functions
	// would cost as much as the work. They are quicker only on direct connections.
	getIfAny, insert, fold string
	// These run in a handler's transaction, and return a row if they saved its answer.
	complete, create string
}

// directSettings do for a whole session what the schema's functions and transact do
// for one call. No result depends on them.
var directSettings = map[string]string{
	"default_transaction_isolation": "read committed",
	"enable_seqscan":                "off",
	"enable_bitmapscan":             "off",
	"plan_cache_mode":               "force_generic_plan",
}

// An insert waits for any open transaction that has written a row of the same id, and
// a handler's transaction can stay open for ever. Waiting for it would hold up a whole
// batch, and one of the connections that renewals need. So a handler takes an
// advisory lock on the id before it creates a record, and the store inserts a record
// only if it can take that lock, shared, without waiting.
const (
	// maxLocks bounds the inserts of one transaction. All sessions share one table of
	// locks, which PostgreSQL by default sizes for this many each.
	maxLocks = 64
	// lockedSize is the size in the put statement's row for an id that a handler has locked.
	lockedSize = -1
)

// lockKey must never change, since servers of all releases have to agree on it.
func lockKey(id string) string { return `uuid_hash_extended(` + id + `, 0)` }

func newStatements(n names) statements {
	records, answers := n.object(""), n.object("_answers")
	get := `SELECT * FROM ` + n.object("_get") + `($1, $2)`
	mayInsert := `pg_try_advisory_xact_lock_shared(` + lockKey("id") + `)`
	const orReplaceWithAnswer = `ON CONFLICT (id) DO UPDATE
		SET owner = NULL, rev = NULL, lease_ends = NULL, expires_at = excluded.expires_at, state = 3, data = excluded.data`
	return statements{
		get: get,
		// The lock writes WAL, so the commit waits until synchronous standbys have that
		// and all earlier WAL. It does not wait for a handler's transaction.
		getAndLock: `SELECT * FROM ` + n.object("_get") + `(ARRAY(SELECT id FROM ` + records + ` WHERE id = ANY ($1) FOR KEY SHARE), $2)`,
		// If handlers have locked any id that the function would insert, it does not
		// run, and the rows are for those ids.
		put: fmt.Sprintf(`WITH locked AS MATERIALIZED (SELECT id FROM unnest(($3::uuid[])[:$1::integer]) id WHERE NOT %s)
			SELECT * FROM %s($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12) WHERE NOT EXISTS (SELECT FROM locked)
			UNION ALL SELECT id, 0::smallint, NULL, NULL, NULL, NULL, %d, NULL FROM locked`,
			mayInsert, n.object("_put"), lockedSize),
		sweep: `SELECT * FROM ` + n.object("_sweep") + `($1, $2)`,
		scan:  `SELECT * FROM ` + n.object("_scan") + `($1, $2, $3)`,

		unfolded: `SELECT id FROM ` + answers + ` WHERE id > $1 ORDER BY id LIMIT $2`,

		// The function does not start if every key is new.
		getIfAny: get + ` WHERE EXISTS (SELECT FROM ` + records + ` WHERE id = ANY ($1))`,
		// This returns each id that it wrote, with nulls, and then the answers that are
		// no larger than $8.
		insert: fmt.Sprintf(`WITH inserted AS (
				INSERT INTO %[1]s (id, state, owner, rev, lease_ends, expires_at, data)
				SELECT id, state, owner, rev, clock_timestamp() + lease, clock_timestamp() + ttl, data
				FROM unnest($1::uuid[], $2::smallint[], $3::uuid[], $4::bigint[], $5::interval[], $6::interval[], $7::bytea[])
				AS n (id, state, owner, rev, lease, ttl, data) WHERE %[2]s
				ON CONFLICT (id) DO NOTHING RETURNING id)
			SELECT id, NULL::interval, NULL::bytea FROM inserted
			UNION ALL
			SELECT id, expires_at - clock_timestamp(), data FROM %[1]s WHERE id = ANY ($1) AND state = 3 AND length(data) <= $8`,
			records, mayInsert),
		// This does the fold function's work for the answers that it can see and lock,
		// and returns them as the get function would. It does not wait for its WAL: if
		// a crash undoes the move, the answers are still in their own table.
		fold: fmt.Sprintf(`WITH moved AS (
				DELETE FROM %[2]s WHERE id = ANY (ARRAY(
					SELECT id FROM %[1]s WHERE id = ANY ($1) AND owner IS NOT NULL FOR UPDATE SKIP LOCKED))
				RETURNING *)
			INSERT INTO %[1]s (id, expires_at, state, data) SELECT id, expires_at, 3, data FROM moved
			WHERE (SELECT set_config('synchronous_commit', 'off', true)) IS NOT NULL
			%[3]s
			RETURNING id, state, owner, rev, NULL::interval, expires_at - clock_timestamp(), length(data),
				CASE WHEN length(data) <= $2 THEN data END`,
			records, answers, orReplaceWithAnswer),

		complete: `SELECT true WHERE ` + n.object("_finish") + `($1::uuid, $2::uuid, $3::bytea, $4::bigint)`,
		// The CASE takes the lock before the insert. A record gives way if it is released
		// or has expired; a claim with a committed answer expires when that answer does.
		create: fmt.Sprintf(`INSERT INTO %[1]s AS r (id, expires_at, state, data)
			VALUES (CASE WHEN pg_advisory_xact_lock(%[4]s) IS NOT NULL THEN $1::uuid END,
				clock_timestamp() + $3::bigint * interval '1 millisecond', 3, $2::bytea)
			%[3]s
			WHERE r.state = 2 OR clock_timestamp() >= coalesce(
				(SELECT a.expires_at FROM %[2]s a WHERE r.state = 1 AND a.id = r.id), r.expires_at)
			RETURNING true`,
			records, answers, orReplaceWithAnswer, lockKey("$1::uuid")),
	}
}
