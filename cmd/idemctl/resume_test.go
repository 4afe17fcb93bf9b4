package main

import (
	"context"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
)

const cardNumber = "4242424242424242"

// refundedOrder is charged and cannot ship. Its first refund breaks.
type refundedOrder struct{ charges, refunds atomic.Int32 }

func (o *refundedOrder) run(ctx context.Context, _, _ string) (int, error) {
	_, err := idempotency.Step(ctx, "charge", func(context.Context) (int32, error) { return o.charges.Add(1), nil },
		idempotency.WithUndo(func(context.Context, int32) error {
			if o.refunds.Add(1) == 1 {
				return errors.New("bank timeout")
			}
			return nil
		}))
	if err != nil {
		return 0, err
	}
	return 0, idempotency.Permanent(errors.New("cannot ship"))
}

func TestResumedCalls(t *testing.T) {
	onEachStore(t, func(t *testing.T, s *site) {
		var o refundedOrder
		newServer := func() *idempotency.Guard {
			guard, err := idempotency.New(s.store, idempotency.SharedScope, idempotency.WithLogger(slog.New(slog.DiscardHandler)),
				idempotency.WithEncryption(newKey), idempotency.ForMethod(ship, idempotency.WithLease(time.Second), idempotency.WithResume(o.run)))
			check(t, err)
			t.Cleanup(func() { check(t, guard.Close(context.Background())) })
			return guard
		}
		run := func(code exitCode, args ...string) (stdout, stderr string) {
			t.Helper()
			out := s.run(code, args...)
			for _, form := range []string{cardNumber, hex.EncodeToString([]byte(cardNumber)), base64.RawStdEncoding.EncodeToString([]byte(cardNumber))} {
				if strings.Contains(out.stdout+out.stderr, form) {
					t.Errorf("%v printed the request:\n%s%s", args, out.stdout, out.stderr)
				}
			}
			return out.stdout, out.stderr
		}
		stdout := func(args ...string) string { t.Helper(); out, _ := run(exitOK, args...); return out }
		stderr := func(code exitCode, args ...string) string { t.Helper(); _, out := run(code, args...); return out }
		key := func(command string, more ...string) []string {
			return append([]string{command, "orders", ship, "k"}, more...)
		}
		await := func(done func(entryJSON) bool) entryJSON {
			t.Helper()
			for deadline := time.Now().Add(time.Minute); ; time.Sleep(100 * time.Millisecond) {
				if e := decode[entryJSON](t, stdout(key("show", "--json")...)); done(e) {
					return e
				} else if time.Now().After(deadline) {
					t.Fatalf("the key is still %+v", e)
				}
			}
		}

		first := newServer()
		op := idempotency.Operation{Scope: "orders", Name: ship, Key: "k", Request: cardNumber}
		_, err := idempotency.Do(t.Context(), first, op, func(ctx context.Context) (int, error) { return o.run(ctx, "", "") })
		check(t, first.Close(t.Context()))
		if idempotency.Reason(err) != idempotency.ReasonOutcomeUnknown {
			t.Fatalf("the call got %v", err)
		}

		// No server has looked at the call yet.
		contains(t, stderr(exitOK, key("show")...), "steps that it has are encrypted")
		s.env["IDEMCTL_KEYS"] = hex.EncodeToString(newKey)
		contains(t, stdout(key("show")...), "resuming yes", "resumes 0", `undoing for "FailedPrecondition: cannot ship"`, "charge done", "charge%undo unknown")
		if list := stdout("unknown"); strings.Count(list, " server ") != 2 {
			t.Errorf("the call and its undo do not both need a server:\n%s", list)
		}
		contains(t, stdout("unknown", "--method", ship, "--step", "charge%undo"), " server ")

		newServer()
		if e := await(func(e entryJSON) bool { return e.GaveUp }); e.Resuming || e.Undoing.Message != "cannot ship" {
			t.Errorf("got %+v", e)
		}
		contains(t, stdout(key("show")...), "resuming given up")
		if list := stdout("unknown"); strings.Count(list, " operator ") != 2 {
			t.Errorf("the call and its undo do not both need an operator:\n%s", list)
		}
		contains(t, stderr(exitOK, key("resolve", "-n", "--code", "Aborted", "--message", "no")...), "effects: charge.", "remaining undos never run")
		contains(t, stderr(exitOK, key("resolve", "-n", "--operation", "--result", "1")...), "remaining undos never run")
		contains(t, stderr(exitUsage, key("resolve", "--step", "charge%undo", "-y", "--code", "Aborted", "--message", "no")...), "only success")
		contains(t, stdout(key("release", "--step", "charge%undo", "-n")...), "step charge%undo")

		stdout(key("resolve", "--step", "charge%undo", "-y", "--result", "{}")...)
		if e := await(func(e entryJSON) bool { return e.Failed }); e.Error.Message != "cannot ship" || o.charges.Load() != 1 || o.refunds.Load() != 1 {
			t.Errorf("got %+v after %d charges and %d refunds", e, o.charges.Load(), o.refunds.Load())
		}
	})
}
