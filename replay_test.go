package idempotency_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/memstore"
)

func detailedStatus(code codes.Code) *status.Status {
	return must(status.New(code, "declined: 100 €").WithDetails(
		&errdetails.ErrorInfo{Domain: "bank.example", Reason: "IN_PROGRESS"}, &testpb.Response{Receipt: "none"}))
}

// withMetadata sets headers and trailers in several goes, and then returns err.
func withMetadata(err error) step {
	return func(ctx context.Context, _ *testpb.Response) error {
		_ = grpc.SetHeader(ctx, metadata.Pairs("x-list", "b", "x-empty", "", "x-raw-bin", "\x00\xff"))
		_ = grpc.SendHeader(ctx, metadata.Pairs("x-list", "a"))
		_ = grpc.SetTrailer(ctx, metadata.Pairs("x-cost", "2", "x-raw-bin", "\xfe"))
		_ = grpc.SetTrailer(ctx, metadata.Pairs("x-cost", "1"))
		return err
	}
}

// wantSameAs compares all that a caller sees, but for the guard's own marks.
func (r result) wantSameAs(want result) {
	r.t.Helper()
	if !proto.Equal(r.resp, want.resp) || !proto.Equal(status.Convert(r.err).Proto(), status.Convert(want.err).Proto()) {
		r.t.Fatalf("got %.200v, %v; want %.200v, %v", r.resp, r.err, want.resp, want.err)
	}
	unmarked := func(md metadata.MD) metadata.MD {
		md = md.Copy()
		for _, name := range []string{"idempotent-replayed", "idempotent-final", "grpc-retry-pushback-ms", "content-type"} {
			delete(md, name)
		}
		return md
	}
	wantEqual(r.t, "headers", unmarked(r.header), unmarked(want.header))
	wantEqual(r.t, "trailers", unmarked(r.trailer), unmarked(want.trailer))
}

func TestReplayIsWhatAnUnguardedCallGets(t *testing.T) {
	random := make([]byte, 1<<20)
	_, _ = rand.Read(random)
	steps := map[string]step{
		"metadata":               withMetadata(nil),
		"an error with details":  withMetadata(detailedStatus(codes.Aborted).Err()),
		"an error not in UTF-8":  withMetadata(status.Error(codes.Aborted, "caf\xe9 100%")),
		"an error with no words": failWith(status.Error(codes.Aborted, "")),
		"an empty response":      func(context.Context, *testpb.Response) error { return nil },
		"unknown fields": func(_ context.Context, resp *testpb.Response) error {
			resp.Labels, resp.Lines = map[string]string{"a": "1", "b": ""}, []string{"", "x"}
			resp.ProtoReflect().SetUnknown([]byte{0xf8, 0x07, 0x01})
			return nil
		},
		"a large response":        withPayload(random),
		"a compressible response": withPayload(bytes.Repeat([]byte("receipt "), 100_000)),
	}
	r := onRedis(t)
	a, b := r.pair(slowStore)
	for name, do := range steps {
		t.Log(name)
		same := func(ctx context.Context, resp *testpb.Response) error { resp.Reset(); return do(ctx, resp) }
		r.script(same, same)
		want := a.charge()
		a.charge(name).wantReplayed(false).wantSameAs(want)
		b.charge(name).wantReplayed(true).wantSameAs(want)
	}
	r.wantRuns(2 * len(steps))
}

func withPayload(payload []byte) step {
	return func(_ context.Context, resp *testpb.Response) error { resp.Payload = payload; return nil }
}

func TestMetadataSetAfterTheCallerLeftIsReplayed(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		a := r.replica()
		first := r.hold(func() result { return a.chargeWithin(time.Second, "k") })
		(<-first.result).wantCode(codes.DeadlineExceeded)
		first.next <- withMetadata(nil)

		res := a.charge("k").wantReplay(1)
		wantEqual(r.t, "metadata", [][]string{res.header["x-list"], res.trailer["x-cost"]}, [][]string{{"b", "a"}, {"2", "1"}})
	})
}

func TestHandlersStream(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		call := r.replica().begin("k")
		method, _ := grpc.Method(call.ctx)
		wantEqual(t, "the method", method, chargeMethod)
		wantEqual(t, "SendHeader", grpc.SendHeader(call.ctx, metadata.Pairs("x-early", "1")), nil)
		wantEqual(t, "SetHeader afterwards", status.Code(grpc.SetHeader(call.ctx, metadata.Pairs("x-late", "1"))), codes.Internal)
		// A refusal has no headers, even if the handler has sent some.
		call.finish(errInDoubt).wantRefusal(idempotency.ReasonOutcomeUnknown)
	})
}

func TestOuterInterceptorsCannotChangeTheStoredAnswer(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.before = append(r.before, func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			_ = grpc.SetHeader(ctx, metadata.Pairs("x-outer", "1"))
			resp, err := next(ctx, req)
			resp.(*testpb.Response).Amount++
			return resp, err
		})
		a := r.replica()
		first := a.begin("k")
		waiters := many(5, func(int) result { return a.charge("k") })
		a.awaitWaiters(5)
		for _, res := range append([]result{first.finish(nil), a.charge("k")}, waiters()...) {
			wantEqual(t, "the amount", res.wantAnswer(1).resp.GetAmount(), 1)
			wantEqual(t, "the outer header", res.header["x-outer"], []string{"1"})
		}
	})
}

func TestHandlerThatChangesItsRequestIsStillReplayed(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		r.after = append(r.after, func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			req.(*testpb.Request).Note = "seen"
			return next(ctx, req)
		})
		a := r.replica()
		a.charge("k").wantFresh(1)
		a.charge("k").wantReplay(1)
	})
}

