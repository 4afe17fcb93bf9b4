package idempotency_test

import (
	"context"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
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
		simulateCase(t, name, func(_ *testing.T, r *rig) {
			r.replica().client(append(chain, losingFirstReply())...).charge().wantReplay(1)
			r.wantRuns(1)
		})
	}
}

type bearer string

func (bearer) RequireTransportSecurity() bool { return false }

func (b bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{"x-user": string(b)}, nil
}

func TestOwnPerCallCredentialsAreStillSent(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		var seen []string
		r.script(func(ctx context.Context, _ *testpb.Response) error {
			seen = metadata.ValueFromIncomingContext(ctx, "x-user")
			return nil
		})
		r.replica().client(withCredentials, idempotency.RetryClientInterceptor(), losingFirstReply()).charge().wantReplay(1)
		wantEqual(t, "the credentials", seen, []string{"shop"})
	})
}

func TestOptionsThatComeTooLateFailTheCall(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		header := idempotency.WithKeyHeader("x-request-key")
		c := r.replica(header).client(idempotency.RetryClientInterceptor(), idempotency.UnaryClientInterceptor(header))
		wantText(t, c.charge().wantCode(codes.FailedPrecondition).err, "must come before")
		r.wantRuns(0)
	})
}

func TestUsualHeaderCountsUnderAnotherName(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		a := r.replica(idempotency.WithKeyHeader("x-request-key"))
		ctx := idempotency.ContextWithKey(t.Context(), "k")
		a.chargeIn(ctx).wantFresh(1)
		a.chargeIn(ctx).wantReplay(1)
		r.wantRuns(1)
	})
}

func TestCallInsideAnInterceptorHasItsOwnKey(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		fetching := func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			for i := 0; i < 2 && method == chargeMethod; i++ {
				wantEqual(t, "the inner call's error", cc.Invoke(ctx, refundMethod, usualRequest(), &testpb.Response{}), nil)
			}
			return invoker(ctx, method, req, reply, cc, opts...)
		}
		r.replica().client(idempotency.UnaryClientInterceptor(), fetching).charge().wantFresh(3)
		r.wantRuns(3)
	})
}

func TestCallInsideARetriedInterceptorIsNotRepeated(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		reserving := func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if method != chargeMethod {
				return invoker(ctx, method, req, reply, cc, opts...)
			}
			if err := cc.Invoke(ctx, refundMethod, usualRequest(), &testpb.Response{}); err != nil {
				return err
			}
			return status.Error(codes.Unavailable, "connection reset")
		}
		res := r.replica().client(idempotency.RetryClientInterceptor(), reserving).charge()
		wantText(t, res.wantCode(codes.FailedPrecondition).err, "inside a retry")
		r.wantRuns(1)
	})
}

func TestErrorHasTheKeyThatWasSent(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		naming := func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			return invoker(idempotency.ContextWithKey(ctx, "own"), method, req, reply, cc, opts...)
		}
		r.script(failWith(status.Error(codes.NotFound, "no such card")))
		a := r.replica()
		key, _ := idempotency.KeyFromError(a.client(idempotency.UnaryClientInterceptor(), naming, idempotency.RetryClientInterceptor()).charge().err)
		wantEqual(t, "the key", key, "own")
		a.inspect("own", idempotency.StateDone)
	})
}
