-- The tables and functions of package pgstore, schema version 1.
--
-- pgstore.Migrate runs this file. A migration tool can run it as it is, in one
-- piece; the objects then go into the first schema of the search path.
--
-- The functions that change records need READ COMMITTED, where each statement
-- sees all that was committed before it began. Every lookup uses an index, and
-- the planner settings keep it so: a plan cached while a table was empty would
-- otherwise read all of it once it has grown.

CREATE TABLE IF NOT EXISTS "idempotency_records" (
    id         uuid PRIMARY KEY,
    owner      uuid, -- null when done, so that no version matches
    rev        bigint,
    lease_ends timestamptz,
    expires_at timestamptz NOT NULL,
    state      smallint NOT NULL, -- 1 held, 2 released, 3 done
    data       bytea NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.05);

CREATE INDEX IF NOT EXISTS "idempotency_records_expiry" ON "idempotency_records" (expires_at);
CREATE INDEX IF NOT EXISTS "idempotency_records_held" ON "idempotency_records" (id) WHERE state = 1;

-- Answers that handlers committed in their own transactions. A row here
-- overrides the held record of the same id until it is folded into it.
-- Handlers never update a record, so renewals cannot block or fail them.
CREATE TABLE IF NOT EXISTS "idempotency_records_answers" (
    id         uuid PRIMARY KEY,
    expires_at timestamptz NOT NULL,
    data       bytea NOT NULL
);

-- Large answers arrive compressed already.
ALTER TABLE "idempotency_records" ALTER data SET STORAGE EXTERNAL;
ALTER TABLE "idempotency_records_answers" ALTER data SET STORAGE EXTERNAL;

CREATE OR REPLACE FUNCTION "idempotency_records_version"() RETURNS integer
LANGUAGE sql AS 'SELECT 1';

-- Returns one row for each id, with state 0 where there is no live record.
-- Unless max_size is null, data is null where it is larger than that, and once
-- the reply holds 16 times as much.
CREATE OR REPLACE FUNCTION "idempotency_records_get"(ids uuid[], max_size integer)
RETURNS TABLE (id uuid, state smallint, owner uuid, rev bigint, lease interval, ttl interval, size integer, data bytea)
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan
AS $body$
DECLARE
    t timestamptz := clock_timestamp();
BEGIN
    RETURN QUERY
    SELECT q.id, coalesce(c.state, 0)::smallint, c.owner, c.rev, c.lease_ends - t, c.expires_at - t, length(c.data),
           CASE WHEN max_size IS NULL OR length(c.data) <= max_size
                 AND sum(length(c.data)) FILTER (WHERE length(c.data) <= max_size)
                     OVER (ROWS UNBOUNDED PRECEDING) <= 16 * max_size
                THEN c.data END
    FROM unnest(ids) q (id)
    LEFT JOIN LATERAL (
        SELECT CASE WHEN a.id IS NULL THEN r.state ELSE 3 END AS state, r.owner, r.rev, r.lease_ends,
               coalesce(a.expires_at, r.expires_at) AS expires_at, coalesce(a.data, r.data) AS data
        FROM "idempotency_records" r
        LEFT JOIN "idempotency_records_answers" a ON r.state = 1 AND a.id = q.id
        WHERE r.id = q.id
        LIMIT 1
    ) c ON c.expires_at > t;
END
$body$;

-- Returns a page of rows in id order, as the get function would, but with data
-- only for held records.
CREATE OR REPLACE FUNCTION "idempotency_records_scan"(first_id uuid, max_rows integer, held_only boolean)
RETURNS TABLE (id uuid, state smallint, owner uuid, rev bigint, lease interval, ttl interval, size integer, data bytea)
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_custom_plan
AS $body$
BEGIN
    RETURN QUERY
    SELECT g.id, g.state, g.owner, g.rev, g.lease, g.ttl, g.size, CASE WHEN g.state = 1 THEN g.data END
    FROM "idempotency_records_get"(ARRAY(
        SELECT r.id FROM "idempotency_records" r
        WHERE r.id >= first_id AND (r.state = 1 OR NOT held_only)
        ORDER BY r.id
        LIMIT max_rows), NULL) g
    ORDER BY g.id;
END
$body$;

