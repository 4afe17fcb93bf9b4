package scenario_test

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
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// The order is logging, recovery, auth under a selector, and last the guard.
func TestChainWithTheNeighbours(t *testing.T) {
	type userKey struct{}
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var logged rig.List[string]
		r.Before = []grpc.UnaryServerInterceptor{
			logging.UnaryServerInterceptor(logging.LoggerFunc(func(_ context.Context, _ logging.Level, _ string, fields ...any) {
				logged.Add(fmt.Sprint(fields[slices.Index(fields, "grpc.code")+1]))
			}), logging.WithLogOnEvents(logging.FinishCall)),
			recoverAsInternal,
			selector.UnaryServerInterceptor(auth.UnaryServerInterceptor(func(ctx context.Context) (context.Context, error) {
				token, err := auth.AuthFromMD(ctx, "bearer")
				if err != nil {
					rig.CountEnding(ctx) // the guard never sees this call
				}
				user, _, _ := strings.Cut(token, ".")
				return context.WithValue(ctx, userKey{}, user), err
			}), onlyCharge),
		}
		r.Scope = func(ctx context.Context) (string, error) { user, _ := ctx.Value(userKey{}).(string); return user, nil }
		a := r.Replica()
		as := func(token, key string) rig.Result {
			return a.ChargeIn(metadata.AppendToOutgoingContext(rig.WithKeys(t.Context(), key), "authorization", "Bearer "+token))
		}

		first := r.Hold(func() rig.Result { return as("alice.1", "k") })
		rig.WantEqual(t, "the handler's user", first.Ctx.Value(userKey{}), "alice")
		first.Finish(nil).WantFresh(1)
		as("alice.refreshed", "k").WantReplay(1)
		a.Charge("k").WantCode(codes.Unauthenticated)
		as("bob.1", "k").WantFresh(2)
		r.Script(panicking)
		as("alice.1", "j").WantCode(codes.Internal)
		as("alice.1", "j").WantRefusal(idempotency.ReasonOutcomeUnknown)
		a.Call(balanceMethod, rig.UsualRequest(), "k").WantFresh(4)

		synctest.Wait()
		rig.WantEqual(t, "the log", logged.All(), []string{"OK", "OK", "Unauthenticated", "OK", "Internal", "Unknown", "OK"})
	})
}

func TestStreams(t *testing.T) {
	watch := func(p *rig.Replica, keys ...string) rig.Result {
		stream := rig.Must(testpb.NewBankClient(p.Conn).Watch(rig.WithKeys(p.T.Context(), keys...), rig.UsualRequest()))
		res := rig.Result{T: p.T}
		res.Resp, res.Err = stream.Recv()
		if res.Err != nil {
			res.Header, res.Trailer = rig.Must(stream.Header()), stream.Trailer()
		}
		return res
	}
	rig.SimulateCase(t, "refuse a key", func(t *testing.T, r *rig.Service) {
		a := r.Replica(idempotency.WithRequiredKey())
		rig.WantText(t, watch(a, "k").WantRefusal(idempotency.ReasonKeyInvalid).Err, "streaming")
		a.WantDecisions(idempotency.Refused)
		watch(a).WantFresh(1)
		watch(r.Replica(idempotency.ForMethod(testpb.Bank_Watch_FullMethodName, idempotency.Off())), "k").WantFresh(2)
	})
	rig.SimulateCase(t, "of reflection and health take one", func(t *testing.T, r *rig.Service) {
		r.Register = func(srv *grpc.Server) {
			grpc_health_v1.RegisterHealthServer(srv, health.NewServer())
			reflection.Register(srv)
		}
		conn, ctx := r.Replica().Conn, rig.WithKeys(t.Context(), "k")
		_, err := rig.Must(grpc_health_v1.NewHealthClient(conn).Watch(ctx, &grpc_health_v1.HealthCheckRequest{})).Recv()
		rig.WantEqual(t, "health's error", err, nil)

		stream := rig.Must(grpc_reflection_v1.NewServerReflectionClient(conn).ServerReflectionInfo(ctx))
		_ = stream.Send(&grpc_reflection_v1.ServerReflectionRequest{MessageRequest: &grpc_reflection_v1.ServerReflectionRequest_ListServices{}})
		_, err = stream.Recv()
		rig.WantEqual(t, "reflection's error", err, nil)
	})
}
