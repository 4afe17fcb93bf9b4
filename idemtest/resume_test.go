package idemtest_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemtest"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/memstore"
)

func resumeWith(resume func(context.Context) error) options {
	return options{idempotency.WithEncryption(make([]byte, 32)), idempotency.ForMethod(testpb.Bank_Charge_FullMethodName,
		idempotency.WithResume(func(ctx context.Context, _ string, _ *testpb.Request) (*testpb.Response, error) {
			return receipt, resume(ctx)
		}))}
}

type userKey struct{}

// chargeAndCommit needs a user, and can always be finished without an operator.
func chargeAndCommit(ctx context.Context, s *shop) error {
	if ctx.Value(userKey{}) == nil {
		return status.Error(codes.Unauthenticated, "who?")
	}
	if err := s.step(ctx, "a", "a", s.reconcile(true)); err != nil {
		return err
	}
	return s.commit(ctx, "b", receipt)
}

func asUser(ctx context.Context) context.Context { return context.WithValue(ctx, userKey{}, "alice") }

func TestClientThatNeverReturns(t *testing.T) {
	const gone = ", and a client that never returns: "
	const handlerStart = "a crash at the start of the handler" + gone
	for name, tc := range map[string]struct {
		resume func(context.Context, *shop) error
		want   []string // among the failures
	}{
		"right":        {func(ctx context.Context, s *shop) error { return chargeAndCommit(asUser(ctx), s) }, nil},
		"no user":      {chargeAndCommit, []string{handlerStart, "5 resumes did not finish the call"}},
		"does nothing": {func(context.Context, *shop) error { return nil }, []string{`a crash after step "a"` + gone + "effects a\n"}},
		"another name": {func(ctx context.Context, s *shop) error { return s.steps(ctx, "2", "a", "b") }, []string{`a crash after step "a"` + gone, "effects aab"}},
		"panics":       {func(context.Context, *shop) error { panic("no database") }, []string{handlerStart + "resume 1: a panic"}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				began, trials := time.Now(), 0
				err := idemtest.Verify(asUser(t.Context()), func(string) testCase {
					trials++
					s := &shop{}
					c := s.testCase(chargeAndCommit, resumeWith(func(ctx context.Context) error { return tc.resume(ctx, s) }))
					c.Check = func(resp *testpb.Response, err error) error { return errors.Join(err, s.check(resp, err)) }
					return c
				})
				if (err == nil) != (tc.want == nil) {
					t.Fatalf("got %v, want %q", err, tc.want)
				}
				for _, want := range tc.want {
					if !strings.Contains(err.Error(), want) {
						t.Errorf("%q is missing from:\n%v", want, err)
					}
				}
				if want := 3 + 2*7; trials != want || time.Since(began) > 50*time.Millisecond {
					t.Errorf("%d trials in %v, want %d and no waiting", trials, time.Since(began), want)
				}
			})
		})
	}
}

func TestResumingThatGivesUpIsUnknown(t *testing.T) {
	const want = "left for an operator"
	err := idemtest.Verify(t.Context(), func(string) testCase {
		s := &shop{}
		handle := func(ctx context.Context, s *shop) error { return s.step(ctx, "both", "ab") }
		c := s.testCase(handle, resumeWith(func(ctx context.Context) error { return handle(ctx, s) }))
		c.Check = func(_ *testpb.Response, err error) error {
			if idempotency.Reason(err) == idempotency.ReasonOutcomeUnknown {
				return errors.New(want)
			}
			return err
		}
		return c
	})
	wantFailures(t, err, `start of step "both": `+want, "never returns: "+want, "is saved: "+want, "never returns: "+want)
}

func TestCrashInEachUndo(t *testing.T) {
	const unsafe = `a crash at the end of the undo of step "a", before its result is saved`
	for name, tc := range map[string]struct {
		repeatable bool
		want       []string
	}{
		"safe to repeat": {true, nil},
		"not safe":       {false, []string{unsafe + ": effects AAa", unsafe + ", and a client that never returns: effects AAa"}},
	} {
		t.Run(name, func(t *testing.T) {
			wantFailures(t, idemtest.Verify(t.Context(), func(string) testCase {
				s := &shop{}
				handle := func(ctx context.Context, s *shop) error {
					refund := func(context.Context, bool) error {
						if !tc.repeatable || !strings.Contains(s.all(), "A") {
							s.do("A")
						}
						return nil
					}
					if err := s.step(ctx, "a", "a", s.reconcile(true), idempotency.WithUndo(refund, rerun...)); err != nil {
						return err
					}
					return status.Error(codes.FailedPrecondition, "cannot ship")
				}
				c := s.testCase(handle, resumeWith(func(ctx context.Context) error { return handle(ctx, s) }))
				c.Check = func(_ *testpb.Response, err error) error {
					if status.Code(err) != codes.FailedPrecondition || s.all() != "Aa" {
						return fmt.Errorf("effects %s, and the answer %w", s.all(), err)
					}
					return nil
				}
				return c
			}), tc.want...)
		})
	}
}

func TestGuardsResumeNoOtherCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var resumes atomic.Int32
		server := idemtest.Server{
			Method: testpb.Bank_Charge_FullMethodName, Store: memstore.New(),
			Options: resumeWith(func(context.Context) error { resumes.Add(1); return nil }),
		}
		_, err := idemtest.Call(t.Context(), server, "abandoned", func(context.Context, *testpb.Request) (*testpb.Response, error) {
			return nil, errors.New("broke")
		}, &testpb.Request{})
		if idempotency.Reason(err) != idempotency.ReasonOutcomeUnknown {
			t.Fatalf("got %v", err)
		}
		_, err = idemtest.Call(t.Context(), server, "slow", func(context.Context, *testpb.Request) (*testpb.Response, error) {
			time.Sleep(time.Minute)
			return receipt, nil
		}, &testpb.Request{})
		if err != nil || resumes.Load() != 0 {
			t.Errorf("got %v, and %d resumes of the other call", err, resumes.Load())
		}
	})
}
