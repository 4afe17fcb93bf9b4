package rig

import (
	"context"

	"google.golang.org/grpc"

	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// server sends every unary method to the service's handler.
type server struct {
	testpb.UnimplementedBankServer
	testpb.UnimplementedAnnotatedServer
	service *Service
}

func (s server) Charge(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
	return s.service.Handle(ctx)
}

func (s server) Refund(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
	return s.service.Handle(ctx)
}

func (s server) Balance(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
	return s.service.Handle(ctx)
}

func (s server) Required(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
	return s.service.Handle(ctx)
}

func (s server) ByField(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
	return s.service.Handle(ctx)
}

func (s server) Rerun(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
	return s.service.Handle(ctx)
}

func (s server) Off(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
	return s.service.Handle(ctx)
}

func (s server) Watch(_ *testpb.Request, stream grpc.ServerStreamingServer[testpb.Response]) error {
	resp, err := s.service.Handle(stream.Context())
	if err != nil {
		return err
	}
	return stream.Send(resp)
}

// PayMethod is a method that no registered descriptor describes.
const PayMethod = "/unlinked.Till/Pay"

// ServePay makes later replicas serve PayMethod from a hand-written description.
func (r *Service) ServePay(server any, newRequest func() any, respond func(receipt string) any) {
	handler := func(ctx context.Context, _ any) (any, error) {
		resp, err := r.Handle(ctx)
		return respond(resp.GetReceipt()), err
	}
	r.Register = func(srv *grpc.Server) {
		srv.RegisterService(&grpc.ServiceDesc{
			ServiceName: "unlinked.Till",
			HandlerType: (*any)(nil),
			Methods: []grpc.MethodDesc{{
				MethodName: "Pay",
				Handler: func(server any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor) (any, error) {
					req := newRequest()
					if err := decode(req); err != nil {
						return nil, err
					}
					return intercept(ctx, req, &grpc.UnaryServerInfo{Server: server, FullMethod: PayMethod}, handler)
				},
			}},
		}, server)
	}
}
