package scenario_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/memstore"
)

func TestStreamIsReplayed(t *testing.T) {
	declined := rig.Must(status.New(codes.FailedPrecondition, "declined").WithDetails(rig.UsualRequest())).Err()
	for _, ending := range []error{nil, declined} {
		for _, n := range []int{0, 3} {
			rig.SimulateCase(t, fmt.Sprint(n, " messages and ", status.Code(ending)), func(t *testing.T, r *rig.Service) {
				r.ServeFeed(func(run int64, out rig.Feed) error {
					call, _ := idempotency.FromContext(out.Context())
					err := errors.Join(out.SetHeader(metadata.Pairs("h", call.Key)), grpc.SetHeader(out.Context(), metadata.Pairs("h", "2")),
						rig.SendRows(out, run, n, 0))
					if late := n > 0 && out.SetHeader(metadata.Pairs("h", "late")) == nil; err != nil || late {
						t.Errorf("the handler got %v; a late header was taken: %t", err, late)
					}
					out.SetTrailer(metadata.Pairs("t-bin", "\xff"))
					return ending
				})
				a, b := r.Pair(rig.GuardWatch())
				for i, p := range []*rig.Replica{a, a, b} {
					got := p.Watch("k").WantRows(1, n).WantReplayed(i > 0)
					rig.WantEqual(t, "the status", status.Convert(got.Err).Proto().String(), status.Convert(ending).Proto().String())
					rig.WantEqual(t, "metadata", []any{got.Header["h"], got.Trailer["t-bin"], got.Final()}, []any{[]string{"k", "2"}, []string{"\xff"}, true})
				}
				a.Read(a.Open(rig.WithKeys(t.Context(), "k"), &testpb.Request{Account: "bob"})).WantRows(0, 0).WantRefusal(idempotency.ReasonKeyReused)
				a.WantDecisions(idempotency.Executed, idempotency.Replayed, idempotency.Refused)
				r.WantRuns(1)

				e := rig.Must(b.Guard.Inspect(t.Context(), "shared", rig.WatchMethod, "k"))
				rig.WantEqual(t, "the entry", []any{len(e.Messages), e.Messages != nil, e.Response == nil, e.Status.Code()}, []any{n, true, true, status.Code(ending)})
				for i, m := range e.Messages {
					rig.WantEqual(t, "a message", rig.Must(m.UnmarshalNew()).(*testpb.Response).GetReceipt(), rig.RowsOf(1, n)[i])
				}
			})
		}
	}
}

func TestStreamOutlivesItsCaller(t *testing.T) {
	rig.SimulateCase(t, "who leaves", func(t *testing.T, r *rig.Service) {
		left := make(chan struct{})
		r.ServeFeed(func(run int64, out rig.Feed) error {
			err := errors.Join(out.SendHeader(metadata.Pairs("h", "1")), out.Send(&testpb.Response{Receipt: "early"}))
			<-left
			return errors.Join(err, rig.SendRows(out, run, 2, 0))
		})
		a, b := r.Pair(rig.GuardWatch())
		ctx, leave := context.WithCancel(rig.WithKeys(t.Context(), "k"))
		first := a.Open(ctx, rig.UsualRequest())
		rig.WantEqual(t, "what arrives while the handler runs", []any{rig.Must(first.Header())["h"], rig.Must(first.Recv()).GetReceipt()}, []any{[]string{"1"}, "early"})
		leave()
		retry := rig.InBackground(func() rig.StreamResult { return b.Watch("k") })
		b.AwaitWaiters(1)
		close(left)
		got := <-retry
		rig.WantEqual(t, "the retry's messages", got.Rows, []string{"early", "1.0", "1.1"})
		got.WantCode(codes.OK).WantReplayed(true)
		r.WantRuns(1)
	})
	rig.SimulateCase(t, "who does not read", func(t *testing.T, r *rig.Service) {
		r.ServeFeed(func(run int64, out rig.Feed) error { return rig.SendRows(out, run, 300, 10<<10) })
		a, b := r.Pair(rig.GuardWatch(idempotency.WithWait(0)))
		first := a.Open(rig.WithKeys(t.Context(), "k"), rig.UsualRequest())
		synctest.Wait()
		b.Watch("k").WantRows(1, 300).WantCode(codes.OK).WantReplayed(true)
		a.Read(first).WantRows(1, 300).WantCode(codes.OK).WantReplayed(false)
		r.WantRuns(1)
	})
	rig.SimulateCase(t, "until the grace is over", func(t *testing.T, r *rig.Service) {
		r.ServeFeed(func(run int64, out rig.Feed) error {
			err := rig.TwoRows(run, out)
			<-out.Context().Done()
			return err
		})
		a := r.Replica(rig.GuardWatch())
		a.Read(a.Open(rig.WithTimeout(t, time.Second, "k"), rig.UsualRequest())).WantRows(1, 2).WantCode(codes.DeadlineExceeded)
		time.Sleep(2 * rig.DefaultGrace)
		a.Watch("k").WantRows(0, 0).WantRefusal(idempotency.ReasonOutcomeUnknown)
		r.WantRuns(1)
	})
}

