package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	idempotencyv1 "github.com/idempotency/idempotency/proto/idempotency/v1"
)

func (b *bench) orders() {
	for _, on := range []backend{onRedis, onPostgres} {
		b.rates(string(on)+", two steps, WithResume beside WithRerun", load{on: on, steps: 2, serve: resumable}, 64)
		b.rates(string(on)+", undoing the first of two steps", load{on: on, steps: 3, serve: undoing}, 1, 64)
		b.rates(string(on)+", cancelling", load{on: on, serve: cancelling}, 64)
		b.drainBacklog(on)
	}
}

// undoing charges, fails to ship, and refunds. The baseline takes the refund as a third step,
// and stores no errors, so a response stands in for one.
func undoing(r *rig, l load, s side) caller {
	intercept, step := r.stepper(s)
	var outOfStock error
	if s == library {
		outOfStock = status.Error(codes.FailedPrecondition, "out of stock")
	}
	call := l.through(r, intercept, func(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
		refund := idempotency.WithUndo(func(context.Context, *testpb.Response) error { r.effects.Add(1); return nil })
		if _, err := step(ctx, "charge", r.effect, refund); err != nil {
			return nil, err
		}
		_, err := step(ctx, "ship", func(context.Context) (*testpb.Response, error) { r.effects.Add(1); return nil, outOfStock })
		if err != nil {
			return nil, err
		}
		return step(ctx, "refund", r.effect)
	})
	return func(ctx context.Context, key string) error {
		if err := call(ctx, key); status.Code(err) != status.Code(outOfStock) {
			return fmt.Errorf("an order ended with %s", status.Convert(err))
		}
		return nil
	}
}

// cancelling cancels keys that have not run. Each key that it is told is cancelled counts as an effect.
func cancelling(r *rig, l load, s side) caller {
	var keys idempotencyv1.KeyServiceServer
	var intercept grpc.UnaryServerInterceptor
	if s == library {
		g := r.guard()
		keys, intercept = g.KeyService(), g.UnaryServerInterceptor()
	} else {
		t := r.textbook()
		keys, intercept = textbookKeys{textbook: t}, t.intercept
	}
	// As on a real server, the calls of KeyService pass the library's interceptor too.
	srv := bank{charge: r.answer(l.response)}.server(grpc.UnaryInterceptor(
		func(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			if s == baseline && info.FullMethod != chargeMethod {
				return next(ctx, req)
			}
			return intercept(ctx, req, info, next)
		}))
	idempotencyv1.RegisterKeyServiceServer(srv, keys)
	conn := r.dial(srv)
	client := idempotencyv1.NewKeyServiceClient(conn)
	cancel := func(ctx context.Context, key string) error {
		resp, err := client.CancelKey(ctx, &idempotencyv1.CancelKeyRequest{Method: chargeMethod, Key: key, Age: durationpb.New(time.Millisecond), FirstSent: timestamppb.Now()})
		if resp.GetStatus().GetState() == idempotencyv1.KeyState_KEY_STATE_CANCELLED {
			r.effects.Add(1)
		}
		return err
	}
	time.Sleep(200 * time.Millisecond) // An age is rounded up, and a key older than Redis is unknown.
	key := r.newKey()
	check(cancel(background, key))
	if l.charge(withKey(background, key), testpb.NewBankClient(conn)) == nil {
		check(errors.New("a cancelled key ran"))
	}
	return cancel
}

// textbookKeys cancels a key with a claim that never completes.
type textbookKeys struct {
	idempotencyv1.UnimplementedKeyServiceServer
	textbook
}

func (t textbookKeys) CancelKey(ctx context.Context, req *idempotencyv1.CancelKeyRequest) (*idempotencyv1.CancelKeyResponse, error) {
	state := idempotencyv1.KeyState_KEY_STATE_CANCELLED
	found, err := t.claim(ctx, req.Method+":"+req.Key, []byte("cancelled"))
	if found != nil {
		state = idempotencyv1.KeyState_KEY_STATE_UNKNOWN
	}
	return &idempotencyv1.CancelKeyResponse{Status: &idempotencyv1.KeyStatus{State: state}}, err
}

