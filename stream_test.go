package idempotency_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/memstore"
)

const watchMethod = testpb.Bank_Watch_FullMethodName

type feed = grpc.ServerStreamingServer[testpb.Response]

type feedService struct {
	testpb.UnimplementedBankServer
	handle func(*testpb.Request, feed) error
}

func (s feedService) Watch(req *testpb.Request, out feed) error { return s.handle(req, out) }

// serveFeed gives Watch a handler, which is told the number of its run.
func (r *rig) serveFeed(handle func(run int64, out feed) error) {
	r.register = func(srv *grpc.Server) {
		testpb.RegisterBankServer(srv, feedService{handle: func(req *testpb.Request, out feed) error {
			if req.GetAccount() != "alice" {
				r.t.Errorf("the handler got the request %v", req)
			}
			return handle(r.runs.Add(1), out)
		}})
	}
}

// sendRows sends "run.0", "run.1" and so on in one message, which it reuses.
func sendRows(out feed, run int64, n, size int) error {
	row := &testpb.Response{Payload: make([]byte, size)}
	for i := range n {
		row.Receipt = fmt.Sprint(run, ".", i)
		if err := out.Send(row); err != nil {
			return err
		}
	}
	return nil
}

func rowsOf(run, n int) (rows []string) {
	for i := range n {
		rows = append(rows, fmt.Sprint(run, ".", i))
	}
	return rows
}

func twoRows(run int64, out feed) error { return sendRows(out, run, 2, 0) }

func guardWatch(opts ...idempotency.Option) idempotency.Option {
	return idempotency.ForMethod(watchMethod, opts...)
}

func (c caller) open(ctx context.Context, req *testpb.Request) grpc.ServerStreamingClient[testpb.Response] {
	return must(testpb.NewBankClient(c.conn).Watch(ctx, req))
}

// streamed is a result, with the receipts of its messages.
type streamed struct {
	result
	rows []string
}

func (c caller) watch(keys ...string) streamed {
	return c.read(c.open(keyed(c.t.Context(), keys...), usualRequest()))
}

func (c caller) read(in grpc.ServerStreamingClient[testpb.Response]) streamed {
	s := streamed{result: result{t: c.t}}
	row, err := in.Recv()
	for ; err == nil; row, err = in.Recv() {
		s.rows = append(s.rows, row.GetReceipt())
	}
	if err != io.EOF { //nolint:errorlint // Callers compare it so.
		s.err = err
	}
	s.header, _ = in.Header()
	s.trailer = in.Trailer()
	return s
}

func (s streamed) wantRows(run, n int) result {
	s.t.Helper()
	wantEqual(s.t, fmt.Sprint("the messages before ", s.err), s.rows, rowsOf(run, n))
	return s.result
}

func TestStreamIsReplayed(t *testing.T) {
	declined := must(status.New(codes.FailedPrecondition, "declined").WithDetails(usualRequest())).Err()
	for _, ending := range []error{nil, declined} {
		for _, n := range []int{0, 3} {
			simulateCase(t, fmt.Sprint(n, " messages and ", status.Code(ending)), func(t *testing.T, r *rig) {
				r.serveFeed(func(run int64, out feed) error {
					call, _ := idempotency.FromContext(out.Context())
					err := errors.Join(out.SetHeader(metadata.Pairs("h", call.Key)), grpc.SetHeader(out.Context(), metadata.Pairs("h", "2")),
						sendRows(out, run, n, 0))
					if late := n > 0 && out.SetHeader(metadata.Pairs("h", "late")) == nil; err != nil || late {
						t.Errorf("the handler got %v; a late header was taken: %t", err, late)
					}
					out.SetTrailer(metadata.Pairs("t-bin", "\xff"))
					return ending
				})
				a, b := r.pair(guardWatch())
				for i, p := range []*replica{a, a, b} {
					got := p.watch("k").wantRows(1, n).wantReplayed(i > 0)
					wantEqual(t, "the status", status.Convert(got.err).Proto().String(), status.Convert(ending).Proto().String())
					wantEqual(t, "metadata", []any{got.header["h"], got.trailer["t-bin"], got.final()}, []any{[]string{"k", "2"}, []string{"\xff"}, true})
				}
				a.read(a.open(keyed(t.Context(), "k"), &testpb.Request{Account: "bob"})).wantRows(0, 0).wantRefusal(idempotency.ReasonKeyReused)
				a.wantDecisions(idempotency.Executed, idempotency.Replayed, idempotency.Refused)
				r.wantRuns(1)

				e := must(b.guard.Inspect(t.Context(), "shared", watchMethod, "k"))
				wantEqual(t, "the entry", []any{len(e.Messages), e.Messages != nil, e.Response == nil, e.Status.Code()}, []any{n, true, true, status.Code(ending)})
				for i, m := range e.Messages {
					wantEqual(t, "a message", must(m.UnmarshalNew()).(*testpb.Response).GetReceipt(), rowsOf(1, n)[i])
				}
			})
		}
	}
}

