package idempotency_test

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// rigService sends every unary method to the rig's handler.
type rigService struct {
	testpb.UnimplementedBankServer
	testpb.UnimplementedAnnotatedServer
	rig *rig
}

func (s rigService) Charge(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
	return s.rig.handle(ctx)
}

func (s rigService) Refund(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
	return s.rig.handle(ctx)
}

func (s rigService) Balance(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
	return s.rig.handle(ctx)
}

func (s rigService) Required(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
	return s.rig.handle(ctx)
}

func (s rigService) ByField(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
	return s.rig.handle(ctx)
}

func (s rigService) Rerun(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
	return s.rig.handle(ctx)
}

func (s rigService) Off(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
	return s.rig.handle(ctx)
}

func (s rigService) Watch(_ *testpb.Request, stream grpc.ServerStreamingServer[testpb.Response]) error {
	resp, err := s.rig.handle(stream.Context())
	if err != nil {
		return err
	}
	return stream.Send(resp)
}

type caller struct {
	t    *testing.T
	conn *grpc.ClientConn
	// settle is called after each call, so that a test can look at the store.
	settle func()
}

func usualRequest() *testpb.Request { return &testpb.Request{Account: "alice", Amount: 100} }

// charge sends the usual request to Charge, with no key if none is given.
func (c caller) charge(keys ...string) result { return c.call(chargeMethod, usualRequest(), keys...) }

func (c caller) call(method string, req any, keys ...string) result {
	return c.invoke(keyed(c.t.Context(), keys...), method, req)
}

func (c caller) chargeIn(ctx context.Context, opts ...grpc.CallOption) result {
	return c.invoke(ctx, chargeMethod, usualRequest(), opts...)
}

func (c caller) chargeWithin(timeout time.Duration, key string) result {
	return c.chargeIn(within(c.t, timeout, key))
}

func within(t *testing.T, timeout time.Duration, keys ...string) context.Context {
	ctx, cancel := context.WithTimeout(keyed(t.Context(), keys...), timeout)
	t.Cleanup(cancel)
	return ctx
}

func (c caller) invoke(ctx context.Context, method string, req any, opts ...grpc.CallOption) result {
	res, start := result{t: c.t, resp: &testpb.Response{}}, time.Now()
	res.err = c.conn.Invoke(ctx, method, req, res.resp, append(opts, grpc.Header(&res.header), grpc.Trailer(&res.trailer))...)
	res.took = time.Since(start)
	c.settle()
	return res
}

// result is all that a caller sees of one call.
type result struct {
	t               *testing.T
	resp            *testpb.Response
	err             error
	header, trailer metadata.MD
	took            time.Duration
}

func (r result) replayed() bool {
	return slices.Equal(r.header["idempotent-replayed"], []string{"true"})
}

func (r result) wantAnswer(run int) result {
	r.t.Helper()
	if want := fmt.Sprint("run ", run); r.err != nil || r.resp.GetReceipt() != want {
		r.t.Fatalf("got %q, %v; want %q", r.resp.GetReceipt(), r.err, want)
	}
	return r
}

func (r result) wantFresh(run int) result {
	r.t.Helper()
	return r.wantAnswer(run).wantReplayed(false)
}

func (r result) wantReplay(run int) result {
	r.t.Helper()
	return r.wantAnswer(run).wantReplayed(true)
}

func (r result) wantReplayed(want bool) result {
	r.t.Helper()
	wantEqual(r.t, "marked as a replay", r.replayed(), want)
	return r
}

// wantCode is for errors that are not the guard's refusals.
func (r result) wantCode(want codes.Code) result {
	r.t.Helper()
	if status.Code(r.err) != want || idempotency.Reason(r.err) != "" {
		r.t.Fatalf("got %v with reason %q, want %v with none", r.err, idempotency.Reason(r.err), want)
	}
	return r
}

// wantTook is exact, and so only for the fake clock.
func (r result) wantTook(want time.Duration) result {
	r.t.Helper()
	wantEqual(r.t, "the call's duration", r.took, want)
	return r
}

