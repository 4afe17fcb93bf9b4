package main

import (
	"context"
	"encoding/json"
	"io"
	"log"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/internal/skip"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/pgstore"
	"github.com/idempotency/idempotency/store/redisstore"
)

const charge = testpb.Bank_Charge_FullMethodName

var (
	postgres      *servers.Postgres
	startPostgres = sync.OnceValue(func() (err error) {
		postgres, err = servers.StartPostgres()
		return err
	})
)

func TestMain(m *testing.M) {
	if url := os.Getenv(envStore); url != "" {
		log.Fatal(serveBank(url))
	}
	logging.Disable()
	m.Run()
	if postgres != nil {
		postgres.Close()
	}
}

func newDatabase(t *testing.T) string {
	servertest.Check(t, startPostgres())
	return servertest.Database(t, postgres)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// shell runs idemctl in this process.
type shell struct {
	t        *testing.T
	env      map[string]string
	stdin    io.Reader
	terminal bool
}

type output struct{ stdout, stderr string }

func (s *shell) run(want exitCode, args ...string) output {
	s.t.Helper()
	var stdout, stderr strings.Builder
	a := &app{stdin: s.stdin, stdout: &stdout, stderr: &stderr, interactive: s.terminal,
		getenv: func(name string) string { return s.env[name] }}
	if got := a.run(s.t.Context(), args); got != want {
		s.t.Fatalf("idemctl %q: exit code %d, want %d\n%s%s", args, got, want, &stdout, &stderr)
	}
	return output{stdout.String(), stderr.String()}
}

// contains ignores how wide a table's gaps are.
func contains(t *testing.T, got string, wants ...string) {
	t.Helper()
	for _, want := range wants {
		if !strings.Contains(strings.Join(strings.Fields(got), " "), want) {
			t.Errorf("%q is missing from:\n%s", want, got)
		}
	}
}

func decode[T any](t *testing.T, data string) (v T) {
	t.Helper()
	check(t, json.Unmarshal([]byte(data), &v))
	return v
}

// site is a store, a way to make calls on it, and an operator's shell.
type site struct {
	*shell
	store store.Store
}

func redisSite(t *testing.T, url string, opts *redis.UniversalOptions, storeOpts ...redisstore.Option) *site {
	rdb := redis.NewUniversalClient(opts)
	t.Cleanup(func() { _ = rdb.Close() })
	st, err := redisstore.New(skip.With(t.Context(), skip.Pause), rdb, append(storeOpts, redisstore.WithEvictionRisk())...)
	check(t, err)
	return &site{&shell{t: t, env: map[string]string{"IDEMCTL_REDIS": url}}, st}
}

func onRedis(t *testing.T, args ...string) *site {
	server := servertest.Redis(t, args...)
	return redisSite(t, server.URL, &redis.UniversalOptions{Addrs: []string{server.Addr}})
}

func newPool(t *testing.T, url string) *pgxpool.Pool {
	pool, err := pgxpool.New(t.Context(), url)
	check(t, err)
	t.Cleanup(pool.Close)
	return pool
}

func onPostgres(t *testing.T) *site {
	sh := &shell{t: t, env: map[string]string{"IDEMCTL_POSTGRES": newDatabase(t)}}
	sh.run(exitOK, "migrate")
	st, err := pgstore.New(t.Context(), newPool(t, sh.env["IDEMCTL_POSTGRES"]), pgstore.WithSweepInterval(0))
	check(t, err)
	t.Cleanup(st.Close)
	return &site{sh, st}
}

func onEachStore(t *testing.T, test func(*testing.T, *site)) {
	t.Run("redis", func(t *testing.T) { test(t, onRedis(t)) })
	t.Run("postgres", func(t *testing.T) { test(t, onPostgres(t)) })
}

// call is a server's handling of one call, whose handler returns resp and err. The store has its
// answer by the time that it returns.
func (s *site) call(id identity, resp *testpb.Response, err error, opts ...idempotency.Option) (*testpb.Response, error) {
	s.t.Helper()
	guard, newErr := idempotency.New(s.store, func(context.Context) (string, error) { return id.scope, nil },
		append(opts, idempotency.WithSaveBeforeReply(), idempotency.WithLogger(slog.New(slog.DiscardHandler)),
			idempotency.WithKeyFunc(func(context.Context, proto.Message) (string, error) { return id.key, nil }))...)
	check(s.t, newErr)
	got, err := guard.UnaryServerInterceptor()(s.t.Context(), &testpb.Request{}, &grpc.UnaryServerInfo{FullMethod: id.method},
		func(context.Context, any) (any, error) { return resp, err })
	resp, _ = got.(*testpb.Response)
	return resp, err
}

func agora(key string) identity { return identity{"agora", charge, key} }

func (s *site) finish(id identity, receipt string, opts ...idempotency.Option) {
	s.t.Helper()
	_, err := s.call(id, &testpb.Response{Receipt: receipt}, nil, opts...)
	check(s.t, err)
}

// abandon leaves a key unknown.
func (s *site) abandon(id identity, opts ...idempotency.Option) {
	s.t.Helper()
	if _, err := s.call(id, nil, idempotency.OutcomeUnknown(nil), opts...); idempotency.Reason(err) != idempotency.ReasonOutcomeUnknown {
		s.t.Fatalf("the key was not left unknown: %v", err)
	}
}

// abandonLongAgo leaves keys unknown for long enough to be released.
func (s *site) abandonLongAgo(ids ...identity) {
	s.t.Helper()
	const lease = 100 * time.Millisecond
	for _, id := range ids {
		s.abandon(id, idempotency.WithLease(lease))
	}
	time.Sleep(lease + lease/10)
}

// retry returns the receipt that a client now gets, which is "ran again" if the
// handler runs, or else the error.
func (s *site) retry(id identity, opts ...idempotency.Option) string {
	s.t.Helper()
	resp, err := s.call(id, &testpb.Response{Receipt: "ran again"}, nil, opts...)
	if err != nil {
		return err.Error()
	}
	return resp.GetReceipt()
}

func writeFile(t *testing.T, data []byte) string {
	path := filepath.Join(t.TempDir(), "file")
	check(t, os.WriteFile(path, data, 0o600))
	return path
}

// descriptorSet writes test.proto, which has policy options, without its imports.
func descriptorSet(t *testing.T, edits ...func(*descriptorpb.FileDescriptorProto)) string {
	file := protodesc.ToFileDescriptorProto((&testpb.Request{}).ProtoReflect().Descriptor().ParentFile())
	for _, edit := range edits {
		edit(file)
	}
	data, err := proto.Marshal(&descriptorpb.FileDescriptorSet{File: []*descriptorpb.FileDescriptorProto{file}})
	check(t, err)
	return writeFile(t, data)
}
