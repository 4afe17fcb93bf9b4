package scenario_test

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
)

var (
	observeOnly   = idempotency.WithObserveOnly()
	errBankIsDown = status.Error(codes.Unavailable, "the bank is down")
)

// observed returns a replica's events as text, once its background work has stopped.
func observed(p *rig.Replica) (texts []string) {
	synctest.Wait()
	for _, e := range p.Events.All() {
		rig.WantEqual(p.T, "is marked as observed", e.Observed, true)
		text := string(e.Decision)
		if e.Decision == idempotency.Refused {
			text = string(e.Reason)
		}
		if e.Cause != "" {
			text += " " + string(e.Cause)
		}
		texts = append(texts, text)
	}
	return texts
}

func TestObservingFollowsThePolicy(t *testing.T) {
	broke := rig.FailWith(errBankIsDown)
	asked := rig.ReconcileWith(func(context.Context) (idempotency.Verdict, error) { panic("a reconciler was asked") })
	for name, c := range map[string]struct {
		option idempotency.Option
		first  rig.Action
		want   []string
	}{
		"unknown":           {rig.WaitLong, broke, []string{"left_unknown error", "OUTCOME_UNKNOWN", "OUTCOME_UNKNOWN"}},
		"rerun":             {idempotency.WithRerun(), broke, []string{"left_unknown error", "taken_over", "executed", "replayed"}},
		"reconcile":         {asked, broke, []string{"left_unknown error", "OUTCOME_UNKNOWN", "OUTCOME_UNKNOWN"}},
		"retryable":         {idempotency.WithRetryableCodes(codes.Unavailable), broke, []string{"released", "executed", "replayed"}},
		"one transaction":   {idempotency.WithSingleTransaction(), broke, []string{"released", "executed", "replayed"}},
		"reject duplicates": {idempotency.WithRejectDuplicates(), rig.FailWith(nil), []string{"executed", "DUPLICATE", "DUPLICATE"}},
		"ttl":               {idempotency.WithTTL(90 * time.Second), rig.FailWith(nil), []string{"executed", "replayed", "executed"}},
		"off":               {idempotency.Off(), rig.FailWith(nil), nil},
	} {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			p := r.Replica(observeOnly, c.option)
			r.Script(c.first)
			for range 3 {
				p.Charge("k")
				time.Sleep(time.Minute)
			}
			r.WantRuns(3)
			rig.WantEqual(t, "events", observed(p), c.want)
		})
	}
}

func TestObservedDuplicatesThatOverlap(t *testing.T) {
	for handlerTime, want := range map[time.Duration]string{2 * time.Second: "replayed", 8 * time.Second: "IN_PROGRESS"} {
		rig.SimulateCase(t, want, func(t *testing.T, r *rig.Service) {
			a, b := r.Pair(observeOnly)
			slow := func(context.Context, *testpb.Response) error { time.Sleep(handlerTime); return nil }
			r.Script(slow, slow)
			first := rig.InBackground(func() rig.Result { return a.Charge("k") })
			time.Sleep(time.Second)
			b.Charge("k").WantFresh(2).WantTook(handlerTime)
			(<-first).WantFresh(1)
			rig.WantEqual(t, "events", append(observed(a), observed(b)...), []string{"executed", want})
		})
	}
}

func TestObservedCallIsAsWithNoGuard(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var failures, audit bytes.Buffer
		p := r.Replica(observeOnly, idempotency.WithLogger(slog.New(slog.NewTextHandler(&failures, nil))),
			idempotency.WithAuditLog(slog.New(slog.NewTextHandler(&audit, nil))))
		r.Script(rig.WithMetadata(errBankIsDown), rig.WithMetadata(errBankIsDown), func(ctx context.Context, _ *testpb.Response) error {
			rig.WantEqual(t, "the key in metadata", metadata.ValueFromIncomingContext(ctx, idempotency.KeyHeader), []string{"slow"})
			<-ctx.Done() // with no grace
			return ctx.Err()
		})
		keyless, keyed := p.Charge(), p.Charge("k")
		rig.WantEqual(t, "the mark", keyed.Trailer["idempotent-observed"], []string{"true"})
		delete(keyed.Trailer, "idempotent-observed")
		keyed.WantSameAs(keyless)
		p.ChargeWithin(time.Second, "slow")
		rig.WantEqual(t, "events", observed(p), []string{"left_unknown error", "left_unknown cancelled"})
		rig.WantEqual(t, "the failure log", failures.String(), "")
		rig.WantText(t, audit.String(), "observed=true")
	})
}

