package main

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v5"
	"google.golang.org/grpc"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/internal/skip"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/redisstore"
)

// serveThroughLoss is the server of a loss round.
func serveThroughLoss(spec serverSpec) error {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	listener, err := net.FileListener(os.NewFile(listenerFD, "listener"))
	if err != nil {
		return err
	}
	ctx := context.Background()
	var opts []redisstore.Option
	switch spec.Broken {
	case breakNotice:
		ctx = skip.With(ctx, skip.Watch)
	case breakPutBack:
		opts = append(opts, redisstore.WithPutBackMemory(0))
	}
	// Redis may be in the middle of a fault. A short limit leaves the wait for a put-back to the calls.
	rdb := spec.Forgetful.connect()
	st, err := backoff.Retry(ctx, func() (store.Store, error) {
		ctx, cancel := context.WithTimeout(ctx, 6*phase)
		defer cancel()
		return redisstore.New(ctx, rdb, opts...)
	}, backoff.WithBackOff(backoff.NewConstantBackOff(phase/6)), backoff.WithMaxElapsedTime(patience))
	if err != nil {
		return err
	}
	if spec.Broken == breakDate {
		st = undated{st}
	}
	guard, err := idempotency.New(st, idempotency.SharedScope, steppedPolicy)
	if err != nil {
		return err
	}
	srv := grpc.NewServer(grpc.UnaryInterceptor(guard.UnaryServerInterceptor()))
	testpb.RegisterBankServer(srv, &teller{spec: spec})
	registerShop(srv, spec, guard)
	stop, failed := make(chan os.Signal, 1), make(chan error, 1)
	signal.Notify(stop, stopGracefully)
	go func() { failed <- srv.Serve(listener) }()
	fmt.Println("ready")
	select {
	case err := <-failed:
		return err
	case <-stop:
		ctx, cancel := context.WithTimeout(ctx, patience)
		defer cancel()
		return guard.Shutdown(ctx, srv)
	}
}

// teller pays, and gives each run a receipt of its own.
type teller struct {
	testpb.UnimplementedBankServer
	spec serverSpec
	runs atomic.Uint32
}

func (t *teller) Charge(_ context.Context, req *testpb.Request) (*testpb.Response, error) {
	op, call := opID(req.GetAmount()), callID{t.spec.Process, t.runs.Add(1)}
	must(t.spec.Ledger.append(entry{Op: op, Kind: paid, Call: call}))
	if op.isSlow() {
		time.Sleep(4 * phase)
	}
	return &testpb.Response{Receipt: fmt.Sprint(call)}, nil
}
