package main

import (
	"context"
	"slices"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency"
)

func (a *app) unknownCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "unknown",
		Short: "List the keys whose outcome is unknown",
		Long: `List the keys whose call may or may not have taken effect, oldest first.

Settle each with resolve or release before it expires: after that the key is
new, and a retry runs the handler again. ID is the one that the handler saw.`,
		Example: `  idemctl unknown
  idemctl unknown --json | jq -r '.[].id'`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return a.unknown(cmd.Context()) },
	}
}

func (a *app) unknown(ctx context.Context) error {
	st, err := a.openStore(ctx)
	if err != nil {
		return err
	}
	guard, err := a.newGuard(a.withProgress(st))
	if err != nil {
		return err
	}
	var entries []idempotency.Entry
	for e, err := range guard.UnknownKeys(ctx) {
		if err != nil {
			return err
		}
		entries = append(entries, e)
	}
	if len(entries) == 0 {
		return a.print([]entryJSON{}, [][]string{{"No key is unknown."}})
	}
	slices.SortFunc(entries, func(x, y idempotency.Entry) int { return x.Started.Compare(y.Started) })

	var list []entryJSON
	rows := [][]string{{"SCOPE", "METHOD", "KEY", "STARTED", "HOST", "EXPIRES IN", "ID"}}
	for _, e := range entries {
		list = append(list, newEntryJSON(e))
		rows = append(rows, []string{word(e.Scope), word(e.Method), word(e.Key), timestamp(e.Started), word(e.Host), roughly(e.ExpiresIn), e.ID})
	}
	return a.print(list, rows)
}