func TestStreamOutlivesItsCaller(t *testing.T) {
	simulateCase(t, "who leaves", func(t *testing.T, r *rig) {
		left := make(chan struct{})
		r.serveFeed(func(run int64, out feed) error {
			err := errors.Join(out.SendHeader(metadata.Pairs("h", "1")), out.Send(&testpb.Response{Receipt: "early"}))
			<-left
			return errors.Join(err, sendRows(out, run, 2, 0))
		})
		a, b := r.pair(guardWatch())
		ctx, leave := context.WithCancel(keyed(t.Context(), "k"))
		first := a.open(ctx, usualRequest())
		wantEqual(t, "what arrives while the handler runs", []any{must(first.Header())["h"], must(first.Recv()).GetReceipt()}, []any{[]string{"1"}, "early"})
		leave()
		retry := inBackground(func() streamed { return b.watch("k") })
		b.awaitWaiters(1)
		close(left)
		got := <-retry
		wantEqual(t, "the retry's messages", got.rows, []string{"early", "1.0", "1.1"})
		got.wantCode(codes.OK).wantReplayed(true)
		r.wantRuns(1)
	})
	simulateCase(t, "who does not read", func(t *testing.T, r *rig) {
		r.serveFeed(func(run int64, out feed) error { return sendRows(out, run, 300, 10<<10) })
		a, b := r.pair(guardWatch(idempotency.WithWait(0)))
		first := a.open(keyed(t.Context(), "k"), usualRequest())
		synctest.Wait()
		b.watch("k").wantRows(1, 300).wantCode(codes.OK).wantReplayed(true)
		a.read(first).wantRows(1, 300).wantCode(codes.OK).wantReplayed(false)
		r.wantRuns(1)
	})
	simulateCase(t, "until the grace is over", func(t *testing.T, r *rig) {
		r.serveFeed(func(run int64, out feed) error {
			err := twoRows(run, out)
			<-out.Context().Done()
			return err
		})
		a := r.replica(guardWatch())
		a.read(a.open(within(t, time.Second, "k"), usualRequest())).wantRows(1, 2).wantCode(codes.DeadlineExceeded)
		time.Sleep(2 * defaultGrace)
		a.watch("k").wantRows(0, 0).wantRefusal(idempotency.ReasonOutcomeUnknown)
		r.wantRuns(1)
	})
}

func TestStreamOverTheLimit(t *testing.T) {
	const rows = 400
	for _, reader := range []string{"reads", "leaves", "stalls"} {
		simulateCase(t, "whose caller "+reader, func(t *testing.T, r *rig) {
			finished := make(chan error, 1)
			r.serveFeed(func(run int64, out feed) error {
				finished <- sendRows(out, run, rows, 10<<10)
				return nil
			})
			a := r.replica(guardWatch(idempotency.WithMaxAnswerSize(32 << 10)))
			ctx, leave := context.WithCancel(keyed(t.Context(), "k"))
			defer leave()
			first := a.open(ctx, usualRequest())
			synctest.Wait()
			wantEqual(t, "the handler has finished, so all that it sent is in memory", len(finished) > 0, false)
			switch reader {
			case "reads":
				a.read(first).wantRows(1, rows).wantCode(codes.OK)
			case "leaves":
				leave()
			case "stalls":
				time.Sleep(defaultGrace + time.Second)
				wantEqual(t, "the handler has finished", len(finished), 1)
				got := a.read(first)
				got.wantRows(1, min(len(got.rows), rows-1))
				wantEqual(t, "the reason", idempotency.Reason(got.err), idempotency.ReasonResultLost)
			}
			wantEqual(t, "Send's error", <-finished, nil)
			a.watch("k").wantRows(0, 0).wantRefusal(idempotency.ReasonResultLost)
			r.wantRuns(1)
		})
	}
}