// shop takes orders of two steps through Refund, and leaves Charge to plain calls.
// The second step does nothing while down is set.
func (r *rig) shop(s side, down *atomic.Bool) (order, plain caller) {
	checkout := func(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
		if _, err := idempotency.Step(ctx, "charge", r.effect); err != nil {
			return nil, err
		}
		return idempotency.Step(ctx, "ship", func(ctx context.Context) (*testpb.Response, error) {
			if down.Load() {
				return nil, idempotency.NotExecuted(status.Error(codes.Unavailable, "the warehouse is down"))
			}
			return r.effect(ctx)
		})
	}
	policy := idempotency.WithRerun()
	if s == library {
		policy = idempotency.WithResume(func(ctx context.Context, _ string, req *testpb.Request) (*testpb.Response, error) {
			return checkout(ctx, req)
		})
	}
	guard := r.guard(idempotency.WithEncryption(noise(32)), idempotency.WithLogger(slog.New(slog.DiscardHandler)),
		idempotency.ForMethod(testpb.Bank_Refund_FullMethodName, policy))
	uncounted := func(context.Context, *testpb.Request) (*testpb.Response, error) { return usualResponse, nil }
	client := r.serve(bank{charge: uncounted, refund: checkout}, guard.UnaryServerInterceptor())
	order = func(ctx context.Context, key string) error {
		_, err := client.Refund(withKey(ctx, key), usualRequest)
		return err
	}
	return order, func(ctx context.Context, key string) error {
		return load{request: usualRequest, response: usualResponse}.charge(withKey(ctx, key), client)
	}
}

func resumable(r *rig, _ load, s side) caller {
	order, _ := r.shop(s, new(atomic.Bool))
	return order
}

// drainBacklog abandons orders among 100 times as many finished keys, while their dependency is
// down. It prints the rate of live calls before any is resumed, and from the dependency's return
// until the last order has shipped. It measures once, whatever the number of rounds.
func (b *bench) drainBacklog(on backend) {
	name := fmt.Sprintf("%s, resuming a backlog of %d", on, b.backlog)
	took, rate := row{name + ", time to end", "s"}, row{name + ", live calls before and meanwhile", "calls/s"}
	if b.backlog == 0 || !b.wanted(took, rate) {
		return
	}
	var down atomic.Bool
	var orders atomic.Int64
	r, backlog := b.rig(on, nil), int64(b.backlog)
	defer r.close()
	order, plain := r.shop(library, &down)
	live := func(ctx context.Context, _, _ int) error { return plain(ctx, r.newKey()) }
	r.drive(64, func(int, time.Duration) bool { return r.keys.Load() < 100*backlog }, live)
	before := r.drive(64, during(10*time.Second), live)

	down.Store(true)
	r.drive(64, func(int, time.Duration) bool { return orders.Add(1) <= backlog }, func(ctx context.Context, _, _ int) error {
		if err := order(ctx, r.newKey()); status.Code(err) != codes.Unavailable {
			return fmt.Errorf("an order ended with %s", status.Convert(err))
		}
		return nil
	})
	time.Sleep(40 * time.Second) // for each order to fail again, and back off
	expect("charges", int(r.effects.Load()), b.backlog)
	down.Store(false)
	meanwhile := r.drive(64, func(_ int, elapsed time.Duration) bool {
		return r.effects.Load() < 2*backlog && elapsed < 5*time.Minute
	}, live)
	expect("charges and shipments", int(r.effects.Load()), 2*b.backlog)
	b.print(took, none, meanwhile.elapsed.Seconds())
	b.print(rate, before.rate(), meanwhile.rate())
}