// compressionSpy notes how responses were compressed.
type compressionSpy struct{ journal[string] }

func (*compressionSpy) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context   { return ctx }
func (*compressionSpy) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (*compressionSpy) HandleConn(context.Context, stats.ConnStats)                       {}

func (s *compressionSpy) HandleRPC(_ context.Context, event stats.RPCStats) {
	if header, ok := event.(*stats.InHeader); ok {
		s.add(header.Compression)
	}
}

func TestHandlerChoosesItsCompressor(t *testing.T) {
	r := newRig(t, memstore.New())
	var spy compressionSpy
	c := r.replica().dial(grpc.WithStatsHandler(&spy))
	for i, keys := range [][]string{{"k"}, nil} {
		call := r.hold(func() result { return c.charge(keys...) })
		wantText(t, must(idempotency.ClientSupportedCompressors(call.ctx)), gzip.Name)
		wantEqual(t, "SetSendCompressor", idempotency.SetSendCompressor(call.ctx, gzip.Name), nil)
		call.finish(nil).wantFresh(i + 1)
	}
	c.charge("k").wantReplay(1)
	wantEqual(t, "compressors", spy.all(), []string{gzip.Name, gzip.Name, ""})
}

func TestRejectDuplicates(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		a, b := r.pair(idempotency.WithRejectDuplicates())
		first := a.begin("k").finishWith(withMetadata(nil)).wantFresh(1)
		details := status.Convert(b.charge("k").wantRefusal(idempotency.ReasonDuplicate).err).Details()
		wantEqual(t, "the detail is the first response", proto.Equal(details[1].(*testpb.Response), first.resp), true)

		a.begin("failed").finish(errDeclined)
		b.charge("failed").wantCode(codes.FailedPrecondition).wantReplayed(true)
		r.wantRuns(2)
	})
}

func TestAnswerThatCannotBeKeptIsLost(t *testing.T) {
	const framing = len("\x0a\x05run 1") + len("\x1a\x00\x00\x00\x00")
	small := options{idempotency.WithMaxAnswerSize(100)}
	for name, tc := range map[string]struct {
		opts  options
		do    step
		first codes.Code
		kept  bool
	}{
		"at the default limit":   {nil, withPayload(make([]byte, 4<<20-framing)), codes.OK, true},
		"over the default limit": {nil, withPayload(make([]byte, 4<<20-framing+1)), codes.OK, false},
		"over a chosen limit":    {small, withPayload(make([]byte, 100)), codes.OK, false},
		"a huge error":           {small, failWith(status.Error(codes.Aborted, string(make([]byte, 70<<10)))), codes.Aborted, false},
		"a response that is not UTF-8": {nil, func(_ context.Context, resp *testpb.Response) error {
			resp.Receipt = "\xff"
			return nil
		}, codes.Internal, false},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, memstore.New())
			a, b := r.pair(append(tc.opts, idempotency.WithRerun())...)
			r.script(tc.do)
			a.chargeIn(keyed(t.Context(), "k"), grpc.MaxCallRecvMsgSize(5<<20)).wantCode(tc.first)
			if retry := b.charge("k"); tc.kept {
				retry.wantReplay(1)
			} else {
				retry.wantRefusal(idempotency.ReasonResultLost)
			}
			b.call(chargeMethod, &testpb.Request{}, "k").wantRefusal(idempotency.ReasonKeyReused)
			r.wantRuns(1)
		})
	}
}

func TestLowerSizeLimitKeepsStoredAnswers(t *testing.T) {
	r := newRig(t, memstore.New())
	before, room := r.replica(idempotency.WithMaxAnswerSize(8<<20)), grpc.MaxCallRecvMsgSize(8<<20)
	r.script(withPayload(bytes.Repeat([]byte("receipt "), 700_000)))
	first := before.chargeIn(keyed(t.Context(), "k"), room).wantFresh(1)
	for _, after := range []*replica{r.replica(), r.replica(idempotency.WithMaxAnswerSize(1))} {
		after.chargeIn(keyed(t.Context(), "k"), room).wantReplay(1).wantSameAs(first)
	}
	r.wantRuns(1)
}

func TestCredentialsAreStoredOnlyUnderEncryption(t *testing.T) {
	secrets := metadata.Pairs("set-cookie", "secret", "Authorization", "secret", "x-refresh-token", "secret", "x-api-key", "secret",
		"x-auth", "secret", "x-private-key", "secret", "x-csrf", "secret", "x-homepage-token", "secret")
	for name, opts := range map[string]options{"in the clear": nil, "encrypted": encrypted} {
		for _, commit := range []bool{false, true} {
			simulateCase(t, fmt.Sprint(name, ", committed ", commit), func(t *testing.T, r *rig) {
				a := r.replica(opts...)
				call := a.begin("k")
				_ = grpc.SetHeader(call.ctx, metadata.Join(secrets, metadata.Pairs("x-next-page-token", "7")))
				_ = grpc.SetTrailer(call.ctx, secrets)
				if commit {
					r.complete(call, receiptOf("run 1")).commit()
				}
				first, retry := call.finish(nil).wantFresh(1), a.charge("k").wantReplay(1)
				wantNoText(t, string(r.record("k").Data), "secret")
				wantEqual(t, "other headers", retry.header["x-next-page-token"], []string{"7"})
				for name, values := range secrets {
					wantEqual(t, "the first caller's "+name, [][]string{first.header[name], first.trailer[name]}, [][]string{values, values})
					wantEqual(t, "a retry gets "+name, len(retry.header[name])+len(retry.trailer[name]) > 0, opts != nil)
				}
			})
		}
	}
}
