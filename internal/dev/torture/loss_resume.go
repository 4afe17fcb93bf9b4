package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/engine"
)

// resumerEnv makes the program a client that has only the text of each key.
const resumerEnv = "IDEMPOTENCY_TORTURE_RESUMER"

// lastReply is what a call's last retry got: a receipt, or the reason why its key is unknown.
type lastReply struct{ Receipt, Unknown string }

// historyLost reports a call that waits for an operator, because its servers cannot tell
// that all of its records have been put back.
func (r lastReply) historyLost() bool {
	return strings.Contains(r.Unknown, engine.ErrHistoryLost.Error())
}

type resumerSpec struct {
	Addrs []string
	Calls []*lossCall
}

// resumeElsewhere retries calls from a new process.
func resumeElsewhere(ctx context.Context, addrs []string, calls []*lossCall) (replies []lastReply, _ error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	spec, err := json.Marshal(resumerSpec{addrs, calls})
	if err != nil {
		return nil, err
	}
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, self)
	cmd.Env, cmd.Stdin, cmd.Stderr = append(os.Environ(), resumerEnv+"=1"), bytes.NewReader(spec), &stderr
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("resuming the calls: %w\n%s", err, &stderr)
	}
	err = json.Unmarshal(out, &replies)
	return replies, err
}

// resumerMain returns that process's exit status.
func resumerMain() int {
	if err := resume(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		return exitFailure
	}
	return 0
}

func resume() error {
	var spec resumerSpec
	if err := json.NewDecoder(os.Stdin).Decode(&spec); err != nil {
		return err
	}
	client, err := newLossClient(spec.Addrs)
	if err != nil {
		return err
	}
	defer client.close()
	ctx, cancel := context.WithTimeout(context.Background(), 2*patience)
	defer cancel()
	replies := make([]lastReply, len(spec.Calls))
	var calls errgroup.Group
	calls.SetLimit(maxLossCalls)
	for i, c := range spec.Calls {
		calls.Go(func() error {
			for end := time.Now().Add(patience); ; time.Sleep(phase / 6) {
				receipt, err := client.charge(ctx, c.Op, c.Key, tryOften, client.send(keepReply))
				if idempotency.Reason(err) != idempotency.ReasonOutcomeUnknown {
					replies[i] = lastReply{Receipt: receipt}
					return err
				}
				replies[i] = lastReply{Unknown: err.Error()}
				if replies[i].historyLost() || !c.mustFinish() || time.Now().After(end) {
					return nil
				}
			}
		})
	}
	if err := calls.Wait(); err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(replies)
}