func TestObservedPanicGoesOnItsWay(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		p := r.Replica(observeOnly)
		defer func() {
			rig.WantEqual[any](t, "the panic", recover(), "boom")
			rig.WantEqual(t, "events", observed(p), []string{"left_unknown panic"})
		}()
		_, _ = rig.CallDirectly(t.Context(), p.Guard, "k", rig.UsualRequest(), func(context.Context, any) (any, error) { panic("boom") })
	})
}

func TestObservingNeverWaitsForTheStore(t *testing.T) {
	const calls, mayWait = 1500, 1024
	for name, c := range map[string]struct {
		fault    rig.Fault
		reported int
	}{"down": {rig.DropRequest, calls}, "hung": {rig.NeverAnswer, mayWait}} {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			p := r.Replica(observeOnly)
			p.Store.Inject(c.fault)
			for i := range calls {
				p.Charge(fmt.Sprint("k", i)).WantFresh(i + 1).WantTook(0)
			}
			time.Sleep(rig.DefaultStoreTimeout)
			rig.WantEqual(t, "calls reported", len(observed(p)), c.reported)
			rig.WantEqual(t, "calls dropped", p.Guard.Stats().DroppedObservations, calls)

			p.Store.Restore()
			p.Charge("k")
			p.Charge("k")
			rig.WantEqual(t, "events", observed(p)[c.reported:], []string{"executed", "replayed"})

			rig.WantEqual(t, "Close", p.Guard.Close(t.Context()), nil)
			p.Charge("k").WantFresh(calls + 3)
		})
	}
}

func TestNotesAreNotRecords(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a, b := r.Replica(observeOnly), r.Replica()
		r.Script(rig.FailWith(errBankIsDown), rig.WithPayload([]byte("secret")))
		a.Charge("broke")
		a.Charge("done")
		synctest.Wait()
		entries := rig.Must(r.Store.Scan(t.Context(), store.Query{Limit: 1000})).Entries
		rig.WantEqual(t, "cells", len(entries), 2)
		for _, e := range entries {
			rig.WantEqual(t, "a cell's state and size", []any{e.State, e.Size}, []any{store.Released, 32})
		}
		for e, err := range b.Guard.UnknownKeys(t.Context()) {
			t.Errorf("listed: %+v, %v", e, err)
		}
		for i, key := range []string{"broke", "done"} {
			b.Inspect(key, idempotency.StateAbsent)
			b.Charge(key).WantFresh(3 + i)
		}
		a.Charge("done").WantFresh(5) // nor does a record decide an observed call
	})
}

// observeKeys makes n calls with keys of their own, and lets each be noted.
func observeKeys(t *testing.T, g *idempotency.Guard, prefix string, n int) (failed int) {
	for i := range n {
		_, err := rig.CallDirectly(t.Context(), g, fmt.Sprint(prefix, i), rig.UsualRequest(), func(context.Context, any) (any, error) { return rig.ReceiptOf("r"), nil })
		if err != nil {
			failed++
		}
		synctest.Wait()
	}
	return failed
}

func TestNotesTakeNoRoomFromClaims(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		refusedAfter := func(notes int) int {
			st := memstore.New(memstore.WithMaxBytes(64 << 10))
			g := rig.NewGuard(st, observeOnly)
			observeKeys(t, g, "observed", notes)
			rig.WantEqual(t, "some notes are dropped", g.Stats().DroppedObservations > 0, notes > 0)
			return observeKeys(t, rig.NewGuard(st), "real", 500)
		}
		rig.WantEqual(t, "claims refused", refusedAfter(2000), refusedAfter(0))
	})
}

// oneCell makes every key compete for one cell of notes.
type oneCell struct{ store.Store }

func (s oneCell) Put(ctx context.Context, _ store.ID, old store.Version, next store.Record) (store.Record, error) {
	return s.Store.Put(ctx, store.ID{1}, old, next)
}

func TestAFullCellEvictsItsOldestNote(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := rig.NewService(t, oneCell{memstore.New()})
		p := r.Replica(observeOnly)
		observeKeys(t, p.Guard, "k", 100)
		rig.WantEqual(t, "notes evicted", p.Guard.Stats().EvictedNotes, 100-16)
		rig.WantEqual(t, "the cell's size", len(rig.Must(r.Store.Get(t.Context(), store.ID{1})).Data), 16*32)
		p.Charge("k84")
		synctest.Wait()
		p.Charge("k83")
		rig.WantEqual(t, "events", observed(p)[100:], []string{"replayed", "executed"})
	})
}

