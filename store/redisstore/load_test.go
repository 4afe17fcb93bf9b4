package redisstore_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/redisstore"
)

const loadCallers = 16

// load is callers that send each key to two guarded gRPC servers at once, and
// retry until both answer.
type load struct {
	testpb.UnimplementedBankServer

	t       *testing.T
	clients []testpb.BankClient
	callers sync.WaitGroup
	stop    atomic.Bool

	keys, refusals atomic.Int64

	mu       sync.Mutex
	runs     map[string]int
	receipts map[string]string
	longest  time.Duration
}

func startLoad(t *testing.T, connect func() redis.UniversalClient, opts ...redisstore.Option) *load {
	l := &load{t: t, runs: map[string]int{}, receipts: map[string]string{}}
	for range 2 {
		l.clients = append(l.clients, l.serve(open(t, connect(), opts...)))
	}
	for range loadCallers {
		l.callers.Go(func() {
			for !l.stop.Load() && !t.Failed() {
				key := strconv.FormatInt(l.keys.Add(1), 10)
				concurrently(len(l.clients), func(i int) { l.call(l.clients[i], key) })
			}
		})
	}
	t.Cleanup(l.end)
	return l
}

func (l *load) serve(s *redisstore.Store) testpb.BankClient {
	t := l.t
	guard, err := idempotency.New(s, idempotency.SharedScope, idempotency.WithLogger(slog.New(slog.DiscardHandler)))
	must(t, err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	srv := grpc.NewServer(grpc.UnaryInterceptor(guard.UnaryServerInterceptor()))
	testpb.RegisterBankServer(srv, l)
	go func() { _ = srv.Serve(listener) }()
	t.Cleanup(func() {
		srv.Stop()
		ctx, cancel := context.WithTimeout(context.WithoutCancel(t.Context()), time.Minute)
		defer cancel()
		if err := guard.Close(ctx); err != nil {
			t.Error(err)
		}
	})
	conn, err := grpc.NewClient(listener.Addr().String(),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithUnaryInterceptor(idempotency.UnaryClientInterceptor()))
	must(t, err)
	return testpb.NewBankClient(closing(t, conn))
}

// Charge gives each run a receipt of its own.
func (l *load) Charge(_ context.Context, req *testpb.Request) (*testpb.Response, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.runs[req.GetNote()]++
	return &testpb.Response{Receipt: fmt.Sprintf("key %s, run %d", req.GetNote(), l.runs[req.GetNote()])}, nil
}

func (l *load) call(client testpb.BankClient, key string) {
	start := time.Now()
	receipt, err := l.charge(client, key)
	if err != nil {
		l.t.Errorf("key %s: %v", key, err)
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if first, ok := l.receipts[key]; ok && first != receipt {
		l.t.Errorf("one key got both %q and %q", first, receipt)
	}
	l.receipts[key], l.longest = receipt, max(l.longest, time.Since(start))
}

func (l *load) charge(client testpb.BankClient, key string) (string, error) {
	ctx, cancel := context.WithTimeout(idempotency.ContextWithKey(l.t.Context(), key), 2*time.Minute)
	defer cancel()
	for refusal := error(nil); ; time.Sleep(20 * time.Millisecond) {
		resp, err := client.Charge(ctx, &testpb.Request{Note: key})
		switch idempotency.Reason(err) {
		// A lease may lapse during the outage, but its owner lives to settle the key.
		case idempotency.ReasonStoreUnavailable, idempotency.ReasonInProgress, idempotency.ReasonOutcomeUnknown:
			l.refusals.Add(1)
			refusal = err
		default:
			if err != nil {
				return "", errors.Join(err, refusal)
			}
			return resp.GetReceipt(), nil
		}
	}
}

// advance returns once so many more keys have been used that every master has had some.
func (l *load) advance() {
	goal := l.keys.Load() + 500
	waitUntil(l.t, "the load advances", func() bool { return l.keys.Load() >= goal || l.t.Failed() })
}

func (l *load) end() {
	l.stop.Store(true)
	l.callers.Wait()
}

// verify ends the load, retries every key once more, and counts the runs.
func (l *load) verify() {
	l.end()
	keys := int(l.keys.Load())
	concurrently(loadCallers, func(caller int) {
		for key := 1 + caller; key <= keys && !l.t.Failed(); key += loadCallers {
			l.call(l.clients[caller%len(l.clients)], strconv.Itoa(key))
		}
	})
	l.mu.Lock()
	defer l.mu.Unlock()
	for key := 1; key <= keys; key++ {
		if n := l.runs[strconv.Itoa(key)]; n != 1 {
			l.t.Errorf("key %d ran %d times", key, n)
		}
	}
	l.t.Logf("%d keys, %d refusals retried, longest wait for an answer %v", keys, l.refusals.Load(), l.longest.Round(time.Millisecond))
}
