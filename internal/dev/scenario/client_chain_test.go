package scenario_test

import (
	"context"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

func losingFirstReply() grpc.UnaryClientInterceptor {
	lost := false
	return func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		err := invoker(ctx, method, req, reply, cc, opts...)
		if !lost {
			lost = true
			return status.Error(codes.Unavailable, "connection reset")
		}
		return err
	}
}

func replacingMetadata(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	return invoker(metadata.NewOutgoingContext(ctx, metadata.Pairs("authorization", "x")), method, req, reply, cc, opts...)
}

func TestKeySurvivesAnInterceptorThatReplacesMetadata(t *testing.T) {
	for name, chain := range map[string][]grpc.UnaryClientInterceptor{
		"between": {idempotency.UnaryClientInterceptor(), replacingMetadata, idempotency.RetryClientInterceptor()},
		"after":   {idempotency.RetryClientInterceptor(), replacingMetadata},
	} {
		rig.SimulateCase(t, name, func(_ *testing.T, r *rig.Service) {
			r.Replica().Client(append(chain, losingFirstReply())...).Charge().WantReplay(1)
			r.WantRuns(1)
		})
	}
}

type bearer string

func (bearer) RequireTransportSecurity() bool { return false }

func (b bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{"x-user": string(b)}, nil
}

func TestOwnPerCallCredentialsAreStillSent(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var seen []string
		r.Script(func(ctx context.Context, _ *testpb.Response) error {
			seen = metadata.ValueFromIncomingContext(ctx, "x-user")
			return nil
		})
		r.Replica().Client(withCredentials, idempotency.RetryClientInterceptor(), losingFirstReply()).Charge().WantReplay(1)
		rig.WantEqual(t, "the credentials", seen, []string{"shop"})
	})
}

func TestOptionsThatComeTooLateFailTheCall(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		header := idempotency.WithKeyHeader("x-request-key")
		c := r.Replica(header).Client(idempotency.RetryClientInterceptor(), idempotency.UnaryClientInterceptor(header))
		rig.WantText(t, c.Charge().WantCode(codes.FailedPrecondition).Err, "must come before")
		r.WantRuns(0)
	})
}

func TestUsualHeaderCountsUnderAnotherName(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a := r.Replica(idempotency.WithKeyHeader("x-request-key"))
		ctx := idempotency.ContextWithKey(t.Context(), "k")
		a.ChargeIn(ctx).WantFresh(1)
		a.ChargeIn(ctx).WantReplay(1)
		r.WantRuns(1)
	})
}

func TestCallInsideAnInterceptorHasItsOwnKey(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		fetching := func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			for i := 0; i < 2 && method == rig.ChargeMethod; i++ {
				rig.WantEqual(t, "the inner call's error", cc.Invoke(ctx, rig.RefundMethod, rig.UsualRequest(), &testpb.Response{}), nil)
			}
			return invoker(ctx, method, req, reply, cc, opts...)
		}
		r.Replica().Client(idempotency.UnaryClientInterceptor(), fetching).Charge().WantFresh(3)
		r.WantRuns(3)
	})
}

func TestCallInsideARetriedInterceptorIsNotRepeated(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		reserving := func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if method != rig.ChargeMethod {
				return invoker(ctx, method, req, reply, cc, opts...)
			}
			if err := cc.Invoke(ctx, rig.RefundMethod, rig.UsualRequest(), &testpb.Response{}); err != nil {
				return err
			}
			return status.Error(codes.Unavailable, "connection reset")
		}
		res := r.Replica().Client(idempotency.RetryClientInterceptor(), reserving).Charge()
		rig.WantText(t, res.WantCode(codes.FailedPrecondition).Err, "inside a retry")
		r.WantRuns(1)
	})
}

func TestErrorHasTheKeyThatWasSent(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		naming := func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			return invoker(idempotency.ContextWithKey(ctx, "own"), method, req, reply, cc, opts...)
		}
		r.Script(rig.FailWith(status.Error(codes.NotFound, "no such card")))
		a := r.Replica()
		key, _ := idempotency.KeyFromError(a.Client(idempotency.UnaryClientInterceptor(), naming, idempotency.RetryClientInterceptor()).Charge().Err)
		rig.WantEqual(t, "the key", key, "own")
		a.Inspect("own", idempotency.StateDone)
	})
}
