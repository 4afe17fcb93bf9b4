package main

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
)

const ship = "/orders/ship"

// do runs an operation of the scope "orders" on a guard of its own.
func do[T any](s *site, name, key string, fn func(context.Context) (T, error), opts ...idempotency.Option) (T, error) {
	s.t.Helper()
	guard, err := idempotency.New(s.store, idempotency.SharedScope, idempotency.WithLogger(slog.New(slog.DiscardHandler)))
	check(s.t, err)
	defer func() { check(s.t, guard.Close(s.t.Context())) }()
	return idempotency.Do(s.t.Context(), guard, idempotency.Operation{Scope: "orders", Name: name, Key: key}, fn, opts...)
}

// order reserves, and then takes a step that breaks on its first run.
type order[T any] struct {
	key, step string
	runs      int
	bankID    string
}

func (o *order[T]) deliver(s *site, opts ...idempotency.Option) (T, error) {
	return do(s, ship, o.key, func(ctx context.Context) (result T, _ error) {
		if _, err := idempotency.Step(ctx, "reserve", func(context.Context) (int, error) { return 7, nil }); err != nil {
			return result, err
		}
		return idempotency.Step(ctx, o.step, func(ctx context.Context) (T, error) {
			call, _ := idempotency.FromContext(ctx)
			o.bankID, o.runs = call.ID, o.runs+1
			if o.runs == 1 {
				return result, errors.New("bank timeout")
			}
			return result, nil
		})
	}, append(opts, idempotency.WithRerun())...)
}

func stuck[T any](s *site, key, step string, opts ...idempotency.Option) *order[T] {
	s.t.Helper()
	o := &order[T]{key: key, step: step}
	if _, err := o.deliver(s, opts...); idempotency.Reason(err) != idempotency.ReasonOutcomeUnknown {
		s.t.Fatalf("the step was not left unknown: %v", err)
	}
	return o
}

func TestSteps(t *testing.T) {
	onEachStore(t, func(t *testing.T, s *site) {
		t.Run("a JSON result, by the bank's ID", func(t *testing.T) { resolveByID(t, s) })
		t.Run("a message, by an unusual name", func(t *testing.T) { resolveByName(t, s) })
		t.Run("an operation", func(t *testing.T) { resolveOperation(t, s) })
		t.Run("a step that its call does not list", func(t *testing.T) { resolveUnlisted(t, s) })
	})
}

// withoutIndex loses the records that list a call's steps, which are the answers that follow no claim.
type withoutIndex struct{ store.Store }

func (s withoutIndex) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	if next.State == store.Done && old == (store.Version{}) {
		return next, nil
	}
	return s.Store.Put(ctx, id, old, next)
}

func resolveUnlisted(t *testing.T, s *site) {
	whole := s.store
	s.store = withoutIndex{whole}
	o := stuck[int](s, "m4", "charge")
	s.store = whole
	step := decode[entryJSON](t, s.run(exitOK, "show", "orders", ship, "m4", "--step", "charge", "--json").stdout)
	if step.ID != o.bankID || step.Needs != "operator" {
		t.Errorf("the step is %+v", step)
	}
	s.run(exitOK, "resolve", "orders", ship, "m4", "--step", "charge", "--result", "5", "-y")
	if got, err := o.deliver(s); got != 5 || o.runs != 1 {
		t.Errorf("the retry got %v, %v after %d runs", got, err, o.runs)
	}
}

func resolveByID(t *testing.T, s *site) {
	o := stuck[map[string]int](s, "m1", "charge")
	contains(t, s.run(exitOK, "unknown").stdout, "KEY STEP", "orders /orders/ship m1 - ", "orders /orders/ship m1 charge ")
	contains(t, s.run(exitOK, "show", "orders", ship, "m1").stdout, "reserve done", "charge unknown "+o.bankID+` error "Unknown: bank timeout"`)
	contains(t, s.run(exitOK, "show", "orders", ship, "m1", "--step", "reserve").stdout, "state done", "result 7")
	contains(t, s.run(exitOK, "show", "--id", strings.ToUpper(o.bankID)).stdout, "key m1 step charge")

	contains(t, s.run(exitState, "release", "orders", ship, "m1", "--step", "reserve", "-y").stderr, "the key is done")
	contains(t, s.run(exitState, "release", "orders", ship, "m1", "--step", "chrage", "-y").stderr, "no record of step chrage")
	contains(t, s.run(exitUsage, "resolve", "--id", o.bankID, "--result", "{", "-y").stderr, "not JSON")
	contains(t, s.run(exitOK, "resolve", "--id", o.bankID, "--result", `{"cents": 5}`, "-y").stdout, "step=charge")
	if got, err := o.deliver(s); err != nil || got["cents"] != 5 || o.runs != 1 {
		t.Errorf("the retry got %v, %v after %d runs", got, err, o.runs)
	}
	contains(t, s.run(exitOK, "show", "--id", o.bankID).stdout, "state done", `result {"cents":5}`)
}