func TestStreamEndings(t *testing.T) {
	broken := status.Error(codes.Unavailable, "the database is down")
	failOnce := func(r *rig, err error) {
		r.serveFeed(func(run int64, out feed) error {
			if sent := twoRows(run, out); run > 1 {
				return sent
			}
			return err
		})
	}
	simulateCase(t, "NotExecuted", func(_ *testing.T, r *rig) {
		failOnce(r, idempotency.NotExecuted(broken))
		a := r.replica(guardWatch())
		a.watch("k").wantRows(1, 2).wantCode(codes.Unavailable)
		a.watch("k").wantRows(2, 2).wantCode(codes.OK)
	})
	simulateCase(t, "breakage and an operator", func(t *testing.T, r *rig) {
		failOnce(r, broken)
		a := r.replica(guardWatch())
		wantEqual(t, "the reason", idempotency.Reason(a.watch("k").wantRows(1, 2).err), idempotency.ReasonOutcomeUnknown)
		a.watch("k").wantRows(0, 0).wantBroken(broken)
		e := must(a.guard.Inspect(t.Context(), "shared", watchMethod, "k"))
		wantText(t, a.guard.Settle(t.Context(), e, idempotency.Succeeded([]*testpb.Request{{}})), "not a idempotency.test.Request")
		wantEqual(t, "Settle", a.guard.Settle(t.Context(), e, idempotency.Succeeded([]*testpb.Response{{Receipt: "7.0"}, {Receipt: "7.1"}})), nil)
		a.watch("k").wantRows(7, 2).wantCode(codes.OK)
		r.wantRuns(1)
	})
	simulateCase(t, "a reconciler", func(_ *testing.T, r *rig) {
		failOnce(r, broken)
		a := r.replica(guardWatch(idempotency.WithReconcile(func(context.Context, *testpb.Request) (idempotency.Verdict, error) {
			return idempotency.Succeeded(&testpb.Response{Receipt: "7.0"}), nil
		})))
		a.watch("k")
		a.watch("k").wantRows(7, 1).wantCode(codes.OK)
		r.wantRuns(1)
	})
	simulateCase(t, "a message that cannot be sent", func(t *testing.T, r *rig) {
		r.serveFeed(func(run int64, out feed) error {
			_, _ = twoRows(run, out), out.SendMsg(usualRequest())
			return nil
		})
		a := r.replica(guardWatch())
		wantText(t, a.watch("k").wantRows(1, 2).err, "the first was a idempotency.test.Response")
		wantEqual(t, "the reason", idempotency.Reason(a.watch("k").wantRows(0, 0).err), idempotency.ReasonOutcomeUnknown)
	})
	simulateCase(t, "a panic", func(_ *testing.T, r *rig) {
		r.serverOptions = []grpc.ServerOption{grpc.StreamInterceptor(func(srv any, ss grpc.ServerStream, _ *grpc.StreamServerInfo, next grpc.StreamHandler) (err error) {
			defer func() {
				if recover() != nil {
					err = status.Error(codes.Internal, "recovered")
				}
			}()
			return next(srv, ss)
		})}
		r.serveFeed(func(run int64, out feed) error { panic(fmt.Sprint(twoRows(run, out))) })
		a := r.replica(guardWatch())
		a.watch("k").wantRows(1, 2).wantCode(codes.Internal)
		a.watch("k").wantRows(0, 0).wantRefusal(idempotency.ReasonOutcomeUnknown)
	})
	simulateCase(t, "two runs are never joined", func(t *testing.T, r *rig) {
		resume := make(chan struct{})
		r.serveFeed(func(run int64, out feed) error {
			err := sendRows(out, run, int(run), 0)
			if run == 1 {
				<-resume
			}
			return err
		})
		a, b := r.pair(guardWatch(idempotency.WithRerun()))
		first := inBackground(func() streamed { return a.watch("k") })
		synctest.Wait()
		a.link.cut()
		time.Sleep(2 * defaultLease)
		second := b.watch("k")
		a.link.heal()
		close(resume)
		second.wantRows(2, 2)
		wantEqual(t, "the reason", idempotency.Reason((<-first).wantRows(1, 1).err), idempotency.ReasonInProgress)
		a.watch("k").wantRows(2, 2).wantCode(codes.OK)
	})
	simulateCase(t, "steps and Complete", func(t *testing.T, r *rig) {
		commits := 0
		r.serveFeed(func(run int64, out feed) error {
			if err := idempotency.Complete(out.Context(), &fakeTx{store: r.store}, &testpb.Response{}); err == nil {
				t.Error("Complete took a stream's answer")
			}
			id, err := idempotency.Step(out.Context(), "book", func(ctx context.Context) (int64, error) {
				tx := &fakeTx{store: r.store}
				err := idempotency.Complete(ctx, tx, run)
				tx.commit()
				commits++
				return run, err
			})
			if err = errors.Join(err, twoRows(id, out)); run == 1 {
				return broken
			}
			return err
		})
		a := r.replica(guardWatch(idempotency.WithRerun()))
		a.watch("k").wantRows(1, 2)
		a.watch("k").wantRows(1, 2).wantCode(codes.OK).wantReplayed(false)
		wantEqual(t, "runs and commits", []int{int(r.runs.Load()), commits}, []int{2, 1})
	})
}

