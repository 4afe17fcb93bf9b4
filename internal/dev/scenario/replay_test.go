package scenario_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/memstore"
)

func TestReplayIsWhatAnUnguardedCallGets(t *testing.T) {
	random := make([]byte, 1<<20)
	_, _ = rand.Read(random)
	steps := map[string]rig.Action{
		"metadata":               rig.WithMetadata(nil),
		"an error with details":  rig.WithMetadata(rig.DetailedStatus(codes.Aborted).Err()),
		"an error not in UTF-8":  rig.WithMetadata(status.Error(codes.Aborted, "caf\xe9 100%")),
		"an error with no words": rig.FailWith(status.Error(codes.Aborted, "")),
		"an empty response":      func(context.Context, *testpb.Response) error { return nil },
		"unknown fields": func(_ context.Context, resp *testpb.Response) error {
			resp.Labels, resp.Lines = map[string]string{"a": "1", "b": ""}, []string{"", "x"}
			resp.ProtoReflect().SetUnknown([]byte{0xf8, 0x07, 0x01})
			return nil
		},
		"a large response":        rig.WithPayload(random),
		"a compressible response": rig.WithPayload(bytes.Repeat([]byte("receipt "), 100_000)),
	}
	r := rig.OnRedis(t)
	a, b := r.Pair(rig.SlowStore)
	for name, do := range steps {
		t.Log(name)
		same := func(ctx context.Context, resp *testpb.Response) error { resp.Reset(); return do(ctx, resp) }
		r.Script(same, same)
		want := a.Charge()
		a.Charge(name).WantReplayed(false).WantSameAs(want)
		b.Charge(name).WantReplayed(true).WantSameAs(want)
	}
	r.WantRuns(2 * len(steps))
}

func TestMetadataSetAfterTheCallerLeftIsReplayed(t *testing.T) {
	rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
		a := r.Replica()
		first := r.Hold(func() rig.Result { return a.ChargeWithin(time.Second, "k") })
		(<-first.Result).WantCode(codes.DeadlineExceeded)
		first.Next <- rig.WithMetadata(nil)

		res := a.Charge("k").WantReplay(1)
		rig.WantEqual(r.T, "metadata", [][]string{res.Header["x-list"], res.Trailer["x-cost"]}, [][]string{{"b", "a"}, {"2", "1"}})
	})
}

func TestHandlersStream(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		call := r.Replica().Begin("k")
		method, _ := grpc.Method(call.Ctx)
		rig.WantEqual(t, "the method", method, rig.ChargeMethod)
		rig.WantEqual(t, "SendHeader", grpc.SendHeader(call.Ctx, metadata.Pairs("x-early", "1")), nil)
		rig.WantEqual(t, "SetHeader afterwards", status.Code(grpc.SetHeader(call.Ctx, metadata.Pairs("x-late", "1"))), codes.Internal)
		// A refusal has no headers, even if the handler has sent some.
		call.Finish(rig.ErrInDoubt).WantRefusal(idempotency.ReasonOutcomeUnknown)
	})
}

func TestOuterInterceptorsCannotChangeTheStoredAnswer(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		r.Before = append(r.Before, func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			_ = grpc.SetHeader(ctx, metadata.Pairs("x-outer", "1"))
			resp, err := next(ctx, req)
			resp.(*testpb.Response).Amount++
			return resp, err
		})
		a := r.Replica()
		first := a.Begin("k")
		waiters := rig.Concurrently(5, func(int) rig.Result { return a.Charge("k") })
		a.AwaitWaiters(5)
		for _, res := range append([]rig.Result{first.Finish(nil), a.Charge("k")}, waiters()...) {
			rig.WantEqual(t, "the amount", res.WantAnswer(1).Resp.GetAmount(), 1)
			rig.WantEqual(t, "the outer header", res.Header["x-outer"], []string{"1"})
		}
	})
}

func TestHandlerThatChangesItsRequestIsStillReplayed(t *testing.T) {
	rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
		r.After = append(r.After, func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			req.(*testpb.Request).Note = "seen"
			return next(ctx, req)
		})
		a := r.Replica()
		a.Charge("k").WantFresh(1)
		a.Charge("k").WantReplay(1)
	})
}

// compressionSpy notes how responses were compressed.
type compressionSpy struct{ rig.List[string] }

func (*compressionSpy) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context   { return ctx }
func (*compressionSpy) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (*compressionSpy) HandleConn(context.Context, stats.ConnStats)                       {}

func (s *compressionSpy) HandleRPC(_ context.Context, event stats.RPCStats) {
	if header, ok := event.(*stats.InHeader); ok {
		s.Add(header.Compression)
	}
}

func TestHandlerChoosesItsCompressor(t *testing.T) {
	r := rig.NewService(t, memstore.New())
	var spy compressionSpy
	c := r.Replica().Dial(grpc.WithStatsHandler(&spy))
	for i, keys := range [][]string{{"k"}, nil} {
		call := r.Hold(func() rig.Result { return c.Charge(keys...) })
		rig.WantText(t, rig.Must(idempotency.ClientSupportedCompressors(call.Ctx)), gzip.Name)
		rig.WantEqual(t, "SetSendCompressor", idempotency.SetSendCompressor(call.Ctx, gzip.Name), nil)
		call.Finish(nil).WantFresh(i + 1)
	}
	c.Charge("k").WantReplay(1)
	rig.WantEqual(t, "compressors", spy.All(), []string{gzip.Name, gzip.Name, ""})
}

