package pgstore_test

import (
	"context"
	"database/sql"
	"log"
	"os"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/idempotency/idempotency"
	pb "github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/pgstore"
)

func Example() {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()
	if err := pgstore.Migrate(ctx, pool); err != nil {
		log.Fatal(err)
	}
	pg, err := pgstore.New(ctx, pool)
	if err != nil {
		log.Fatal(err)
	}
	defer pg.Close()

	guard, err := idempotency.New(pg, idempotency.SharedScope)
	if err != nil {
		log.Fatal(err)
	}
	defer guard.Close(ctx)
	srv := grpc.NewServer(grpc.ChainUnaryInterceptor(guard.UnaryServerInterceptor()))
	defer srv.GracefulStop()
}

// Under idempotency.WithRerun, this handler's ledger row is written exactly
// once, even if the server crashes.
func ExampleStore_InTx() {
	var (
		pool *pgxpool.Pool
		pg   *pgstore.Store
	)
	charge := func(ctx context.Context, cents *wrapperspb.Int64Value) (*wrapperspb.StringValue, error) {
		receipt := &wrapperspb.StringValue{}
		err := pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
			const insert = "INSERT INTO ledger (cents) VALUES ($1) RETURNING receipt"
			if err := tx.QueryRow(ctx, insert, cents.Value).Scan(&receipt.Value); err != nil {
				return err
			}
			return idempotency.Complete(ctx, pg.InTx(tx), receipt)
		})
		if err != nil {
			// If the commit went through after all, its answer wins over this.
			return nil, idempotency.OutcomeUnknown(err)
		}
		return receipt, nil
	}
	_ = charge
}

func ExampleStore_InSQLTx() {
	var (
		db *sql.DB
		pg *pgstore.Store
	)
	charge := func(ctx context.Context, cents *wrapperspb.Int64Value) (*wrapperspb.StringValue, error) {
		tx, err := db.BeginTx(ctx, nil)
		if err != nil {
			return nil, idempotency.NotExecuted(err)
		}
		defer tx.Rollback() //nolint:errcheck // Does nothing after a commit.

		receipt := &wrapperspb.StringValue{}
		const insert = "INSERT INTO ledger (cents) VALUES ($1) RETURNING receipt"
		if err := tx.QueryRowContext(ctx, insert, cents.Value).Scan(&receipt.Value); err != nil {
			return nil, idempotency.NotExecuted(err)
		}
		if err := idempotency.Complete(ctx, pg.InSQLTx(tx), receipt); err != nil {
			return nil, idempotency.NotExecuted(err)
		}
		if err := tx.Commit(); err != nil {
			return nil, idempotency.OutcomeUnknown(err)
		}
		return receipt, nil
	}
	_ = charge
}

// A scheduled job can do the sweeping in place of the replicas.
func ExampleStore_Sweep() {
	var pool *pgxpool.Pool
	ctx := context.Background()
	pg, err := pgstore.New(ctx, pool, pgstore.WithSweepInterval(0))
	if err != nil {
		log.Fatal(err)
	}
	defer pg.Close()
	deleted, err := pg.Sweep(ctx)
	log.Println(deleted, err)
}

// The row and the answer commit together, and nothing else is written.
func Example_singleTransaction() {
	var (
		ctx      context.Context
		pool     *pgxpool.Pool
		callerID func(context.Context) (string, error)
	)
	pg, err := pgstore.New(ctx, pool) // after pgstore.Migrate(ctx, pool)
	if err != nil {
		log.Fatal(err)
	}
	defer pg.Close()
	guard, err := idempotency.New(pg, callerID,
		idempotency.ForMethod(pb.Bank_Charge_FullMethodName,
			idempotency.WithRequiredKey(), idempotency.WithSingleTransaction()))

	if err != nil {
		log.Fatal(err)
	}
	defer guard.Close(ctx)

	charge := func(ctx context.Context, req *pb.Request) (resp *pb.Response, err error) {
		resp = &pb.Response{Amount: req.Amount}

		// In the handler:
		err = pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
			if _, err := tx.Exec(ctx, "INSERT INTO ledger VALUES ($1, $2)", req.Account, req.Amount); err != nil {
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
