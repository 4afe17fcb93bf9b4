package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"
)

// The guard's times are short, so that a fault of under a second outlasts them.
const (
	lease         = 300 * time.Millisecond
	grace         = 200 * time.Millisecond
	duplicateWait = 150 * time.Millisecond
	storeTimeout  = 250 * time.Millisecond

	// maxAbandoned is low, so that a stall of under a second reaches it.
	maxAbandoned = 8

	// patience bounds a step that ought to be quick even on a loaded machine.
	patience = 30 * time.Second
)

type storeKind string

const (
	onRedis    storeKind = "redis"
	onPostgres storeKind = "postgres"
	onTiered   storeKind = "tiered"
)

var storeKinds = []storeKind{onRedis, onPostgres, onTiered}

func (k storeKind) usesRedis() bool    { return k != onPostgres }
func (k storeKind) usesPostgres() bool { return k != onRedis }

// breakage is a deliberate flaw, which shows that the checks can fail.
type breakage string

const (
	breakOwnerCheck   breakage = "owner-check"
	breakUnsafePolicy breakage = "unsafe-policy"
	breakNoVoid       breakage = "no-void"
	breakLostContext  breakage = "lost-context"
	breakStepNames    breakage = "step-names"
	breakIgnoredError breakage = "ignored-error"
	breakIgnoredUndo  breakage = "ignored-undo"
)

var breakages = []breakage{breakOwnerCheck, breakUnsafePolicy, breakNoVoid, breakLostContext, breakStepNames, breakIgnoredError, breakIgnoredUndo}

type config struct {
	seed, seeds uint64
	duration    time.Duration
	stores      []storeKind
	broken      breakage
	losses      []topology // if any, their rounds are made instead
}

// parseFlags also writes its error to output.
func parseFlags(args []string, output io.Writer) (config, error) {
	cfg := config{stores: storeKinds}
	flags := flag.NewFlagSet("torture", flag.ContinueOnError)
	flags.SetOutput(output)
	flags.Uint64Var(&cfg.seed, "seed", 1, "the first seed")
	flags.Uint64Var(&cfg.seeds, "seeds", 1, "how many consecutive seeds to run and add up")
	flags.DurationVar(&cfg.duration, "duration", 30*time.Second, "time under faults for each seed, shared among the stores;\nwith -losses, for each round")
	flags.Func("stores", "a comma-separated `list` (default redis,postgres,tiered)", func(list string) (err error) {
		cfg.stores, err = listOf(storeKinds, list)
		return err
	})
	flags.Func("losses", "make Redis lose records instead: all, or a `list` from "+fmt.Sprint(topologies), func(list string) (err error) {
		cfg.losses = topologies
		if list != "all" {
			cfg.losses, err = listOf(topologies, list)
		}
		return err
	})
	flags.Func("break", "a deliberate `flaw`: owner-check (the store ignores versions), unsafe-policy\n"+
		"(WithRerun without Complete), no-void (the bank accepts an attempt that it has denied),\n"+
		"step-names (steps are named anew on each run), ignored-error (a handler goes on after a step's error),\n"+
		"ignored-undo (an undo that has failed reports success)\n"+
		"or lost-context (a handler makes its downstream calls without its context);\n"+
		"with -losses: no-notice, no-put-back or no-date",
		func(name string) (err error) {
			cfg.broken, err = oneOf(slices.Concat(breakages, lossBreakages), name)
			return err
		})
	err := flags.Parse(args)
	switch {
	case err != nil:
		return cfg, err
	case flags.NArg() > 0:
		err = fmt.Errorf("unexpected argument %q", flags.Arg(0))
	case cfg.seeds == 0 || cfg.duration <= 0:
		err = errors.New("-seeds and -duration must be positive")
	case cfg.broken != "" && slices.Contains(lossBreakages, cfg.broken) != (len(cfg.losses) > 0):
		err = fmt.Errorf("-break %s does not apply to this kind of run; see -losses", cfg.broken)
	default:
		return cfg, nil
	}
	fmt.Fprintln(output, err)
	return cfg, err
}

func listOf[T ~string](known []T, list string) (chosen []T, _ error) {
	for name := range strings.SplitSeq(list, ",") {
		one, err := oneOf(known, name)
		if err != nil {
			return nil, err
		}
		chosen = append(chosen, one)
	}
	return chosen, nil
}

func oneOf[T ~string](known []T, name string) (T, error) {
	if !slices.Contains(known, T(name)) {
		return "", fmt.Errorf("%q is not one of %v", name, known)
	}
	return T(name), nil
}
