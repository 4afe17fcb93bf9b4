package tiered_test

import (
	"context"
	"crypto/rand"
	"log/slog"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/internal/skip"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/pgstore"
	"github.com/idempotency/idempotency/store/redisstore"
)

// shared is the cluster of all tests that do not break it.
var shared struct {
	once sync.Once
	pg   *servers.Postgres
	err  error
}

func TestMain(m *testing.M) {
	logging.Disable() // go-redis prints every failed dial.
	code := m.Run()
	if shared.pg != nil {
		shared.pg.Close()
	}
	os.Exit(code)
}

func database(t *testing.T) string {
	shared.once.Do(func() { shared.pg, shared.err = servers.StartPostgres("fsync=off") })
	servertest.Check(t, shared.err)
	return servertest.Database(t, shared.pg)
}

func postgresStore(t *testing.T, url string) *pgstore.Store {
	pool, err := pgxpool.New(t.Context(), url)
	check(t, err)
	defer pool.Close()
	check(t, pgstore.Migrate(t.Context(), pool))
	st, err := pgstore.New(t.Context(), pool)
	check(t, err)
	t.Cleanup(st.Close)
	return st
}

func redisClient(t *testing.T, addr string) *redis.Client {
	rdb := redis.NewClient(&redis.Options{Addr: addr})
	t.Cleanup(func() { rdb.Close() })
	return rdb
}

func redisStore(t *testing.T, addr string) *redisstore.Store {
	st, err := redisstore.New(skip.With(t.Context(), skip.Pause), redisClient(t, addr))
	check(t, err)
	return st
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, ok func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !ok(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// bank is the handler of all of a test's replicas. It gives each run a receipt
// of its own.
type bank struct {
	testpb.UnimplementedBankServer
	// before, if set, may fail a call before its effect.
	before func(account string) error

	mu       sync.Mutex
	receipts map[string][]string
}

func (b *bank) Charge(_ context.Context, req *testpb.Request) (*testpb.Response, error) {
	if b.before != nil {
		if err := b.before(req.Account); err != nil {
			return nil, err
		}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.receipts == nil {
		b.receipts = map[string][]string{}
	}
	receipt := rand.Text()
	b.receipts[req.Account] = append(b.receipts[req.Account], receipt)
	return &testpb.Response{Receipt: receipt}, nil
}

func (b *bank) runs(account string) []string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.receipts[account]
}

// replica is a server, seen through a client.
type replica struct {
	t      *testing.T
	bank   *bank
	client testpb.BankClient
}

func (b *bank) serve(t *testing.T, st store.Store, opts ...idempotency.Option) replica {
	opts = append(opts, idempotency.WithLogger(slog.New(slog.DiscardHandler)))
	guard, err := idempotency.New(st, idempotency.SharedScope, opts...)
	check(t, err)
	lis, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	srv := grpc.NewServer(grpc.UnaryInterceptor(guard.UnaryServerInterceptor()))
	testpb.RegisterBankServer(srv, b)
	go srv.Serve(lis) //nolint:errcheck // A failure shows in the calls.
	conn, err := grpc.NewClient(lis.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithUnaryInterceptor(idempotency.UnaryClientInterceptor()))
	check(t, err)
	t.Cleanup(func() {
		conn.Close()
		srv.Stop()
		ctx, cancel := context.WithTimeout(context.WithoutCancel(t.Context()), 20*time.Second)
		defer cancel()
		check(t, guard.Close(ctx))
	})
	return replica{t, b, testpb.NewBankClient(conn)}
}

// charge uses the account's name as the key. It fails the test if an answer is
// not that of the account's only run.
func (r replica) charge(account string) error {
	r.t.Helper()
	resp, err := r.client.Charge(idempotency.ContextWithKey(r.t.Context(), account), &testpb.Request{Account: account})
	if runs := r.bank.runs(account); len(runs) > 1 || err == nil && (len(runs) == 0 || runs[0] != resp.Receipt) {
		r.t.Errorf("%s: got receipt %q after runs %q", account, resp.GetReceipt(), runs)
	}
	return err
}

func (r replica) answers(account string) {
	r.t.Helper()
	if err := r.charge(account); err != nil {
		r.t.Errorf("%s: %v", account, err)
	}
}

func (r replica) refuses(account string, want idempotency.RefusalReason) {
	r.t.Helper()
	before := len(r.bank.runs(account))
	if err := r.charge(account); idempotency.Reason(err) != want || len(r.bank.runs(account)) != before {
		r.t.Errorf("%s: got %v, want %s and no run", account, err, want)
	}
}