func TestStreamOverTheLimit(t *testing.T) {
	const rows = 400
	for _, reader := range []string{"reads", "leaves", "stalls"} {
		rig.SimulateCase(t, "whose caller "+reader, func(t *testing.T, r *rig.Service) {
			finished := make(chan error, 1)
			r.ServeFeed(func(run int64, out rig.Feed) error {
				finished <- rig.SendRows(out, run, rows, 10<<10)
				return nil
			})
			a := r.Replica(rig.GuardWatch(idempotency.WithMaxAnswerSize(32 << 10)))
			ctx, leave := context.WithCancel(rig.WithKeys(t.Context(), "k"))
			defer leave()
			first := a.Open(ctx, rig.UsualRequest())
			synctest.Wait()
			rig.WantEqual(t, "the handler has finished, so all that it sent is in memory", len(finished) > 0, false)
			switch reader {
			case "reads":
				a.Read(first).WantRows(1, rows).WantCode(codes.OK)
			case "leaves":
				leave()
			case "stalls":
				time.Sleep(rig.DefaultGrace + time.Second)
				rig.WantEqual(t, "the handler has finished", len(finished), 1)
				got := a.Read(first)
				got.WantRows(1, min(len(got.Rows), rows-1))
				rig.WantEqual(t, "the reason", idempotency.Reason(got.Err), idempotency.ReasonResultLost)
			}
			rig.WantEqual(t, "Send's error", <-finished, nil)
			a.Watch("k").WantRows(0, 0).WantRefusal(idempotency.ReasonResultLost)
			r.WantRuns(1)
		})
	}
}

