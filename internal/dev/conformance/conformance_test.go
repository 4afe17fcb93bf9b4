package conformance_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
)

// rig is one test on one transport.
type rig struct {
	*testing.T
	transport
	store *flaky
	scope func(context.Context) (string, error)
	guard *idempotency.Guard
	call  caller
	runs  atomic.Int32

	mu     sync.Mutex
	events []idempotency.Event
}

// each runs test on every transport but the named ones.
func each(t *testing.T, test func(*rig), except ...string) {
	for _, tr := range transports {
		if !slices.Contains(except, tr.name) {
			t.Run(tr.name, func(t *testing.T) {
				test(&rig{T: t, transport: tr, store: &flaky{Store: memstore.New()}, scope: idempotency.SharedScope})
			})
		}
	}
}

// start starts a server on the rig's store. A nil h gives a receipt that numbers its run.
func (r *rig) start(h handler, opts ...idempotency.Option) {
	g := must(idempotency.New(r.store, r.scope, idempotency.ForMethod(r.method, opts...),
		idempotency.WithLogger(slog.New(slog.DiscardHandler)),
		idempotency.WithObserver(func(_ context.Context, e idempotency.Event) {
			r.mu.Lock()
			defer r.mu.Unlock()
			r.events = append(r.events, e)
		})))
	r.Cleanup(func() { _ = g.Close(context.Background()) })
	r.guard, r.call = g, r.serve(r.T, g, func(ctx context.Context, note string) (string, error) {
		if run := r.runs.Add(1); h == nil {
			return fmt.Sprint("receipt ", run), nil
		}
		return h(ctx, note)
	})
}

// want checks all of an outcome. For a refusal it checks the reason, and that the
// message has want's text.
func (r *rig) want(req request, want outcome) {
	r.Helper()
	got := r.call(r.Context(), req)
	if r.name == "do" {
		want.replayed = false
	}
	if want.reason != "" && strings.Contains(got.text, want.text) {
		if want.text = got.text; want.code == codes.OK {
			want.code = got.code
		}
	}
	if got != want {
		r.Errorf("%+v got %+v, want %+v", req, got, want)
	}
}

func (r *rig) wantRuns(want int32) {
	r.Helper()
	if got := r.runs.Load(); got != want {
		r.Errorf("the handler ran %d times, want %d", got, want)
	}
}

func (r *rig) inspect() idempotency.Entry {
	return must(r.guard.Inspect(r.Context(), "shared", r.method, "k"))
}

// eventually has no limit but the test's own.
func eventually(done func() bool) {
	for !done() {
		time.Sleep(time.Millisecond)
	}
}

var keyed = request{key: "k"}

func first(text string) outcome  { return outcome{text: text, final: true} }
func replay(text string) outcome { return outcome{text: text, final: true, replayed: true} }

func refused(reason idempotency.RefusalReason) outcome {
	again := reason == idempotency.ReasonInProgress || reason == idempotency.ReasonStoreUnavailable || reason == idempotency.ReasonOutcomeUnknown
	return outcome{reason: reason, final: !again}
}

// flaky is a store that can be switched off, and a transaction that commits at once.
type flaky struct {
	store.Store
	down atomic.Bool
}

func (f *flaky) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	if f.down.Load() {
		return store.Record{}, store.ErrNotWritten
	}
	return f.Store.Put(ctx, id, old, next)
}

func (f *flaky) Complete(ctx context.Context, id store.ID, owner store.Token, data []byte, ttl time.Duration) error {
	rec, err := f.Get(ctx, id)
	if err != nil || rec.State != store.Held || rec.Version.Owner != owner {
		return store.ErrNotOwner
	}
	_, err = f.Put(ctx, id, rec.Version, store.Record{State: store.Done, Data: data, TTL: ttl})
	return err
}

func (f *flaky) Create(ctx context.Context, id store.ID, data []byte, ttl time.Duration) error {
	next := store.Record{State: store.Done, Data: data, TTL: ttl}
	if rec, err := f.Put(ctx, id, store.Version{}, next); err != nil || !rec.Is(next) {
		return store.ErrNotOwner
	}
	return nil
}

