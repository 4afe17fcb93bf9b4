package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
	"time"

	"github.com/idempotency/idempotency/internal/wait"
)

// The flaws of a loss round each take away one part of the defence.
const (
	breakNotice  breakage = "no-notice"
	breakPutBack breakage = "no-put-back"
	breakDate    breakage = "no-date"
)

var lossBreakages = []breakage{breakNotice, breakPutBack, breakDate}

// phase is how long calls are made before a loss, how long an outage lasts, and
// how long calls go on once new keys flow again.
const phase = 600 * time.Millisecond

// lossRound is one way for Redis to lose records, under load, with the guard, the
// store and the driver all on their default settings.
type lossRound struct {
	loss       loss
	serversDie bool
	broken     breakage

	fleet  fleet
	ledger ledger

	keys, doubleRuns, wrongAnswers, notRun, unknown, stepReruns int
	// resumption is from Redis being back until new keys flow on every server.
	resumption time.Duration
}

// lossCommand makes two rounds for each loss, and returns the exit status.
func lossCommand(ctx context.Context, cfg config, stdout, stderr io.Writer) int {
	const format = "%-10s%-9s%8v%13v%15v%9v%9v%19v%15v\n"
	fmt.Fprintf(stdout, format, "loss", "servers", "keys", "double runs", "wrong answers", "not run", "unknown", "reruns with steps", "new keys after")
	status := 0
	for _, l := range cfg.losses {
		for _, serversDie := range []bool{false, true} {
			r := &lossRound{loss: l, serversDie: serversDie, broken: cfg.broken}
			fate := map[bool]string{false: "live", true: "killed"}[serversDie]
			if err := r.run(ctx); err != nil {
				fmt.Fprintf(stderr, "torture: %s, servers %s: %v\n", l, fate, err)
				return max(status, exitFailure)
			}
			fmt.Fprintf(stdout, format, l, fate, r.keys, r.doubleRuns, r.wrongAnswers, r.notRun, r.unknown, r.stepReruns,
				r.resumption.Round(10*time.Millisecond))
			if r.doubleRuns+r.wrongAnswers+r.notRun > 0 {
				status = exitViolation
			}
		}
	}
	return status
}

func (r *lossRound) run(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, 4*patience, errors.New("the round took too long"))
	defer cancel()
	dir, err := os.MkdirTemp("", "idempotency-ledger-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	r.ledger = ledger(dir)

	redis, err := startForgetful(r.loss)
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

func (r *lossRound) applyFaults(ctx context.Context, redis *forgetful, load *lossLoad) error {
	pause := func() error { return wait.Sleep(ctx, phase) }
	ifServersDie := func(step func() error) func() error {
		if r.serversDie {
			return step
		}
		return func() error { return nil }
	}
	var back time.Time
	for _, step := range []func() error{
		pause,
		redis.lag,
		load.dropReplies,
		pause,
		ifServersDie(func() error { return r.fleet.stop(ctx, syscall.SIGKILL, r.fleet.slots...) }),
		redis.lose,
		// By now the clients know which of their connections are dead.
		ifServersDie(func() error { return wait.Sleep(ctx, phase/6) }),
		// A call that is resumed counts from its first attempt. It is known not to
		// have run only if the servers can tell that the last loss came before that.
		func() error { return load.expectRuns(!r.serversDie && r.loss != lossTwice) },
		func() error { return redis.recover(ctx) },
		func() error { back = time.Now(); return nil },
		ifServersDie(func() error { return r.fleet.startTogether(ctx) }),
		func() error { return load.awaitNewKeys(ctx) },
		func() error { r.resumption = time.Since(back); return nil },
		pause,
	} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// examine has a new process retry every key that is protected, and counts effects.
func (r *lossRound) examine(ctx context.Context, addrs []string, calls []*lossCall) error {
	var retries []*lossCall
	for _, c := range calls {
		if c.Key != "" && (c.dated || !r.serversDie) {
			retries = append(retries, c)
		}
	}
	receipts, err := resumeElsewhere(ctx, addrs, retries)
	if err != nil {
		return err
	}
	for i, c := range retries {
		switch {
		case receipts[i] == "" && c.Op.mustFinish():
			r.notRun++
		case receipts[i] == "" && r.serversDie:
			r.unknown++
		case receipts[i] == "" && c.receipt == "":
			r.unknown++ // It met the loss before it had an answer.
		case c.receipt == "":
			c.receipt = receipts[i]
		case receipts[i] != c.receipt:
			r.wrongAnswers++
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
			r.doubleRuns++
		}
		if c.mustRun && len(effects) == 0 {
			r.notRun++
		}
	}
	r.keys = len(calls)
	if r.keys == r.unknown {
		return errors.New("it did no real work")
	}
	return nil
}
