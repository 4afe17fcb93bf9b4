package main

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency/store/pgstore"
)

func (a *app) migrateCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "migrate",
		Short: "Create the PostgreSQL tables",
		Long: `Create the store's PostgreSQL tables and functions, if they are missing.

It is safe to run again, and while servers are running.`,
		Example: `  idemctl migrate --postgres postgres://admin@db.internal/payments --schema idempotency`,
		Args:    cobra.NoArgs,
		RunE:    a.onPostgres(a.migrate),
	}
}

func (a *app) sweepCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "sweep",
		Short: "Delete expired records from PostgreSQL",
		Long: `Delete expired records from PostgreSQL, in short transactions.

They count as absent already, so this only reclaims space. Servers do it every
minute unless their sweeper is turned off.`,
		Example: `  idemctl sweep --postgres postgres://app@db.internal/payments`,
		Args:    cobra.NoArgs,
		RunE:    a.onPostgres(a.sweep),
	}
}

func (a *app) onPostgres(run func(context.Context, *pgxpool.Pool) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, _ []string) error {
		if a.postgresURL == "" {
			return exitUsage.errorf("%s needs --postgres or IDEMCTL_POSTGRES; Redis has no schema, and expires records itself", cmd.Name())
		}
		pool, err := a.connectPostgres(cmd.Context())
		if err != nil {
			return err
		}
		return run(cmd.Context(), pool)
	}
}

func (a *app) migrate(ctx context.Context, pool *pgxpool.Pool) error {
	if err := pgstore.Migrate(ctx, pool, a.postgresOptions()...); err != nil {
		return err
	}
	return a.print(map[string]string{"ready": text(a.table)}, [][]string{{"The table " + word(a.table) + " is ready."}})
}

func (a *app) sweep(ctx context.Context, pool *pgxpool.Pool) error {
	st, err := a.openPostgresStore(ctx, pool)
	if err != nil {
		return err
	}
	deleted, err := st.Sweep(ctx)
	if err != nil {
		return fmt.Errorf("after deleting %d records: %w", deleted, err)
	}
	return a.print(map[string]int64{"deleted": deleted}, [][]string{{fmt.Sprintf("Expired records deleted: %d", deleted)}})
}
