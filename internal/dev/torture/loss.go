package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/idempotency/idempotency/internal/wait"
)

// The flaws of a loss round each take away one part of the defence.
const (
	breakNotice  breakage = "no-notice"
	breakPutBack breakage = "no-put-back"
	breakDate    breakage = "no-date"
)

var lossBreakages = []breakage{breakNotice, breakPutBack, breakDate}

// maxShown is how many of a loss round's violations are described, and how many ledger
// entries for each call and step.
const maxShown = 5

// phase is the unit of a loss round's times.
const phase = 600 * time.Millisecond

// lossRound is one seeded schedule of losses under load, with the guard, the store
// and the driver all on their default settings.
type lossRound struct {
	topology topology
	seed     uint64
	duration time.Duration
	// serversDie says that servers also stop and start. Otherwise they only freeze.
	serversDie bool
	broken     breakage

	fleet  fleet
	ledger ledger

	events                                                      atomic.Int64
	keys, doubleRuns, wrongAnswers, notRun, unknown, stepReruns int
	// violations describes each call that is counted in doubleRuns, wrongAnswers or notRun.
	violations []string
}

// lossCommand makes two rounds for each seed and topology, and returns the exit status.
func lossCommand(ctx context.Context, cfg config, stdout, stderr io.Writer) int {
	const format = "%-12s%4v  %-9s%7v%8v%13v%15v%9v%9v%19v\n"
	fmt.Fprintf(stdout, format, "redis", "seed", "servers", "events", "keys", "double runs", "wrong answers", "not run", "unknown", "reruns with steps")
	status := 0
	for i := range cfg.seeds {
		for _, t := range cfg.losses {
			for _, serversDie := range []bool{false, true} {
				r := &lossRound{topology: t, seed: cfg.seed + i, duration: cfg.duration, serversDie: serversDie, broken: cfg.broken}
				fate := map[bool]string{false: "live", true: "replaced"}[serversDie]
				if err := r.run(ctx); err != nil {
					fmt.Fprintf(stderr, "torture: %s, seed %d, servers %s: %v\n", t, r.seed, fate, err)
					return max(status, exitFailure)
				}
				fmt.Fprintf(stdout, format, t, r.seed, fate, r.events.Load(), r.keys, r.doubleRuns, r.wrongAnswers, r.notRun, r.unknown, r.stepReruns)
				for _, v := range r.violations[:min(len(r.violations), maxShown)] {
					fmt.Fprintf(stderr, "torture: %s, seed %d, servers %s: %s\n", t, r.seed, fate, v)
					status = exitViolation
				}
			}
		}
	}
	return status
}

func (r *lossRound) run(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, r.duration+6*patience, errors.New("the round took too long"))
	defer cancel()
	dir, err := os.MkdirTemp("", "idempotency-ledger-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	r.ledger = ledger(dir)

	redis, err := startForgetful(r.topology)
	if err != nil {
		return err
	}
	defer redis.close()
	defer r.fleet.close()
	if err := r.fleet.listen(serverSpec{Forgetful: &redis.address, Ledger: r.ledger, Broken: r.broken}); err != nil {
		return err
	}
	if err := r.fleet.startTogether(ctx); err != nil {
		return err
	}
	var addrs []string
	for _, s := range r.fleet.slots {
		addrs = append(addrs, s.addr)
	}
	load, err := startLossLoad(ctx, addrs, r.serversDie)
	if err != nil {
		return err
	}
	err = r.applyFaults(ctx, redis, load)
	calls := load.stop(err != nil)
	if err != nil {
		return err
	}
	return r.examine(ctx, addrs, calls)
}

// applyFaults disturbs Redis and the servers at once, and then waits for new keys to flow.
func (r *lossRound) applyFaults(ctx context.Context, redis *forgetful, load *lossLoad) error {
	// Some calls have their replies dropped, so that they are still retrying at the loss.
	redisEvents := make([]lossEvent, len(redis.events))
	for i, event := range redis.events {
		redisEvents[i] = func(ctx context.Context, rng *rand.Rand) error {
			load.dropping.Store(true)
			defer load.dropping.Store(false)
			return errors.Join(sleepUpTo(ctx, rng, phase/2), event(ctx, rng))
		}
	}
	var tracks errgroup.Group
	for stream, events := range [][]lossEvent{redisEvents, r.serverEvents()} {
		tracks.Go(func() error { return r.play(ctx, rand.New(rand.NewPCG(r.seed, uint64(stream))), events) })
	}
	if err := tracks.Wait(); err != nil {
		return err
	}
	if r.serversDie {
		// The last loss finds the first servers gone, so that only dates can cover their keys.
		if err := errors.Join(r.replaceAll(ctx, stopGracefully), redis.flush(ctx, rand.New(rand.NewPCG(r.seed, 0)))); err != nil {
			return err
		}
	}
	if err := load.awaitNewKeys(ctx); err != nil {
		return err
	}
	load.mustRun.Store(true)
	return wait.Sleep(ctx, phase)
}

