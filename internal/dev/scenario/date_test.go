package scenario_test

import (
	"context"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/uuid"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
)

// forgetful is a store that can lose everything, and says when it last did.
type forgetful struct {
	store.Store
	mu   sync.Mutex
	lost time.Time
}

func (s *forgetful) forget() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.Store, s.lost = memstore.New(), time.Now()
}

// doubt says that records were lost, and keeps them.
func (s *forgetful) doubt() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lost = time.Now()
}

func (s *forgetful) Get(ctx context.Context, id store.ID) (store.Record, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.Store.Get(ctx, id)
}

func (s *forgetful) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	rec, err := s.Store.Put(ctx, id, old, next)
	if rec.Is(next) {
		rec.VouchedSince = s.lost
	}
	return rec, err
}

func (s *forgetful) Scan(ctx context.Context, q store.Query) (store.Page, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.Store.Scan(ctx, q)
}

func useForgetfulStore(r *rig.Service) *forgetful {
	st := &forgetful{Store: r.Store}
	r.Store = st
	return st
}

func aged(ctx context.Context, age string) context.Context {
	return metadata.AppendToOutgoingContext(rig.WithKeys(ctx, "k"), "idempotency-age-ms", age)
}

func TestRetryThatIsOlderThanALossIsUnknown(t *testing.T) {
	keying := idempotency.UnaryClientInterceptor()
	for name, dial := range map[string]func(*rig.Replica) rig.Caller{
		"go-grpc-middleware": func(p *rig.Replica) rig.Caller { return p.Client(keying, rig.StockRetry()) },
		"built in":           func(p *rig.Replica) rig.Caller { return p.Dial(builtInRetry(), grpc.WithUnaryInterceptor(keying)) },
		"both in one":        func(p *rig.Replica) rig.Caller { return p.Client(idempotency.RetryClientInterceptor()) },
		"new metadata": func(p *rig.Replica) rig.Caller {
			return p.Client(idempotency.RetryClientInterceptor(), replacingMetadata)
		},
		"earlier credentials": func(p *rig.Replica) rig.Caller {
			return p.Dial(builtInRetry(), grpc.WithUnaryInterceptor(keying), grpc.WithDefaultCallOptions(grpc.PerRPCCredentials(bearer("shop"))))
		},
		"later credentials": func(p *rig.Replica) rig.Caller {
			return p.Client(idempotency.RetryClientInterceptor(), withCredentials)
		},
	} {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			st, keys := useForgetfulStore(r), r.Attempts(1)
			r.Before = append(r.Before, func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
				defer func() {
					if time.Sleep(time.Second); len(keys.All()) == 1 {
						st.forget()
					}
				}()
				return next(ctx, req)
			})
			a := r.Replica()
			c := dial(a)
			rig.WantEqual(t, "the reason", idempotency.Reason(c.Charge().Err), idempotency.ReasonOutcomeUnknown)
			rig.WantEqual(t, "the cause", a.Inspect(keys.All()[0], idempotency.StateUnknown).Cause, idempotency.CauseForgotten)
			c.Charge().WantFresh(2)
		})
	}
}

func withCredentials(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	return invoker(ctx, method, req, reply, cc, append(opts, grpc.PerRPCCredentials(bearer("shop")))...)
}

func TestResumedKeyKeepsItsDate(t *testing.T) {
	for name, pass := range map[string]func(*forgetful){
		"after a loss": func(st *forgetful) { time.Sleep(time.Second); st.forget() },
		"past the TTL": func(*forgetful) { time.Sleep(rig.DefaultTTL + time.Second) },
	} {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			st := useForgetfulStore(r)
			a := r.Replica()
			r.Script(rig.FailWith(rig.ErrDeclined))
			key, _ := idempotency.KeyFromError(a.Client(idempotency.UnaryClientInterceptor()).Charge().Err)
			pass(st)
			time.Sleep(time.Minute)
			a.ChargeIn(idempotency.ContextWithKey(t.Context(), strings.ToUpper(key))).WantRefusal(idempotency.ReasonOutcomeUnknown)
			r.WantRuns(1)

			// Once an operator has found that nothing happened, its age no longer counts.
			time.Sleep(rig.DefaultLease)
			a.WantSettle(a.Inspect(key, idempotency.StateUnknown), idempotency.NothingHappened(), nil)
			a.Client(idempotency.RetryClientInterceptor()).Charge(key).WantFresh(2)
		})
	}
	rig.SimulateCase(t, "but a caller's own key has none", func(_ *testing.T, r *rig.Service) {
		st := useForgetfulStore(r)
		c := r.Replica().Client(idempotency.RetryClientInterceptor())
		keys := []string{rig.Must(uuid.NewV7()).String(), uuid.NewString(), "946684800000"}
		time.Sleep(2 * rig.DefaultTTL)
		st.forget()
		for i, key := range keys {
			c.Charge(key).WantFresh(i + 1)
		}
	})
}