// wireContract is each reason's code, and what it tells gRPC's built-in retry.
var wireContract = map[idempotency.RefusalReason]struct {
	code     codes.Code
	pushback string
}{
	"KEY_REQUIRED":      {codes.InvalidArgument, ""},
	"KEY_INVALID":       {codes.InvalidArgument, ""},
	"KEY_REUSED":        {codes.InvalidArgument, ""},
	"IN_PROGRESS":       {codes.Unavailable, "500"},
	"STORE_UNAVAILABLE": {codes.Unavailable, ""},
	"OVERLOADED":        {codes.Unavailable, ""},
	"OUTCOME_UNKNOWN":   {codes.Unknown, ""},
	"DUPLICATE":         {codes.AlreadyExists, ""},
	"RESULT_LOST":       {codes.DataLoss, ""},
}

// wantRefusal checks the whole wire contract of a reason.
func (r result) wantRefusal(reason idempotency.RefusalReason) result {
	r.t.Helper()
	st, want := status.Convert(r.err), wireContract[reason]
	if got := idempotency.Reason(r.err); got != reason || st.Code() != want.code {
		r.t.Fatalf("got %q, %v with reason %q; want %v with %q", r.resp.GetReceipt(), r.err, got, want.code, reason)
	}
	wantEqual(r.t, "the number of headers", len(r.header), 0)
	wantEqual(r.t, "pushback", r.pushback(), want.pushback)
	wantEqual(r.t, "is final", r.final(), want.code != codes.Unavailable && want.code != codes.Unknown)
	wantNoText(r.t, strings.ToLower(st.Proto().String()), errCut.Error(), "127.0.0.1", "redis", "tcp", "oom ")
	return r
}

// wantBroken checks for a handler's own error with the reason OUTCOME_UNKNOWN.
func (r result) wantBroken(own error) {
	r.t.Helper()
	got, want := status.Convert(r.err).Proto(), status.Convert(own).Proto()
	wantEqual(r.t, "the reason", idempotency.Reason(r.err), idempotency.ReasonOutcomeUnknown)
	if got.Details = got.Details[:len(got.Details)-1]; !proto.Equal(got, want) {
		r.t.Fatalf("got %v, want %v", got, want)
	}
	wantEqual(r.t, "headers and advice", []any{len(r.header), r.final(), r.pushback()}, []any{0, false, ""})
}

func (r result) final() bool {
	return slices.Equal(r.trailer["idempotent-final"], []string{fmt.Sprint(int(status.Code(r.err)))})
}

func (r result) pushback() string { return strings.Join(r.trailer["grpc-retry-pushback-ms"], ",") }

func inBackground[T any](fn func() T) <-chan T {
	done := make(chan T, 1)
	go func() { done <- fn() }()
	return done
}

// many starts n calls at once, and returns a function that waits for them.
func many(n int, call func(i int) result) func() []result {
	var wg sync.WaitGroup
	results := make([]result, n)
	for i := range results {
		wg.Go(func() { results[i] = call(i) })
	}
	return func() []result { wg.Wait(); return results }
}

// patience bounds a wait that only a fault can make long.
const patience = time.Minute

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for start := time.Now(); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Since(start) > patience {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// must is for set-up that cannot fail.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func wantEqual[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("%s: got %+v, want %+v", what, got, want)
	}
}

func wantText(t testing.TB, got any, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(fmt.Sprint(got), part) {
			t.Fatalf("%q is missing from: %v", part, got)
		}
	}
}

func wantNoText(t testing.TB, got string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if strings.Contains(got, part) {
			t.Fatalf("%q must not be in: %q", part, got)
		}
	}
}

// journal is a list that goroutines may add to.
type journal[T any] struct {
	mu    sync.Mutex
	items []T
}

func (j *journal[T]) add(item T) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.items = append(j.items, item)
}

func (j *journal[T]) all() []T {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.items)
}

func (p *replica) wantDecisions(want ...idempotency.Decision) []idempotency.Event {
	p.t.Helper()
	var got []idempotency.Decision
	events := p.events.all()
	for _, e := range events {
		got = append(got, e.Decision)
	}
	wantEqual(p.t, "decisions", got, want)
	return events
}