func TestANoteThatIsSentTwiceIsNoDuplicate(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		r.Store = oneCell{r.Store}
		a, b := r.Pair(observeOnly)
		a.Store.InjectOnce(store.Released, func(ctx context.Context, _ store.Record, send rig.Send) (store.Record, error) {
			_, _ = send(ctx)
			b.Charge("other")
			time.Sleep(time.Millisecond)
			return send(ctx)
		})
		a.Charge("k")
		time.Sleep(time.Second)
		rig.WantEqual(t, "events", observed(a), []string{"executed"})
	})
}

func TestClientDoesNotRetryAnObservedMethod(t *testing.T) {
	rig.SimulateCase(t, "from its first error", func(_ *testing.T, r *rig.Service) {
		r.Script(rig.FailWith(errBankIsDown))
		r.Replica(observeOnly).Client(idempotency.RetryClientInterceptor()).Charge().WantCode(codes.Unavailable)
		r.WantRuns(1)
	})
	rig.SimulateCase(t, "after a success", func(_ *testing.T, r *rig.Service) {
		lose := false
		client := r.Replica(observeOnly).Client(idempotency.RetryClientInterceptor(),
			func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
				if err := next(ctx, method, req, reply, cc, opts...); !lose {
					return err
				}
				return errBankIsDown
			})
		client.Charge().WantFresh(1)
		lose = true
		client.Charge().WantCode(codes.Unavailable)
		r.WantRuns(2)
	})
	rig.SimulateCase(t, "with the option", func(t *testing.T, r *rig.Service) {
		keys := r.Attempts(1)
		r.Replica(observeOnly).Client(idempotency.UnaryClientInterceptor(observeOnly), idempotency.RetryClientInterceptor()).Charge().WantCode(codes.Unavailable)
		r.WantRuns(1)
		rig.WantEqual(t, "a key was sent", keys.All()[0] != "", true)
	})
}

func TestMethodsAreSwitchedOnOneByOne(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		p := r.Replica(observeOnly, idempotency.WithRequiredKey(), idempotency.ForMethod(rig.ChargeMethod, idempotency.WithDefaults()))
		policies := map[string]idempotency.MethodPolicy{}
		for _, policy := range rig.Must(p.Guard.Check(p.Server.GetServiceInfo())) {
			policies[policy.Method] = policy
		}
		rig.WantEqual(t, "Charge is guarded", policies[rig.ChargeMethod].Guarded, true)
		rig.WantEqual(t, "Refund", policies[rig.RefundMethod],
			idempotency.MethodPolicy{Method: rig.RefundMethod, Observed: true, Summary: "observe only, key required, ttl 24h0m0s"})

		// A stream that no policy names would refuse its key.
		if got := p.Watch("k"); got.Err != nil || len(got.Rows) != 1 {
			t.Fatalf("Watch = %v, %v", got.Rows, got.Err)
		}
		rig.WantEqual(t, "events", observed(p), []string{"KEY_INVALID"})

		r.Script(func(ctx context.Context, _ *testpb.Response) error {
			_, err := idempotency.Step(ctx, "s", func(context.Context) (int, error) { return 0, nil }, observeOnly)
			rig.WantText(t, err, "WithObserveOnly")
			return nil
		})
		p.Charge("k").WantFresh(2)
		p.Charge("k").WantReplay(2)
	})
}

func TestObservedMethodIsNotResumed(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		resume := idempotency.ForMethod(rig.ChargeMethod, idempotency.WithResume(func(ctx context.Context, _ string, _ *testpb.Request) (*testpb.Response, error) {
			return r.Handle(ctx)
		}))
		r.Script(rig.FailWith(errBankIsDown), rig.FailWith(errBankIsDown), rig.FailWith(errBankIsDown))
		enforcing := r.Replica(resume, idempotency.WithEncryption(rig.OldSecret))
		enforcing.Charge("real")
		rig.WantEqual(t, "Close", enforcing.Guard.Close(t.Context()), nil)

		p := r.Replica(resume, idempotency.WithEncryption(rig.OldSecret), observeOnly)
		p.Charge("k").WantCode(codes.Unavailable)
		p.Charge().WantCode(codes.Unavailable) // which gets no random key, and so no event
		time.Sleep(time.Hour)
		r.WantRuns(3)
		rig.WantEqual(t, "events", observed(p), []string{"left_unknown error"})
	})
}

func TestObservedStepWithAnUndoDoesNotStart(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		r.Script(func(ctx context.Context, _ *testpb.Response) error {
			_, err := idempotency.Step(ctx, "charge", r.Handle, idempotency.WithUndo(func(context.Context, *testpb.Response) error { return nil }))
			return err
		})
		rig.WantText(t, r.Replica(observeOnly).Charge("k").WantCode(codes.Internal).Err, "WithObserveOnly")
		r.WantRuns(1)
	})
}
