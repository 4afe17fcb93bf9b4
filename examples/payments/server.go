package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"runtime/debug"
	"slices"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/auth"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	pb "github.com/idempotency/idempotency/examples/payments/paymentsv1"
	idempotencyv1 "github.com/idempotency/idempotency/proto/idempotency/v1"
)

// shutdownTimeout fits in the 30 seconds that Kubernetes allows.
const shutdownTimeout = 25 * time.Second

// encryptionKey protects answers, and the requests that are kept for resuming. This one is
// public, which will do only for a demo. A real service reads its own from a secret store.
var encryptionKey = []byte("for the demo only; not a secret.")

type server struct {
	addr   string     // of the gRPC listener
	failed chan error // why a listener stopped

	guard    *idempotency.Guard
	grpc     *grpc.Server
	http     []*http.Server
	loopback *grpc.ClientConn // the gateway's, if there is one
}

// startServer returns once every address is listening, and prints them to out.
func startServer(cfg config, db *storage, p partners, out io.Writer, opts ...idempotency.Option) (*server, error) {
	telemetry, metrics, err := newMetrics(db.redis)
	if err != nil {
		return nil, err
	}
	svc := &service{ledger: db.ledger, ledgerPolicy: db.policy, partners: p, delay: cfg.delay}
	// Without metrics, this is idempotency.New with the same arguments.
	guard, err := telemetry.NewGuard(db.keys, callerName, slices.Concat(db.policy, opts, []idempotency.Option{
		idempotency.WithEncryption(encryptionKey), // 32 secret bytes, the same on every server
		idempotency.ForMethod(pb.Payments_Checkout_FullMethodName, idempotency.WithResume(svc.resumeCheckout)),

		idempotency.ForMethod(pb.Payments_SendNotification_FullMethodName, idempotency.WithKeyFunc(notificationKey)),
	})...)
	if err != nil {
		return nil, err
	}

	s := &server{guard: guard, failed: make(chan error, 1)}
	s.grpc = grpc.NewServer(
		// Recovery is outside the guard, so that the guard sees a panic for what
		// it is. Authentication is too, because the guard needs the caller.
		grpc.ChainUnaryInterceptor(
			recovery.UnaryServerInterceptor(recovery.WithRecoveryHandler(reportPanic)),
			auth.UnaryServerInterceptor(authenticate),
			guard.UnaryServerInterceptor(),
		),
		grpc.ChainStreamInterceptor(guard.StreamServerInterceptor()),
	)
	pb.RegisterPaymentsServer(s.grpc, svc)
	idempotencyv1.RegisterKeyServiceServer(s.grpc, guard.KeyService())
	reflection.Register(s.grpc)

	// Check finds a misspelt policy, and tells KeyService which methods are served.
	_, err = guard.Check(s.grpc.GetServiceInfo())
	if err == nil {
		s.addr, err = s.listen("-serve", cmp.Or(cfg.grpcAddr, "127.0.0.1:0"), s.grpc.Serve)
	}
	if err == nil {
		fmt.Fprintln(out, "Serving gRPC on", s.addr)
		err = s.startHTTP(cfg, metrics, out)
	}
	if err != nil {
		return nil, errors.Join(err, s.shutdown(context.Background()))
	}
	return s, nil
}

// listen serves addr in the background, and returns it with its port filled in.
func (s *server) listen(flag, addr string, serve func(net.Listener) error) (string, error) {
	lis, err := net.Listen("tcp", addr)
	if err != nil {
		return "", fmt.Errorf("%s: %w", flag, err)
	}
	go func() {
		select {
		case s.failed <- serve(lis):
		default:
		}
	}()
	return lis.Addr().String(), nil
}

// shutdown lets running calls finish, and cancels those that do not in time. The
// storage must stay open until it returns, because the guard may still be saving.
func (s *server) shutdown(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, shutdownTimeout)
	defer cancel()

	// The guard goes first: an HTTP server would wait for a hung handler, and
	// leave no time to cancel it.
	errs := []error{s.guard.Shutdown(ctx, s.grpc)}
	for _, h := range s.http {
		errs = append(errs, h.Shutdown(ctx))
	}
	if s.loopback != nil {
		errs = append(errs, s.loopback.Close())
	}
	return errors.Join(errs...)
}

func reportPanic(p any) error {
	slog.Error("a handler panicked", "panic", p, "stack", string(debug.Stack()))
	return status.Error(codes.Internal, "internal error")
}
