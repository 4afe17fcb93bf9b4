// Package snippets declares what the manual's fragments of code take for granted.
package snippets

import (
	"context"
	"net/http"
	"time"

	"connectrpc.com/connect"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/labstack/echo/v4"
	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/idempotency/idempotency"
	pb "github.com/idempotency/idempotency/examples/payments/paymentsv1"
	"github.com/idempotency/idempotency/idemotel"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/pgstore"
)

// A service's set-up.
var (
	ctx          context.Context
	rdb          *redis.Client
	pool         *pgxpool.Pool
	pg           *pgstore.Store
	st           store.Store
	callerID     func(context.Context) (string, error)
	guard        *idempotency.Guard
	guardOptions []idempotency.Option
	telemetry    *idemotel.Telemetry

	srv   *grpc.Server
	conn  *grpc.ClientConn
	addr  string
	creds credentials.TransportCredentials

	logging, recovery, authenticate, rateLimit, mapErrors grpc.UnaryServerInterceptor

	auth connect.Interceptor
	once func(http.Handler) http.Handler
	e    *echo.Echo
	pay  echo.HandlerFunc
)

// Its own code.
var (
	userID, orderID              string
	sent                         time.Time
	errDeclined, errNoSuchCharge error
	sendEmail                    func(ctx context.Context, orderID string) error
	newFakeShop                  func() *fakeShop

	bank interface {
		Connected() bool
		Charge(ctx context.Context, reference string, cents int64) (string, error)
		FindOrVoid(ctx context.Context, reference string, attempt time.Time) (string, error)
	}
)

type server struct{}

type fakeShop struct {
	pb.PaymentsServer
	charges int
}

type consumer struct {
	guard      *idempotency.Guard
	ship       func(context.Context, []byte) (string, error)
	retryDelay time.Duration
}

type webhook struct {
	client  *http.Client
	shipURL string
	notify  func(context.Context, string) error
}
