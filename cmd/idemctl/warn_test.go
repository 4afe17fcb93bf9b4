package main

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/core"
)

func TestHalfDoneCalls(t *testing.T) {
	onEachStore(t, func(t *testing.T, s *site) {
		t.Run("finished steps are named", func(t *testing.T) { warnOfFinishedSteps(t, s) })
		t.Run("an error is shown as failed", func(t *testing.T) { showFailed(t, s) })
		t.Run("a result has a shape", func(t *testing.T) { refuseWrongShape(t, s) })
		t.Run("an unreadable result is corrected", func(t *testing.T) { correctResult(t, s) })
		t.Run("a step may have been renamed", func(t *testing.T) { warnOfMissedSteps(t, s) })
		t.Run("steps expire", func(t *testing.T) { warnOfExpiredSteps(t, s) })
	})
}

const shortLease = 100 * time.Millisecond

// chargeThen delivers an order that takes the step "charge", and then returns err.
func chargeThen(s *site, name string, charges *int, err error, opts ...idempotency.Option) error {
	_, err = do(s, name, "k", func(ctx context.Context) (int, error) {
		_, stepErr := idempotency.Step(ctx, "charge", func(context.Context) (int, error) { *charges++; return 5, nil })
		return 0, errors.Join(stepErr, err)
	}, append([]idempotency.Option{idempotency.WithLease(shortLease)}, opts...)...)
	return err
}

func warnOfFinishedSteps(t *testing.T, s *site) {
	const named, listed = "finished steps have had their effects: charge.", "stays listed with the cause unfinished"
	const name = "/orders/finished"
	charges := 0
	_ = chargeThen(s, name, &charges, errors.New("broke")) // which the listing shows
	time.Sleep(shortLease + shortLease/10)

	contains(t, s.run(exitOK, "resolve", "orders", name, "k", "-n", "--code", "Aborted", "--message", "not charged").stderr, named, "undo them first")
	contains(t, s.run(exitState, "resolve", "--method", name, "-y", "--code", "Aborted", "--message", "not charged").stderr, "its step charge is done")
	if out := s.run(exitOK, "resolve", "orders", name, "k", "-n", "--operation", "--result", "1"); strings.Contains(out.stderr, "warning") {
		t.Errorf("a success hides no step, and got %s", out.stderr)
	}
	contains(t, s.run(exitOK, "release", "orders", name, "k", "-n").stderr, named, listed)
	contains(t, s.run(exitOK, "release", "--method", name, "-y").stderr, named, listed)
	contains(t, s.run(exitOK, "unknown", "--cause", "unfinished,rolled_back").stdout, name)
	if err := chargeThen(s, name, &charges, nil); err != nil || charges != 1 {
		t.Errorf("the retry got %v after %d charges", err, charges)
	}
}

func showFailed(t *testing.T, s *site) {
	const name = "/orders/declined"
	_, _ = do(s, name, "k", func(ctx context.Context) (int, error) { // show has the error
		return idempotency.Step(ctx, "charge", func(context.Context) (int, error) { return 0, idempotency.Permanent(errors.New("declined")) })
	})
	contains(t, s.run(exitOK, "show", "orders", name, "k").stdout, "state failed", "message declined", "charge failed", `"FailedPrecondition: declined"`)
	call := decode[entryJSON](t, s.run(exitOK, "show", "orders", name, "k", "--json").stdout)
	if step := call.Steps[0]; !call.Failed || !step.Failed || step.Error.Message != "declined" {
		t.Errorf("got %+v", call)
	}
}

type receipt struct {
	Cents int `json:"cents"`
}

func refuseWrongShape(t *testing.T, s *site) {
	o := stuck[receipt](s, "shape", "charge")
	contains(t, s.run(exitOK, "show", "--id", o.bankID).stdout, `result type {"cents":int}`)
	for _, wrong := range []string{`{"amount": 5}`, `{"cents": "5"}`, `5`} {
		contains(t, s.run(exitUsage, "resolve", "--id", o.bankID, "-y", "--result", wrong).stderr, `{"cents":int}`)
	}
	s.run(exitOK, "resolve", "--id", o.bankID, "-y", "--result", `{"cents": 5}`)
	if got, err := o.deliver(s); err != nil || got.Cents != 5 || o.runs != 1 {
		t.Errorf("the retry got %v, %v after %d runs", got, err, o.runs)
	}
}