-- Saves an answer in the caller's transaction, at any isolation level. The
-- lock lets renewals through and keeps out every other change.
CREATE OR REPLACE FUNCTION "idempotency_records_finish"(record_id uuid, claimant uuid, answer bytea, ttl_ms bigint)
RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET search_path FROM CURRENT
AS $body$
BEGIN
    INSERT INTO "idempotency_records_answers" (id, expires_at, data)
    SELECT r.id, clock_timestamp() + ttl_ms * interval '1 millisecond', coalesce(answer, '')
    FROM "idempotency_records" r
    WHERE r.id = record_id AND r.state = 1 AND r.owner = claimant AND r.expires_at > clock_timestamp()
    FOR KEY SHARE
    ON CONFLICT (id) DO NOTHING;
    RETURN FOUND;
END
$body$;

-- Moves committed answers into their records. The caller has locked those FOR
-- UPDATE in an earlier statement, so no answer is still on its way. Every
-- row conflicts; unlike an UPDATE with a join, that has only one plan.
CREATE OR REPLACE FUNCTION "idempotency_records_fold"(ids uuid[]) RETURNS void
LANGUAGE plpgsql
AS $body$
BEGIN
    WITH moved AS (DELETE FROM "idempotency_records_answers" a WHERE a.id = ANY (ids) RETURNING a.*)
    INSERT INTO "idempotency_records" (id, expires_at, state, data)
    SELECT m.id, m.expires_at, 3, m.data FROM moved m
    ON CONFLICT (id) DO UPDATE
    SET owner = NULL, rev = NULL, lease_ends = NULL, expires_at = excluded.expires_at, state = 3, data = excluded.data;
END
$body$;

-- Compares and swaps a batch of records with distinct ids, and returns what is
-- there for each one that it did not write. The arrays hold, in this order:
--   up to last_new:     records to write if absent or expired, sorted by id;
--   up to last_renewal: held records that keep their owner;
--   the rest:           other changes.
--
-- It waits for other writers only while inserting, which it does first and in
-- id order, so it cannot deadlock. It locks only what it may change, so a
-- replay writes no WAL.
CREATE OR REPLACE FUNCTION "idempotency_records_put"(
    last_new integer, last_renewal integer, ids uuid[], old_owners uuid[], old_revs bigint[],
    states smallint[], owners uuid[], revs bigint[], leases interval[], ttls interval[], datas bytea[],
    max_size integer)
RETURNS TABLE (id uuid, state smallint, owner uuid, rev bigint, lease interval, ttl interval, size integer, data bytea)
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan
AS $body$
#variable_conflict use_column
DECLARE
    t        timestamptz := clock_timestamp();
    total    integer := cardinality(ids);
    written  uuid[] := '{}';
    expired  uuid[] := '{}';
    renewing uuid[] := '{}';
    changing uuid[] := '{}';
    locked   uuid[];
