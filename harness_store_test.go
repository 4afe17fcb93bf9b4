package idempotency_test

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"log/slog"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/redis/go-redis/v9"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/internal/skip"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/redisstore"
)

var errCut = errors.New("the line to db.internal is cut")

// link is one replica's way to the store. Its faults end with the test, so that
// the replica can close.
type link struct {
	store.Store
	test  context.Context
	calls atomic.Int64
	fault atomic.Pointer[fault]
}

// fault stands in for a store call, which it can make with send. next is the
// zero Record for a read.
type fault func(ctx context.Context, next store.Record, send sender) (store.Record, error)

type sender func(context.Context) (store.Record, error)

func (l *link) inject(f fault) { l.fault.Store(&f) }
func (l *link) heal()          { l.fault.Store(nil) }
func (l *link) cut()           { l.inject(dropRequest) }

// injectOnce applies f to the next write of a record in the given state.
func (l *link) injectOnce(state store.State, f fault) {
	var fired atomic.Bool
	l.inject(func(ctx context.Context, next store.Record, send sender) (store.Record, error) {
		if next.State != state || fired.Swap(true) {
			return send(ctx)
		}
		return f(ctx, next, send)
	})
}

func dropRequest(context.Context, store.Record, sender) (store.Record, error) {
	return store.Record{}, errCut
}

func dropAnswers(ctx context.Context, next store.Record, send sender) (store.Record, error) {
	if next.State == store.Done {
		return store.Record{}, errCut
	}
	return send(ctx)
}

func locked(context.Context, store.Record, sender) (store.Record, error) {
	return store.Record{}, store.ErrBusy
}

func dropReply(ctx context.Context, _ store.Record, send sender) (store.Record, error) {
	_, _ = send(ctx)
	return store.Record{}, errCut
}

func neverAnswer(ctx context.Context, _ store.Record, _ sender) (store.Record, error) {
	<-ctx.Done()
	return store.Record{}, ctx.Err()
}

func (l *link) Get(ctx context.Context, id store.ID) (store.Record, error) {
	return l.do(ctx, store.Record{}, func(ctx context.Context) (store.Record, error) { return l.Store.Get(ctx, id) })
}

func (l *link) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	return l.do(ctx, next, func(ctx context.Context) (store.Record, error) { return l.Store.Put(ctx, id, old, next) })
}

func (l *link) do(ctx context.Context, next store.Record, send sender) (store.Record, error) {
	l.calls.Add(1)
	if f := l.fault.Load(); f != nil && l.test.Err() == nil {
		return (*f)(ctx, next, send)
	}
	return send(ctx)
}

// redisRig is a rig on a real Redis, which it reaches through a proxy.
type redisRig struct {
	*rig
	redis *servers.Redis
	proxy *servers.Proxy
	trips *tripCounter
}

// tripCounter counts the round trips that touch a record, which leaves out the
// store's heartbeats.
type tripCounter struct{ atomic.Int64 }

func (c *tripCounter) count(cmds ...redis.Cmder) {
	isRecord := func(arg any) bool {
		key, _ := arg.(string)
		return strings.HasPrefix(key, "idem:") && !strings.HasPrefix(key, "idem:epoch")
	}
	if slices.ContainsFunc(cmds, func(cmd redis.Cmder) bool { return slices.ContainsFunc(cmd.Args(), isRecord) }) {
		c.Add(1)
	}
}

func (*tripCounter) DialHook(next redis.DialHook) redis.DialHook { return next }

func (c *tripCounter) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error { c.count(cmd); return next(ctx, cmd) }
}

func (c *tripCounter) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error { c.count(cmds...); return next(ctx, cmds) }
}

// onRedis fails the test if any goroutine is left behind. The driver has its
// default settings, under which it re-sends commands and ignores deadlines.
func onRedis(t *testing.T) redisRig {
	t.Helper()
	existing := goleak.IgnoreCurrent()
	t.Cleanup(func() { eventually(t, "no goroutine is left", func() bool { return goleak.Find(existing) == nil }) })
	server := servertest.Redis(t)
	proxy := servertest.Proxy(t, server.Addr)
	rdb := redis.NewClient(&redis.Options{Addr: proxy.Addr})
	t.Cleanup(func() { _ = rdb.Close() })
	trips := &tripCounter{}
	rdb.AddHook(trips)
	return redisRig{newRig(t, must(redisstore.New(skip.With(t.Context(), skip.Pause), rdb))), server, proxy, trips}
}

func (r redisRig) do(args ...any) *redis.Cmd {
	r.t.Helper()
	cmd := r.redis.Do(args...)
	wantEqual(r.t, "Redis's error", cmd.Err(), nil)
	return cmd
}

// idOf and sealed follow the documented formats, without the library's code.
func idOf(method, key string) store.ID {
	sum := sha256.Sum256(protowire.AppendString(protowire.AppendString([]byte("\x06shared"), method), key))
	return store.ID(sum[:16])
}

// sealed gives the rest of a record the right checksum for a key of Charge.
func sealed(key string, unsealed []byte) []byte {
	id := idOf(chargeMethod, key)
	sum := crc32.Update(binary.BigEndian.Uint32(id[:]), crc32.MakeTable(crc32.Castagnoli), unsealed)
	return binary.BigEndian.AppendUint32(slices.Clip(unsealed), sum)
}

func unsealed(data []byte) []byte { return slices.Clone(data[:len(data)-4]) }

func (r *rig) record(key string) store.Record {
	return must(r.store.Get(r.t.Context(), idOf(chargeMethod, key)))
}

// plant writes a key's record behind the guard's back. A Held one has lapsed.
func (r *rig) plant(key string, state store.State, data []byte) {
	rec := store.Record{State: state, TTL: defaultTTL, Data: data}
	if state == store.Held {
		rec.Version.Rev = 1
	}
	must(r.store.Put(r.t.Context(), idOf(chargeMethod, key), store.Version{}, rec))
}

// bareGuard is for tests that make too many calls to go through a server.
func bareGuard(st store.Store, opts ...idempotency.Option) *idempotency.Guard {
	return must(idempotency.New(st, idempotency.SharedScope, append(opts, idempotency.WithLogger(slog.New(slog.DiscardHandler)))...))
}

func callDirectly(ctx context.Context, g *idempotency.Guard, key string, req any, handler grpc.UnaryHandler) (any, error) {
	ctx = metadata.NewIncomingContext(ctx, metadata.MD{"idempotency-key": {key}})
	return g.UnaryServerInterceptor()(ctx, req, &grpc.UnaryServerInfo{FullMethod: chargeMethod}, handler)
}

func (r *rig) handleAny(ctx context.Context, _ any) (any, error) { return r.handle(ctx) }
