package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/user"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/store"
)

// settlement is what release and resolve ask for.
type settlement struct {
	identity
	verdict      idempotency.Verdict
	encryption   []idempotency.Option
	vet          func(store.Store) error // a further check, or nil
	preview      [][]string
	question     string
	yes          bool
	claimStarted string
}

func (s *settlement) addFlags(cmd *cobra.Command) {
	cmd.Flags().BoolVarP(&s.yes, "yes", "y", false, "do not ask")
	cmd.Flags().StringVar(&s.claimStarted, "started", "", "act only on the attempt that started at this `TIME`, as it was listed")
}

func (a *app) releaseCommand() *cobra.Command {
	s := &settlement{
		verdict:  idempotency.NothingHappened(),
		question: "Are you sure that this call had no effect? A retry will run it again.",
	}
	cmd := &cobra.Command{
		Use:   "release SCOPE METHOD KEY",
		Short: "Free an unknown key whose call had no effect",
		Long: `Free an unknown key, so that a retry runs the handler.

Do this only when you know that the call had no effect: otherwise it happens
twice. It is refused until the key has been unknown for a whole lease, since its
owner may only be slow. It asks first, and prints an audit line.`,
		Example: `  idemctl release shop pay.Payments/Charge order-17
  idemctl release shop pay.Payments/Charge order-17 --yes --started 2027-01-02T08:15:04.211Z`,
		Args: identityArgs,
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if s.identity, err = parseIdentity(args); err != nil {
				return err
			}
			return a.settle(cmd.Context(), s)
		},
	}
	s.addFlags(cmd)
	return cmd
}

// settle looks at the key once. The operator confirms that look, and the verdict
// applies to it alone, however long the answer takes.
func (a *app) settle(ctx context.Context, s *settlement) error {
	if !s.yes && !a.interactive {
		return exitUsage.errorf("there is no terminal to ask for confirmation on; add --yes to go ahead without it")
	}
	started, err := time.Parse(time.RFC3339, s.claimStarted)
	if err != nil && s.claimStarted != "" {
		return exitUsage.errorf("--started must be a time as idemctl lists it, such as 2027-01-02T08:15:04.211Z")
	}
	st, err := a.openStore(ctx)
	if err != nil {
		return err
	}
	guard, err := a.newGuard(st, append(s.encryption, idempotency.WithAuditLog(a.auditLog()))...)
	if err != nil {
		return err
	}
	e, err := s.inspect(ctx, guard)
	switch {
	case err != nil:
		return err
	case e.State != idempotency.StateUnknown:
		return exitState.errorf("the key is %s, and only an unknown key can be settled", e.State)
	case s.claimStarted != "" && !e.Started.Equal(started):
		return exitState.errorf("the key now belongs to an attempt that started at %s; find out what that one did", timestamp(e.Started))
	}
	if err := a.rehearse(ctx, st, e, s); err != nil {
		return err
	}
	if !s.yes {
		if err := a.confirm(e, s); err != nil {
			return err
		}
	}

	switch err := guard.Settle(ctx, e, s.verdict); {
	case errors.Is(err, idempotency.ErrNotUnknown):
		return exitState.errorf("the key changed after it was looked at, so nothing was done; see idemctl show")
	case err != nil:
		return fmt.Errorf("%w; the change may or may not have been made, see idemctl show", err)
	}
	return nil
}

// dryRun is a store that accepts every write and makes none.
type dryRun struct{ store.Store }

func (dryRun) Put(_ context.Context, _ store.ID, _ store.Version, next store.Record) (store.Record, error) {
	return next, nil
}

// rehearse finds what would refuse the verdict, before anybody is asked about it.
func (a *app) rehearse(ctx context.Context, st store.Store, e idempotency.Entry, s *settlement) error {
	guard, err := a.newGuard(dryRun{st})
	if err != nil {
		return err
	}
	switch err := guard.Settle(ctx, e, s.verdict); {
	case errors.Is(err, idempotency.ErrTooEarly):
		return exitTooEarly.errorf("%w", errors.Unwrap(err))
	case err != nil:
		return exitUsage.errorf("%w", errors.Unwrap(err))
	case s.vet != nil:
		return s.vet(st)
	}
	return nil
}

func (a *app) confirm(e idempotency.Entry, s *settlement) error {
	if err := writeTable(a.stderr, append(entryRows(e), s.preview...)); err != nil {
		return err
	}
	fmt.Fprintf(a.stderr, "\n%s [y/N] ", s.question)
	line, _ := bufio.NewReader(a.stdin).ReadString('\n') // the end of the input is a no
	if answer := strings.ToLower(strings.TrimSpace(line)); answer != "y" && answer != "yes" {
		return exitDeclined.errorf("nothing was changed")
	}
	return nil
}

// auditLog writes a server's kind of audit line to stdout, and adds who acted.
func (a *app) auditLog() *slog.Logger {
	var handler slog.Handler = slog.NewTextHandler(a.stdout, nil) // which escapes as Go does
	if a.json {
		escape := func(_ []string, attr slog.Attr) slog.Attr {
			if attr.Value.Kind() == slog.KindString {
				attr.Value = slog.StringValue(text(attr.Value.String()))
			}
			return attr
		}
		handler = slog.NewJSONHandler(a.stdout, &slog.HandlerOptions{ReplaceAttr: escape})
	}
	name := "uid " + strconv.Itoa(os.Getuid()) // a container's user may have no name
	if u, err := user.Current(); err == nil {
		name = u.Username
	}
	logger := slog.New(handler).With("user", name)
	if invoker := a.getenv("SUDO_USER"); invoker != "" {
		logger = logger.With("sudo_user", invoker)
	}
	return logger
}