func TestRejectDuplicates(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a, b := r.Pair(idempotency.WithRejectDuplicates())
		first := a.Begin("k").FinishWith(rig.WithMetadata(nil)).WantFresh(1)
		details := status.Convert(b.Charge("k").WantRefusal(idempotency.ReasonDuplicate).Err).Details()
		rig.WantEqual(t, "the detail is the first response", proto.Equal(details[1].(*testpb.Response), first.Resp), true)

		a.Begin("failed").Finish(rig.ErrDeclined)
		b.Charge("failed").WantCode(codes.FailedPrecondition).WantReplayed(true)
		r.WantRuns(2)
	})
}

func TestAnswerThatCannotBeKeptIsLost(t *testing.T) {
	const framing = len("\x0a\x05run 1") + len("\x1a\x00\x00\x00\x00")
	small := rig.Options{idempotency.WithMaxAnswerSize(100)}
	for name, tc := range map[string]struct {
		opts  rig.Options
		do    rig.Action
		first codes.Code
		kept  bool
	}{
		"at the default limit":   {nil, rig.WithPayload(make([]byte, 4<<20-framing)), codes.OK, true},
		"over the default limit": {nil, rig.WithPayload(make([]byte, 4<<20-framing+1)), codes.OK, false},
		"over a chosen limit":    {small, rig.WithPayload(make([]byte, 100)), codes.OK, false},
		"a huge error":           {small, rig.FailWith(status.Error(codes.Aborted, string(make([]byte, 70<<10)))), codes.Aborted, false},
		"a response that is not UTF-8": {nil, func(_ context.Context, resp *testpb.Response) error {
			resp.Receipt = "\xff"
			return nil
		}, codes.Internal, false},
	} {
		t.Run(name, func(t *testing.T) {
			r := rig.NewService(t, memstore.New())
			a, b := r.Pair(append(tc.opts, idempotency.WithRerun())...)
			r.Script(tc.do)
			a.ChargeIn(rig.WithKeys(t.Context(), "k"), grpc.MaxCallRecvMsgSize(5<<20)).WantCode(tc.first)
			if retry := b.Charge("k"); tc.kept {
				retry.WantReplay(1)
			} else {
				retry.WantRefusal(idempotency.ReasonResultLost)
			}
			b.Call(rig.ChargeMethod, &testpb.Request{}, "k").WantRefusal(idempotency.ReasonKeyReused)
			r.WantRuns(1)
		})
	}
}

func TestLowerSizeLimitKeepsStoredAnswers(t *testing.T) {
	r := rig.NewService(t, memstore.New())
	before, room := r.Replica(idempotency.WithMaxAnswerSize(8<<20)), grpc.MaxCallRecvMsgSize(8<<20)
	r.Script(rig.WithPayload(bytes.Repeat([]byte("receipt "), 700_000)))
	first := before.ChargeIn(rig.WithKeys(t.Context(), "k"), room).WantFresh(1)
	for _, after := range []*rig.Replica{r.Replica(), r.Replica(idempotency.WithMaxAnswerSize(1))} {
		after.ChargeIn(rig.WithKeys(t.Context(), "k"), room).WantReplay(1).WantSameAs(first)
	}
	r.WantRuns(1)
}

func TestCredentialsAreStoredOnlyUnderEncryption(t *testing.T) {
	secrets := metadata.Pairs("set-cookie", "secret", "Authorization", "secret", "x-refresh-token", "secret", "x-api-key", "secret",
		"x-auth", "secret", "x-private-key", "secret", "x-csrf", "secret", "x-homepage-token", "secret")
	for name, opts := range map[string]rig.Options{"in the clear": nil, "encrypted": rig.Encrypted} {
		for _, commit := range []bool{false, true} {
			rig.SimulateCase(t, fmt.Sprint(name, ", committed ", commit), func(t *testing.T, r *rig.Service) {
				a := r.Replica(opts...)
				call := a.Begin("k")
				_ = grpc.SetHeader(call.Ctx, metadata.Join(secrets, metadata.Pairs("x-next-page-token", "7")))
				_ = grpc.SetTrailer(call.Ctx, secrets)
				if commit {
					r.Complete(call, rig.ReceiptOf("run 1")).Commit()
				}
				first, retry := call.Finish(nil).WantFresh(1), a.Charge("k").WantReplay(1)
				rig.WantNoText(t, string(r.Record("k").Data), "secret")
				rig.WantEqual(t, "other headers", retry.Header["x-next-page-token"], []string{"7"})
				for name, values := range secrets {
					rig.WantEqual(t, "the first caller's "+name, [][]string{first.Header[name], first.Trailer[name]}, [][]string{values, values})
					rig.WantEqual(t, "a retry gets "+name, len(retry.Header[name])+len(retry.Trailer[name]) > 0, opts != nil)
				}
			})
		}
	}
}
