package main

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/skip"
)

// cancellation is cancel's command line.
type cancellation struct {
	descriptors        descriptorFlags
	firstSent, keyFile string
	ttl                time.Duration
	operation, yes     bool
}

func (a *app) cancelCommand() *cobra.Command {
	c := new(cancellation)
	cmd := &cobra.Command{
		Use:   "cancel SCOPE METHOD KEY --first-sent TIME --ttl DURATION (-d FILE | --operation)",
		Short: "Make sure that a key which has not run never will",
		Long: `Cancel a key that has not run, so that a delayed call gets KEY_CANCELLED.

A call that has begun is not stopped or undone. Its key is shown, and the exit
code is 3. A key that the store may have forgotten becomes unknown instead: one
first sent more than --ttl ago, or before Redis lost records.

A misspelt scope, method or key is a key that has not run, so copy them exactly.
The method is checked against the descriptor set. Options that the servers give in
Go cannot be seen from here: make sure that they guard the method. Under WithName,
METHOD is the name of the records, and --response-of is the method itself.

Prefer the servers' KeyService during a tiered.Move, since idemctl sees one store, and on
Redis, where only a running server can put a lost cancellation back.

` + timeHelp + "\n\n" + keysHelp,
		Example: `  idemctl cancel shop pay.Payments/Charge order-17 -d api.binpb --first-sent '20m ago' --ttl 24h
  idemctl cancel orders /orders/ship msg-4 --operation --first-sent 08:10 --ttl 72h`,
		Args: cobra.ExactArgs(3),
		RunE: func(cmd *cobra.Command, args []string) error { return a.cancel(cmd.Context(), args, c) },
	}
	flags := cmd.Flags()
	flags.StringVar(&c.firstSent, "first-sent", "", "when the key was first sent, or an earlier `TIME`")
	flags.DurationVar(&c.ttl, "ttl", 0, "the method's TTL on the servers; needed unless the descriptor sets one")
	flags.BoolVar(&c.operation, "operation", false, "METHOD is an operation of Do or an HTTP route, which no descriptor has")
	flags.BoolVarP(&c.yes, "yes", "y", false, "do not ask")
	c.descriptors.add(cmd)
	addKeyFlag(cmd, &c.keyFile)
	cmd.MarkFlagsOneRequired("first-sent")
	cmd.MarkFlagsOneRequired("descriptor-set", "operation")
	cmd.MarkFlagsMutuallyExclusive("descriptor-set", "operation")
	return cmd
}

func (a *app) cancel(ctx context.Context, args []string, c *cancellation) error {
	id, err := parseIdentity(args)
	if err != nil {
		return err
	}
	// Either would name a key that has not run. The guard itself tries a key without its spaces.
	for i, name := range []string{"SCOPE", "METHOD"} {
		if args[i] != strings.TrimSpace(args[i]) {
			return exitUsage.errorf("%s has white space around it; remove that, or if it belongs there, give '%s'", name, quote(args[i]))
		}
	}
	firstSent, err := parseTime(c.firstSent, time.Now())
	if err != nil {
		return exitUsage.errorf("--first-sent %w", err)
	}
	ttl, err := c.ttlOf(id.method)
	if err != nil {
		return err
	}
	if !c.yes && !a.interactive {
		return errNoTerminal
	}
	guard, err := a.newCanceller(ctx, id.method, ttl, c.keyFile)
	if err != nil {
		return err
	}
	if !c.yes {
		rows := [][]string{{"scope", word(id.scope)}, {"method", formatMethod(id.method, word)}, {"key", word(id.key)},
			{"first sent", timestamp(firstSent)}, {"ttl", ttl.String()}}
		if err := a.confirm(rows, "Cancel this key if it has not run? That cannot be changed."); err != nil {
			return err
		}
	}

	e, err := guard.Cancel(ctx, id.scope, id.method, id.key, idempotency.WithFirstSent(firstSent))
	switch code := status.Code(err); {
	case code == codes.InvalidArgument, code == codes.FailedPrecondition:
		return exitUsage.errorf("%s", status.Convert(err).Message())
	case err != nil:
		return err
	}
	if err := a.print(newEntryJSON(e), slices.Concat(entryRows(e), stepRows(e))); err != nil || e.Cancelled() {
		return err
	}
	return exitState.errorf("the key is %s, so it was not cancelled", stateWord(e))
}

// ttlOf fails if the descriptor set shows that the method is not guarded.
func (c *cancellation) ttlOf(method string) (time.Duration, error) {
	p := &policy.Policy{Settings: policy.Defaults}
	if !c.operation {
		set, err := c.descriptors.load()
		if err != nil {
			return 0, err
		}
		if set == nil {
			return 0, exitUsage.errorf("--descriptor-set names no file; %s", descriptorHint)
		}
		md, err := set.methodOf(method)
		if err != nil {
			return 0, err
		}
		p = new(policy.Set).Resolve(cmp.Or(set.method, method), dynamicpb.NewMessage(md.Input()))
		if p.Off || md.IsStreamingClient() {
			return 0, exitUsage.errorf("%s is not guarded, so cancelling a key would not keep it from running", word(method))
		}
	}
	// Under a guess that is too long, a key whose answer has expired would be cancelled.
	if c.ttl == 0 && p.TTL == policy.Defaults.TTL {
		return 0, exitUsage.errorf("give --ttl, the method's TTL on the servers, which is 24h unless they set another")
	}
	return cmp.Or(c.ttl, p.TTL), nil
}

// newCanceller returns a guard that knows the method. Its store watches for losses as a server's
// does, since a key that Redis has lost must not be taken for one that has not run.
func (a *app) newCanceller(ctx context.Context, method string, ttl time.Duration, keyFile string) (*idempotency.Guard, error) {
	keys, err := a.loadKeys(keyFile)
	if err != nil {
		return nil, err
	}
	st, err := a.openStoreSkipping(ctx, skip.Probe)
	if err != nil {
		return nil, err
	}
	// The record holds nothing secret, so it is left in the clear, where no wrong key can spoil it.
	guard, err := a.newGuard(st, idempotency.WithTTL(ttl), idempotency.WithDecryptionKeys(keys...),
		idempotency.WithAuditLog(a.auditLog()), idempotency.WithLogger(slog.New(slog.DiscardHandler)))
	if err != nil {
		return nil, exitUsage.errorf("%w", err)
	}
	a.closers = append(a.closers, func() {
		ctx, cancel := context.WithTimeout(ctx, a.timeout)
		defer cancel()
		_ = guard.Close(ctx) // A claim that is left behind ends with its lease.
	})
	_, err = guard.Check(nil, method)
	return guard, err
}