func TestAKeyRunsOnce(t *testing.T) {
	each(t, func(r *rig) {
		r.start(nil)
		r.want(keyed, first("receipt 1"))
		r.want(keyed, replay("receipt 1"))
		r.want(request{key: "k", note: "another"}, refused(idempotency.ReasonKeyReused))
		r.want(request{key: "other"}, first("receipt 2"))
		r.start(nil) // another replica
		r.want(keyed, replay("receipt 1"))
		r.wantRuns(2)
	})
}

func TestSpellingsOfAKey(t *testing.T) {
	each(t, func(r *rig) {
		r.start(nil)
		r.want(request{key: "5F0C2B1E-7A44-4D1B-9C3E-000000000001"}, first("receipt 1"))
		r.want(request{key: `"5f0c2b1e-7a44-4d1b-9c3e-000000000001"`}, replay("receipt 1"))
		r.want(request{key: strings.Repeat("k", 256)}, refused(idempotency.ReasonKeyInvalid))
		r.want(request{key: `""`}, refused(idempotency.ReasonKeyInvalid))
		r.wantRuns(1)
	}, "do")
}

func TestHeaderLinesThatAProxyHasJoined(t *testing.T) {
	each(t, func(r *rig) {
		r.scope = idempotency.HeaderScope("X-Tenant")
		r.start(nil, idempotency.WithTTL(time.Hour))
		from := func(tenant, key, age string) request {
			return request{key: key, header: map[string]string{"x-tenant": tenant, "idempotency-age-ms": age}}
		}
		r.want(from("t", "y", "0"), first("receipt 1"))
		r.want(from("t", `"y", "y"`, "0, 12"), replay("receipt 1"))
		for _, key := range []string{"y, y", "y,y,y", `y, "y"`, "a,b, a,b", `"y", "z"`} {
			r.want(from("t", key, "0"), refused(idempotency.ReasonKeyInvalid))
		}
		if got := r.call(r.Context(), from("t, t", "y", "0")); got.code != codes.Unauthenticated {
			r.Errorf("a joined scope got %+v", got)
		}
		r.want(from("t", "old", "0,7200000"), refused(idempotency.ReasonOutcomeUnknown))
		r.wantRuns(1)

		for i, key := range []string{"a,b", "y, z", `"y, y"`, ",,"} {
			r.want(from("t", key, "0"), first(fmt.Sprint("receipt ", i+2)))
			if e := must(r.guard.Inspect(r.Context(), "t", r.method, strings.Trim(key, `"`))); e.State != idempotency.StateDone {
				r.Errorf("the key %s is %s", key, e.State)
			}
		}
	}, "do")
}

func TestNoKey(t *testing.T) {
	each(t, func(r *rig) {
		r.start(nil)
		r.want(request{}, outcome{text: "receipt 1"})
		r.want(request{}, outcome{text: "receipt 2"})
		r.start(nil, idempotency.WithRequiredKey())
		r.want(request{}, refused(idempotency.ReasonKeyRequired))
		r.start(nil, idempotency.Off())
		r.want(keyed, outcome{text: "receipt 3"})
		r.want(keyed, outcome{text: "receipt 4"})
	}, "do")
}

func TestAKeyOlderThanTheTTLIsUnknown(t *testing.T) {
	each(t, func(r *rig) {
		r.start(nil, idempotency.WithTTL(time.Hour))
		r.want(request{key: "k", header: map[string]string{"idempotency-age-ms": "7200000"}}, refused(idempotency.ReasonOutcomeUnknown))
		r.want(request{key: "l", header: map[string]string{"idempotency-age-ms": "soon"}}, refused(idempotency.ReasonKeyInvalid))
		r.wantRuns(0)
	}, "do")
}

func TestPolicies(t *testing.T) {
	each(t, func(r *rig) {
		r.start(nil, idempotency.WithoutFingerprint())
		r.want(keyed, first("receipt 1"))
		r.want(request{key: "k", note: "another"}, replay("receipt 1"))
		r.start(nil, idempotency.WithRejectDuplicates())
		r.want(request{key: "l"}, first("receipt 2"))
		r.want(request{key: "l"}, refused(idempotency.ReasonDuplicate))
		r.start(nil, idempotency.WithMaxAnswerSize(4))
		r.want(request{key: "m"}, outcome{text: "receipt 3", final: r.name != "http"}) // whose headers have gone by then
		r.want(request{key: "m"}, refused(idempotency.ReasonResultLost))
		r.wantRuns(3)
	})
}

