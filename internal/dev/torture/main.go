package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"
	"time"

	"github.com/redis/go-redis/v9/logging"
)

const (
	exitViolation = 1
	exitFailure   = 2
)

func main() {
	logging.Disable()       // go-redis would report every injected fault.
	debug.SetGCPercent(400) // The heaps are small, so the default collects all the time.
	if spec, ok := os.LookupEnv(serverEnv); ok {
		os.Exit(serverMain(spec))
	}
	if os.Getenv(resumerEnv) != "" {
		os.Exit(resumerMain())
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	status := command(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	os.Exit(status)
}

// command returns the exit status, once every child has gone.
func command(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	cfg, err := parseFlags(args, stderr)
	if errors.Is(err, flag.ErrHelp) {
		return 0
	}
	if err != nil {
		return exitFailure
	}
	if len(cfg.losses) > 0 {
		return lossCommand(ctx, cfg, stdout, stderr)
	}
	rep, err := torture(ctx, cfg, stderr)
	rep.print(stdout)
	if err != nil {
		fmt.Fprintln(stderr, "torture:", err)
	}
	switch {
	case len(rep.violations) > 0:
		return exitViolation
	case err != nil:
		return exitFailure
	default:
		return 0
	}
}

// torture makes a round for each seed and store. After an error, the report
// holds the rounds that were checked.
func torture(ctx context.Context, cfg config, progress io.Writer) (*report, error) {
	rep := &report{}
	share := cfg.duration / time.Duration(len(cfg.stores))
	for i := range cfg.seeds {
		for _, kind := range cfg.stores {
			r := &round{seed: cfg.seed + i, kind: kind, duration: share, broken: cfg.broken}
			start := time.Now()
			err := r.run(ctx)
			if err == nil {
				rep.add(r)
				fmt.Fprintf(progress, "%v: %d calls, %d faults, %d violations in %v\n", r,
					r.counts.get(rowCalls), r.counts.sum(faultRows), len(r.violations), time.Since(start).Round(time.Second/10))
				err = r.didRealWork()
			}
			if ctx.Err() != nil {
				// Ctrl-C reaches the children too, so err may only say that one died.
				return rep, context.Cause(ctx)
			}
			if err != nil {
				return rep, fmt.Errorf("%v: %w", r, err)
			}
		}
	}
	return rep, nil
}
