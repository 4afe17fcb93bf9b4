package main

import (
	"context"
	"fmt"
	"math"
	"net"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// load is a kind of traffic, from a real gRPC client to a real server.
type load struct {
	callers  int
	replay   bool             // to a replica that has not seen the keys
	response *testpb.Response // nil for the usual 200 bytes
	work     time.Duration    // how long the handler takes
}

// service counts its runs, so that a side cannot be fast by being wrong.
type service struct {
	testpb.UnimplementedBankServer
	response *testpb.Response
	work     time.Duration
	runs     atomic.Int64
}

func (s *service) Charge(context.Context, *testpb.Request) (*testpb.Response, error) {
	s.runs.Add(1)
	time.Sleep(s.work)
	return s.response, nil
}

// caller makes the call that has the given number.
type caller func(ctx context.Context, n int) error

func keyOf(n int) string {
	var buf [40]byte
	return string(strconv.AppendInt(append(buf[:0], "5f0c2b1e-7a44-4d1b-9c3e-"...), 1e11+int64(n), 10))
}

func (s *service) direct(intercept grpc.UnaryServerInterceptor) caller {
	info := &grpc.UnaryServerInfo{Server: s, FullMethod: testpb.Bank_Charge_FullMethodName}
	handler := func(ctx context.Context, req any) (any, error) { return s.Charge(ctx, req.(*testpb.Request)) }
	return func(ctx context.Context, n int) error {
		ctx = metadata.NewIncomingContext(ctx, metadata.MD{idempotency.KeyHeader: {keyOf(n)}})
		resp, err := intercept(ctx, usualRequest, info, handler)
		if err != nil {
			return err
		}
		return s.verify(resp.(*testpb.Response))
	}
}

// serve starts a gRPC server on loopback, and returns a client of it.
func (r *rig) serve(bank testpb.BankServer, intercept grpc.ServerOption, opts ...grpc.DialOption) testpb.BankClient {
	lis := must(net.Listen("tcp", "127.0.0.1:0"))
	srv := grpc.NewServer(intercept)
	testpb.RegisterBankServer(srv, bank)
	go func() { _ = srv.Serve(lis) }() // a failure shows in the calls
	r.add(srv.Stop)
	conn := must(grpc.NewClient(lis.Addr().String(), append(opts, grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(8<<20)),
		grpc.WithTransportCredentials(insecure.NewCredentials()))...))
	r.add(func() { _ = conn.Close() })
	return testpb.NewBankClient(conn)
}

func (s *service) overGRPC(r *rig, intercept grpc.UnaryServerInterceptor, req *testpb.Request) caller {
	client := r.serve(s, grpc.UnaryInterceptor(intercept))
	return func(ctx context.Context, n int) error {
		resp, err := client.Charge(metadata.AppendToOutgoingContext(ctx, idempotency.KeyHeader, keyOf(n)), req)
		if err != nil {
			return err
		}
		return s.verify(resp)
	}
}

func (s *service) verify(got *testpb.Response) error {
	if want := s.response; got.Receipt != want.Receipt || len(got.Payload) != len(want.Payload) || len(got.Lines) != len(want.Lines) {
		return fmt.Errorf("a call got the wrong response, with receipt %q", got.Receipt)
	}
	return nil
}

// result is one round of a load.
type result struct {
	calls   int
	elapsed time.Duration
	latency []float64 // microseconds; only with one caller
}

func (r result) rate() float64 { return float64(r.calls) / r.elapsed.Seconds() }

// farAway is a delay beside which a call's own work is lost, so that how long the
// call takes tells how many round trips it waited for.
const farAway = 25 * time.Millisecond

// tripsWaited is for one caller whose store is farAway.
func (r result) tripsWaited() float64 {
	return math.Floor(slices.Min(r.latency) / float64(farAway.Microseconds()))
}

// drive has each caller make call(caller, i) for i from 0, until more says no.
func drive(callers int, more func(i int, elapsed time.Duration) bool, call func(ctx context.Context, who, i int) error) result {
	var res result
	var calls atomic.Int64
	var group errgroup.Group
	start := time.Now()
	for who := range callers {
		group.Go(func() error {
			// Like a real call's, the context can be cancelled.
			ctx, cancel := context.WithCancel(background)
			defer cancel()
			i, last := 0, time.Since(start)
			for ; more(i, last); i++ {
				if err := call(ctx, who, i); err != nil {
					return err
				}
				now := time.Since(start)
				if callers == 1 {
					res.latency = append(res.latency, float64(now-last)/1e3)
				}
				last = now
			}
			calls.Add(int64(i))
			return nil
		})
	}
	check(group.Wait())
	res.calls, res.elapsed = int(calls.Load()), time.Since(start)
	return res
}

func times(n int) func(int, time.Duration) bool {
	return func(i int, _ time.Duration) bool { return i < n }
}

func during(span time.Duration) func(int, time.Duration) bool {
	return func(i int, elapsed time.Duration) bool { return i == 0 || elapsed < span }
}

// prepare warms a rig up and returns a function that does one round.
func (l load) prepare(r *rig, span time.Duration) func() result {
	s := &service{response: l.response, work: l.work}
	if s.response == nil {
		s.response = usualResponse
	}
	connect := func() caller { return s.overGRPC(r, r.replica(), usualRequest) }
	// Callers share no key, so that no call rides on another.
	call, made := connect(), make([]int, l.callers)
	fresh := func(ctx context.Context, who, _ int) error {
		made[who]++
		return call(ctx, (made[who]-1)*l.callers+who)
	}
	next := fresh
	r.drive(l.callers, during(span/4), fresh)
	if l.replay {
		call = connect()
		next = func(ctx context.Context, who, i int) error { return call(ctx, i%made[who]*l.callers+who) }
		r.drive(l.callers, during(span/8), next)
	}

	return func() result {
		s.runs.Store(0)
		res := r.drive(l.callers, during(span), next)
		want := res.calls
		if l.replay {
			want = 0
		}
		expect("runs of the handler", int(s.runs.Load()), want)
		return res
	}
}

func expect(what string, got, want int) {
	if got != want {
		check(fmt.Errorf("there were %d %s, not %d", got, what, want))
	}
}

func (b *bench) round(r *rig, l load) result {
	defer r.close()
	return l.prepare(r, b.span)()
}

func (b *bench) rate(name string, on setUp, l load) {
	b.row(name, "calls/s", func(s side) float64 { return b.round(on(s), l).rate() })
}

// rates is a row for first calls and one for replays.
func (b *bench) rates(name string, on setUp, l load) {
	b.rate(name+", first calls", on, l)
	l.replay = true
	b.rate(name+", replays", on, l)
}

func (b *bench) latency(name string, on setUp, replay bool) {
	b.row(name, "µs", func(s side) float64 { return median(b.round(on(s), load{callers: 1, replay: replay}).latency) })
}
