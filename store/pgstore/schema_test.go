package pgstore_test

import (
	"bytes"
	"errors"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/pgstore"
)

func TestReleasedSchemaIsUnchanged(t *testing.T) {
	current, err := os.ReadFile("schema.sql")
	check(t, err)
	golden, err := os.ReadFile("testdata/schema-v1.sql")
	check(t, err)
	if !bytes.Equal(current, golden) {
		t.Error("schema.sql differs from version 1, which is in users' databases: a change needs a new version and a migration")
	}
}

// exercise uses every function of the schema.
func exercise(t *testing.T, st *pgstore.Store, pool *pgxpool.Pool) {
	t.Helper()
	id, rec := claim(t, st)
	rec = put(t, st, id, rec.Version, renewed(rec))
	tx := begin(t, pool, pgx.ReadCommitted)
	_, err := tx.Exec(t.Context(), "SET LOCAL search_path = pg_catalog")
	check(t, err)
	check(t, complete(t, st.InTx(tx), id, rec))
	check(t, tx.Commit(t.Context()))
	if got := putPatiently(t, st, id, rec.Version, done("later")); !got.Is(committed) {
		t.Errorf("got %+v, want the committed answer", got)
	}
	if page, err := st.Scan(t.Context(), store.Query{Limit: 10}); err != nil || len(page.Entries) != 1 {
		t.Errorf("Scan: %+v, %v, want one record", page, err)
	}
	check(t, errorOf(st.Sweep(t.Context())))
}

func TestSchemaFileWorksAsItIs(t *testing.T) {
	t.Parallel()
	pool := connect(t, database(t), func(cfg *pgxpool.Config) { cfg.ConnConfig.RuntimeParams["search_path"] = "app" })
	script, err := os.ReadFile("testdata/schema-v1.sql")
	check(t, err)
	execSQL(t, pool, "CREATE SCHEMA app")
	execSQL(t, pool, string(script))
	st, err := pgstore.New(t.Context(), pool)
	check(t, err)
	defer st.Close()
	exercise(t, st, pool)
	check(t, pgstore.Migrate(t.Context(), pool))
}

func TestAnyTextIsASafeName(t *testing.T) {
	t.Parallel()
	url := database(t)
	for _, name := range []string{
		"Mixed Case", `"; SELECT 1/0; --`, "it's\n-- a \\ name", "$body$ $_body$ $$ $1", "$user", "a.b %s", "ключи",
		"moved", "ids", "select", `"idempotency_records_get"`, strings.Repeat("n", 55),
	} {
		t.Run(name, func(t *testing.T) {
			pool := connect(t, url)
			exercise(t, open(t, pool, pgstore.WithSchema(name), pgstore.WithTable(name)), pool)
			const tables = "SELECT count(*) FROM pg_tables WHERE schemaname = $1 AND tablename = $1"
			if number(t, pool, tables, name) != 1 {
				t.Error("no table has that name")
			}
		})
	}
}

func TestMigrateFromSeveralProcessesAtOnce(t *testing.T) {
	t.Parallel()
	url := database(t)
	var wg sync.WaitGroup
	for i := range 9 {
		pool := connect(t, url, defaultIsolation(isolationLevels[i%3]))
		wg.Go(func() {
			table := pgstore.WithTable([]string{"a", "b"}[i%2])
			if err := pgstore.Migrate(t.Context(), pool, pgstore.WithSchema("new"), table); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	pool := connect(t, url)
	for _, table := range []string{"a", "b"} {
		exercise(t, open(t, pool, pgstore.WithSchema("new"), pgstore.WithTable(table)), pool)
	}
}

func TestMigrateAgainKeepsRecordsAndTakesNoTableLock(t *testing.T) {
	t.Parallel()
	st, pool := fresh(t)
	id, rec := claim(t, st)
	tx := begin(t, pool, pgx.ReadCommitted)
	_, err := tx.Exec(t.Context(), "LOCK idempotency_records, idempotency_records_answers")
	check(t, err)
	check(t, pgstore.Migrate(t.Context(), pool))
	check(t, tx.Rollback(t.Context()))
	expect(t, st, id, rec)
}

func TestMissingTableIsNamedAndMended(t *testing.T) {
	t.Parallel()
	pool := connect(t, database(t))
	expectMissing := func(table string, opts ...pgstore.Option) {
		t.Helper()
		_, err := pgstore.New(t.Context(), pool, opts...)
		if !errors.Is(err, pgstore.ErrSchemaMissing) || !strings.Contains(err.Error(), table) {
			t.Errorf("got %v, want ErrSchemaMissing for %s", err, table)
		}
	}
	expectMissing(`"nowhere"."idempotency_records"`, pgstore.WithSchema("nowhere"))
	expectMissing(`"public"."idempotency_records"`)
	check(t, pgstore.Migrate(t.Context(), pool))
	for _, table := range []string{`"idempotency_records_answers"`, `"idempotency_records"`} {
		execSQL(t, pool, "DROP TABLE "+table)
		expectMissing(table)
		claim(t, open(t, pool))
	}
}

func TestUnknownTableIsRefused(t *testing.T) {
	t.Parallel()
	_, pool := fresh(t)
	execSQL(t, pool, "CREATE OR REPLACE FUNCTION idempotency_records_version() RETURNS integer LANGUAGE sql AS 'SELECT 2'")
	execSQL(t, pool, "CREATE TABLE orders (id integer)")
	for _, table := range []string{"idempotency_records", "orders"} {
		_, newErr := pgstore.New(t.Context(), pool, pgstore.WithTable(table))
		for _, err := range []error{newErr, pgstore.Migrate(t.Context(), pool, pgstore.WithTable(table))} {
			if !errors.Is(err, pgstore.ErrSchemaVersion) {
				t.Errorf("%s: got %v, want ErrSchemaVersion", table, err)
			}
		}
	}
}

func TestServiceNeedsOnlyRightsOnRows(t *testing.T) {
	t.Parallel()
	url := database(t)
	admin := connect(t, url)
	check(t, pgstore.Migrate(t.Context(), admin))
	role := pgx.Identifier{"service of " + admin.Config().ConnConfig.Database}.Sanitize()
	execSQL(t, admin, "CREATE ROLE "+role)
	execSQL(t, admin, "GRANT SELECT, INSERT, UPDATE, DELETE ON idempotency_records, idempotency_records_answers TO "+role)
	pool := connect(t, url, func(cfg *pgxpool.Config) {
		cfg.ConnConfig.RuntimeParams["role"] = strings.Trim(role, `"`)
	})
	exercise(t, open(t, pool), pool)
}