func TestForgottenKeyFollowsItsPolicy(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		st := useForgetfulStore(r)
		time.Sleep(time.Hour)
		st.forget()
		r.Replica(rig.ReconcileTo(rig.FoundRun(7))).ChargeIn(aged(t.Context(), "60000")).WantReplay(7)
		st.forget()
		rerun := r.Replica(idempotency.WithRerun())
		call, _ := idempotency.FromContext(r.Hold(func() rig.Result { return rerun.ChargeIn(aged(t.Context(), " 60000 ")) }).Ctx)
		rig.WantEqual(t, "the attempt", call.Attempt, 2)
	})
}

func TestCallThatIsNewerThanALossRuns(t *testing.T) {
	rig.SimulateCase(t, "by its age", func(t *testing.T, r *rig.Service) {
		useForgetfulStore(r).forget()
		time.Sleep(time.Minute)
		r.Replica().ChargeIn(aged(t.Context(), "59000")).WantFresh(1)
	})
}

// A mesh may have sent a copy of the refused attempt to another server, which ran it.
func TestARefusalDoesNotMakeARetryAFirstAttempt(t *testing.T) {
	for name, keys := range map[string][]string{"a generated key": nil, "the caller's own": {"k"}} {
		rig.SimulateCase(t, name, func(_ *testing.T, r *rig.Service) {
			st := useForgetfulStore(r)
			a := r.Replica()
			a.Store.Inject(func(context.Context, store.Record, rig.Send) (store.Record, error) {
				if a.Store.Calls.Load() == 3 {
					st.doubt()
					a.Store.Restore()
				}
				return store.Record{}, store.ErrNotWritten
			})
			a.Client(idempotency.RetryClientInterceptor()).Charge(keys...).WantRefusal(idempotency.ReasonOutcomeUnknown)
			r.WantRuns(0)
		})
	}
}

func TestOperationThatIsOlderThanALossIsUnknown(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		st, published := useForgetfulStore(r), time.Now()
		g := r.Replica().Guard
		do := func(key string, firstSent time.Time) idempotency.RefusalReason {
			op := idempotency.Operation{Scope: "orders", Name: "ship", Key: key, FirstSent: firstSent}
			_, err := idempotency.Do(t.Context(), g, op, func(context.Context) (int64, error) { return r.Runs.Add(1), nil })
			return idempotency.Reason(err)
		}
		rig.WantEqual(t, "the first delivery", do("k", published), "")
		time.Sleep(time.Minute)
		st.forget()
		time.Sleep(time.Minute)
		rig.WantEqual(t, "the second", do("k", published), idempotency.ReasonOutcomeUnknown)
		rig.WantEqual(t, "a newer message", do("j", time.Now()), "")
		r.WantRuns(2)
	})
}

func TestReleaseDoesNotHideALoss(t *testing.T) {
	rig.SimulateCase(t, "if it undid a claim that got no reply", func(t *testing.T, r *rig.Service) {
		useForgetfulStore(r).forget()
		a := r.Replica()
		time.Sleep(time.Second)
		a.Store.InjectOnce(store.Held, rig.DropReply)
		a.ChargeIn(aged(t.Context(), "60000")).WantRefusal(idempotency.ReasonStoreUnavailable)
		a.AwaitSaves()
		a.ChargeIn(aged(t.Context(), "60000")).WantRefusal(idempotency.ReasonOutcomeUnknown)
		r.WantRuns(0)
	})
	rig.SimulateCase(t, "if it is from an old snapshot", func(t *testing.T, r *rig.Service) {
		st := useForgetfulStore(r)
		a := r.Replica()
		a.Begin("k").Finish(rig.ErrNotTried)
		time.Sleep(time.Second)
		st.doubt()
		a.ChargeIn(aged(t.Context(), "1000")).WantRefusal(idempotency.ReasonOutcomeUnknown)
		r.WantRuns(1)
	})
}

func TestMalformedAgeIsRefused(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a := r.Replica()
		for _, age := range []string{"", "-1", "5s", "1e3"} {
			rig.WantText(t, a.ChargeIn(aged(t.Context(), age)).WantRefusal(idempotency.ReasonKeyInvalid).Err, "idempotency-age-ms")
		}
		a.ChargeIn(aged(t.Context(), "18446744073709551615")).WantRefusal(idempotency.ReasonOutcomeUnknown)
		r.WantRuns(0)
	})
}