func TestStreamPolicies(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.serveFeed(twoRows)
		r.replica(idempotency.ForMethod(bankService)).watch("k").wantRefusal(idempotency.ReasonKeyInvalid)
		r.replica(guardWatch(idempotency.WithRequiredKey())).watch().wantRefusal(idempotency.ReasonKeyRequired)
		r.replica(idempotency.WithSingleTransaction(), guardWatch()).watch("k").wantRows(1, 2).wantCode(codes.OK)
		_, err := idempotency.New(r.store, r.scope, guardWatch(idempotency.WithSingleTransaction()))
		wantText(t, err, "WithSingleTransaction", "stream")
		r.replica(guardWatch(idempotency.WithKeyField("request_id"))).watch().wantRows(2, 2)

		byField := r.replica(guardWatch(idempotency.WithKeyField("account")))
		byField.watch().wantRows(3, 2)
		byField.watch().wantRows(3, 2).wantReplayed(true)
		byFunc := r.replica(guardWatch(idempotency.WithRejectDuplicates(), idempotency.WithKeyFunc(func(_ context.Context, req *testpb.Request) (string, error) {
			return fmt.Sprint(req.GetAmount()), nil
		})))
		byFunc.watch().wantRows(4, 2)
		byFunc.watch().wantRows(0, 0).wantRefusal(idempotency.ReasonDuplicate)

		r.serverOptions = []grpc.ServerOption{grpc.StreamInterceptor(r.replica(guardWatch()).guard.StreamServerInterceptor())}
		wantText(t, r.replica(guardWatch()).watch("j").err, "two guards")

		r.register = func(*grpc.Server) {}
		r.serverOptions = []grpc.ServerOption{grpc.UnknownServiceHandler(func(any, grpc.ServerStream) error { r.runs.Add(1); return nil })}
		wantText(t, r.replica(guardWatch(idempotency.WithKeyField("account"))).watch().err, "registered on a grpc-go server")
		r.wantRuns(4)
	})
}

func TestStreamClient(t *testing.T) {
	client := func(p *replica, opts ...idempotency.Option) caller {
		return p.dial(grpc.WithChainStreamInterceptor(idempotency.StreamClientInterceptor(opts...)))
	}
	simulateCase(t, "adds a key only where it is wanted", func(t *testing.T, r *rig) {
		r.serveFeed(twoRows)
		client(r.replica()).watch().wantRows(1, 2).wantCode(codes.OK)
		a := r.replica(guardWatch(idempotency.WithRequiredKey()))
		c := client(a, guardWatch())
		c.watch().wantRows(2, 2).wantCode(codes.OK)
		c.watch().wantRows(3, 2).wantCode(codes.OK)
		key, _ := idempotency.KeyFromError(client(r.replica()).watch("own").wantRefusal(idempotency.ReasonKeyInvalid).err)
		wantEqual(t, "the key", key, "own")
		_, err := testpb.NewBankClient(client(a, idempotency.WithTTL(0)).conn).Watch(t.Context(), usualRequest())
		wantText(t, err, "WithTTL")
	})
	simulateCase(t, "resumes with a dated key, in a field too", func(t *testing.T, r *rig) {
		r.serveFeed(func(run int64, out feed) error {
			time.Sleep(2 * time.Second)
			return twoRows(run, out)
		})
		policy := guardWatch(idempotency.WithKeyField("request_id"))
		c, req := client(r.replica(policy), policy), usualRequest()
		key, _ := idempotency.KeyFromError(c.read(c.open(within(t, time.Second), req)).wantCode(codes.DeadlineExceeded).err)
		resume := func() streamed { return c.read(c.open(idempotency.ContextWithKey(t.Context(), key), req)) }
		resume().wantRows(1, 2).wantReplayed(true)
		time.Sleep(2 * defaultTTL)
		resume().wantRefusal(idempotency.ReasonOutcomeUnknown)
		wantEqual(t, "the caller's own request's field", req.GetRequestId(), "")
		r.wantRuns(1)
	})
	simulateCase(t, "derives the key inside a handler", func(t *testing.T, r *rig) {
		far := newRig(t, memstore.New())
		far.serveFeed(twoRows)
		c := client(far.replica(guardWatch()), guardWatch())
		var got journal[[]string]
		for _, err := range []error{status.Error(codes.Unavailable, "down"), nil} {
			r.script(func(ctx context.Context, _ *testpb.Response) error {
				got.add(c.read(c.open(ctx, usualRequest())).rows)
				return err
			})
		}
		a := r.replica(idempotency.WithRerun())
		a.charge("k")
		a.charge("k").wantFresh(2)
		wantEqual(t, "what the two runs read", got.all(), [][]string{rowsOf(1, 2), rowsOf(1, 2)})
		far.wantRuns(1)
	})
}