// play makes events in seeded orders, until the round's time is up and each has come once.
func (r *lossRound) play(ctx context.Context, rng *rand.Rand, events []lossEvent) error {
	for end := time.Now().Add(r.duration); time.Now().Before(end); {
		for _, i := range rng.Perm(len(events)) {
			if err := errors.Join(sleepUpTo(ctx, rng, 3*phase), events[i](ctx, rng)); err != nil {
				return err
			}
			r.events.Add(1)
		}
	}
	return nil
}

func (r *lossRound) serverEvents() []lossEvent {
	anySlot := func(rng *rand.Rand) *slot { return r.fleet.slots[rng.IntN(fleetSize)] }
	freeze := func(ctx context.Context, rng *rand.Rand) error {
		proc := anySlot(rng).proc
		proc.Pause()
		defer proc.Resume()
		return sleepUpTo(ctx, rng, 6*phase)
	}
	if !r.serversDie {
		return []lossEvent{freeze, freeze}
	}
	return []lossEvent{
		freeze,
		func(ctx context.Context, rng *rand.Rand) error {
			return r.fleet.replace(ctx, stopGracefully, anySlot(rng))
		},
		func(ctx context.Context, rng *rand.Rand) error {
			return r.fleet.replace(ctx, syscall.SIGKILL, anySlot(rng))
		},
		func(ctx context.Context, _ *rand.Rand) error { return r.replaceAll(ctx, syscall.SIGKILL) },
	}
}

func (r *lossRound) replaceAll(ctx context.Context, sig syscall.Signal) error {
	if err := r.fleet.stop(ctx, sig, r.fleet.slots...); err != nil {
		return err
	}
	return r.fleet.startTogether(ctx)
}

// examine has a new process retry every key that is protected, and counts effects.
func (r *lossRound) examine(ctx context.Context, addrs []string, calls []*lossCall) error {
	var retries []*lossCall
	for _, c := range calls {
		if c.Key != "" && (c.dated || !r.serversDie) {
			retries = append(retries, c)
		}
	}
	replies, err := resumeElsewhere(ctx, addrs, retries)
	if err != nil {
		return err
	}
	for i, c := range retries {
		switch last := replies[i]; {
		case last.historyLost():
			r.unknown++
		case last.Receipt == "" && c.mustFinish():
			r.violate(&r.notRun, c, "retries did not finish it: "+last.Unknown)
		case last.Receipt == "" && r.serversDie:
			r.unknown++
		case last.Receipt == "" && c.receipt == "":
			r.unknown++ // It met the loss before it had an answer.
		case c.receipt == "":
			c.receipt = last.Receipt
		case last.Receipt != c.receipt:
			r.violate(&r.wrongAnswers, c, fmt.Sprintf("its last retry got %+v", last))
		}
	}
	for _, c := range calls {
		if c.Op.hasSteps() {
			if err := r.examineSteps(c); err != nil {
				return err
			}
			continue
		}
		effects, err := r.ledger.history(c.Op)
		if err != nil {
			return err
		}
		if len(effects) > 1 {
			r.violate(&r.doubleRuns, c, "it ran twice")
		}
		if c.mustRun && len(effects) == 0 {
			r.violate(&r.notRun, c, "it began after the last loss, and did not run")
		}
	}
	r.keys = len(calls)
	if r.keys == r.unknown {
		return errors.New("it did no real work")
	}
	return nil
}

// violate counts a violation, and describes it with what the ledger has on the call.
func (r *lossRound) violate(count *int, c *lossCall, what string) {
	*count++
	text := fmt.Sprintf("operation %d, key %q: %s\n\tits first receipt is %q, and its first call ended with %v", c.Op, c.Key, what, c.receipt, c.err)
	ids := []opID{c.Op}
	for i := range stepNames {
		ids = append(ids, stepOf(c.Op, i))
	}
	for i, id := range ids {
		h, _ := r.ledger.history(id) // The checks report a ledger that cannot be read.
		for _, e := range h[:min(len(h), maxShown)] {
			text += fmt.Sprintf("\n\t%s: %v", append([]string{"call"}, stepNames[:]...)[i], e)
		}
	}
	r.violations = append(r.violations, text)
}
