package idemtest_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemtest"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/pgstore"
)

type (
	options  = []idempotency.Option
	testCase = idemtest.Case[*testpb.Request, *testpb.Response]
)

var (
	rerun   = options{idempotency.WithRerun()}
	single  = options{idempotency.WithSingleTransaction()}
	receipt = &testpb.Response{Receipt: "r"}
)

// shop counts effects. A finished order has one "a" and one "b".
type shop struct {
	key     string
	lock    sync.Mutex // for handlers
	mu      sync.Mutex
	effects []string
}

func (s *shop) do(effect string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.effects = append(s.effects, effect)
}

func (s *shop) all() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return strings.Join(slices.Sorted(slices.Values(s.effects)), "")
}

func (s *shop) step(ctx context.Context, name, effect string, opts ...idempotency.Option) error {
	_, err := idempotency.Step(ctx, name, func(context.Context) (bool, error) { s.do(effect); return true, nil }, opts...)
	return err
}

// steps takes a step for each effect, under the effect's name and a suffix.
func (s *shop) steps(ctx context.Context, suffix string, effects ...string) error {
	for _, effect := range effects {
		if err := s.step(ctx, effect+suffix, effect); err != nil {
			return err
		}
	}
	return nil
}

// reconcile looks the effect "a" up.
func (s *shop) reconcile(result any) idempotency.Option {
	return idempotency.WithReconcile(func(context.Context, any) (idempotency.Verdict, error) {
		if strings.Contains(s.all(), "a") {
			return idempotency.Succeeded(result), nil
		}
		return idempotency.NothingHappened(), nil
	})
}

func (s *shop) commit(ctx context.Context, effect string, result any) error {
	var tx idemtest.Tx
	if err := idempotency.Complete(ctx, &tx, result); err != nil {
		return err
	}
	if err := tx.Commit(); err != nil {
		return err
	}
	s.do(effect)
	return nil
}

func (s *shop) check(_ *testpb.Response, err error) error {
	if got := s.all(); got != "ab" && (err == nil || !slices.Contains([]string{"", "a", "b"}, got)) {
		return fmt.Errorf("effects %s", got)
	}
	return nil
}

func (s *shop) testCase(handle func(context.Context, *shop) error, opts options) testCase {
	return testCase{
		Server:  idemtest.Server{Method: testpb.Bank_Charge_FullMethodName, Options: opts},
		Request: &testpb.Request{},
		Handler: func(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) { return receipt, handle(ctx, s) },
		Check:   s.check,
	}
}

func wantFailures(t *testing.T, err error, want ...string) {
	t.Helper()
	var got []string
	if err != nil {
		got = strings.Split(strings.ReplaceAll(err.Error(), "idemtest: ", ""), "\n")
	}
	if !slices.EqualFunc(got, want, strings.Contains) {
		t.Errorf("got failures:\n%v\nwant %q", err, want)
	}
}

func twoSteps(ctx context.Context, s *shop) error { return s.steps(ctx, "", "a", "b") }

func TestVerify(t *testing.T) {
	for name, tc := range map[string]struct {
		opts   options
		handle func(context.Context, *shop) error
		want   []string
	}{
		"steps":           {rerun, twoSteps, nil},
		"no rerun":        {nil, func(_ context.Context, s *shop) error { s.do("a"); s.do("b"); return nil }, nil},
		"no wait":         {append(options{idempotency.WithWait(0), idempotency.WithRejectDuplicates()}, rerun...), twoSteps, nil},
		"names with keys": {rerun, func(ctx context.Context, s *shop) error { return s.steps(ctx, s.key, "a", "b") }, nil},
		"nested steps": {rerun, func(ctx context.Context, s *shop) error {
			_, err := idempotency.Step(ctx, "outer", func(ctx context.Context) (int, error) { return 0, twoSteps(ctx, s) }, rerun...)
			return err
		}, nil},
		"concurrent steps": {rerun, func(ctx context.Context, s *shop) error {
			var group errgroup.Group
			group.Go(func() error { return s.step(ctx, "a", "a", s.reconcile(true)) })
			group.Go(func() error { return s.step(ctx, "b", "b") })
			return group.Wait()
		}, nil},
		"a dead handler runs no deferred function": {rerun, func(ctx context.Context, s *shop) error {
			returned := false
			defer func() {
				if !returned {
					s.do("undo")
				}
			}()
			err := twoSteps(ctx, s)
			returned = true
			return err
		}, nil},
		"a step that commits": {rerun, func(ctx context.Context, s *shop) error {
			_, err := idempotency.Step(ctx, "a", func(ctx context.Context) (int, error) { return 1, s.commit(ctx, "a", 1) }, rerun...)
			if err != nil {
				return err
			}
			return s.commit(ctx, "b", receipt)
		}, nil},
		"a single transaction": {single, func(ctx context.Context, s *shop) error { return s.commit(ctx, "ab", receipt) }, nil},
		"a step in a single transaction": {rerun, func(ctx context.Context, s *shop) error {
			_, err := idempotency.Step(ctx, "a", func(ctx context.Context) (int, error) { return 1, s.commit(ctx, "a", 1) }, single...)
			if err != nil {
				return err
			}
			return s.step(ctx, "b", "b")
		}, nil},

		"an effect outside a single transaction": {single, func(ctx context.Context, s *shop) error { s.do("a"); return s.commit(ctx, "b", receipt) },
			[]string{"a duplicate: effects aab"}},
		"an effect before a step": {rerun, func(ctx context.Context, s *shop) error { s.do("a"); return s.step(ctx, "b", "b") }, []string{
			`a crash before step "b": effects aab`, `start of step "b": effects aa`, `end of step "b"`, `after step "b"`, "end of the handler",
		}},
		"an effect before a commit": {rerun, func(ctx context.Context, s *shop) error { s.do("a"); return s.commit(ctx, "b", receipt) },
			[]string{"a crash before the commit of the handler: effects aab"}},
		"a step that is unsafe to rerun": {rerun, func(ctx context.Context, s *shop) error {
			return errors.Join(s.step(ctx, "a", "a", rerun...), s.step(ctx, "b", "b"))
		}, []string{`a crash at the end of step "a", before its result is saved: effects aab`}},
		"a name that changes": {rerun, func(ctx context.Context, s *shop) error {
			if err := s.step(ctx, "a", "a"); err != nil {
				return err
			}
			return s.step(ctx, uuid.NewString(), "b")
		}, []string{"end of step", "after step", "end of the handler"}},
		"a missing effect": {rerun, func(ctx context.Context, s *shop) error { return s.step(ctx, "a", "a") }, []string{"no fault: effects a"}},
		"a broken handler": {rerun, func(context.Context, *shop) error { return errors.New("no database") }, []string{"no database"}},
		"off":              {options{idempotency.Off()}, twoSteps, []string{"the guard is off"}},
		"a bad option":     {options{idempotency.WithLease(0)}, twoSteps, []string{"WithLease"}},
	} {
		t.Run(name, func(t *testing.T) {
			// The fake clock shows any waiting, and the bubble any goroutine that is left.
			synctest.Test(t, func(t *testing.T) {
				began := time.Now()
				wantFailures(t, idemtest.Verify(t.Context(), func(key string) testCase {
					return (&shop{key: key}).testCase(tc.handle, tc.opts)
				}), tc.want...)
				if waited := time.Since(began); waited > 50*time.Millisecond {
					t.Errorf("Verify waited for %v", waited)
				}
			})
		})
	}
}