func correctResult(t *testing.T, s *site) {
	const name = "/orders/changed"
	charges := 0
	// The step's result is a number. Under WithRerun, a lease that lapsed would cancel the handler.
	_ = chargeThen(s, name, &charges, errors.New("broke"), idempotency.WithRerun(), idempotency.WithLease(time.Minute))
	afterDeploy := func() (receipt, error) {
		return do(s, name, "k", func(ctx context.Context) (receipt, error) {
			return idempotency.Step(ctx, "charge", func(context.Context) (receipt, error) { charges++; return receipt{}, nil })
		}, idempotency.WithRerun())
	}
	if _, err := afterDeploy(); idempotency.Reason(err) != idempotency.ReasonOutcomeUnknown {
		t.Fatalf("the rerun got %v", err)
	}

	fix := decode[[]entryJSON](t, s.run(exitOK, "unknown", "--cause", "unreadable", "--json").stdout)[0]
	for _, args := range [][]string{{"unknown"}, {"show", "orders", name, "k"}} {
		out := s.run(exitOK, args...)
		contains(t, out.stdout, "charge%fix1")
		contains(t, out.stderr, "idemctl resolve --id "+fix.ID+" --result JSON")
	}
	contains(t, s.run(exitUsage, "release", "--id", fix.ID, "-y").stderr, "give it a result")
	contains(t, s.run(exitOK, "resolve", "--id", fix.ID, "-n", "--code", "Aborted", "--message", "no").stderr, "would hide what it did")
	contains(t, s.run(exitOK, "resolve", "orders", name, "k", "--step", "charge", "-y", "--result", `{"cents": 5}`).stdout, "charge%fix1")
	if got, err := afterDeploy(); err != nil || got.Cents != 5 || charges != 1 {
		t.Errorf("the retry got %v, %v after %d charges", got, err, charges)
	}
}

func warnOfMissedSteps(t *testing.T, s *site) {
	const name = "/orders/renamed"
	deliver := func(build, step string) {
		guard, err := idempotency.New(backdated{s.store}, idempotency.SharedScope, idempotency.WithLogger(slog.New(slog.DiscardHandler)))
		check(t, err)
		inner, _ := core.Open(guard)
		inner.Engine.Build = build
		_, _ = idempotency.Do(t.Context(), guard, idempotency.Operation{Scope: "orders", Name: name, Key: "k"}, func(ctx context.Context) (int, error) {
			_, err := idempotency.Step(ctx, step, func(context.Context) (int, error) { return 5, nil })
			return 0, errors.Join(err, errors.New("broke"))
		}, idempotency.WithRerun(), idempotency.WithLease(3*time.Second)) // for which a new step waits
		check(t, guard.Close(t.Context()))
	}
	const warning = "did not reach steps that another build took"
	deliver("old", "charge")
	if out := s.run(exitOK, "release", "orders", name, "k", "-n"); strings.Contains(out.stderr, warning) {
		t.Errorf("before the deploy, got %s", out.stderr)
	}
	deliver("new", "pay")
	contains(t, s.run(exitOK, "show", "orders", name, "k", "--json").stdout, `"steps_missed": true`)
	contains(t, s.run(exitState, "release", "--method", name, "-y").stderr, warning, "settled 0 of 1")
	contains(t, s.run(exitOK, "release", "orders", name, "k", "-y").stderr, warning, "happen twice")
}

func warnOfExpiredSteps(t *testing.T, s *site) {
	const ttl = time.Second
	charges := 0
	_ = chargeThen(s, "/orders/old", &charges, errors.New("broke"), idempotency.WithTTL(ttl)) // show has these errors
	_ = chargeThen(s, "/orders/left", &charges, idempotency.NotExecuted(errors.New("closed")), idempotency.WithTTL(ttl))
	_, _ = do(s, "/orders/young", "k", func(context.Context) (int, error) { return 0, errors.New("broke") })
	time.Sleep(ttl)
	hasSteps := func(name string) bool {
		return strings.Contains(s.run(exitOK, "show", "orders", name, "k").stdout, "STEP")
	}
	for deadline := time.Now().Add(time.Minute); hasSteps("/orders/old") || hasSteps("/orders/left"); time.Sleep(ttl / 10) {
		if time.Now().After(deadline) {
			t.Fatal("the steps have not expired")
		}
	}

	for _, args := range [][]string{{"show", "orders", "/orders/old", "k"}, {"release", "orders", "/orders/old", "k", "-n"}, {"release", "--method", "/orders/old", "-n"}} {
		contains(t, s.run(exitOK, args...).stderr, "older than its TTL", "even after a release")
	}
	contains(t, s.run(exitOK, "show", "orders", "/orders/left", "k").stderr, "steps that it finished have expired")
	if out := s.run(exitOK, "show", "orders", "/orders/young", "k"); strings.Contains(out.stderr, "warning") {
		t.Errorf("a young call got %s", out.stderr)
	}
}
