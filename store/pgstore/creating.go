package pgstore

import "fmt"

// An insert waits for any open transaction that has written a row of the same id.
// A handler's transaction can stay open for ever, and an insert of the store's that
// waited for it would hold up its whole batch, and one of the two connections that
// renewals need. So a handler takes an advisory lock on the id before it creates a
// record, and the store inserts only where it can have that lock, shared, at once.

// lockedID is an expression that waits for the handler's lock, and is then id.
func lockedID(id string) string {
	return `CASE WHEN pg_advisory_xact_lock(` + lockKey(id) + `) IS NOT NULL THEN ` + id + ` END`
}

// mayInsert is a condition that is false while a handler has that lock.
func mayInsert(id string) string {
	return `pg_try_advisory_xact_lock_shared(` + lockKey(id) + `)`
}

// lockKey must never change, since servers of all releases have to agree on it.
func lockKey(id string) string { return `uuid_hash_extended(` + id + `, 0)` }

const (
	// maxLocks bounds the inserts of one transaction. All sessions share one table of
	// locks, which PostgreSQL by default sizes for this many each.
	maxLocks = 64
	// skipped is the size in the row for an id that a handler has locked.
	skipped = -1
)

// unlessLocked wraps a call of the put function. If handlers have locked any of the
// ids that it would insert, the function does not run, and the rows are for those ids.
func unlessLocked(put string) string {
	return fmt.Sprintf(`WITH locked AS MATERIALIZED (SELECT id FROM unnest(($3::uuid[])[:$1::integer]) id WHERE NOT %s)
		%s WHERE NOT EXISTS (SELECT FROM locked)
		UNION ALL SELECT id, 0::smallint, NULL, NULL, NULL, NULL, %d, NULL FROM locked`, mayInsert("id"), put, skipped)
}
