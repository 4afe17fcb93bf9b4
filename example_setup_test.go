package idempotency_test

import (
	"context"
	"crypto/rand"
	"log"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	pb "github.com/idempotency/idempotency/examples/payments/paymentsv1"
	"github.com/idempotency/idempotency/store/pgstore"
	"github.com/idempotency/idempotency/store/redisstore"
	"github.com/idempotency/idempotency/store/tiered"
)

// What a real service brings along.
var (
	authenticate grpc.UnaryServerInterceptor
	callerID     func(context.Context) (string, error)
)

func Example_server() {
	ctx := context.Background()
	rdb := redis.NewClient(&redis.Options{Addr: os.Getenv("REDIS_ADDR")})

	st, err := redisstore.New(ctx, rdb)
	if err != nil {
		log.Fatal(err)
	}
	guard, err := idempotency.New(st, callerID, // callerID says who is calling
		idempotency.ForMethod(pb.Payments_Charge_FullMethodName,
			idempotency.WithRequiredKey(), idempotency.WithTTL(72*time.Hour)))
	if err != nil {
		log.Fatal(err)
	}
	srv := grpc.NewServer(
		grpc.ChainUnaryInterceptor(authenticate, guard.UnaryServerInterceptor()),
		grpc.ChainStreamInterceptor(guard.StreamServerInterceptor()))

	shutdownCtx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	// At shutdown:
	srv.GracefulStop()
	err = guard.Close(shutdownCtx) // waits for pending saves until shutdownCtx ends
	if err != nil {
		log.Print(err)
	}
}

func Example_client() {
	addr, creds := os.Getenv("PAYMENTS_ADDR"), credentials.NewTLS(nil)

	conn, err := grpc.NewClient(addr, grpc.WithTransportCredentials(creds),
		grpc.WithChainUnaryInterceptor(idempotency.RetryClientInterceptor()))

	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()
}

// The ledger row and the answer commit together, so the charge happens exactly
// once, even if the server crashes, and calls go on while Redis is down.
func ExampleComplete() {
	var (
		ctx  context.Context
		pool *pgxpool.Pool
		rdb  *redis.Client
	)
	pg, err := pgstore.New(ctx, pool) // after pgstore.Migrate(ctx, pool)
	if err != nil {
		log.Fatal(err)
	}
	defer pg.Close()
	guard, err := idempotency.New(tiered.New(redisstore.NewCache(rdb), pg), callerID,
		idempotency.ForMethod(pb.Payments_Charge_FullMethodName,
			idempotency.WithRequiredKey(), idempotency.WithRerun()))

	if err != nil {
		log.Fatal(err)
	}
	defer guard.Close(ctx)

	charge := func(ctx context.Context, req *pb.ChargeRequest) (resp *pb.ChargeResponse, err error) {
		resp = &pb.ChargeResponse{ReceiptId: rand.Text(), AmountCents: req.AmountCents}
		// In the handler:
		err = pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
			if _, err := tx.Exec(ctx, "INSERT INTO ledger VALUES ($1, $2)", resp.ReceiptId, resp.AmountCents); err != nil {
				return err
			}
			return idempotency.Complete(ctx, pg.InTx(tx), resp)
		})
		if err != nil { // a retry gets the committed answer, or else runs again
			return nil, status.Error(codes.Unavailable, "the ledger is unavailable")
		}
		return resp, nil
	}
	_ = charge
}

func TestREADMECodeIsCompiled(t *testing.T) {
	compiled := strings.Join(strings.Fields(string(must(os.ReadFile("example_setup_test.go")))), " ")
	blocks := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllSubmatch(must(os.ReadFile("README.md")), -1)
	wantEqual(t, "the README has code", len(blocks) > 0, true)
	for _, block := range blocks {
		for part := range strings.SplitSeq(string(block[1]), "\n\n") {
			if !strings.Contains(compiled, strings.Join(strings.Fields(part), " ")) {
				t.Errorf("no example has this code:\n%s", part)
			}
		}
	}
}