func TestStoreDown(t *testing.T) {
	each(t, func(r *rig) {
		r.start(nil)
		r.store.down.Store(true)
		r.want(keyed, refused(idempotency.ReasonStoreUnavailable))
		r.store.down.Store(false)
		r.want(keyed, first("receipt 1"))
	})
}

func TestDuplicatesWait(t *testing.T) {
	each(t, func(r *rig) {
		release := make(chan struct{})
		slow := func(context.Context, string) (string, error) { <-release; return "paid", nil }
		r.start(slow, idempotency.WithWait(0))
		impatient := r.call
		r.start(slow, idempotency.WithWait(time.Minute))

		var calls sync.WaitGroup
		calls.Go(func() { r.want(keyed, first("paid")) })
		eventually(func() bool { return r.runs.Load() > 0 })
		for range 4 {
			calls.Go(func() { r.want(keyed, replay("paid")) })
		}
		eventually(func() bool { return r.guard.Stats().Waiting == 4 })
		if got := impatient(r.Context(), keyed); got.reason != idempotency.ReasonInProgress || got.final {
			r.Errorf("a duplicate that does not wait got %+v", got)
		}
		close(release)
		calls.Wait()
		r.wantRuns(1)
	})
}

func TestTheHandlerOutlivesItsCaller(t *testing.T) {
	each(t, func(r *rig) {
		ctx, leave := context.WithCancel(r.Context())
		defer leave()
		release := make(chan struct{})
		r.start(func(ctx context.Context, _ string) (string, error) { leave(); <-release; return "paid", ctx.Err() })
		if got := r.call(ctx, keyed); got.code != codes.Canceled {
			r.Errorf("the caller that left got %+v", got)
		}
		var retry sync.WaitGroup
		retry.Go(func() { r.want(keyed, replay("paid")) })
		eventually(func() bool { return r.guard.Stats().Waiting == 1 })
		close(release)
		retry.Wait()
		r.wantRuns(1)
	}, "do")
}

func TestEndings(t *testing.T) {
	declined := outcome{text: "no", code: codes.NotFound, final: true}
	again := declined
	again.replayed = true
	unknown := func(code codes.Code) outcome {
		return outcome{text: "no", code: code, reason: idempotency.ReasonOutcomeUnknown}
	}
	same := func(err error) error { return err }
	for name, c := range map[string]struct {
		code         codes.Code
		mark         func(error) error
		first, retry outcome
		runs         int32
		except       []string
	}{
		"definite":     {codes.NotFound, same, declined, again, 1, nil},
		"unavailable":  {codes.Unavailable, same, unknown(codes.Unavailable), unknown(codes.Unavailable), 1, nil},
		"internal":     {codes.Internal, same, unknown(codes.Internal), unknown(codes.Internal), 1, nil},
		"deadline":     {codes.DeadlineExceeded, same, unknown(codes.DeadlineExceeded), unknown(codes.DeadlineExceeded), 1, nil},
		"not executed": {codes.Unavailable, notExecuted, outcome{text: "no", code: codes.Unavailable}, outcome{text: "no", code: codes.Unavailable}, 2, nil},
		"retryable":    {codes.ResourceExhausted, same, outcome{text: "no", code: codes.ResourceExhausted}, outcome{text: "no", code: codes.ResourceExhausted}, 2, nil},
		// An HTTP handler says these two with its status.
		"unknown": {codes.NotFound, idempotency.OutcomeUnknown, unknown(codes.Unknown), refused(idempotency.ReasonOutcomeUnknown), 1, []string{"http"}},
		"permanent": {codes.Internal, idempotency.Permanent, outcome{text: "no", code: codes.FailedPrecondition, final: true},
			outcome{text: "no", code: codes.FailedPrecondition, final: true, replayed: true}, 1, []string{"http"}},
	} {
		t.Run(name, func(t *testing.T) {
			each(t, func(r *rig) {
				r.start(func(context.Context, string) (string, error) { return "", c.mark(r.fail(c.code, "no")) },
					idempotency.WithRetryableCodes(codes.ResourceExhausted))
				r.want(keyed, c.first)
				r.want(keyed, c.retry)
				r.wantRuns(c.runs)
			}, c.except...)
		})
	}
}

