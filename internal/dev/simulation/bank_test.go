package simulation

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/idempotency/idempotency"
)

// slowness is how long a slow statement takes.
const slowness = 2*lease + lease/2

var (
	errDeclined   = errors.New("declined")
	errCannotTell = errors.New("the bank cannot tell")
)

func isDeclineMessage(message string) bool { return strings.HasSuffix(message, errDeclined.Error()) }

// effect is a charge or a committed row.
type effect struct {
	name, receipt string
	by            place
	at            time.Time
	// repeatable says that its function's policy lets it happen again.
	repeatable bool
}

// bank keeps every effect. It removes no duplicates.
type bank struct {
	mu       sync.Mutex
	effects  []effect
	tries    map[string]int // by statement
	receipts map[string]int // by effect
}

func (b *bank) nextOutcome(name string, s script) outcome {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.tries[name]++; b.tries[name] > len(s) {
		return ""
	}
	return s[b.tries[name]-1]
}

// newReceipt never gives the same twice, so two runs never have the same result.
func (b *bank) newReceipt(name string) string {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.receipts[name]++
	return fmt.Sprintf("%s#%d", name, b.receipts[name])
}

func (b *bank) add(e effect) {
	e.by.world.logf("effect %s", e.receipt)
	e.by.acted.Store(true)
	e.at = time.Now()
	b.mu.Lock()
	defer b.mu.Unlock()
	b.effects = append(b.effects, e)
}

func (b *bank) find(match func(effect) bool) []effect {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(b.effects), func(e effect) bool { return !match(e) })
}

// charge heeds ctx while its request travels, and while its reply does. A slow charge
// does not: it stands for a process that is frozen.
func (b *bank) charge(ctx context.Context, in place, c charge, e effect, o outcome) (string, *failure) {
	travel := tick
	if c.distant {
		travel = 6 * tick
	}
	if err := sleep(ctx, travel); err != nil {
		return "", &failure{err, broken}
	}
	if o == slow {
		time.Sleep(slowness)
	}
	// Whoever says that a charge is safe to repeat has a bank that does not refuse the repeat.
	refusal := o == declined || o == rateLimited
	if refusal && len(b.find(func(earlier effect) bool { return earlier.name == e.name })) > 0 {
		o = ""
	}
	switch {
	case !in.mayAct(), o == requestLost:
		return "", in.fail(e.name, unavailable)
	case o == declined, o == notExecuted, o == rateLimited:
		return "", in.fail(e.name, o)
	}
	e.receipt, e.by = b.newReceipt(e.name), in
	b.add(e)
	if err := sleep(ctx, tick); err != nil {
		return "", &failure{err, broken}
	}
	switch o {
	case replyLost:
		return "", in.fail(e.name, unavailable)
	case panics:
		return "", in.fail(e.name, panics)
	default:
		return e.receipt, nil
	}
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err()
}

// investigate is what a reconciler or an operator finds out about an unknown key. As
// the manual advises, it first has the bank reject the attempts that it asks about.
// Unless withSteps, it looks only at the function's own effects.
func (w *world) investigate(call idempotency.Call, withSteps bool) (idempotency.Verdict, error) {
	name := functionName(call)
	runs := w.runsOf(name)
	for _, r := range runs {
		r.rejected.Store(true)
	}
	own := w.bank.find(func(e effect) bool { return e.by.function == name || withSteps && e.by.inside(name) })
	switch {
	case slices.ContainsFunc(runs, func(r *run) bool { return r.calling.Load() }):
		return idempotency.Verdict{}, errCannotTell
	case len(own) == 0:
		w.logf("nothing happened in %s", name)
		return idempotency.NothingHappened(), nil
	case own[0].by.oneAction && own[0].by.function == name:
		w.logf("%s has succeeded", name)
		return idempotency.Succeeded(own[0].by.response(own[len(own)-1].receipt)), nil
	default:
		return idempotency.Verdict{}, errCannotTell
	}
}
