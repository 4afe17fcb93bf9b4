// Command server is the service that package compat builds twice, with the
// release and with the working tree. It may use only what the release has.
//
// It prints its address, and then serves until it is killed.
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"os"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/pgstore"
	"github.com/idempotency/idempotency/store/redisstore"
	"github.com/idempotency/idempotency/store/tiered"
)

func main() {
	var (
		kind     = flag.String("store", "", "redisstore, pgstore or tiered")
		addr     = flag.String("redis", "", "the address of Redis")
		prefix   = flag.String("prefix", "", "the prefix of the keys in Redis")
		database = flag.String("postgres", "", "the URL of PostgreSQL")
		ledger   = flag.String("ledger", "", "a file that gets a line for each effect")
		encrypt  = flag.Bool("encrypt", false, "encrypt answers")
	)
	flag.Parse()
	ctx := context.Background()
	b := &bank{ledger: must(os.OpenFile(*ledger, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600))}

	var st store.Store
	rdb := redis.NewClient(&redis.Options{Addr: *addr})
	if *kind == "redisstore" {
		st = must(redisstore.New(ctx, rdb, redisstore.WithPrefix(*prefix)))
	} else {
		b.pool = must(pgxpool.New(ctx, *database))
		if err := pgstore.Migrate(ctx, b.pool); err != nil {
			log.Fatal(err)
		}
		b.pg = must(pgstore.New(ctx, b.pool))
		st = b.pg
	}
	if *kind == "tiered" {
		st = tiered.New(redisstore.NewCache(rdb, redisstore.WithPrefix(*prefix)), st)
	}

	opts := []idempotency.Option{idempotency.ForMethod(testpb.Bank_Refund_FullMethodName, idempotency.WithRerun())}
	if *encrypt {
		opts = append(opts, idempotency.WithEncryption([]byte("a key of 32 bytes, for this test")))
	}
	guard := must(idempotency.New(st, idempotency.SharedScope, opts...))
	srv := grpc.NewServer(grpc.UnaryInterceptor(guard.UnaryServerInterceptor()))
	testpb.RegisterBankServer(srv, b)
	lis := must(net.Listen("tcp", "127.0.0.1:0"))
	fmt.Println(lis.Addr())
	log.Fatal(srv.Serve(lis))
}

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

type bank struct {
	testpb.UnimplementedBankServer
	ledger *os.File
	pool   *pgxpool.Pool
	pg     *pgstore.Store
}

// Charge ends as the metadata "ending" says, which may differ between the
// attempts at one key. No two runs give the same answer.
func (b *bank) Charge(ctx context.Context, req *testpb.Request) (*testpb.Response, error) {
	ending := metadata.ValueFromIncomingContext(ctx, "ending")[0]
	if ending == "release" {
		return nil, idempotency.NotExecuted(status.Error(codes.ResourceExhausted, "not now"))
	}
	call, _ := idempotency.FromContext(ctx)
	must(fmt.Fprintln(b.ledger, call.Key, os.Getpid()))
	time.Sleep(2 * time.Millisecond) // so that duplicates meet a running call

	resp := &testpb.Response{Receipt: rand.Text(), Amount: int64(call.Attempt), Payload: req.Payload}
	if err := errors.Join(grpc.SetHeader(ctx, metadata.Pairs("receipt", resp.Receipt)),
		grpc.SetTrailer(ctx, metadata.Pairs("receipt-bin", "\x00\xff"+resp.Receipt))); err != nil {
		return nil, err
	}
	switch ending {
	case "response":
		return resp, nil
	case "unknown":
		return nil, idempotency.OutcomeUnknown(errors.New("no reply"))
	case "complete":
		err := pgx.BeginFunc(ctx, b.pool, func(tx pgx.Tx) error { return idempotency.Complete(ctx, b.pg.InTx(tx), resp) })
		// Only the committed answer can turn this into a response.
		return nil, idempotency.OutcomeUnknown(err)
	default:
		code := codes.Code(must(strconv.Atoi(ending)))
		return nil, must(status.New(code, resp.Receipt).WithDetails(resp)).Err()
	}
}

// Refund is Charge under WithRerun.
func (b *bank) Refund(ctx context.Context, req *testpb.Request) (*testpb.Response, error) {
	return b.Charge(ctx, req)
}