func TestAPanicLeavesTheKeyForAnOperator(t *testing.T) {
	each(t, func(r *rig) {
		r.start(func(context.Context, string) (string, error) { panic("bug") })
		if got := r.call(r.Context(), keyed); got.code == codes.OK {
			r.Errorf("the first caller got %+v", got)
		}
		r.want(keyed, refused(idempotency.ReasonOutcomeUnknown))
		e := r.inspect()
		if err := r.guard.Settle(r.Context(), e, idempotency.Succeeded(r.result("found"))); err != nil || e.Cause != idempotency.CausePanic {
			r.Fatalf("settling a key whose cause is %q: %v", e.Cause, err)
		}
		r.want(keyed, replay("found"))
		r.wantRuns(1)
	})
}

func TestReconcile(t *testing.T) {
	each(t, func(r *rig) {
		r.start(func(context.Context, string) (string, error) { return "", r.fail(codes.Unavailable, "no") },
			idempotency.WithReconcile(func(ctx context.Context, _ any) (idempotency.Verdict, error) {
				call, _ := idempotency.FromContext(ctx)
				return idempotency.Succeeded(r.result("found " + call.Key)), nil
			}))
		r.want(keyed, refused(idempotency.ReasonOutcomeUnknown))
		r.want(keyed, replay("found k"))
		r.wantRuns(1)
	})
}

func TestARerunSkipsFinishedSteps(t *testing.T) {
	each(t, func(r *rig) {
		var charges atomic.Int32
		r.start(func(ctx context.Context, _ string) (string, error) {
			n, err := idempotency.Step(ctx, "charge", func(context.Context) (int32, error) { return charges.Add(1), nil })
			call, _ := idempotency.FromContext(ctx)
			if err != nil || call.Attempt == 1 {
				return "", r.fail(codes.Unavailable, "no")
			}
			return fmt.Sprint("charge ", n, ", attempt ", call.Attempt), nil
		}, idempotency.WithRerun())
		r.want(keyed, refused(idempotency.ReasonOutcomeUnknown))
		r.want(keyed, first("charge 1, attempt 2"))
		r.want(keyed, replay("charge 1, attempt 2"))
		r.wantRuns(2)
	})
}

func TestAStepKeepsItsError(t *testing.T) {
	each(t, func(r *rig) {
		r.start(func(ctx context.Context, _ string) (string, error) {
			return idempotency.Step(ctx, "charge", func(context.Context) (string, error) { return "", r.fail(codes.NotFound, "no card") })
		})
		r.want(keyed, outcome{text: "no card", code: codes.NotFound, final: true})
	})
}

func TestAStepInDoubtStopsItsCall(t *testing.T) {
	each(t, func(r *rig) {
		var charges atomic.Int32
		r.start(func(ctx context.Context, _ string) (string, error) {
			_, err := idempotency.Step(ctx, "charge", func(context.Context) (int32, error) { return charges.Add(1), errors.New("timeout") })
			if r.name == "stream" { // whose messages cannot be taken back
				return "", err
			}
			return "paid, for all that the handler knows", nil
		}, idempotency.WithRerun())
		for range 2 {
			r.want(keyed, outcome{text: `step "charge"`, reason: idempotency.ReasonOutcomeUnknown})
		}
		if charges.Load() != 1 {
			r.Errorf("the step ran %d times", charges.Load())
		}
	})
}

