// Command idemctl lists, inspects and settles idempotency keys, and looks after
// the Redis or PostgreSQL that holds them. Its help text is its reference, and
// docs/operations.md is the runbook.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"time"

	"github.com/redis/go-redis/v9/logging"
	"github.com/spf13/cobra"
	"golang.org/x/term"
)

func main() {
	logging.Disable() // each failure is also an error, which is reported once
	a := &app{
		stdin: os.Stdin, stdout: os.Stdout, stderr: os.Stderr, getenv: os.Getenv,
		interactive:   term.IsTerminal(int(os.Stdin.Fd())),
		progressEvery: 2 * time.Second,
	}
	os.Exit(int(a.run(context.Background(), os.Args[1:])))
}

// app is one run of the command.
type app struct {
	stdin          io.Reader
	stdout, stderr io.Writer
	getenv         func(string) string
	interactive    bool
	progressEvery  time.Duration

	redisURL, postgresURL string
	prefix, schema, table string
	timeout               time.Duration
	json                  bool

	started bool // the command line was understood
	closers []func()
}

const rootHelp = `Find and settle idempotency keys whose outcome is unknown, and look after their store.

There is no default store. Name it with a flag, or in the environment, which
keeps a password out of the process list:

  IDEMCTL_REDIS     redis://:password@host:6379/0   rediss:// for TLS
    Cluster         redis://:password@node:6379     any node; more with ?addr=
    Sentinel        redis://sentinel:26379?master_name=main&password=...
  IDEMCTL_POSTGRES  postgres://user:password@host/db, or "host=... dbname=..."

Percent-encode any @ / ? # % & in a URL's password. With Sentinel, a password before
the host is the sentinel's own. Either flag sets both variables aside. Given both
stores, PostgreSQL decides and Redis is taken to be its cache. During a tiered.Move,
run idemctl on each store in turn; in the old one, moved keys show as running.

METHOD is /pkg.Service/Method, pkg.Service/Method or pkg.Service.Method, or an
operation such as /orders/ship. Any other name goes in double quotes: '"ship"'.

A scope, key or step with unusual characters is printed in double quotes, with Go's
escapes. To give it back, keep those quotes: '"line\nbreak"'. A script can pass on
what --json gives as it is. A nested step is outer/inner, with %2F and %25 for a slash
and a percent sign in a name.

Exit codes:
  0  success
  1  the store failed or could not be reached; show tells whether a change was made
  2  bad arguments, files or encryption keys, or no way to ask for confirmation
  3  show: there is no record; release, resolve: a key is not unknown or has
     changed, or none meets the filters; cancel: the key was not cancelled
  4  release: too early, because a key's owner may only be slow
  5  the answer to the question was not yes
  6  check: the store is not safe`

const rootExample = `  export IDEMCTL_REDIS=redis://redis.internal:6379
  idemctl unknown
  idemctl resolve shop pay.Payments/Charge order-17 -d api.binpb --response '{"id": "ch_1"}'
  idemctl release shop pay.Payments/Charge order-18
  idemctl release --method pay.Payments/Charge --cause error --since 08:10 --until 08:20 --dry-run`

func (a *app) rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use: "idemctl", Long: rootHelp, Example: rootExample,
		SilenceErrors: true, SilenceUsage: true,
		PersistentPreRunE: a.configure,
	}
	// The environment is read later: as a default, --help would print it.
	flags := root.PersistentFlags()
	flags.StringVar(&a.redisURL, "redis", "", "Redis `URL` ($IDEMCTL_REDIS)")
	flags.StringVar(&a.postgresURL, "postgres", "", "PostgreSQL `URL` ($IDEMCTL_POSTGRES)")
	flags.StringVar(&a.prefix, "prefix", "idem:", "the servers' Redis key prefix ($IDEMCTL_PREFIX)")
	flags.StringVar(&a.schema, "schema", "", "the servers' PostgreSQL schema, if not on the search path ($IDEMCTL_SCHEMA)")
	flags.StringVar(&a.table, "table", "idempotency_records", "the servers' PostgreSQL table ($IDEMCTL_TABLE)")
	flags.DurationVar(&a.timeout, "timeout", 10*time.Second, "limit on connecting, and on reading or writing a record or a page")
	flags.BoolVar(&a.json, "json", false, "print JSON")
	root.AddCommand(a.unknownCommand(), a.showCommand(), a.releaseCommand(), a.resolveCommand(), a.cancelCommand(),
		a.statsCommand(), a.checkCommand(), a.migrateCommand(), a.sweepCommand())
	return root
}

// configure fills in what the flags leave to the environment.
func (a *app) configure(cmd *cobra.Command, args []string) error {
	if cmd.Name() == "help" && slices.ContainsFunc(args, credentials.MatchString) {
		return errors.New("an address is not a help topic") // cobra would print it
	}
	if err := cmd.ValidateFlagGroups(); err != nil { // cobra checks them only after this hook
		return err
	}
	given := cmd.Flags().Changed
	// Otherwise --redis would lose to a PostgreSQL left in the environment.
	if !given("redis") && !given("postgres") {
		a.redisURL, a.postgresURL = a.getenv("IDEMCTL_REDIS"), a.getenv("IDEMCTL_POSTGRES")
	}
	fromEnv := func(setting *string, flag, variable string) {
		if value := a.getenv(variable); value != "" && !given(flag) {
			*setting = value
		}
	}
	fromEnv(&a.prefix, "prefix", "IDEMCTL_PREFIX")
	fromEnv(&a.schema, "schema", "IDEMCTL_SCHEMA")
	fromEnv(&a.table, "table", "IDEMCTL_TABLE")
	if a.timeout < time.Millisecond {
		return fmt.Errorf("--timeout %v is under a millisecond", a.timeout)
	}
	a.started = true
	return nil
}

// credentials matches from where a password may start. The parser's errors quote
// arguments, and a misplaced one may be an address.
var credentials = regexp.MustCompile(`(?is)(://|password\s*=).*`)

func (a *app) run(ctx context.Context, args []string) exitCode {
	root := a.rootCommand()
	root.SetArgs(args)
	root.SetOut(a.stdout)
	root.SetErr(a.stderr)
	cmd, err := root.ExecuteContextC(ctx)
	for _, closer := range slices.Backward(a.closers) {
		closer()
	}
	if err == nil {
		return exitOK
	}
	if !a.started {
		err = exitUsage.errorf("%s; see %s --help", credentials.ReplaceAllString(err.Error(), "$1..."), cmd.CommandPath())
	}
	fmt.Fprintln(a.stderr, "idemctl:", oneLine(err.Error()))
	return codeOf(err)
}

// exitCode is how a run ended. rootHelp documents each.
type exitCode int

const (
	exitOK exitCode = iota
	exitStore
	exitUsage
	exitState
	exitTooEarly
	exitDeclined
	exitUnsafe
)

type exitError struct {
	error
	code exitCode
}

func (c exitCode) errorf(format string, args ...any) error {
	return &exitError{fmt.Errorf(format, args...), c}
}

func codeOf(err error) exitCode {
	if coded, ok := errors.AsType[*exitError](err); ok {
		return coded.code
	} else if err != nil {
		return exitStore
	}
	return exitOK
}