func TestStreamEndings(t *testing.T) {
	broken := status.Error(codes.Unavailable, "the database is down")
	failOnce := func(r *rig.Service, err error) {
		r.ServeFeed(func(run int64, out rig.Feed) error {
			if sent := rig.TwoRows(run, out); run > 1 {
				return sent
			}
			return err
		})
	}
	rig.SimulateCase(t, "NotExecuted", func(_ *testing.T, r *rig.Service) {
		failOnce(r, idempotency.NotExecuted(broken))
		a := r.Replica(rig.GuardWatch())
		a.Watch("k").WantRows(1, 2).WantCode(codes.Unavailable)
		a.Watch("k").WantRows(2, 2).WantCode(codes.OK)
	})
	rig.SimulateCase(t, "breakage and an operator", func(t *testing.T, r *rig.Service) {
		failOnce(r, broken)
		a := r.Replica(rig.GuardWatch())
		rig.WantEqual(t, "the reason", idempotency.Reason(a.Watch("k").WantRows(1, 2).Err), idempotency.ReasonOutcomeUnknown)
		a.Watch("k").WantRows(0, 0).WantUnknownWith(broken)
		e := rig.Must(a.Guard.Inspect(t.Context(), "shared", rig.WatchMethod, "k"))
		rig.WantText(t, a.Guard.Settle(t.Context(), e, idempotency.Succeeded([]*testpb.Request{{}})), "not a idempotency.test.Request")
		rig.WantEqual(t, "Settle", a.Guard.Settle(t.Context(), e, idempotency.Succeeded([]*testpb.Response{{Receipt: "7.0"}, {Receipt: "7.1"}})), nil)
		a.Watch("k").WantRows(7, 2).WantCode(codes.OK)
		r.WantRuns(1)
	})
	rig.SimulateCase(t, "a reconciler", func(_ *testing.T, r *rig.Service) {
		failOnce(r, broken)
		a := r.Replica(rig.GuardWatch(idempotency.WithReconcile(func(context.Context, *testpb.Request) (idempotency.Verdict, error) {
			return idempotency.Succeeded(&testpb.Response{Receipt: "7.0"}), nil
		})))
		a.Watch("k")
		a.Watch("k").WantRows(7, 1).WantCode(codes.OK)
		r.WantRuns(1)
	})
	rig.SimulateCase(t, "a message that cannot be sent", func(t *testing.T, r *rig.Service) {
		r.ServeFeed(func(run int64, out rig.Feed) error {
			_, _ = rig.TwoRows(run, out), out.SendMsg(rig.UsualRequest())
			return nil
		})
		a := r.Replica(rig.GuardWatch())
		rig.WantText(t, a.Watch("k").WantRows(1, 2).Err, "the first was a idempotency.test.Response")
		rig.WantEqual(t, "the reason", idempotency.Reason(a.Watch("k").WantRows(0, 0).Err), idempotency.ReasonOutcomeUnknown)
	})
	rig.SimulateCase(t, "a panic", func(_ *testing.T, r *rig.Service) {
		r.ServerOptions = []grpc.ServerOption{grpc.StreamInterceptor(func(srv any, ss grpc.ServerStream, _ *grpc.StreamServerInfo, next grpc.StreamHandler) (err error) {
			defer func() {
				if recover() != nil {
					err = status.Error(codes.Internal, "recovered")
				}
			}()
			return next(srv, ss)
		})}
		r.ServeFeed(func(run int64, out rig.Feed) error { panic(fmt.Sprint(rig.TwoRows(run, out))) })
		a := r.Replica(rig.GuardWatch())
		a.Watch("k").WantRows(1, 2).WantCode(codes.Internal)
		a.Watch("k").WantRows(0, 0).WantRefusal(idempotency.ReasonOutcomeUnknown)
	})
	rig.SimulateCase(t, "two runs are never joined", func(t *testing.T, r *rig.Service) {
		resume := make(chan struct{})
		r.ServeFeed(func(run int64, out rig.Feed) error {
			err := rig.SendRows(out, run, int(run), 0)
			if run == 1 {
				<-resume
			}
			return err
		})
		a, b := r.Pair(rig.GuardWatch(idempotency.WithRerun()))
		first := rig.InBackground(func() rig.StreamResult { return a.Watch("k") })
		synctest.Wait()
		a.Store.Cut()
		time.Sleep(2 * rig.DefaultLease)
		second := b.Watch("k")
		a.Store.Restore()
		close(resume)
		second.WantRows(2, 2)
		rig.WantEqual(t, "the reason", idempotency.Reason((<-first).WantRows(1, 1).Err), idempotency.ReasonInProgress)
		a.Watch("k").WantRows(2, 2).WantCode(codes.OK)
	})
	rig.SimulateCase(t, "steps and Complete", func(t *testing.T, r *rig.Service) {
		commits := 0
		r.ServeFeed(func(run int64, out rig.Feed) error {
			if run == 1 && idempotency.Complete(out.Context(), &rig.FakeTx{Store: r.Store}, &testpb.Response{}) == nil {
				t.Error("Complete took a stream's answer")
			}
			id, err := idempotency.Step(out.Context(), "book", func(ctx context.Context) (int64, error) {
				tx := &rig.FakeTx{Store: r.Store}
				err := idempotency.Complete(ctx, tx, run)
				tx.Commit()
				commits++
				return run, err
			})
			if err = errors.Join(err, rig.TwoRows(id, out)); run == 1 {
				return broken
			}
			return err
		})
		a := r.Replica(rig.GuardWatch(idempotency.WithRerun()))
		a.Watch("k").WantRows(1, 2)
		a.Watch("k").WantRows(1, 2).WantCode(codes.OK).WantReplayed(false)
		rig.WantEqual(t, "runs and commits", []int{int(r.Runs.Load()), commits}, []int{2, 1})
	})
}