// A stream's answer is its messages, so it has no Complete.
func TestWhatIsCommittedIsTheAnswer(t *testing.T) {
	for name, opt := range map[string]idempotency.Option{"rerun": idempotency.WithRerun(), "single": idempotency.WithSingleTransaction()} {
		t.Run(name, func(t *testing.T) {
			each(t, func(r *rig) {
				r.start(func(ctx context.Context, _ string) (string, error) {
					if err := idempotency.Complete(ctx, r.store, 42); err == nil {
						r.Error("Complete took a result of the wrong type")
					}
					if err := idempotency.Complete(ctx, r.store, r.result("committed")); err != nil {
						r.Error(err)
					}
					return "", r.fail(codes.Internal, "broke after the commit")
				}, opt)
				r.want(keyed, first("committed"))
				r.want(keyed, replay("committed"))
				r.wantRuns(1)
			}, "stream")
		})
	}
}

func TestAHandlerWithNoKey(t *testing.T) {
	each(t, func(r *rig) {
		r.start(func(ctx context.Context, _ string) (string, error) {
			one, guarded := idempotency.FromContext(ctx)
			if two, _ := idempotency.FromContext(ctx); guarded || one.ID == "" || one != two {
				r.Errorf("FromContext gave %v, %v, then %v", one, guarded, two)
			}
			return "paid", idempotency.Complete(ctx, r.store, r.result("paid"))
		})
		r.want(request{}, outcome{text: "paid"})
	}, "do")
}

func TestEvents(t *testing.T) {
	each(t, func(r *rig) {
		r.start(func(_ context.Context, note string) (string, error) {
			return "paid", map[string]error{
				"declined": r.fail(codes.NotFound, "no"), "busy": notExecuted(r.fail(codes.Unavailable, "no")), "broke": r.fail(codes.Internal, "no"),
			}[note]
		})
		for _, req := range []request{keyed, keyed, {key: "k", note: "x"}, {key: "a", note: "declined"}, {key: "b", note: "busy"}, {key: "c", note: "broke"}} {
			r.call(r.Context(), req)
		}
		r.mu.Lock()
		defer r.mu.Unlock()
		var got []string
		for _, e := range r.events {
			if e.Scope != "shared" || e.Method != r.method {
				r.Errorf("an event has scope %q and method %q", e.Scope, e.Method)
			}
			if e.Final {
				got = append(got, fmt.Sprint(e.Key, " ", e.Decision, " ", e.Code, " ", e.Reason))
			}
		}
		want := []string{
			"k executed OK ", "k replayed OK ", "k refused InvalidArgument KEY_REUSED",
			"a executed NotFound ", "b released Unavailable ", "c left_unknown Internal OUTCOME_UNKNOWN",
		}
		if !slices.Equal(got, want) {
			r.Errorf("got the events %q, want %q", got, want)
		}
	})
}

func TestReadyMadeScopes(t *testing.T) {
	tenant := func(name string) request { return request{key: "k", header: map[string]string{"x-tenant": name}} }
	for name, c := range map[string]struct {
		scope              func(context.Context) (string, error)
		alice, bob, nobody request
		stored             string
	}{
		"header":      {idempotency.HeaderScope("X-Tenant"), tenant("alice"), tenant("bob"), keyed, "alice"},
		"certificate": {idempotency.CertificateScope, keyed, request{key: "k", as: "bob"}, request{key: "k", as: "nobody"}, "spiffe://alice"},
	} {
		t.Run(name, func(t *testing.T) {
			each(t, func(r *rig) {
				r.scope = c.scope
				r.start(nil)
				r.want(c.alice, first("receipt 1"))
				r.want(c.bob, first("receipt 2"))
				r.want(c.alice, replay("receipt 1"))
				if got := r.call(r.Context(), c.nobody); got.code != codes.Unauthenticated {
					r.Errorf("a caller with no name got %+v", got)
				}
				if e := must(r.guard.Inspect(r.Context(), c.stored, r.method, "k")); e.State != idempotency.StateDone {
					r.Errorf("under the scope %q the key is %s", c.stored, e.State)
				}
				r.wantRuns(2)
			}, "do")
		})
	}
}

func TestCancelledKeyIsRefused(t *testing.T) {
	each(t, func(r *rig) {
		r.start(nil)
		if e := must(r.guard.Cancel(r.Context(), "shared", r.method, "k", idempotency.WithFirstSent(time.Now()))); !e.Cancelled() {
			r.Errorf("the key is %s", e.State)
		}
		r.want(keyed, refused(idempotency.ReasonKeyCancelled))
		r.wantRuns(0)
	})
}