BEGIN
    -- A lone call's save, claim and replay, in statements that are quicker to start.
    IF total = 1 AND last_renewal = 0 THEN
        PERFORM FROM "idempotency_records" r WHERE r.id = ids[1] AND r.owner = old_owners[1] AND r.rev = old_revs[1]
        FOR UPDATE SKIP LOCKED;
        IF FOUND THEN
            UPDATE "idempotency_records" r SET (owner, rev, lease_ends, expires_at, state, data) =
                (owners[1], revs[1], t + leases[1], t + ttls[1], states[1], datas[1])
            WHERE r.id = ids[1] AND NOT EXISTS (SELECT FROM "idempotency_records_answers" a WHERE a.id = ids[1]);
            IF FOUND THEN
                RETURN;
            END IF;
        END IF;
    ELSIF total = 1 AND last_new = 1 THEN
        INSERT INTO "idempotency_records" (id, owner, rev, lease_ends, expires_at, state, data)
        VALUES (ids[1], owners[1], revs[1], t + leases[1], t + ttls[1], states[1], datas[1])
        ON CONFLICT (id) DO NOTHING;
        IF FOUND THEN
            RETURN;
        END IF;
        RETURN QUERY
        SELECT r.id, r.state, r.owner, r.rev, NULL::interval, r.expires_at - t, length(r.data), r.data
        FROM "idempotency_records" r
        WHERE r.id = ids[1] AND r.state = 3 AND interval '0' < r.expires_at - t AND length(r.data) <= max_size;
        IF FOUND THEN
            RETURN;
        END IF;
    ELSIF last_new > 0 THEN
        WITH inserted AS (
            INSERT INTO "idempotency_records" AS r (id, owner, rev, lease_ends, expires_at, state, data)
            SELECT ids[i], owners[i], revs[i], t + leases[i], t + ttls[i], states[i], datas[i]
            FROM generate_series(1, last_new) i
            ON CONFLICT (id) DO NOTHING
            RETURNING r.id)
        SELECT ARRAY(SELECT n.id FROM inserted n) INTO written;
    END IF;

    -- The subtractions here and below keep the planner off the expiry index.
    IF cardinality(written) < last_new THEN
        expired := ARRAY(
            SELECT r.id FROM "idempotency_records" r
            WHERE r.id = ANY (ids[:last_new]) AND interval '0' <= t - CASE WHEN r.state = 1
                THEN coalesce((SELECT a.expires_at FROM "idempotency_records_answers" a WHERE a.id = r.id), r.expires_at)
                ELSE r.expires_at END
            FOR UPDATE SKIP LOCKED);
        IF expired <> '{}' THEN
            PERFORM "idempotency_records_fold"(expired);
        END IF;
    END IF;

    IF last_renewal > last_new THEN
        renewing := ARRAY(
            SELECT r.id FROM "idempotency_records" r
            WHERE r.id = ANY (ids[last_new + 1:last_renewal])
              AND r.owner = old_owners[array_position(ids, r.id)] AND r.rev = old_revs[array_position(ids, r.id)]
            FOR NO KEY UPDATE SKIP LOCKED);
    END IF;

    -- FOR UPDATE skips a record that a handler is completing. It also makes
    -- the update below fail a handler whose snapshot is older than it.
    IF total > last_renewal THEN
        changing := ARRAY(
            SELECT r.id FROM "idempotency_records" r
            WHERE r.id = ANY (ids[last_renewal + 1:])
              AND r.owner = old_owners[array_position(ids, r.id)] AND r.rev = old_revs[array_position(ids, r.id)]
            FOR UPDATE SKIP LOCKED);
    END IF;

    -- This statement begins after the locks were taken, so it sees the answer
    -- of any handler that got there first.
    locked := expired || renewing || changing;
    IF locked <> '{}' THEN
        WITH updated AS (
            UPDATE "idempotency_records" r SET (owner, rev, lease_ends, expires_at, state, data) = (
                SELECT owners[i], revs[i], t + leases[i], t + ttls[i], states[i], datas[i]
                FROM (SELECT array_position(ids, r.id) OFFSET 0) p (i))
            WHERE r.id = ANY (locked) AND (r.state <> 3 OR interval '0' <= t - r.expires_at)
              AND (SELECT a.id FROM "idempotency_records_answers" a WHERE a.id = r.id) IS NULL
            RETURNING r.id)
        SELECT written || ARRAY(SELECT u.id FROM updated u) INTO written;
    END IF;

    IF cardinality(written) < total THEN
        IF NOT changing <@ written THEN
            PERFORM "idempotency_records_fold"(changing);
        END IF;
        RETURN QUERY SELECT * FROM "idempotency_records_get"(
            ARRAY(SELECT q.id FROM unnest(ids) q (id) WHERE q.id <> ALL (written)), max_size);
    END IF;
END
$body$;

-- Deletes up to max_rows expired records. Passing one call's "reached" as the
-- next one's "since" steps over the dead index entries that it left behind.
CREATE OR REPLACE FUNCTION "idempotency_records_sweep"(
    since timestamptz, max_rows integer, OUT examined integer, OUT deleted integer, OUT reached timestamptz)
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
AS $body$
DECLARE
    t       timestamptz := clock_timestamp();
    expired uuid[];
BEGIN
    SELECT count(*), array_agg(l.id), coalesce(max(l.expires_at), t) INTO examined, expired, reached
    FROM (
        SELECT r.id, r.expires_at FROM "idempotency_records" r
        WHERE r.expires_at BETWEEN coalesce(since, '-infinity') AND t
        ORDER BY r.expires_at
        LIMIT max_rows
        FOR UPDATE SKIP LOCKED) l;
    PERFORM "idempotency_records_fold"(expired);
    DELETE FROM "idempotency_records" r WHERE r.id = ANY (expired) AND interval '0' <= t - r.expires_at;
    GET DIAGNOSTICS deleted = ROW_COUNT;
END
$body$;
