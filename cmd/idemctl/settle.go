package main

import (
	"bufio"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/store"
)

// settlement is what release and resolve ask for.
type settlement struct {
	// The keys are one target, or else those that filter picks.
	target
	filter *filter

	verdict idempotency.Verdict
	// decide, if not nil, sets verdict and preview once the target has been looked at.
	decide func(idempotency.Entry) error
	// answers says that the verdict is final, so that no step runs afterwards.
	answers                   bool
	fails                     bool                    // that answer is an error
	keys                      [][]byte                // the servers', the current one first
	checkStore                func(store.Store) error // a further check, or nil
	preview                   [][]string
	question, questionForMany string

	yes, dryRun           bool
	claimStarted, keyFile string
	started               time.Time // claimStarted, if it is given
}

func (s *settlement) addFlags(cmd *cobra.Command) {
	cmd.Flags().BoolVarP(&s.yes, "yes", "y", false, "do not ask")
	cmd.Flags().BoolVarP(&s.dryRun, "dry-run", "n", false, "print what would be settled, and change nothing")
	cmd.Flags().StringVar(&s.claimStarted, "started", "", "act only on the attempt that started at this `TIME`, as it was listed")
	addIDFlag(cmd)
	addFilterFlags(cmd)
	addKeyFlag(cmd, &s.keyFile)
}

// parseSettlement reads the arguments and flags that release and resolve share.
func (a *app) parseSettlement(cmd *cobra.Command, args []string, s *settlement) error {
	now := time.Now()
	f, err := parseFilter(cmd, now)
	if err != nil {
		return err
	}
	named, pinned := len(args) > 0 || cmd.Flags().Changed("id"), cmd.Flags().Changed("started")
	onlyStep := f.byStep && len(f.conditions) == 1
	switch filtered := len(f.conditions) > 0 && (!named || !onlyStep); {
	case filtered && (named || pinned):
		return exitUsage.errorf("filters cannot go with SCOPE METHOD KEY or --started or --id, which name one key")
	case filtered && f.byStep && !f.byMethod:
		return exitUsage.errorf("--step needs SCOPE METHOD KEY or --id for one call, or --method for many")
	case filtered:
		s.filter = f
	case !named:
		return exitUsage.errorf("want SCOPE METHOD KEY, --id, or a filter such as --method; got 0 arguments")
	default:
		s.target, err = parseTarget(cmd, args)
		if err != nil {
			return err
		}
		s.started, err = parseTime(s.claimStarted, now)
		if pinned && err != nil {
			return exitUsage.errorf("--started must be a time as idemctl lists it, such as 2027-01-02T08:15:04.211Z")
		}
	}
	s.keys, err = a.loadKeys(s.keyFile)
	return err
}

func (a *app) releaseCommand() *cobra.Command {
	s := &settlement{
		verdict:         idempotency.NothingHappened(),
		question:        "Are you sure that this call had no effect, here or downstream? A retry will run it again.",
		questionForMany: "Are you sure that none of these calls had an effect, here or downstream? A retry will run each again.",
	}
	cmd := &cobra.Command{
		Use:   "release (SCOPE METHOD KEY | --id ID | FILTERS)",
		Short: "Free unknown keys whose calls had no effect",
		Long: `Free an unknown key, so that a retry runs the handler.

Do this only when you know that the call had no effect: otherwise it happens
twice. That includes the services that its handler calls, and an error such as
"connection refused" does not prove it: an earlier try may have got through.

It is refused until the key has been unknown for a whole lease, since its owner
may only be slow. It asks first, and prints an audit line.

A call that has steps stays listed, with the cause unfinished, and a retry skips the
finished ones. Once the call is older than its TTL they have expired, and no retry
can finish it, even after a release. It warns of both. A call that servers had given
up is resumed again.

` + targetHelp + "\n\n" + bulkHelp,
		Example: `  idemctl release shop pay.Payments/Charge order-17
  idemctl release shop pay.Payments/Charge order-17 --yes --started 2027-01-02T08:15:04.211Z
  idemctl release shop shop.Orders/Checkout order-17 --step charge
  idemctl release --method pay.Payments/Charge --cause error --since 08:10 --until 08:20 --dry-run`,
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := a.parseSettlement(cmd, args, s); err != nil {
				return err
			}
			return a.settle(cmd.Context(), s)
		},
	}
	s.addFlags(cmd)
	return cmd
}

var errNoTerminal = exitUsage.errorf("there is no terminal to ask for confirmation on; add --yes to go ahead without it")

func (a *app) settle(ctx context.Context, s *settlement) error {
	if !s.yes && !s.dryRun && !a.interactive {
		return errNoTerminal
	}
	settler, err := a.newSettler(ctx, s.keys)
	switch {
	case err != nil:
		return err
	case s.filter != nil:
		return a.settleMatching(ctx, s, settler)
	default:
		return a.settleOne(ctx, s, settler)
	}
}

// settleOne reads the key once and shows it to the operator. The verdict applies
// only to the claim that was shown, however long the operator takes to confirm.
func (a *app) settleOne(ctx context.Context, s *settlement, settler *settler) error {
	e, err := s.inspectToSettle(ctx, settler.dryRunGuard)
	switch {
	case err != nil:
		return err
	case e.State != idempotency.StateUnknown:
		return exitState.errorf("the key is %s, and only an unknown key can be settled", stateWord(e))
	case s.claimStarted != "" && !e.Started.Equal(s.started):
		return exitState.errorf("the key now belongs to an attempt that started at %s; find out what that one did", timestamp(e.Started))
	}
	if s.decide != nil {
		if err := s.decide(e); err != nil {
			return err
		}
	}
	question := s.question
	if !s.answers && e.Step != "" {
		question = "Are you sure that this step had no effect, here or downstream? A rerun of its call will run it again."
	} else if !s.answers && len(e.Steps) > 0 {
		question = "Are you sure that this call had no effect outside these steps? A retry will run all but them again."
	}
	if err := settler.checkVerdict(ctx, e, s.verdict); err != nil {
		return err
	}
	a.warn(settler, e, s.warnings(e))
	proceed, err := a.approve(s, settler, []entryJSON{newEntryJSON(e)}, append(entryRows(e), stepRows(e)...), question)
	if !proceed {
		return err
	}
	return settler.settle(ctx, e, s.verdict)
}

// approve reports whether to settle the keys in list, of which rows is the table.
// A dry run prints them instead.
func (a *app) approve(s *settlement, settler *settler, list []entryJSON, rows [][]string, question string) (bool, error) {
	if s.checkStore != nil {
		if err := s.checkStore(settler.store); err != nil {
			return false, err
		}
	}
	if len(s.preview) > 0 {
		rows = slices.Concat(rows, [][]string{nil}, s.preview)
	}
	switch {
	case s.dryRun:
		fmt.Fprintln(a.stderr, "dry run: nothing is changed")
		return false, a.print(list, rows)
	case s.yes:
		return true, nil
	}
	err := a.confirm(rows, question)
	return err == nil, err
}

// confirm shows rows, and fails unless the answer to the question is yes.
func (a *app) confirm(rows [][]string, question string) error {
	if err := writeTable(a.stderr, rows); err != nil {
		return err
	}
	fmt.Fprintf(a.stderr, "\n%s [y/N] ", question)
	line, _ := bufio.NewReader(a.stdin).ReadString('\n') // the end of the input is a no
	if answer := strings.ToLower(strings.TrimSpace(line)); answer != "y" && answer != "yes" {
		return exitDeclined.errorf("nothing was changed")
	}
	return nil
}
