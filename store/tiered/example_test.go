package tiered_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	pb "github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
	"github.com/idempotency/idempotency/store/pgstore"
	"github.com/idempotency/idempotency/store/redisstore"
	"github.com/idempotency/idempotency/store/tiered"
)

func Example() {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()
	pg, err := pgstore.New(ctx, pool)
	if err != nil {
		log.Fatal(err)
	}
	defer pg.Close()
	rdb := redis.NewClient(&redis.Options{Addr: os.Getenv("REDIS_ADDR")})
	defer rdb.Close()

	guard, err := idempotency.New(tiered.New(redisstore.NewCache(rdb), pg), idempotency.SharedScope)
	if err != nil {
		log.Fatal(err)
	}
	defer guard.Close(ctx)
}

// A rerun skips the steps that have finished, and the rows commit with the answer,
// so a retry completes an order whose server crashed. Calls go on while Redis is down.
func Example_complete() {
	var (
		ctx      context.Context
		pool     *pgxpool.Pool
		pg       *pgstore.Store
		rdb      *redis.Client
		callerID func(context.Context) (string, error)

		reserveStock, chargeCard func(context.Context) (string, error)
		askBank                  func(context.Context, *pb.Request) (idempotency.Verdict, error)
	)
	guard, err := idempotency.New(tiered.New(redisstore.NewCache(rdb), pg), callerID,
		idempotency.ForMethod(pb.Bank_Charge_FullMethodName,
			idempotency.WithRequiredKey(), idempotency.WithRerun()))

	if err != nil {
		log.Fatal(err)
	}
	defer guard.Close(ctx)

	charge := func(ctx context.Context, req *pb.Request) (*pb.Response, error) {
		// In the handler:
		hold, err := idempotency.Step(ctx, "reserve", reserveStock)
		if err != nil {
			return nil, err
		}
		receipt, err := idempotency.Step(ctx, "charge", chargeCard, idempotency.WithReconcile(askBank))
		if err != nil {
			return nil, err
		}
		resp := &pb.Response{Receipt: receipt}
		err = pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
			if _, err := tx.Exec(ctx, "INSERT INTO ledger VALUES ($1, $2, $3)", receipt, hold, req.Amount); err != nil {
				return err
			}
			if _, err := tx.Exec(ctx, "INSERT INTO outbox VALUES ($1, 'order.paid')", receipt); err != nil {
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

// In a service, from would be the redisstore in use and to a tiered store.
func ExampleMove() {
	ctx := context.Background()
	from, to := memstore.New(), memstore.New()
	early, late := store.ID{1}, store.ID{2}
	answer := func(text string) store.Record {
		return store.Record{State: store.Done, TTL: 24 * time.Hour, Data: []byte(text)}
	}
	_, _ = from.Put(ctx, early, store.Version{}, answer("saved before the move"))

	moving := tiered.Move(from, to)
	_, _ = moving.Put(ctx, late, store.Version{}, answer("saved during the move"))

	kept, _ := moving.Get(ctx, early)
	moved, _ := to.Get(ctx, late)
	marker, _ := from.Get(ctx, late)
	fmt.Printf("%s\n%s\nin progress for old replicas: %t\n", kept.Data, moved.Data, marker.State == store.Held)
	// Output:
	// saved before the move
	// saved during the move
	// in progress for old replicas: true
}
