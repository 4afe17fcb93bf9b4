package idempotency_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/auth"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/logging"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/selector"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/reflection/grpc_reflection_v1"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// The order is logging, recovery, auth under a selector, and last the guard.
func TestChainWithTheNeighbours(t *testing.T) {
	type userKey struct{}
	simulate(t, func(t *testing.T, r *rig) {
		var logged journal[string]
		r.before = []grpc.UnaryServerInterceptor{
			logging.UnaryServerInterceptor(logging.LoggerFunc(func(_ context.Context, _ logging.Level, _ string, fields ...any) {
				logged.add(fmt.Sprint(fields[slices.Index(fields, "grpc.code")+1]))
			}), logging.WithLogOnEvents(logging.FinishCall)),
			recoverAsInternal,
			selector.UnaryServerInterceptor(auth.UnaryServerInterceptor(func(ctx context.Context) (context.Context, error) {
				token, err := auth.AuthFromMD(ctx, "bearer")
				if err != nil {
					countEnding(ctx) // the guard never sees this call
				}
				user, _, _ := strings.Cut(token, ".")
				return context.WithValue(ctx, userKey{}, user), err
			}), onlyCharge),
		}
		r.scope = func(ctx context.Context) (string, error) { user, _ := ctx.Value(userKey{}).(string); return user, nil }
		a := r.replica()
		as := func(token, key string) result {
			return a.chargeIn(metadata.AppendToOutgoingContext(keyed(t.Context(), key), "authorization", "Bearer "+token))
		}

		first := r.hold(func() result { return as("alice.1", "k") })
		wantEqual(t, "the handler's user", first.ctx.Value(userKey{}), "alice")
		first.finish(nil).wantFresh(1)
		as("alice.refreshed", "k").wantReplay(1)
		a.charge("k").wantCode(codes.Unauthenticated)
		as("bob.1", "k").wantFresh(2)
		r.script(panicking)
		as("alice.1", "j").wantCode(codes.Internal)
		as("alice.1", "j").wantRefusal(idempotency.ReasonOutcomeUnknown)
		a.call(balanceMethod, usualRequest(), "k").wantFresh(4)

		synctest.Wait()
		wantEqual(t, "the log", logged.all(), []string{"OK", "OK", "Unauthenticated", "OK", "Internal", "Unknown", "OK"})
	})
}

func TestStreams(t *testing.T) {
	watch := func(p *replica, keys ...string) result {
		stream := must(testpb.NewBankClient(p.conn).Watch(keyed(p.t.Context(), keys...), usualRequest()))
		res := result{t: p.t}
		res.resp, res.err = stream.Recv()
		if res.err != nil {
			res.header, res.trailer = must(stream.Header()), stream.Trailer()
		}
		return res
	}
	simulateCase(t, "refuse a key", func(t *testing.T, r *rig) {
		a := r.replica(idempotency.WithRequiredKey())
		wantText(t, watch(a, "k").wantRefusal(idempotency.ReasonKeyInvalid).err, "streaming")
		a.wantDecisions(idempotency.Refused)
		watch(a).wantFresh(1)
		watch(r.replica(idempotency.ForMethod(testpb.Bank_Watch_FullMethodName, idempotency.Off())), "k").wantFresh(2)
	})
	simulateCase(t, "of reflection and health take one", func(t *testing.T, r *rig) {
		r.register = func(srv *grpc.Server) {
			grpc_health_v1.RegisterHealthServer(srv, health.NewServer())
			reflection.Register(srv)
		}
		conn, ctx := r.replica().conn, keyed(t.Context(), "k")
		_, err := must(grpc_health_v1.NewHealthClient(conn).Watch(ctx, &grpc_health_v1.HealthCheckRequest{})).Recv()
		wantEqual(t, "health's error", err, nil)

		stream := must(grpc_reflection_v1.NewServerReflectionClient(conn).ServerReflectionInfo(ctx))
		_ = stream.Send(&grpc_reflection_v1.ServerReflectionRequest{MessageRequest: &grpc_reflection_v1.ServerReflectionRequest_ListServices{}})
		_, err = stream.Recv()
		wantEqual(t, "reflection's error", err, nil)
	})
}
