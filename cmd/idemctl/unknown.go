package main

import (
	"context"
	"time"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency"
)

func (a *app) unknownCommand() *cobra.Command {
	var keyFile string
	cmd := &cobra.Command{
		Use:   "unknown [FILTERS]",
		Short: "List the keys whose outcome is unknown",
		Long: `List the keys whose call may or may not have taken effect, oldest first.

NEEDS is "server" while servers are resuming the call, and otherwise "operator".
Settle each of those with resolve or release before it expires: after that the key
is new, and a retry runs the handler again. ID is the one that the handler saw.
ERROR is what it returned, cut short; show and --json have all of it. A line with
a STEP is that step of the call: settle it before the call's own line. CAUSE is:

  crash        the server died, froze or lost the store
  error        the handler's error says only that something broke
  doubt        the handler returned OutcomeUnknown, a step or a downstream call is in
               doubt, or a rerun could contradict an earlier run
  cancelled    the handler failed after its context had ended
  panic        the handler panicked
  forgotten    a retry found no record, and the store may have lost it
  rolled_back  the handler succeeded, but its transaction did not commit
  unfinished   the call has finished steps, and any retry goes on from there
  unreadable   STEP is NAME%fix1: resolve it with the result that NAME is to give

` + timeHelp + "\n\n" + keysHelp,
		Example: `  idemctl unknown
  idemctl unknown --method pay.Payments/Charge --cause error --since 2h
  idemctl unknown --json | jq -r '.[].id'`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			f, err := parseFilter(cmd, time.Now())
			if err != nil {
				return err
			}
			return a.unknown(cmd.Context(), f, keyFile)
		},
	}
	addFilterFlags(cmd)
	addKeyFlag(cmd, &keyFile)
	return cmd
}

func (a *app) unknown(ctx context.Context, f *filter, keyFile string) error {
	keys, err := a.loadKeys(keyFile)
	if err != nil {
		return err
	}
	st, err := a.openStore(ctx)
	if err != nil {
		return err
	}
	guard, err := a.newGuard(a.withProgress(st), idempotency.WithDecryptionKeys(keys...))
	if err != nil {
		return err
	}
	switch entries, err := a.listUnknown(ctx, guard, f); {
	case err != nil:
		return err
	case len(entries) > 0:
		defer a.suggestCorrections(entries)
		return a.print(unknownList(entries))
	case len(f.conditions) > 0:
		return a.print([]entryJSON{}, [][]string{{"No unknown key meets the filters."}})
	default:
		return a.print([]entryJSON{}, [][]string{{"No key is unknown."}})
	}
}

// unknownList returns unknown keys for --json and as a table.
func unknownList(entries []idempotency.Entry) (list []entryJSON, rows [][]string) {
	rows = [][]string{{"SCOPE", "METHOD", "KEY", "STEP", "STARTED", "HOST", "NEEDS", "EXPIRES IN", "ID", "CAUSE", "ERROR"}}
	for _, e := range entries {
		list = append(list, newEntryJSON(e))
		rows = append(rows, []string{word(e.Scope), formatMethod(e.Method, word), word(e.Key), cell(e.Step), timestamp(e.Started), word(e.Host),
			needs(e), roughly(e.ExpiresIn), e.ID, word(string(e.Cause)), errorCell(e)})
	}
	return list, rows
}

// markResumedSteps gives each step among entries its call's Resumable and GaveUp, since only
// a run of the call goes on with a step.
func markResumedSteps(ctx context.Context, guard *idempotency.Guard, entries []idempotency.Entry) error {
	calls := map[identity]idempotency.Entry{}
	for _, e := range entries {
		if e.Step == "" {
			calls[identity{e.Scope, e.Method, e.Key}] = e
		}
	}
	for i, e := range entries {
		id := identity{e.Scope, e.Method, e.Key}
		if _, listed := calls[id]; !listed { // It is running, or a filter has left it out.
			call, err := guard.Inspect(ctx, e.Scope, e.Method, e.Key)
			if err != nil {
				return err
			}
			calls[id] = call
		}
		entries[i].Resumable, entries[i].GaveUp = calls[id].Resumable, calls[id].GaveUp
	}
	return nil
}