func resolveByName(t *testing.T, s *site) {
	o, set := stuck[*testpb.Response](s, "m2", "pay/\x1b[2J 100%"), descriptorSet(t)
	for _, args := range [][]string{{"unknown"}, {"show", "orders", ship, "m2"}} {
		contains(t, s.run(exitOK, args...).stdout, `"pay%2F\x1b[2J 100%25"`)
	}
	call := decode[entryJSON](t, s.run(exitOK, "show", "orders", ship, "m2", "--json").stdout)
	resolve := []string{"resolve", "--id", call.ID, "--step", call.Steps[1].Step, "-y", "-d", set, "--response", `{"receipt": "ch_1"}`}
	contains(t, s.run(exitUsage, resolve...).stderr, "give --type")
	contains(t, s.run(exitUsage, append(resolve, "--type", "no.Such")...).stderr, "no message no.Such")
	s.run(exitOK, append(resolve, "--type", "idempotency.test.Response")...)
	if got, err := o.deliver(s); got.GetReceipt() != "ch_1" || o.runs != 1 {
		t.Errorf("the retry got %v, %v after %d runs", got, err, o.runs)
	}
	contains(t, s.run(exitOK, "show", "--id", o.bankID, "-d", set).stdout, `response {"receipt":"ch_1"}`)
}

func resolveOperation(t *testing.T, s *site) {
	for _, name := range []string{ship, "ship", "orders.ship"} {
		broken := func(context.Context) (string, error) { return "", errors.New("broke") }
		_, _ = do(s, name, "m3", broken) // which the listing shows
		e := decode[[]entryJSON](t, s.run(exitOK, "unknown", "--json").stdout)[0]
		resolve := []string{"resolve", e.Scope, e.Method, e.Key, "-y", "--result", `"parcel"`}
		contains(t, s.run(exitUsage, resolve...).stderr, "--operation")
		contains(t, s.run(exitUsage, "resolve", "--id", e.ID, "-y", "-d", descriptorSet(t), "--response", "{}").stderr, "it has no method")
		s.run(exitOK, append(resolve, "--operation")...)
		if got, err := do(s, name, "m3", broken); got != "parcel" {
			t.Errorf("the retry of %s got %q, %v", name, got, err)
		}
	}
}

// backdated stores an unknown key as if it had been so for an hour, which lets it be released at
// once. A short lease would not do: under WithRerun, its lapse cancels the handler.
type backdated struct{ store.Store }

func (s backdated) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	if next.State == store.Held && next.Lease == 0 {
		next.Lease = -time.Hour
	}
	return s.Store.Put(ctx, id, old, next)
}

func TestFiltersKeepStepsAndCallsApart(t *testing.T) {
	onEachStore(t, func(t *testing.T, s *site) {
		s.store = backdated{s.store}
		charge, notify := stuck[int](s, "a", "charge"), stuck[int](s, "b", "notify")
		abort := []string{"resolve", "--method", ship, "--code", "Aborted", "--message", "not charged", "-y"}

		contains(t, s.run(exitState, "release", "--method", ship, "-y").stderr, "left out 2 keys of steps", "its step charge is unknown", "settled 0 of 2")
		contains(t, s.run(exitOK, "release", "--method", ship, "--step", "charge", "-y").stderr, "settled 1 of 1")
		contains(t, s.run(exitState, abort...).stderr, "its step reserve is done", "settled 0 of 2")
		contains(t, s.run(exitState, "release", "--method", ship, "-y").stderr, "its step notify is unknown", "settled 1 of 2")
		contains(t, s.run(exitOK, "show", "orders", ship, "a").stdout, "state unknown", "cause unfinished", "reserve done")

		_, chargeErr := charge.deliver(s)
		if _, err := notify.deliver(s); err == nil || notify.runs != 1 || chargeErr != nil || charge.runs != 2 {
			t.Errorf("charge: %d runs, %v; notify: %d runs, %v", charge.runs, chargeErr, notify.runs, err)
		}
	})
}

func TestBadTargets(t *testing.T) {
	id, key := strings.Repeat("ab", 16), []string{"orders", ship, "k"}
	for want, args := range map[string][]string{
		"--step needs":                   {"--step", "charge"},
		"--step is empty":                append([]string{"--step", ""}, key...),
		"--step is given more than once": append([]string{"--step", "a", "--step", "b"}, key...),
		"--id is empty":                  {"--id", ""},
		"--id must be":                   {"--id", "ch_1"},
		"--id takes the place":           append([]string{"--id", id}, key...),
		"filters cannot go with":         {"--id", id, "--method", ship},
	} {
		contains(t, (&shell{t: t}).run(exitUsage, slices.Concat([]string{"release", "-y"}, args)...).stderr, want)
	}
}
