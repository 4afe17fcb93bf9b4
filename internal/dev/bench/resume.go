package main

import (
	"context"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/redisstore"
)

// shop takes orders through Refund, and leaves Charge to the live calls.
type shop struct {
	service
	shipping         atomic.Bool // the dependency is up
	charged, shipped atomic.Int64
}

func (s *shop) Refund(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
	if _, err := idempotency.Step(ctx, "charge", func(context.Context) (int64, error) { return s.charged.Add(1), nil }); err != nil {
		return nil, err
	}
	return idempotency.Step(ctx, "ship", func(context.Context) (*testpb.Response, error) {
		if !s.shipping.Load() {
			return nil, idempotency.NotExecuted(status.Error(codes.Unavailable, "the warehouse is down"))
		}
		s.shipped.Add(1)
		return usualResponse, nil
	})
}

func (s *shop) resumed() idempotency.Option {
	return idempotency.WithResume(func(ctx context.Context, _ string, req *testpb.Request) (*testpb.Response, error) {
		return s.Refund(ctx, req)
	})
}

func (s *shop) serve(r *rig, st store.Store, policy idempotency.Option) testpb.BankClient {
	return r.serve(s, grpc.UnaryInterceptor(r.guard(st, idempotency.WithEncryption(noise(32)),
		idempotency.WithLogger(slog.New(slog.DiscardHandler)), idempotency.ForMethod(testpb.Bank_Refund_FullMethodName, policy))))
}

func withKey(ctx context.Context, keys *atomic.Int64) context.Context {
	return metadata.AppendToOutgoingContext(ctx, idempotency.KeyHeader, keyOf(int(keys.Add(1))))
}

// resuming goes through gRPC. Its backlog is measured once, whatever the number of rounds.
func (b *bench) resuming() {
	onRedis := func() (*rig, store.Store) {
		r := b.onRedis(library)
		return r, must(redisstore.New(unused, r.client(b.redis().Addr)))
	}
	onPostgres := func() (*rig, store.Store) {
		db := b.database(false, 0)
		_, st := db.open(db.connect())
		return db.rig, st
	}
	for _, on := range []struct {
		name string
		open func() (*rig, store.Store)
	}{{"Redis", onRedis}, {"PostgreSQL", onPostgres}} {
		b.row(on.name+", two steps, WithResume beside WithRerun", "calls/s", func(of side) float64 {
			r, st := on.open()
			defer r.close()
			s, keys := &shop{}, new(atomic.Int64)
			s.shipping.Store(true)
			client := s.serve(r, st, map[side]idempotency.Option{baseline: idempotency.WithRerun(), library: s.resumed()}[of])
			res := r.drive(usualCallers, during(b.span), func(ctx context.Context, _, _ int) error {
				_, err := client.Refund(withKey(ctx, keys), usualRequest)
				return err
			})
			expect("shipments", int(s.shipped.Load()), res.calls)
			return res.rate()
		})
		if name := fmt.Sprintf("%s, a backlog of %d", on.name, b.backlog); b.backlog > 0 && b.only.MatchString(b.title+"/"+name) {
			before, meanwhile, took := b.drainBacklog(on.open())
			b.print(name+", time to end", "s", none, took.Seconds())
			b.print(name+", live calls before and meanwhile", "calls/s", before, meanwhile)
		}
	}
}

// drainBacklog abandons orders among 100 times as many finished keys, while their dependency is
// down. It returns the rate of live calls before any is resumed, and from the dependency's return
// until the last order has shipped.
func (b *bench) drainBacklog(r *rig, st store.Store) (before, meanwhile float64, took time.Duration) {
	defer r.close()
	s, keys := &shop{service: service{response: usualResponse}}, new(atomic.Int64)
	client := s.serve(r, st, s.resumed())
	live := func(ctx context.Context, _, _ int) error {
		_, err := client.Charge(withKey(ctx, keys), usualRequest)
		return err
	}
	r.drive(usualCallers, func(int, time.Duration) bool { return keys.Load() < int64(100*b.backlog) }, live)
	before = r.drive(usualCallers, during(10*time.Second), live).rate()

	left := new(atomic.Int64)
	left.Store(int64(b.backlog))
	r.drive(usualCallers, func(int, time.Duration) bool { return left.Add(-1) >= 0 }, func(ctx context.Context, _, _ int) error {
		if _, err := client.Refund(withKey(ctx, keys), usualRequest); status.Code(err) != codes.Unavailable {
			return fmt.Errorf("an order ended with %w", err)
		}
		return nil
	})
	time.Sleep(40 * time.Second) // for each order to fail again, and back off
	s.shipping.Store(true)
	res := r.drive(usualCallers, func(_ int, elapsed time.Duration) bool {
		return s.shipped.Load() < int64(b.backlog) && elapsed < 5*time.Minute
	}, live)
	expect("charges", int(s.charged.Load()), b.backlog)
	expect("shipments", int(s.shipped.Load()), b.backlog)
	return before, res.rate(), res.elapsed
}