func TestStreamPolicies(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		r.ServeFeed(rig.TwoRows)
		r.Replica(idempotency.ForMethod(bankService)).Watch("k").WantRefusal(idempotency.ReasonKeyInvalid)
		r.Replica(rig.GuardWatch(idempotency.WithRequiredKey())).Watch().WantRefusal(idempotency.ReasonKeyRequired)
		r.Replica(idempotency.WithSingleTransaction(), rig.GuardWatch()).Watch("k").WantRows(1, 2).WantCode(codes.OK)
		_, err := idempotency.New(r.Store, r.Scope, rig.GuardWatch(idempotency.WithSingleTransaction()))
		rig.WantText(t, err, "WithSingleTransaction", "stream")
		r.Replica(rig.GuardWatch(idempotency.WithKeyField("request_id"))).Watch().WantRows(2, 2)

		byField := r.Replica(rig.GuardWatch(idempotency.WithKeyField("account")))
		byField.Watch().WantRows(3, 2)
		byField.Watch().WantRows(3, 2).WantReplayed(true)
		byFunc := r.Replica(rig.GuardWatch(idempotency.WithRejectDuplicates(), idempotency.WithKeyFunc(func(_ context.Context, req *testpb.Request) (string, error) {
			return fmt.Sprint(req.GetAmount()), nil
		})))
		byFunc.Watch().WantRows(4, 2)
		byFunc.Watch().WantRows(0, 0).WantRefusal(idempotency.ReasonDuplicate)

		r.ServerOptions = []grpc.ServerOption{grpc.StreamInterceptor(r.Replica(rig.GuardWatch()).Guard.StreamServerInterceptor())}
		rig.WantText(t, r.Replica(rig.GuardWatch()).Watch("j").Err, "two guards")

		r.Register = func(*grpc.Server) {}
		r.ServerOptions = []grpc.ServerOption{grpc.UnknownServiceHandler(func(any, grpc.ServerStream) error { r.Runs.Add(1); return nil })}
		rig.WantText(t, r.Replica(rig.GuardWatch(idempotency.WithKeyField("account"))).Watch().Err, "registered on a grpc-go server")
		r.WantRuns(4)
	})
}

func TestStreamClient(t *testing.T) {
	client := func(p *rig.Replica, opts ...idempotency.Option) rig.Caller {
		return p.Dial(grpc.WithChainStreamInterceptor(idempotency.StreamClientInterceptor(opts...)))
	}
	rig.SimulateCase(t, "adds a key only where it is wanted", func(t *testing.T, r *rig.Service) {
		r.ServeFeed(rig.TwoRows)
		client(r.Replica()).Watch().WantRows(1, 2).WantCode(codes.OK)
		a := r.Replica(rig.GuardWatch(idempotency.WithRequiredKey()))
		c := client(a, rig.GuardWatch())
		c.Watch().WantRows(2, 2).WantCode(codes.OK)
		c.Watch().WantRows(3, 2).WantCode(codes.OK)
		key, _ := idempotency.KeyFromError(client(r.Replica()).Watch("own").WantRefusal(idempotency.ReasonKeyInvalid).Err)
		rig.WantEqual(t, "the key", key, "own")
		_, err := testpb.NewBankClient(client(a, idempotency.WithTTL(0)).Conn).Watch(t.Context(), rig.UsualRequest())
		rig.WantText(t, err, "WithTTL")
	})
	rig.SimulateCase(t, "resumes with a dated key, in a field too", func(t *testing.T, r *rig.Service) {
		r.ServeFeed(func(run int64, out rig.Feed) error {
			time.Sleep(2 * time.Second)
			return rig.TwoRows(run, out)
		})
		policy := rig.GuardWatch(idempotency.WithKeyField("request_id"))
		c, req := client(r.Replica(policy), policy), rig.UsualRequest()
		key, _ := idempotency.KeyFromError(c.Read(c.Open(rig.WithTimeout(t, time.Second), req)).WantCode(codes.DeadlineExceeded).Err)
		resume := func() rig.StreamResult { return c.Read(c.Open(idempotency.ContextWithKey(t.Context(), key), req)) }
		resume().WantRows(1, 2).WantReplayed(true)
		time.Sleep(2 * rig.DefaultTTL)
		resume().WantRefusal(idempotency.ReasonOutcomeUnknown)
		rig.WantEqual(t, "the caller's own request's field", req.GetRequestId(), "")
		r.WantRuns(1)
	})
	rig.SimulateCase(t, "derives the key inside a handler", func(t *testing.T, r *rig.Service) {
		far := rig.NewService(t, memstore.New())
		far.ServeFeed(rig.TwoRows)
		c := client(far.Replica(rig.GuardWatch()), rig.GuardWatch())
		var got rig.List[[]string]
		for _, err := range []error{status.Error(codes.Unavailable, "down"), nil} {
			r.Script(func(ctx context.Context, _ *testpb.Response) error {
				got.Add(c.Read(c.Open(ctx, rig.UsualRequest())).Rows)
				return err
			})
		}
		a := r.Replica(idempotency.WithRerun())
		a.Charge("k")
		a.Charge("k").WantFresh(2)
		rig.WantEqual(t, "what the two runs read", got.All(), [][]string{rig.RowsOf(1, 2), rig.RowsOf(1, 2)})
		far.WantRuns(1)
	})
}

