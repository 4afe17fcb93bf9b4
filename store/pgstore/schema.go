package pgstore

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

const (
	schemaVersion = 1
	// migrationLock is the advisory lock of all migrations in a database, since
	// those of different tables may race to create one schema.
	migrationLock = 0x6964656d706f7465
)

var (
	// ErrSchemaMissing means that the store's tables are not in the database.
	ErrSchemaMissing = errors.New("the table is missing: run pgstore.Migrate or apply schema.sql")

	// ErrSchemaVersion means that the table was made by a release with another
	// schema version, or by something else altogether.
	ErrSchemaVersion = errors.New("the table has the wrong schema version")
)

//go:embed schema.sql
var schemaSQL string

// Migrate creates the store's tables and functions, and the schema named by
// [WithSchema], if they are missing. It may be run any number of times and from
// several processes at once, and locks no table that is already up to date.
// It returns [ErrSchemaVersion] rather than touch a table it does not know.
func Migrate(ctx context.Context, pool *pgxpool.Pool, opts ...Option) error {
	cfg, err := configure(pool, opts)
	if err != nil {
		return fmt.Errorf("pgstore: %w", err)
	}
	err = pgx.BeginTxFunc(ctx, pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, fmt.Sprintf("SELECT pg_advisory_xact_lock(%d)", int64(migrationLock))); err != nil {
			return err
		}
		found, err := inspect(ctx, tx, cfg.names)
		if !errors.Is(err, ErrSchemaMissing) {
			return err
		}
		script := found.script()
		if !found.hasSchema {
			// IF NOT EXISTS would need the right to create schemas every time.
			script = "CREATE SCHEMA " + pgx.Identifier{found.schema}.Sanitize() + ";\n" + script
		}
		return tx.Conn().PgConn().Exec(ctx, script).Close()
	})
	if err != nil {
		return fmt.Errorf("pgstore: migrate: %w", err)
	}
	return nil
}

func configure(pool *pgxpool.Pool, opts []Option) (config, error) {
	if pool == nil {
		return config{}, errors.New("the pool is nil")
	}
	return newConfig(opts)
}

// names says where a store's objects are.
type names struct{ schema, table string }

// object returns the quoted name of the table, or of a sibling with the suffix.
func (n names) object(suffix string) string {
	return pgx.Identifier{n.schema, n.table + suffix}.Sanitize()
}

var placeholder = regexp.MustCompile(`(INDEX IF NOT EXISTS )?"` + defaultTable + `(\w*)"|\$body\$`)

// script returns schema.sql with these names in it.
func (n names) script() string {
	// A name that held the tag would end a function's body.
	tag := "$body$"
	for strings.Contains(n.object(""), tag) {
		tag = "$_" + tag[1:]
	}
	return placeholder.ReplaceAllStringFunc(schemaSQL, func(match string) string {
		parts := placeholder.FindStringSubmatch(match)
		createIndex, suffix := parts[1], parts[2]
		switch {
		case match == "$body$":
			return tag
		case createIndex != "":
			return createIndex + pgx.Identifier{n.table + suffix}.Sanitize()
		default:
			return n.object(suffix)
		}
	})
}

// installation is what the catalog says about a store.
type installation struct {
	names
	hasSchema bool
	// pooled means that a pooler such as PgBouncer is in between. A pooler
	// sends a process id in the handshake that is not the server's.
	pooled bool
}

const inspectSQL = `
SELECT s.name, n.oid IS NOT NULL, pg_backend_pid() <> $3::bigint,
       EXISTS (SELECT FROM pg_class WHERE relnamespace = n.oid AND relname = $2::text),
       EXISTS (SELECT FROM pg_class WHERE relnamespace = n.oid AND relname = $2::text || '_answers'),
       EXISTS (SELECT FROM pg_proc WHERE pronamespace = n.oid AND proname = $2::text || '_version')
FROM coalesce(
       nullif($1::text, ''),
       (SELECT nspname::text FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE relname = $2::text AND pg_table_is_visible(c.oid)),
       current_schema()::text, 'public') s (name)
LEFT JOIN pg_namespace n ON n.nspname = s.name`

// inspect finds the store's schema, so that nothing later depends on a search
// path, and checks what is in it. The result is valid with [ErrSchemaMissing].
func inspect(ctx context.Context, tx pgx.Tx, want names) (installation, error) {
	found := installation{names: want}
	var hasRecords, hasAnswers, hasVersion bool
	err := tx.QueryRow(ctx, inspectSQL, pgx.QueryExecModeExec, want.schema, want.table, int64(tx.Conn().PgConn().PID())).
		Scan(&found.schema, &found.hasSchema, &found.pooled, &hasRecords, &hasAnswers, &hasVersion)
	if err != nil {
		return found, err
	}
	var version int
	if hasVersion {
		err := tx.QueryRow(ctx, "SELECT "+found.object("_version")+"()", pgx.QueryExecModeExec).Scan(&version)
		if err != nil {
			return found, err
		}
	}
	switch {
	case version != schemaVersion && (hasRecords || hasAnswers):
		return found, fmt.Errorf("%s: %w: found %d, need %d", found.object(""), ErrSchemaVersion, version, schemaVersion)
	case !hasRecords:
		return found, fmt.Errorf("%s: %w", found.object(""), ErrSchemaMissing)
	case !hasAnswers:
		return found, fmt.Errorf("%s: %w", found.object("_answers"), ErrSchemaMissing)
	}
	return found, nil
}
