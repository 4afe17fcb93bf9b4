package simulation

import (
	"context"
	"errors"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

var keyInterceptor = idempotency.UnaryClientInterceptor()

// callDownstream asks a second service, which has a guard and a store of its own, to
// make a charge. The key is the one that the client interceptor derives from ctx.
func (w *world) callDownstream(ctx context.Context, in place, c charge) (receipt string, _ error) {
	invoke := func(ctx context.Context, _ string, req, _ any, _ *grpc.ClientConn, opts ...grpc.CallOption) error {
		header, o := headerOf(ctx, opts), w.bank.nextOutcome(in.name(c.name), c.script)
		if o == requestLost || !in.mayAct() {
			return status.Error(codes.Unavailable, "the request was lost")
		}
		result, trailer, err := w.serveDownstream(header, req.(*testpb.Request), in, c, o)
		if o == replyLost {
			return status.Error(codes.Unavailable, "the reply was lost")
		}
		for _, opt := range opts {
			if wanted, ok := opt.(grpc.TrailerCallOption); ok {
				*wanted.TrailerAddr = trailer
			}
		}
		receipt = result
		return err
	}
	err := keyInterceptor(ctx, chargeMethod, &testpb.Request{Note: in.name(c.name)}, nil, nil, invoke)
	return receipt, err
}

// headerOf is the metadata that gRPC would send.
func headerOf(ctx context.Context, opts []grpc.CallOption) metadata.MD {
	header, _ := metadata.FromOutgoingContext(ctx)
	ctx = credentials.NewContextWithRequestInfo(ctx, credentials.RequestInfo{Method: chargeMethod})
	for _, opt := range opts {
		if given, ok := opt.(grpc.PerRPCCredsCallOption); ok {
			header = metadata.Join(header, metadata.New(must(given.Creds.GetRequestMetadata(ctx))))
		}
	}
	return header
}

func (w *world) serveDownstream(header metadata.MD, req *testpb.Request, in place, c charge, o outcome) (_ string, _ metadata.MD, err error) {
	defer func() {
		if p := recover(); p != nil {
			err = status.Error(codes.Internal, recovered(p).Error())
		}
	}()
	if o == replyLost {
		o = "" // which the service does not notice
	}
	return serveUnary(context.Background(), w.downstream(), header, req, func(ctx context.Context) (string, *failure) {
		return w.bank.charge(ctx, in, c, effect{name: in.name(c.name)}, o)
	})
}

// downstreamFailure is what a handler makes of the error of its call.
func downstreamFailure(in place, err error) *failure {
	var st interface{ GRPCStatus() *status.Status }
	switch {
	case !errors.As(err, &st):
	case st.GRPCStatus().Code() == codes.ResourceExhausted:
		return &failure{err, in.rateLimitKind()}
	case st.GRPCStatus().Code() == codes.FailedPrecondition && isDeclineMessage(st.GRPCStatus().Message()):
		return &failure{err, definite}
	}
	return &failure{err, broken}
}