func TestStreamWithAPolicyInItsSchema(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		order := nextBank().Messages().ByName("Order")
		desc := grpc.StreamDesc{StreamName: "Export", ServerStreams: true, Handler: func(_ any, out grpc.ServerStream) error {
			req := dynamicpb.NewMessage(order)
			err := out.RecvMsg(req)
			return errors.Join(err, out.SendMsg(nextReceipt(fmt.Sprint(req.Get(order.Fields().ByName("payer")), r.Runs.Add(1)))))
		}}
		r.Register = func(srv *grpc.Server) {
			srv.RegisterService(&grpc.ServiceDesc{ServiceName: "next.Bank", Streams: []grpc.StreamDesc{desc}}, nil)
		}
		a := r.Replica()
		export := func(c rig.Caller, keys ...string) rig.StreamResult {
			in := rig.Must(c.Conn.NewStream(rig.WithKeys(t.Context(), keys...), &desc, "/next.Bank/Export"))
			rig.Must(0, errors.Join(in.SendMsg(rig.UsualRequest()), in.CloseSend()))
			return c.Read(&grpc.GenericClientStream[testpb.Request, testpb.Response]{ClientStream: in})
		}
		export(a.Caller).WantRefusal(idempotency.ReasonKeyRequired)
		keying := a.Dial(grpc.WithStreamInterceptor(idempotency.StreamClientInterceptor()))
		rig.WantEqual(t, "the messages", [][]string{export(keying).Rows, export(keying, "k").Rows, export(a.Caller, "k").Rows},
			[][]string{{"alice 1"}, {"alice 2"}, {"alice 2"}})
	})
}

func TestKeylessStreamAllocatesLittle(t *testing.T) {
	guard := rig.NewGuard(memstore.New(), rig.GuardWatch(), idempotency.WithKeylessObserver(func(context.Context, string) {}))
	intercept, runs := guard.StreamServerInterceptor(), 0
	var ss grpc.ServerStream = contextStream{ctx: metadata.NewIncomingContext(t.Context(), metadata.Pairs("user-agent", "test"))}
	for _, method := range []string{rig.WatchMethod, "/not.Named/Watch"} {
		info := &grpc.StreamServerInfo{FullMethod: method, IsServerStream: true}
		var handler grpc.StreamHandler = func(any, grpc.ServerStream) error { runs++; return nil }
		if n := testing.AllocsPerRun(99, func() { _ = intercept(nil, ss, info, handler) }); n > maxKeylessAllocs {
			t.Errorf("a call to %s makes %v allocations", method, n)
		}
	}
	rig.WantEqual(t, "runs", runs, 200)
}

type contextStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s contextStream) Context() context.Context { return s.ctx }