func TestReconciledStepsFinishEveryTrial(t *testing.T) {
	trials := 0
	wantFailures(t, idemtest.Verify(t.Context(), func(string) testCase {
		trials++
		s := &shop{}
		c := s.testCase(func(ctx context.Context, s *shop) error {
			if err := s.step(ctx, "a", "a", s.reconcile(true)); err != nil {
				return err
			}
			return s.commit(ctx, "b", receipt)
		}, rerun)
		c.Check = func(resp *testpb.Response, err error) error { return errors.Join(err, s.check(resp, err)) }
		return c
	}))
	if want := 3 + 4 + 3; trials != want { // without a crash, in the step, in the handler
		t.Errorf("%d trials, want %d", trials, want)
	}
}

func TestReconcilerThatSkipsTheLedger(t *testing.T) {
	wantFailures(t, idemtest.Verify(t.Context(), func(string) testCase {
		s := &shop{}
		return s.testCase(func(ctx context.Context, s *shop) error { s.do("a"); return s.commit(ctx, "b", receipt) },
			options{s.reconcile(receipt)})
	}), "a crash before the commit of the handler: effects a")
}

func TestRetryThatNeverFinishes(t *testing.T) {
	wantFailures(t, idemtest.Verify(t.Context(), func(string) testCase {
		return (&shop{}).testCase(func(_ context.Context, s *shop) error {
			if s.all() != "" {
				return errors.New("duplicate row")
			}
			s.do("ab")
			return nil
		}, rerun)
	}), "end of the handler, before its result is saved: 5 retries did not finish the call")
}

func TestCrashFreesTheHandlersLocks(t *testing.T) {
	servertest.Slow(t, "each retry stalls behind the lock")
	wantFailures(t, idemtest.Verify(t.Context(), func(string) testCase {
		return (&shop{}).testCase(func(ctx context.Context, s *shop) error {
			s.lock.Lock()
			defer s.lock.Unlock()
			return s.step(ctx, "both", "ab")
		}, rerun)
	}))
}

func TestOnPostgres(t *testing.T) {
	ctx := t.Context()
	pool, err := pgxpool.New(ctx, servertest.Database(t, servertest.Postgres(t)))
	servertest.Check(t, err)
	t.Cleanup(pool.Close)
	servertest.Check(t, pgstore.Migrate(ctx, pool))
	_, err = pool.Exec(ctx, "CREATE TABLE ledger (key text)")
	servertest.Check(t, err)
	st, err := pgstore.New(ctx, pool)
	servertest.Check(t, err)
	t.Cleanup(st.Close)

	setup := func(charge func(context.Context, *shop) error) func(string) testCase {
		return func(key string) testCase {
			s := &shop{}
			c := s.testCase(func(ctx context.Context, s *shop) error {
				if err := charge(ctx, s); err != nil {
					return err
				}
				return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
					_, err := tx.Exec(ctx, "INSERT INTO ledger VALUES ($1)", key)
					return errors.Join(err, idempotency.Complete(ctx, st.InTx(tx), receipt))
				})
			}, rerun)
			c.Store, c.Check = st, func(resp *testpb.Response, err error) error {
				var rows int
				err = errors.Join(err, pool.QueryRow(ctx, "SELECT count(*) FROM ledger WHERE key = $1", key).Scan(&rows))
				s.do(strings.Repeat("b", rows))
				return errors.Join(err, s.check(resp, nil))
			}
			return c
		}
	}
	right := setup(func(ctx context.Context, s *shop) error { return s.step(ctx, "a", "a", s.reconcile(true)) })
	wantFailures(t, idemtest.Verify(ctx, right))
	wantFailures(t, idemtest.Verify(ctx, setup(func(_ context.Context, s *shop) error { s.do("a"); return nil })),
		"a crash before the commit of the handler: effects aab")

	c := right("k")
	wantFailures(t, c.Check(idemtest.Call(ctx, c.Server, "k", c.Handler, c.Request)))
}