func TestStreamWithAPolicyInItsSchema(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		order := nextBank().Messages().ByName("Order")
		desc := grpc.StreamDesc{StreamName: "Export", ServerStreams: true, Handler: func(_ any, out grpc.ServerStream) error {
			req := dynamicpb.NewMessage(order)
			err := out.RecvMsg(req)
			return errors.Join(err, out.SendMsg(nextReceipt(fmt.Sprint(req.Get(order.Fields().ByName("payer")), r.runs.Add(1)))))
		}}
		r.register = func(srv *grpc.Server) {
			srv.RegisterService(&grpc.ServiceDesc{ServiceName: "next.Bank", Streams: []grpc.StreamDesc{desc}}, nil)
		}
		a := r.replica()
		export := func(c caller, keys ...string) streamed {
			in := must(c.conn.NewStream(keyed(t.Context(), keys...), &desc, "/next.Bank/Export"))
			must(0, errors.Join(in.SendMsg(usualRequest()), in.CloseSend()))
			return c.read(&grpc.GenericClientStream[testpb.Request, testpb.Response]{ClientStream: in})
		}
		export(a.caller).wantRefusal(idempotency.ReasonKeyRequired)
		keying := a.dial(grpc.WithStreamInterceptor(idempotency.StreamClientInterceptor()))
		wantEqual(t, "the messages", [][]string{export(keying).rows, export(keying, "k").rows, export(a.caller, "k").rows},
			[][]string{{"alice 1"}, {"alice 2"}, {"alice 2"}})
	})
}

func TestKeylessStreamAllocatesNothing(t *testing.T) {
	guard := bareGuard(memstore.New(), guardWatch(), idempotency.WithKeylessObserver(func(context.Context, string) {}))
	intercept, runs := guard.StreamServerInterceptor(), 0
	var ss grpc.ServerStream = contextStream{ctx: metadata.NewIncomingContext(t.Context(), metadata.Pairs("user-agent", "test"))}
	for _, method := range []string{watchMethod, "/not.Named/Watch"} {
		info := &grpc.StreamServerInfo{FullMethod: method, IsServerStream: true}
		var handler grpc.StreamHandler = func(any, grpc.ServerStream) error { runs++; return nil }
		wantEqual(t, "allocations for "+method, testing.AllocsPerRun(99, func() { _ = intercept(nil, ss, info, handler) }), 0)
	}
	wantEqual(t, "runs", runs, 200)
}

type contextStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s contextStream) Context() context.Context { return s.ctx }

func TestGoldenStreams(t *testing.T) {
	for key, ending := range map[string]error{"stream": nil, "stream and status": status.Error(codes.NotFound, "no more")} {
		simulateCase(t, key, func(t *testing.T, r *rig) {
			r.serveFeed(func(run int64, out feed) error { return cmp.Or(twoRows(run, out), ending) })
			a := r.replica(guardWatch(), idempotency.WithSaveBeforeReply())
			a.watch(key)
			wantBytes(t, "the record", must(r.store.Get(t.Context(), idOf(watchMethod, key))).Data, goldenRecords("streams.json")[key])
			a.watch(key).wantRows(1, 2).wantCode(status.Code(ending))
		})
	}
}
